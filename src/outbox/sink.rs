//! What the window needs of whatever carries rows to a broker.

use super::{Policy, window::Flights};
use crate::message::{BrokerId, Failure, Micros, Row};

pub trait Sink {
    /// A sink that takes the row takes its body too, and owes it exactly one `Outcome`.
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer;

    /// Whether other outboxes have publishes on the link to this broker, or wait to.
    fn is_shared(&self, _: BrokerId) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub struct Manner {
    /// Earlier rows of its lane are unconfirmed, and it must not overtake them.
    pub follows: bool,
    /// Its confirm may never come, and that must delay no other.
    pub may_be_silent: bool,
    /// When the table last vouched for it.
    pub checked_at: Micros,
}

pub enum Offer {
    Taken {
        /// Later rows could overtake it, so they must wait for its outcome.
        is_apart: bool,
    },
    /// The row is at fault, and was not sent.
    Refused(Failure),
    /// Not while earlier rows of its lane are unconfirmed.
    AfterItsLane,
    /// Not this row until the sink says that it has room. Others may go.
    Later,
    /// Not this row for so long that it should not be kept in memory.
    NotBefore(Micros),
    /// Not this row until the next restart.
    SetAside,
    /// No row for this broker, for now.
    Full,
    /// The others that share the sink have taken the room.
    OverCap,
}

/// The sink as the live rows or the replays see it, beside the publishes of the other. The caps are on both together.
pub(super) struct Shared<'a, S> {
    sink: &'a mut S,
    others: &'a Flights,
    rows: usize,
    bytes: usize,
    max_bytes: usize,
}

impl<'a, S> Shared<'a, S> {
    /// `max_rows` is the most that may be unconfirmed.
    pub fn new(sink: &'a mut S, own: &Flights, others: &'a Flights, max_rows: usize, policy: &Policy) -> Self {
        let rows = max_rows.saturating_sub(own.len() + others.len());
        // On its own, each keeps to the cap on bytes.
        let (bytes, max_bytes) = match others.len() {
            0 => (0, usize::MAX),
            _ => (own.prompt_bytes() + others.prompt_bytes(), policy.window_bytes),
        };
        Self { sink, others, rows, bytes, max_bytes }
    }
}

impl<S: Sink> Sink for Shared<'_, S> {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        let bytes = self.bytes + row.bytes();
        if self.rows == 0 || (self.bytes > 0 && bytes > self.max_bytes) {
            return Offer::OverCap;
        }
        // The sink knows a publish by its row's id.
        if self.others.broker_of(row.ticket.id).is_some() {
            return Offer::Later;
        }
        let offer = self.sink.offer(now, row, manner);
        if let Offer::Taken { .. } = offer {
            (self.rows, self.bytes) = (self.rows - 1, bytes);
        }
        offer
    }
}
