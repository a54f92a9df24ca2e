use std::{io::IsTerminal, sync::Arc};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::output::{self, Format};
use crate::{
    config::{self, Settings, SettingsError},
    message::RowId,
    outbox::Span,
    postgres::{ReplayFilter, Store},
};

const FILTERS: [&str; 6] = ["since", "until", "from_id", "to_id", "key", "routing_key"];

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("choice").required(true).multiple(true).args(FILTERS).arg("all"),
    after_help = "Each row goes again with its first message_id.\nExample: outbox-relay replay --since 2h --routing-key invoice.requested"
)]
pub struct Arguments {
    /// Rows published at or after this time: 2027-01-31T09:00:00Z, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Rows published before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Rows with this id or a higher one
    #[arg(long, value_name = "ID")]
    from_id: Option<RowId>,
    /// Rows with this id or a lower one
    #[arg(long, value_name = "ID")]
    to_id: Option<RowId>,
    /// Rows with this ordering key
    #[arg(long)]
    key: Option<String>,
    /// Rows with this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Every published row that is still kept
    #[arg(long, conflicts_with_all = FILTERS)]
    all: bool,
    /// Say how many rows would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn execute(settings: Arc<Settings>, arguments: Arguments) -> Result<()> {
    let Arguments { since, until, from_id, to_id, key, routing_key, dry_run, format, .. } = arguments;
    let table = &settings.table;
    if table.mark.is_none() {
        bail!(SettingsError(vec!["rows are deleted when they are published, so there is none to replay".into()]));
    }
    if table.unmark.is_none() {
        bail!(SettingsError(vec!["table.unmark: replay needs a SET clause that makes a row pending again".into()]));
    }
    if since.or(until).is_some() && table.column("published_at").is_none() {
        bail!(SettingsError(vec!["table.columns.published_at: --since and --until need it".into()]));
    }
    let filter = ReplayFilter { since, until, key, routing_key };
    let mut store = Store::open(settings).await?;
    if !dry_run && arguments.all && std::io::stdin().is_terminal() {
        output::confirm("Send every published row again?")?;
    }

    let mut replayed = 0;
    if let Some(Span { low, high }) = store.id_range().await? {
        let (low, high) = (from_id.map_or(low, |id| id.max(low)), to_id.map_or(high, |id| id.min(high)));
        let progress = output::progress(high.abs_diff(low));
        let mut next = Some(low);
        while let Some(from) = next {
            let page = store.replay_page(Span { low: from, high }, &filter, dry_run).await;
            let (last, count) =
                page.with_context(|| format!("stopped before row {from}; --from-id goes on from there"))?;
            replayed += count;
            next = last.map(|last| last + 1);
            progress.set_position(from.abs_diff(low));
            progress.set_message(output::rows(replayed));
        }
        progress.finish_and_clear();
    }
    if replayed > 0 && !dry_run {
        store.announce_change().await?;
    }
    output::report_change(format, dry_run, "replayed", replayed)
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = config::duration(text).and_then(|age| Timestamp::now().checked_sub(age).ok());
    ago.or_else(|| text.parse().ok())
        .ok_or("expected an age such as 2h, or a time with its offset such as 2027-01-31T09:00:00Z")
}
