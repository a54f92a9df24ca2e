//! Finds the row to blame when a channel or the connection closes, since the broker names none.
//!
//! Whatever might close a channel is sent alone on the side channel: the first message to an
//! exchange, an unusually large one, and every row that was unconfirmed when a channel closed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::lanes::Queued;
use crate::message::{Caution, Micros};

const MAX_EXCHANGES: usize = 4096;
const ALWAYS_ACCEPTED_BYTES: usize = 1 << 20;

/// How often the connection was lost while a row was unconfirmed.
#[derive(Default)]
pub struct Losses {
    count: u32,
    alone: u32,
    answers_at_first: u64,
}

#[derive(Default)]
pub struct Triage {
    proven: FxHashSet<String>,
    /// Exchanges that refuse everything, with the error and how long to believe it.
    refused: FxHashMap<String, (Micros, String)>,
    largest_proven_bytes: usize,
    answers: u64,
}

impl Triage {
    pub fn caution(&self, queued: &Queued) -> Caution {
        let message = &queued.row.message;
        let is_proven = message.body.len() <= self.largest_proven_bytes.max(ALWAYS_ACCEPTED_BYTES)
            && self.proven.contains(&message.exchange);
        queued.row.caution.max(if is_proven { Caution::None } else { Caution::OwnChannel })
    }

    /// The error that a publish to this exchange met a moment ago. Asking the broker again for
    /// each row would cost a channel a row.
    pub fn refusal(&self, now: Micros, exchange: &str) -> Option<&str> {
        let (until, error) = self.refused.get(exchange)?;
        (now < *until).then_some(error)
    }

    /// Notes that the broker took the message in, and returns whether that is news.
    pub fn answered(&mut self, queued: &Queued) -> bool {
        let message = &queued.row.message;
        self.answers += 1;
        let is_largest = message.body.len() > self.largest_proven_bytes.max(ALWAYS_ACCEPTED_BYTES);
        if is_largest {
            self.largest_proven_bytes = message.body.len();
        }
        if self.proven.contains(&message.exchange) {
            return is_largest;
        }
        if self.proven.len() >= MAX_EXCHANGES {
            self.proven.clear();
        }
        self.proven.insert(message.exchange.clone())
    }

    pub fn refuse(&mut self, exchange: &str, until: Micros, error: &str) {
        if self.refused.len() >= MAX_EXCHANGES {
            self.refused.clear();
        }
        self.proven.remove(exchange);
        self.refused.insert(exchange.to_owned(), (until, error.to_owned()));
    }

    pub fn main_channel_closed(&mut self) {
        self.proven.clear();
        self.largest_proven_bytes = 0;
    }

    /// Whether this row is to blame for the lost connection. One loss is an outage. After two the
    /// row goes alone, and it is blamed if that keeps failing while other rows get through, or for
    /// longer if no other row is there to show that the broker works.
    pub fn blames(&self, queued: &mut Queued, only_suspects_remain: bool) -> bool {
        let losses = &mut queued.losses;
        if losses.count == 0 {
            losses.answers_at_first = self.answers;
        }
        losses.count += 1;
        losses.alone += u32::from(queued.row.caution == Caution::OwnConnection);
        if losses.count >= 2 {
            queued.row.caution = Caution::OwnConnection;
        }
        let others_got_through = self.answers > losses.answers_at_first;
        (losses.alone >= 2 && others_got_through) || (losses.alone >= 5 && only_suspects_remain)
    }
}
