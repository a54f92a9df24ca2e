//! What the replica that has a queue does beside taking it: counting, nudging the workers, tidying and pruning.

use std::{cell::Cell, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    config::Settings,
    postgres::{CHEAPLY_COUNTED_ROWS, Store},
    relay::pruning::prune,
    telemetry::{InboxJob, QueueReporter},
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const NUDGE_INTERVAL: Duration = Duration::from_secs(1);

/// The unprocessed rows as last counted, and those stored since.
#[derive(Default)]
pub struct Backlog {
    /// `None` until they are counted.
    pub rows: Cell<Option<u64>>,
    pub wants_count: Notify,
    pub has_counted: Notify,
}

pub struct Chores<'a> {
    pub queue: &'a str,
    pub settings: &'a Settings,
    pub store: &'a Mutex<Store>,
    pub reporter: &'a QueueReporter,
    pub backlog: &'a Backlog,
    pub is_owner: watch::Receiver<bool>,
}

impl Chores<'_> {
    pub async fn run(&self) {
        tokio::join!(self.keep_counting(), self.keep_nudging(), self.keep_tidying());
    }

    async fn keep_counting(&self) {
        while self.is_ours().await {
            let count = async |store: &mut Store| store.survey_queues(Some(self.queue), CHEAPLY_COUNTED_ROWS).await;
            let (counted, took) = self.step(count).await;
            if let Some(report) = self.reporter.report(InboxJob::Counting, counted).and_then(|mut all| all.pop()) {
                self.backlog.rows.set(Some(report.backlog()));
                self.reporter.surveyed(report);
                self.backlog.has_counted.notify_one();
            }
            sleep((took * 10).max(Duration::from_millis(100))).await;
            let _ = timeout(SURVEY_INTERVAL.max(took * 40), self.backlog.wants_count.notified()).await;
        }
    }

    async fn keep_nudging(&self) {
        while self.is_ours().await {
            self.reporter.report(InboxJob::Waking, self.store.lock().await.nudge_workers(self.queue).await);
            sleep(NUDGE_INTERVAL).await;
        }
    }

    async fn keep_tidying(&self) {
        while self.is_ours().await {
            let pause = self.reporter.report(InboxJob::Tidying, self.tidy().await);
            sleep(self.settings.relay.sweep_interval.max(pause.unwrap_or_default())).await;
        }
    }

    /// Returns the least pause before the next time.
    async fn tidy(&self) -> Result<Duration> {
        let (swept, took) = self.step(async |store| store.sweep_queue(self.queue).await).await;
        let Some(keep) = swept.map(|()| self.settings.inbox.keep)? else { return Ok(took) };
        let page = async |after| self.step(async |store| store.prune(after, keep).await).await;
        let pause = prune(&self.reporter.telemetry.metrics.inbox.pruned, || *self.is_owner.borrow(), page).await?;
        // The rows of other queues are fruitless too, and a busy queue must still be swept and pruned.
        Ok(took + pause.min(self.settings.relay.sweep_interval * 10))
    }

    async fn step<T>(&self, work: impl AsyncFnOnce(&mut Store) -> T) -> (T, Duration) {
        let (mut store, started) = (self.store.lock().await, Instant::now());
        (work(&mut store).await, started.elapsed())
    }

    async fn is_ours(&self) -> bool {
        self.is_owner.clone().wait_for(|&is_owner| is_owner).await.is_ok()
    }
}
