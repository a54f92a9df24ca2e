//! What to publish next, and what each outcome means for its row.

use super::{FailureRecord, LaneId, Mark, Pipeline, lanes::Queued};
use crate::message::{Caution, Failure, Micros, Outcome, Reason, Route, Row, RowId, SECOND, clipped};

/// A row whose outcome is decided, for metrics and logs.
pub struct Settled {
    pub row: Box<Row>,
    pub failure: Option<Failure>,
    pub is_dead: bool,
}

enum Step {
    Send(LaneId, Route),
    /// The lane was put aside or its row failed unsent; look at the next one.
    Again,
    Wait,
}

impl Pipeline {
    /// Counts the row as unconfirmed; `settle` must follow, once.
    pub fn next_publish(&mut self, now: Micros) -> Option<(&Row, Route)> {
        loop {
            // A crash resends what is unconfirmed and what is unmarked: at most two windows.
            let (unconfirmed, window) = (self.unconfirmed.len(), self.limits.window_rows);
            if unconfirmed >= window || unconfirmed + self.ledger.unwritten() >= 2 * window || self.is_isolating() {
                return None;
            }
            let defers_to_main = self.main_goes_first && (self.lanes.has_sendable() || unconfirmed > 0);
            let step = if self.on_side_channel.is_none()
                && !defers_to_main
                && let Some(lane) = self.side_queue.pop_front()
            {
                self.consider(now, lane, Route::Side)
            } else {
                let lane = self.lanes.next_sendable()?;
                self.consider(now, lane, Route::Main)
            };
            match step {
                Step::Again => {}
                Step::Wait => return None,
                Step::Send(lane, route) => {
                    // Order holds within a channel only.
                    let queued = self.lanes.take_head(lane, route == Route::Side);
                    let id = queued.row.id;
                    self.unconfirmed_bytes += queued.bytes;
                    if route == Route::Side {
                        self.on_side_channel = Some(id);
                    }
                    let (queued, _) = self.unconfirmed.entry(id).or_insert((queued, route));
                    return Some((&queued.row, route));
                }
            }
        }
    }

    pub fn settle(&mut self, now: Micros, id: RowId, outcome: Outcome) {
        let (mut queued, route) = self.unconfirmed.remove(&id).expect("each publish has one outcome");
        self.unconfirmed_bytes -= queued.bytes;
        if route == Route::Side {
            self.on_side_channel = None;
        }
        match outcome {
            Outcome::Confirmed => {
                self.answered(&queued);
                self.confirm(now, queued.row);
            }
            Outcome::Failed(failure) => {
                if matches!(failure.reason, Reason::Returned | Reason::Nacked) {
                    self.answered(&queued);
                }
                self.fail(now, queued.row, failure, Caution::None);
            }
            Outcome::ChannelClosed { error, whole_exchange } if route == Route::Side => {
                if whole_exchange {
                    let until = now + (self.retry.backoff.initial / 2).min(SECOND);
                    self.triage.refuse(&queued.row.message.exchange, until, &error);
                    self.reconsider_side_queue();
                }
                let caution = if whole_exchange { Caution::None } else { Caution::OwnChannel };
                self.fail(now, queued.row, Failure::new(Reason::Rejected, error), caution);
            }
            Outcome::ChannelClosed { .. } => {
                self.triage.main_channel_closed();
                queued.row.caution = queued.row.caution.max(Caution::OwnChannel);
                self.resend(queued);
            }
            Outcome::ConnectionLost => {
                self.main_goes_first = queued.row.caution == Caution::OwnConnection;
                if self.triage.blames(&mut queued, !self.lanes.has_sendable()) {
                    let error = "the connection to the broker closes each time this row is sent";
                    self.fail(now, queued.row, Failure::new(Reason::Rejected, error), Caution::OwnConnection);
                } else {
                    self.resend(queued);
                }
            }
        }
        self.draining &= !self.unconfirmed.is_empty();
    }

    pub fn drain_settled(&mut self) -> impl Iterator<Item = Settled> {
        self.settled.drain(..)
    }

    /// Decides on the first row of a lane that was waiting for the channel `turn`.
    fn consider(&mut self, now: Micros, lane: LaneId, turn: Route) -> Step {
        let Some((head, lane_is_busy)) = self.lanes.head(lane) else {
            self.lanes.offer_again(lane);
            return Step::Again;
        };
        let known_failure = match (&head.row.defect, self.triage.refusal(now, &head.row.message.exchange)) {
            (Some(defect), _) => Some(Failure::new(Reason::Invalid, defect)),
            (None, refusal) => refusal.map(|error| Failure::new(Reason::Rejected, error)),
        };
        if let Some(failure) = known_failure {
            let queued = self.lanes.take_head(lane, true);
            self.fail(now, queued.row, failure, Caution::None);
            return Step::Again;
        }

        let caution = self.triage.caution(head);
        let route = if caution == Caution::None { Route::Main } else { Route::Side };
        if route == Route::Side && lane_is_busy {
            self.lanes.stall(lane);
            return Step::Again;
        }
        if route == Route::Side && turn == Route::Main {
            self.side_queue.push_back(lane);
            return Step::Again;
        }
        let fits = caution != Caution::OwnConnection && self.unconfirmed_bytes + head.bytes <= self.limits.window_bytes;
        if fits || self.unconfirmed.is_empty() {
            return Step::Send(lane, route);
        }
        match turn {
            Route::Main => self.lanes.keep_first(lane),
            Route::Side => self.side_queue.push_front(lane),
        }
        Step::Wait
    }

    fn is_isolating(&self) -> bool {
        self.on_side_channel.is_some_and(|id| self.unconfirmed[&id].0.row.caution == Caution::OwnConnection)
    }

    fn answered(&mut self, queued: &Queued) {
        self.main_goes_first = false;
        if self.triage.answered(queued) {
            self.reconsider_side_queue();
        }
    }

    fn reconsider_side_queue(&mut self) {
        while let Some(lane) = self.side_queue.pop_back() {
            self.lanes.keep_first(lane);
        }
    }

    fn confirm(&mut self, now: Micros, row: Box<Row>) {
        let has_failure_record = row.last_reason.is_some();
        if has_failure_record {
            self.timers.retry_succeeded();
        }
        if !self.draining {
            self.lanes.confirmed(&row);
        }
        self.ledger.confirmed(now, Mark { id: row.id, stamp: row.stamp, has_failure_record });
        self.settled.push(Settled { row, failure: None, is_dead: false });
    }

    fn resend(&mut self, queued: Queued) {
        let id = queued.row.id;
        if self.draining || !self.lanes.put_back(queued) {
            self.ledger.forget(id);
        }
    }

    fn fail(&mut self, now: Micros, row: Box<Row>, failure: Failure, caution: Caution) {
        if !self.draining {
            for held in self.lanes.failed(&row) {
                self.ledger.forget(held);
            }
        }
        let backoff = self.retry.backoff;
        // Silence is an outage of the queue. The row steps aside for others but is not charged.
        let (attempts, pause) = match failure.reason {
            Reason::Timeout if row.last_reason == Some(Reason::Timeout) => {
                (row.attempts, Some(backoff.after(u32::MAX, &mut self.random)))
            }
            Reason::Timeout => (row.attempts, Some(backoff.after(1, &mut self.random))),
            Reason::Invalid => (row.attempts + 1, None),
            _ => {
                let attempts = row.attempts + 1;
                (attempts, (attempts < self.retry.max_attempts).then(|| backoff.after(attempts, &mut self.random)))
            }
        };
        let record = FailureRecord {
            id: row.id,
            stamp: row.stamp,
            key: row.key,
            attempts,
            next_attempt_at: pause.map(|pause| self.database_time(now) + pause),
            caution,
            failure: failure.clone(),
            exchange: clipped(&row.message.exchange, 255),
            routing_key: clipped(&row.message.routing_key, 255),
        };
        self.ledger.failed(now, record);
        self.settled.push(Settled { row, failure: Some(failure), is_dead: pause.is_none() });
    }
}
