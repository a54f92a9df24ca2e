use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    inbox,
    output::{self, Format, print, printable, shortened, table},
};
use crate::{
    config::Settings,
    postgres::{RowReport, ShutReport, Store, Survey},
    telemetry::ReplicaReport,
};

pub const EXACTLY_COUNTED_ROWS: usize = 100_000;

pub async fn execute(settings: Arc<Settings>, format: Format) -> Result<()> {
    let mut store = Store::open(settings).await?;
    if store.settings.acts_on_inbox {
        return inbox::status(&mut store, format).await;
    }
    let queues = inbox::queues(&mut store).await?;
    let survey = store.survey(EXACTLY_COUNTED_ROWS).await?;
    let replicas = ReplicaReport::of_all(&survey.replicas);
    let ids: Vec<_> = survey.holders.iter().map(|&(id, _)| id).collect();
    let reports = store.describe_rows(&ids).await?;
    let holders: Vec<(&RowReport, u64)> = survey
        .holders
        .iter()
        .filter_map(|&(id, held)| Some((reports.iter().find(|row| row.id == id)?, held)))
        .collect();

    if !format.json {
        print_text(&survey, &replicas, &holders, queues.iter().any(|queue| queue.taken_by.is_some()))?;
        return if queues.is_empty() { Ok(()) } else { print(format!("\n{}", inbox::listing(&queues))) };
    }
    let mut report = json!(survey.counts);
    report["estimated"] = json!(survey.estimated);
    report["oldest_pending_age_seconds"] = json!(survey.oldest_age_seconds);
    report["replicas"] = json!(replicas);
    report["inbox"] = json!(queues);
    report["pauses"] = json!(survey.orders.pauses);
    report["paused_rows"] = json!(survey.paused_rows);
    report["replays"] = json!(survey.replays);
    report["shut"] = json!(survey.shut);
    report["unlisted_shut"] = json!(survey.unlisted_shut());
    report["failures"] = json!(survey.failures);
    let held_key =
        |&(row, held): &(&RowReport, u64)| json!({ "ordering_key": row.ordering_key, "held": held, "held_by": row });
    report["held_keys"] = holders.iter().map(held_key).collect::<Value>();
    output::print_json(&report)
}

fn print_text(
    survey: &Survey,
    replicas: &[ReplicaReport],
    holders: &[(&RowReport, u64)],
    has_intake: bool,
) -> Result<()> {
    let figure =
        |state, count: u64| if survey.estimated.contains(&state) { format!("~{count}") } else { count.to_string() };
    for pause in &survey.orders.pauses {
        print(format!("PAUSED: {}", printable(&pause.to_string())))?;
    }
    if !survey.orders.pauses.is_empty() {
        print(format!("Rows that wait for `outbox-relay resume`: {}\n", figure("pending", survey.paused_rows)))?;
    }
    print(table(
        ["STATE", "ROWS"],
        survey.counts.by_state().map(|(state, count)| [state.into(), figure(state, count)]),
    ))?;
    if !survey.estimated.is_empty() {
        print("(~ marks an estimate: the table is too large to count quickly)")?;
    }
    print(format!("\nOldest due row: {}\n", survey.oldest_age_seconds.map_or("none".into(), output::age)))?;

    let replica = |replica: &ReplicaReport| {
        let partitions: Vec<_> = replica.partitions.iter().map(u32::to_string).collect();
        let partitions = if partitions.is_empty() {
            "standing by".into()
        } else {
            format!("publishing partition {}", partitions.join(", "))
        };
        let broker = if !replica.has_broker {
            "DOWN"
        } else if replica.is_blocked {
            "BLOCKED"
        } else if !replica.broker_problems.is_empty() {
            "NOT ALL"
        } else {
            "up"
        };
        let of_brokers = replica.broker_problems.iter().map(|(name, problem)| format!("{name}: {problem}"));
        let problem = replica.problem.clone().or_else(|| of_brokers.reduce(|all, next| format!("{all}; {next}")));
        [replica.name.clone(), partitions, broker.into(), shortened(problem.as_deref(), 160)]
    };
    match replicas {
        [] if has_intake => print("No relay runs the outbox.")?,
        [] => print("No relay is running.")?,
        replicas => print(table(["REPLICA", "ROLE", "BROKER", "PROBLEM"], replicas.iter().map(replica)))?,
    }

    if !survey.replays.is_empty() {
        print(format!("\n{}", super::replay::listing(&survey.replays)))?;
    }
    if !survey.shut.is_empty() {
        let line = |ShutReport { destination, waiting }: &ShutReport| {
            let routing_key = destination.routing_key.as_deref().map_or("(all)".into(), |key| shortened(Some(key), 40));
            let exchange = shortened(Some(&destination.exchange), 40);
            [
                exchange,
                routing_key,
                destination.reason.to_string(),
                figure("pending", *waiting),
                destination.cure().into(),
            ]
        };
        let header = ["SHUT EXCHANGE", "ROUTING KEY", "REASON", "WAITING", "TO MEND"];
        print(format!("\n{}", table(header, survey.shut.iter().map(line))))?;
        if survey.unlisted_shut() > 0 {
            print(format!("and {} more", survey.unlisted_shut()))?;
        }
    }
    if !holders.is_empty() {
        let holder = |&(row, held): &(&RowReport, u64)| {
            let why =
                row.last_error.clone().or_else(|| row.next_attempt_at.as_ref().map(|time| format!("until {time}")));
            let key = shortened(row.ordering_key.as_deref(), 40);
            [key, figure("held", held), row.id.to_string(), row.state.clone(), shortened(why.as_deref(), 80)]
        };
        print(format!("\n{}", table(["KEY", "HELD", "BY ROW", "STATE", "WHY"], holders.iter().map(holder))))?;
    }
    if !survey.failures.is_empty() {
        print("\n`outbox-relay failed list` shows the failed rows, and `outbox-relay doctor` how to mend them.")?;
    }
    Ok(())
}
