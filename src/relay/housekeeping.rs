//! Counting, sweeping, tidying and pruning. They share one connection, apart from those that deliver, and
//! each rests in proportion to its work.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::{Instant, sleep},
};

use crate::{
    config::Settings,
    outbox::{
        BEFORE_ALL, Event, Sweep,
        share::{FIRST_SLOT, Slots},
    },
    postgres::Store,
    telemetry::{Job, Reporter},
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const ONE_SHOT_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
pub const EXACTLY_COUNTED_ROWS: usize = 5_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Housekeeping {
    pub store: Mutex<Store>,
    pub settings: Arc<Settings>,
    pub telemetry: Reporter,
    pub slots: watch::Receiver<Slots>,
    pub events: mpsc::Sender<Event>,
    pub until_empty: bool,
}

impl Housekeeping {
    pub async fn run(self, sweeps: mpsc::Receiver<Sweep>) {
        tokio::join!(self.keep_counting(), self.keep_sweeping(sweeps), self.keep_tidying(), self.keep_pruning());
    }

    async fn keep_counting(&self) {
        loop {
            if *self.slots.borrow() == 0 && !self.until_empty {
                self.telemetry.change(|board| board.survey = None);
                self.telemetry.working(Job::Counting);
                self.store.lock().await.session().disconnect();
                if self.slots.clone().wait_for(|&slots| slots != 0).await.is_err() {
                    return;
                }
            }
            let (survey, took) = self.step(async |store| store.survey(EXACTLY_COUNTED_ROWS).await).await;
            let survey = self.telemetry.report(Job::Counting, survey);
            if let Some(survey) = &survey {
                let _ = self.events.send(Event::Counted(survey.sendable)).await;
            }
            self.telemetry.change(|board| board.survey = survey.map(Box::new));
            let interval = if self.until_empty { ONE_SHOT_SURVEY_INTERVAL } else { SURVEY_INTERVAL };
            sleep(interval.max(took * 50).min(SURVEY_INTERVAL * 12)).await;
        }
    }

    async fn keep_sweeping(&self, mut sweeps: mpsc::Receiver<Sweep>) {
        while let Some(sweep) = sweeps.recv().await {
            let hints = self.store.lock().await.sweep(sweep).await;
            let _ = self.events.send(Event::Swept(self.telemetry.report(Job::Sweeping, hints))).await;
        }
    }

    async fn keep_tidying(&self) {
        while self.slots.clone().wait_for(has_first_slot).await.is_ok() {
            self.telemetry.report(Job::Checking, self.tidy().await);
            sleep(self.settings.relay.sweep_interval).await;
        }
    }

    async fn tidy(&self) -> Result<()> {
        let mut next = Some(BEFORE_ALL);
        while let Some(after) = next {
            let (last, took) = self.step(async |store| store.tidy_records(after).await).await;
            next = last?;
            sleep(took * 9).await;
        }
        loop {
            let (has_more, took) = self.step(async |store| store.tidy_replays().await).await;
            if !has_more? {
                break;
            }
            sleep(took * 4).await;
        }
        let mut store = self.store.lock().await;
        store.tidy_batches().await?;
        store.check_position().await?;
        store.tidy_library_tables().await
    }

    async fn keep_pruning(&self) {
        let Some(keep) = self.settings.retention else { return };
        while self.slots.clone().wait_for(has_first_slot).await.is_ok() {
            let pruned = self.prune(keep).await;
            let fruitless = self.telemetry.report(Job::Pruning, pruned).unwrap_or_default();
            // Old unpublished rows are walked over by every pass, so a pass that met many comes rarely.
            sleep(PRUNE_INTERVAL.min(keep.max(Duration::from_secs(1))).max(fruitless * 100)).await;
        }
    }

    /// Returns the time spent on pages that had nothing to delete.
    async fn prune(&self, keep: Duration) -> Result<Duration> {
        let (mut next, mut fruitless) = (Some(BEFORE_ALL), Duration::ZERO);
        while let Some(after) = next.filter(|_| has_first_slot(&self.slots.borrow())) {
            let (page, took) = self.step(async |store| store.prune(after, keep).await).await;
            let (last, deleted) = page?;
            self.telemetry.telemetry.metrics.pruned.inc_by(deleted);
            fruitless += if deleted == 0 { took } else { Duration::ZERO };
            next = last;
            sleep(took * 2).await;
        }
        Ok(fruitless)
    }

    async fn step<T>(&self, work: impl AsyncFnOnce(&mut Store) -> Result<T>) -> (Result<T>, Duration) {
        let mut store = self.store.lock().await;
        let started = Instant::now();
        (work(&mut store).await, started.elapsed())
    }
}

fn has_first_slot(slots: &Slots) -> bool {
    slots & FIRST_SLOT != 0
}
