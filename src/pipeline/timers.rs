//! When to look again at rows that were not due. Times are by the database's clock.
//!
//! Only the nearest timers are kept. The sweep passes every unpublished row and sets the rest as
//! they come near, so a million rows scheduled for tomorrow take no room here.

use std::collections::BTreeSet;

use super::lanes::LaneId;
use crate::message::{Micros, SECOND};

pub const HORIZON: Micros = 600 * SECOND;
const MAX_TIMERS: usize = 131_072;
/// Retries that fail again are paced, so that they leave the broker to the healthy rows.
const RETRY_COST: Micros = SECOND / 500;
const RETRY_BURST: Micros = 256 * RETRY_COST;
const RETRY_BATCH: Micros = 16 * RETRY_COST;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    pub due_at: Micros,
    pub lane: LaneId,
    pub is_retry: bool,
}

#[derive(Default)]
pub struct Timers {
    scheduled: BTreeSet<(Micros, LaneId)>,
    retries: BTreeSet<(Micros, LaneId)>,
    /// The time up to which the retry budget is spent.
    retries_paid_until: Micros,
    overflowed: bool,
}

impl Timers {
    pub fn set(&mut self, now: Micros, timer: Timer) {
        if timer.due_at > now + HORIZON {
            return;
        }
        let timers = if timer.is_retry { &mut self.retries } else { &mut self.scheduled };
        timers.insert((timer.due_at, timer.lane));
        if timers.len() > MAX_TIMERS {
            timers.pop_last();
            self.overflowed = true;
        }
    }

    pub fn next_due(&self) -> Option<Micros> {
        let affordable_at = self.retries_paid_until - RETRY_BURST + RETRY_BATCH;
        let retry = self.retries.first().map(|&(due_at, _)| due_at.max(affordable_at));
        retry.into_iter().chain(self.next_scheduled()).min()
    }

    pub fn next_scheduled(&self) -> Option<Micros> {
        self.scheduled.first().map(|&(due_at, _)| due_at)
    }

    pub fn pop_due(&mut self, now: Micros) -> Option<LaneId> {
        let is_due = |timers: &BTreeSet<(Micros, LaneId)>| timers.first().is_some_and(|&(due_at, _)| due_at <= now);
        let timers = if is_due(&self.retries) && self.retries_paid_until - RETRY_BURST < now {
            self.retries_paid_until = self.retries_paid_until.max(now) + RETRY_COST;
            &mut self.retries
        } else if is_due(&self.scheduled) {
            &mut self.scheduled
        } else {
            return None;
        };
        timers.pop_first().map(|(_, lane)| lane)
    }

    pub fn retry_succeeded(&mut self) {
        self.retries_paid_until -= RETRY_COST;
    }

    /// True once after timers were dropped and there is room for them again.
    pub fn take_sweep_request(&mut self) -> bool {
        let wanted = self.overflowed && self.scheduled.len().max(self.retries.len()) < MAX_TIMERS / 2;
        self.overflowed &= !wanted;
        wanted
    }
}
