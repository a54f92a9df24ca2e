//! The settler: writes outcomes to the table in batches, and decides when a failed row goes again.
//!
//! A write is repeated until it succeeds, since its rows are at the broker. It is void only when its
//! server is gone: there, the same ticket may name another row.

use std::collections::BTreeMap;

use super::{Policy, reader::Timer, window::Culprit};
use crate::{
    backoff::retry_pause,
    message::{Failure, Key, LaneId, MILLISECOND, Micros, Reason, Row, RowId, Server, Ticket, Version, clipped},
};

/// How long an outcome waits for others to share its statement.
const LINGER: Micros = 20 * MILLISECOND;
/// Each of many outboxes has few rows at a time, and a statement costs as much as fifty marks.
const LINGER_AMONG_MANY: Micros = 100 * MILLISECOND;

#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub ticket: Ticket,
    pub key: Option<Key>,
    pub has_failed: bool,
    /// It is in a stream under a number, so a crash may undo this mark and repeat nothing.
    pub is_numbered: bool,
    /// Of the message that was confirmed, if it was this replica that sent it.
    digest: Option<u64>,
    refusals: u32,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub ticket: Ticket,
    pub key: Option<Key>,
    pub attempts: u32,
    /// `None` makes the row dead.
    pub next_attempt_at: Option<Micros>,
    pub failure: Failure,
    /// The exchange and the routing key. `None` leaves it to the table to say.
    pub destination: Option<(String, String)>,
    /// The row waits at a gate, and the record only says so.
    is_note: bool,
}

/// Every ticket in it is for `server`, and both lists are in id order.
#[derive(Clone, Debug, Default)]
pub struct Write {
    pub server: Server,
    pub marks: Vec<Mark>,
    pub records: Vec<Record>,
}

/// Where a write did not do as it was asked.
#[derive(Debug, Default)]
pub struct Written {
    /// Marks whose rows are still unpublished, but not as they were sent. In id order.
    pub changed: Vec<RowId>,
    /// Marks that were refused, each with the version that its row has now. In id order.
    pub refused: Vec<(RowId, Version, String)>,
    /// Records whose rows are gone or not as they were. In id order.
    pub unrecorded: Vec<RowId>,
}

/// The table has the last word on this row again.
pub enum Release {
    Done(RowId),
    Retry(RowId, Timer),
    Changed { id: RowId, lane: LaneId, sent_as: Option<u64> },
}

/// Counts confirms: those that it was given, and the first so many that the table knows of.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub given: u64,
    pub written: u64,
}

pub struct Settler {
    policy: Policy,
    random: fastrand::Rng,
    server: Server,
    marks: Vec<Mark>,
    records: BTreeMap<RowId, Record>,
    write_at: Micros,
    underway: Option<Write>,
    progress: Progress,
    given_before_write: u64,
    failures: u32,
    releases: Vec<Release>,
}

impl Settler {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            random: fastrand::Rng::with_seed(seed),
            server: 0,
            marks: Vec::new(),
            records: BTreeMap::new(),
            write_at: 0,
            underway: None,
            progress: Progress::default(),
            given_before_write: 0,
            failures: 0,
            releases: Vec::new(),
        }
    }

    pub fn move_to(&mut self, server: Server) {
        if std::mem::replace(&mut self.server, server) != server {
            let (marks, records) = (std::mem::take(&mut self.marks), std::mem::take(&mut self.records));
            self.take_back(marks, records.into_values());
            self.failures = 0;
        }
    }

    pub fn confirmed(&mut self, now: Micros, row: &Row, digest: u64) {
        self.progress.given += 1;
        let (ticket, key, has_failed) = (row.ticket, row.key, row.has_failed);
        self.start_lingering(now);
        self.take_back(
            [Mark { ticket, key, has_failed, is_numbered: row.track.is_some(), digest: Some(digest), refusals: 0 }],
            [],
        );
    }

    pub fn delivered_before(
        &mut self,
        now: Micros,
        ticket: Ticket,
        key: Option<Key>,
        refusals: u32,
        digest: Option<u64>,
    ) {
        self.start_lingering(now);
        self.take_back([Mark { ticket, key, has_failed: true, is_numbered: false, digest, refusals }], []);
    }

    /// Returns whether that makes the row dead.
    pub fn failed(
        &mut self,
        now: Micros,
        database_time: Micros,
        row: &Row,
        failure: Failure,
        culprit: Culprit,
    ) -> bool {
        let attempts = row.attempts + u32::from(culprit == Culprit::Row);
        let pause = match culprit {
            Culprit::Destination => Some(0),
            Culprit::UnlistedDestination => Some(self.policy.backoff.after(u32::MAX, &mut self.random)),
            Culprit::Row if failure.reason == Reason::Invalid || attempts >= self.policy.max_attempts => None,
            Culprit::Row => Some(self.policy.backoff.after(attempts, &mut self.random)),
        };
        let record = Record {
            ticket: row.ticket,
            key: row.key,
            attempts,
            next_attempt_at: pause.map(|pause| database_time + pause),
            failure,
            destination: Some((clipped(&row.message.exchange, 255), clipped(&row.message.routing_key, 255))),
            is_note: culprit == Culprit::Destination,
        };
        self.start_lingering(now);
        self.records.remove(&row.ticket.id);
        self.take_back([], [record]);
        pause.is_none()
    }

    /// With `is_urgent`, nothing lingers.
    pub fn next_write(&mut self, now: Micros, is_urgent: bool) -> Option<Write> {
        self.write_due_at(is_urgent).filter(|&due_at| due_at <= now)?;
        self.given_before_write = self.progress.given;
        let mut marks = std::mem::take(&mut self.marks);
        marks.sort_unstable_by_key(|mark| mark.ticket.id);
        let records = std::mem::take(&mut self.records).into_values().collect();
        Some(self.underway.insert(Write { server: self.server, marks, records }).clone())
    }

    pub fn write_due_at(&self, is_urgent: bool) -> Option<Micros> {
        let waiting = self.marks.len() + self.records.len();
        let is_worth_it = self.failures == 0 && (is_urgent || waiting >= self.policy.window_rows.div_ceil(2));
        (waiting > 0 && self.underway.is_none()).then_some(if is_worth_it { Micros::MIN } else { self.write_at })
    }

    pub fn write_failed(&mut self, now: Micros) {
        let write = self.underway.take().expect("a write is under way");
        if write.server == self.server {
            self.write_at = now + retry_pause(self.failures, &mut self.random);
            self.failures += 1;
        }
        self.take_back(write.marks, write.records);
    }

    pub fn written(&mut self, now: Micros, database_time: Micros, written: Written) {
        let write = self.underway.take().expect("a write is under way");
        self.failures = 0;
        if written.refused.is_empty() {
            self.progress.written = self.given_before_write;
        }
        for Mark { ticket, key, digest, refusals, .. } in write.marks {
            let (id, lane) = (ticket.id, LaneId::of(ticket.id, key));
            if let Ok(place) = written.refused.binary_search_by_key(&id, |refusal| refusal.0) {
                // Recording that it arrived takes it out of the rows that a crash would repeat.
                let (_, version, error) = &written.refused[place];
                let record = Record {
                    ticket: Ticket { version: *version, ..ticket },
                    key,
                    attempts: refusals + 1,
                    next_attempt_at: Some(database_time + self.policy.backoff.after(refusals + 1, &mut self.random)),
                    failure: Failure::new(Reason::Unmarked, error),
                    destination: None,
                    is_note: false,
                };
                self.write_at = now;
                self.records.remove(&id);
                self.take_back([], [record]);
            } else if written.changed.binary_search(&id).is_ok() {
                self.releases.push(Release::Changed { id, lane, sent_as: digest });
            } else {
                self.releases.push(Release::Done(id));
            }
        }
        for record in write.records.iter().filter(|record| !record.is_note) {
            let (id, lane) = (record.ticket.id, LaneId::of(record.ticket.id, record.key));
            let to_retry = if record.failure.reason == Reason::Unmarked { LaneId::Row(id) } else { lane };
            self.releases.push(match record.next_attempt_at {
                _ if written.unrecorded.binary_search(&id).is_ok() => Release::Changed { id, lane, sent_as: None },
                Some(due_at) => Release::Retry(id, Timer { due_at, lane: to_retry, is_retry: true }),
                None => Release::Done(id),
            });
        }
    }

    pub fn take_releases(&mut self) -> impl Iterator<Item = Release> {
        self.releases.drain(..)
    }

    pub fn unwritten(&self) -> usize {
        let underway = self.underway.as_ref().map_or(0, |write| write.marks.len() + write.records.len());
        self.marks.len() + self.records.len() + underway
    }

    /// Each row whose outcome is not in the table yet, with its lane and whether it failed before.
    pub fn unwritten_rows(&self) -> impl Iterator<Item = (RowId, LaneId, bool)> {
        let marks = self.marks.iter().chain(self.underway.iter().flat_map(|write| &write.marks));
        let records = self.records.values().chain(self.underway.iter().flat_map(|write| &write.records));
        let rows = marks.map(|mark| (mark.ticket.id, mark.key, mark.has_failed));
        rows.chain(records.map(|record| (record.ticket.id, record.key, record.failure.reason == Reason::Unmarked)))
            .map(|(id, key, has_failed)| (id, LaneId::of(id, key), has_failed))
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    /// Queues outcomes to be written, but for those that are void.
    fn take_back(&mut self, marks: impl IntoIterator<Item = Mark>, records: impl IntoIterator<Item = Record>) {
        for mark in marks {
            match mark.ticket.server == self.server {
                true => self.marks.push(mark),
                false => self.releases.push(Release::Done(mark.ticket.id)),
            }
        }
        for record in records {
            let (id, lane) = (record.ticket.id, LaneId::of(record.ticket.id, record.key));
            if record.ticket.server == self.server {
                self.records.entry(id).or_insert(record);
            } else if !record.is_note {
                self.releases.push(Release::Changed { id, lane, sent_as: None });
            }
        }
    }

    fn start_lingering(&mut self, now: Micros) {
        if self.marks.is_empty() && self.records.is_empty() {
            self.write_at = now + if self.policy.is_one_of_many { LINGER_AMONG_MANY } else { LINGER };
        }
    }
}
