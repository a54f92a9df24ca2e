//! Replays: published rows that an operator wants sent again, behind the live ones.
//!
//! A replay is the list of the rows that it still owes, in the database. A *pass* walks that list in
//! *rounds*: read some rows, send them, strike off those that were confirmed. A row that cannot go holds
//! its key for the rest of the pass, and the next pass begins with it. Nothing here outlives a round
//! that could not be read again.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Orders, Policy,
    reader::BEFORE_ALL,
    sink::{Manner, Offer, Sink},
    window::{BrokerSet, Flights, Lanes, Queued, Watched},
};
use crate::{
    backoff::RECONNECT,
    message::{DestinationId, Failure, Key, LaneId, Micros, Outcome, Reason, Row, RowId, Scope, Server},
};

pub type ReplayNumber = i64;

/// How many times as long as a fruitless pass took the replay then rests.
const REST: Micros = 4;

#[derive(Clone, Debug)]
pub enum ReplayStep {
    Read { replay: ReplayNumber, after: RowId, limit: usize, max_bytes: usize },
    Write { replay: ReplayNumber, server: Server, sent: Vec<RowId>, failure: Option<(RowId, Failure)> },
}

/// What a read found. A write is answered with only its server.
#[derive(Default)]
pub struct Owed {
    pub server: Server,
    /// In id order.
    pub rows: Vec<Row>,
    /// The last id that was looked at, or `None` at the end of the list.
    pub through: Option<RowId>,
    pub has_ended: bool,
}

#[derive(Default)]
struct Route {
    /// It has refused a row, so the pass leaves the rest of it.
    is_shut: bool,
    has_confirmed: bool,
}

#[derive(Default)]
struct Pass {
    after: Option<RowId>,
    began_at: Micros,
    /// A round's rows are two to this power. It starts at one row, which is the probe.
    doublings: u32,
    held: FxHashSet<Key>,
    routes: FxHashMap<DestinationId, Route>,
    has_confirmed: bool,
    is_cut_short: bool,
}

#[derive(Default)]
struct Job {
    pass: Pass,
    fruitless_passes: u32,
    resume_at: Micros,
    has_ended: bool,
    silent: FxHashSet<DestinationId>,
}

struct Round {
    replay: ReplayNumber,
    server: Server,
    through: RowId,
    /// The first row that was dropped through no fault of its own, and is to be read again.
    first_dropped: Option<RowId>,
    sent: Vec<RowId>,
    failure: Option<(RowId, Failure)>,
}

pub struct Replays {
    policy: Policy,
    random: fastrand::Rng,
    jobs: BTreeMap<ReplayNumber, Job>,
    last_served: ReplayNumber,
    round: Option<Round>,
    lanes: Lanes,
    flights: Flights,
    is_asking: bool,
    /// The read under way was asked for before a restart.
    is_outdated: bool,
    failures: u32,
    resume_at: Micros,
}

impl Replays {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            random: fastrand::Rng::with_seed(seed),
            jobs: BTreeMap::new(),
            last_served: 0,
            round: None,
            lanes: Lanes::new(false),
            flights: Flights::new(&policy),
            is_asking: false,
            is_outdated: false,
            failures: 0,
            resume_at: 0,
        }
    }

    /// The replays that are this replica's to send.
    pub fn follow(&mut self, numbers: &[ReplayNumber]) {
        self.jobs.retain(|number, _| numbers.contains(number));
        numbers.iter().for_each(|&number| _ = self.jobs.entry(number).or_default());
        if self.round.as_ref().is_some_and(|round| !self.jobs.contains_key(&round.replay)) {
            self.drop_all();
        }
    }

    /// Each replay starts a new pass. What is at the broker is still struck off, if its server is there.
    pub fn restart(&mut self, server: Server) {
        self.drop_all();
        self.jobs.values_mut().for_each(|job| *job = Job::default());
        self.is_outdated = true;
        if let Some(round) = &mut self.round {
            round.first_dropped = Some(BEFORE_ALL);
            round.server = if round.server == server { server } else { 0 };
        }
    }

    pub fn try_now(&mut self) {
        self.jobs.values_mut().for_each(|job| job.resume_at = 0);
    }

    pub fn next_step(&mut self, now: Micros) -> Option<ReplayStep> {
        self.step_due_at().filter(|&due_at| due_at <= now)?;
        if let Some(Round { replay, server, sent, failure, .. }) = &self.round {
            if *server != 0 && (!sent.is_empty() || failure.is_some()) {
                self.is_asking = true;
                return Some(ReplayStep::Write {
                    replay: *replay,
                    server: *server,
                    sent: sent.clone(),
                    failure: failure.clone(),
                });
            }
            self.end_round(now);
            return self.next_step(now);
        }
        let turns = self.jobs.range(self.last_served + 1..).chain(&self.jobs);
        let replay =
            turns.filter(|(_, job)| !job.has_ended && job.resume_at <= now).map(|(number, _)| *number).next()?;
        let pass = &mut self.jobs.get_mut(&replay)?.pass;
        if pass.after.is_none() {
            pass.began_at = now;
        }
        (self.last_served, self.is_asking, self.is_outdated) = (replay, true, false);
        let limit = (1 << pass.doublings).min(self.policy.window_rows.div_ceil(2));
        Some(ReplayStep::Read {
            replay,
            after: pass.after.unwrap_or(BEFORE_ALL),
            limit,
            max_bytes: self.policy.page_bytes(),
        })
    }

    pub fn stepped(&mut self, now: Micros, server: Server, answer: Option<Owed>) {
        self.is_asking = false;
        let Some(owed) = answer.filter(|owed| owed.server == server) else {
            self.failures += 1;
            return self.resume_at = now + RECONNECT.after(self.failures, &mut self.random);
        };
        self.failures = 0;
        if self.round.is_some() {
            return self.end_round(now);
        }
        let replay = self.last_served;
        let Some(job) = self.jobs.get_mut(&replay).filter(|_| !self.is_outdated) else { return };
        job.has_ended = owed.has_ended;
        let Some(through) = owed.through else { return self.end_pass(now, replay) };
        for row in owed.rows.into_iter().filter(|row| !row.key.is_some_and(|key| job.pass.held.contains(&key))) {
            self.lanes.push(Queued { bytes: row.bytes(), row: Box::new(row), checked_at: now });
        }
        self.round = Some(Round { replay, server, through, first_dropped: None, sent: Vec::new(), failure: None });
    }

    /// A quarter of the window is enough to keep the broker busy, and too little to delay the live rows.
    pub fn publish(&mut self, now: Micros, orders: &Orders, sink: &mut impl Sink) {
        let mut deferred = Vec::new();
        while self.flights.len() < self.policy.rows_a_broker().div_ceil(4)
            && let Some(lane) = self.lanes.take_turn()
        {
            let job = self.round.as_ref().and_then(|round| self.jobs.get(&round.replay));
            let Some(((head, _), job)) = self.lanes.head(lane).zip(job) else {
                self.lanes.give_back(lane);
                continue;
            };
            let (id, route) = (head.row.ticket.id, Scope::Route.destination_of(&head.row.message));
            let must_wait = job.pass.routes.get(&route).is_some_and(|route| route.is_shut)
                || self.flights.up() >> head.row.broker & 1 == 0
                || orders.pause_of(&head.row.message.exchange).is_some();
            let manner =
                Manner { follows: false, may_be_silent: job.silent.contains(&route), checked_at: head.checked_at };
            if self.flights.len() > 0 && self.flights.bytes() + head.bytes > self.policy.window_bytes {
                deferred.push(lane);
                break;
            }
            let offer = match () {
                () if must_wait => Offer::SetAside,
                () if head.is_stale(now) || job.pass.is_cut_short => Offer::AfterItsLane,
                () => sink.offer(now, &mut head.row, manner),
            };
            match offer {
                Offer::Taken { .. } => {
                    let Queued { row, bytes, .. } = self.lanes.pop_head(lane, true);
                    self.flights.at_mut(row.broker).add(now, row, bytes, 0, manner.may_be_silent, false);
                    continue;
                }
                Offer::Later | Offer::Full | Offer::OverCap => {
                    deferred.push(lane);
                    if matches!(offer, Offer::Later) { continue } else { break }
                }
                Offer::Refused(failure) => self.hold(lane, Some((id, failure))),
                Offer::NotBefore(_) | Offer::SetAside => self.hold(lane, None),
                Offer::AfterItsLane => self.drop_lane(lane, id),
            }
            self.lanes.give_back(lane);
        }
        deferred.into_iter().rev().for_each(|lane| self.lanes.put_first(lane));
    }

    /// Returns whether the row was confirmed.
    pub fn settle(&mut self, now: Micros, id: RowId, outcome: Outcome) -> bool {
        let is_confirmed = outcome == Outcome::Confirmed;
        let row = self.flights.remove(now, id, is_confirmed).row;
        let round = self.round.as_mut().expect("a round lasts until its rows are settled");
        if let Some(job) = self.jobs.get_mut(&round.replay) {
            job.learn(Scope::Route.destination_of(&row.message), &outcome);
        }
        match outcome {
            Outcome::Confirmed => round.sent.push(id),
            Outcome::RowFault(failure) | Outcome::DestinationFault(_, failure) => {
                self.hold(row.lane(), Some((id, failure)))
            }
            Outcome::LinkFault => self.drop_lane(row.lane(), id),
        }
        self.lanes.settled(row.lane());
        is_confirmed
    }

    /// Returns the publishes that the sink is to give up on. Live rows always count as waiting.
    pub fn watch(&mut self, now: Micros, link: Watched) -> Vec<RowId> {
        let watch = self.flights.at_mut(link.broker);
        if watch.is_due(now) { watch.watch(now, &self.policy, link, true) } else { Vec::new() }
    }

    pub fn set_up(&mut self, now: Micros, up: BrokerSet) {
        if up & !self.flights.up() != 0 {
            self.jobs.values_mut().for_each(|job| (job.resume_at, job.fruitless_passes) = (0, 0));
        }
        self.flights.set_up(now, up);
    }

    pub fn has_ready(&self) -> bool {
        self.lanes.has_ready()
    }

    pub fn flights(&self) -> &Flights {
        &self.flights
    }

    /// The rows that a crash now would repeat.
    pub fn at_risk(&self) -> usize {
        self.flights.len() + self.round.as_ref().map_or(0, |round| round.sent.len())
    }

    /// Whether its confirms may still be struck off soon.
    pub fn is_settling(&self) -> bool {
        self.at_risk() > 0 && self.failures == 0
    }

    /// Whether each replay has ended, or has tried all of its rows in vain.
    pub fn is_idle(&self) -> bool {
        self.round.is_none() && self.jobs.values().all(|job| job.has_ended || job.fruitless_passes > 0)
    }

    pub fn is_failing(&self) -> bool {
        let lacks_a_broker = (self.flights.up().count_ones() as usize) < self.policy.brokers;
        (self.failures > 0 || lacks_a_broker) && !self.jobs.is_empty()
    }

    pub fn step_due_at(&self) -> Option<Micros> {
        let due_at = match self.round {
            _ if self.is_asking => None,
            Some(_) => self.lanes.is_empty().then_some(0),
            None => self.jobs.values().filter(|job| !job.has_ended).map(|job| job.resume_at).min(),
        };
        due_at.map(|due_at| due_at.max(self.resume_at))
    }

    fn hold(&mut self, lane: LaneId, failure: Option<(RowId, Failure)>) {
        self.lanes.cut(lane);
        let Some(round) = &mut self.round else { return };
        round.failure = round.failure.take().or(failure);
        if let Some(Job { pass, .. }) = self.jobs.get_mut(&round.replay) {
            pass.held.extend(lane.key());
            pass.is_cut_short |= pass.held.len().max(pass.routes.len()) >= self.policy.waiting_lanes;
        }
    }

    fn drop_lane(&mut self, lane: LaneId, first: RowId) {
        self.lanes.cut(lane);
        if let Some(round) = &mut self.round {
            round.first_dropped = Some(round.first_dropped.map_or(first, |other| other.min(first)));
        }
    }

    fn drop_all(&mut self) {
        self.lanes.ids().into_iter().for_each(|lane| self.drop_lane(lane, BEFORE_ALL));
        while let Some(lane) = self.lanes.take_turn() {
            self.lanes.give_back(lane);
        }
    }

    fn end_round(&mut self, now: Micros) {
        let Some(round) = self.round.take() else { return };
        let Some(Job { pass, .. }) = self.jobs.get_mut(&round.replay) else { return };
        pass.after = Some(round.first_dropped.map_or(round.through, |first| first.saturating_sub(1)));
        // Rows that all fail go one by one, which leaves the broker to the others.
        pass.doublings = match round.failure {
            None => (pass.doublings + 1).min(16),
            Some(_) => pass.doublings.saturating_sub(round.sent.is_empty().into()),
        };
        // Only routes that have failed need to be remembered for long.
        if pass.routes.len() >= self.policy.waiting_lanes / 2 {
            pass.routes.retain(|_, route| route.is_shut);
        }
        if pass.is_cut_short {
            self.end_pass(now, round.replay);
        }
    }

    fn end_pass(&mut self, now: Micros, replay: ReplayNumber) {
        let Some(job) = self.jobs.get_mut(&replay) else { return };
        let pass = std::mem::take(&mut job.pass);
        job.fruitless_passes = if pass.has_confirmed { 0 } else { job.fruitless_passes + 1 };
        let backoff = self.policy.backoff.after(job.fruitless_passes, &mut self.random);
        job.resume_at = now + if pass.has_confirmed { backoff / 4 } else { backoff.max(REST * (now - pass.began_at)) };
    }
}

impl Job {
    fn learn(&mut self, id: DestinationId, outcome: &Outcome) {
        let route = self.pass.routes.entry(id).or_default();
        match outcome {
            Outcome::Confirmed => {
                (route.has_confirmed, self.pass.has_confirmed) = (true, true);
                self.silent.remove(&id);
            }
            Outcome::DestinationFault(_, failure) => {
                route.is_shut = true;
                // Its consumer is at work and only slower, so it is worth coming back soon.
                self.pass.is_cut_short |= route.has_confirmed;
                self.silent.extend((failure.reason == Reason::Timeout).then_some(id));
            }
            Outcome::RowFault(_) | Outcome::LinkFault => {}
        }
    }
}
