//! Drives the outboxes and the inbox. One loop owns the outboxes and the links, and tasks do the databases' work.

mod database;
mod driver;
mod inbox;
mod link;
mod outbox;
mod pruning;
mod shared;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::Instant,
};

use self::{
    database::{Database, catalogue::Section},
    driver::Driver,
    inbox::Inbox,
    shared::{Note, Shared},
};
use crate::{
    backoff::retry_pause,
    config::{MAX_WITH_STREAMS, Settings, SettingsError},
    message::{Micros, duration, micros},
    outbox::ONE_SHOT_PATIENCE,
    postgres::{SchemaError, Store},
    telemetry::{Telemetry, traces::Traces},
};

const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Options {
    pub until_empty: bool,
    pub wait_for_schema: bool,
}

/// Returns whether it ended because nothing was left to send.
pub async fn run(
    all: &[Arc<Settings>],
    options: Options,
    telemetry: Arc<Telemetry>,
    mut signals: Signals,
) -> Result<bool> {
    let (clock, mut inbox) = (Clock(Instant::now()), Inbox::default());
    let is_inbox_only = all[0].acts_on_inbox;
    if is_inbox_only && !(all[0].is_one_of_many || options.wait_for_schema) {
        tokio::select! {
            opened = Store::open(all[0].clone()) => opened.err().filter(is_lasting).map_or(Ok(()), Err)?,
            () = signals.next() => return Ok(false),
        }
    }
    if is_inbox_only || (all[0].is_one_of_many && !options.until_empty) {
        inbox.start(all, &telemetry, clock)?;
    }
    telemetry.metrics.inbox.is_alone.set(is_inbox_only.into());
    let all = if is_inbox_only { &[] } else { all };

    // The brokers are dialled at once, so that their state is reported even with the database down.
    let ((links, links_of), (sender, notes)) = (link::dial_all(all, &telemetry), mpsc::unbounded_channel());
    let tracing = all.first().and_then(|settings| settings.tracing.as_ref());
    let traces = tracing.map(|tracing| Traces::start(tracing, telemetry.clone())).transpose()?;
    let (tasks, bell, numbers, worked_at, failure) = Default::default();
    let mut shared = Shared {
        clock,
        options,
        telemetry,
        traces,
        links,
        inbox,
        tasks,
        notes: sender,
        bell,
        numbers,
        worked_at,
        failure,
    };
    let with_streams = all.iter().filter(|settings| !settings.streams.names.is_empty()).count();
    let section = |place: usize| {
        let room = if all[place].streams.names.is_empty() { usize::MAX } else { MAX_WITH_STREAMS / with_streams };
        Section { settings: all[place].clone(), links: links_of[place].clone(), room }
    };
    let start =
        |places: Vec<usize>| Database::start(clock.now(), places.into_iter().map(section).collect(), &mut shared);
    let databases = Settings::by_database(all).into_iter().map(start).collect::<Result<_>>()?;

    let mut driver = Driver { databases, shared, notes };
    let was_stopped = driver.run(&mut signals).await?;
    driver.close().await;
    let Shared { mut inbox, failure, telemetry, .. } = driver.shared;
    while inbox.is_running() {
        tokio::select! {
            ended = inbox.ended() => ended?,
            () = signals.next() => inbox.stop(),
        }
    }
    if let Some(failure) = failure {
        bail!(failure);
    }
    tracing::info!(published = telemetry.metrics.published.get(), "stopped");
    Ok(!was_stopped)
}

/// Whether only a person can mend it.
fn is_lasting(error: &anyhow::Error) -> bool {
    error.is::<SchemaError>() || error.is::<SettingsError>()
}

/// Writers' names and owners' numbers come from these, so no two processes may share one.
fn random_seed() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("cannot get random numbers: {error}"))
}

/// Counts from the start of the process.
#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    fn now(self) -> Micros {
        micros(self.0.elapsed())
    }

    fn instant(self, at: Micros) -> Instant {
        self.0 + duration(at)
    }
}

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

fn reconnect_pause(failures: u32) -> Duration {
    duration(retry_pause(failures, &mut fastrand::Rng::new()))
}

fn gave_up(telemetry: &Telemetry) -> String {
    const MOST_TOLD: usize = 10;
    let board = telemetry.board();
    let shared = board.links.iter().filter_map(|link| link.problem());
    let shared = shared.chain(board.databases.iter().flat_map(|database| database.errors.values().cloned()));
    let own = board.ours().flat_map(|(name, outbox)| {
        outbox
            .errors
            .values()
            .map(move |error| if name.is_empty() { error.clone() } else { format!("{name}: {error}") })
    });
    let errors = BTreeSet::from_iter(shared.chain(own));
    let errors: Vec<_> = errors.into_iter().take(MOST_TOLD).collect();
    format!("gave up after {:?}: {}", duration(ONE_SHOT_PATIENCE), errors.join("; "))
}
