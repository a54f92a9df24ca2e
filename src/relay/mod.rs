//! Drives the pipeline: one loop owns it and the broker link, and tasks do the database's work.

mod driver;
mod housekeeping;
mod lease;
mod listener;
mod workers;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, sleep_until},
};

use self::driver::Driver;
use crate::{
    config::{Settings, SettingsError},
    message::{MILLISECOND, Micros, SECOND},
    pipeline::Backoff,
    postgres::{SchemaError, Store},
    telemetry::{Job, Telemetry},
};

const TICK: Duration = Duration::from_secs(1);
const RECONNECT: Backoff = Backoff { initial: 50 * MILLISECOND, max: 2 * SECOND };
/// How long `--until-empty` waits for a server. The daemon waits for ever.
const ONE_SHOT_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Options {
    pub until_empty: bool,
    pub wait_for_schema: bool,
}

pub enum Ending {
    Signalled,
    Emptied,
}

pub async fn run(
    settings: Arc<Settings>,
    options: Options,
    telemetry: Arc<Telemetry>,
    mut signals: Signals,
) -> Result<Ending> {
    let started = Instant::now();
    let mut failures = 0;
    // The broker is dialled meanwhile, so that its state is reported even with the database down.
    let mut broker = workers::Dialler::start(settings.clone(), telemetry.clone());
    // Shows that the process is alive until the main loop does.
    let mut ticking = Box::pin(async {
        loop {
            telemetry.tick(started.elapsed(), 0, None);
            sleep(TICK).await;
        }
    });
    let store = loop {
        let attempt = async {
            sleep(reconnect_pause(failures)).await;
            Store::open(settings.clone()).await
        };
        let opened = tokio::select! {
            opened = attempt => opened,
            _ = &mut ticking => unreachable!("it never ends"),
            () = signals.next() => return Ok(Ending::Signalled),
            () = sleep_until(started + ONE_SHOT_PATIENCE), if options.until_empty => bail!(current_errors(&telemetry)),
        };
        match opened {
            Ok(store) => break store,
            Err(error) if !options.wait_for_schema && (error.is::<SchemaError>() || error.is::<SettingsError>()) => {
                return Err(error);
            }
            Err(error) => telemetry.failing(Job::Database, &error),
        }
        failures += 1;
    };
    drop(ticking);
    Driver::start(settings, options, telemetry, store, started)?.run(&mut signals, &mut broker).await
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
    let errors: Vec<_> = telemetry.board().errors.values().cloned().collect();
    format!("gave up after {ONE_SHOT_PATIENCE:?}: {}", errors.join("; "))
}

fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

fn duration(micros: Micros) -> Duration {
    Duration::from_micros(micros.max(0) as u64)
}
