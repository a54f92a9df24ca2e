//! When an outbox has nothing left to do: for a one-off run, which then ends, and for the rota, which lets it rest.

use super::{Ending, Outbox, share::Slots, window::Destinations};
use crate::{
    backoff::RECONNECT,
    message::{Micros, SECOND},
};

/// How long `--until-empty` waits for a server. The daemon waits for ever.
pub const ONE_SHOT_PATIENCE: Micros = 30 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Light,
    /// It waits for something other than new rows, and the commands should be able to see for what.
    HeldUp,
    /// It has a backlog, or has yet to find out.
    Heavy,
}

/// What outlasts a rest. Without it, each waking would send a window of rows to a queue that is full.
pub struct Memory(Box<Destinations>);

impl Outbox {
    pub fn load(&self, now: Micros) -> Load {
        let can_send = self.works(now) && self.brokers.up() != 0;
        if can_send && (self.lease.is_new() || self.reader.has_backlog() || self.replays.has_ready()) {
            Load::Heavy
        } else if !can_send || self.tenure.slots == 0 || self.window.is_held_up() || !self.orders.replays.is_empty() {
            Load::HeldUp
        } else {
            Load::Light
        }
    }

    /// It gives up its lease once its rows are settled, and then exits. Returns when it will have work again.
    pub fn rest(&mut self, now: Micros) -> Micros {
        let due_at = match self.load(now) {
            // A command must lift the pause, and that moves a counter.
            _ if self.orders.pause_all() && self.is_settled() => Micros::MAX,
            Load::HeldUp => now + RECONNECT.max,
            _ if self.window.is_idle() && self.is_settled() => self.reader.next_work_at(now),
            _ => now,
        };
        self.lease.rest();
        due_at
    }

    /// Calls its rest off. False if it is about to exit, and must be started anew.
    pub fn rouse(&mut self) -> bool {
        self.lease.rouse()
    }

    pub fn is_going_to_rest(&self) -> bool {
        self.policy.can_rest && self.lease.is_stopping()
    }

    pub fn into_memory(self) -> Option<Memory> {
        self.window.into_destinations().map(Memory)
    }

    pub fn remember(&mut self, Memory(destinations): Memory) {
        self.window.take_destinations(*destinations);
    }

    pub(super) fn end_one_shot(&mut self, now: Micros) {
        if self.works(now)
            && self.has_company.is_some()
            && !self.window.has_postponed(now)
            && !self.streams.has_rows_waiting()
            && !self.replays.is_failing()
        {
            self.worked_at = now;
        }
        if !self.policy.until_empty || self.lease.is_stopping() {
            return;
        }
        let is_idle = self.worked_at == now
            && self.reader.is_idle(now)
            && self.window.is_idle()
            && self.replays.is_idle()
            && self.is_settled();
        // Rows that other replicas own can be seen only in the counts.
        let is_empty = match self.tenure.slots {
            _ if self.orders.pause_all() => true,
            Slots::MAX => is_idle,
            0 => self.nothing_is_pending && self.has_company == Some(true),
            _ => self.nothing_is_pending && is_idle,
        };
        if is_empty || now > self.worked_at + ONE_SHOT_PATIENCE {
            self.ending = if is_empty { Ending::Emptied } else { Ending::GaveUp };
            self.lease.stop(now);
        }
    }
}
