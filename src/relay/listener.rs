//! Listens for wake-ups while this replica has slots. Every listener is signalled on every
//! notification, so one that stands by does not listen.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Notify, mpsc, watch};

use super::reconnect_pause;
use crate::{
    config::Settings,
    outbox::{Event, share::Slots},
    postgres::{Address, Notice, Wakeups, listen},
    telemetry::{DatabaseReporter, Job},
};

const POOLER_RECHECK: Duration = Duration::from_secs(3600);

pub struct Listener {
    pub settings: Arc<Settings>,
    pub telemetry: DatabaseReporter,
    pub address: Address,
    pub slots: watch::Receiver<Slots>,
    pub events: mpsc::Sender<Event>,
    pub inserted: Arc<Notify>,
    pub hush: Arc<Notify>,
}

impl Listener {
    /// A dropped `PgListener` leaves a task that waits on its connection without a deadline. Each
    /// attempt therefore has a runtime of its own, which takes that task and socket with it.
    pub fn spawn(mut self) -> std::io::Result<()> {
        let attempts = move || {
            let mut failures = 0;
            while let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                let pause = runtime.block_on(self.attempt(&mut failures));
                runtime.shutdown_background();
                let Some(pause) = pause else { return };
                std::thread::sleep(pause);
            }
        };
        std::thread::Builder::new().name("listener".into()).spawn(attempts).map(drop)
    }

    /// Returns how long to pause, or `None` once the relay has stopped.
    async fn attempt(&mut self, failures: &mut u32) -> Option<Duration> {
        self.slots.wait_for(|&slots| slots != 0).await.ok()?;
        let report = |notice| match notice {
            Notice::Inserted => self.inserted.notify_one(),
            Notice::Noted => {
                self.inserted.notify_one();
                // A stream of these must leave room for the other events.
                if self.events.capacity() > 1 {
                    let _ = self.events.try_send(Event::Noted);
                }
            }
            Notice::Changed => drop(self.events.try_send(Event::Changed)),
            Notice::State(wakeups) => {
                *failures = 0;
                self.telemetry.report(Job::Listening, Ok(()));
                self.telemetry.wakeups(Some(wakeups.explanation()));
                let _ = self.events.try_send(Event::WakeupsWork(wakeups == Wakeups::Working));
            }
        };
        let ended = tokio::select! {
            ended = listen(&self.settings, &self.address, &self.hush, report) => Some(ended),
            _ = self.slots.wait_for(|&slots| slots == 0) => None,
        };
        let pause = match ended {
            Some(Ok(())) => return Some(POOLER_RECHECK),
            Some(Err(error)) => {
                self.telemetry.report::<()>(Job::Listening, Err(error));
                *failures += 1;
                reconnect_pause(*failures)
            }
            None => {
                self.telemetry.report(Job::Listening, Ok(()));
                Duration::ZERO
            }
        };
        self.telemetry.wakeups(None);
        self.events.send(Event::WakeupsWork(false)).await.ok()?;
        Some(pause)
    }
}
