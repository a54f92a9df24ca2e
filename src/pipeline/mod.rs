//! Every decision about reading, sending, retrying and marking, with no I/O and no clock.
//!
//! The table holds the truth, and all that is here can be thrown away and read again. The driver
//! asks `next_read`, `next_publish` and `next_write` what to do, reports what came of it, and
//! sleeps until `next_deadline`. One read and one write are under way at a time.
//!
//! Order rests on one local rule: a row is sent only after this pipeline has seen every earlier
//! unpublished row of its key confirmed. Leases only prevent duplicates.

mod backoff;
mod cursor;
mod lanes;
mod ledger;
mod reading;
mod sending;
pub mod share;
#[cfg(test)]
mod simulation;
mod timers;
mod triage;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

pub use self::{
    backoff::Backoff,
    cursor::{BEFORE_ALL, Census, Snapshot, Span, Writer},
    lanes::{LaneId, Refill},
    ledger::{FailureRecord, Mark, Write},
    reading::{Found, Page, Read, Reply, Standing},
    sending::Settled,
    timers::{HORIZON, Timer},
};
use self::{
    cursor::Cursor,
    lanes::{Lanes, Queued},
    ledger::Ledger,
    reading::Pace,
    share::Slots,
    timers::Timers,
    triage::Triage,
};
use crate::message::{Micros, Route, RowId};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub window_rows: usize,
    pub window_bytes: usize,
    pub pipelined: bool,
    page_rows: usize,
    read_ahead_rows: usize,
    lane_rows: usize,
    lane_bytes: usize,
    parked_keys: usize,
}

impl Limits {
    pub fn new(window_rows: usize, window_bytes: usize, pipelined: bool) -> Self {
        Self {
            window_rows,
            window_bytes,
            pipelined,
            page_rows: window_rows.clamp(256, 4096),
            read_ahead_rows: 2 * window_rows.max(256),
            // A pipelined key drains as fast as the scan feeds it, so it never needs to fall behind.
            lane_rows: if pipelined { usize::MAX } else { 32 },
            lane_bytes: if pipelined { usize::MAX } else { window_bytes.div_ceil(8) },
            parked_keys: 1_500_000,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    pub backoff: Backoff,
    pub max_attempts: u32,
}

pub struct Pipeline {
    limits: Limits,
    retry: RetryPolicy,
    random: fastrand::Rng,
    slots: Slots,
    /// The database's clock less the driver's.
    clock_offset: Micros,
    cursor: Cursor,
    pace: Pace,
    poll_interval: Micros,
    reading: Option<Read>,
    /// The read under way was asked for before a restart.
    read_is_stale: bool,
    lanes: Lanes,
    timers: Timers,
    ledger: Ledger,
    triage: Triage,
    unconfirmed: FxHashMap<RowId, (Queued, Route)>,
    unconfirmed_bytes: usize,
    /// The unconfirmed rows are from before a restart, and belong to no lane.
    draining: bool,
    /// Lanes whose first row waits for the side channel.
    side_queue: VecDeque<LaneId>,
    on_side_channel: Option<RowId>,
    /// A suspect has just lost the connection, so the other rows get a turn first.
    main_goes_first: bool,
    settled: Vec<Settled>,
}

impl Pipeline {
    pub fn new(limits: Limits, retry: RetryPolicy, poll_interval: Micros, seed: u64) -> Self {
        Self {
            limits,
            retry,
            random: fastrand::Rng::with_seed(seed),
            slots: 0,
            clock_offset: 0,
            cursor: Cursor::new(),
            pace: Pace::new(limits),
            poll_interval,
            reading: None,
            read_is_stale: false,
            lanes: Lanes::new(limits),
            timers: Timers::default(),
            ledger: Ledger::default(),
            triage: Triage::default(),
            unconfirmed: FxHashMap::default(),
            unconfirmed_bytes: 0,
            draining: false,
            side_queue: VecDeque::new(),
            on_side_channel: None,
            main_goes_first: false,
            settled: Vec::new(),
        }
    }

    /// Drops all that was read and starts from the head of the table, on these slots. What is
    /// unconfirmed is settled first, and what is settled is still written.
    pub fn restart(&mut self, slots: Slots) {
        for row in self.lanes.queued() {
            self.ledger.forget(row.id);
        }
        self.slots = slots;
        self.cursor = Cursor::new();
        self.pace = Pace::new(self.limits);
        self.lanes = Lanes::new(self.limits);
        self.timers = Timers::default();
        self.side_queue.clear();
        self.read_is_stale = self.reading.is_some();
        self.draining = !self.unconfirmed.is_empty();
    }

    pub fn next_write(&mut self, now: Micros) -> Option<Write> {
        self.write_due_at().is_some_and(|due_at| due_at <= now).then(|| self.ledger.start_write(now))
    }

    /// Takes back a write that succeeded, but for the marks of the `locked` rows.
    pub fn written(&mut self, now: Micros, write: Write, locked: &[RowId]) {
        self.ledger.finish_write(now, write, locked);
    }

    /// When to ask again, if nothing is reported before.
    pub fn next_deadline(&self) -> Option<Micros> {
        self.read_due_at().into_iter().chain(self.write_due_at()).min()
    }

    pub fn slots(&self) -> Slots {
        self.slots
    }

    pub fn position(&self) -> RowId {
        self.cursor.position()
    }

    pub fn unconfirmed(&self) -> usize {
        self.unconfirmed.len()
    }

    /// Whether every row that was sent has its outcome in the database.
    pub fn is_settled(&self) -> bool {
        self.unconfirmed.is_empty() && self.ledger.unwritten() == 0
    }

    /// Whether every due row has been tried.
    pub fn is_idle(&self, now: Micros) -> bool {
        let nothing_came_due = self.timers.next_scheduled().is_none_or(|due_at| due_at > self.database_time(now));
        self.pace.caught_up && self.lanes.is_empty() && self.is_settled() && nothing_came_due
    }

    /// How long the oldest row in memory has been due.
    pub fn oldest_age(&self, now: Micros) -> Option<Micros> {
        let unconfirmed = self.unconfirmed.values().map(|(queued, _)| &*queued.row);
        let oldest = self.lanes.queued().chain(unconfirmed).filter_map(|row| row.due_since).min()?;
        Some(self.database_time(now).saturating_sub(oldest).max(0))
    }

    pub fn database_time(&self, now: Micros) -> Micros {
        now + self.clock_offset
    }

    fn write_due_at(&self) -> Option<Micros> {
        let is_stopping = self.slots == 0;
        self.ledger.write_due_at(if is_stopping { 1 } else { self.limits.window_rows.div_ceil(2) })
    }
}
