//! The rows that have left the reader. What is known of them is newer than what any read says.
//!
//! A row stays known until no read can still return its old state: until its outcome is written
//! and the read that was under way at that time has ended.

use rustc_hash::FxHashMap;

use crate::message::{LaneId, RowId, Ticket};

struct Entry {
    ticket: Ticket,
    has_failed: bool,
    is_doubted: bool,
    /// A lane that stopped at this id, and must be read again once it is free.
    waiter: Option<LaneId>,
}

pub enum Knowledge {
    None,
    /// Queued, unconfirmed or confirmed.
    Underway,
    /// It failed, or the id names another row or version by now.
    Unsettled,
}

#[derive(Default)]
pub struct Known {
    entries: FxHashMap<RowId, Entry>,
}

impl Known {
    pub fn contains(&self, id: RowId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn doubt(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_doubted = true);
    }

    /// Otherwise its id may have passed to another row.
    pub fn is_undoubted(&self, id: RowId) -> bool {
        self.entries.get(&id).is_some_and(|entry| !entry.is_doubted)
    }

    /// Also returns a lane that was waiting for this id, if another has taken its place.
    pub fn meet(&mut self, ticket: Ticket, lane: LaneId) -> (Knowledge, Option<LaneId>) {
        match self.entries.get_mut(&ticket.id) {
            None => (Knowledge::None, None),
            Some(entry) if entry.ticket == ticket && !entry.has_failed => (Knowledge::Underway, None),
            Some(entry) => (Knowledge::Unsettled, entry.waiter.replace(lane).filter(|&other| other != lane)),
        }
    }

    pub fn admit(&mut self, ticket: Ticket) {
        self.entries.insert(ticket.id, Entry { ticket, has_failed: false, is_doubted: false, waiter: None });
    }

    pub fn failed(&mut self, id: RowId) {
        self.entries.entry(id).and_modify(|entry| entry.has_failed = true);
    }

    /// Returns the lane that waited for the id.
    pub fn forget(&mut self, id: RowId) -> Option<LaneId> {
        self.entries.remove(&id)?.waiter
    }
}
