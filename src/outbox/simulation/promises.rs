//! What has happened so far, as an all-seeing user would know it, and the six promises held against it.

use std::collections::{HashMap, HashSet};

use super::{
    Edits, Scenario,
    table::{Nature, Stored, Table},
};
use crate::{
    message::{Micros, Reason, RowId, SECOND},
    outbox::{Choice, Orders, Read, Record},
};

#[derive(Default)]
pub struct Promises {
    /// Each message that a row has ever held.
    pub contents: HashMap<u64, Stored>,
    /// When a message stopped being what its row says.
    outdated: HashMap<u64, Micros>,
    copies: HashMap<u64, u32>,
    /// Rows that have arrived in some form, or were once deleted.
    out_of_the_way: HashSet<u64>,
    /// Rows updated to no effect. Only the replica that sent one can tell that it need not go again.
    pub touched: HashSet<u64>,
    /// Until then, a statement may reach a server that has been replaced.
    pub split_until: Micros,
}

impl Promises {
    pub fn deliveries(&self) -> usize {
        self.copies.len()
    }

    pub fn outdate(&mut self, now: Micros, row: &Stored) {
        self.outdated.entry(row.content).or_insert(now);
    }

    pub fn deleted(&mut self, now: Micros, row: &Stored) {
        self.outdate(now, row);
        self.out_of_the_way.insert(row.serial);
    }

    /// A failover can bring back what was edited or deleted.
    pub fn failed_over(&mut self, table: &Table) {
        table.rows.values().for_each(|row| _ = self.outdated.remove(&row.content));
    }

    pub fn marked(&self, row: &Stored) {
        assert!(self.copies.contains_key(&row.content), "promise 1: {row:?} is marked, and never arrived like this");
    }

    pub fn written(&self, now: Micros, database_time: Micros, content: u64) {
        let row = &self.contents[&content];
        let is_stale = self.outdated.get(&content).is_some_and(|&at| now > at.max(self.split_until) + SECOND);
        assert!(!is_stale, "promise 6: {row:?} is sent as it was over a second ago");
        assert!(row.available_at <= database_time, "promise 6: {row:?} is sent before its time");
    }

    pub fn delivered(&mut self, scenario: &Scenario, table: &Table, content: u64) {
        let row = &self.contents[&content];
        let place = table.rows.iter().find(|(_, stored)| stored.serial == row.serial).map(|(id, _)| *id);
        let may_be_overtaken =
            scenario.policy.pipelined && (scenario.has_bad_rows || scenario.has_bad_routes) && !row.is_streamed;
        if let Some(id) = place.filter(|_| row.key.is_some() && !may_be_overtaken) {
            let is_skipped =
                |earlier: &Stored| earlier.key == row.key && !self.out_of_the_way.contains(&earlier.serial);
            let skipped = table.rows.range(..id).find(|(_, earlier)| is_skipped(earlier));
            assert!(skipped.is_none(), "promise 3: row {id} overtook {skipped:?}");
        }
        let is_skipped = |((replay, _), other): &(&(_, _), &Stored)| {
            Some(*replay) == row.replay && other.key == row.key && !self.out_of_the_way.contains(&other.serial)
        };
        // A replay's rows got their serials from the newest down.
        let skipped = table.replay_rows.iter().filter(is_skipped).find(|(_, other)| other.serial > row.serial);
        assert!(skipped.is_none() || row.key.is_none(), "promise 3: the replay of {row:?} overtook {skipped:?}");
        self.out_of_the_way.insert(row.serial);
        let copies = self.copies.entry(content).or_default();
        *copies += 1;
        let has_faults =
            scenario.has_outages || scenario.has_bad_rows || scenario.has_bad_routes || scenario.reuses_ids;
        let may_be_resent = self.touched.contains(&row.serial) && (scenario.has_handovers || scenario.replicas > 1);
        assert!(*copies == 1 || has_faults || may_be_resent, "promise 2: {row:?} was repeated with no fault");
        let may_be_new = scenario.reuses_ids || scenario.edits == Edits::Any || row.replay.is_some();
        assert!(*copies == 1 || !row.is_streamed || may_be_new, "promise 2: {row:?} is in its stream twice");
    }

    pub fn check_risk(scenario: &Scenario, unconfirmed: &[usize], at_risk: usize) {
        let policy = scenario.policy;
        assert!(unconfirmed.len() <= policy.window_rows, "the cap on unconfirmed rows is exceeded");
        let fits =
            unconfirmed.iter().sum::<usize>() <= policy.window_bytes || unconfirmed.len() == 1 || policy.brokers > 1;
        assert!(fits || scenario.has_bad_routes || scenario.has_outages, "the cap on unconfirmed bytes is exceeded");
        assert!(at_risk <= 2 * policy.window_rows, "promise 2: a crash now would repeat {at_risk} rows");
    }

    pub fn check_stop(&self, orders: &Orders, stopped_for: &[i64], mut unconfirmed: impl Iterator<Item = u64>) {
        for pause in orders.pauses.iter().filter(|pause| stopped_for.contains(&pause.number)) {
            let late = unconfirmed.find(|content| pause.covers(&self.contents[content].exchange()));
            assert!(late.is_none(), "{late:?} is at the broker, though the replica has stopped for {pause:?}");
        }
    }

    /// Each publish that a full queue refuses is a copy in the queues beside it.
    pub fn check_refusals(scenario: &Scenario, refusals: usize, lasted: Micros) {
        let backoffs = (lasted / (scenario.policy.backoff.initial * 3 / 4)) as usize;
        let allowed = scenario.replicas * (2 * scenario.policy.window_rows + backoffs + 4);
        let is_alone = !(scenario.has_outages
            || scenario.has_handovers
            || scenario.has_pauses
            || scenario.has_replays
            || scenario.policy.shut_destinations < 8);
        assert!(refusals <= allowed || !is_alone, "promise 2: a full queue caused {refusals} copies, not {allowed}");
    }

    pub fn recorded(scenario: &Scenario, row: &Stored, record: &Record) {
        // Outages that strike one row twice running while it is sent alone do look like its fault.
        let is_bad_luck = scenario.has_outages && record.attempts == 1;
        let is_charged = record.attempts > row.record.as_ref().map_or(0, |record| record.attempts);
        let is_own_fault =
            !matches!(row.nature, Nature::Good | Nature::Unmarkable) || record.failure.reason == Reason::Unmarked;
        let is_bad_luck = is_bad_luck && record.failure.error.contains("connection");
        assert!(!is_charged || is_own_fault || is_bad_luck, "promise 4: {row:?} is charged with {record:?}");
    }

    /// The producer's side of the database is real only in the tests. Here, the relay's load is bounded.
    pub fn check_read(scenario: &Scenario, read: &Read) {
        let rows = match read {
            Read::Rows { choice: Choice::Scan { limit, .. }, .. } => *limit,
            Read::Rows { choice: Choice::Keys { refills, .. }, .. } => refills.iter().map(|refill| refill.limit).sum(),
            Read::Rows { choice: Choice::Ids(ids), .. } => ids.len(),
            Read::Check(_) | Read::Newest { .. } | Read::Changes { .. } | Read::Census { .. } => 0,
        };
        assert!(rows <= scenario.policy.page_rows, "promise 5: a read of {rows} rows");
    }

    /// The first row that should have gone by now, given the routes that still take none.
    pub fn first_overdue(table: &Table, is_excused: impl Fn(RowId, &Stored) -> bool) -> Option<(RowId, &Stored)> {
        let mut held_keys = HashSet::new();
        table.pending(RowId::MIN, RowId::MAX).find(|(id, row)| {
            let is_delivered = row.record().is_some_and(|record| record.failure.reason == Reason::Unmarked);
            if is_delivered {
                return !table.refuses_marks;
            }
            // With no other row to show that the broker works, a row that ends connections is never charged.
            let waits = row.due_at().is_none() || row.nature == Nature::ClosesConnection || is_excused(*id, row);
            held_keys.extend(row.key.filter(|_| waits));
            !waits && !row.key.is_some_and(|key| held_keys.contains(&key))
        })
    }
}
