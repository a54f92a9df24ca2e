//! Every decision about moving one outbox's rows, with no I/O and no clock.
//!
//! ```text
//! table ──▶ reader ──▶ window ──▶ sink        lease: who may do this now
//!   ▲                     │         │
//!   └────── settler ◀─────┴─────────┘
//! ```
//!
//! The table holds the truth, and all that is here can be thrown away and read again. This file only
//! passes events between the four machines, one that sends replays, and one that is the sink
//! for streams. The driver reports each `Event`, calls `advance`, carries
//! out each `Action`, and sleeps until `next_deadline`.

mod brokers;
mod ending;
mod events;
mod lease;
mod orders;
mod policy;
mod reader;
mod replays;
mod settler;
#[cfg(test)]
mod simulation;
pub mod sink;
pub mod streams;
mod window;

use std::collections::VecDeque;

pub use self::{
    brokers::{Broker, Brokers, LinkHealth, LinkState},
    ending::{Load, Memory, ONE_SHOT_PATIENCE},
    events::{Action, Ending, Event, Settled},
    lease::{Call, LEASE, Renewal, share},
    orders::{Orders, Pause},
    policy::Policy,
    reader::{
        BEFORE_ALL, Census, Choice, Found, Hint, Hints, Page, Producer, Read, Reply, Snapshot, Span, Standing, Sweep,
    },
    replays::{Owed, ReplayNumber, ReplayStep},
    settler::{Mark, Record, Write, Written},
};
use self::{
    lease::{Lease, Tenure},
    orders::PauseNumber,
    reader::{Finding, Reader},
    replays::Replays,
    settler::Settler,
    share::{FIRST_SLOT, Reach, Slots},
    sink::{Shared, Sink},
    streams::{Encoder, Fork, Streams},
    window::{Culprit, Effect, Wanted, Watched, Window},
};
use crate::message::{MAIN_BROKER, Micros, Outcome, Row, RowId, Shut};

pub struct Outbox {
    policy: Policy,
    reader: Reader,
    window: Window,
    settler: Settler,
    replays: Replays,
    streams: Streams,
    lease: Lease,
    tenure: Tenure,
    orders: Orders,
    stopped_for: Vec<PauseNumber>,
    brokers: Brokers,
    /// Whether the last renewal named other replicas, if it worked.
    has_company: Option<bool>,
    nothing_is_pending: bool,
    worked_at: Micros,
    ending: Ending,
    actions: VecDeque<Action>,
}

impl Outbox {
    pub fn new(now: Micros, policy: Policy, brokers: Brokers, streams: &[String], encoder: Encoder, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut outbox = Self {
            policy,
            reader: Reader::new(now, policy, random.u64(..)),
            window: Window::new(policy, random.u64(..)),
            settler: Settler::new(policy, random.u64(..)),
            lease: Lease::new(&policy, random.u64(..)),
            replays: Replays::new(policy, random.u64(..)),
            streams: Streams::new(policy, streams, encoder, random.fork()),
            tenure: Tenure::default(),
            orders: Orders::default(),
            stopped_for: Vec::new(),
            brokers,
            has_company: None,
            nothing_is_pending: false,
            worked_at: now,
            ending: Ending::Stopped,
            actions: VecDeque::new(),
        };
        outbox.follow_links(now);
        outbox
    }

    pub fn handle(&mut self, now: Micros, event: Event) {
        match event {
            Event::Read(reply) => self.take_reply(now, reply),
            Event::Swept(hints) => self.reader.swept(now, hints),
            Event::Written(Some(written)) => self.settler.written(now, self.reader.database_time(now), written),
            Event::Written(None) => self.settler.write_failed(now),
            Event::Renewed(renewal) => {
                self.has_company = renewal.as_ref().map(|renewal| renewal.roster.len() > 1);
                self.lease.answered(now, renewal.as_ref());
                if let Some(Renewal { roster, orders, .. }) = renewal {
                    self.streams.compare_with(roster.iter().filter(|replica| replica.id != self.lease.id()));
                    self.follow_orders(now, orders);
                }
                self.follow_lease(now);
                self.assign_replays();
            }
            Event::Replayed(mut owed) => {
                owed.iter_mut().flat_map(|owed| &mut owed.rows).for_each(|row| self.address(row));
                self.replays.stepped(now, self.tenure.server, owed);
            }
            Event::Numbers(answer) => self.streams.answered(now, answer),
            Event::Stream(news) => self.streams.hear(now, news),
            Event::Settled(id, outcome) => {
                let broker = self.window.flights().broker_of(id).or_else(|| self.replays.flights().broker_of(id));
                self.brokers.health(broker.expect("each publish has one outcome")).settled(&outcome);
                self.settle(now, id, outcome);
            }
            Event::Link(broker, state) => {
                self.brokers.health(broker).change(now, state);
                self.follow_links(now);
            }
            Event::SinkHasRoom => self.window.sink_has_room(),
            Event::Inserted => self.reader.wake(),
            Event::Noted => {
                self.reader.wake();
                self.reader.expect_changes();
            }
            Event::Changed => {
                self.reader.expect_changes();
                self.window.probe_soon(now);
                self.replays.try_now();
                self.lease.beat_now();
            }
            Event::WakeupsWork(work) => self.reader.set_wakeups(work),
            Event::Counted(pending) => self.nothing_is_pending = pending == 0,
            Event::Stop => self.lease.stop(now),
        }
        self.pass_on(now);
    }

    /// Publishes what may go, and queues the actions that are due.
    pub fn advance(&mut self, now: Micros, sink: &mut impl Sink) {
        self.end_one_shot(now);
        self.follow_lease(now);
        self.streams.advance(now, self.tenure, self.brokers.health(MAIN_BROKER).state() != LinkState::Down);
        self.pass_on(now);
        if self.brokers.up() != 0 {
            self.recall_silent(now, sink);
            // A row that a stream has already is settled at once, which frees the next of its lane.
            self.publish(now, sink);
            while self.pass_on(now) {
                self.publish(now, sink);
            }
        }
        self.actions.extend(self.streams.next_step(now, &self.orders, self.settler.progress()).map(Action::Numbers));
        while self.reader.has_appetite()
            && let Some(wanted) = self.window.next_wanted(now)
        {
            match wanted {
                Wanted::Lane(lane) => self.reader.look_at(lane),
                Wanted::Sweep => self.reader.look_everywhere(),
            }
        }
        let read = self.reader.next_read(now, self.window.is_laden(), || self.window.start_check());
        self.actions.extend(read.map(Action::Read));
        self.actions.extend(self.reader.take_hush().then_some(Action::Hush));
        self.actions.extend(self.reader.next_sweep(now).map(Action::Sweep));
        self.actions.extend(self.settler.next_write(now, self.lease.is_releasing()).map(Action::Write));

        self.actions.extend(self.replays.next_step(now).map(Action::Replay));

        self.report_stops();
        self.lease.set_working(now, self.works(now));
        let unsettled =
            || unsettled_slots(&self.window, &self.settler) | (FIRST_SLOT * Slots::from(self.replays.is_settling()));
        let call = self.lease.next_call(now, self.is_settled(), unsettled);
        self.actions.extend(call.map(Action::Call));
        if self.lease.has_left(now) {
            let is_clean = self.is_settled() || self.ending == Ending::GaveUp;
            self.actions.push_back(Action::Exit(if is_clean { self.ending } else { Ending::Unsettled }));
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to call `advance` again, if nothing is reported before.
    pub fn next_deadline(&self, now: Micros) -> Option<Micros> {
        let deadlines = [
            self.reader.next_deadline(now, self.window.is_laden()),
            self.window.flights().watch_at(),
            self.window.review_at().filter(|_| !self.settler.is_failing()),
            self.replays.flights().watch_at(),
            self.replays.step_due_at(),
            self.streams.next_deadline(),
            self.window.next_wanted_at().filter(|_| self.reader.has_appetite()),
            self.settler.write_due_at(self.lease.is_releasing()),
            self.lease.next_deadline(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn partitions(&self, now: Micros) -> usize {
        self.lease.partitions(now)
    }

    pub fn reach(&self, now: Micros) -> Reach {
        let mut reach = self.brokers.reach(now);
        reach.steady.extend(self.streams.steady(now));
        reach.lost.extend(self.streams.lost(now));
        reach
    }

    /// For long enough that another replica should try.
    pub fn has_lost_a_stream(&self, now: Micros) -> bool {
        self.streams.lost(now).next().is_some()
    }

    pub fn a_stream_is_failing(&self) -> bool {
        self.streams.is_failing()
    }

    pub fn unconfirmed(&self) -> usize {
        self.window.flights().len() + self.replays.flights().len()
    }

    pub fn shut(&self) -> Vec<&Shut> {
        if self.tenure.slots == 0 { Vec::new() } else { self.streams.shut().chain(self.window.shut()).collect() }
    }

    /// The rows that had failed before and may be at the broker, unknown to the table.
    pub fn resending(&self) -> Vec<RowId> {
        let unconfirmed = self.window.flights().rows().filter(|row| row.has_failed).map(|row| row.ticket.id);
        unconfirmed.chain(self.settler.unwritten_rows().filter(|row| row.2).map(|row| row.0)).collect()
    }

    pub fn stopped_for(&self) -> &[PauseNumber] {
        &self.stopped_for
    }

    /// How long the oldest row in memory has been due.
    pub fn oldest_age(&self, now: Micros) -> Option<Micros> {
        let oldest = self.window.rows().filter_map(|row| row.due_since).min()?;
        Some(self.database_time(now).saturating_sub(oldest).max(0))
    }

    pub fn database_time(&self, now: Micros) -> Micros {
        self.reader.database_time(now)
    }

    fn address(&self, row: &mut Row) {
        self.brokers.assign(row);
        if row.broker == MAIN_BROKER {
            self.streams.assign_track(row);
        }
    }

    fn follow_links(&mut self, now: Micros) {
        self.window.set_up(now, self.brokers.up());
        self.replays.set_up(now, self.brokers.up());
    }

    fn recall_silent(&mut self, now: Micros, sink: &impl Sink) {
        let is_up = |(_, broker): &(_, &Broker)| broker.health.state() == LinkState::Up;
        for (broker, &Broker { confirm_timeout, .. }) in self.brokers.0.iter().enumerate().filter(is_up) {
            let link = Watched { broker, confirm_timeout, is_shared: sink.is_shared(broker) };
            let mut silent = [self.window.watch(now, link), self.replays.watch(now, link)].concat();
            if !silent.is_empty() {
                self.streams.recall(now, &mut silent);
            }
            self.actions.extend((!silent.is_empty()).then_some(Action::Recall(broker, silent)));
        }
    }

    /// Live rows go first.
    fn publish(&mut self, now: Micros, queues: &mut impl Sink) {
        if self.settler.is_failing() {
            return;
        }
        let sink = &mut Fork { streams: &mut self.streams, queues };
        let (policy, unwritten) = (&self.policy, self.settler.unwritten() + self.replays.at_risk());
        let mut for_live = Shared::new(sink, self.window.flights(), self.replays.flights(), policy.window_rows, policy);
        self.window.publish(now, unwritten, &self.orders, &mut for_live);
        if self.replays.has_ready() {
            let max_rows = policy
                .window_rows
                .min((2 * policy.window_rows + self.replays.flights().len()).saturating_sub(unwritten));
            let mut for_replays = Shared::new(sink, self.replays.flights(), self.window.flights(), max_rows, policy);
            self.replays.publish(now, &self.orders, &mut for_replays);
        }
    }

    fn assign_replays(&mut self) {
        let is_ours = self.tenure.slots & FIRST_SLOT != 0 && !self.orders.pause_all();
        self.replays.follow(if is_ours { &self.orders.replays } else { &[] });
    }

    fn take_reply(&mut self, now: Micros, reply: Option<Reply>) {
        let Some(mut reply) = reply.filter(|reply| !reply.is_astray(self.tenure.server)) else {
            self.reader.doubt_ids();
            self.reader.read_failed(now);
            self.lease.beat_now();
            return self.restart(now);
        };
        if let Reply::Page(page) = &mut reply {
            for found in &mut page.rows {
                if let Standing::Due(row) = &mut found.standing {
                    self.address(row);
                }
            }
        }
        for finding in self.reader.read_finished(now, reply) {
            match finding {
                Finding::Due(row, checked_at) => self.window.admit(row, checked_at),
                Finding::Delivered { ticket, key, attempts, digest } => {
                    self.settler.delivered_before(now, ticket, key, attempts, digest)
                }
                Finding::Checked { asked, due, at } => self.window.checked(&asked, &due, at),
                Finding::Changed(lane) => self.window.distrust(lane),
                Finding::Lost => self.restart(now),
            }
        }
    }

    fn settle(&mut self, now: Micros, id: RowId, outcome: Outcome) {
        if self.replays.flights().broker_of(id).is_some() {
            self.window.sink_has_room();
            self.actions.extend(self.replays.settle(now, id, outcome).then_some(Action::TellReplayed));
        } else {
            self.window.settle(now, id, outcome);
        }
    }

    /// Returns whether the streams had settled any row.
    fn pass_on(&mut self, now: Micros) -> bool {
        let mut has_settled = false;
        while let Some(effect) = self.streams.next_effect() {
            match effect {
                streams::Effect::Settled(id, outcome) => {
                    has_settled = true;
                    self.settle(now, id, outcome);
                }
                streams::Effect::Ready => self.restart(now),
                streams::Effect::Order(order) => self.actions.push_back(Action::Stream(order)),
                streams::Effect::Doubt(stream, doubt) => self.actions.push_back(Action::TellDoubt(stream, doubt)),
            }
        }
        self.pass_on_from_window(now);
        has_settled
    }

    fn pass_on_from_window(&mut self, now: Micros) {
        while let Some(effect) = self.window.next_effect() {
            match effect {
                Effect::LeftQueue(lane, bytes) => self.reader.left_queue(lane, bytes),
                Effect::Dropped(id) => self.reader.forget(id),
                Effect::Cut(lane, until) => self.reader.cut(lane, until),
                Effect::Confirmed { row, digest, took } => {
                    if row.has_failed {
                        self.reader.retry_succeeded();
                    }
                    self.settler.confirmed(now, &row, digest);
                    self.actions.push_back(Action::Tell(Settled { row, took, failure: None, is_dead: false }));
                }
                Effect::Failed { row, failure, culprit, took } => {
                    match culprit {
                        Culprit::Destination => self.reader.forget(row.ticket.id),
                        Culprit::Row | Culprit::UnlistedDestination => self.reader.failed(row.ticket.id),
                    }
                    let is_dead =
                        self.settler.failed(now, self.reader.database_time(now), &row, failure.clone(), culprit);
                    self.actions.push_back(Action::Tell(Settled { row, took, failure: Some(failure), is_dead }));
                }
            }
        }
        self.settler.take_releases().for_each(|release| self.reader.release(release));
    }

    fn follow_lease(&mut self, now: Micros) {
        let (before, tenure) = (self.tenure, self.lease.tenure(now));
        if tenure != before {
            self.tenure = tenure;
            self.settler.move_to(tenure.server);
            self.reader.doubt_ids();
            self.restart(now);
            let is_news = tenure.slots != before.slots && !self.lease.is_stopping();
            self.actions.extend(is_news.then_some(Action::Serve(tenure.slots)));
        }
    }

    /// Nothing is kept of the rows that wait for a pause, so its end starts the scan afresh.
    fn follow_orders(&mut self, now: Micros, orders: Orders) {
        let before = std::mem::replace(&mut self.orders, orders);
        let is_lifted = |pause: &Pause| !self.orders.pauses.contains(pause);
        if before.pauses.iter().any(is_lifted) || before.pause_all() != self.orders.pause_all() {
            self.restart(now);
        }
    }

    /// Whoever paused is waiting for the news.
    fn report_stops(&mut self) {
        let has_stopped = |pause: &&Pause| match pause.exchange {
            None => self.is_settled(),
            Some(_) => !self
                .window
                .flights()
                .rows()
                .chain(self.replays.flights().rows())
                .any(|row| pause.covers(&row.message.exchange)),
        };
        let is_quiet = |pause: &&Pause| !self.streams.resending().any(|exchange| pause.covers(exchange));
        let stopped_for: Vec<_> =
            self.orders.pauses.iter().filter(has_stopped).filter(is_quiet).map(|pause| pause.number).collect();
        if std::mem::replace(&mut self.stopped_for, stopped_for) != self.stopped_for {
            self.lease.beat_now();
        }
    }

    fn restart(&mut self, now: Micros) {
        self.window.clear();
        self.streams.forget_waiting();
        self.pass_on_from_window(now);
        self.reader.restart(if self.orders.pause_all() { 0 } else { self.tenure.slots });
        self.replays.restart(self.tenure.server);
        self.assign_replays();
    }

    fn works(&self, now: Micros) -> bool {
        self.brokers.any_works(now) && !self.reader.is_failing() && !self.settler.is_failing()
    }

    fn is_settled(&self) -> bool {
        self.window.flights().len() + self.settler.unwritten() + self.replays.at_risk() == 0
    }
}

/// Marks that keep failing will not settle soon, and are no reason to keep the others waiting.
fn unsettled_slots(window: &Window, settler: &Settler) -> Slots {
    let lanes = window.flights().rows().map(Row::lane).chain(settler.unwritten_rows().map(|row| row.1));
    if settler.is_failing() { 0 } else { lanes.fold(0, |slots, lane| slots | share::slot_of(lane)) }
}
