use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::choice::{exchange_name, short_text};
use crate::{
    cli::{
        inbox,
        output::{self, Format, print, printable},
    },
    message::duration,
    outbox::{LEASE, Pause},
    postgres::Store,
};

const MAX_PAUSES: usize = 100;
const NOT_BY_EXCHANGE: &str = "the inbox is paused by queue, as in --inbox=QUEUE, and not by exchange";

#[derive(Clone, clap::Args)]
pub struct PauseArguments {
    /// Why, for whoever finds it paused; it is shown in metrics and on the status page
    #[arg(long, value_name = "TEXT", value_parser = short_text)]
    reason: Option<String>,
    #[command(flatten)]
    pub common: Arguments,
}

#[derive(Clone, clap::Args)]
pub struct Arguments {
    /// Only this exchange; the default one is amq.default
    #[arg(long, value_name = "NAME", value_parser = exchange_name)]
    exchange: Option<String>,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pub format: Format,
}

pub async fn pause(store: &mut Store, PauseArguments { reason, common }: PauseArguments) -> Result<()> {
    let Arguments { exchange, dry_run, format } = common;
    if store.settings.acts_on_inbox {
        ensure!(exchange.is_none(), "{NOT_BY_EXCHANGE}");
        return inbox::pause(store, reason.as_deref(), dry_run, format).await;
    }
    let pauses = store.orders().await?.pauses;
    let is_new = !pauses.iter().any(|pause| pause.exchange == exchange);
    ensure!(
        pauses.len() < MAX_PAUSES || exchange.is_none() || !is_new,
        "{MAX_PAUSES} exchanges are paused already; resume some, or pause them all"
    );
    let mut pause = Pause { exchange, reason, ..Pause::default() };
    if !dry_run {
        store.pause(pause.exchange.as_deref(), std::env::var("USER").ok().as_deref(), pause.reason.as_deref()).await?;
        let stored = store.orders().await?.pauses.into_iter().find(|stored| stored.exchange == pause.exchange);
        pause = stored.context("someone has resumed it meanwhile")?;
        await_stop(store, &pause).await?;
    }
    match (format.json, dry_run) {
        (true, _) => output::print_json(&json!({ "paused": (!dry_run).then_some(pause), "dry_run": dry_run })),
        (false, true) => print(format!("{} would be paused; nothing was changed", printable(&pause.subject()))),
        (false, false) => print(format!(
            "{}{}\nEvery replica has stopped. `outbox-relay resume` lets the rows go.",
            if is_new { "" } else { "Already so: " },
            printable(&pause.to_string())
        )),
    }
}

/// With no exchange, this lifts every pause.
pub async fn resume(store: &mut Store, Arguments { exchange, dry_run, format }: Arguments) -> Result<()> {
    if store.settings.acts_on_inbox {
        ensure!(exchange.is_none(), "{NOT_BY_EXCHANGE}");
        return inbox::resume(store, dry_run, format).await;
    }
    let pauses = store.orders().await?.pauses;
    let (lifted, left): (Vec<&Pause>, Vec<&Pause>) =
        pauses.iter().partition(|pause| exchange.is_none() || pause.exchange == exchange);
    if !dry_run {
        store.resume(&lifted).await?;
    }
    if format.json {
        return output::print_json(&json!({ "resumed": lifted, "still_paused": left, "dry_run": dry_run }));
    }
    if lifted.is_empty() {
        print("There is no such pause.")?;
    }
    let done = if dry_run { "Would be resumed" } else { "Resumed" };
    let lines = lifted.iter().map(|pause| (done, pause)).chain(left.iter().map(|pause| ("Still paused", pause)));
    lines.into_iter().try_for_each(|(state, pause)| print(printable(&format!("{state}: {pause}"))))
}

/// A replica without slots learns of the pause before it gets any.
async fn await_stop(store: &mut Store, pause: &Pause) -> Result<()> {
    let give_up_at = Instant::now() + store.settings.main_broker().confirm_timeout + duration(2 * LEASE);
    loop {
        let roster = store.roster().await?;
        let going =
            roster.iter().find(|replica| replica.slots != 0 && !replica.report.stopped_for.contains(&pause.number));
        let Some(replica) = going else { return Ok(()) };
        if Instant::now() > give_up_at {
            let why = replica.report.problem.as_deref().unwrap_or("it awaits confirms, or its release has no `pause`");
            bail!("the pause is stored, but {} has not stopped: {why}; run this again to go on waiting", replica.name);
        }
        sleep(Duration::from_millis(20)).await;
    }
}
