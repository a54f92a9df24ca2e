//! How the outboxes that share a link share its window. No I/O.
//!
//! Each may take as much as if one more had publishes on it. A quiet one thus always finds room, and waits
//! behind half a window at most.

use rustc_hash::FxHashMap;

use crate::message::{PublishId, Sender};

#[derive(Clone, Copy, Default)]
pub struct Cap {
    pub rows: usize,
    pub bytes: usize,
}

pub struct Fairness {
    cap: Cap,
    sizes: FxHashMap<PublishId, usize>,
    taken: FxHashMap<Sender, Cap>,
    /// Those that are owed word when there is room, the first to ask first.
    waiting: Vec<Sender>,
}

impl Fairness {
    pub fn new(cap: Cap) -> Self {
        Self { cap, sizes: FxHashMap::default(), taken: FxHashMap::default(), waiting: Vec::new() }
    }

    /// A row above the byte cap goes as its outbox's only one.
    pub fn has_room(&self, sender: Sender, bytes: usize) -> bool {
        let parts = self.taken.len() + 1;
        let fits = |own: &Cap| own.rows < self.cap.rows / parts && own.bytes + bytes <= self.cap.bytes / parts;
        self.sizes.len() < self.cap.rows && self.taken.get(&sender).is_none_or(fits)
    }

    pub fn sent(&mut self, id: PublishId, bytes: usize) {
        self.sizes.insert(id, bytes);
        let own = self.taken.entry(id.sender).or_default();
        (own.rows, own.bytes) = (own.rows + 1, own.bytes + bytes);
    }

    pub fn settled(&mut self, id: PublishId) {
        let (Some(bytes), Some(own)) = (self.sizes.remove(&id), self.taken.get_mut(&id.sender)) else { return };
        (own.rows, own.bytes) = (own.rows - 1, own.bytes - bytes);
        if own.rows == 0 {
            self.taken.remove(&id.sender);
        }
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
    use super::*;

    #[test]
    fn busy_outboxes_come_to_equal_parts_and_leave_one_free() {
        let (mut fairness, mut wire) =
            (Fairness::new(Cap { rows: 100, bytes: 1 << 20 }), std::collections::VecDeque::new());
        for row in 0..3000 {
            for sender in (1..=3).filter(|&sender| row >= 500 * sender as i64) {
                if fairness.has_room(sender, 10) {
                    fairness.sent(PublishId { sender, row }, 10);
                    wire.push_back(PublishId { sender, row });
                }
            }
            assert!(wire.len() <= 100);
            if row % 2 == 0 {
                wire.pop_front().into_iter().for_each(|id| fairness.settled(id));
            }
        }
        assert_eq!([1, 2, 3].map(|sender| wire.iter().filter(|id| id.sender == sender).count()), [25; 3]);
        assert!(fairness.has_room(4, 10));
    }
}
