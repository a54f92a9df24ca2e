//! When to look again at rows that were not due. Times are by the database's clock.
//!
//! Only the nearest timers are kept, so a million rows scheduled for tomorrow take no room. A sweep
//! sets the rest before the earliest of them is due.

use std::collections::BTreeSet;

use crate::{
    message::{LaneId, Micros, SECOND},
    outbox::Policy,
};

/// Retries that fail again are paced, so that they leave the broker to the healthy rows.
const RETRY_COST: Micros = SECOND / 500;
const RETRY_BURST: Micros = 256 * RETRY_COST;
const RETRY_BATCH: Micros = 16 * RETRY_COST;

#[derive(Clone, Copy, Debug)]
pub struct Timer {
    pub due_at: Micros,
    pub lane: LaneId,
    pub is_retry: bool,
}

#[derive(Default)]
struct Queue {
    timers: BTreeSet<(Micros, LaneId)>,
    /// The earliest timer that there was no room for.
    first_dropped: Option<Micros>,
}

impl Queue {
    fn first(&self) -> Option<Micros> {
        self.timers.first().map(|&(due_at, _)| due_at)
    }

    fn is_due(&self, now: Micros) -> bool {
        self.first().is_some_and(|due_at| due_at <= now)
    }

    /// Rows that keep failing can keep it full, and must not keep the others out.
    fn wants_its_dropped(&self, capacity: usize) -> bool {
        self.first_dropped.is_some_and(|dropped| self.timers.len() <= capacity / 2 || !self.is_due(dropped))
    }
}

pub struct Timers {
    capacity: usize,
    horizon: Micros,
    scheduled: Queue,
    retries: Queue,
    /// The time up to which the retry budget is spent.
    retries_paid_until: Micros,
    first_beyond_horizon: Option<Micros>,
}

impl Timers {
    pub fn new(policy: &Policy) -> Self {
        Self {
            capacity: policy.timers,
            horizon: policy.timer_horizon,
            scheduled: Queue::default(),
            retries: Queue::default(),
            retries_paid_until: 0,
            first_beyond_horizon: None,
        }
    }

    pub fn set(&mut self, now: Micros, timer: Timer) {
        if timer.due_at > now + self.horizon {
            return self.left_out(timer.due_at);
        }
        let queue = if timer.is_retry { &mut self.retries } else { &mut self.scheduled };
        queue.timers.insert((timer.due_at, timer.lane));
        if queue.timers.len() > self.capacity {
            let dropped = queue.timers.pop_last().map(|(due_at, _)| due_at);
            queue.first_dropped = queue.first_dropped.into_iter().chain(dropped).min();
        }
    }

    pub fn left_out(&mut self, due_at: Micros) {
        self.first_beyond_horizon = Some(self.first_beyond_horizon.map_or(due_at, |first| first.min(due_at)));
    }

    pub fn next_due(&self) -> Option<Micros> {
        let affordable_at = self.retries_paid_until - RETRY_BURST + RETRY_BATCH;
        self.retries.first().map(|due_at| due_at.max(affordable_at)).into_iter().chain(self.scheduled.first()).min()
    }

    /// Whether a lane other than a retry's waits to be read.
    pub fn any_came_due(&self, now: Micros) -> bool {
        self.scheduled.is_due(now)
    }

    /// A sweep must wait then, or it would drop the same timers each time round.
    pub fn is_congested(&self, now: Micros) -> bool {
        self.scheduled.timers.len() > self.capacity / 2 && self.scheduled.is_due(now)
    }

    pub fn pop_due(&mut self, now: Micros) -> Option<LaneId> {
        let queue = if self.retries.is_due(now) && self.retries_paid_until - RETRY_BURST < now {
            self.retries_paid_until = self.retries_paid_until.max(now) + RETRY_COST;
            &mut self.retries
        } else if self.scheduled.is_due(now) {
            &mut self.scheduled
        } else {
            return None;
        };
        queue.timers.pop_first().map(|(_, lane)| lane)
    }

    pub fn retry_succeeded(&mut self) {
        self.retries_paid_until -= RETRY_COST;
    }

    /// When a sweep should start, to set the timers that were not kept.
    pub fn sweep_wanted_at(&self) -> Option<Micros> {
        match [&self.scheduled, &self.retries].iter().any(|queue| queue.wants_its_dropped(self.capacity)) {
            true => Some(0),
            false => self.first_beyond_horizon.map(|due_at| due_at - self.horizon / 2),
        }
    }

    pub fn sweep_started(&mut self) {
        (self.scheduled.first_dropped, self.retries.first_dropped, self.first_beyond_horizon) = (None, None, None);
    }
}
