//! The rows that wait in memory, in one lane per key.
//!
//! A lane is *behind* when the scan has passed over rows of its key, because the lane was full or
//! the key was *parked* behind a row that is not due. Only a read by key feeds such a lane, so a
//! hot key and a held key both cost bounded memory and delay no other key.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::{Limits, cursor::BEFORE_ALL};
use crate::message::{Key, Row, RowId};

const FIRST_REFILL_ROWS: usize = 2;

/// A row without a key has a lane to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LaneId {
    Key(Key),
    Row(RowId),
}

impl LaneId {
    pub fn of(id: RowId, key: Option<Key>) -> Self {
        key.map_or(Self::Row(id), Self::Key)
    }
}

pub struct Queued {
    pub row: Box<Row>,
    pub bytes: usize,
    pub losses: super::triage::Losses,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub rows: usize,
    pub bytes: usize,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Queued>,
    bytes: usize,
    unconfirmed: usize,
    /// The key's rows above this id are still to be read.
    behind: Option<RowId>,
    refill_rows: usize,
    /// Nothing more is sent until every unconfirmed row of the lane is settled.
    stalled: bool,
    /// A row that failed while others of its key were unconfirmed.
    failed: Option<RowId>,
    offered: bool,
    hungry: bool,
}

/// A read by key: at most `limit` rows with ids above `after`.
#[derive(Clone, Copy, Debug)]
pub struct Refill {
    pub key: Key,
    pub after: RowId,
    pub limit: usize,
}

pub struct Lanes {
    limits: Limits,
    lanes: FxHashMap<LaneId, Lane>,
    parked: BTreeSet<Key>,
    /// Too many keys were parked to remember them, so any key may be.
    parked_overflowed: bool,
    /// Lanes whose first row could be sent. A lane taken from here comes back by `offer_again`.
    sendable: VecDeque<LaneId>,
    hungry: VecDeque<Key>,
    lanes_behind: usize,
    /// What is queued in lanes that the scan feeds, and in lanes that are behind.
    pub fresh: Tally,
    pub lagging: Tally,
}

impl Lanes {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            lanes: FxHashMap::default(),
            parked: BTreeSet::new(),
            parked_overflowed: false,
            sendable: VecDeque::new(),
            hungry: VecDeque::new(),
            lanes_behind: 0,
            fresh: Tally::default(),
            lagging: Tally::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn hungry(&self) -> usize {
        self.hungry.len()
    }

    pub fn queued(&self) -> impl Iterator<Item = &Row> {
        self.lanes.values().flat_map(|lane| lane.queue.iter().map(|queued| &*queued.row))
    }

    /// Whether a row that the scan found can join its lane without overtaking an unread one.
    pub fn is_open(&self, key: Key) -> bool {
        !self.is_parked(key)
            && self.lanes.get(&LaneId::Key(key)).is_none_or(|lane| lane.behind.is_none() && self.has_room(lane))
    }

    pub fn is_full(&self, key: Key) -> bool {
        self.lanes.get(&LaneId::Key(key)).is_some_and(|lane| !self.has_room(lane))
    }

    pub fn is_behind(&self, key: Key) -> bool {
        self.lanes.get(&LaneId::Key(key)).is_some_and(|lane| lane.behind.is_some())
    }

    pub fn push(&mut self, row: Box<Row>) {
        let queued = Queued { bytes: row.bytes(), losses: Default::default(), row };
        self.change(LaneId::of(queued.row.id, queued.row.key), |lane| lane.insert(queued));
    }

    /// Notes that the key has unread rows above `after`, or anywhere if it was parked.
    pub fn fall_behind(&mut self, key: Key, after: RowId) {
        let was_parked = self.parked.remove(&key) || (self.parked_overflowed && !self.is_behind(key));
        let after = if was_parked { BEFORE_ALL } else { after };
        self.change(LaneId::Key(key), |lane| lane.behind = Some(lane.behind.map_or(after, |old| old.min(after))));
    }

    /// Records how far a read by key got; `None` if it reached the scan.
    pub fn refilled(&mut self, key: Key, behind: Option<RowId>, rows_taken: usize) {
        self.change(LaneId::Key(key), |lane| {
            lane.behind = behind;
            lane.refill_rows = rows_taken * 4;
            lane.hungry = false;
        });
    }

    /// Stops reading the key until a timer or a new row gives a reason to look again.
    pub fn park(&mut self, key: Key) {
        if self.parked.len() < self.limits.parked_keys {
            self.parked.insert(key);
        } else {
            self.parked_overflowed = true;
        }
        if self.is_behind(key) {
            self.change(LaneId::Key(key), |lane| lane.behind = None);
        }
    }

    /// Picks the reads by key to make next, for about `rows` rows in all.
    pub fn next_refills(&mut self, mut rows: usize) -> Vec<Refill> {
        let depth = self.refill_depth();
        let mut refills = Vec::new();
        while rows > 0
            && let Some(key) = self.hungry.pop_front()
        {
            match self.lanes.get(&LaneId::Key(key)) {
                Some(lane @ &Lane { behind: Some(after), failed: None, .. }) => {
                    let room = depth.saturating_sub(lane.queue.len());
                    let limit = lane.refill_rows.min(room).max(FIRST_REFILL_ROWS).min(rows);
                    rows -= limit;
                    refills.push(Refill { key, after, limit });
                }
                _ => self.change(LaneId::Key(key), |lane| lane.hungry = false),
            }
        }
        refills
    }

    pub fn next_sendable(&mut self) -> Option<LaneId> {
        self.sendable.pop_front()
    }

    pub fn has_sendable(&self) -> bool {
        !self.sendable.is_empty()
    }

    pub fn keep_first(&mut self, id: LaneId) {
        self.sendable.push_front(id);
    }

    pub fn offer_again(&mut self, id: LaneId) {
        self.change(id, |lane| lane.offered = false);
    }

    /// The lane's first row, if it may go now, and whether others of the lane are unconfirmed.
    pub fn head(&self, id: LaneId) -> Option<(&Queued, bool)> {
        let lane = self.lanes.get(&id).filter(|lane| lane.may_send(self.limits.pipelined))?;
        Some((lane.queue.front()?, lane.unconfirmed > 0))
    }

    /// Holds the lane back until its unconfirmed rows are settled.
    pub fn stall(&mut self, id: LaneId) {
        self.change(id, |lane| {
            lane.stalled = true;
            lane.offered = false;
        });
    }

    pub fn take_head(&mut self, id: LaneId, stall: bool) -> Queued {
        self.change(id, |lane| {
            let head = lane.queue.pop_front().expect("the caller has seen the head");
            lane.bytes -= head.bytes;
            lane.unconfirmed += 1;
            lane.stalled = stall;
            lane.offered = false;
            head
        })
    }

    pub fn confirmed(&mut self, row: &Row) {
        self.change(LaneId::of(row.id, row.key), |lane| lane.unconfirmed -= 1);
    }

    /// Queues a row to be sent again. False if it was dropped, being held by an earlier failure.
    pub fn put_back(&mut self, queued: Queued) -> bool {
        self.change(LaneId::of(queued.row.id, queued.row.key), |lane| {
            lane.unconfirmed -= 1;
            lane.stalled = true;
            let kept = lane.failed.is_none_or(|failed| queued.row.id < failed);
            if kept {
                lane.insert(queued);
            }
            kept
        })
    }

    /// Parks the row's key, and returns the ids of the rows that were queued behind it.
    pub fn failed(&mut self, row: &Row) -> Vec<RowId> {
        if let Some(key) = row.key {
            self.park(key);
        }
        self.change(LaneId::of(row.id, row.key), |lane| {
            lane.unconfirmed -= 1;
            lane.stalled = true;
            lane.failed = Some(lane.failed.map_or(row.id, |earlier| earlier.min(row.id)));
            let held = lane.queue.split_off(lane.queue.partition_point(|queued| queued.row.id < row.id));
            lane.bytes -= held.iter().map(|queued| queued.bytes).sum::<usize>();
            held.iter().map(|queued| queued.row.id).collect()
        })
    }

    fn is_parked(&self, key: Key) -> bool {
        self.parked_overflowed || self.parked.contains(&key)
    }

    fn has_room(&self, lane: &Lane) -> bool {
        lane.queue.len() < self.limits.lane_rows && lane.bytes < self.limits.lane_bytes
    }

    /// Lanes that are behind share one budget, so that many of them can move in parallel.
    fn refill_depth(&self) -> usize {
        (2 * self.limits.read_ahead_rows / self.lanes_behind.max(1)).min(self.limits.lane_rows).max(FIRST_REFILL_ROWS)
    }

    /// Every change to a lane goes through here, which keeps the tallies and queues in step.
    fn change<T>(&mut self, id: LaneId, edit: impl FnOnce(&mut Lane) -> T) -> T {
        let depth = self.refill_depth();
        let lane = self.lanes.entry(id).or_default();
        let tally = if lane.behind.is_some() { &mut self.lagging } else { &mut self.fresh };
        tally.rows -= lane.queue.len();
        tally.bytes -= lane.bytes;
        self.lanes_behind -= usize::from(lane.behind.is_some());

        let result = edit(lane);

        let tally = if lane.behind.is_some() { &mut self.lagging } else { &mut self.fresh };
        tally.rows += lane.queue.len();
        tally.bytes += lane.bytes;
        self.lanes_behind += usize::from(lane.behind.is_some());
        if lane.unconfirmed == 0 {
            lane.stalled = false;
            lane.failed = None;
        }
        if !lane.offered && !lane.queue.is_empty() && lane.may_send(self.limits.pipelined) {
            lane.offered = true;
            self.sendable.push_back(id);
        }
        let runs_low = lane.queue.len() <= depth / 2 && lane.bytes <= self.limits.lane_bytes / 2;
        if let LaneId::Key(key) = id
            && lane.behind.is_some()
            && lane.failed.is_none()
            && runs_low
            && !lane.hungry
        {
            lane.hungry = true;
            self.hungry.push_back(key);
        }
        if lane.queue.is_empty() && lane.unconfirmed == 0 && lane.behind.is_none() && !lane.offered && !lane.hungry {
            self.lanes.remove(&id);
        }
        result
    }
}

impl Lane {
    /// One unconfirmed row per key is what keeps order when the broker refuses a message.
    fn may_send(&self, pipelined: bool) -> bool {
        self.unconfirmed == 0 || (pipelined && !self.stalled)
    }

    fn insert(&mut self, queued: Queued) {
        self.bytes += queued.bytes;
        let place = self.queue.partition_point(|other| other.row.id < queued.row.id);
        self.queue.insert(place, queued);
    }
}
