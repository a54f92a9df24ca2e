//! The lanes that wait for a broker: in memory while it has no room, and in the table while it lags.
//!
//! Rows for a broker that is down, blocked or slow would fill the memory, and the scan would never come
//! to those for the others. So each may have only as much in memory as it confirms in a moment.

use std::collections::VecDeque;

use super::destinations::Wanted;
use crate::{
    message::{BrokerId, LaneId, MILLISECOND, Micros, Ticket},
    outbox::Policy,
};

const MOMENT: Micros = 250 * MILLISECOND;
const REVIEW_INTERVAL: Micros = 50 * MILLISECOND;

/// A bit for each broker.
pub type BrokerSet = u64;

/// A lane with rows in memory.
pub struct Burden {
    pub lane: LaneId,
    /// The one that it waits for.
    pub broker: BrokerId,
    pub first: Ticket,
    pub weight: usize,
    pub has_unconfirmed: bool,
}

#[derive(Default)]
struct Broker {
    held_back: VecDeque<LaneId>,
    /// A row for one of its open destinations found no room.
    is_full: bool,
    waiting: VecDeque<LaneId>,
    /// Some lanes did not fit in `waiting`, so only a sweep finds them.
    has_overflowed: bool,
    /// When each confirm of the last moment came, and what its row weighed.
    confirms: VecDeque<(Micros, usize)>,
    overladen_since: Option<Micros>,
    confirms_since_review: usize,
}

impl Broker {
    fn lags(&self) -> bool {
        self.has_overflowed || !self.waiting.is_empty()
    }
}

pub struct Brokers {
    policy: Policy,
    brokers: Vec<Broker>,
    review_at: Option<Micros>,
    wanted: VecDeque<Wanted>,
}

impl Brokers {
    pub fn new(policy: Policy) -> Self {
        let brokers = (0..policy.brokers).map(|_| Broker::default()).collect();
        Self { policy, brokers, review_at: None, wanted: VecDeque::new() }
    }

    pub fn start_publishing(&mut self) {
        self.brokers.iter_mut().for_each(|broker| broker.is_full = false);
    }

    /// The lane is the first that this broker will be offered again.
    pub fn stall(&mut self, broker: BrokerId, lane: LaneId, is_full: bool) {
        self.brokers[broker].held_back.push_front(lane);
        self.brokers[broker].is_full = is_full;
    }

    pub fn hold_back(&mut self, broker: BrokerId, lane: LaneId) {
        self.brokers[broker].held_back.push_back(lane);
    }

    pub fn next_held_back(&mut self, open: BrokerSet) -> Option<LaneId> {
        let mut brokers = self.brokers.iter_mut().enumerate();
        brokers.find_map(|(id, broker)| (open >> id & 1 == 1).then(|| broker.held_back.pop_front())?)
    }

    pub fn take_held_back(&mut self) -> Vec<LaneId> {
        self.brokers.iter_mut().flat_map(|broker| broker.held_back.drain(..)).collect()
    }

    pub fn is_full(&self, broker: BrokerId) -> bool {
        self.brokers[broker].is_full
    }

    /// Large rows count as several, but one alone always fits.
    pub fn weight_of(&self, bytes: usize) -> usize {
        (2 * bytes * self.policy.read_ahead_rows / self.policy.window_bytes).clamp(1, self.least_allowance())
    }

    pub fn confirmed(&mut self, now: Micros, broker: BrokerId, bytes: usize) {
        if self.brokers.len() > 1 {
            let weight = self.weight_of(bytes);
            self.brokers[broker].confirms.push_back((now, weight));
            self.brokers[broker].confirms_since_review += 1;
            self.review_at.get_or_insert(now + REVIEW_INTERVAL);
        }
    }

    pub fn review_soon(&mut self) {
        self.review_at = (self.brokers.len() > 1).then_some(0);
    }

    pub fn review_at(&self) -> Option<Micros> {
        self.review_at
    }

    /// Returns the lanes to drop from memory. `wait` must follow for each.
    pub fn review(&mut self, now: Micros, up: BrokerSet, mut burdens: Vec<Burden>) -> Vec<Burden> {
        let (least, mut dropped) = (self.least_allowance(), Vec::new());
        self.review_at = (!burdens.is_empty() || self.lagging() & up != 0).then_some(now + REVIEW_INTERVAL);
        burdens.sort_unstable_by_key(|burden| burden.first.id);
        for (id, broker) in self.brokers.iter_mut().enumerate() {
            let (is_up, mut own): (_, Vec<_>) =
                (up >> id & 1 == 1, burdens.extract_if(.., |burden| burden.broker == id).collect());
            broker.confirms.drain(..broker.confirms.partition_point(|(at, _)| now - at > MOMENT));
            let allowance = if is_up { least.max(broker.confirms.iter().map(|(_, weight)| weight).sum()) } else { 0 };
            let mut weight: usize = own.iter().map(|burden| burden.weight).sum();
            broker.overladen_since = (weight > allowance).then(|| broker.overladen_since.unwrap_or(now));

            // A broker that was idle has had no chance to show its pace.
            if !is_up || broker.lags() || broker.overladen_since.is_some_and(|since| now - since >= MOMENT) {
                let kept = usize::from(is_up && own.first().is_some_and(|oldest| !oldest.has_unconfirmed));
                while weight > allowance && own.len() > kept {
                    dropped.extend(own.pop().inspect(|newest| weight -= newest.weight));
                }
            }
            // Older lanes come back at the pace of the confirms at least, or new rows could keep them out.
            let lanes =
                (allowance.saturating_sub(weight).div_ceil(2)).max(std::mem::take(&mut broker.confirms_since_review));
            if is_up && self.wanted.len() < self.policy.page_rows {
                if broker.waiting.is_empty() && weight == 0 && std::mem::take(&mut broker.has_overflowed) {
                    self.wanted.push_back(Wanted::Sweep);
                }
                self.wanted.extend(broker.waiting.drain(..lanes.min(broker.waiting.len())).map(Wanted::Lane));
            }
        }
        dropped.reverse();
        dropped
    }

    /// False if there is no room to remember the lane.
    pub fn wait(&mut self, broker: BrokerId, lane: LaneId) -> bool {
        let (most, broker) = (self.policy.waiting_lanes.div_ceil(self.brokers.len()), &mut self.brokers[broker]);
        let has_room = broker.waiting.len() < most;
        broker.waiting.extend(has_room.then_some(lane));
        broker.has_overflowed |= !has_room;
        has_room
    }

    pub fn next_wanted(&mut self) -> Option<Wanted> {
        self.wanted.pop_front()
    }

    /// Those for which lanes wait in the table.
    pub fn lagging(&self) -> BrokerSet {
        self.brokers.iter().enumerate().fold(0, |set, (id, broker)| set | BrokerSet::from(broker.lags()) << id)
    }

    pub fn has_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// After a restart the reader meets the waiting rows again.
    pub fn forget_lanes(&mut self) {
        self.brokers.iter_mut().for_each(|broker| (broker.waiting, broker.has_overflowed) = Default::default());
        self.wanted.clear();
    }

    /// All of these together leave the scan half of its room.
    fn least_allowance(&self) -> usize {
        (self.policy.read_ahead_rows / (2 * self.brokers.len())).max(1)
    }
}
