//! Which of a database's outboxes are awake in this replica. No I/O and no clock.
//!
//! An outbox that is *awake* has a lease and the machines of `outbox/`. One that *rests* has neither, and
//! costs almost nothing: a notification, a moved counter or a time that it named wakes it. Those with a
//! backlog take *turns*, a few at a time, and one that was quiet goes ahead of them.

mod members;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub use self::members::{Member, Terms};
use crate::{
    backoff::RECONNECT,
    message::{MILLISECOND, Micros, SECOND},
    outbox::Load,
};

const MAX_AWAKE: usize = 64;
const TURNS: usize = 4;
/// How many may be finding out at once whether they have a backlog.
const MAX_STARTING: usize = 16;
/// Work that takes longer than this is a backlog.
const BURST: Micros = 200 * MILLISECOND;
const TURN: Micros = SECOND;
const LINGER: Micros = 3 * SECOND;
/// Waking reads all unpublished rows again, so an outbox lingers this many times as long as that took.
const LINGER_FACTOR: Micros = 20;
const MAX_LINGER: Micros = 300 * SECOND;
const GLANCES: usize = 2;
/// Each outbox that cannot be opened adds this to the pause between the tries of all.
const RETRY_COST: Micros = 5 * MILLISECOND;

pub type OutboxId = u64;

pub struct Traits {
    pub terms: Terms,
    /// How often it is glanced at for what no counter shows.
    pub glance_interval: Micros,
}

/// What a glance shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Seen {
    Nothing,
    Work,
    /// Many unpublished rows, which may all be waiting for something.
    Backlog,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// To be answered by `glanced`.
    Glance(OutboxId),
    Wake(OutboxId),
    /// To be answered by `rests_until`.
    Rest(OutboxId),
    /// Its rows cannot go now, but should be counted.
    Count(OutboxId),
    Adopt(OutboxId),
    Disown(OutboxId),
    /// A one-off run has found it empty.
    Finish(OutboxId),
}

impl Action {
    pub fn outbox(&self) -> OutboxId {
        let (Self::Glance(id)
        | Self::Wake(id)
        | Self::Rest(id)
        | Self::Count(id)
        | Self::Adopt(id)
        | Self::Disown(id)
        | Self::Finish(id)) = self;
        *id
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Elsewhere,
    Resting {
        glance_at: Micros,
    },
    Glancing {
        is_stirred: bool,
    },
    /// It has work, and waits in a queue or for a broker.
    Waiting(Queue),
    Awake,
}

#[derive(Clone, Copy, PartialEq)]
enum Queue {
    Fresh,
    Backlog,
    ForBroker,
}

struct Entry {
    traits: Traits,
    state: State,
    is_open: bool,
    can_rest: bool,
    failures: u32,
}

struct Awake {
    load: Load,
    /// `None` while it has no backlog.
    heavy_since: Option<Micros>,
    has_turn: bool,
    /// When it first had a row settled in this spell of backlog.
    sending_since: Option<Micros>,
    longest_heavy: Micros,
    active_at: Micros,
}

#[derive(Default)]
pub struct Rota {
    /// Each outbox runs until it is empty, and is never made to rest.
    until_empty: bool,
    entries: BTreeMap<OutboxId, Entry>,
    /// With whether it failed last time.
    glances: BTreeSet<(bool, Micros, OutboxId)>,
    glancing: [usize; 2],
    failing: usize,
    fresh: VecDeque<OutboxId>,
    backlog: VecDeque<OutboxId>,
    awake: BTreeMap<OutboxId, Awake>,
    /// `None` until it is known who else is there.
    members: Option<(Member, Vec<Member>)>,
    links_up: Vec<bool>,
    actions: VecDeque<Action>,
}

impl Rota {
    pub fn new(until_empty: bool) -> Self {
        Self { until_empty, ..Self::default() }
    }

    pub fn found(&mut self, now: Micros, id: OutboxId, traits: Traits) {
        self.entries.insert(id, Entry { traits, state: State::Elsewhere, is_open: false, can_rest: true, failures: 0 });
        self.share_out(now, id);
    }

    pub fn gone(&mut self, id: OutboxId) {
        if self.entries.contains_key(&id) {
            self.enter(id, State::Elsewhere);
            self.set_failures(id, 0);
            self.entries.remove(&id);
        }
    }

    pub fn met(&mut self, now: Micros, me: Member, others: Vec<Member>) {
        let members = Some((me, others));
        if self.members != members {
            self.members = members;
            self.entries.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.share_out(now, id));
        }
    }

    pub fn set_links(&mut self, links_up: Vec<bool>) {
        self.links_up = links_up;
        let waiting = self.entries.iter().filter(|(_, entry)| entry.state == State::Waiting(Queue::ForBroker));
        for id in waiting.map(|(&id, _)| id).filter(|&id| self.has_broker(id)).collect::<Vec<_>>() {
            self.enter(id, State::Waiting(Queue::Fresh));
        }
    }

    /// A commit has notified it or, unless `is_certain`, one of its counters has moved.
    pub fn stirred(&mut self, now: Micros, id: OutboxId, is_certain: bool) {
        let Some(entry) = self.entries.get(&id) else { return };
        match entry.state {
            State::Resting { .. } if is_certain && entry.is_open => self.enter(id, State::Waiting(Queue::Fresh)),
            State::Resting { .. } if entry.failures == 0 => self.enter(id, State::Resting { glance_at: Micros::MIN }),
            State::Glancing { .. } => self.enter(id, State::Glancing { is_stirred: true }),
            State::Waiting(Queue::ForBroker) => self.actions.push_back(Action::Count(id)),
            State::Awake => self.awake.get_mut(&id).into_iter().for_each(|shift| shift.active_at = now),
            _ => {}
        }
    }

    pub fn is_glancing(&self, id: OutboxId) -> bool {
        self.entries.get(&id).is_some_and(|entry| matches!(entry.state, State::Glancing { .. }))
    }

    /// `None` if that failed. Otherwise also whether it can rest, which takes counters that can be read, and no links of its own.
    pub fn glanced(&mut self, now: Micros, id: OutboxId, seen: Option<(Seen, bool)>) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let State::Glancing { is_stirred } = entry.state else { return };
        let (failures, was_open) = (entry.failures + 1, entry.is_open);
        (entry.is_open, entry.can_rest) = (seen.is_some(), seen.is_none_or(|(_, can_rest)| can_rest));
        let usual = now + entry.traits.glance_interval;
        let random = &mut fastrand::Rng::with_seed(id);
        let state = match seen {
            None => State::Resting {
                glance_at: now + RECONNECT.after(failures, random) + RETRY_COST * self.failing as Micros,
            },
            Some((Seen::Nothing, _)) if self.until_empty => {
                self.actions.push_back(Action::Finish(id));
                State::Resting { glance_at: Micros::MAX }
            }
            Some((Seen::Nothing, true)) => State::Resting { glance_at: if is_stirred { Micros::MIN } else { usual } },
            // After an outage most have one, and each would be woken only to be sent to the back.
            Some((Seen::Backlog, true)) if !was_open => State::Waiting(Queue::Backlog),
            Some(_) => State::Waiting(Queue::Fresh),
        };
        self.enter(id, State::Elsewhere);
        self.set_failures(id, if seen.is_some() { 0 } else { failures });
        self.enter(id, state);
    }

    /// Tells of an outbox that is awake, whenever it has done something.
    pub fn observe(&mut self, now: Micros, id: OutboxId, load: Load, has_settled: bool) {
        let Some(shift) = self.awake.get_mut(&id) else { return };
        shift.load = load;
        if load == Load::Heavy {
            shift.heavy_since.get_or_insert(now);
            shift.sending_since = shift.sending_since.or(has_settled.then_some(now));
        } else if let Some(since) = shift.heavy_since.take() {
            let walked = shift.sending_since.take().unwrap_or(now) - since;
            (shift.longest_heavy, shift.has_turn, shift.active_at) = (shift.longest_heavy.max(walked), false, now);
        }
        if has_settled {
            shift.active_at = now;
        }
    }

    /// `due_at` is when the outbox itself has reason to look again.
    pub fn rests_until(&mut self, id: OutboxId, due_at: Micros) {
        if let Some(&Entry { state: State::Resting { glance_at }, .. }) = self.entries.get(&id) {
            self.enter(id, State::Resting { glance_at: glance_at.min(due_at) });
        }
    }

    pub fn advance(&mut self, now: Micros) {
        if !self.until_empty {
            self.end_shifts(now);
        }
        self.start_glances(now);
        while let Some(queue) = self.next_queue(now) {
            let id = if queue == Queue::Fresh { self.fresh[0] } else { self.backlog[0] };
            // In a one-off run each would wait out its patience, a few at a time.
            let may_wait = self.entries[&id].can_rest || (self.until_empty && self.entries.len() > 1);
            if may_wait && !self.has_broker(id) {
                self.enter(id, State::Waiting(Queue::ForBroker));
                self.actions.push_back(Action::Count(id));
            } else if self.make_room(now) {
                self.wake(now, id, queue == Queue::Backlog);
            } else {
                break;
            }
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Lingering is left to the caller's tick.
    pub fn next_deadline(&self, now: Micros) -> Option<Micros> {
        let glances = [false, true].map(|has_failed| self.next_glance(has_failed).map(|(at, _)| at));
        let heavy = self.awake.values().flat_map(|shift| {
            [shift.heavy_since.map(|since| since + BURST), shift.sending_since.map(|since| since + TURN)]
        });
        glances.into_iter().flatten().chain(heavy.flatten().filter(|&at| at > now)).min()
    }

    fn share_out(&mut self, now: Micros, id: OutboxId) {
        let entry = &self.entries[&id];
        let is_ours = self.members.as_ref().is_some_and(|(me, others)| entry.traits.terms.is_for(me, others));
        match (entry.state, is_ours) {
            (State::Elsewhere, true) => {
                self.actions.push_back(Action::Adopt(id));
                self.enter(id, State::Resting { glance_at: now });
            }
            (State::Elsewhere, false) | (_, true) => {}
            (state, false) => {
                self.actions.extend((state == State::Awake).then_some(Action::Rest(id)));
                self.actions.push_back(Action::Disown(id));
                self.enter(id, State::Elsewhere);
                self.set_failures(id, 0);
            }
        }
    }

    fn end_shifts(&mut self, now: Micros) {
        let (mut turns, mut ended) = (self.turns(), Vec::new());
        let mut waiting = self.backlog.len();
        for (&id, shift) in self.awake.iter_mut().filter(|(id, _)| self.entries[id].can_rest) {
            let linger = (LINGER_FACTOR * shift.longest_heavy).clamp(LINGER, MAX_LINGER);
            let has_broker = has_broker(&self.entries[&id], &self.links_up);
            let next = match shift.heavy_since {
                _ if !has_broker && now >= shift.active_at + LINGER => Some(State::Waiting(Queue::ForBroker)),
                None if shift.load == Load::Light && now >= shift.active_at + linger => {
                    Some(State::Resting { glance_at: now + self.entries[&id].traits.glance_interval })
                }
                Some(since) if !shift.has_turn && now >= since + BURST => {
                    shift.has_turn = turns < TURNS;
                    turns += usize::from(shift.has_turn);
                    (!shift.has_turn).then_some(State::Waiting(Queue::Backlog))
                }
                // Whatever it had to walk past first, it gets as long again to send.
                Some(since)
                    if waiting > 0 && shift.sending_since.is_some_and(|at| now >= at + TURN.max(at - since)) =>
                {
                    waiting -= 1;
                    Some(State::Waiting(Queue::Backlog))
                }
                _ => None,
            };
            ended.extend(next.map(|state| (id, state)));
        }
        for (id, state) in ended {
            self.actions.push_back(Action::Rest(id));
            self.enter(id, state);
        }
    }

    /// Those that failed take turns among themselves, so they delay no other.
    fn start_glances(&mut self, now: Micros) {
        for has_failed in [false, true] {
            while let Some((_, id)) = self.next_glance(has_failed).filter(|&(at, _)| at <= now) {
                self.enter(id, State::Glancing { is_stirred: false });
                self.actions.push_back(Action::Glance(id));
            }
        }
    }

    fn next_glance(&self, has_failed: bool) -> Option<(Micros, OutboxId)> {
        let has_room = self.glancing[usize::from(has_failed)] < if has_failed { 1 } else { GLANCES };
        let &(failed, at, id) = self.glances.range((has_failed, Micros::MIN, 0)..).next()?;
        (has_room && failed == has_failed).then_some((at, id))
    }

    fn next_queue(&self, now: Micros) -> Option<Queue> {
        let is_starting =
            |shift: &&Awake| !shift.has_turn && shift.heavy_since.is_some_and(|since| now < since + BURST);
        let may_start = match self.until_empty {
            // One that only waits for a broker must not keep the others from theirs.
            true => self.awake.values().filter(|shift| shift.load == Load::Heavy).count() < 2 * TURNS,
            false => self.awake.values().filter(is_starting).count() < MAX_STARTING,
        };
        let has_turn = if self.until_empty { may_start } else { self.turns() < TURNS };
        let queues = [
            (Queue::Fresh, may_start && !self.fresh.is_empty()),
            (Queue::Backlog, has_turn && !self.backlog.is_empty()),
        ];
        queues.into_iter().find(|(_, is_next)| *is_next).map(|(queue, _)| queue)
    }

    fn turns(&self) -> usize {
        self.awake.values().filter(|shift| shift.has_turn).count()
    }

    /// Rests the one that has been quiet for longest, if too many are awake.
    fn make_room(&mut self, now: Micros) -> bool {
        let able = || self.awake.iter().filter(|(id, _)| self.entries[id].can_rest);
        if able().count() < MAX_AWAKE {
            return true;
        }
        let quietest = able().filter(|(_, shift)| shift.heavy_since.is_none()).min_by_key(|(_, shift)| shift.active_at);
        let Some((&id, _)) = quietest else { return false };
        self.actions.push_back(Action::Rest(id));
        self.enter(id, State::Resting { glance_at: now + self.entries[&id].traits.glance_interval });
        true
    }

    fn wake(&mut self, now: Micros, id: OutboxId, has_turn: bool) {
        self.enter(id, State::Awake);
        let (load, heavy_since) = (Load::Heavy, Some(now));
        self.awake
            .insert(id, Awake { load, heavy_since, has_turn, sending_since: None, longest_heavy: 0, active_at: now });
        self.actions.push_back(Action::Wake(id));
    }

    fn has_broker(&self, id: OutboxId) -> bool {
        has_broker(&self.entries[&id], &self.links_up)
    }

    /// Only while it is in no list of glances.
    fn set_failures(&mut self, id: OutboxId, failures: u32) {
        let entry = self.entries.get_mut(&id).expect("the caller has seen it");
        self.failing = self.failing + usize::from(failures > 0) - usize::from(entry.failures > 0);
        entry.failures = failures;
    }

    /// Every change of state goes through here, which keeps the lists in step.
    fn enter(&mut self, id: OutboxId, state: State) {
        let entry = self.entries.get_mut(&id).expect("the caller has seen it");
        let has_failed = entry.failures > 0;
        match std::mem::replace(&mut entry.state, state) {
            State::Resting { glance_at } => drop(self.glances.remove(&(has_failed, glance_at, id))),
            State::Glancing { .. } => self.glancing[usize::from(has_failed)] -= 1,
            State::Waiting(Queue::Fresh) => self.fresh.retain(|&other| other != id),
            State::Waiting(Queue::Backlog) => self.backlog.retain(|&other| other != id),
            State::Awake => drop(self.awake.remove(&id)),
            State::Waiting(Queue::ForBroker) | State::Elsewhere => {}
        }
        match state {
            State::Resting { glance_at } => drop(self.glances.insert((has_failed, glance_at, id))),
            State::Glancing { .. } => self.glancing[usize::from(has_failed)] += 1,
            State::Waiting(Queue::Fresh) => self.fresh.push_back(id),
            State::Waiting(Queue::Backlog) => self.backlog.push_back(id),
            State::Awake | State::Waiting(Queue::ForBroker) | State::Elsewhere => {}
        }
    }
}

fn has_broker(entry: &Entry, links_up: &[bool]) -> bool {
    entry.traits.terms.links.iter().any(|&link| links_up.get(link) == Some(&true))
}
