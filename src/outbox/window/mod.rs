//! The window: which queued row goes next, within the caps, and what its outcome means for its lane.
//!
//! A row is sent only after every earlier row of its lane was confirmed, and only while the table
//! has just vouched for it. Any other outcome *cuts* the lane: its rows are dropped, to be read again.

mod brokers;
mod destinations;
mod flights;
mod gate;
mod lanes;
mod watch;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::{
    brokers::BrokerSet,
    destinations::{Destinations, Wanted},
    flights::Flights,
    lanes::{Lanes, Queued},
    watch::Watched,
};
use self::{
    brokers::{Brokers, Burden},
    destinations::Passage,
    watch::Flight,
};
use super::{
    Orders, Policy,
    sink::{Manner, Offer, Sink},
};
use crate::message::{DestinationId, Failure, LaneId, Micros, Outcome, Reason, Row, RowId, Shut, Ticket};

/// When a lane that was cut is worth reading again.
#[derive(Clone, Copy)]
pub enum Until {
    Now,
    Time(Micros),
    /// A timer, a new row or a sweep will tell.
    Retry,
    /// The window will ask for it. This is its first row.
    Reopened(Ticket),
}

pub enum Effect {
    LeftQueue(LaneId, usize),
    /// Nothing is to be written about this row.
    Dropped(RowId),
    Cut(LaneId, Until),
    Confirmed {
        row: Box<Row>,
        digest: u64,
        took: Micros,
    },
    Failed {
        row: Box<Row>,
        failure: Failure,
        culprit: Culprit,
        took: Micros,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Culprit {
    Row,
    /// The row waits at its destination's gate.
    Destination,
    /// There is no room for another gate, so the row backs off on its own.
    UnlistedDestination,
}

/// The broker takes no more rows for now.
struct Stalled {
    is_full: bool,
}

pub struct Window {
    policy: Policy,
    lanes: Lanes,
    flights: Flights,
    destinations: Destinations,
    brokers: Brokers,
    /// Lanes that the sink or an opening destination could not take yet.
    deferred: Vec<LaneId>,
    may_retry_deferred: bool,
    stale: Vec<LaneId>,
    being_checked: Vec<LaneId>,
    postponed_until: Micros,
    /// Those that wait for a stream or for the end of a pause, as far as the reader has been told to remember them.
    lanes_left: usize,
    effects: VecDeque<Effect>,
}

impl Window {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            lanes: Lanes::new(policy.pipelined),
            flights: Flights::new(&policy),
            brokers: Brokers::new(policy),
            destinations: Destinations::new(policy, seed),
            deferred: Vec::new(),
            may_retry_deferred: false,
            stale: Vec::new(),
            being_checked: Vec::new(),
            postponed_until: 0,
            lanes_left: 0,
            effects: VecDeque::new(),
        }
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub fn admit(&mut self, row: Box<Row>, checked_at: Micros) {
        self.lanes.push(Queued { bytes: row.bytes(), row, checked_at });
        self.brokers.review_soon();
    }

    /// Drops every queued row. Those that are unconfirmed still get their outcomes.
    pub fn clear(&mut self) {
        for lane in self.lanes.ids() {
            self.drop_queue(lane);
        }
        let taken = self.deferred.drain(..).chain(self.stale.drain(..)).chain(self.being_checked.drain(..));
        for lane in taken.chain(self.brokers.take_held_back()) {
            self.lanes.give_back(lane);
        }
        self.destinations.forget_lanes();
        self.brokers.forget_lanes();
        self.lanes_left = 0;
    }

    /// What is queued in this lane may no longer be true.
    pub fn distrust(&mut self, lane: LaneId) {
        if self.lanes.queue_of(lane).next().is_some() {
            self.cut(lane, Until::Now);
        }
    }

    pub fn probe_soon(&mut self, now: Micros) {
        self.destinations.probe_soon(now);
    }

    pub fn sink_has_room(&mut self) {
        self.may_retry_deferred = true;
    }

    /// Offers rows to the sink. With `unwritten` confirmed rows, a crash must repeat at most two windows.
    pub fn publish(&mut self, now: Micros, mut unwritten: usize, orders: &Orders, sink: &mut impl Sink) {
        if std::mem::take(&mut self.may_retry_deferred) {
            self.deferred.drain(..).rev().for_each(|lane| self.lanes.put_first(lane));
        }
        self.offer_all(now, &mut unwritten, orders, sink);
        if self.brokers.review_at().is_some_and(|at| at <= now) {
            self.shed_for_lagging_brokers(now);
            self.offer_all(now, &mut unwritten, orders, sink);
        }
    }

    fn offer_all(&mut self, now: Micros, unwritten: &mut usize, orders: &Orders, sink: &mut impl Sink) {
        self.brokers.start_publishing();
        let mut open = self.flights.up();
        while open != 0
            && let Some(lane) = self.brokers.next_held_back(open).or_else(|| self.lanes.take_turn())
        {
            match self.lanes.head(lane).map(|(head, _)| head.row.broker) {
                None => self.lanes.give_back(lane),
                Some(broker) if open >> broker & 1 == 0 => self.brokers.hold_back(broker, lane),
                Some(broker) => {
                    if let Err(Stalled { is_full }) = self.offer(now, lane, unwritten, orders, sink) {
                        self.brokers.stall(broker, lane, is_full);
                        open &= !(1 << broker);
                    }
                }
            }
        }
    }

    /// Rows that fail unsent are written too, so they are counted into `unwritten`.
    fn offer(
        &mut self,
        now: Micros,
        lane: LaneId,
        unwritten: &mut usize,
        orders: &Orders,
        sink: &mut impl Sink,
    ) -> Result<(), Stalled> {
        let (head, follows) = self.lanes.head(lane).expect("the caller has seen the head");
        let (first, broker, policy) = (head.row.ticket, head.row.broker, &self.policy);
        if orders.pause_of(&head.row.message.exchange).is_some() {
            self.leave_until_restart(lane, first);
            return Ok(());
        }
        let (has_room, at_broker) = (self.flights.len() + *unwritten < 2 * policy.window_rows, self.flights.at(broker));
        let is_trusted = at_broker.trusts(&head.row.message);
        let probed_for = match self.destinations.passage(&head.row.message, is_trusted) {
            Passage::Open => None,
            Passage::Probe(reason) => Some(reason),
            Passage::Later => {
                self.deferred.push(lane);
                return Ok(());
            }
            Passage::Shut(gate) => {
                // A forbidden exchange is often a mistyped one, and only a row with a record can be corrected.
                let failure = self.destinations.failure_at(gate);
                if failure.reason != Reason::Rejected || head.row.has_failed {
                    self.set_aside(lane, gate, first);
                    self.lanes.give_back(lane);
                } else if has_room {
                    *unwritten += 1;
                    let row = self.take_unsent(lane);
                    self.fail_at(Some(gate), row, failure, 0);
                } else {
                    return Err(Stalled { is_full: false });
                }
                return Ok(());
            }
        };
        // A row above the byte cap goes alone. Publishes that may never be confirmed do not count.
        let fits = |unconfirmed: usize| unconfirmed == 0 || unconfirmed + head.bytes <= policy.bytes_a_broker();
        let fits = fits(at_broker.bytes()) || fits(at_broker.prompt_bytes());
        if !(has_room && fits && at_broker.len() < policy.rows_a_broker()) {
            return Err(Stalled { is_full: true });
        }
        if head.is_stale(now) {
            self.stale.push(lane);
            return Ok(());
        }
        let digest = head.row.message.digest();
        let manner =
            Manner { follows, may_be_silent: probed_for == Some(Reason::Timeout), checked_at: head.checked_at };
        match sink.offer(now, &mut head.row, manner) {
            Offer::Taken { is_apart } => {
                let Queued { row, bytes, .. } = self.lanes.pop_head(lane, is_apart);
                self.effects.push_back(Effect::LeftQueue(lane, bytes));
                self.destinations.sent(&row, is_trusted);
                self.flights.at_mut(broker).add(now, row, bytes, digest, manner.may_be_silent, is_trusted);
            }
            Offer::Refused(failure) => {
                *unwritten += 1;
                let row = self.take_unsent(lane);
                self.fail(row, failure, 0);
            }
            Offer::AfterItsLane => self.lanes.stall(lane),
            Offer::SetAside => self.leave_until_restart(lane, first),
            Offer::Later => self.deferred.push(lane),
            Offer::NotBefore(at) => {
                self.postponed_until = self.postponed_until.max(at);
                self.cut(lane, Until::Time(at));
                self.lanes.give_back(lane);
            }
            Offer::OverCap => return Err(Stalled { is_full: true }),
            Offer::Full => return Err(Stalled { is_full: false }),
        }
        Ok(())
    }

    pub fn settle(&mut self, now: Micros, id: RowId, outcome: Outcome) {
        let flight = self.flights.remove(now, id, outcome == Outcome::Confirmed);
        let (row, took) = (flight.row, now - flight.sent_at);
        self.may_retry_deferred |= !self.destinations.are_all_open();
        let gate = self.destinations.answered(now, &row, flight.is_trusted, &outcome);
        match outcome {
            Outcome::Confirmed => {
                self.brokers.confirmed(now, row.broker, flight.bytes);
                self.lanes.settled(row.lane());
                self.effects.push_back(Effect::Confirmed { row, digest: flight.digest, took });
            }
            Outcome::RowFault(failure) => self.fail(row, failure, took),
            Outcome::DestinationFault(_, failure) => self.fail_at(gate, row, failure, took),
            Outcome::LinkFault => {
                self.effects.push_back(Effect::Dropped(id));
                self.cut(row.lane(), Until::Now);
                self.lanes.settled(row.lane());
            }
        }
    }

    /// Returns the publishes that the sink is to give up on.
    pub fn watch(&mut self, now: Micros, link: Watched) -> Vec<RowId> {
        let watch = self.flights.at_mut(link.broker);
        if !watch.is_due(now) {
            return Vec::new();
        }
        let silent = watch.watch(now, &self.policy, link, self.brokers.is_full(link.broker));
        let late = watch.late().filter_map(|Flight { row, is_trusted, .. }| {
            Some((row.lane(), row.ticket, self.destinations.overdue(row, *is_trusted)?))
        });
        for (lane, first, gate) in late.collect::<Vec<_>>() {
            self.may_retry_deferred = true;
            // What is queued behind a late row would only take the room of other keys.
            if self.lanes.queue_of(lane).next().is_some() {
                self.drop_queue(lane);
                let until = self.wait_at(gate, lane, first);
                self.effects.push_back(Effect::Cut(lane, until));
            }
        }
        silent
    }

    pub fn set_up(&mut self, now: Micros, up: BrokerSet) {
        self.flights.set_up(now, up);
        self.brokers.review_soon();
        self.sink_has_room();
    }

    /// The rows that have waited too long to go unchecked. `checked` or `clear` must follow.
    pub fn start_check(&mut self) -> Vec<RowId> {
        let mut ids = Vec::new();
        for lane in self.stale.drain(..) {
            let before = ids.len();
            ids.extend(self.lanes.queue_of(lane).map(|queued| queued.row.ticket.id));
            if ids.len() == before { self.lanes.give_back(lane) } else { self.being_checked.push(lane) }
        }
        ids.sort_unstable();
        ids
    }

    pub fn checked(&mut self, asked: &[RowId], due: &[Ticket], at: Micros) {
        let (asked, due): (FxHashSet<_>, FxHashMap<_, _>) =
            (asked.iter().collect(), due.iter().map(|ticket| (ticket.id, ticket)).collect());
        for lane in std::mem::take(&mut self.being_checked) {
            let mut changed = Vec::new();
            for queued in self.lanes.queue_of(lane).filter(|queued| asked.contains(&queued.row.ticket.id)) {
                match due.get(&queued.row.ticket.id) {
                    Some(&&ticket) if ticket == queued.row.ticket => queued.checked_at = at,
                    _ => changed.push(queued.row.ticket.id),
                }
            }
            if !changed.is_empty() {
                self.cut(lane, Until::Now);
            }
            // It may have another key by now.
            self.effects.extend(changed.into_iter().map(|id| Effect::Cut(LaneId::Row(id), Until::Now)));
            self.lanes.give_back(lane);
        }
    }

    pub fn next_wanted(&mut self, now: Micros) -> Option<Wanted> {
        self.brokers.next_wanted().or_else(|| self.destinations.next_wanted(now))
    }

    pub fn next_wanted_at(&self) -> Option<Micros> {
        self.destinations.next_alarm()
    }

    /// When `publish` is to see which brokers lag.
    pub fn review_at(&self) -> Option<Micros> {
        self.brokers.review_at().filter(|_| self.flights.up() != 0)
    }

    pub fn shut(&self) -> Vec<&Shut> {
        self.destinations.shut_ones()
    }

    /// `None` if all are open.
    pub fn into_destinations(self) -> Option<Box<Destinations>> {
        (!self.destinations.are_all_open()).then(|| self.destinations.into())
    }

    pub fn take_destinations(&mut self, destinations: Destinations) {
        self.destinations = destinations;
    }

    /// Whether rows wait for a destination or a broker.
    pub fn is_held_up(&self) -> bool {
        self.destinations.any_is_shut() || self.brokers.lagging() != 0
    }

    pub fn flights(&self) -> &Flights {
        &self.flights
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.lanes.rows().chain(self.flights.rows())
    }

    /// Whether it holds more than ordinary rows could fill it with.
    pub fn is_laden(&self) -> bool {
        let is_much = |unconfirmed: usize| self.lanes.bytes() + unconfirmed > 3 * self.policy.window_bytes;
        is_much(self.flights.bytes()) && is_much(self.flights.prompt_bytes())
    }

    /// Whether a row is put off, by the sink or for want of its broker, with no record of that in the table.
    pub fn has_postponed(&self, now: Micros) -> bool {
        now < self.postponed_until || self.brokers.lagging() & !self.flights.up() != 0
    }

    pub fn is_idle(&self) -> bool {
        let brokers_owe_lanes = self.brokers.has_wanted() || self.brokers.lagging() & self.flights.up() != 0;
        self.lanes.is_empty() && !self.destinations.has_lanes_to_release() && !brokers_owe_lanes
    }

    fn shed_for_lagging_brokers(&mut self, now: Micros) {
        let burdens = self.lanes.burdens(|bytes| self.brokers.weight_of(bytes));
        for Burden { lane, broker, first, .. } in self.brokers.review(now, self.flights.up(), burdens) {
            let until = if self.brokers.wait(broker, lane) { Until::Reopened(first) } else { Until::Retry };
            self.cut(lane, until);
        }
        // A lane that was cut may come back with a row for another broker.
        self.brokers.take_held_back().into_iter().rev().for_each(|lane| self.lanes.put_first(lane));
    }

    fn take_unsent(&mut self, lane: LaneId) -> Box<Row> {
        let Queued { row, bytes, .. } = self.lanes.pop_head(lane, true);
        self.effects.push_back(Effect::LeftQueue(lane, bytes));
        row
    }

    fn fail(&mut self, row: Box<Row>, failure: Failure, took: Micros) {
        self.cut(row.lane(), Until::Retry);
        self.lanes.settled(row.lane());
        self.effects.push_back(Effect::Failed { row, failure, culprit: Culprit::Row, took });
    }

    fn fail_at(&mut self, gate: Option<DestinationId>, row: Box<Row>, failure: Failure, took: Micros) {
        match gate {
            Some(gate) => self.set_aside(row.lane(), gate, row.ticket),
            None => self.cut(row.lane(), Until::Retry),
        }
        self.lanes.settled(row.lane());
        let culprit = if gate.is_some() { Culprit::Destination } else { Culprit::UnlistedDestination };
        self.effects.push_back(Effect::Failed { row, failure, culprit, took });
    }

    fn leave_until_restart(&mut self, lane: LaneId, first: Ticket) {
        self.lanes_left += 1;
        self.cut(
            lane,
            if self.lanes_left <= self.policy.waiting_lanes { Until::Reopened(first) } else { Until::Retry },
        );
        self.lanes.give_back(lane);
    }

    fn set_aside(&mut self, lane: LaneId, gate: DestinationId, first: Ticket) {
        let until = self.wait_at(gate, lane, first);
        self.cut(lane, until);
    }

    fn wait_at(&mut self, gate: DestinationId, lane: LaneId, first: Ticket) -> Until {
        if self.destinations.wait_at(gate, lane) { Until::Reopened(first) } else { Until::Retry }
    }

    fn cut(&mut self, lane: LaneId, until: Until) {
        // An earlier row of a pipelined lane may have been dropped, and must not wait for a later one.
        let was_cut = self.drop_queue(lane);
        self.effects.push_back(Effect::Cut(lane, if was_cut { Until::Now } else { until }));
    }

    fn drop_queue(&mut self, lane: LaneId) -> bool {
        let (queue, was_cut) = self.lanes.cut(lane);
        for Queued { row, bytes, .. } in queue {
            self.effects.extend([Effect::LeftQueue(lane, bytes), Effect::Dropped(row.ticket.id)]);
        }
        was_cut
    }
}
