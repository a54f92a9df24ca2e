//! One outbox from its waking to its rest: tells it what happened, and does what it asks. It decides nothing.

use std::rc::Rc;

use anyhow::Result;

use super::{desk::Request, served::Served, streams::StreamLinks};
use crate::{
    message::{Micros, SECOND, Sender, duration, micros},
    outbox::{Action, Broker, Brokers, Ending, Event, LinkState, Outbox, Policy, Settled, share::Report},
    relay::{Note, Shared, TICK, link::Outlet, random_seed},
    stream,
    telemetry::{Job, LinkId},
};

const REPORTED_DESTINATIONS: usize = 20;

pub struct Shift {
    sender: Sender,
    pub served: Rc<Served>,
    pub outbox: Outbox,
    streams: StreamLinks,
    /// When to advance, unless it hears of something before.
    pub due_at: Micros,
    report_at: Micros,
    /// It was woken again when it was too late to call off its rest.
    pub is_wanted_again: bool,
}

/// What came of advancing.
#[derive(Default)]
pub struct Progress {
    pub has_settled: bool,
    pub ending: Option<Ending>,
}

impl Shift {
    pub fn start(now: Micros, sender: Sender, served: Rc<Served>, wakeups_work: bool, shared: &Shared) -> Result<Self> {
        let (settings, shape) = (&served.desk.settings, served.desk.shape());
        let policy = Policy::new(settings, shared.options.until_empty, shape.keys_are_indexed(), served.can_rest());
        let brokers = settings.brokers.iter().zip(&served.links).map(|(broker, &link)| Broker {
            exchanges: broker.exchanges.clone(),
            confirm_timeout: micros(broker.confirm_timeout),
            health: shared.links[link].health.clone(),
        });
        let own = settings.clone();
        let encoder = Box::new(move |row: &_, output: &mut _| stream::encode(row, own.main_broker(), output));
        let mut outbox =
            Outbox::new(now, policy, Brokers(brokers.collect()), &settings.streams.names, encoder, random_seed()?);
        served.memory.take().into_iter().for_each(|memory| outbox.remember(memory));
        let notes = shared.notes.clone();
        let tell = Rc::new(move |news| drop(notes.send(Note::ForShift(sender, Event::Stream(news)))));
        let streams = StreamLinks::new(settings.clone(), served.desk.reporter.clone(), tell);
        let mut shift = Self { sender, served, outbox, streams, due_at: now, report_at: now, is_wanted_again: false };
        shift.hear_of_wakeups(now, wakeups_work);
        Ok(shift)
    }

    pub fn hear(&mut self, now: Micros, event: Event) {
        self.outbox.handle(now, event);
        self.due_at = now;
    }

    pub fn hear_of_link(&mut self, now: Micros, link: LinkId, state: LinkState) {
        let served = self.served.clone();
        for (broker, _) in served.links.iter().enumerate().filter(|(_, own)| **own == link) {
            self.hear(now, Event::Link(broker, state));
        }
    }

    pub fn hear_of_wakeups(&mut self, now: Micros, work: bool) {
        self.hear(now, Event::WakeupsWork(work && self.served.can_be_notified()));
    }

    pub fn advance(&mut self, now: Micros, shared: &mut Shared) -> Progress {
        let (served, mut progress) = (self.served.clone(), Progress::default());
        let settings = &served.desk.settings;
        self.outbox
            .advance(now, &mut Outlet { links: &mut shared.links, own: &served.links, settings, sender: self.sender });
        while let Some(action) = self.outbox.next_action() {
            progress.has_settled |= matches!(action, Action::Tell(_) | Action::TellReplayed);
            progress.ending = progress.ending.or(self.carry_out(now, action, shared));
        }
        if now >= self.report_at {
            self.report_at = now + micros(TICK);
            self.write_on_board(now);
        }
        self.due_at = self.outbox.next_deadline(now).map_or(self.report_at, |at| at.min(self.report_at));
        progress
    }

    fn carry_out(&mut self, now: Micros, action: Action, shared: &mut Shared) -> Option<Ending> {
        let reporter = &self.served.desk.reporter;
        match action {
            Action::Read(read) => self.ask(Request::Read(read), shared),
            Action::Sweep(sweep) => self.ask(Request::Sweep(sweep), shared),
            Action::Write(write) => self.ask(Request::Write(write), shared),
            Action::Call(call) => self.ask(Request::Call(call, self.report(now).into()), shared),
            Action::Replay(step) => self.ask(Request::Replay(step), shared),
            Action::Numbers(step) => self.ask(Request::Numbers(step), shared),
            Action::Stream(order) => self.streams.carry_out(order),
            Action::TellDoubt(stream, doubt) => reporter.stream_in_doubt(&stream, doubt),
            Action::TellReplayed => shared.telemetry.metrics.replayed.inc(),
            Action::Hush => self.served.listener.hush(&self.served.desk.settings.database.schema),
            Action::Recall(broker, ids) => {
                shared.links[self.served.links[broker]].publisher.recall(now, self.sender, &ids)
            }
            Action::Serve(slots) => {
                self.served.serve(slots, self.outbox.partitions(now));
                self.report_at = now;
            }
            Action::Tell(settled) => self.record(now, settled, shared),
            Action::Exit(ending) => return Some(ending),
        }
        None
    }

    fn ask(&self, request: Request, shared: &mut Shared) {
        let (sender, desk) = (self.sender, self.served.desk.clone());
        shared.tasks.spawn_local(async move { Some(Note::ForShift(sender, desk.answer(request).await)) });
    }

    fn report(&self, now: Micros) -> Report {
        let shut = self.outbox.shut();
        Report {
            reach: self.outbox.reach(now),
            shut_count: shut.len(),
            shut: shut.into_iter().take(REPORTED_DESTINATIONS).cloned().collect(),
            resending: self.outbox.resending(),
            stopped_for: self.outbox.stopped_for().into(),
            ..self.served.desk.reporter.lease_report()
        }
    }

    fn record(&self, now: Micros, Settled { row, took, failure, is_dead }: Settled, shared: &Shared) {
        if let Some(traces) = &shared.traces {
            traces.record(&row, duration(took), failure.as_ref());
        }
        if let Some(failure) = failure {
            return self.served.desk.reporter.row_failed(&row, &failure, is_dead);
        }
        let (metrics, seconds) = (&shared.telemetry.metrics, |micros: Micros| micros.max(0) as f64 / SECOND as f64);
        metrics.published.inc();
        metrics.exchanges.published(&row.message.exchange);
        metrics.confirm_duration.observe(seconds(took));
        if let Some(due_since) = row.due_since {
            metrics.delivery_lag.observe(seconds(self.outbox.database_time(now).saturating_sub(due_since)));
        }
    }

    fn write_on_board(&self, now: Micros) {
        let reporter = &self.served.desk.reporter;
        if !self.outbox.a_stream_is_failing() {
            reporter.working(Job::Streams);
        }
        // What was shut when it went to rest still is.
        if !self.outbox.is_going_to_rest() {
            reporter.shut(&self.outbox.shut());
        }
        let (partitions, oldest) = (self.outbox.partitions(now), self.outbox.oldest_age(now).map(duration));
        reporter.change(|board| (board.partitions, board.oldest_in_memory) = (partitions, oldest));
    }
}
