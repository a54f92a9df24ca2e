//! Drives the outbox and the inbox. One loop owns the outbox and the broker link, and tasks do the database's work.

mod driver;
mod housekeeping;
mod inbox;
mod intake;
mod link;
mod listener;
mod streams;
mod workers;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, sleep_until},
};

use self::{driver::Driver, inbox::Inbox, link::Link, streams::StreamLinks, workers::Workers};
use crate::{
    config::{Settings, SettingsError},
    message::{Micros, duration, micros},
    outbox::{Broker, Brokers, Ending, ONE_SHOT_PATIENCE, Outbox, Policy, RECONNECT},
    postgres::{SchemaError, Store},
    stream,
    telemetry::{Job, Reporter, Telemetry, traces::Traces},
};

const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Options {
    pub until_empty: bool,
    pub wait_for_schema: bool,
}

/// Returns whether it ended because nothing was left to send.
pub async fn run(
    settings: Arc<Settings>,
    options: Options,
    telemetry: Arc<Telemetry>,
    mut signals: Signals,
) -> Result<bool> {
    let clock = Clock(Instant::now());
    if settings.acts_on_inbox {
        let store = Store::open(settings.clone()).await?;
        telemetry.metrics.inbox.is_alone.set(1);
        return tokio::select! {
            ended = await_inbox(Some(Inbox::start(&store, &telemetry, clock)?), &mut signals) => ended.map(|()| false),
            () = show_life(&telemetry) => unreachable!("it never ends"),
        };
    }
    // The brokers are dialled meanwhile, so that their state is reported even with the database down.
    let dial = |broker: &crate::config::Broker| Link::dial(broker.clone(), &settings, None, &telemetry);
    let (mut links, mut heard): (Vec<_>, _) = (settings.brokers.iter().map(dial).collect(), Vec::new());
    let (database, own): (_, Vec<_>) = (telemetry.add_database(), (0..links.len()).collect());
    let reporter = telemetry.add_outbox("", database.id, &own, Duration::ZERO);
    let dialling = std::future::poll_fn(|context| {
        links.iter_mut().for_each(|link| link.poll(clock.now(), context, &mut heard));
        heard.clear();
        std::task::Poll::<()>::Pending
    });
    let (store, inbox_store) = tokio::select! {
        store = open_store(&settings, options, &reporter) => store?,
        _ = async { tokio::join!(show_life(&telemetry), dialling) } => unreachable!("it never ends"),
        () = signals.next() => return Ok(false),
        () = sleep_until(clock.instant(ONE_SHOT_PATIENCE)), if options.until_empty => bail!(current_errors(&telemetry)),
    };
    let mut inbox = inbox_store.map(|store| Inbox::start(&store, &telemetry, clock)).transpose()?;
    let policy = Policy::new(&settings, options.until_empty, store.shape().keys_are_indexed());
    let broker_settings = settings.main_broker().clone();
    let encoder = Box::new(move |row: &_, output: &mut _| stream::encode(row, &broker_settings, output));
    let brokers = settings.brokers.iter().zip(&links).map(|(broker, link)| Broker {
        exchanges: broker.exchanges.clone(),
        confirm_timeout: micros(broker.confirm_timeout),
        health: link.health.clone(),
    });
    let driver = Driver {
        outbox: Outbox::new(policy, Brokers(brokers.collect()), &settings.streams.names, encoder, random_seed()?),
        streams: StreamLinks::new(settings.clone(), reporter.clone()),
        traces: settings.tracing.as_ref().map(|tracing| Traces::start(tracing, telemetry.clone())).transpose()?,
        workers: Workers::start(store, settings.clone(), reporter.clone(), database, options.until_empty)?,
        telemetry: reporter,
        settings,
        links,
        own,
        clock,
    };
    let ending = driver.run(&mut signals, &mut inbox).await?;
    await_inbox(inbox, &mut signals).await?;
    match ending {
        Ending::Unsettled => {
            bail!("stopped before every publish was confirmed and marked; those rows will be sent again")
        }
        Ending::GaveUp => bail!(current_errors(&telemetry)),
        ending => {
            tracing::info!(published = telemetry.metrics.published.get(), "stopped");
            Ok(ending == Ending::Emptied)
        }
    }
}

async fn await_inbox(inbox: Option<Inbox>, signals: &mut Signals) -> Result<()> {
    let Some(mut inbox) = inbox else { return Ok(()) };
    loop {
        tokio::select! {
            ended = inbox.ended() => return ended,
            () = signals.next() => inbox.stop(),
        }
    }
}

/// Writers' names and owners' numbers come from these, so no two processes may share one.
fn random_seed() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("cannot get random numbers: {error}"))
}

/// Also returns one of the inbox, if it is to run.
async fn open_store(
    settings: &Arc<Settings>,
    options: Options,
    telemetry: &Reporter,
) -> Result<(Store, Option<Store>)> {
    let mut failures = 0;
    loop {
        sleep(reconnect_pause(failures)).await;
        let opening = async {
            let mut store = Store::open(settings.clone()).await?;
            store.check_position().await?;
            store.tidy_library_tables().await?;
            let inbox = match settings.inbox.queues.is_empty() || options.until_empty {
                true => None,
                false => Some(Store::of_inbox(store.another().session, settings.clone()).await?),
            };
            Ok::<_, anyhow::Error>((store, inbox))
        };
        match opening.await {
            Err(error) if options.wait_for_schema || !(error.is::<SchemaError>() || error.is::<SettingsError>()) => {
                telemetry.failing(Job::Database, &error);
            }
            opened => return opened,
        }
        failures += 1;
    }
}

/// Until the main loop does.
async fn show_life(telemetry: &Telemetry) {
    loop {
        telemetry.tick(0);
        sleep(TICK).await;
    }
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
    duration(if failures == 0 { 0 } else { RECONNECT.after(failures, &mut fastrand::Rng::new()) })
}

fn current_errors(telemetry: &Telemetry) -> String {
    let board = telemetry.board();
    let errors: Vec<_> = board.ours().flat_map(|(_, outbox)| board.errors_of(outbox).into_values()).collect();
    format!("gave up after {:?}: {}", duration(ONE_SHOT_PATIENCE), errors.join("; "))
}
