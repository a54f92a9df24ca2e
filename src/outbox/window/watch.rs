//! The publishes that await their confirm from one broker, and the watch for those that never get one.

use rustc_hash::FxHashMap;

use crate::{
    message::{BrokerId, DestinationId, MILLISECOND, Message, Micros, Row, RowId, SECOND, Scope},
    outbox::Policy,
};

const WATCH_INTERVAL: Micros = 100 * MILLISECOND;
const LEAST_PATIENCE: Micros = SECOND;
/// Large rows are given time to cross a slow link.
const BYTES_A_SECOND: Micros = 5 << 20;
/// A silent queue stops the broker from reading the whole connection, but only above some such number.
const HARMLESS_ROWS: usize = 16;
const MAX_ROUTES: usize = 4096;

pub struct Flight {
    pub row: Box<Row>,
    pub bytes: usize,
    pub digest: u64,
    pub sent_at: Micros,
    pub is_trusted: bool,
    number: u64,
    route: DestinationId,
    is_probe: bool,
    is_overdue: bool,
    is_recalled: bool,
}

#[derive(Clone, Copy)]
pub struct Watched {
    pub broker: BrokerId,
    pub confirm_timeout: Micros,
    /// Other outboxes have publishes on it, or wait to.
    pub is_shared: bool,
}

#[derive(Default)]
pub struct Watch {
    flights: FxHashMap<RowId, Flight>,
    bytes: usize,
    sent: u64,
    /// The last publish that was confirmed on each route.
    confirmed: FxHashMap<DestinationId, u64>,
    /// The publish that has been the oldest since that time.
    oldest: Option<(u64, Micros)>,
    /// The longest that a confirm has taken of late.
    slowest: Micros,
    /// Time before this does not count, as the broker was blocking publishers.
    counted_from: Micros,
    watch_at: Micros,
}

impl Watch {
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    pub fn contains(&self, id: RowId) -> bool {
        !self.flights.is_empty() && self.flights.contains_key(&id)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The size of the publishes whose confirms can be expected soon.
    pub fn prompt_bytes(&self) -> usize {
        self.flights.values().filter(|flight| !(flight.is_probe || flight.is_overdue)).map(|flight| flight.bytes).sum()
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.flights.values().map(|flight| &*flight.row)
    }

    pub fn add(&mut self, now: Micros, row: Box<Row>, bytes: usize, digest: u64, is_probe: bool, is_trusted: bool) {
        self.sent += 1;
        self.bytes += bytes;
        let (number, route) = (self.sent, Scope::Route.destination_of(&row.message));
        let (is_overdue, is_recalled) = (false, false);
        let flight =
            Flight { row, bytes, digest, sent_at: now, is_trusted, number, route, is_probe, is_overdue, is_recalled };
        self.flights.insert(flight.row.ticket.id, flight);
    }

    pub fn remove(&mut self, now: Micros, id: RowId, is_confirmed: bool) -> Flight {
        let flight = self.flights.remove(&id).expect("each publish has one outcome");
        self.bytes -= flight.bytes;
        if is_confirmed {
            self.slowest = self.slowest.max(now - flight.sent_at.max(self.counted_from));
            if self.confirmed.len() >= MAX_ROUTES {
                self.confirmed.clear();
            }
            self.confirmed.insert(flight.route, flight.number);
        } else if flight.is_recalled {
            self.confirmed.remove(&flight.route);
        }
        flight
    }

    /// Whether its route has confirmed a publish, and has not been silent since.
    pub fn trusts(&self, message: &Message) -> bool {
        self.confirmed.contains_key(&Scope::Route.destination_of(message))
    }

    pub fn restart_clocks(&mut self, now: Micros) {
        (self.counted_from, self.oldest) = (now, None);
    }

    pub fn watch_at(&self) -> Option<Micros> {
        (!self.flights.is_empty()).then_some(self.watch_at)
    }

    pub fn is_due(&self, now: Micros) -> bool {
        self.watch_at().is_some_and(|watch_at| watch_at <= now)
    }

    /// The publishes whose confirms cannot be expected soon.
    pub fn late(&self) -> impl Iterator<Item = &Flight> {
        self.flights.values().filter(|flight| flight.is_probe || flight.is_overdue)
    }

    /// Returns the publishes to give up on: after the confirm timeout, or sooner if they stand in the
    /// way of other destinations. `others_wait` says that a row for an open one finds no room.
    pub fn watch(&mut self, now: Micros, policy: &Policy, link: Watched, others_wait: bool) -> Vec<RowId> {
        let timeout = link.confirm_timeout;
        self.watch_at = now + WATCH_INTERVAL.min(timeout / 4);
        self.slowest -= self.slowest / 256;
        let patience = LEAST_PATIENCE.max(2 * self.slowest) + self.bytes as Micros * SECOND / BYTES_A_SECOND;
        // Until the window has set their lanes aside, those that wait may be for the same destination.
        let others_wait = !self.find_overdue(now, patience) && others_wait;

        let age = |flight: &Flight| now - flight.sent_at.max(self.counted_from);
        let live = || self.flights.values().filter(|flight| !flight.is_recalled);
        let overdue: Vec<&Flight> = live().filter(|flight| flight.is_overdue).collect();
        let is_in_the_way = overdue.iter().min_by_key(|flight| flight.number).is_some_and(|first| {
            let is_overtaken = self.confirmed.values().any(|&number| number > first.number);
            // All may be late because the whole broker has paused, and then a recall only repeats them.
            let may_trap = age(first) >= 2 * patience + patience / 2
                && (link.is_shared || overdue.iter().any(|flight| flight.route != first.route));
            others_wait || may_trap || (is_overtaken && overdue.len() >= HARMLESS_ROWS)
        });
        let probes_crowd = others_wait && live().filter(|flight| flight.is_probe).count() > policy.rows_a_broker() / 8;
        let has_timed_out = live().any(|flight| !flight.is_probe && age(flight) >= timeout);
        let is_silent = |flight: &&Flight| match flight.is_probe {
            true => age(flight) >= if probes_crowd { patience.min(timeout) } else { timeout },
            false => (is_in_the_way && flight.is_overdue) || (has_timed_out && age(flight) >= timeout / 2),
        };
        let silent: Vec<RowId> = live().filter(is_silent).map(|flight| flight.row.ticket.id).collect();
        for id in &silent {
            self.flights.entry(*id).and_modify(|flight| flight.is_recalled = true);
        }
        silent
    }

    /// Returns whether it found any. A slow link is not silence, so the oldest must stay the oldest.
    fn find_overdue(&mut self, now: Micros, patience: Micros) -> bool {
        let is_prompt = |flight: &Flight| !(flight.is_probe || flight.is_overdue);
        let first = self.flights.values().filter(|flight| is_prompt(flight)).map(|flight| flight.number).min();
        self.oldest = first.map(|first| self.oldest.filter(|oldest| oldest.0 == first).unwrap_or((first, now)));
        let Some((first, _)) = self.oldest.filter(|&(_, since)| now - since >= patience) else { return false };
        for flight in self.flights.values_mut().filter(|flight| is_prompt(flight)) {
            // A route that had a later publish confirmed works, and may only be caught behind the others.
            let works =
                flight.number != first && self.confirmed.get(&flight.route).is_some_and(|&number| number > first);
            flight.is_overdue = !works && now - flight.sent_at >= patience / 2;
        }
        true
    }
}
