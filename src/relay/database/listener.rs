//! Listens for wake-ups on the channels of the outboxes that this replica publishes. Every listener is
//! signalled on every notification, so one that has none does not listen.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::{Notify, mpsc, watch};

use crate::{
    postgres::{Address, Notice, Wakeups, Wanted, listen},
    relay::reconnect_pause,
    telemetry::{DatabaseReporter, Job},
};

const POOLER_RECHECK: Duration = Duration::from_secs(3600);

/// What has come since the main loop last looked.
#[derive(Default)]
pub struct Notices {
    pub by_channel: BTreeMap<String, BTreeSet<Notice>>,
    pub wakeups_work: Option<bool>,
}

#[derive(Clone)]
pub struct Listener {
    channels: watch::Sender<BTreeSet<String>>,
    hushes: mpsc::Sender<String>,
    notices: Arc<Mutex<Notices>>,
    unstarted: Rc<Cell<Option<Thread>>>,
}

struct Thread {
    address: Address,
    wanted: Wanted,
    reporter: DatabaseReporter,
    notices: Arc<Mutex<Notices>>,
    bell: Arc<Notify>,
}

impl Listener {
    /// `table` is that of a lone outbox. `bell` rings when there are notices.
    pub fn new(address: Address, table: Option<String>, reporter: DatabaseReporter, bell: Arc<Notify>) -> Self {
        let ((channels, wanted_channels), (hushes, wanted_hushes)) =
            (watch::channel(BTreeSet::new()), mpsc::channel(1));
        let (wanted, notices) =
            (Wanted { channels: wanted_channels, hushes: wanted_hushes, table }, Arc::<Mutex<_>>::default());
        let thread = Thread { address, wanted, reporter, notices: notices.clone(), bell };
        Self { channels, hushes, notices, unstarted: Rc::new(Some(thread).into()) }
    }

    pub fn set(&self, channel: &str, is_wanted: bool) {
        self.channels.send_if_modified(|channels| {
            if is_wanted { channels.insert(channel.into()) } else { channels.remove(channel) }
        });
        if is_wanted && let Some(thread) = self.unstarted.take() {
            let reporter = thread.reporter.clone();
            // Polling finds the rows all the same.
            if let Err(error) = std::thread::Builder::new().name("listener".into()).spawn(|| thread.run()) {
                reporter.report::<()>(Job::Listening, Err(error.into()));
            }
        }
    }

    pub fn hush(&self, schema: &str) {
        let _ = self.hushes.try_send(schema.into());
    }

    pub fn take_notices(&self) -> Notices {
        std::mem::take(&mut locked(&self.notices))
    }
}

impl Thread {
    /// A dropped `PgListener` leaves a task that waits on its connection without a deadline. Each
    /// attempt therefore has a runtime of its own, which takes that task and socket with it.
    fn run(mut self) {
        let mut failures = 0;
        while let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
            let pause = runtime.block_on(self.attempt(&mut failures));
            runtime.shutdown_background();
            let Some(pause) = pause else { return };
            std::thread::sleep(pause);
        }
    }

    /// Returns how long to pause, or `None` once the relay has stopped.
    async fn attempt(&mut self, failures: &mut u32) -> Option<Duration> {
        let mut channels = self.wanted.channels.clone();
        channels.wait_for(|channels| !channels.is_empty()).await.ok()?;
        let note = |write: &dyn Fn(&mut Notices)| {
            write(&mut locked(&self.notices));
            self.bell.notify_one();
        };
        let on_state = |wakeups: Wakeups| {
            *failures = 0;
            self.reporter.report(Job::Listening, Ok(()));
            self.reporter.wakeups(Some(wakeups.explanation()));
            note(&|notices| notices.wakeups_work = Some(wakeups == Wakeups::Working));
        };
        let on_notice = |channel: &str, notice| {
            note(&|notices| _ = notices.by_channel.entry(channel.into()).or_default().insert(notice))
        };
        let ended = tokio::select! {
            ended = listen(&self.address, &mut self.wanted, on_state, on_notice) => ended.map(|()| POOLER_RECHECK),
            _ = channels.wait_for(BTreeSet::is_empty) => Ok(Duration::ZERO),
        };
        let pause = self.reporter.report(Job::Listening, ended);
        *failures += u32::from(pause.is_none());
        if pause != Some(POOLER_RECHECK) {
            self.reporter.wakeups(None);
            note(&|notices| notices.wakeups_work = Some(false));
        }
        Some(pause.unwrap_or_else(|| reconnect_pause(*failures)))
    }
}

fn locked(notices: &Mutex<Notices>) -> MutexGuard<'_, Notices> {
    notices.lock().unwrap_or_else(PoisonError::into_inner)
}
