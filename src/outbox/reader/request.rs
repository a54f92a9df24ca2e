//! What the reader asks of the table, and what comes back.

use super::cursor::{Census, Snapshot, Span};
use crate::{
    message::{Key, LaneId, Micros, Row, RowId, Server, Ticket, Version},
    outbox::share::Slots,
};

#[derive(Clone, Debug)]
pub enum Read {
    /// Gives a `Page`.
    Rows { choice: Choice, slots: Slots, max_bytes: usize },
    /// Gives the tickets of those of these rows that are still due.
    Check(Vec<RowId>),
    /// Gives `Hints` for the newest `limit` unpublished rows above the id `after`.
    Newest { after: RowId, limit: usize, slots: Slots },
    /// Takes the notes that commands and triggers have left about rows of these slots.
    Changes { limit: usize, slots: Slots },
    Census {
        position: RowId,
        /// The scan waits for this census.
        is_urgent: bool,
    },
}

#[derive(Clone, Debug)]
pub enum Choice {
    /// The first `limit` unpublished rows in the spans, in id order, all in one snapshot. Rows of
    /// the `passed_keys` (which are sorted) need no body.
    Scan { spans: Vec<Span>, limit: usize, passed_keys: Vec<Key>, position: RowId },
    /// Each key's unpublished rows up to the id `through`, key after key.
    Keys { refills: Vec<Refill>, through: RowId },
    /// In order.
    Ids(Vec<RowId>),
}

/// At most `limit` rows of a key, with ids above `after`.
#[derive(Clone, Copy, Debug)]
pub struct Refill {
    pub key: Key,
    pub after: RowId,
    pub limit: usize,
}

/// A page of the slow walk over the unpublished rows. It gives `Hints`.
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    pub after: RowId,
    pub through: RowId,
    pub slots: Slots,
    pub horizon: Micros,
}

pub enum Reply {
    Page(Page),
    Due(Vec<Ticket>),
    Hints(Hints),
    Changes(Vec<(RowId, Option<Key>)>),
    Census(Census, Server),
}

impl Reply {
    /// Whether it comes from another server, and could mislead. A pooler can send any statement to one.
    pub fn is_astray(&self, expected: Server) -> bool {
        matches!(self, Self::Page(Page { server, .. }) | Self::Census(_, server) if *server != expected)
    }
}

#[derive(Default)]
pub struct Page {
    pub rows: Vec<Found>,
    /// The rows' size. If it is above `max_bytes`, later rows may have been left out.
    pub bytes: usize,
    pub snapshot: Snapshot,
    pub database_time: Micros,
    pub server: Server,
    /// Changes when the table is truncated or its sequence restarted.
    pub files: i64,
    /// The last id that the sequence gave out, or `RowId::MAX` if that cannot be known.
    pub drawn: RowId,
    /// Of the unpublished row at a scan's `position`.
    pub version_at_position: Option<Version>,
}

pub struct Found {
    pub ticket: Ticket,
    pub key: Option<Key>,
    pub standing: Standing,
}

impl Found {
    pub fn bytes(&self) -> usize {
        if let Standing::Due(row) = &self.standing { row.bytes() } else { 0 }
    }
}

pub enum Standing {
    Due(Box<Row>),
    DueWithoutBody,
    Scheduled(Micros),
    Retrying(Micros),
    Dead,
    /// It was confirmed as it stands, so only its mark is tried again, and it holds nothing.
    Unmarked {
        until: Micros,
        attempts: u32,
    },
    /// Another replica's, or discarded.
    NotOurs,
}

/// Lanes that are worth a read. They may be out of date, so nothing is sent on their word.
#[derive(Default)]
pub struct Hints {
    pub lanes: Vec<Hint>,
    /// The highest id that was looked at.
    pub last: Option<RowId>,
    pub is_full: bool,
    /// The earliest time that was too far off to be listed.
    pub beyond_horizon: Option<Micros>,
}

pub struct Hint {
    pub lane: LaneId,
    /// The lane's first row among those looked at.
    pub first: (RowId, Version),
    /// `None` for a row that is simply due.
    pub due_at: Option<Micros>,
    pub is_retry: bool,
}
