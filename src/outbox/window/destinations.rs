//! Which destinations are shut, the lanes that wait for them, and when each is probed.
//!
//! Nothing tells which routing keys lead to one queue, so each is a destination of its own. When
//! many of a family are shut, a few *scouts* are probed at each backoff and the *crowd* only rarely.
//! Each probe that gets through then brings two more forward. Trying a silent one costs the others
//! dearly, so after a few the whole family is shut, but for the *trusted* routes that are known to work.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::gate::{Gate, Kin, State};
use crate::{
    message::{
        DestinationId, Failure, LaneId, MILLISECOND, Message, Micros, Outcome, Reason, Row, SECOND, Scope, Shut,
        family_of,
    },
    outbox::Policy,
};

const SCOUTS: usize = 4;
const SCOUTS_OF_AN_EXCHANGE: usize = 32;
const SILENT_ROUTES: usize = 4;
/// A destination with this many lanes waiting is a fixed route, and so always a scout.
const BUSY_LANES: usize = 16;
const CROWD_PROBE_INTERVAL: Micros = 100 * MILLISECOND;
/// A probe of a silent destination is out for long, and needs a channel all that time.
pub const MAX_PROBES: usize = 32;
const SEARCH_INTERVAL: Micros = 100 * MILLISECOND;
/// How long a gate is kept once nothing waits for it.
const MEMORY: Micros = 30 * SECOND;

pub enum Passage {
    Open,
    Probe(Reason),
    /// It is opening, and has all that it may take for now.
    Later,
    Shut(DestinationId),
}

pub enum Wanted {
    Lane(LaneId),
    Sweep,
}

pub struct Destinations {
    policy: Policy,
    random: fastrand::Rng,
    gates: FxHashMap<DestinationId, Gate>,
    alarms: BTreeSet<(Micros, DestinationId)>,
    scouts: BTreeSet<(Kin, DestinationId)>,
    crowd: BTreeSet<(Kin, DestinationId)>,
    silent: BTreeSet<(Kin, DestinationId)>,
    next_crowd_probe_at: Micros,
    probes: usize,
    waiting_lanes: usize,
    wanted: VecDeque<Wanted>,
}

impl Destinations {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            random: fastrand::Rng::with_seed(seed),
            gates: FxHashMap::default(),
            alarms: BTreeSet::new(),
            scouts: BTreeSet::new(),
            crowd: BTreeSet::new(),
            silent: BTreeSet::new(),
            next_crowd_probe_at: 0,
            probes: 0,
            waiting_lanes: 0,
            wanted: VecDeque::new(),
        }
    }

    pub fn are_all_open(&self) -> bool {
        self.gates.is_empty()
    }

    pub fn any_is_shut(&self) -> bool {
        self.waiting_lanes > 0 || self.probes > 0
    }

    pub fn passage(&self, message: &Message, is_trusted: bool) -> Passage {
        let mut passage = Passage::Open;
        for (id, gate) in self.ids_of(message, is_trusted).filter_map(|(_, id)| Some((id, self.gates.get(&id)?))) {
            match gate.state {
                State::Ajar { .. } if self.probes < MAX_PROBES => passage = Passage::Probe(gate.destination.reason),
                State::Opening { rows, unconfirmed, .. } if unconfirmed >= rows => return Passage::Later,
                State::Opening { .. } => {}
                _ => return Passage::Shut(id),
            }
        }
        passage
    }

    pub fn sent(&mut self, row: &Row, is_trusted: bool) {
        for (_, id) in self.ids_of(&row.message, is_trusted) {
            match self.gates.get_mut(&id).map(|gate| &mut gate.state) {
                Some(State::Ajar { .. }) => self.enter(id, State::Probing(row.ticket.id), None),
                Some(State::Opening { unconfirmed, .. }) => *unconfirmed += 1,
                _ => {}
            }
        }
    }

    /// Returns the gate that the row is now to wait at, if there is room for one.
    pub fn answered(&mut self, now: Micros, row: &Row, is_trusted: bool, outcome: &Outcome) -> Option<DestinationId> {
        let fault =
            if let Outcome::DestinationFault(scope, failure) = outcome { Some((*scope, failure)) } else { None };
        let fault = fault.map(|(scope, failure)| match failure.reason {
            Reason::Timeout => (self.scope_of_silence(&row.message, is_trusted), failure),
            _ => (scope, failure),
        });
        for (scope, id) in self.ids_of(&row.message, is_trusted) {
            let Some(gate) = self.gates.get_mut(&id).filter(|_| fault.is_none_or(|fault| fault.0 != scope)) else {
                continue;
            };
            let is_inconclusive = *outcome == Outcome::LinkFault
                || fault.is_some_and(|(scope, failure)| scope == Scope::Exchange || failure.reason == Reason::Timeout);
            match gate.state {
                State::Overdue => self.open(now, id, self.policy.window_rows),
                State::Probing(probe) if probe != row.ticket.id => {}
                State::Probing(_) if is_inconclusive => self.enter(id, State::Shut, Some(now)),
                State::Probing(_) => self.open(now, id, 2),
                _ => gate.answered_while_opening(*outcome == Outcome::Confirmed),
            }
        }
        let (scope, failure) = fault?;
        let id = self.gate_for(scope, &row.message, failure)?;
        let gate = self.gates.get_mut(&id)?;
        let step = match gate.state {
            State::Shut | State::Ajar { .. } => return Some(id),
            State::Probing(probe) if probe != row.ticket.id => return Some(id),
            // Its consumer is at work, and only slower than we are.
            State::Opening { rows, .. } if rows < self.policy.window_rows => {
                gate.safe_rows = rows / 2;
                8
            }
            // It may only have been caught behind a silent one.
            State::Overdue => 64,
            _ => 1,
        };
        (gate.destination.reason, gate.failures) = (failure.reason, gate.failures + 1);
        gate.error.clone_from(&failure.error);
        let pause = self.policy.backoff.after(gate.failures, &mut self.random) / step;
        self.shut(now, id, pause);
        Some(id)
    }

    /// Shuts the row's route until one of its rows has an answer.
    pub fn overdue(&mut self, row: &Row, is_trusted: bool) -> Option<DestinationId> {
        let scope = self.scope_of_silence(&row.message, is_trusted);
        let id = self.gate_for(scope, &row.message, &Failure::new(Reason::Timeout, "confirms are overdue"))?;
        if let Some(gate) = self.gates.get_mut(&id).filter(|gate| !gate.is_shut()) {
            gate.destination.reason = Reason::Timeout;
            self.enter(id, State::Overdue, None);
        }
        Some(id)
    }

    /// False if there is no room to remember the lane.
    pub fn wait_at(&mut self, id: DestinationId, lane: LaneId) -> bool {
        let gate = self.gates.get_mut(&id).expect("the caller has just been given this gate");
        let has_room = self.waiting_lanes < self.policy.waiting_lanes || gate.waiting.is_empty();
        gate.has_overflowed |= !has_room;
        if has_room {
            gate.waiting.push_back(lane);
            self.waiting_lanes += 1;
        }
        let is_busy = gate.waiting.len() == BUSY_LANES && !gate.is_scout && gate.state == State::Shut;
        if is_busy || !gate.is_in_use() {
            self.enter(id, State::Shut, Some(0));
        }
        has_room
    }

    pub fn failure_at(&self, id: DestinationId) -> Failure {
        self.gates[&id].failure()
    }

    /// After a restart the reader meets the waiting rows again.
    pub fn forget_lanes(&mut self) {
        self.gates.values_mut().for_each(|gate| gate.waiting.clear());
        self.waiting_lanes = 0;
        self.wanted.clear();
    }

    /// What to read next, for a probe or because its destination is open again.
    pub fn next_wanted(&mut self, now: Micros) -> Option<Wanted> {
        while self.wanted.is_empty()
            && let Some(&(_, id)) = self.alarms.first().filter(|(at, _)| *at <= now)
        {
            self.ring(now, id);
        }
        self.wanted.pop_front()
    }

    pub fn next_alarm(&self) -> Option<Micros> {
        self.alarms.first().map(|&(at, _)| at)
    }

    pub fn has_lanes_to_release(&self) -> bool {
        let has_lanes = |gate: &Gate| !gate.is_shut() && (gate.has_overflowed || !gate.waiting.is_empty());
        !self.wanted.is_empty() || self.gates.values().any(has_lanes)
    }

    /// Those with the most lanes waiting come first.
    pub fn shut_ones(&self) -> Vec<&Shut> {
        let mut gates: Vec<_> = self.gates.iter().filter(|(_, gate)| gate.is_shut() && gate.is_in_use()).collect();
        gates.sort_unstable_by_key(|(id, gate)| (std::cmp::Reverse(gate.waiting.len()), **id));
        gates.into_iter().map(|(_, gate)| &gate.destination).collect()
    }

    /// An operator expects a command to take effect now.
    pub fn probe_soon(&mut self, now: Micros) {
        let is_resting = |id: &DestinationId| self.gates[id].state == State::Shut;
        for id in self.scouts.iter().map(|&(_, id)| id).filter(is_resting).collect::<Vec<_>>() {
            self.enter(id, State::Shut, Some(now));
        }
    }

    fn scope_of_silence(&self, message: &Message, is_trusted: bool) -> Scope {
        let (kin, route) = (kin_of(message), Scope::Route.destination_of(message));
        let is_one_too_many =
            members(&self.silent, kin).nth(SILENT_ROUTES - 1).is_some() || self.gates.contains_key(&kin.1);
        if is_one_too_many && !is_trusted && !self.silent.contains(&(kin, route)) {
            Scope::Family
        } else {
            Scope::Route
        }
    }

    fn ids_of<'a>(
        &self,
        message: &'a Message,
        is_trusted: bool,
    ) -> impl Iterator<Item = (Scope, DestinationId)> + use<'a> {
        let scopes = if self.gates.is_empty() { 0 } else { Scope::ALL.len() };
        Scope::ALL
            .into_iter()
            .take(scopes)
            .filter(move |&scope| !(is_trusted && scope == Scope::Family))
            .map(|scope| (scope, scope.destination_of(message)))
    }

    /// A new gate starts wide open.
    fn gate_for(&mut self, scope: Scope, message: &Message, failure: &Failure) -> Option<DestinationId> {
        let id = scope.destination_of(message);
        if self.gates.len() >= self.policy.shut_destinations && !self.gates.contains_key(&id) {
            return None;
        }
        self.gates.entry(id).or_insert_with(|| Gate {
            state: State::Opening { rows: self.policy.window_rows, unconfirmed: 0, confirms: 0 },
            destination: Shut {
                exchange: message.exchange.clone(),
                routing_key: match scope {
                    Scope::Exchange => None,
                    Scope::Family => Some(family_of(&message.routing_key)),
                    Scope::Route => Some(message.routing_key.clone()),
                },
                reason: failure.reason,
            },
            error: failure.error.clone(),
            kin: kin_of(message),
            failures: 0,
            safe_rows: usize::MAX,
            waiting: VecDeque::new(),
            has_overflowed: false,
            is_scout: false,
            alarm: None,
            opened_at: 0,
        });
        Some(id)
    }

    fn shut(&mut self, now: Micros, id: DestinationId, pause: Micros) {
        let gate = self.gates.get_mut(&id).expect("only a gate can be shut");
        let of_exchange = self.scouts.range(((gate.kin.0, 0), 0)..).take_while(|(kin, _)| kin.0 == gate.kin.0);
        let is_needed = members(&self.scouts, gate.kin).nth(SCOUTS - 1).is_none()
            && of_exchange.take(SCOUTS_OF_AN_EXCHANGE).count() < SCOUTS_OF_AN_EXCHANGE;
        gate.is_scout |= is_needed || id == gate.kin.1 || gate.waiting.len() >= BUSY_LANES;
        if gate.is_scout {
            self.scouts.insert((gate.kin, id));
            return self.enter(id, State::Shut, Some(now + pause));
        }
        let place = (gate.kin, id);
        self.next_crowd_probe_at = (self.next_crowd_probe_at + CROWD_PROBE_INTERVAL).max(now + self.policy.backoff.max);
        self.enter(id, State::Shut, Some(self.next_crowd_probe_at));
        self.crowd.insert(place);
    }

    fn open(&mut self, now: Micros, id: DestinationId, rows: usize) {
        let gate = self.gates.get_mut(&id).expect("only a gate can be opened");
        let kin = gate.kin;
        (gate.failures, gate.is_scout, gate.opened_at) = (0, false, now);
        self.scouts.remove(&(kin, id));
        self.enter(id, State::Opening { rows, unconfirmed: 0, confirms: 0 }, Some(now));
        // Those of its family come first, and then those of its exchange.
        let others = self.crowd.range(((kin.0, 0), 0)..).take_while(|(other, _)| other.0 == kin.0).map(|&(_, id)| id);
        for neighbour in members(&self.crowd, kin).chain(others).take(2).collect::<Vec<_>>() {
            self.enter(neighbour, State::Shut, Some(now));
        }
        if self.crowd.is_empty() {
            self.next_crowd_probe_at = 0;
        }
    }

    fn ring(&mut self, now: Micros, id: DestinationId) {
        let has_room = self.gates.len() < self.policy.shut_destinations / 2;
        let gate = self.gates.get_mut(&id).expect("a gate's alarm goes with it");
        let has_lanes = gate.has_overflowed || !gate.waiting.is_empty();
        let (lanes, state, pause) = match gate.state {
            State::Opening { rows, .. } if has_lanes => (rows, gate.state, 0),
            State::Opening { .. } if now < gate.opened_at + MEMORY && has_room => (0, gate.state, MEMORY),
            State::Opening { .. } | State::Ajar { lanes: 0 } => return self.remove(id),
            State::Ajar { .. } if !has_lanes => (0, State::Ajar { lanes: 0 }, MEMORY),
            State::Ajar { lanes } if self.probes < MAX_PROBES => {
                (lanes, State::Ajar { lanes: (2 * lanes).min(self.policy.page_rows) }, SEARCH_INTERVAL)
            }
            _ if self.probes < MAX_PROBES => (1, State::Ajar { lanes: 2 }, SEARCH_INTERVAL),
            _ => return self.shut(now, id, SECOND),
        };
        let lanes = lanes.min(gate.waiting.len());
        self.waiting_lanes -= lanes;
        self.wanted.extend(gate.waiting.drain(..lanes).map(Wanted::Lane));
        if lanes == 0 && std::mem::take(&mut gate.has_overflowed) {
            self.wanted.push_back(Wanted::Sweep);
        }
        self.enter(id, state, Some(now + pause));
    }

    fn remove(&mut self, id: DestinationId) {
        self.enter(id, State::Shut, None);
        if let Some(gate) = self.gates.remove(&id) {
            self.scouts.remove(&(gate.kin, id));
            self.silent.remove(&(gate.kin, id));
        }
    }

    /// Every change of state goes through here, which keeps the alarms and the counts in step.
    fn enter(&mut self, id: DestinationId, state: State, alarm: Option<Micros>) {
        let gate = self.gates.get_mut(&id).expect("only a gate has a state");
        self.probes -= usize::from(matches!(gate.state, State::Probing(_)));
        self.probes += usize::from(matches!(state, State::Probing(_)));
        gate.state = state;
        match gate.is_shut() && gate.destination.reason == Reason::Timeout {
            true => self.silent.insert((gate.kin, id)),
            false => self.silent.remove(&(gate.kin, id)),
        };
        self.crowd.remove(&(gate.kin, id));
        if let Some(at) = std::mem::replace(&mut gate.alarm, alarm) {
            self.alarms.remove(&(at, id));
        }
        self.alarms.extend(alarm.map(|at| (at, id)));
    }
}

fn kin_of(message: &Message) -> Kin {
    (Scope::Exchange.destination_of(message), Scope::Family.destination_of(message))
}

fn members(gates: &BTreeSet<(Kin, DestinationId)>, kin: Kin) -> impl Iterator<Item = DestinationId> {
    gates.range((kin, 0)..=(kin, DestinationId::MAX)).map(|&(_, id)| id)
}
