//! How the outboxes that share a link share its window. No I/O.
//!
//! Each may take as much as if one more had publishes on it, so a quiet one always finds room. Its row then
//! waits behind the others', so together they get no more than it takes to keep the broker busy.

use rustc_hash::FxHashMap;

use crate::message::{MILLISECOND, Micros, PublishId, Sender};

/// How long a publish may queue behind others, beyond the time of one confirm.
const QUEUEING: Micros = 4 * MILLISECOND;
const SHORTEST_PERIOD: Micros = 50 * MILLISECOND;
const LEAST_ROWS_EACH: usize = 16;
/// However the broker does, one in this many of the window's places may be used.
const LEAST_PART: usize = 8;

#[derive(Clone, Copy, Default)]
pub struct Cap {
    pub rows: usize,
    pub bytes: usize,
}

struct Publish {
    bytes: usize,
    sent_at: Micros,
}

/// How many rows it takes to keep the broker busy.
#[derive(Default)]
struct Appetite {
    rows: usize,
    /// Any longer time may be of our own making.
    quickest_confirm: Option<Micros>,
    since: Micros,
    settled: usize,
}

impl Appetite {
    fn note(&mut self, now: Micros, took: Micros) {
        let quickest = *self.quickest_confirm.insert(self.quickest_confirm.unwrap_or(took).min(took));
        self.settled += 1;
        // Twice the confirm time lets it double in each period, until the confirms slow down.
        let (time, period) = (2 * quickest + QUEUEING, now - self.since);
        if period >= time.max(SHORTEST_PERIOD) {
            (self.rows, self.since, self.settled) = (self.settled * time as usize / period as usize, now, 0);
        }
    }
}

pub struct Fairness {
    cap: Cap,
    appetite: Appetite,
    unconfirmed: FxHashMap<PublishId, Publish>,
    taken: FxHashMap<Sender, Cap>,
    /// Those that are owed word when there is room, the first to ask first.
    waiting: Vec<Sender>,
}

impl Fairness {
    pub fn new(cap: Cap) -> Self {
        let (appetite, unconfirmed, taken, waiting) = Default::default();
        Self { cap, appetite, unconfirmed, taken, waiting }
    }

    /// A row above the byte cap goes as its outbox's only one.
    pub fn has_room(&self, sender: Sender, bytes: usize) -> bool {
        let (senders, useful) = (self.taken.len(), self.appetite.rows.max(self.cap.rows / LEAST_PART));
        let fits = |own: &Cap| {
            own.rows < (self.cap.rows / (senders + 1)).min((useful / senders).max(LEAST_ROWS_EACH))
                && own.bytes + bytes <= self.cap.bytes / (senders + 1)
        };
        self.unconfirmed.len() < self.cap.rows && self.taken.get(&sender).is_none_or(fits)
    }

    pub fn sent(&mut self, now: Micros, id: PublishId, bytes: usize) {
        self.unconfirmed.insert(id, Publish { bytes, sent_at: now });
        let own = self.taken.entry(id.sender).or_default();
        (own.rows, own.bytes) = (own.rows + 1, own.bytes + bytes);
    }

    pub fn settled(&mut self, now: Micros, id: PublishId, is_confirmed: bool) {
        let (Some(publish), Some(own)) = (self.unconfirmed.remove(&id), self.taken.get_mut(&id.sender)) else { return };
        (own.rows, own.bytes) = (own.rows - 1, own.bytes - publish.bytes);
        if own.rows == 0 {
            self.taken.remove(&id.sender);
        }
        if is_confirmed {
            self.appetite.note(now, now - publish.sent_at);
        }
    }

    /// The next node may be further off.
    pub fn reconnected(&mut self) {
        self.appetite = Appetite::default();
    }

    pub fn put_off(&mut self, sender: Sender) {
        if !self.waiting.contains(&sender) {
            self.waiting.push(sender);
        }
    }

    pub fn take_waiting(&mut self) -> Vec<Sender> {
        std::mem::take(&mut self.waiting)
    }

    pub fn has_others(&self, sender: Sender) -> bool {
        self.taken.keys().chain(&self.waiting).any(|&other| other != sender)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::message::SECOND;

    /// Outboxes with no end of rows, and a broker that takes 50 µs for each and confirms it after `delay`.
    /// Returns how many rows each has unconfirmed after five seconds, and how many the last second confirmed.
    fn drain<const SENDERS: usize>(delay: Micros) -> ([usize; SENDERS], usize) {
        let (mut fairness, mut wire) = (Fairness::new(Cap { rows: 1024, bytes: 1 << 20 }), VecDeque::new());
        let (mut row, mut free_at, mut confirmed) = (0, 0, 0);
        for now in (0..5 * SECOND).step_by(50) {
            while let Some((_, id)) = wire.pop_front_if(|(at, _)| *at <= now) {
                fairness.settled(now, id, true);
                confirmed += usize::from(now >= 4 * SECOND);
            }
            for sender in (0..SENDERS as Sender).filter(|&sender| now >= sender as Micros * SECOND) {
                while fairness.has_room(sender, 10) {
                    (row, free_at) = (row + 1, free_at.max(now) + 50);
                    fairness.sent(now, PublishId { sender, row }, 10);
                    wire.push_back((free_at + delay, PublishId { sender, row }));
                }
            }
            assert!(wire.len() <= 1024);
        }
        assert!(fairness.has_room(SENDERS as Sender, 10), "a quiet one finds no room");
        (std::array::from_fn(|sender| wire.iter().filter(|(_, id)| id.sender == sender as Sender).count()), confirmed)
    }

    #[test]
    fn a_near_broker_is_kept_busy_with_a_short_queue() {
        let (parts, confirmed) = drain::<3>(MILLISECOND);
        assert!(parts.iter().all(|part| (40..60).contains(part)) && confirmed == 20_000, "{parts:?} {confirmed}");
    }

    #[test]
    fn a_far_broker_gets_the_whole_window_in_equal_parts_but_for_one() {
        assert_eq!(drain::<1>(100 * MILLISECOND).0, [512]);
        assert_eq!(drain::<3>(100 * MILLISECOND).0, [256; 3]);
    }
}
