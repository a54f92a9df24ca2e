//! What the reader makes of each reply.

use super::{
    Choice, Finding, Found, Hint, Hints, Page, Read, Reader, Refill, Reply, Standing, Timer, Underway, known::Knowledge,
};
use crate::message::{LaneId, Micros, Row, RowId};

/// What a row means for its key.
enum Verdict {
    Send(Box<Row>),
    NeedsBody,
    /// It cannot go, and holds the later rows of its key.
    Holds,
    Skip,
}

/// One reply's times, and what has come of it so far.
struct Reading {
    now: Micros,
    asked_at: Micros,
    findings: Vec<Finding>,
}

impl Reader {
    pub fn read_finished(&mut self, now: Micros, reply: Reply) -> Vec<Finding> {
        let Underway::Read(read, asked_at) = std::mem::replace(&mut self.underway, Underway::Nothing) else {
            return Vec::new();
        };
        let mut reading = Reading { now, asked_at, findings: Vec::new() };
        match (read, reply) {
            (Read::Rows { choice, .. }, Reply::Page(page)) => {
                self.clock_offset = page.database_time - now;
                if self.ids_were_reused(&page) {
                    return vec![Finding::Lost];
                }
                reading.findings.reserve(page.rows.len());
                match choice {
                    Choice::Scan { limit, .. } => self.take_scan(&mut reading, page, limit),
                    Choice::Keys { refills, .. } => self.take_refill(&mut reading, page, &refills),
                    Choice::Ids(ids) => self.take_ids(&mut reading, page, &ids),
                }
            }
            (Read::Check(asked), Reply::Due(due)) => {
                reading.findings.push(Finding::Checked { asked, due, at: asked_at })
            }
            (Read::Newest { after, .. }, Reply::Hints(hints)) => {
                self.pace.took_newest(now, &hints);
                self.progress.newest_seen = Some(hints.last.unwrap_or(after));
                self.take_hints(now, hints);
            }
            (Read::Changes { limit, .. }, Reply::Changes(changes)) => {
                if changes.len() >= limit {
                    self.pace.changes_are_left(now);
                }
                for (id, key) in changes {
                    // Timers are bounded and paced, as a command can name any number of rows.
                    let lane = LaneId::of(id, key);
                    self.progress.timers.set(0, Timer { due_at: 0, lane, is_retry: false });
                    reading.findings.push(Finding::Changed(lane));
                }
            }
            (Read::Census { .. }, Reply::Census(census, _)) => {
                self.pace.took_census(now);
                self.progress.cursor.take_census(census);
            }
            _ => unreachable!("a reply answers the read that was asked for"),
        }
        reading.findings
    }

    pub(super) fn take_hints(&mut self, now: Micros, hints: Hints) {
        let (database_time, round, progress) = (self.database_time(now), self.sweeper.round(), &mut self.progress);
        hints.beyond_horizon.into_iter().for_each(|due_at| progress.timers.left_out(due_at));
        for Hint { lane, first: (id, version), due_at, is_retry } in hints.lanes {
            if let Some((first, met_in)) = progress.set_aside.get_mut(&lane) {
                if (first.id, first.version) == (id, version) {
                    *met_in = round;
                }
                if *met_in == round && id >= first.id {
                    continue;
                }
            }
            let is_being_read = due_at.is_none() && lane.key().is_some_and(|key| progress.keys.is_behind(key));
            if !(is_being_read || self.known.contains(id)) {
                progress.timers.set(database_time, Timer { due_at: due_at.unwrap_or(0), lane, is_retry });
            }
        }
    }

    /// New rows then lie behind the cursor. A sequence that was set back may have passed it again
    /// already, and then the row that the scan ended on is another.
    fn ids_were_reused(&mut self, page: &Page) -> bool {
        let progress = &mut self.progress;
        let has_gone_back = *progress.files.get_or_insert(page.files) != page.files
            || page.drawn < std::mem::replace(&mut progress.drawn, page.drawn);
        if has_gone_back {
            self.doubt_ids();
        }
        has_gone_back
            || page.version_at_position.is_some_and(|version| Some(version) != self.progress.version_at_position)
    }

    fn take_scan(&mut self, reading: &mut Reading, page: Page, limit: usize) {
        let cursor = &mut self.progress.cursor;
        if !cursor.accepts(&page.snapshot) {
            return self.pace.scan_now();
        }
        let is_complete = page.bytes <= self.policy.page_bytes() && page.rows.len() < limit;
        let ids: Vec<RowId> = page.rows.iter().map(|found| found.ticket.id).collect();
        let was_crowded = cursor.is_crowded();
        cursor.advance(&ids, is_complete);
        if let Some(last) = page.rows.last().filter(|last| last.ticket.id == cursor.position()) {
            self.progress.version_at_position = Some(last.ticket.version);
        }
        self.pace.scanned(reading.now, &page, is_complete, was_crowded);
        self.progress.is_caught_up = is_complete && !was_crowded;

        let mut passed = 0;
        for found in page.rows {
            let (id, key, is_ours) = (found.ticket.id, found.key, !matches!(found.standing, Standing::NotOurs));
            let verdict = self.judge(reading, found);
            let progress = &mut self.progress;
            match (verdict, key) {
                (Verdict::Send(row), key) if key.is_none_or(|key| progress.keys.is_open(key)) => {
                    self.admit(reading, row);
                    continue;
                }
                (Verdict::Skip, _) | (_, None) => {}
                (Verdict::Holds, Some(key)) if !progress.keys.is_behind(key) => progress.keys.park(key),
                (_, Some(key)) => {
                    if progress.set_aside.get(&LaneId::Key(key)).is_none_or(|(first, _)| id < first.id) {
                        progress.set_aside.remove(&LaneId::Key(key));
                        progress.keys.fall_behind(key, id - 1);
                    }
                    progress.passed_keys.push(key);
                }
            }
            passed += usize::from(is_ours);
        }
        self.progress.is_barren = !is_complete && ids.len() >= self.policy.page_rows && passed > ids.len() / 2;
    }

    fn take_refill(&mut self, reading: &mut Reading, page: Page, refills: &[Refill]) {
        self.pace.refilled(&page);
        let is_cut_short = page.bytes > self.policy.page_bytes();
        let mut rows = page.rows.into_iter().peekable();
        for &Refill { key, mut after, limit } in refills {
            let found: Vec<Found> = std::iter::from_fn(|| rows.next_if(|found| found.key == Some(key))).collect();
            if !self.progress.keys.is_being_read(key) {
                continue;
            }
            let (mut taken, mut is_behind) = (0, found.len() >= limit || (is_cut_short && rows.peek().is_none()));
            for found in found {
                let id = found.ticket.id;
                match self.judge(reading, found) {
                    Verdict::Skip => {}
                    Verdict::Send(row) if !self.progress.keys.is_full(key) => self.admit(reading, row),
                    Verdict::Send(_) | Verdict::NeedsBody => {
                        is_behind = true;
                        break;
                    }
                    Verdict::Holds => {
                        self.progress.keys.park(key);
                        is_behind = false;
                        break;
                    }
                }
                (after, taken) = (id, taken + 1);
            }
            self.progress.keys.refilled(key, is_behind.then_some(after), taken);
        }
    }

    fn take_ids(&mut self, reading: &mut Reading, page: Page, ids: &[RowId]) {
        self.pace.refilled(&page);
        if let Some(last) = page.rows.last().filter(|_| page.bytes > self.policy.page_bytes()) {
            self.progress.wanted_rows.extend(ids.iter().filter(|&&id| id > last.ticket.id));
        }
        for found in page.rows {
            let key = found.key;
            match (self.judge(reading, found), key) {
                (Verdict::Send(row), None) => self.admit(reading, row),
                // Only a read by key can tell what comes before it.
                (Verdict::Send(_), Some(key)) => self.progress.look_at(LaneId::Key(key)),
                _ => {}
            }
        }
        ids.iter().filter(|id| !self.progress.wanted_rows.contains(id)).for_each(|id| _ = self.sent_as.remove(id));
    }

    fn judge(&mut self, reading: &mut Reading, Found { ticket, key, standing }: Found) -> Verdict {
        let (lane, database_time) = (LaneId::of(ticket.id, key), self.database_time(reading.now));
        if let Standing::NotOurs = standing {
            return Verdict::Skip;
        }
        let (knowledge, displaced) = self.known.meet(ticket, lane);
        let mut look =
            |due_at, lane, is_retry| self.progress.timers.set(database_time, Timer { due_at, lane, is_retry });
        displaced.into_iter().for_each(|lane| look(0, lane, false));
        let (attempts, digest) = match (knowledge, standing) {
            (Knowledge::Underway, _) | (_, Standing::NotOurs) => return Verdict::Skip,
            (Knowledge::Unsettled, _) | (_, Standing::Dead) => return Verdict::Holds,
            (_, standing @ (Standing::Scheduled(until) | Standing::Retrying(until))) => {
                look(until, lane, matches!(standing, Standing::Retrying(_)));
                return Verdict::Holds;
            }
            (_, Standing::Unmarked { until, .. }) if until > database_time => {
                look(until, LaneId::Row(ticket.id), true);
                return Verdict::Skip;
            }
            (_, Standing::Unmarked { attempts, .. }) => (attempts, None),
            (_, Standing::DueWithoutBody) => return Verdict::NeedsBody,
            (_, Standing::Due(row)) => match self.sent_as.remove(&ticket.id) {
                Some(digest) if digest == row.message.digest() => (0, Some(digest)),
                _ => return Verdict::Send(row),
            },
        };
        self.known.admit(ticket);
        reading.findings.push(Finding::Delivered { ticket, key, attempts, digest });
        Verdict::Skip
    }

    fn admit(&mut self, reading: &mut Reading, row: Box<Row>) {
        self.known.admit(row.ticket);
        self.progress.keys.queued(&row);
        reading.findings.push(Finding::Due(row, reading.asked_at));
    }
}
