//! The command line: a file for each subcommand.

mod doctor;
mod healthcheck;
mod inbox;
mod init;
mod migrate;
mod outboxes;
mod output;
mod rows;
mod run;
mod status;

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand};

use self::{outboxes::Outboxes, rows::OnRows};
use crate::{
    config::{Needs, Settings, SettingsError, hide_system_roots},
    telemetry::logs,
};

const AFTER_HELP: &str = "\
DATABASE_URL and AMQP_URL are enough to run. Any setting can also be given as OUTBOX__SECTION__KEY.
Exit codes: 0 done, 1 failed, 2 bad usage or settings.";

/// Moves rows from a Postgres outbox table to RabbitMQ, in order and without loss.
#[derive(Parser)]
#[command(name = "outbox-relay", version, after_help = AFTER_HELP)]
struct Cli {
    /// The TOML settings file
    #[arg(long, global = true, env = "OUTBOX_CONFIG", value_name = "PATH", help_heading = "Settings")]
    config: Option<PathBuf>,
    /// Act on the inbox, or on one queue of it, and not on the outbox
    #[arg(long, global = true, require_equals = true, value_name = "QUEUE", help_heading = "Settings")]
    inbox: Option<Option<String>>,
    /// Act on this outbox only, where the settings have many; it can be given several times
    #[arg(long, global = true, value_name = "NAME", help_heading = "Settings")]
    outbox: Vec<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Relay rows until stopped
    Run(run::Arguments),
    /// Create or upgrade the relay's schema
    Migrate(migrate::Arguments),
    /// Show the counts by state, the replicas, and what holds the worst keys
    Status(output::Format),
    /// Check the whole set-up and say how to mend each fault
    Doctor(doctor::Arguments),
    #[command(flatten)]
    OnRows(OnRows),
    /// Write a settings file for an outbox table that already exists
    Init(init::Arguments),
    /// Probe a running relay, for images with no shell
    Healthcheck(healthcheck::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the runtime starts");
    let mut backlog = None;
    let result = tokio::task::LocalSet::new().block_on(&runtime, execute(cli, &mut backlog));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    let is_broken_pipe = |error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe;
    let (code, error) = match result {
        Ok(code) => (code, None),
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => (ExitCode::SUCCESS, None),
        Err(error) => (ExitCode::from(if error.is::<SettingsError>() { 2 } else { 1 }), Some(format!("{error:#}"))),
    };
    let last_words = move || {
        if let Some(error) = error {
            eprintln!("error: {}", error.lines().map(output::printable).collect::<Vec<_>>().join("\n"));
        }
    };
    match backlog {
        Some(backlog) => backlog.finish(last_words),
        None => last_words(),
    }
    code
}

async fn execute(cli: Cli, backlog: &mut Option<logs::Backlog>) -> Result<ExitCode> {
    let is_daemon = matches!(&cli.command, Command::Run(arguments) if arguments.needs() == Needs::Both);
    let mut load = |needs| -> Result<Outboxes, SettingsError> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut all =
            Settings::choose(Settings::load(cli.config.as_deref(), variables.collect(), needs)?, &cli.outbox)?;
        if let Some(only_queue) = &cli.inbox {
            all = all.into_iter().map(|settings| settings.for_inbox(only_queue.clone())).collect();
            if all.iter().any(|settings| !settings.inbox.queues.is_empty()) {
                all.retain(|settings| !settings.inbox.queues.is_empty());
            }
        }
        if all.iter().any(|settings| settings.database.target().is_ok_and(|target| target.tls.ca.is_some())) {
            // SAFETY: the runtime has one thread, and the log's starts below.
            unsafe { hide_system_roots() };
        }
        match is_daemon {
            true => *backlog = Some(logs::init_lossy(&all[0].log)),
            false => logs::init(&all[0].log),
        }
        Ok(Outboxes(all.into_iter().map(Arc::new).collect()))
    };
    match cli.command {
        Command::OnRows(OnRows::Replay(_)) | Command::Init(_) | Command::Migrate(_) if cli.inbox.is_some() => {
            bail!(SettingsError(vec!["this command does not take --inbox".into()]))
        }
        Command::Run(arguments) => run::execute(&load(arguments.needs())?, arguments).await?,
        Command::Migrate(arguments) => migrate::execute(&load(arguments.needs())?, arguments).await?,
        Command::Status(format) => status::execute(&load(Needs::Database)?, format).await?,
        Command::Doctor(arguments) => return doctor::execute(load(Needs::Both), arguments).await,
        Command::OnRows(command) => command.execute(&load(Needs::Database)?).await?,
        Command::Init(arguments) => {
            init::execute(load(Needs::Database)?.just_one("`init` is for one table")?, arguments).await?
        }
        Command::Healthcheck(arguments) => healthcheck::execute(&load(Needs::Nothing)?.0[0], arguments).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "outbox-relay", &mut script);
            std::io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
