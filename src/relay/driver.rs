//! The main loop: tells the outbox what happened, and does what it asks. It decides nothing.

use std::{future::poll_fn, sync::Arc};

use anyhow::Result;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Clock, Signals, TICK,
    inbox::Inbox,
    link::{Heard, Link, Outlet},
    streams::StreamLinks,
    workers::Workers,
};
use crate::{
    message::{Micros, SECOND, duration, micros},
    outbox::{Action, Ending, Event, Outbox, Settled, share::Report},
    telemetry::{Job, LinkId, Reporter, traces::Traces},
};

const REPORTED_DESTINATIONS: usize = 20;

pub struct Driver {
    pub outbox: Outbox,
    pub links: Vec<Link>,
    pub own: Vec<LinkId>,
    pub settings: Arc<crate::config::Settings>,
    pub streams: StreamLinks,
    pub workers: Workers,
    pub telemetry: Reporter,
    pub traces: Option<Traces>,
    pub clock: Clock,
}

impl Driver {
    pub async fn run(mut self, signals: &mut Signals, inbox: &mut Option<Inbox>) -> Result<Ending> {
        let mut alarm = std::pin::pin!(sleep_until(Instant::now()));
        let (mut events, mut tick_at, mut peak_unconfirmed) = (Vec::new(), 0, 0);
        loop {
            let now = self.clock.now();
            events.drain(..).for_each(|event| self.outbox.handle(now, event));
            self.outbox.advance(
                now,
                &mut Outlet { links: &mut self.links, own: &self.own, settings: &self.settings, sender: 0 },
            );
            while let Some(action) = self.outbox.next_action() {
                if let Some(ending) = self.carry_out(now, action) {
                    self.close().await;
                    return Ok(ending);
                }
            }
            self.telemetry.telemetry.metrics.unconfirmed.set(self.outbox.unconfirmed() as i64);
            self.telemetry.change(|board| board.partitions = self.outbox.partitions(now));
            peak_unconfirmed = self.outbox.unconfirmed().max(peak_unconfirmed);
            if now >= tick_at {
                self.tick(now, std::mem::take(&mut peak_unconfirmed));
                tick_at = now + micros(TICK);
            }

            let deadlines =
                self.links.iter().map(|link| link.publisher.next_deadline()).chain([self.outbox.next_deadline(now)]);
            alarm.as_mut().reset(self.clock.instant(deadlines.flatten().fold(tick_at, Micros::min)));
            let hearing = poll_fn(|context| {
                let mut heard = Vec::new();
                self.links.iter_mut().for_each(|link| link.poll(self.clock.now(), context, &mut heard));
                if heard.is_empty() { std::task::Poll::Pending } else { heard.into() }
            });
            tokio::select! {
                heard = hearing => events.extend(heard.into_iter().map(|heard| match heard {
                    Heard::ByOne(_, event) => event,
                    Heard::ByAll(link, state) => Event::Link(link, state),
                })),
                event = self.workers.next_event() => events.push(event?),
                news = self.streams.next_news() => events.push(Event::Stream(news)),
                Some(ended) = async { Some(inbox.as_mut()?.ended().await) } => {
                    inbox.take();
                    ended?;
                }
                () = &mut alarm => {}
                () = signals.next() => {
                    tracing::info!(unconfirmed = self.outbox.unconfirmed(), "stopping");
                    events.push(Event::Stop);
                    inbox.iter().for_each(Inbox::stop);
                }
            }
        }
    }

    fn carry_out(&mut self, now: Micros, action: Action) -> Option<Ending> {
        match action {
            Action::Read(read) => self.workers.read(read),
            Action::Sweep(sweep) => self.workers.sweep(sweep),
            Action::Write(write) => self.workers.write(write),
            Action::Call(call) => self.workers.call(call, self.report(now)),
            Action::Replay(step) => self.workers.replay(step),
            Action::Numbers(step) => self.workers.number(step),
            Action::Stream(order) => self.streams.carry_out(order),
            Action::TellDoubt(stream, doubt) => self.telemetry.stream_in_doubt(&stream, doubt),
            Action::TellReplayed => self.telemetry.telemetry.metrics.replayed.inc(),
            Action::Hush => self.workers.hush(),
            Action::Recall(broker, ids) => self.links[broker].publisher.recall(now, 0, &ids),
            Action::Serve(slots) => {
                let partitions = self.outbox.partitions(now);
                tracing::info!(partitions, "{}", if slots == 0 { "standing by" } else { "publishing" });
                self.workers.serve(slots);
            }
            Action::Tell(settled) => self.record(now, settled),
            Action::Exit(ending) => return Some(ending),
        }
        None
    }

    fn report(&self, now: Micros) -> Report {
        let shut = self.outbox.shut();
        Report {
            reach: self.outbox.reach(now),
            shut_count: shut.len(),
            shut: shut.into_iter().take(REPORTED_DESTINATIONS).cloned().collect(),
            resending: self.outbox.resending(),
            stopped_for: self.outbox.stopped_for().into(),
            ..self.telemetry.lease_report()
        }
    }

    fn record(&self, now: Micros, Settled { row, took, failure, is_dead }: Settled) {
        if let Some(traces) = &self.traces {
            traces.record(&row, duration(took), failure.as_ref());
        }
        if let Some(failure) = failure {
            return self.telemetry.row_failed(&row, &failure, is_dead);
        }
        let (metrics, seconds) =
            (&self.telemetry.telemetry.metrics, |micros: Micros| micros.max(0) as f64 / SECOND as f64);
        metrics.published.inc();
        metrics.exchanges.published(&row.message.exchange);
        metrics.confirm_duration.observe(seconds(took));
        if let Some(due_since) = row.due_since {
            metrics.delivery_lag.observe(seconds(self.outbox.database_time(now).saturating_sub(due_since)));
        }
    }

    fn tick(&self, now: Micros, peak_unconfirmed: usize) {
        let (oldest_in_memory, shut) = (self.outbox.oldest_age(now).map(duration), self.outbox.shut());
        if !self.outbox.a_stream_is_failing() {
            self.telemetry.working(Job::Streams);
        }
        self.telemetry.shut(&shut);
        self.telemetry.change(|board| board.oldest_in_memory = oldest_in_memory);
        self.telemetry.telemetry.tick(peak_unconfirmed);
    }

    async fn close(self) {
        let flush = async {
            if let Some(traces) = self.traces {
                traces.flush().await
            }
        };
        let _ = timeout(TICK, async {
            tokio::join!(
                futures_util::future::join_all(self.links.into_iter().map(|link| link.publisher.close())),
                flush
            )
        })
        .await;
    }
}
