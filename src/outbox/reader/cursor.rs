//! Which ids are still to be read.
//!
//! Ids are drawn before their transaction commits, so a scan leaves gaps behind it that may fill
//! later. Gaps are read again with every scan, in its snapshot: a late row can then never be
//! overtaken by its successor. A census of the open writers settles them. Gaps that nobody can
//! fill are forgotten, and those that only a long transaction can fill lie dormant until it ends.

use crate::message::RowId;

/// Above this many gaps the cursor waits for a census instead of making more.
const MAX_GAPS: usize = 4096;
const MAX_DORMANT: usize = 256;
/// An id can be drawn in one transaction and used in the next, unseen by any census. So the newest
/// small gaps are read even once they are settled.
const KEPT_GAPS: usize = 32;
const KEPT_GAP_IDS: u64 = 1000;
pub const BEFORE_ALL: RowId = RowId::MIN;

/// Ids from `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub low: RowId,
    pub high: RowId,
}

/// Which transactions a read could see.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub next_xid: u64,
    pub running: Vec<u64>,
}

/// The transactions that had drawn an id and were open at one moment.
#[derive(Clone, Debug)]
pub struct Census {
    /// Every id up to this one was drawn before that moment.
    pub top: RowId,
    pub writers: Vec<Producer>,
}

#[derive(Clone, Debug)]
pub struct Producer {
    /// The virtual transaction id. A prepared transaction has none that lasts.
    pub name: Option<String>,
    /// Absent until the transaction's first write.
    pub xid: Option<u64>,
}

pub struct Cursor {
    position: RowId,
    gaps: Vec<Span>,
    dormant: Vec<Span>,
    /// A missing id up to here can appear only when one of `watched` ends.
    settled: RowId,
    watched: Vec<u64>,
    last_census: Option<Census>,
}

impl Cursor {
    pub fn new() -> Self {
        Self {
            position: BEFORE_ALL,
            gaps: Vec::new(),
            dormant: Vec::new(),
            settled: BEFORE_ALL,
            watched: Vec::new(),
            last_census: None,
        }
    }

    pub fn position(&self) -> RowId {
        self.position
    }

    pub fn is_crowded(&self) -> bool {
        self.gaps.len() > MAX_GAPS
    }

    /// No census can settle ids above the last one `drawn`: the sequence has yet to fill them.
    pub fn needs_census(&self, drawn: RowId) -> bool {
        let is_open = |gap: &Span| gap.low <= drawn && gap.high.min(drawn) > self.settled;
        self.is_crowded() || self.gaps.iter().rev().any(is_open)
    }

    /// What the next scan must read, in order.
    pub fn spans(&self) -> Vec<Span> {
        let mut spans = self.gaps.clone();
        if !self.is_crowded() {
            spans.push(Span { low: self.position.saturating_add(1), high: RowId::MAX });
        }
        spans
    }

    /// Whether a scan in this snapshot left out no gap that could have filled. If it did, its rows
    /// must be dropped, and the next scan includes those gaps.
    pub fn accepts(&mut self, snapshot: &Snapshot) -> bool {
        let watched = self.watched.len();
        self.watched.retain(|xid| *xid >= snapshot.next_xid || snapshot.running.contains(xid));
        let missed_some = self.watched.len() < watched && !self.dormant.is_empty();
        if missed_some {
            self.wake_dormant();
        }
        !missed_some
    }

    /// Takes the ascending ids that a scan of `spans()` found; `complete` if no limit cut it short.
    pub fn advance(&mut self, ids: &[RowId], complete: bool) {
        let last = ids.last().copied().unwrap_or(BEFORE_ALL);
        let read_through = if complete { RowId::MAX } else { last };
        let mut spans = std::mem::take(&mut self.gaps);
        if last > self.position {
            spans.push(Span { low: self.position + 1, high: last });
            self.position = last;
        }
        let mut ids = ids.iter().copied().peekable();
        for span in spans {
            let mut low = span.low;
            while let Some(id) = ids.next_if(|&id| id <= span.high) {
                if id > low {
                    self.found_empty(Span { low, high: id - 1 });
                }
                low = id.saturating_add(1);
            }
            let rest = Span { low, high: span.high };
            match (low <= span.high, span.high <= read_through) {
                (true, true) => self.found_empty(rest),
                (true, false) => self.gaps.push(rest),
                (false, _) => {}
            }
        }
        let settled_gaps = self.gaps.partition_point(|gap| gap.high <= self.settled);
        let finished = self.gaps.partition_point(|gap| gap.high <= read_through).min(settled_gaps);
        self.gaps.drain(..finished.saturating_sub(KEPT_GAPS));
        // Joining dormant gaps only means that some rows are looked at twice.
        let mut distance = 1;
        while self.dormant.len() > MAX_DORMANT {
            coalesce(&mut self.dormant, distance);
            distance = distance.saturating_mul(2);
        }
    }

    pub fn take_census(&mut self, census: Census) {
        let previous = self.last_census.replace(census.clone());
        if census.writers.is_empty() {
            return self.settle(census.top, Vec::new());
        }
        // Most writers are gone in a moment. Only those seen twice are worth watching.
        let Some(previous) = previous else { return };
        let was_there =
            |writer: &&Producer| writer.name.is_none() || previous.writers.iter().any(|old| old.name == writer.name);
        let xids: Option<Vec<u64>> = census.writers.iter().filter(was_there).map(|writer| writer.xid).collect();
        if let Some(xids) = xids {
            self.settle(previous.top, xids);
        }
    }

    fn settle(&mut self, top: RowId, watched: Vec<u64>) {
        if self.watched.iter().any(|xid| !watched.contains(xid)) {
            self.wake_dormant();
        }
        self.settled = self.settled.max(top);
        self.watched = watched;
    }

    fn found_empty(&mut self, span: Span) {
        let settled = Span { low: span.low, high: span.high.min(self.settled) };
        if settled.low <= settled.high && !self.watched.is_empty() {
            self.dormant.push(settled);
        } else if settled.low <= settled.high && settled.high.abs_diff(settled.low) < KEPT_GAP_IDS {
            self.gaps.push(settled);
        }
        if span.high > self.settled {
            self.gaps.push(Span { low: span.low.max(self.settled + 1), high: span.high });
        }
    }

    fn wake_dormant(&mut self) {
        self.gaps.append(&mut self.dormant);
        coalesce(&mut self.gaps, 1);
    }
}

/// Sorts the spans and joins those that are at most `distance` apart.
fn coalesce(spans: &mut Vec<Span>, distance: i64) {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let joins = next.low <= kept.high.saturating_add(distance);
        if joins {
            kept.high = kept.high.max(next.high);
        }
        joins
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_long_writer(xid: Option<u64>) -> Cursor {
        let mut cursor = Cursor::new();
        for _ in 0..2 {
            let writers = vec![Producer { name: Some("3/7".into()), xid }];
            cursor.take_census(Census { top: 100_000, writers });
        }
        cursor.advance(&(1..=50_000).map(|id| id * 2).collect::<Vec<_>>(), true);
        cursor
    }

    #[test]
    fn gaps_of_a_long_transaction_cost_nothing_until_it_ends() {
        let mut cursor = with_long_writer(Some(9));
        assert_eq!(cursor.spans(), [Span { low: 100_001, high: RowId::MAX }]);
        assert!(cursor.accepts(&Snapshot { next_xid: 20, running: vec![9] }));

        assert!(!cursor.accepts(&Snapshot { next_xid: 20, running: vec![] }));
        let spans = cursor.spans();
        assert!(spans.len() <= MAX_DORMANT + 1);
        assert!((0..50_000).all(|n| spans.iter().any(|span| (span.low..=span.high).contains(&(n * 2 + 1)))));
    }

    #[test]
    fn gaps_are_bounded_while_nothing_can_settle_them() {
        let mut cursor = with_long_writer(None);
        assert!(cursor.spans().iter().all(|span| span.high < 100_000));

        cursor.take_census(Census { top: 100_000, writers: vec![] });
        cursor.advance(&[], true);
        let spans = cursor.spans();
        assert_eq!((spans.len(), spans[KEPT_GAPS].low), (KEPT_GAPS + 1, 100_001));
    }
}
