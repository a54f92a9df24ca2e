//! Whether this replica reaches a listed stream, as its looks show. Replicas compare that to choose who publishes.
//!
//! A standby can do no more than look, so the owner is judged by its looks too. Otherwise a stream that takes
//! rows from nobody would send the lease round for ever.

use crate::{message::Micros, outbox::brokers::SETTLED};

#[derive(Default)]
pub struct Sight {
    /// Whether the last look worked, and since when they have gone that way.
    last: Option<(bool, Micros)>,
    is_lost_elsewhere: bool,
}

impl Sight {
    pub fn looked(&mut self, now: Micros, has_worked: bool) {
        self.last = self.last.filter(|&(had_worked, _)| had_worked == has_worked).or(Some((has_worked, now)));
    }

    pub fn set_lost_elsewhere(&mut self, is_lost: bool) {
        // An old look says nothing of a fault that has just begun.
        if !self.wants_looks() {
            self.last = None;
        }
        self.is_lost_elsewhere = is_lost;
    }

    pub fn wants_looks(&self) -> bool {
        self.is_lost_elsewhere || self.has_failed()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.last, Some((false, _)))
    }

    pub fn is_steady(&self, now: Micros) -> bool {
        self.is_lost_elsewhere && matches!(self.last, Some((true, since)) if now >= since + SETTLED)
    }

    pub fn is_lost(&self, now: Micros) -> bool {
        matches!(self.last, Some((false, since)) if now >= since + SETTLED)
    }
}
