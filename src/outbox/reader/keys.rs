//! Which keys the scan may feed, and which must be read on their own.
//!
//! A key is *behind* when the scan has passed over rows of it, because it had enough rows in memory
//! or was *parked* behind a row that cannot go. Only a read by key feeds it then, so a busy key and
//! a held key both cost bounded memory and delay no other.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::{cursor::BEFORE_ALL, request::Refill};
use crate::{
    message::{Key, Row, RowId},
    outbox::Policy,
};

const FIRST_REFILL_ROWS: usize = 2;

/// Rows that were read and are not sent yet.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub rows: usize,
    pub bytes: usize,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.bytes += other.bytes;
    }

    fn subtract(&mut self, other: Self) {
        self.rows -= other.rows;
        self.bytes -= other.bytes;
    }
}

#[derive(Default)]
struct Feed {
    queued: Tally,
    /// The key's rows above this id are still to be read.
    behind: Option<RowId>,
    refill_rows: usize,
    /// Its latest row is for a stream, so it drains as fast as it is fed.
    is_streamed: bool,
    is_hungry: bool,
    /// Cleared when the read under way is overtaken by events.
    is_being_read: bool,
}

pub struct Keys {
    policy: Policy,
    feeds: FxHashMap<Key, Feed>,
    parked: BTreeSet<Key>,
    /// Too many keys were parked to remember them, so any key may be.
    parked_overflowed: bool,
    hungry: VecDeque<Key>,
    keys_behind: usize,
    scanned: Tally,
    refilled: Tally,
}

impl Keys {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            feeds: FxHashMap::default(),
            parked: BTreeSet::new(),
            parked_overflowed: false,
            hungry: VecDeque::new(),
            keys_behind: 0,
            scanned: Tally::default(),
            refilled: Tally::default(),
        }
    }

    /// What is queued for keys that the scan feeds, and for keys that are behind.
    pub fn tallies(&self) -> (Tally, Tally) {
        (self.scanned, self.refilled)
    }

    pub fn hungry(&self) -> usize {
        self.hungry.len()
    }

    pub fn any_behind(&self) -> bool {
        self.keys_behind > 0
    }

    /// Whether a row that the scan found can be queued without overtaking an unread one.
    pub fn is_open(&self, key: Key) -> bool {
        !(self.parked_overflowed || self.parked.contains(&key))
            && self.feeds.get(&key).is_none_or(|feed| feed.behind.is_none() && self.has_room(feed))
    }

    pub fn is_full(&self, key: Key) -> bool {
        self.feeds.get(&key).is_some_and(|feed| !self.has_room(feed))
    }

    pub fn is_behind(&self, key: Key) -> bool {
        self.feeds.get(&key).is_some_and(|feed| feed.behind.is_some())
    }

    pub fn is_being_read(&self, key: Key) -> bool {
        self.feeds.get(&key).is_some_and(|feed| feed.is_being_read)
    }

    pub fn queued(&mut self, row: &Row) {
        self.tally(row.key, |tally| tally.add(Tally { rows: 1, bytes: row.bytes() }), Some(row.track.is_some()));
    }

    pub fn left_queue(&mut self, key: Option<Key>, bytes: usize) {
        self.tally(key, |tally| tally.subtract(Tally { rows: 1, bytes }), None);
    }

    /// Notes that the key has unread rows above `after`, or anywhere if it was parked.
    pub fn fall_behind(&mut self, key: Key, after: RowId) {
        let was_parked = self.parked.remove(&key) || (self.parked_overflowed && !self.is_behind(key));
        let after = if was_parked { BEFORE_ALL } else { after };
        self.change(key, |feed| {
            feed.behind = Some(feed.behind.map_or(after, |old| old.min(after)));
            feed.is_being_read = false;
        });
    }

    /// Records how far a read by key got; `None` if it reached the scan.
    pub fn refilled(&mut self, key: Key, behind: Option<RowId>, rows_taken: usize) {
        self.change(key, |feed| (feed.behind, feed.refill_rows, feed.is_being_read) = (behind, rows_taken * 4, false));
    }

    /// Stops reading the key until something gives a reason to look again.
    pub fn park(&mut self, key: Key) {
        if self.parked.len() < self.policy.parked_keys {
            self.parked.insert(key);
        } else {
            self.parked_overflowed = true;
        }
        if self.is_behind(key) {
            self.refilled(key, None, 0);
        }
    }

    /// Picks the reads by key to make next, for about `rows` rows in all.
    pub fn next_refills(&mut self, mut rows: usize) -> Vec<Refill> {
        let (policy, keys_behind, mut refills) = (self.policy, self.keys_behind, Vec::new());
        while rows > 0
            && let Some(key) = self.hungry.pop_front()
        {
            self.change(key, |feed| {
                (feed.is_hungry, feed.is_being_read) = (false, feed.behind.is_some());
                if let Some(after) = feed.behind {
                    let room = Self::refill_depth(&policy, keys_behind, feed).saturating_sub(feed.queued.rows);
                    let limit = feed.refill_rows.min(room).max(FIRST_REFILL_ROWS).min(rows);
                    rows -= limit;
                    refills.push(Refill { key, after, limit });
                }
            });
        }
        refills
    }

    fn tally(&mut self, key: Option<Key>, edit: impl FnOnce(&mut Tally), is_streamed: Option<bool>) {
        match key {
            Some(key) => self.change(key, |feed| {
                edit(&mut feed.queued);
                feed.is_streamed = is_streamed.unwrap_or(feed.is_streamed);
            }),
            None => edit(&mut self.scanned),
        }
    }

    fn has_room(&self, feed: &Feed) -> bool {
        feed.is_streamed || (feed.queued.rows < self.policy.lane_rows && feed.queued.bytes < self.policy.lane_bytes)
    }

    /// Keys that are behind share one budget, so that many of them can move in parallel.
    fn refill_depth(policy: &Policy, keys_behind: usize, feed: &Feed) -> usize {
        let most = if feed.is_streamed { usize::MAX } else { policy.lane_rows };
        (2 * policy.read_ahead_rows / keys_behind.max(1)).min(most).max(FIRST_REFILL_ROWS)
    }

    /// Every change to a feed goes through here, which keeps the tallies and the queue in step.
    fn change(&mut self, key: Key, edit: impl FnOnce(&mut Feed)) {
        let feed = self.feeds.entry(key).or_default();
        if feed.behind.is_some() { &mut self.refilled } else { &mut self.scanned }.subtract(feed.queued);
        self.keys_behind -= usize::from(feed.behind.is_some());

        edit(feed);

        if feed.behind.is_some() { &mut self.refilled } else { &mut self.scanned }.add(feed.queued);
        self.keys_behind += usize::from(feed.behind.is_some());
        let runs_low = |feed: &Feed| {
            feed.queued.rows <= Self::refill_depth(&self.policy, self.keys_behind, feed) / 2
                && feed.queued.bytes <= self.policy.lane_bytes / 2
        };
        if feed.behind.is_some() && runs_low(feed) && !feed.is_hungry && !feed.is_being_read {
            feed.is_hungry = true;
            self.hungry.push_back(key);
        }
        if feed.queued.rows == 0 && feed.behind.is_none() && !feed.is_hungry {
            self.feeds.remove(&key);
        }
    }
}
