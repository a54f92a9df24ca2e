//! What to read next, and what to make of the rows that come back.

use super::{BEFORE_ALL, Census, LaneId, Limits, Pipeline, Refill, Snapshot, Span, Timer, ledger::Known, share::Slots};
use crate::message::{Key, MILLISECOND, Micros, Row, RowId};

/// A gated notification can be skipped, so polls follow any activity: after 1 ms, then 2, 4, ...
const FIRST_POLL_DELAY: Micros = MILLISECOND;
/// Under steady load, a short pause between scans makes them larger and far cheaper a row.
const BUSY_PAGE_ROWS: usize = 4;
const BUSY_PAUSE: Micros = MILLISECOND;
/// Pages grow from this, so that a read that timed out is followed by a small one.
const FIRST_PAGE_ROWS: usize = 16;
const CENSUS_INTERVAL: Micros = 250 * MILLISECOND;
const CROWDED_CENSUS_INTERVAL: Micros = 20 * MILLISECOND;

#[derive(Clone, Debug)]
pub enum Read {
    /// The first `limit` unpublished rows in the spans, in id order, all in one snapshot. Rows of
    /// the `passed_keys` (which are sorted) need no body.
    Scan { spans: Vec<Span>, limit: usize, passed_keys: Vec<Key>, slots: Slots, max_bytes: usize },
    /// Each key's unpublished rows up to the id `through`, key after key.
    Refill { refills: Vec<Refill>, through: RowId, slots: Slots, max_bytes: usize },
    Census {
        position: RowId,
        /// The scan waits for this census.
        is_urgent: bool,
    },
}

pub enum Reply {
    Page(Page),
    Census(Census),
}

#[derive(Default)]
pub struct Page {
    pub rows: Vec<Found>,
    /// The rows' size. If it is above `max_bytes`, later rows may have been left out.
    pub bytes: usize,
    pub snapshot: Snapshot,
    pub database_time: Micros,
    /// Changes when the table is truncated or its ids restart.
    pub generation: i64,
}

pub struct Found {
    pub id: RowId,
    pub key: Option<Key>,
    pub standing: Standing,
}

impl Found {
    pub fn bytes(&self) -> usize {
        if let Standing::Due(row) = &self.standing { row.bytes() } else { 0 }
    }
}

pub enum Standing {
    Due(Box<Row>),
    DueWithoutBody,
    Waiting {
        until: Micros,
        is_retry: bool,
    },
    Dead,
    /// Another replica's, or discarded.
    NotOurs,
}

pub struct Pace {
    pub caught_up: bool,
    generation: Option<i64>,
    scan_at: Micros,
    scan_not_before: Micros,
    poll_delay: Micros,
    woken: bool,
    has_reopened_rows: bool,
    last_census_at: Micros,
    refill_has_turn: bool,
    scan_rows: usize,
    refill_rows: usize,
    passed_keys: Vec<Key>,
}

impl Pace {
    pub fn new(limits: Limits) -> Self {
        Self {
            caught_up: false,
            generation: None,
            scan_at: Micros::MIN,
            scan_not_before: Micros::MIN,
            poll_delay: FIRST_POLL_DELAY,
            woken: false,
            has_reopened_rows: false,
            last_census_at: Micros::MIN,
            refill_has_turn: false,
            scan_rows: limits.page_rows.min(FIRST_PAGE_ROWS),
            refill_rows: limits.page_rows.min(FIRST_PAGE_ROWS),
            passed_keys: Vec::new(),
        }
    }
}

impl Pipeline {
    /// A producer has committed.
    pub fn wake(&mut self) {
        self.pace.woken = true;
    }

    pub fn set_poll_interval(&mut self, interval: Micros) {
        self.poll_interval = interval;
        self.wake();
    }

    /// Takes a row that the sweep saw unpublished. The sweep's view may be stale; a read decides.
    pub fn swept(&mut self, now: Micros, id: RowId, timer: Timer) {
        let is_being_read = matches!(timer.lane, LaneId::Key(key) if self.lanes.is_behind(key) && timer.due_at == 0);
        if self.ledger.get(id).is_none() && !is_being_read {
            self.timers.set(self.database_time(now), timer);
        }
    }

    pub fn take_sweep_request(&mut self) -> bool {
        self.timers.take_sweep_request()
    }

    pub fn next_read(&mut self, now: Micros) -> Option<Read> {
        if self.reading.is_some() {
            return None;
        }
        let database_time = self.database_time(now);
        self.ledger.release(|timer| self.timers.set(database_time, timer));
        if self.slots == 0 || self.draining {
            return None;
        }
        self.fire_timers(database_time);

        let scan_is_due = self.scan_due_at().is_some_and(|due_at| due_at <= now);
        let read = if self.census_due_at().is_some_and(|due_at| due_at <= now) {
            Read::Census { position: self.cursor.position(), is_urgent: self.cursor.is_crowded() }
        } else if (self.pace.refill_has_turn || !scan_is_due)
            && let Some(refill) = self.plan_refill()
        {
            refill
        } else if scan_is_due {
            self.plan_scan()
        } else {
            return None;
        };
        self.reading = Some(read.clone());
        Some(read)
    }

    pub fn read_finished(&mut self, now: Micros, reply: Reply) {
        let read = self.reading.take();
        if std::mem::take(&mut self.read_is_stale) {
            return;
        }
        if let Reply::Page(page) = &reply {
            self.clock_offset = page.database_time - now;
            if *self.pace.generation.get_or_insert(page.generation) != page.generation {
                return self.restart(self.slots);
            }
        }
        match (read, reply) {
            (Some(Read::Scan { limit, .. }), Reply::Page(page)) => self.take_scan(now, page, limit),
            (Some(Read::Refill { refills, .. }), Reply::Page(page)) => self.take_refill(now, page, &refills),
            (Some(Read::Census { .. }), Reply::Census(census)) => {
                self.pace.last_census_at = now;
                self.pace.scan_at = now;
                self.cursor.take_census(census);
            }
            _ => unreachable!("a reply answers the read that was asked for"),
        }
    }

    /// The database may come back as another server, with other rows.
    pub fn read_failed(&mut self) {
        self.reading = None;
        self.restart(self.slots);
    }

    pub(super) fn read_due_at(&self) -> Option<Micros> {
        if self.reading.is_some() || self.slots == 0 || self.draining {
            return None;
        }
        let timer = self.timers.next_due().filter(|_| self.may_fire_timers()).map(|due_at| due_at - self.clock_offset);
        [self.scan_due_at(), self.census_due_at(), timer].into_iter().flatten().min()
    }

    fn scan_due_at(&self) -> Option<Micros> {
        let (limits, fresh, lagging) = (self.limits, self.lanes.fresh, self.lanes.lagging);
        let has_room = fresh.rows < limits.read_ahead_rows
            && fresh.bytes <= limits.window_bytes / 2
            && lagging.rows < 4 * limits.read_ahead_rows
            && lagging.bytes <= limits.window_bytes
            && self.lanes.hungry() < 4 * limits.read_ahead_rows;
        let pace = &self.pace;
        has_room.then_some(if pace.woken { pace.scan_not_before.min(pace.scan_at) } else { pace.scan_at })
    }

    fn census_due_at(&self) -> Option<Micros> {
        let interval = if self.cursor.is_crowded() { CROWDED_CENSUS_INTERVAL } else { CENSUS_INTERVAL };
        self.cursor.needs_census().then_some(self.pace.last_census_at + interval)
    }

    fn may_fire_timers(&self) -> bool {
        self.lanes.hungry() < self.limits.page_rows && self.scan_due_at().is_some() && !self.pace.has_reopened_rows
    }

    fn fire_timers(&mut self, database_time: Micros) {
        // Waiting for `next_due` lets retries gather, so that few scans find a read by key ahead of them.
        if !self.may_fire_timers() || self.timers.next_due().is_none_or(|due_at| due_at > database_time) {
            return;
        }
        let mut reopened = Vec::new();
        for lane in std::iter::from_fn(|| self.timers.pop_due(database_time)).take(self.limits.page_rows / 2) {
            match lane {
                LaneId::Key(key) => self.lanes.fall_behind(key, BEFORE_ALL),
                LaneId::Row(id) => reopened.push(id),
            }
        }
        if !reopened.is_empty() {
            self.cursor.reopen(reopened);
            self.pace.has_reopened_rows = true;
            self.pace.caught_up = false;
            self.pace.scan_at = Micros::MIN;
        }
    }

    fn plan_scan(&mut self) -> Read {
        if std::mem::take(&mut self.pace.woken) {
            self.pace.poll_delay = FIRST_POLL_DELAY;
        }
        self.pace.refill_has_turn = true;
        let mut passed_keys = std::mem::take(&mut self.pace.passed_keys);
        passed_keys.sort_unstable();
        passed_keys.dedup();
        passed_keys.retain(|&key| !self.lanes.is_open(key));
        Read::Scan {
            spans: self.cursor.spans(),
            limit: self.pace.scan_rows,
            passed_keys,
            slots: self.slots,
            max_bytes: self.page_bytes(),
        }
    }

    fn plan_refill(&mut self) -> Option<Read> {
        let (limits, fresh, lagging) = (self.limits, self.lanes.fresh, self.lanes.lagging);
        let has_room = lagging.rows < 2 * limits.read_ahead_rows
            && lagging.bytes <= limits.window_bytes / 2
            && fresh.rows < 4 * limits.read_ahead_rows
            && fresh.bytes <= limits.window_bytes;
        let refills = self.lanes.next_refills(if has_room { self.pace.refill_rows } else { 0 });
        if refills.is_empty() {
            return None;
        }
        self.pace.refill_has_turn = false;
        Some(Read::Refill { refills, through: self.cursor.position(), slots: self.slots, max_bytes: self.page_bytes() })
    }

    fn take_scan(&mut self, now: Micros, page: Page, limit: usize) {
        if !self.cursor.accepts(&page.snapshot) {
            self.pace.scan_at = now;
            return;
        }
        let complete = !self.may_be_cut_short(&page) && page.rows.len() < limit;
        let ids: Vec<RowId> = page.rows.iter().map(|found| found.id).collect();
        let was_crowded = self.cursor.is_crowded();
        self.cursor.advance(&ids, complete);
        self.pace.scan_rows = self.next_page_rows(&page, limit);

        let pace = &mut self.pace;
        pace.has_reopened_rows = false;
        pace.caught_up = complete && !was_crowded;
        if !ids.is_empty() || was_crowded {
            pace.poll_delay = FIRST_POLL_DELAY;
        }
        pace.scan_at = if complete { now + pace.poll_delay } else { now };
        pace.scan_not_before = if ids.len() >= BUSY_PAGE_ROWS { now + BUSY_PAUSE } else { now };
        pace.poll_delay = (pace.poll_delay * 2).min(self.poll_interval);

        for found in page.rows {
            let (id, key) = (found.id, found.key);
            match (self.judge(now, found), key) {
                (Verdict::Skip, _) | (Verdict::Holds | Verdict::NeedsBody, None) => {}
                (Verdict::Send(row), None) => self.admit(row),
                (Verdict::Send(row), Some(key)) if self.lanes.is_open(key) => self.admit(row),
                (Verdict::Holds, Some(key)) if !self.lanes.is_behind(key) => self.lanes.park(key),
                (_, Some(key)) => {
                    self.lanes.fall_behind(key, id - 1);
                    self.pace.passed_keys.push(key);
                }
            }
        }
    }

    fn take_refill(&mut self, now: Micros, page: Page, refills: &[Refill]) {
        self.pace.refill_rows = self.next_page_rows(&page, self.pace.refill_rows);
        let is_cut_short = self.may_be_cut_short(&page);
        let mut rows = page.rows.into_iter().peekable();
        for refill in refills {
            let key = refill.key;
            let found: Vec<Found> = std::iter::from_fn(|| rows.next_if(|found| found.key == Some(key))).collect();
            let may_have_more = found.len() >= refill.limit || (is_cut_short && rows.peek().is_none());
            // A row of this key failed while the read was under way.
            if !self.lanes.is_behind(key) {
                self.lanes.refilled(key, None, 0);
                continue;
            }
            let (mut after, mut taken, mut is_behind) = (refill.after, 0, may_have_more);
            for found in found {
                let id = found.id;
                match self.judge(now, found) {
                    Verdict::Skip => {}
                    Verdict::Send(row) if !self.lanes.is_full(key) => self.admit(row),
                    Verdict::Send(_) | Verdict::NeedsBody => {
                        is_behind = true;
                        break;
                    }
                    Verdict::Holds => {
                        self.lanes.park(key);
                        is_behind = false;
                        break;
                    }
                }
                (after, taken) = (id, taken + 1);
            }
            self.lanes.refilled(key, is_behind.then_some(after), taken);
        }
    }

    /// What a row means for its key. What the pipeline knows is newer than what a read says.
    fn judge(&mut self, now: Micros, found: Found) -> Verdict {
        match (self.ledger.get(found.id), found.standing) {
            (Some(Known::Underway), _) | (_, Standing::NotOurs) => Verdict::Skip,
            (Some(Known::Failed), _) | (None, Standing::Dead) => Verdict::Holds,
            (None, Standing::Waiting { until, is_retry }) => {
                let timer = Timer { due_at: until, lane: LaneId::of(found.id, found.key), is_retry };
                self.timers.set(self.database_time(now), timer);
                Verdict::Holds
            }
            (None, Standing::DueWithoutBody) => Verdict::NeedsBody,
            (None, Standing::Due(row)) => Verdict::Send(row),
        }
    }

    fn admit(&mut self, row: Box<Row>) {
        self.ledger.admit(row.id);
        self.lanes.push(row);
    }

    fn page_bytes(&self) -> usize {
        self.limits.window_bytes / 4
    }

    fn may_be_cut_short(&self, page: &Page) -> bool {
        page.bytes > self.page_bytes()
    }

    /// Sizes are unknown until rows arrive, so each page is sized by the one before.
    fn next_page_rows(&self, page: &Page, limit: usize) -> usize {
        if page.rows.is_empty() {
            return limit;
        }
        let fitting = self.page_bytes() * page.rows.len() / page.bytes.max(1);
        fitting.min(limit * 4).clamp(1, self.limits.page_rows)
    }
}

enum Verdict {
    Send(Box<Row>),
    NeedsBody,
    /// It is not due, and holds the later rows of its key.
    Holds,
    Skip,
}
