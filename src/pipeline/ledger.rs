//! The rows that the pipeline knows of, and the outcomes that are still to be written.
//!
//! A row stays known until no read can still return its old state: until its outcome is written
//! and the read that was under way at that time has ended.

use rustc_hash::FxHashMap;

use super::{Timer, lanes::LaneId};
use crate::message::{Caution, Failure, Key, MILLISECOND, Micros, RowId, SECOND};

/// How long an outcome waits for others to share its statement.
const LINGER: Micros = 20 * MILLISECOND;
const LOCKED_ROW_PAUSE: Micros = SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Known {
    /// Queued, unconfirmed or confirmed.
    Underway,
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub id: RowId,
    pub stamp: i64,
    pub has_failure_record: bool,
}

#[derive(Clone, Debug)]
pub struct FailureRecord {
    pub id: RowId,
    pub stamp: i64,
    pub key: Option<Key>,
    pub attempts: u32,
    /// `None` makes the row dead.
    pub next_attempt_at: Option<Micros>,
    pub caution: Caution,
    pub failure: Failure,
    pub exchange: String,
    pub routing_key: String,
}

#[derive(Debug, Default)]
pub struct Write {
    /// In id order.
    pub marks: Vec<Mark>,
    pub failures: Vec<FailureRecord>,
}

impl Write {
    fn len(&self) -> usize {
        self.marks.len() + self.failures.len()
    }
}

#[derive(Default)]
pub struct Ledger {
    known: FxHashMap<RowId, Known>,
    waiting: Write,
    write_at: Micros,
    being_written: usize,
    /// Marks whose rows another session had locked.
    locked: Vec<Mark>,
    locked_until: Micros,
    written: Vec<(RowId, Option<Timer>)>,
}

impl Ledger {
    pub fn get(&self, id: RowId) -> Option<Known> {
        self.known.get(&id).copied()
    }

    pub fn admit(&mut self, id: RowId) {
        self.known.insert(id, Known::Underway);
    }

    pub fn forget(&mut self, id: RowId) {
        self.known.remove(&id);
    }

    pub fn unwritten(&self) -> usize {
        self.waiting.len() + self.being_written + self.locked.len()
    }

    pub fn confirmed(&mut self, now: Micros, mark: Mark) {
        self.start_lingering(now);
        self.waiting.marks.push(mark);
    }

    pub fn failed(&mut self, now: Micros, record: FailureRecord) {
        self.start_lingering(now);
        self.known.insert(record.id, Known::Failed);
        self.waiting.failures.push(record);
    }

    /// When the next write is due, given that `batch` outcomes are worth a statement at once.
    pub fn write_due_at(&self, batch: usize) -> Option<Micros> {
        match self.waiting.len() {
            _ if self.being_written > 0 => None,
            0 => (!self.locked.is_empty()).then_some(self.locked_until),
            waiting if waiting >= batch => Some(Micros::MIN),
            _ => Some(self.write_at),
        }
    }

    pub fn start_write(&mut self, now: Micros) -> Write {
        let mut write = std::mem::take(&mut self.waiting);
        if now >= self.locked_until {
            write.marks.append(&mut self.locked);
        }
        write.marks.sort_unstable_by_key(|mark| mark.id);
        self.being_written = write.len();
        write
    }

    pub fn finish_write(&mut self, now: Micros, write: Write, locked: &[RowId]) {
        self.being_written = 0;
        for mark in write.marks {
            if locked.contains(&mark.id) {
                self.locked.push(mark);
                self.locked_until = now + LOCKED_ROW_PAUSE;
            } else {
                self.written.push((mark.id, None));
            }
        }
        self.written.extend(write.failures.iter().map(|record| {
            let lane = LaneId::of(record.id, record.key);
            (record.id, record.next_attempt_at.map(|due_at| Timer { due_at, lane, is_retry: true }))
        }));
    }

    /// Forgets the rows whose outcomes are written. Call it only between reads.
    pub fn release(&mut self, mut set_timer: impl FnMut(Timer)) {
        for (id, timer) in self.written.drain(..) {
            self.known.remove(&id);
            timer.into_iter().for_each(&mut set_timer);
        }
    }

    fn start_lingering(&mut self, now: Micros) {
        if self.waiting.len() == 0 {
            self.write_at = now + LINGER;
        }
    }
}
