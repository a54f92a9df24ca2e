//! The slow walk over the rows behind the scan. It is the net for whatever the reader cannot know
//! of, such as a hand-made UPDATE, and for what it had no room to remember.

use super::{cursor::BEFORE_ALL, request::Hints};
use crate::message::{Micros, RowId};

/// How many times as long as a page took the walk then rests.
const USUAL_REST: Micros = 9;
const URGENT_REST: Micros = 1;

struct Walk {
    after: RowId,
    rest: Micros,
}

pub struct Sweeper {
    interval: Micros,
    round: u32,
    walk: Option<Walk>,
    next_at: Micros,
    asked_at: Option<Micros>,
    is_wanted: bool,
}

impl Sweeper {
    pub fn new(now: Micros, interval: Micros) -> Self {
        Self { interval, round: 0, walk: None, next_at: now + interval, asked_at: None, is_wanted: false }
    }

    pub fn round(&self) -> u32 {
        self.round
    }

    pub fn want(&mut self) {
        self.is_wanted = true;
    }

    pub fn has_urgent_work(&self) -> bool {
        self.is_wanted || self.walk.as_ref().is_some_and(|walk| walk.rest == URGENT_REST)
    }

    pub fn due_at(&self, wanted_at: Option<Micros>) -> Option<Micros> {
        match self.walk {
            _ if self.asked_at.is_some() => None,
            Some(_) => Some(self.next_at),
            None if self.is_wanted => Some(0),
            None => Some(wanted_at.map_or(self.next_at, |wanted_at| wanted_at.min(self.next_at))),
        }
    }

    /// Returns the id to go on after, which is `BEFORE_ALL` for a new walk.
    pub fn start_page(&mut self, now: Micros) -> RowId {
        self.asked_at = Some(now);
        let walk = self.walk.get_or_insert_with(|| {
            self.round = self.round.wrapping_add(1);
            let is_urgent = std::mem::take(&mut self.is_wanted) || now < self.next_at;
            Walk { after: BEFORE_ALL, rest: if is_urgent { URGENT_REST } else { USUAL_REST } }
        });
        walk.after
    }

    pub fn page_finished(&mut self, now: Micros, hints: &Hints) {
        let took = now - self.asked_at.take().unwrap_or(now);
        match (&mut self.walk, hints.last.filter(|_| hints.is_full)) {
            (Some(walk), Some(last)) => (walk.after, self.next_at) = (last, now + took * walk.rest),
            _ => (self.walk, self.next_at) = (None, now + self.interval),
        }
    }

    pub fn page_failed(&mut self, retry_at: Micros) {
        (self.asked_at, self.next_at) = (None, retry_at);
    }
}
