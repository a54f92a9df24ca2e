//! The main loop: asks the pipeline what to do, does it, and tells it what happened.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use anyhow::{Result, anyhow, bail};
use tokio::{
    sync::{Mutex, Notify, mpsc, watch},
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};

use super::{
    Ending, ONE_SHOT_PATIENCE, Options, Signals, TICK, current_errors, duration,
    housekeeping::{Housekeeping, Scope},
    lease::{self, Grant, Intent},
    listener::Listener,
    micros,
    workers::{self, Dialler},
};
use crate::{
    amqp::{Answer, Link, LinkEvent},
    config::Settings,
    message::{Micros, Outcome, RowId},
    pipeline::{BEFORE_ALL, Backoff, Limits, Pipeline, Read, Reply, RetryPolicy, Settled, Timer, Write, share::Slots},
    postgres::{Store, Wakeups},
    telemetry::{Job, Telemetry, traces::Traces},
};

/// A link that comes back this fast is no reason to hand over.
const BROKER_GRACE: Duration = Duration::from_secs(2);
const POLL_INTERVAL_WITHOUT_WAKEUPS: Duration = Duration::from_millis(100);
const FAREWELL: Duration = Duration::from_secs(1);

pub enum Event {
    /// `None` if the read failed.
    Read(Option<Reply>),
    Written {
        write: Write,
        unmarked: Vec<RowId>,
    },
    WriteFailing,
    Granted(Grant),
    /// `None` while nothing is listening.
    Wakeups(Option<Wakeups>),
    Swept(Vec<(RowId, Timer)>),
    Counted {
        pending: u64,
    },
}

pub struct Driver {
    settings: Arc<Settings>,
    options: Options,
    telemetry: Arc<Telemetry>,
    traces: Option<Traces>,
    started: Instant,
    pipeline: Pipeline,

    link: Option<Link>,
    link_lost_at: Option<Instant>,
    events: mpsc::Receiver<Event>,
    reads: mpsc::Sender<Read>,
    writes: mpsc::Sender<Write>,
    intent: watch::Sender<Intent>,
    scope: watch::Sender<Scope>,
    inserted: Arc<Notify>,
    sweep_now: Arc<Notify>,
    lease: JoinHandle<()>,
    tasks: JoinSet<()>,

    grant: Option<Grant>,
    slots_in_use: Slots,
    release_slots_by: Instant,
    wakeups: Option<Wakeups>,
    is_write_failing: bool,
    nothing_is_pending: bool,
    stopping: Option<(Ending, Instant)>,
    next_tick: Instant,
    last_ready_at: Instant,
    peak_unconfirmed: usize,
}

impl Driver {
    pub fn start(
        settings: Arc<Settings>,
        options: Options,
        telemetry: Arc<Telemetry>,
        store: Store,
        started: Instant,
    ) -> Result<Self> {
        let (event_sender, events) = mpsc::channel(16);
        let (reads, read_queue) = mpsc::channel(1);
        let (writes, write_queue) = mpsc::channel(1);
        let intent = watch::Sender::new(Intent::default());
        let scope = watch::Sender::new(Scope { slots: 0, position: BEFORE_ALL });
        let [inserted, rows_changed, sweep_now] = [(); 3].map(|()| Arc::new(Notify::new()));

        let mut tasks = JoinSet::new();
        tasks.spawn(workers::writer(store.another(), write_queue, event_sender.clone(), telemetry.clone()));
        tasks.spawn(workers::reader(store.another(), read_queue, event_sender.clone(), telemetry.clone()));
        let housekeeping = Housekeeping {
            store: Mutex::new(store.another()),
            settings: settings.clone(),
            telemetry: telemetry.clone(),
            scope: scope.subscribe(),
            sweep_now: sweep_now.clone(),
            events: event_sender.clone(),
            until_empty: options.until_empty,
        };
        tasks.spawn_local(housekeeping.run());
        Listener {
            settings: settings.clone(),
            telemetry: telemetry.clone(),
            intents: intent.subscribe(),
            events: event_sender.clone(),
            inserted: inserted.clone(),
            rows_changed: rows_changed.clone(),
        }
        .spawn()?;
        let lease = tokio::spawn(lease::keep(store, intent.subscribe(), rows_changed, event_sender, telemetry.clone()));

        let (relay, retry) = (&settings.relay, &settings.retry);
        let limits = Limits::new(relay.max_unconfirmed, relay.max_unconfirmed_bytes, relay.pipelined);
        let backoff = Backoff { initial: micros(retry.initial_backoff), max: micros(retry.max_backoff) };
        let policy = RetryPolicy { backoff, max_attempts: retry.max_attempts };
        let poll_interval = micros(relay.poll_interval.min(POLL_INTERVAL_WITHOUT_WAKEUPS));
        Ok(Self {
            traces: settings.tracing.as_ref().map(|tracing| Traces::start(tracing, telemetry.clone())).transpose()?,
            pipeline: Pipeline::new(limits, policy, poll_interval, fastrand::u64(..)),
            settings,
            options,
            telemetry,
            started,
            link: None,
            link_lost_at: None,
            events,
            reads,
            writes,
            intent,
            scope,
            inserted,
            sweep_now,
            lease,
            tasks,
            grant: None,
            slots_in_use: 0,
            release_slots_by: started,
            wakeups: None,
            is_write_failing: false,
            nothing_is_pending: false,
            stopping: None,
            next_tick: started,
            last_ready_at: started,
            peak_unconfirmed: 0,
        })
    }

    pub async fn run(mut self, signals: &mut Signals, broker: &mut Dialler) -> Result<Ending> {
        let mut alarm = std::pin::pin!(sleep_until(self.started));
        loop {
            let now = Instant::now();
            self.follow_lease(now);
            self.publish(now);
            self.use_database(now);
            if now >= self.next_tick {
                self.tick(now)?;
            }
            if self.options.until_empty && self.stopping.is_none() && self.is_empty(now) {
                self.stop(Ending::Emptied);
                continue;
            }
            if self.stopping.as_ref().is_some_and(|(_, deadline)| self.pipeline.is_settled() || now >= *deadline) {
                return self.finish().await;
            }

            alarm.as_mut().reset(self.next_deadline());
            let is_connected = self.link.is_some();
            tokio::select! {
                event = poll_fn(|context| self.link.as_mut().map_or(Poll::Pending, |link| link.poll(context))) => {
                    self.on_link_event(event, broker);
                }
                link = broker.link(), if !is_connected => self.link = Some(link),
                Some(event) = self.events.recv() => self.on_event(event),
                () = self.inserted.notified() => self.pipeline.wake(),
                () = &mut alarm => {}
                () = signals.next() => self.stop(Ending::Signalled),
                Some(ended) = self.tasks.join_next() => bail!("a task ended early: {ended:?}"),
                ended = &mut self.lease => bail!("the lease task ended early: {ended:?}"),
            }
        }
    }

    fn clock(&self, now: Instant) -> Micros {
        micros(now - self.started)
    }

    /// Slots are given up only once their rows are settled, so a handover repeats nothing.
    fn follow_lease(&mut self, now: Instant) {
        let grant = self.grant.as_ref().filter(|grant| now < grant.until && self.stopping.is_none());
        let (granted, partitions) = grant.map_or((0, 0), |grant| (grant.slots, grant.partitions));
        let must_release = self.slots_in_use & !granted != 0;
        if must_release && self.pipeline.slots() != 0 {
            self.pipeline.restart(0);
            self.release_slots_by = now + self.settings.relay.shutdown_timeout;
        }
        if !must_release || self.pipeline.is_settled() || now >= self.release_slots_by {
            if self.slots_in_use != granted && self.stopping.is_none() {
                tracing::info!(partitions, "{}", if granted == 0 { "standing by" } else { "publishing" });
                self.telemetry.working(Job::Reading);
            }
            if self.pipeline.slots() != granted {
                self.pipeline.restart(granted);
            }
            self.slots_in_use = granted;
        }
        self.telemetry.metrics.partitions_owned.set(partitions as i64);

        let has_broker = self.link.is_some() || self.link_lost_at.is_some_and(|lost_at| now < lost_at + BROKER_GRACE);
        let intent = Intent { has_broker, in_use: self.slots_in_use, is_leaving: false };
        self.intent.send_if_modified(|current| std::mem::replace(current, intent) != intent);
        // The position moves all the time, and nobody needs waking for it.
        let scope = Scope { slots: self.pipeline.slots(), position: self.pipeline.position() };
        self.scope.send_if_modified(|current| std::mem::replace(current, scope).slots != scope.slots);
    }

    fn publish(&mut self, now: Instant) {
        let clock = self.clock(now);
        if let Some(link) = self.link.as_mut().filter(|link| link.is_ready() && !self.is_write_failing) {
            while let Some((row, route)) = self.pipeline.next_publish(clock) {
                if let Err(failure) = link.publish(row, route, now.into_std()) {
                    let id = row.id;
                    self.pipeline.settle(clock, id, Outcome::Failed(failure));
                }
            }
            self.record_settled(clock, Duration::ZERO);
        }
        self.telemetry.metrics.unconfirmed.set(self.pipeline.unconfirmed() as i64);
        self.peak_unconfirmed = self.peak_unconfirmed.max(self.pipeline.unconfirmed());
    }

    fn use_database(&mut self, now: Instant) {
        let clock = self.clock(now);
        // The pipeline asks for one read and one write at a time, so there is always room.
        if let Some(read) = self.pipeline.next_read(clock) {
            let _ = self.reads.try_send(read);
        }
        if let Some(write) = self.pipeline.next_write(clock) {
            let _ = self.writes.try_send(write);
        }
        if self.pipeline.take_sweep_request() {
            self.sweep_now.notify_one();
        }
    }

    fn on_link_event(&mut self, event: LinkEvent, broker: &mut Dialler) {
        match event {
            LinkEvent::Ready => {}
            LinkEvent::Answers(answers) => self.settle(answers),
            LinkEvent::Blocked(reason) => {
                match &reason {
                    Some(reason) => tracing::warn!(reason, "the broker is blocking publishers"),
                    None => tracing::info!("the broker is taking publishes again"),
                }
                self.show_blocked(reason);
            }
            LinkEvent::Lost { error, answers } => {
                self.telemetry.failing(Job::Broker, &anyhow!("lost the broker: {error}"));
                self.show_blocked(None);
                self.link = None;
                self.link_lost_at = Some(Instant::now());
                self.settle(answers);
                broker.redial();
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        let now = Instant::now();
        let clock = self.clock(now);
        match event {
            Event::Read(Some(reply)) => self.pipeline.read_finished(clock, reply),
            Event::Read(None) => self.pipeline.read_failed(),
            Event::Written { write, unmarked } => {
                self.is_write_failing = false;
                self.pipeline.written(clock, write, &unmarked);
            }
            Event::WriteFailing => self.is_write_failing = true,
            Event::Granted(grant) => {
                // After a lapse, another replica may have published what is queued here.
                if self.grant.as_ref().is_some_and(|old| old.epoch != grant.epoch || now >= old.until) {
                    self.pipeline.restart(self.pipeline.slots());
                }
                self.grant = Some(grant);
            }
            Event::Wakeups(wakeups) => self.follow_wakeups(wakeups),
            Event::Swept(timers) => timers.into_iter().for_each(|(id, timer)| self.pipeline.swept(clock, id, timer)),
            Event::Counted { pending } => self.nothing_is_pending = pending == 0,
        }
    }

    fn follow_wakeups(&mut self, wakeups: Option<Wakeups>) {
        if std::mem::replace(&mut self.wakeups, wakeups) == wakeups {
            return;
        }
        let explanation = wakeups.map(Wakeups::explanation);
        self.telemetry.board().wakeups = explanation;
        let mut interval = self.settings.relay.poll_interval;
        if wakeups != Some(Wakeups::Working) {
            interval = interval.min(POLL_INTERVAL_WITHOUT_WAKEUPS);
        }
        if let Some(explanation) = explanation.filter(|explanation| self.telemetry.should_log(explanation)) {
            tracing::info!(poll_interval = ?interval, "{explanation}");
        }
        self.pipeline.set_poll_interval(micros(interval));
    }

    fn settle(&mut self, answers: Vec<Answer>) {
        let now = Instant::now();
        let clock = self.clock(now);
        for Answer { id, outcome, sent_at } in answers {
            self.pipeline.settle(clock, id, outcome);
            self.record_settled(clock, now.into_std() - sent_at);
        }
    }

    fn record_settled(&mut self, clock: Micros, took: Duration) {
        let (metrics, database_time) = (&self.telemetry.metrics, self.pipeline.database_time(clock));
        for Settled { row, failure, is_dead } in self.pipeline.drain_settled() {
            if let Some(traces) = &self.traces {
                traces.record(&row, took, failure.as_ref());
            }
            if let Some(failure) = failure {
                self.telemetry.row_failed(&row, failure.reason, &failure.error, is_dead);
                continue;
            }
            metrics.published.inc();
            metrics.confirm_duration.observe(took.as_secs_f64());
            if let Some(due_since) = row.due_since {
                metrics.delivery_lag.observe(duration(database_time.saturating_sub(due_since)).as_secs_f64());
            }
        }
    }

    fn show_blocked(&self, reason: Option<String>) {
        self.telemetry.metrics.broker_blocked.set(reason.is_some().into());
        self.telemetry.board().blocked_reason = reason;
    }

    fn tick(&mut self, now: Instant) -> Result<()> {
        self.next_tick = now + TICK;
        let oldest = self.pipeline.oldest_age(self.clock(now)).map(duration);
        self.telemetry.tick(now - self.started, std::mem::take(&mut self.peak_unconfirmed), oldest);
        if self.telemetry.is_ready() {
            self.last_ready_at = now;
        } else if self.options.until_empty && now > self.last_ready_at + ONE_SHOT_PATIENCE {
            bail!(current_errors(&self.telemetry));
        }
        Ok(())
    }

    fn next_deadline(&self) -> Instant {
        let pipeline = self.pipeline.next_deadline().map(|deadline| self.started + duration(deadline));
        let link = self.link.as_ref().and_then(Link::deadline).map(Instant::from_std);
        let stop = self.stopping.as_ref().map(|(_, deadline)| *deadline);
        [pipeline, link, stop].into_iter().flatten().fold(self.next_tick, Instant::min)
    }

    /// Rows that other replicas own can be seen only in the counts.
    fn is_empty(&self, now: Instant) -> bool {
        let is_idle = self.pipeline.is_idle(self.clock(now));
        match self.pipeline.slots() {
            Slots::MAX => is_idle,
            0 => self.nothing_is_pending && self.telemetry.board().replicas.len() > 1,
            _ => self.nothing_is_pending && is_idle,
        }
    }

    /// A second signal ends the wait.
    fn stop(&mut self, ending: Ending) {
        let patience = if self.stopping.is_some() { Duration::ZERO } else { self.settings.relay.shutdown_timeout };
        tracing::info!(unconfirmed = self.pipeline.unconfirmed(), "stopping");
        self.stopping = Some((ending, Instant::now() + patience));
    }

    async fn finish(self) -> Result<Ending> {
        self.intent.send_modify(|intent| intent.is_leaving = true);
        drop(self.events);
        let close = async {
            if let Some(link) = self.link {
                link.close().await
            }
        };
        let flush = async {
            if let Some(traces) = self.traces {
                traces.flush().await
            }
        };
        let _ = timeout(FAREWELL, async { tokio::join!(self.lease, close, flush) }).await;
        if !self.pipeline.is_settled() {
            bail!("stopped before every publish was confirmed and marked; those rows will be sent again");
        }
        tracing::info!(published = self.telemetry.metrics.published.get(), "stopped");
        Ok(self.stopping.map_or(Ending::Signalled, |(ending, _)| ending))
    }
}
