//! The rows that wait in memory, in one lane for each key, and whose turn it is.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::brokers::Burden;
use crate::message::{BrokerId, LaneId, MILLISECOND, Micros, Row, Track};

pub struct Queued {
    pub row: Box<Row>,
    pub bytes: usize,
    /// When the table last vouched for it.
    pub checked_at: Micros,
}

impl Queued {
    /// Promise 6 allows a second. A sink needs a moment to write, and a stream's row a commit before that.
    pub fn is_stale(&self, now: Micros) -> bool {
        now - self.checked_at > if self.row.track.is_some() { 600 } else { 900 } * MILLISECOND
    }
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Queued>,
    unconfirmed: usize,
    /// Of the unconfirmed rows.
    broker: BrokerId,
    track: Option<Track>,
    /// Nothing more is sent until every unconfirmed row of the lane is settled.
    is_stalled: bool,
    /// It was cut while rows were unconfirmed, so their outcomes may come in any order.
    was_cut: bool,
    /// It is in `ready`, or was taken from there and has yet to be given back.
    is_listed: bool,
}

pub struct Lanes {
    pipelined: bool,
    lanes: FxHashMap<LaneId, Lane>,
    ready: VecDeque<LaneId>,
    bytes: usize,
}

impl Lanes {
    pub fn new(pipelined: bool) -> Self {
        Self { pipelined, lanes: FxHashMap::default(), ready: VecDeque::new(), bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn ids(&self) -> Vec<LaneId> {
        self.lanes.keys().copied().collect()
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.lanes.values().flat_map(|lane| lane.queue.iter().map(|queued| &*queued.row))
    }

    pub fn queue_of(&mut self, id: LaneId) -> impl Iterator<Item = &mut Queued> {
        self.lanes.get_mut(&id).into_iter().flat_map(|lane| &mut lane.queue)
    }

    pub fn push(&mut self, queued: Queued) {
        self.bytes += queued.bytes;
        self.change(queued.row.lane(), |lane| {
            let place = lane.queue.partition_point(|other| other.row.ticket.id < queued.row.ticket.id);
            lane.queue.insert(place, queued);
        });
    }

    /// The lane comes back by `pop_head`, `give_back` or `put_first`.
    pub fn take_turn(&mut self) -> Option<LaneId> {
        self.ready.pop_front()
    }

    /// `weigh` takes a row's size.
    pub fn burdens(&self, weigh: impl Fn(usize) -> usize) -> Vec<Burden> {
        let burden = |(&id, lane): (&LaneId, &Lane)| {
            let (head, has_unconfirmed) = (&lane.queue.front()?.row, lane.unconfirmed > 0);
            let broker = if has_unconfirmed { lane.broker } else { head.broker };
            let weight = lane.queue.iter().map(|queued| weigh(queued.bytes)).sum();
            Some(Burden { lane: id, broker, first: head.ticket, weight, has_unconfirmed })
        };
        self.lanes.iter().filter_map(burden).collect()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn put_first(&mut self, id: LaneId) {
        self.ready.push_front(id);
    }

    pub fn give_back(&mut self, id: LaneId) {
        self.change(id, |lane| lane.is_listed = false);
    }

    /// The lane's first row, if it may go now, and whether others of the lane are unconfirmed.
    pub fn head(&mut self, id: LaneId) -> Option<(&mut Queued, bool)> {
        let lane = self.lanes.get_mut(&id).filter(|lane| lane.may_send(self.pipelined))?;
        Some((lane.queue.front_mut()?, lane.unconfirmed > 0))
    }

    pub fn stall(&mut self, id: LaneId) {
        self.change(id, |lane| (lane.is_stalled, lane.is_listed) = (true, false));
    }

    /// Counts the row as unconfirmed, until `settled`.
    pub fn pop_head(&mut self, id: LaneId, stalls: bool) -> Queued {
        let head = self.change(id, |lane| {
            let head = lane.queue.pop_front().expect("the caller has seen the head");
            lane.unconfirmed += 1;
            (lane.broker, lane.track) = (head.row.broker, head.row.track);
            (lane.is_stalled, lane.is_listed) = (stalls, false);
            head
        });
        self.bytes -= head.bytes;
        head
    }

    pub fn settled(&mut self, id: LaneId) {
        self.change(id, |lane| lane.unconfirmed -= 1);
    }

    /// Empties the lane. Also returns whether it was cut before, and may have had several rows unconfirmed since.
    pub fn cut(&mut self, id: LaneId) -> (VecDeque<Queued>, bool) {
        let pipelined = self.pipelined;
        let (queue, was_cut) = self.change(id, |lane| {
            lane.is_stalled = true;
            (
                std::mem::take(&mut lane.queue),
                std::mem::replace(&mut lane.was_cut, true) && (pipelined || lane.track.is_some()),
            )
        });
        self.bytes -= queue.iter().map(|queued| queued.bytes).sum::<usize>();
        (queue, was_cut)
    }

    fn change<T>(&mut self, id: LaneId, edit: impl FnOnce(&mut Lane) -> T) -> T {
        let lane = self.lanes.entry(id).or_default();
        let result = edit(lane);
        if lane.unconfirmed == 0 {
            (lane.is_stalled, lane.was_cut) = (false, false);
        }
        if !lane.is_listed && !lane.queue.is_empty() && lane.may_send(self.pipelined) {
            lane.is_listed = true;
            self.ready.push_back(id);
        }
        if lane.queue.is_empty() && lane.unconfirmed == 0 && !lane.is_listed {
            self.lanes.remove(&id);
        }
        result
    }
}

impl Lane {
    /// One unconfirmed row for each key is what keeps order when the broker refuses a message. A stream
    /// refuses none, and takes them in the order of their numbers.
    fn may_send(&self, pipelined: bool) -> bool {
        let is_on_track =
            self.queue.front().is_some_and(|head| (head.row.broker, head.row.track) == (self.broker, self.track));
        self.unconfirmed == 0 || (is_on_track && (pipelined || self.track.is_some()) && !self.is_stalled)
    }
}
