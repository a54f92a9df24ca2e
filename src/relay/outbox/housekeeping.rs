//! Counting, tidying and pruning one outbox. Each rests in proportion to its work.

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::desk::{Desk, Kind};
use crate::{
    outbox::{
        BEFORE_ALL,
        share::{FIRST_SLOT, Slots},
    },
    postgres::{CHEAPLY_COUNTED_ROWS, Store},
    relay::pruning::prune,
    telemetry::Job,
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const ONE_SHOT_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
const PRUNE_INTERVAL: Duration = Duration::from_secs(30);
/// One of many outboxes is tidied and pruned, and glanced at while it rests, this many times less often.
pub const RARER: u32 = 10;
/// The rows that woke it go before its count.
const PAUSE_AFTER_WAKING: Duration = Duration::from_secs(1);
const LONGEST_SHARED_REST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
pub struct Charge {
    /// Those that this replica has, or had when the outbox went to rest.
    pub slots: Slots,
    pub is_awake: bool,
    /// Each time this changes, each chore is done once more although the outbox rests.
    pub calls: u64,
}

pub struct Housekeeping {
    pub desk: Rc<Desk>,
    pub charge: watch::Receiver<Charge>,
    pub until_empty: bool,
}

impl Housekeeping {
    /// `counted` is told how many rows could go.
    pub async fn run(self, counted: impl Fn(u64)) {
        tokio::join!(self.keep_counting(counted), self.keep_tidying(), self.keep_pruning());
    }

    async fn keep_counting(&self, counted: impl Fn(u64)) {
        let (reporter, mut answered) = (&self.desk.reporter, None);
        let is_ours = |slots| slots != 0 || self.until_empty;
        loop {
            if !is_ours(self.charge.borrow().slots) {
                reporter.surveyed(None);
                reporter.working(Job::Counting);
            }
            let Some(calls) = self.is_called(answered, is_ours, PAUSE_AFTER_WAKING).await else { return };
            Box::pin(self.desk.save_refusals(Kind::Chore)).await;
            let (survey, took) = self.step(async |store| store.survey(CHEAPLY_COUNTED_ROWS).await).await;
            let survey = reporter.report(Job::Counting, survey);
            answered = survey.is_some().then_some(calls);
            survey.iter().for_each(|survey| counted(survey.sendable));
            reporter.surveyed(survey);
            let interval = if self.until_empty { ONE_SHOT_SURVEY_INTERVAL } else { SURVEY_INTERVAL };
            sleep(interval.max(took * 50).min(SURVEY_INTERVAL * 12)).await;
        }
    }

    async fn keep_tidying(&self) {
        let mut answered = None;
        while let Some(calls) = self.is_called_for_upkeep(answered).await {
            answered = self.desk.reporter.report(Job::Checking, Box::pin(self.tidy()).await).map(|()| calls);
            sleep(self.desk.settings.relay.sweep_interval * self.rarity(answered)).await;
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
        let rest = async |store: &mut Store| {
            store.tidy_batches().await?;
            store.check_position().await?;
            store.tidy_library_tables().await
        };
        self.step(rest).await.0
    }

    async fn keep_pruning(&self) {
        let (Some(keep), mut answered) = (self.desk.settings.retention, None) else { return };
        let reporter = &self.desk.reporter;
        while let Some(calls) = self.is_called_for_upkeep(answered).await {
            let is_ours = || has_first_slot(self.charge.borrow().slots);
            let page = async |after| self.step(async |store| store.prune(after, keep).await).await;
            let pause = reporter.report(Job::Pruning, prune(&reporter.telemetry.metrics.pruned, is_ours, page).await);
            answered = pause.map(|_| calls);
            let interval = (PRUNE_INTERVAL * self.rarity(answered)).min(keep.max(Duration::from_secs(1)));
            sleep(interval.max(pause.unwrap_or_default())).await;
        }
    }

    /// Tidying and pruning are for the owner of the first slot, and can wait a sweep interval after a waking.
    async fn is_called_for_upkeep(&self, answered: Option<u64>) -> Option<u64> {
        self.is_called(answered, has_first_slot, self.desk.settings.relay.sweep_interval).await
    }

    /// Waits until a chore is due that was last done for the call `answered`. `None` once the outbox is gone.
    async fn is_called(
        &self,
        answered: Option<u64>,
        is_ours: impl Fn(Slots) -> bool,
        after_waking: Duration,
    ) -> Option<u64> {
        let is_due = |charge: &Charge| is_ours(charge.slots) && (charge.is_awake || Some(charge.calls) != answered);
        let (mut charge, was_due) = (self.charge.clone(), is_due(&self.charge.borrow()));
        let calls = charge.wait_for(is_due).await.ok()?.calls;
        if !was_due && self.is_shared() {
            sleep(after_waking).await;
        }
        Some(calls)
    }

    /// The rest of one among many is taken on the connection, so that all together stay a small load.
    async fn step<T>(&self, work: impl AsyncFnOnce(&mut Store) -> Result<T>) -> (Result<T>, Duration) {
        let mut took = Duration::ZERO;
        let timed = async |store: &mut Store| {
            let started = Instant::now();
            let result = work(store).await;
            took = started.elapsed();
            if self.is_shared() {
                sleep((took * 9).min(LONGEST_SHARED_REST)).await;
            }
            result
        };
        // Thousands of these may be waiting, and should be small.
        (Box::pin(self.desk.ask(Kind::Chore, timed)).await, took)
    }

    fn rarity(&self, answered: Option<u64>) -> u32 {
        if self.is_shared() && answered.is_some() { RARER } else { 1 }
    }

    fn is_shared(&self) -> bool {
        self.desk.settings.is_one_of_many && !self.until_empty
    }
}

fn has_first_slot(slots: Slots) -> bool {
    slots & FIRST_SLOT != 0
}
