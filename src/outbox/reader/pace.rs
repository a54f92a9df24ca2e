//! When each kind of read is due, and how many rows it asks for.

use super::request::{Hints, Page};
use crate::{
    backoff::retry_pause,
    message::{MILLISECOND, Micros},
    outbox::Policy,
};

/// A gated notification can be skipped, so polls follow any activity: after 1 ms, then 2, 4, ...
const FIRST_POLL_DELAY: Micros = MILLISECOND;
const POLL_INTERVAL_WITHOUT_WAKEUPS: Micros = 100 * MILLISECOND;
/// Under steady load, a short pause between scans makes them larger and far cheaper a row.
const BUSY_PAGE_ROWS: usize = 4;
const BUSY_PAUSE: Micros = MILLISECOND;
/// Pages grow from this, so that a read that timed out is followed by a small one.
pub const FIRST_PAGE_ROWS: usize = 16;
const CENSUS_INTERVAL: Micros = 250 * MILLISECOND;
const CROWDED_CENSUS_INTERVAL: Micros = 20 * MILLISECOND;
const CHANGES_INTERVAL: Micros = 700 * MILLISECOND;
const CHANGES_PAUSE: Micros = 20 * MILLISECOND;
const NEWEST_INTERVAL: Micros = 3 * MILLISECOND;
/// A backlog at the far end is cheaper to leave to the scan than to read by key.
const CROWDED_NEWEST_INTERVAL: Micros = 50 * MILLISECOND;
const CROWDED_NEWEST_LANES: usize = 64;
/// At this rate polls are as quick as wake-ups.
const HUSH_ROWS: usize = 75;
const HUSH_PERIOD: Micros = 40 * MILLISECOND;
/// The longest that a hush can still be in force after it was asked for.
const HUSH_TIME: Micros = 800 * MILLISECOND;
const HUSHED_POLL_DELAY: Micros = MILLISECOND;
const LONG_AGO: Micros = Micros::MIN / 2;

pub struct Pace {
    policy: Policy,
    wakeups_work: bool,
    failures: u32,
    resume_at: Micros,
    scan_at: Micros,
    scan_not_before: Micros,
    poll_delay: Micros,
    is_woken: bool,
    /// When the current period began, and the rows that scans have found in it.
    period: (Micros, usize),
    hushed_at: Micros,
    wants_hush: bool,
    last_census_at: Micros,
    changes_at: Micros,
    newest_at: Micros,
    scan_rows: usize,
    refill_rows: usize,
}

impl Pace {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            wakeups_work: false,
            failures: 0,
            resume_at: LONG_AGO,
            scan_at: LONG_AGO,
            scan_not_before: LONG_AGO,
            poll_delay: FIRST_POLL_DELAY,
            is_woken: false,
            period: (LONG_AGO, 0),
            hushed_at: LONG_AGO,
            wants_hush: false,
            last_census_at: LONG_AGO,
            changes_at: LONG_AGO,
            newest_at: LONG_AGO,
            scan_rows: policy.page_rows.min(FIRST_PAGE_ROWS),
            refill_rows: policy.page_rows.min(FIRST_PAGE_ROWS),
        }
    }

    pub fn restart(&mut self) {
        let (wakeups_work, failures, resume_at) = (self.wakeups_work, self.failures, self.resume_at);
        *self = Self { wakeups_work, failures, resume_at, ..Self::new(self.policy) };
    }

    pub fn wake(&mut self) {
        self.is_woken = true;
    }

    pub fn set_wakeups(&mut self, work: bool) {
        self.is_woken |= std::mem::replace(&mut self.wakeups_work, work) != work;
    }

    pub fn failed(&mut self, now: Micros, random: &mut fastrand::Rng) {
        self.resume_at = now + retry_pause(self.failures, random);
        self.failures += 1;
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    pub fn resume_at(&self) -> Micros {
        self.resume_at
    }

    pub fn scan_at(&self) -> Micros {
        if self.is_woken { self.scan_not_before.min(self.scan_at) } else { self.scan_at }
    }

    /// Whether it has been told of something that it has yet to read.
    pub fn is_stirred(&self, now: Micros) -> bool {
        self.is_woken || self.changes_at <= now + CHANGES_PAUSE
    }

    pub fn scan_now(&mut self) {
        self.scan_at = LONG_AGO;
    }

    /// Returns how many rows to ask for.
    pub fn start_scan(&mut self) -> usize {
        if std::mem::take(&mut self.is_woken) {
            self.poll_delay = FIRST_POLL_DELAY;
        }
        self.scan_rows
    }

    pub fn scanned(&mut self, now: Micros, page: &Page, is_complete: bool, expects_more: bool) {
        self.failures = 0;
        self.scan_rows = self.next_page_rows(page, self.scan_rows);
        if !page.rows.is_empty() || expects_more {
            self.poll_delay = FIRST_POLL_DELAY;
        }
        self.scan_at = if is_complete { now + self.poll_delay } else { now };
        self.scan_not_before = if page.rows.len() >= BUSY_PAGE_ROWS { now + BUSY_PAUSE } else { now };
        let growth = if self.policy.can_rest { 8 } else { 2 };
        let longest =
            if self.wakeups_work || self.policy.can_rest { Micros::MAX } else { POLL_INTERVAL_WITHOUT_WAKEUPS };
        let longest = if now < self.hushed_at + HUSH_TIME { HUSHED_POLL_DELAY } else { longest };
        self.poll_delay = (self.poll_delay * growth).min(self.policy.poll_interval).min(longest);

        self.period.1 += page.rows.len();
        if now >= self.period.0 + HUSH_PERIOD {
            let (began, rows) = std::mem::replace(&mut self.period, (now, 0));
            // A hush would keep the listener from the other outboxes.
            if self.wakeups_work && !self.policy.is_one_of_many && rows >= HUSH_ROWS && now < began + 2 * HUSH_PERIOD {
                (self.hushed_at, self.wants_hush) = (now, true);
            }
        }
    }

    pub fn take_hush(&mut self) -> bool {
        std::mem::take(&mut self.wants_hush)
    }

    pub fn refill_rows(&self) -> usize {
        self.refill_rows
    }

    pub fn refilled(&mut self, page: &Page) {
        self.refill_rows = self.next_page_rows(page, self.refill_rows);
    }

    pub fn census_at(&self, is_crowded: bool) -> Micros {
        self.last_census_at + if is_crowded { CROWDED_CENSUS_INTERVAL } else { CENSUS_INTERVAL }
    }

    pub fn took_census(&mut self, now: Micros) {
        (self.last_census_at, self.scan_at) = (now, now);
    }

    pub fn changes_at(&self) -> Micros {
        self.changes_at
    }

    pub fn changes_now(&mut self) {
        self.changes_at = LONG_AGO;
    }

    /// The pause leaves the connection to the rows.
    pub fn changes_are_left(&mut self, now: Micros) {
        self.changes_at = now + CHANGES_PAUSE;
    }

    /// Often enough that the read which follows still falls within a poll interval.
    pub fn start_changes(&mut self, now: Micros) {
        let interval = if self.policy.can_rest {
            self.policy.sweep_interval
        } else {
            CHANGES_INTERVAL.min(self.policy.poll_interval * 7 / 10)
        };
        self.changes_at = now + interval;
    }

    pub fn newest_at(&self) -> Micros {
        self.newest_at
    }

    pub fn took_newest(&mut self, now: Micros, hints: &Hints) {
        let is_crowded = hints.is_full || hints.lanes.len() >= CROWDED_NEWEST_LANES;
        self.newest_at = now + if is_crowded { CROWDED_NEWEST_INTERVAL } else { NEWEST_INTERVAL };
    }

    /// Sizes are unknown until rows arrive, so each page is sized by the one before.
    fn next_page_rows(&self, page: &Page, limit: usize) -> usize {
        if page.rows.is_empty() {
            return limit;
        }
        let fitting = self.policy.page_bytes() * page.rows.len() / page.bytes.max(1);
        fitting.min(limit * 4).clamp(1, self.policy.page_rows)
    }
}
