//! One destination that is not simply open.

use std::collections::VecDeque;

use crate::message::{DestinationId, Failure, LaneId, Micros, RowId, Shut};

/// Its exchange and its family.
pub type Kin = (DestinationId, DestinationId);

pub struct Gate {
    pub state: State,
    pub destination: Shut,
    pub error: String,
    pub kin: Kin,
    pub failures: u32,
    /// How many rows it had taken at once when it last refused one while opening, halved.
    pub safe_rows: usize,
    pub waiting: VecDeque<LaneId>,
    /// Some lanes did not fit in `waiting`, so only a sweep finds them.
    pub has_overflowed: bool,
    /// Whether it is probed at the usual pace even if many of its family are shut.
    pub is_scout: bool,
    pub alarm: Option<Micros>,
    pub opened_at: Micros,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// Its confirms are late. The rows that are on their way serve as its probes.
    Overdue,
    Shut,
    /// The next row goes as a probe. Waiting lanes are fetched, this many at a time, to find one.
    Ajar {
        lanes: usize,
    },
    Probing(RowId),
    /// It takes more rows at once with each confirm, so a queue that is nearly full refuses few.
    Opening {
        rows: usize,
        unconfirmed: usize,
        confirms: usize,
    },
}

impl Gate {
    pub fn is_shut(&self) -> bool {
        !matches!(self.state, State::Opening { .. })
    }

    /// Whether anything is known to wait for it.
    pub fn is_in_use(&self) -> bool {
        !matches!(self.state, State::Ajar { lanes: 0 })
    }

    pub fn failure(&self) -> Failure {
        Failure::new(self.destination.reason, &self.error)
    }

    /// Doubles the rows with each round of confirms up to `safe_rows`, and adds one after that.
    pub fn answered_while_opening(&mut self, is_confirmed: bool) {
        let State::Opening { rows, unconfirmed, confirms } = &mut self.state else { return };
        *unconfirmed = unconfirmed.saturating_sub(1);
        *confirms += usize::from(is_confirmed);
        if *confirms >= if *rows < self.safe_rows { 1 } else { *rows } {
            (*rows, *confirms) = (*rows + 1, 0);
        }
    }
}
