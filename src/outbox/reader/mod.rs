//! The reader: what to read next, and which of the rows that come back may be queued.
//!
//! It hands on a row only after every earlier unpublished row of its key. Whatever the window
//! drops is not kept anywhere: the reader reads that lane again when there is reason to.

mod cursor;
mod keys;
mod known;
mod pace;
mod request;
mod sweeper;
mod timers;
mod verdicts;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use self::{cursor::Cursor, keys::Keys, known::Known, pace::Pace, sweeper::Sweeper, timers::Timers};
pub use self::{
    cursor::{BEFORE_ALL, Census, Producer, Snapshot, Span},
    request::{Choice, Found, Hint, Hints, Page, Read, Refill, Reply, Standing, Sweep},
    timers::Timer,
};
use super::{Policy, settler::Release, share::Slots, window::Until};
use crate::{
    backoff::RECONNECT,
    message::{Key, LaneId, Micros, Row, RowId, Ticket, Version},
};

/// What a read has brought to light.
pub enum Finding {
    /// It stood like this at the time given.
    Due(Box<Row>, Micros),
    /// The broker has this row as it stands, and only its mark is missing.
    Delivered {
        ticket: Ticket,
        key: Option<Key>,
        attempts: u32,
        digest: Option<u64>,
    },
    /// Of the rows `asked` about, those that were still due at the time given.
    Checked {
        asked: Vec<RowId>,
        due: Vec<Ticket>,
        at: Micros,
    },
    Changed(LaneId),
    /// Nothing that was read can be trusted to say what is in the table.
    Lost,
}

/// All that a restart forgets.
struct Progress {
    cursor: Cursor,
    keys: Keys,
    timers: Timers,
    wanted_rows: BTreeSet<RowId>,
    /// Lanes that wait for a destination, with their first row and the last sweep that met it.
    set_aside: FxHashMap<LaneId, (Ticket, u32)>,
    passed_keys: Vec<Key>,
    is_caught_up: bool,
    /// The scan is walking past rows that cannot go, so new ones are looked for from the far end.
    is_barren: bool,
    newest_seen: Option<RowId>,
    files: Option<i64>,
    drawn: RowId,
    version_at_position: Option<Version>,
}

impl Progress {
    fn new(policy: Policy) -> Self {
        Self {
            cursor: Cursor::new(),
            keys: Keys::new(policy),
            timers: Timers::new(&policy),
            wanted_rows: BTreeSet::new(),
            set_aside: FxHashMap::default(),
            passed_keys: Vec::new(),
            is_caught_up: false,
            is_barren: false,
            newest_seen: None,
            files: None,
            drawn: BEFORE_ALL,
            version_at_position: None,
        }
    }

    fn look_at(&mut self, lane: LaneId) {
        self.set_aside.remove(&lane);
        match lane {
            LaneId::Key(key) => self.keys.fall_behind(key, BEFORE_ALL),
            LaneId::Row(id) => drop(self.wanted_rows.insert(id)),
        }
    }
}

enum Underway {
    Nothing,
    Read(Read, Micros),
    /// It was asked for before a restart.
    Outdated,
}

pub struct Reader {
    policy: Policy,
    random: fastrand::Rng,
    slots: Slots,
    /// The database's clock less ours.
    clock_offset: Micros,
    progress: Progress,
    pace: Pace,
    sweeper: Sweeper,
    known: Known,
    released: Vec<Release>,
    /// The digests of confirmed rows whose marks found them edited.
    sent_as: FxHashMap<RowId, u64>,
    underway: Underway,
    turn: usize,
}

impl Reader {
    pub fn new(now: Micros, policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            random: fastrand::Rng::with_seed(seed),
            slots: 0,
            clock_offset: 0,
            progress: Progress::new(policy),
            pace: Pace::new(policy),
            sweeper: Sweeper::new(now, policy.sweep_interval),
            known: Known::default(),
            released: Vec::new(),
            sent_as: FxHashMap::default(),
            underway: Underway::Nothing,
            turn: 0,
        }
    }

    /// Starts from the head of the table. No row may be queued.
    pub fn restart(&mut self, slots: Slots) {
        self.slots = slots;
        self.progress = Progress::new(self.policy);
        self.pace.restart();
        if let Underway::Read(..) = self.underway {
            self.underway = Underway::Outdated;
        }
    }

    /// An id that was read before may name another row from now on, however alike the two are.
    pub fn doubt_ids(&mut self) {
        self.known.doubt();
        self.sent_as.clear();
    }

    /// A producer has committed.
    pub fn wake(&mut self) {
        self.pace.wake();
    }

    /// A command has left notes about rows.
    pub fn expect_changes(&mut self) {
        self.pace.changes_now();
    }

    pub fn set_wakeups(&mut self, work: bool) {
        self.pace.set_wakeups(work);
    }

    /// True once whenever rows come so fast that it would poll anyway.
    pub fn take_hush(&mut self) -> bool {
        self.pace.take_hush()
    }

    pub fn look_at(&mut self, lane: LaneId) {
        self.progress.look_at(lane);
    }

    pub fn look_everywhere(&mut self) {
        self.sweeper.want();
    }

    pub fn left_queue(&mut self, lane: LaneId, bytes: usize) {
        self.progress.keys.left_queue(lane.key(), bytes);
    }

    /// The row has no outcome to write.
    pub fn forget(&mut self, id: RowId) {
        if let Some(lane) = self.known.forget(id) {
            self.progress.look_at(lane);
        }
    }

    pub fn failed(&mut self, id: RowId) {
        self.known.failed(id);
    }

    pub fn retry_succeeded(&mut self) {
        self.progress.timers.retry_succeeded();
    }

    pub fn cut(&mut self, lane: LaneId, until: Until) {
        match until {
            Until::Now => return self.progress.look_at(lane),
            Until::Retry => {}
            Until::Time(at) => {
                let due_at = self.database_time(at);
                self.progress.timers.set(due_at, Timer { due_at, lane, is_retry: false });
            }
            Until::Reopened(first) => drop(self.progress.set_aside.insert(lane, (first, self.sweeper.round()))),
        }
        lane.key().into_iter().for_each(|key| self.progress.keys.park(key));
    }

    pub fn release(&mut self, release: Release) {
        self.released.push(release);
    }

    /// `stale` gives the queued rows that must be checked before they go. While `is_laden`, a row
    /// above the byte cap is in memory, and no other may join it.
    pub fn next_read(&mut self, now: Micros, is_laden: bool, stale: impl FnOnce() -> Vec<RowId>) -> Option<Read> {
        if !matches!(self.underway, Underway::Nothing) {
            return None;
        }
        self.apply_releases(now);
        if !self.is_on_duty() || now < self.pace.resume_at() {
            return None;
        }
        self.fire_timers(now);
        let stale = stale();
        let read = if stale.is_empty() { self.plan(now, is_laden)? } else { Read::Check(stale) };
        self.underway = Underway::Read(read.clone(), now);
        Some(read)
    }

    pub fn read_failed(&mut self, now: Micros) {
        self.underway = Underway::Nothing;
        self.pace.failed(now, &mut self.random);
    }

    pub fn next_sweep(&mut self, now: Micros) -> Option<Sweep> {
        self.sweep_due_at(now).filter(|&due_at| due_at <= now)?;
        let after = self.sweeper.start_page(now);
        if after == BEFORE_ALL {
            self.progress.timers.sweep_started();
        }
        Some(Sweep { after, through: self.reach(), slots: self.slots, horizon: self.policy.timer_horizon })
    }

    pub fn swept(&mut self, now: Micros, hints: Option<Hints>) {
        let Some(hints) = hints else { return self.sweeper.page_failed(now + RECONNECT.max) };
        self.sweeper.page_finished(now, &hints);
        self.take_hints(now, hints);
    }

    /// Whether more lanes may be handed to `look_at`.
    pub fn has_appetite(&self) -> bool {
        self.slots != 0 && self.lanes_to_read() < self.policy.page_rows && self.may_scan()
    }

    pub fn next_deadline(&self, now: Micros, is_laden: bool) -> Option<Micros> {
        let read = (matches!(self.underway, Underway::Nothing) && self.is_on_duty()).then(|| {
            let timer = self.progress.timers.next_due().filter(|_| self.has_appetite());
            let times = [
                timer.map(|due_at| due_at - self.clock_offset),
                self.scan_due_at().filter(|_| !is_laden),
                self.census_due_at(),
                self.newest_due_at(),
            ];
            times.into_iter().flatten().fold(self.pace.changes_at(), Micros::min).max(self.pace.resume_at())
        });
        read.into_iter().chain(self.sweep_due_at(now)).min()
    }

    pub fn is_failing(&self) -> bool {
        self.pace.is_failing()
    }

    /// Whether every due row has been handed on.
    pub fn is_idle(&self, now: Micros) -> bool {
        let progress = &self.progress;
        progress.is_caught_up
            && matches!(self.underway, Underway::Nothing)
            && !(progress.keys.any_behind() || self.sweeper.has_urgent_work())
            && (progress.wanted_rows.is_empty() && self.released.is_empty())
            && !progress.timers.any_came_due(self.database_time(now))
    }

    /// Whether there is more to send than a moment's work.
    pub fn has_backlog(&self) -> bool {
        let (progress, (scanned, _)) = (&self.progress, self.progress.keys.tallies());
        let is_much = scanned.rows > self.policy.read_ahead_rows / 8 || scanned.bytes > self.policy.window_bytes / 16;
        self.slots != 0 && (is_much || !progress.is_caught_up || progress.keys.any_behind())
    }

    /// The first time at which a reader that starts afresh would find more to do than this one has.
    pub fn next_work_at(&self, now: Micros) -> Micros {
        let timers = &self.progress.timers;
        let times = timers
            .next_due()
            .into_iter()
            .chain(timers.sweep_wanted_at())
            .map(|at| at.saturating_sub(self.clock_offset));
        let is_done = self.is_idle(now) && !self.pace.is_stirred(now);
        times.chain((!is_done).then_some(now)).min().unwrap_or(Micros::MAX)
    }

    pub fn database_time(&self, now: Micros) -> Micros {
        now + self.clock_offset
    }

    /// With no slots it still reads until that works, so that the replica can offer to take some.
    fn is_on_duty(&self) -> bool {
        self.slots != 0 || self.pace.is_failing()
    }

    /// The id up to which reads by key and sweeps go. The scan brings all later rows.
    fn reach(&self) -> RowId {
        self.progress.cursor.position().max(self.progress.newest_seen.unwrap_or(BEFORE_ALL))
    }

    fn lanes_to_read(&self) -> usize {
        self.progress.keys.hungry() + self.progress.wanted_rows.len()
    }

    fn apply_releases(&mut self, now: Micros) {
        let database_time = self.database_time(now);
        for release in std::mem::take(&mut self.released) {
            match release {
                Release::Done(id) => self.forget(id),
                Release::Retry(id, timer) => {
                    self.forget(id);
                    self.progress.timers.set(database_time, timer);
                }
                Release::Changed { id, lane, sent_as } => {
                    self.sent_as.extend(sent_as.filter(|_| self.known.is_undoubted(id)).map(|digest| (id, digest)));
                    self.forget(id);
                    // It may have another key by now.
                    [lane, LaneId::Row(id)].into_iter().for_each(|lane| self.progress.look_at(lane));
                }
            }
        }
    }

    fn fire_timers(&mut self, now: Micros) {
        let database_time = self.database_time(now);
        // Waiting for `next_due` lets retries gather, so that few scans find a read by key ahead of them.
        if self.progress.timers.next_due().is_some_and(|due_at| due_at <= database_time) {
            while self.has_appetite()
                && let Some(lane) = self.progress.timers.pop_due(database_time)
            {
                self.progress.look_at(lane);
            }
        }
    }

    fn plan(&mut self, now: Micros, is_laden: bool) -> Option<Read> {
        let (slots, is_due) = (self.slots, |due_at: Option<Micros>| due_at.is_some_and(|due_at| due_at <= now));
        if is_due(self.census_due_at()) {
            let cursor = &self.progress.cursor;
            return Some(Read::Census { position: cursor.position(), is_urgent: cursor.is_crowded() });
        }
        if self.pace.changes_at() <= now {
            self.pace.start_changes(now);
            return Some(Read::Changes { limit: self.policy.page_rows, slots });
        }
        if is_due(self.newest_due_at()) {
            // The first look only finds the end. What lies just before it is no newer than the rest.
            let limit = self.progress.newest_seen.map_or(pace::FIRST_PAGE_ROWS, |_| self.policy.page_rows);
            return Some(Read::Newest { after: self.reach(), limit, slots });
        }
        // The three ways of reading rows take turns, so that none starves another.
        let choice = (0..if is_laden { 0 } else { 3 }).find_map(|_| {
            self.turn = (self.turn + 1) % 3;
            match self.turn {
                0 => is_due(self.scan_due_at()).then(|| self.plan_scan()),
                1 => self.plan_refill(),
                _ => self.plan_ids(),
            }
        })?;
        Some(Read::Rows { choice, slots, max_bytes: self.policy.page_bytes() })
    }

    fn plan_scan(&mut self) -> Choice {
        let Progress { cursor, keys, passed_keys, .. } = &mut self.progress;
        let mut passed_keys = std::mem::take(passed_keys);
        passed_keys.sort_unstable();
        passed_keys.dedup();
        passed_keys.retain(|&key| !keys.is_open(key));
        Choice::Scan { spans: cursor.spans(), limit: self.pace.start_scan(), passed_keys, position: cursor.position() }
    }

    fn plan_refill(&mut self) -> Option<Choice> {
        let (policy, (scanned, refilled)) = (self.policy, self.progress.keys.tallies());
        let has_room = refilled.rows < 2 * policy.read_ahead_rows
            && refilled.bytes <= policy.window_bytes / 2
            && scanned.rows < 4 * policy.read_ahead_rows
            && scanned.bytes <= policy.window_bytes;
        let refills = self.progress.keys.next_refills(if has_room { self.pace.refill_rows() } else { 0 });
        (!refills.is_empty()).then(|| Choice::Keys { refills, through: self.reach() })
    }

    fn plan_ids(&mut self) -> Option<Choice> {
        let limit = if self.has_room_for_scanned_rows() { self.pace.refill_rows() } else { 0 };
        let ids: Vec<RowId> = std::iter::from_fn(|| self.progress.wanted_rows.pop_first()).take(limit).collect();
        (!ids.is_empty()).then_some(Choice::Ids(ids))
    }

    fn has_room_for_scanned_rows(&self) -> bool {
        let (policy, (scanned, refilled)) = (self.policy, self.progress.keys.tallies());
        scanned.rows < policy.read_ahead_rows
            && scanned.bytes <= policy.window_bytes / 2
            && refilled.rows < 4 * policy.read_ahead_rows
            && refilled.bytes <= policy.window_bytes
    }

    fn may_scan(&self) -> bool {
        self.has_room_for_scanned_rows() && self.lanes_to_read() < 4 * self.policy.read_ahead_rows
    }

    fn scan_due_at(&self) -> Option<Micros> {
        self.may_scan().then(|| self.pace.scan_at())
    }

    fn census_due_at(&self) -> Option<Micros> {
        let cursor = &self.progress.cursor;
        cursor.needs_census(self.progress.drawn).then(|| self.pace.census_at(cursor.is_crowded()))
    }

    fn newest_due_at(&self) -> Option<Micros> {
        (self.progress.is_barren && self.policy.keys_are_indexed && self.has_appetite()).then(|| self.pace.newest_at())
    }

    fn sweep_due_at(&self, now: Micros) -> Option<Micros> {
        let wanted_at = self.progress.timers.sweep_wanted_at().map(|at| at.saturating_sub(self.clock_offset));
        self.sweeper
            .due_at(wanted_at)
            .filter(|_| self.slots != 0 && !self.progress.timers.is_congested(self.database_time(now)))
    }
}
