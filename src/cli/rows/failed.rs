use anyhow::{Context, Result, bail};
use clap::builder::PossibleValuesParser;
use serde_json::json;

use super::choice::{MATCHES, Matches};
use crate::{
    cli::output::{self, Format, NotFound, print, shortened, table},
    config::SettingsError,
    message::{Reason, RowId},
    outbox::BEFORE_ALL,
    postgres::{Correction, FailedFilter, RowFilter, RowReport, Store},
};

const BATCH_ROWS: usize = 1000;

#[derive(Clone, clap::Subcommand)]
pub enum Command {
    /// List retrying and dead rows, oldest first
    List {
        #[command(flatten)]
        choice: Choice,
        /// The most rows to list
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=10_000))]
        limit: u16,
        #[command(flatten)]
        format: Format,
    },
    /// Show all that is known of one row's failure
    Show {
        /// The row's id
        id: RowId,
        /// Also print the row itself, with its payload and headers
        #[arg(long)]
        payload: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Try rows again now, with all their attempts ahead of them
    #[command(after_help = "Example: outbox-relay failed retry --exchange biling --set-exchange billing")]
    Retry {
        #[command(flatten)]
        change: Change,
        /// Send the rows to this exchange instead
        #[arg(long, value_name = "NAME")]
        set_exchange: Option<String>,
        /// Send the rows with this routing key instead
        #[arg(long, value_name = "KEY")]
        set_routing_key: Option<String>,
    },
    /// Give up on rows for good, which releases their keys; they can still be shown
    Discard {
        #[command(flatten)]
        change: Change,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Which rows")]
pub struct Choice {
    /// Row ids
    #[arg(value_name = "ID")]
    ids: Vec<RowId>,
    /// Row ids, as an option
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    id: Vec<RowId>,
    #[command(flatten)]
    matches: Matches,
    /// Rows that last failed for this reason
    #[arg(long, value_parser = PossibleValuesParser::new(Reason::ALL.into_iter().chain(Reason::OF_INBOX).map(Reason::name)))]
    reason: Option<String>,
    /// Rows in this state
    #[arg(long, value_parser = ["retrying", "dead"])]
    state: Option<String>,
    /// Every retrying and dead row
    #[arg(long, conflicts_with_all = ["ids", "id", "reason", "state"], conflicts_with_all = MATCHES)]
    all: bool,
}

#[derive(Clone, clap::Args)]
pub struct Change {
    /// Say how many rows would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    choice: Choice,
}

impl Choice {
    fn filter(&self) -> FailedFilter {
        FailedFilter {
            rows: RowFilter {
                ids: Some([&self.ids[..], &self.id].concat()).filter(|ids| !ids.is_empty()),
                ..self.matches.filter()
            },
            reason: self.reason.as_deref().and_then(Reason::named),
            is_dead: self.state.as_ref().map(|state| state == "dead"),
        }
    }
}

impl Command {
    pub fn format(&self) -> Format {
        match self {
            Self::List { format, .. } | Self::Show { format, .. } => *format,
            Self::Retry { change, .. } | Self::Discard { change, .. } => change.format,
        }
    }

    pub fn changes_by_id(&self) -> bool {
        matches!(self, Self::Retry { change, .. } | Self::Discard { change, .. } if change.choice.filter().rows.ids.is_some())
    }
}

pub async fn execute(store: &mut Store, command: Command) -> Result<()> {
    match command {
        Command::List { choice, limit, format } => list(store, &choice.filter(), limit.into(), format).await,
        Command::Show { id, payload, format } => show(store, id, payload, format).await,
        Command::Retry { change, set_exchange, set_routing_key } => {
            if store.settings.acts_on_inbox && (set_exchange.is_some() || set_routing_key.is_some()) {
                bail!(SettingsError(vec!["a row of the inbox has arrived, so its destination cannot be set".into()]));
            }
            let ids = chosen(store, &change.choice).await?;
            let correction = Correction { exchange: set_exchange, routing_key: set_routing_key };
            let retry = async |store: &mut Store, batch: &[RowId]| store.retry(batch, &correction).await;
            apply(store, &change, &ids, "retried", retry).await.map(drop)
        }
        Command::Discard { change, yes } => {
            let ids = chosen(store, &change.choice).await?;
            if !(yes || change.dry_run || ids.is_empty()) {
                let rows = output::rows(ids.len() as u64);
                output::confirm(&format!("Discard {rows}, for good, and let the later rows of their keys go?"))?;
            }
            discard(store, &change, &ids).await
        }
    }
}

/// A row is discarded or delivered, never both: one that a relay is sending is left to it.
async fn discard(store: &mut Store, change: &Change, ids: &[RowId]) -> Result<()> {
    let (mut since, mut resending) = (String::new(), Vec::new());
    if !(change.dry_run || store.settings.acts_on_inbox) {
        // A missing grant must stop it before anything is changed.
        store.discard(&[], "epoch").await?;
        for batch in ids.chunks(BATCH_ROWS) {
            store.withhold(batch).await?;
        }
        (since, resending) = store.await_quiet(ids).await?;
    }
    let quiet: Vec<RowId> = ids.iter().copied().filter(|id| !resending.contains(id)).collect();
    let discarded =
        apply(store, change, &quiet, "discarded", async |store, batch| store.discard(batch, &since).await).await?;
    match ids.len() as u64 - discarded {
        0 => Ok(()),
        left => {
            bail!(
                "{} not discarded: done already, or under way or retried meanwhile; `failed list` shows what is left",
                output::rows(left)
            )
        }
    }
}

async fn list(store: &mut Store, filter: &FailedFilter, limit: usize, format: Format) -> Result<()> {
    let ids = store.select_failed(filter, BEFORE_ALL, limit + 1).await?;
    let rows = store.describe_rows(&ids[..ids.len().min(limit)]).await?;
    let line = |row: &RowReport| {
        let [key, exchange, routing_key, reason] = [&row.ordering_key, &row.exchange, &row.routing_key, &row.reason]
            .map(|text| shortened(text.as_deref(), 30));
        let error = shortened(row.last_error.as_deref(), 70);
        [row.id.to_string(), row.state.clone(), row.attempts.to_string(), key, exchange, routing_key, reason, error]
    };
    match format.json {
        true => output::print_json(&json!(rows))?,
        false if rows.is_empty() && *filter == FailedFilter::default() => print("No row is retrying or dead.")?,
        false if rows.is_empty() => print("No retrying or dead row passes these filters.")?,
        false => print(table(
            ["ID", "STATE", "ATTEMPTS", "KEY", "EXCHANGE", "ROUTING KEY", "REASON", "ERROR"],
            rows.iter().map(line),
        ))?,
    }
    if ids.len() > limit {
        output::remark(format!("These are the first {limit}; --limit shows more."));
    }
    Ok(())
}

async fn show(store: &mut Store, id: RowId, with_payload: bool, format: Format) -> Result<()> {
    let row = store.describe_rows(&[id]).await?.pop().filter(|row| row.reason.is_some());
    let row = row.ok_or_else(|| NotFound(format!("row {id} is not retrying or dead")))?;
    let mut report = json!(row);
    report["cure"] = json!(row.reason.as_deref().and_then(Reason::named).map(Reason::cure));
    if with_payload {
        report["row"] = store.row_contents(id).await?.into();
    }
    if format.json { output::print_json(&report) } else { output::print_fields(&report) }
}

/// The ids are fixed before anything is asked or changed, so rows that fail meanwhile are safe.
async fn chosen(store: &mut Store, choice: &Choice) -> Result<Vec<RowId>> {
    let filter = choice.filter();
    if filter == FailedFilter::default() && !choice.all {
        bail!(SettingsError(vec![
            "choose rows by id, --key, --key-prefix, --exchange, --routing-key, --reason or --state, or pass --all"
                .into()
        ]));
    }
    let mut ids: Vec<RowId> = Vec::new();
    loop {
        let batch = store.select_failed(&filter, ids.last().copied().unwrap_or(BEFORE_ALL), 10 * BATCH_ROWS).await?;
        if batch.is_empty() {
            break;
        }
        ids.extend(batch);
    }
    if let Some(missing) = filter.rows.ids.iter().flatten().find(|id| ids.binary_search(id).is_err()) {
        bail!("row {missing} is not retrying or dead, or does not pass the other filters; nothing was changed");
    }
    Ok(ids)
}

async fn apply(
    store: &mut Store,
    change: &Change,
    ids: &[RowId],
    done: &str,
    mut action: impl AsyncFnMut(&mut Store, &[RowId]) -> Result<u64>,
) -> Result<u64> {
    if change.dry_run || ids.is_empty() {
        return output::report_change(change.format, change.dry_run, done, ids.len() as u64).map(|()| ids.len() as u64);
    }
    let (progress, mut changed) = (output::progress(ids.len() as u64), 0);
    for batch in ids.chunks(BATCH_ROWS) {
        changed +=
            action(store, batch).await.with_context(|| format!("stopped with {} {done}", output::rows(changed)))?;
        progress.inc(batch.len() as u64);
    }
    progress.finish_and_clear();
    store.announce_change().await?;
    output::report_change(change.format, false, done, changed).map(|()| changed)
}
