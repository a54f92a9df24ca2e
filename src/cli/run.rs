use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::{
    outboxes::{Outboxes, some_names},
    output::{self, Format},
};
use crate::{
    amqp::{DEFAULT_FRAME_MAX, encode},
    config::{Needs, Settings, SettingsError},
    http,
    message::{Row, clipped},
    outbox::Standing,
    postgres::{CHEAPLY_COUNTED_ROWS, Store, Tour},
    relay, stream,
    telemetry::Telemetry,
};

const PREVIEW_BODY_BYTES: usize = 2048;

#[derive(clap::Args)]
pub struct Arguments {
    /// Exit once nothing is due: with 0, or with 1 if rows are retrying or dead
    #[arg(long)]
    until_empty: bool,
    /// Stay up and keep looking if the schema or the table is not ready, as a sidecar should
    #[arg(long)]
    wait_for_schema: bool,
    /// Print the first messages as they would be sent, payloads included, and change nothing
    #[arg(long, conflicts_with_all = ["until_empty", "wait_for_schema"])]
    dry_run: bool,
    /// How many rows --dry-run looks at
    #[arg(long, default_value_t = 5, requires = "dry_run", value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
}

impl Arguments {
    pub fn needs(&self) -> Needs {
        if self.dry_run { Needs::Database } else { Needs::Both }
    }
}

pub async fn execute(outboxes: &Outboxes, arguments: Arguments) -> Result<()> {
    let settings = &outboxes.0[0];
    if settings.acts_on_inbox && (settings.inbox.queues.is_empty() || arguments.dry_run || arguments.until_empty) {
        bail!(SettingsError(vec![
            "run --inbox needs inbox.queues, and takes neither --dry-run nor --until-empty".into()
        ]));
    }
    if arguments.dry_run {
        let preview =
            async |_: &mut Tour, settings: &Arc<Settings>| preview(settings.clone(), arguments.limit.into()).await;
        return outboxes.run(Tour::default(), Format::default(), preview).await;
    }
    let signals = relay::Signals::new()?;
    let telemetry = Arc::new(Telemetry::new(settings.relay.max_unconfirmed));
    let name = &settings.relay.name;
    // A one-off run often stands beside the daemon, which has the port.
    let address = (!arguments.until_empty).then(|| http::serve(settings.http_listen, name.clone(), telemetry.clone()));
    let http = address.transpose()?.map(|address| format!("http://{address}"));
    let tables: Vec<_> = outboxes.0.iter().map(|settings| settings.table.name.replace('"', "")).collect();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        name,
        table = some_names(tables.iter().map(String::as_str)),
        http,
        "starting"
    );

    let options = relay::Options { until_empty: arguments.until_empty, wait_for_schema: arguments.wait_for_schema };
    if relay::run(&outboxes.0, options, telemetry, signals).await? {
        outboxes.visit(Format::default(), nothing_is_left).await?;
    }
    Ok(())
}

async fn nothing_is_left(store: &mut Store) -> Result<()> {
    store.check_position().await?;
    let survey = store.survey(CHEAPLY_COUNTED_ROWS).await?;
    if let Some(pause) = survey.orders.pauses.first().filter(|_| survey.paused_rows > 0) {
        bail!("{} left, as {pause}; `outbox-relay resume` lifts that", output::rows(survey.paused_rows));
    }
    if let Some(problem) = survey.replays.iter().find_map(super::rows::replay::problem_of) {
        bail!("a replay has rows left; {problem}");
    }
    let failed = survey.counts.retrying + survey.counts.dead;
    ensure!(failed == 0, "{} failed; see `outbox-relay failed list`", output::rows(failed));
    Ok(())
}

async fn preview(settings: Arc<Settings>, limit: usize) -> Result<()> {
    let page = Store::open_for_preview(settings.clone()).await?.first_page(limit).await?;
    if page.rows.is_empty() {
        output::remark("no row is pending");
    }
    if settings.table.tidy.is_some() {
        output::remark("a dry run leaves out table.tidy, so it also shows the rows that a real one would first delete");
    }
    for found in page.rows {
        let mut report = match found.standing {
            Standing::Due(row) => as_sent(&row, &settings),
            Standing::Scheduled(_) => json!({ "state": "scheduled" }),
            Standing::Retrying(_) | Standing::Unmarked { .. } => json!({ "state": "retrying" }),
            Standing::Dead => json!({ "state": "dead" }),
            Standing::NotOurs | Standing::DueWithoutBody => continue,
        };
        report["id"] = found.ticket.id.into();
        output::print_json(&report)?;
    }
    Ok(())
}

fn as_sent(row: &Row, settings: &Settings) -> serde_json::Value {
    let broker = &settings.brokers[settings.broker_of(&row.message.exchange)];
    let as_streamed = if settings.streams.names.iter().any(|name| name == row.message.stream_name()) {
        stream::encode(row, settings.main_broker(), &mut Vec::new())
    } else {
        Ok(())
    };
    match as_streamed.and_then(|()| encode(row, 0, broker, DEFAULT_FRAME_MAX)) {
        Ok(envelope) => {
            let mut report = envelope.to_json();
            report["body"] = clipped(&String::from_utf8_lossy(&row.message.body), PREVIEW_BODY_BYTES).into();
            report["body_bytes"] = row.message.body.len().into();
            if settings.brokers.len() > 1 {
                report["broker"] = broker.name.as_str().into();
            }
            report
        }
        Err(error) => json!({ "state": "dead", "error": error }),
    }
}
