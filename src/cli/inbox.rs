//! What `status`, `show`, `pause` and `resume` do that is particular to the inbox.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    output::{self, Format, print, printable, shortened, table},
    status::EXACTLY_COUNTED_ROWS,
};
use crate::{
    inbox::LEASE,
    message::{Reason, RowId, duration},
    postgres::{FoundRow, QueueReport, RowReport, Store},
};

/// Those that `--inbox` chooses, or all.
pub async fn queues(store: &mut Store) -> Result<Vec<QueueReport>> {
    let only = store.settings.only_queue.clone();
    store.survey_queues(only.as_deref(), EXACTLY_COUNTED_ROWS).await
}

async fn known_queues(store: &mut Store) -> Result<Vec<QueueReport>> {
    let found = queues(store).await?;
    ensure!(!found.is_empty(), "no relay has taken such a queue yet; list it in inbox.queues, and start one");
    Ok(found)
}

pub async fn status(store: &mut Store, format: Format) -> Result<()> {
    let found = known_queues(store).await?;
    if format.json { output::print_json(&json!({ "inbox": found })) } else { print(listing(&found)) }
}

pub fn listing(queues: &[QueueReport]) -> String {
    let line = |report: &QueueReport| {
        let figure = |rows: u64| format!("{}{rows}", if report.is_estimated { "~" } else { "" });
        let doing = if report.is_taking { "taking" } else { "not taking" };
        [
            shortened(Some(&report.queue), 40),
            figure(report.pending),
            report.retrying.to_string(),
            figure(report.held),
            report.dead.to_string(),
            report.oldest_age_seconds.map_or("none".into(), output::age),
            shortened(report.taken_by.as_deref(), 40),
            shortened(report.pause.as_deref().or(report.problem.as_deref()).or(Some(doing)), 200),
        ]
    };
    let listed = table(
        ["INBOX QUEUE", "PENDING", "RETRYING", "HELD", "DEAD", "OLDEST", "REPLICA", "INTAKE"],
        queues.iter().map(line),
    );
    let has_failures = queues.iter().any(|report| report.retrying + report.dead > 0);
    listed + if has_failures { "\n\n`outbox-relay failed list --inbox` shows the failed rows." } else { "" }
}

pub async fn explained(store: &mut Store, rows: Vec<FoundRow>) -> Result<Vec<Value>> {
    let details = store.describe_rows(&rows.iter().filter_map(|row| row.id).collect::<Vec<RowId>>()).await?;
    let ahead = store.describe_rows(&details.iter().filter_map(|detail| detail.behind).collect::<Vec<_>>()).await?;
    let explain = |row: FoundRow| {
        let detail = details.iter().find(|detail| Some(detail.id) == row.id)?;
        let behind = ahead.iter().find(|ahead| Some(ahead.id) == detail.behind && detail.reason.is_none());
        let why = behind.map(|ahead| {
            format!(
                "behind row {} of its key, which is {}: {}",
                ahead.id,
                ahead.state,
                own_reason(ahead).unwrap_or_default()
            )
        });
        let mut report = json!({
            "id": detail.id, "state": detail.state, "queue": detail.queue, "message_id": row.message_id,
            "ordering_key": row.ordering_key, "exchange": row.exchange, "routing_key": row.routing_key,
            "received_at": row.created_at, "processed_at": row.published_at.filter(|_| detail.state == "processed"),
            "attempts": detail.attempts, "behind": detail.behind, "why": why.or_else(|| own_reason(detail)),
        });
        row.contents.into_iter().for_each(|contents| report["row"] = contents.into());
        Some(report)
    };
    Ok(rows.into_iter().filter_map(explain).collect())
}

fn own_reason(row: &RowReport) -> Option<String> {
    let (error, next) =
        (row.last_error.as_deref().unwrap_or_default(), row.next_attempt_at.as_deref().unwrap_or("once"));
    let cure = row.reason.as_deref().and_then(Reason::named).map_or("", Reason::cure);
    Some(match row.state.as_str() {
        "processed" => return None,
        "discarded" => format!("it was discarded, after: {error}"),
        "dead" => format!("{error}; {cure}; then `outbox-relay failed retry --inbox {}`", row.id),
        "claimed" => format!("a worker has it until {next}"),
        "retrying" => format!("{error}; it can be claimed again at {next}"),
        _ if row.attempts > 0 => "its claim has run out, and it waits for another".into(),
        _ => "it waits for a worker to claim it".into(),
    })
}

pub async fn pause(store: &mut Store, reason: Option<&str>, dry_run: bool, format: Format) -> Result<()> {
    let mut found = known_queues(store).await?;
    if !dry_run {
        for report in &found {
            store.pause_queue(&report.queue, std::env::var("USER").ok().as_deref(), reason).await?;
        }
        let give_up_at = Instant::now() + duration(3 * LEASE);
        while let Some(going) = found.iter().find(|report| report.is_taking || !report.is_paused) {
            if Instant::now() > give_up_at {
                bail!(
                    "the pause is stored, but {:?} is still being taken; run this again to go on waiting",
                    going.queue
                );
            }
            sleep(Duration::from_millis(100)).await;
            found = queues(store).await?;
        }
    }
    report(&found, "paused", dry_run, format)
}

pub async fn resume(store: &mut Store, dry_run: bool, format: Format) -> Result<()> {
    let found = known_queues(store).await?;
    for report in found.iter().filter(|_| !dry_run) {
        store.resume_queue(&report.queue).await?;
    }
    report(&found, "resumed", dry_run, format)
}

fn report(queues: &[QueueReport], done: &str, dry_run: bool, format: Format) -> Result<()> {
    let names: Vec<&str> = queues.iter().map(|report| report.queue.as_str()).collect();
    match (format.json, dry_run) {
        (true, _) => output::print_json(&json!({ done: names, "dry_run": dry_run })),
        (false, true) => {
            print(printable(&format!("The intake of {} would be {done}; nothing was changed", names.join(", "))))
        }
        (false, false) => print(printable(&format!("The intake of {} is {done}", names.join(", ")))),
    }
}
