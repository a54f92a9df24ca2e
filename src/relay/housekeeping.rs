//! Counting, sweeping and pruning. They share one connection, apart from those that deliver, and
//! each rests in proportion to its work.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{Mutex, Notify, mpsc, watch},
    time::{Instant, sleep, timeout},
};

use super::driver::Event;
use crate::{
    config::Settings,
    message::RowId,
    pipeline::{BEFORE_ALL, share::Slots},
    postgres::Store,
    telemetry::{Job, Telemetry},
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const ONE_SHOT_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
const EXACTLY_COUNTED_ROWS: usize = 5_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(30);

/// What the pipeline has taken on, and how far it has read.
#[derive(Clone, Copy, PartialEq)]
pub struct Scope {
    pub slots: Slots,
    pub position: RowId,
}

pub struct Housekeeping {
    pub store: Mutex<Store>,
    pub settings: Arc<Settings>,
    pub telemetry: Arc<Telemetry>,
    pub scope: watch::Receiver<Scope>,
    pub sweep_now: Arc<Notify>,
    pub events: mpsc::Sender<Event>,
    pub until_empty: bool,
}

impl Housekeeping {
    pub async fn run(self) {
        tokio::join!(self.keep_counting(), self.keep_sweeping(), self.keep_pruning());
    }

    async fn keep_counting(&self) {
        loop {
            if self.scope.borrow().slots == 0 && !self.until_empty {
                self.telemetry.surveyed(None);
                self.telemetry.working(Job::Counting);
                self.store.lock().await.session().disconnect();
                if self.scope.clone().wait_for(|scope| scope.slots != 0).await.is_err() {
                    return;
                }
            }
            let (survey, took) = self.step(async |store| store.survey(EXACTLY_COUNTED_ROWS).await).await;
            let survey = self.report(Job::Counting, survey);
            if let Some(survey) = &survey {
                let _ = self.events.send(Event::Counted { pending: survey.counts.pending }).await;
            }
            self.telemetry.surveyed(survey);
            let interval = if self.until_empty { ONE_SHOT_SURVEY_INTERVAL } else { SURVEY_INTERVAL };
            sleep(interval.max(took * 50).min(SURVEY_INTERVAL * 12)).await;
        }
    }

    async fn keep_sweeping(&self) {
        loop {
            let is_urgent = timeout(self.settings.relay.sweep_interval, self.sweep_now.notified()).await.is_ok();
            let swept = self.sweep(if is_urgent { 1 } else { 9 }).await;
            self.report(Job::Sweeping, swept);
        }
    }

    async fn sweep(&self, rest_factor: u32) -> Result<()> {
        let Scope { slots, position } = *self.scope.borrow();
        let mut next = (slots != 0).then_some(BEFORE_ALL);
        while let Some(after) = next {
            let (page, took) = self.step(async |store| store.sweep(after, position, slots).await).await;
            let (last, timers) = page?;
            let _ = self.events.send(Event::Swept(timers)).await;
            next = last;
            sleep(took * rest_factor).await;
        }
        let mut next = self.has_first_slot().then_some(BEFORE_ALL);
        while let Some(after) = next {
            let (last, took) = self.step(async |store| store.forget_orphaned_failures(after).await).await;
            next = last?;
            sleep(took * rest_factor).await;
        }
        if self.has_first_slot() { self.store.lock().await.check_position().await } else { Ok(()) }
    }

    async fn keep_pruning(&self) {
        let Some(keep) = self.settings.retention else { return };
        while self.scope.clone().wait_for(|scope| scope.slots & 1 == 1).await.is_ok() {
            let pruned = self.prune(keep).await;
            let fruitless = self.report(Job::Pruning, pruned).unwrap_or_default();
            // Old unpublished rows are walked over by every pass, so a pass that met many comes rarely.
            sleep(PRUNE_INTERVAL.min(keep.max(Duration::from_secs(1))).max(fruitless * 100)).await;
        }
    }

    /// Returns the time spent on pages that had nothing to delete.
    async fn prune(&self, keep: Duration) -> Result<Duration> {
        let (mut next, mut fruitless) = (Some(BEFORE_ALL), Duration::ZERO);
        while let Some(after) = next.filter(|_| self.has_first_slot()) {
            let (page, took) = self.step(async |store| store.prune(after, keep).await).await;
            let (last, deleted) = page?;
            self.telemetry.metrics.pruned.inc_by(deleted);
            fruitless += if deleted == 0 { took } else { Duration::ZERO };
            next = last;
            sleep(took * 2).await;
        }
        Ok(fruitless)
    }

    /// Its owner does the work that concerns the whole table.
    fn has_first_slot(&self) -> bool {
        self.scope.borrow().slots & 1 == 1
    }

    async fn step<T>(&self, work: impl AsyncFnOnce(&mut Store) -> Result<T>) -> (Result<T>, Duration) {
        let mut store = self.store.lock().await;
        let started = Instant::now();
        (work(&mut store).await, started.elapsed())
    }

    fn report<T>(&self, job: Job, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => drop(self.telemetry.working(job)),
            Err(error) => self.telemetry.failing(job, error),
        }
        result.ok()
    }
}
