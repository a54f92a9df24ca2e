use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;

use super::choice::{MATCHES, Matches, short_text};
use crate::{
    cli::output::{self, Format, print, printable, shortened, table},
    config::{self, SettingsError},
    message::RowId,
    outbox::ReplayNumber,
    postgres::{ReplayReport, RowFilter, Store},
};

const RANGES: [&str; 4] = ["since", "until", "from_id", "to_id"];
const MAX_RUNNING: usize = 16;

#[derive(Clone, clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    group = clap::ArgGroup::new("choice").required(true).multiple(true).args(RANGES).args(MATCHES).arg("all"),
    after_help = "A running relay sends the rows, each with its first message_id, behind the live ones.\n\
                  Example: outbox-relay replay --since 2h --routing-key invoice.requested --to-queue invoices"
)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Send every chosen row to this one queue, whatever its bindings are
    #[arg(long, value_name = "NAME", value_parser = short_text)]
    to_queue: Option<String>,
    /// Show the progress, and return only when all is sent
    #[arg(long)]
    wait: bool,
    /// Say how many rows would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    matches: Matches,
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
    /// Every published row that is still kept
    #[arg(long, conflicts_with_all = RANGES, conflicts_with_all = MATCHES)]
    all: bool,
}

#[derive(Clone, clap::Subcommand)]
enum Command {
    /// List the running replays with their progress, and the latest others
    List(Format),
    /// Stop a replay for good
    Stop {
        number: ReplayNumber,
        /// Say how many rows would stay unsent, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
}

impl Arguments {
    pub fn format(&self) -> Format {
        match self.command {
            Some(Command::List(format) | Command::Stop { format, .. }) => format,
            None => self.format,
        }
    }

    pub fn goes_by_number(&self) -> bool {
        self.from_id.or(self.to_id).is_some() || matches!(self.command, Some(Command::Stop { .. }))
    }
}

pub async fn execute(store: &mut Store, arguments: Arguments) -> Result<()> {
    match arguments.command {
        None => start(store, arguments).await,
        Some(Command::List(format)) => match store.replays().await? {
            replays if format.json => output::print_json(&json!(replays)),
            replays if replays.is_empty() => print("There is no replay."),
            replays => print(listing(&replays)),
        },
        Some(Command::Stop { number, dry_run, format }) => {
            let replay = report_of(store, number).await?;
            ensure!(replay.is_running(), "replay {number} is {} already", replay.state);
            if !dry_run {
                store.stop_replay(number).await?;
            }
            output::report_change(format, dry_run, "skipped", report_of(store, number).await?.left())
        }
    }
}

pub fn listing(replays: &[ReplayReport]) -> String {
    let line = |replay: &ReplayReport| {
        [
            replay.number.to_string(),
            replay.state.clone(),
            format!("{} of {}", replay.sent, replay.rows - replay.gone),
            shortened(replay.to_queue.as_deref(), 40),
            format!("{:.0} by {}", replay.started_at, replay.started_by),
            shortened(problem_of(replay).as_deref(), 120),
        ]
    };
    table(["REPLAY", "STATE", "SENT", "TO QUEUE", "STARTED", "PROBLEM"], replays.iter().map(line))
}

pub fn problem_of(replay: &ReplayReport) -> Option<String> {
    Some(format!("row {}: {}", replay.failed_id?, replay.last_error.as_ref()?))
}

async fn start(store: &mut Store, arguments: Arguments) -> Result<()> {
    let Arguments { since, until, from_id, to_id, dry_run, format, .. } = arguments;
    let table = &store.settings.table;
    if table.mark.is_none() {
        bail!(SettingsError(vec!["rows are deleted when they are published, so there is none to replay".into()]));
    }
    if since.or(until).is_some() && table.column("published_at").is_none() {
        bail!(SettingsError(vec!["table.columns.published_at: --since and --until need it".into()]));
    }
    let filter =
        RowFilter { published_since: since, published_until: until, from_id, to_id, ..arguments.matches.filter() };
    if dry_run {
        return output::report_change(
            format,
            true,
            "replayed",
            output::searching(store.count_to_replay(&filter)).await?,
        );
    }
    let running = store.replays().await?.iter().filter(|replay| replay.is_running()).count();
    ensure!(
        running < MAX_RUNNING,
        "{running} replays are running; wait for one, or see `outbox-relay replay list` and stop it"
    );
    if arguments.all && std::io::stdin().is_terminal() {
        output::confirm("Send every published row again?")?;
    }
    let Some((number, rows)) = output::searching(store.start_replay(&filter, arguments.to_queue.as_deref())).await?
    else {
        return output::report_change(format, false, "replayed", 0);
    };
    if !store.shape.positions_are_indexed() {
        output::remark("On a large table this is slow until `outbox-relay migrate --index position` has run.");
    }
    if store.replicas().await?.is_empty() {
        output::remark("No relay is running; the replay waits for one.");
    }
    if !format.json {
        let which = if store.settings.is_one_of_many { " --outbox NAME" } else { "" };
        let next = format!(
            "`outbox-relay replay list` shows its progress, and `outbox-relay replay stop {number}{which}` ends it"
        );
        print(format!("Replay {number} will send {}; {next}", output::rows(rows)))?;
    }
    if arguments.wait {
        follow(store, number, rows).await?;
    }
    match format.json {
        true => output::print_json(&json!({ "replayed": rows, "dry_run": false, "replay": number })),
        false if arguments.wait => print(format!("Replay {number} is done")),
        false => Ok(()),
    }
}

async fn follow(store: &mut Store, number: ReplayNumber, rows: u64) -> Result<()> {
    let (progress, mut told) = (output::progress(rows), None);
    loop {
        let replay = report_of(store, number).await?;
        if !replay.is_running() {
            progress.finish_and_clear();
            ensure!(replay.state == "done", "replay {number} was stopped with {} left", output::rows(replay.left()));
            return Ok(());
        }
        progress.set_position(rows - replay.left());
        if let Some(problem) = problem_of(&replay).filter(|_| told != replay.last_error) {
            output::remark(format!("It keeps trying {}", printable(&problem)));
            told = replay.last_error;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

async fn report_of(store: &mut Store, number: ReplayNumber) -> Result<ReplayReport> {
    let found = store.replays().await?.into_iter().find(|replay| replay.number == number);
    found.with_context(|| format!("there is no replay {number}; see `outbox-relay replay list`"))
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = config::duration(text).and_then(|age| Timestamp::now().checked_sub(age).ok());
    ago.or_else(|| text.parse().ok())
        .ok_or("expected an age such as 2h, or a time with its offset such as 2027-01-31T09:00:00Z")
}
