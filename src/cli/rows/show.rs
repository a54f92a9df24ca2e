use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::choice::Rows;
use crate::{
    cli::output::{self, Format, NotFound, print, shortened, table},
    config::Settings,
    message::{Reason, RowId},
    outbox::{Orders, share::Replica},
    postgres::{FoundRow, RECENT_ROWS, RowFilter, RowReport, Search, Store},
};

#[derive(Clone, clap::Args)]
#[command(after_help = "Example: outbox-relay show --key order-991")]
pub struct Arguments {
    /// Also print each row itself, with its payload and headers
    #[arg(long)]
    payload: bool,
    /// The most rows to show, which are the newest
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// Search a large table's older rows too, even if recent ones were found
    #[arg(long)]
    older: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    rows: Rows,
}

/// What may keep any row waiting.
struct Circumstances {
    settings: Arc<Settings>,
    orders: Orders,
    replicas: Vec<Replica>,
}

pub async fn execute(store: &mut Store, arguments: Arguments) -> Result<()> {
    let limit = usize::from(arguments.limit);
    let search = Search { limit: limit + 1, with_contents: arguments.payload, is_thorough: arguments.older };
    let (mut rows, is_whole) = output::searching(store.find(&arguments.rows.filter(), search)).await?;
    let has_more = rows.drain(..rows.len().saturating_sub(limit)).count() > 0;
    let is_inbox = store.settings.acts_on_inbox;
    let reports =
        if is_inbox { crate::cli::inbox::explained(store, rows).await? } else { explained(store, rows).await? };

    match reports.as_slice() {
        _ if arguments.format.json => {
            output::print_json(&json!({ "rows": reports, "has_more": has_more, "searched_all": is_whole }))?;
        }
        [] => {}
        [_, _, ..] if !arguments.payload => print(listing(&reports, is_inbox))?,
        _ => reports.iter().try_for_each(|report| output::print_fields(report).and_then(|()| print("")))?,
    }
    if reports.is_empty() {
        let kept = match (&store.settings.table.mark, store.settings.retention) {
            _ if is_inbox => "; a processed row is kept for inbox.keep".into(),
            (None, _) => "; a row is deleted when it is published".into(),
            (_, Some(keep)) => format!("; a published row is kept for {}", humantime::format_duration(keep)),
            _ => String::new(),
        };
        bail!(NotFound(format!("there is no such row{kept}")));
    } else if has_more {
        output::remark(format!("These are the newest {limit}; --limit shows more."));
    } else if !is_whole {
        output::remark(format!("Only the newest {RECENT_ROWS} rows were searched in full; --older searches all."));
    }
    Ok(())
}

async fn explained(store: &mut Store, rows: Vec<FoundRow>) -> Result<Vec<Value>> {
    let circumstances = Circumstances {
        settings: store.settings.clone(),
        orders: store.orders().await?,
        replicas: store.replicas().await?,
    };
    let ids: Vec<RowId> = rows.iter().filter_map(|row| row.id).collect();
    let (details, owed) = (store.describe_rows(&ids).await?, store.replays_that_owe(&ids).await?);
    let mut reports = Vec::new();
    for mut row in rows {
        let detail = details.iter().find(|detail| Some(detail.id) == row.id).filter(|_| row.discard.is_none());
        let (mut why, mut behind) = (row.discard.clone(), None);
        if let Some(detail) = detail {
            row.state.clone_from(&detail.state);
            why = circumstances.own_reason(&row, detail);
            if let Some((ahead, its_reason)) =
                circumstances.row_ahead(store, &row).await?.filter(|_| row.state == "pending")
            {
                let behind_it =
                    format!("behind row {} of its key, which is {}", ahead.id.unwrap_or_default(), ahead.state);
                why = its_reason.map(|reason| format!("{behind_it}: {reason}")).or(why).or(Some(behind_it));
                (row.state, behind) = (if ahead.state == "pending" { "pending" } else { "held" }.into(), ahead.id);
            }
            why = why.or_else(|| Some(circumstances.reason_of_relays()));
        } else if let Some((_, replay)) = owed.iter().find(|(id, _)| Some(*id) == row.id) {
            why = Some(format!("replay {replay} is to send it again"));
        }
        let mut report = json!(row);
        report["attempts"] = json!(detail.map(|detail| detail.attempts));
        report["behind"] = json!(behind);
        report["why"] = json!(why);
        row.contents.into_iter().for_each(|contents| report["row"] = contents.into());
        reports.push(report);
    }
    Ok(reports)
}

impl Circumstances {
    /// Why the row would wait even as the first of its key.
    fn own_reason(&self, row: &FoundRow, detail: &RowReport) -> Option<String> {
        let [exchange, routing_key] = [&row.exchange, &row.routing_key].map(|text| text.as_deref().unwrap_or_default());
        let mut all_shut = self.replicas.iter().flat_map(|replica| &replica.report.shut);
        let reason = detail.reason.as_deref().and_then(Reason::named);
        let failure =
            reason.zip(detail.last_error.as_ref()).map(|(reason, error)| format!("{error}; {}", reason.cure()));
        let next = detail.next_attempt_at.as_deref().unwrap_or("infinity");
        Some(match (row.state.as_str(), failure) {
            ("discarded", _) => "it was discarded, and is never sent".into(),
            ("dead", Some(failure)) => format!("{failure}; then `outbox-relay failed retry {}`", detail.id),
            ("scheduled", _) => format!("it is not due until {next}"),
            (_, Some(failure)) if reason == Some(Reason::Unmarked) => {
                format!("it was delivered, and is not marked: {failure}")
            }
            (_, failure) => {
                let shut = all_shut.find(|shut| shut.covers(exchange, routing_key));
                let shut = shut.map(|shut| format!("{shut} is shut ({}); {}", shut.reason, shut.cure()));
                let failure = failure.map(|failure| format!("{failure}; it is tried again at {next}"));
                self.orders
                    .pause_of(exchange)
                    .map(ToString::to_string)
                    .or(self.broker_problem(exchange))
                    .or(shut)
                    .or(failure)?
            }
        })
    }

    fn broker_problem(&self, exchange: &str) -> Option<String> {
        let name = &self.settings.brokers[self.settings.broker_of(exchange)].name;
        let mut owners = self.replicas.iter().filter(|replica| replica.slots != 0 || replica.is_watching);
        let problem = owners.find_map(|replica| replica.report.broker_problems.get(name))?;
        Some(format!("it is for the broker {name}: {problem}"))
    }

    async fn row_ahead(&self, store: &mut Store, row: &FoundRow) -> Result<Option<(FoundRow, Option<String>)>> {
        let Some((id, key)) = row.id.zip(row.key) else { return Ok(None) };
        let Some(ahead) = store.row_ahead_of(id, key).await? else { return Ok(None) };
        let filter = RowFilter { ids: Some(vec![ahead]), is_published: Some(false), ..RowFilter::default() };
        let found =
            store.find_in_table(&filter, Search { limit: 1, with_contents: false, is_thorough: true }).await?.pop();
        Ok(found.zip(store.describe_rows(&[ahead]).await?.pop()).map(|(mut ahead, detail)| {
            ahead.state.clone_from(&detail.state);
            let reason = self.own_reason(&ahead, &detail);
            (ahead, reason)
        }))
    }

    fn reason_of_relays(&self) -> String {
        let mut owners = self.replicas.iter().filter(|replica| replica.slots != 0 || replica.is_watching);
        match owners.find_map(|replica| Some((&replica.name, replica.report.problem.as_ref()?))) {
            Some((name, problem)) => format!("{name} cannot publish: {problem}"),
            None if self.replicas.is_empty() => "no relay is running".into(),
            None => "nothing holds it; it is on its way, or waits its turn behind other rows".into(),
        }
    }
}

fn listing(reports: &[Value], is_inbox: bool) -> String {
    let [began, ended, began_heading, ended_heading] = match is_inbox {
        true => ["received_at", "processed_at", "RECEIVED", "PROCESSED, OR WHY NOT"],
        false => ["created_at", "published_at", "CREATED", "PUBLISHED, OR WHY NOT"],
    };
    let line = |report: &Value| {
        let text = |name: &str, letters| shortened(report[name].as_str(), letters);
        let outcome = report["why"].as_str().or(report[ended].as_str());
        [
            report["id"].to_string(),
            text("state", 10),
            text("message_id", 40),
            text("ordering_key", 30),
            text("routing_key", 40),
            text(began, 30),
            shortened(outcome, 160),
        ]
    };
    table(["ID", "STATE", "MESSAGE ID", "KEY", "ROUTING KEY", began_heading, ended_heading], reports.iter().map(line))
}
