//! One stream, or one partition of a super stream: from dialling it to publishing under a new writer.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::{
    Effect, Outputs,
    request::{Closed, DialId, Doubt, Encoder, Messages, Number, Numbered, Opened, Order, Step},
    writer::Writer,
};
use crate::{
    backoff::retry_pause,
    message::{MILLISECOND, Micros, Outcome, Row, RowId, Version},
    outbox::{Page, Policy, Standing, lease::Tenure},
};

/// Promise 6 allows a second.
const FRESH: Micros = 980 * MILLISECOND;

enum State {
    Resting {
        until: Micros,
    },
    Dialling,
    ToOpen,
    Asking(Vec<Closed>),
    /// Sending what earlier writers had numbered. These of its numbers are unconfirmed.
    Finishing {
        unconfirmed: FxHashSet<Number>,
        since: Micros,
    },
    Ready,
}

pub struct Target {
    pub stream: String,
    /// Changes with each attempt.
    pub link: DialId,
    pub writer: Writer,
    state: State,
    tenure: Tenure,
    max_message_bytes: usize,
    owed: VecDeque<Numbered>,
    /// Rows that are in the stream under an earlier writer's number, and only need their marks.
    stored: FxHashSet<(RowId, Version)>,
    cuts: Vec<(String, Number)>,
    fetch_rows: usize,
    failures: u32,
}

impl Target {
    pub fn new(stream: String) -> Self {
        Self {
            stream,
            link: 0,
            writer: Writer::new(String::new()),
            state: State::Resting { until: 0 },
            tenure: Tenure::default(),
            max_message_bytes: 0,
            owed: VecDeque::new(),
            stored: FxHashSet::default(),
            cuts: Vec::new(),
            fetch_rows: usize::MAX,
            failures: 0,
        }
    }

    pub fn is_ready(&self, tenure: Tenure) -> bool {
        matches!(self.state, State::Ready) && self.tenure == tenure
    }

    /// One failure is a leader change, or some such thing that passes at once.
    pub fn is_failing(&self) -> bool {
        self.failures > 1 && !matches!(self.state, State::Ready)
    }

    pub fn is_resending(&self) -> bool {
        matches!(&self.state, State::Finishing { unconfirmed, .. } if !unconfirmed.is_empty())
    }

    pub fn next_deadline(&self, tenure: Tenure, policy: &Policy) -> Option<Micros> {
        match self.state {
            State::Resting { until } => (tenure.slots != 0).then_some(until),
            State::Finishing { since, .. } if self.is_resending() => Some(since + policy.confirm_timeout),
            _ => None,
        }
    }

    pub fn advance(&mut self, now: Micros, tenure: Tenure, policy: &Policy, outputs: &mut Outputs) {
        let is_resting = matches!(self.state, State::Resting { .. });
        if !is_resting && self.tenure != tenure && self.writer.unconfirmed().next().is_none() {
            self.failures = 0;
            self.give_up(now, outputs);
        }
        match self.next_deadline(tenure, policy).filter(|&at| at <= now).map(|_| &self.state) {
            None => {}
            Some(State::Resting { .. }) => {
                (self.state, self.tenure, self.link) = (State::Dialling, tenure, outputs.random.u64(..));
                outputs.order(Order::Dial { link: self.link, stream: self.stream.clone() });
            }
            Some(_) => self.give_up(now, outputs),
        }
    }

    /// Nothing is known of what was under way. The table's record of the numbers says what to send again.
    pub fn give_up(&mut self, now: Micros, outputs: &mut Outputs) {
        let writer = std::mem::replace(&mut self.writer, Writer::new(String::new()));
        outputs.effects.extend(writer.unconfirmed().map(|id| Effect::Settled(id, Outcome::LinkFault)));
        outputs.order(Order::HangUp(std::mem::take(&mut self.link)));
        let pause = retry_pause(self.failures, &mut outputs.random);
        (self.state, self.failures) = (State::Resting { until: now + pause }, self.failures + 1);
    }

    pub fn up(&mut self, max_message_bytes: usize) {
        (self.state, self.max_message_bytes) = (State::ToOpen, max_message_bytes);
    }

    pub fn down(&mut self, now: Micros, may_have_gap: bool, outputs: &mut Outputs) {
        if may_have_gap {
            let writer = self.owed.front().map_or(&self.writer.name, |owed| &owed.writer);
            self.distrust(writer.clone(), outputs);
        }
        self.give_up(now, outputs);
    }

    pub fn wants_step(&self, is_paused: bool) -> bool {
        match self.state {
            State::ToOpen => true,
            State::Finishing { .. } => !(self.is_resending() || is_paused),
            _ => false,
        }
    }

    pub fn step(&mut self, policy: &Policy, outputs: &mut Outputs) -> Step {
        if let State::ToOpen = self.state {
            // A name is never used again, so no restore or failover can make a number be given twice.
            self.writer = Writer::new(format!("outbox-relay-{:032x}", outputs.random.u128(..)));
            let (stream, writer, cuts) = (self.stream.clone(), self.writer.name.clone(), self.cuts.clone());
            return Step::Open { server: self.tenure.server, stream, writer, slots: self.tenure.slots, cuts };
        }
        let of_one_writer = self.owed.iter().take_while(|owed| owed.writer == self.owed[0].writer);
        let ids = of_one_writer.take(self.fetch_rows.min(policy.page_rows)).map(|owed| owed.id).collect();
        Step::Fetch { ids, max_bytes: policy.page_bytes() }
    }

    pub fn opened(&mut self, Opened { mut closed, owed, has_new_history }: Opened, outputs: &mut Outputs) {
        self.cuts.clear();
        self.owed = owed.into();
        if has_new_history {
            outputs.effects.push_back(Effect::Doubt(self.stream.clone(), Doubt::NewHistory));
            closed.clear();
        }
        // Whoever closed the others has compared them with the stream.
        for owed in self.owed.iter().filter(|owed| !owed.is_sound) {
            if !closed.iter().any(|closed| closed.writer == owed.writer) {
                closed.push(Closed { writer: owed.writer.clone(), last: Number::MAX, settled: 0 });
            }
        }
        outputs.order(Order::Ask {
            link: self.link,
            writers: closed.iter().map(|closed| closed.writer.clone()).collect(),
        });
        self.state = State::Asking(closed);
    }

    /// A sequence counts writes that are not yet safe, so it settles no row. It does show which numbers the
    /// leader at the other end of this link has, and leaving those out passes over nothing.
    pub fn sequences(&mut self, now: Micros, last: &[Option<Number>], outputs: &mut Outputs) {
        let State::Asking(closed) = std::mem::replace(&mut self.state, State::ToOpen) else { return };
        for (closed, &last) in closed.into_iter().zip(last) {
            let is_in_the_way =
                |owed: &&Numbered| owed.writer == closed.writer && !owed.is_sound && Some(owed.number) > last;
            let changed = self.owed.iter().find(is_in_the_way).map(|owed| owed.number);
            let (cut_at, doubt) = match last {
                Some(last) if last > closed.last => (Some(0), Some(Doubt::StreamIsAhead)),
                Some(last) => (changed, (last < closed.settled).then_some(Doubt::StreamIsBehind)),
                None => (changed, changed.map(|_| Doubt::Changed)),
            };
            self.cuts.extend(cut_at.map(|first| (closed.writer, first)));
            outputs.effects.extend(doubt.map(|doubt| Effect::Doubt(self.stream.clone(), doubt)));
        }
        if self.cuts.is_empty() {
            self.owed.retain(|owed| owed.is_sound);
            self.stored = self.owed.iter().map(|owed| (owed.id, owed.version)).collect();
            self.go_on_finishing(now, outputs);
        }
    }

    pub fn fetched(&mut self, now: Micros, asked_at: Micros, page: Page, encoder: &Encoder, outputs: &mut Outputs) {
        if now - asked_at > FRESH {
            return self.fetch_rows = page.rows.len().div_ceil(2).max(1);
        }
        let (writer, mut messages) = (self.owed[0].writer.clone(), Messages::default());
        for (found, owed) in page.rows.iter().zip(&self.owed) {
            let is_same = (found.ticket.server, found.ticket.id, found.ticket.version)
                == (self.tenure.server, owed.id, owed.version);
            let Standing::Due(row) = &found.standing else { break };
            if !is_same {
                break;
            }
            if messages.add(owed.number, row, encoder, self.max_message_bytes).is_err() {
                self.distrust(writer.clone(), outputs);
                break;
            }
        }
        // The row has changed since, or an open transaction may be cancelling it.
        if messages.ends.is_empty() || !self.cuts.is_empty() {
            return self.give_up(now, outputs);
        }
        self.state = State::Finishing { unconfirmed: messages.ends.iter().map(|end| end.0).collect(), since: now };
        outputs.order(Order::Send { link: self.link, writer, messages });
    }

    pub fn take(
        &mut self,
        row: &Row,
        checked_at: Micros,
        encoder: &Encoder,
        outputs: &mut Outputs,
    ) -> Result<(), String> {
        if !self.stored.is_empty() && self.stored.remove(&(row.ticket.id, row.ticket.version)) {
            outputs.effects.push_back(Effect::Settled(row.ticket.id, Outcome::Confirmed));
            return Ok(());
        }
        self.writer.take(row, checked_at, encoder, self.max_message_bytes)
    }

    pub fn numbered(&mut self, now: Micros, still_open: &[String], outputs: &mut Outputs) {
        match self.writer.numbered().filter(|_| still_open.contains(&self.writer.name)) {
            Some((messages, checked_at)) if now - checked_at <= FRESH => {
                outputs.order(Order::Send { link: self.link, writer: self.writer.name.clone(), messages });
            }
            _ => self.give_up(now, outputs),
        }
    }

    pub fn confirmed(&mut self, now: Micros, numbers: &[Number], outputs: &mut Outputs) {
        let State::Finishing { unconfirmed, .. } = &mut self.state else {
            self.failures = 0;
            let ids = numbers.iter().filter_map(|&number| self.writer.confirm(number));
            return outputs.effects.extend(ids.map(|id| Effect::Settled(id, Outcome::Confirmed)));
        };
        // Confirms may come in any order, so it is their count that says how far it has got.
        let count = numbers.iter().filter(|number| unconfirmed.remove(number)).count();
        self.owed.drain(..count);
        if count > 0 && unconfirmed.is_empty() {
            self.go_on_finishing(now, outputs);
        }
    }

    fn go_on_finishing(&mut self, now: Micros, outputs: &mut Outputs) {
        self.state = State::Finishing { unconfirmed: FxHashSet::default(), since: now };
        if self.owed.is_empty() {
            (self.state, self.fetch_rows) = (State::Ready, usize::MAX);
            outputs.effects.push_back(Effect::Ready);
        }
    }

    /// Its rows will go under new numbers. That may repeat them, where the old numbers could lose them.
    fn distrust(&mut self, writer: String, outputs: &mut Outputs) {
        self.cuts.push((writer, 0));
        outputs.effects.push_back(Effect::Doubt(self.stream.clone(), Doubt::Unsendable));
    }
}
