//! Drives one queue's intake: one loop owns it and the consumer, and the database's work goes on beside that.

use std::{cell::RefCell, future::pending, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    amqp::{Consumer, Incoming, declare_topology, next_token},
    config::Settings,
    inbox::{Action, Event, Finding, Intake, Limits, MAX_FRUITLESS, Request},
    message::micros,
    outbox::BEFORE_ALL,
    postgres::Store,
    relay::{Clock, outbox::housekeeping::EXACTLY_COUNTED_ROWS},
    telemetry::{InboxJob, Telemetry},
};

const PREFETCH: u16 = 2000;
const BATCH_BYTES: usize = 2 << 20;
/// After this, another consumer is there to stay, and is no replica whose messages are about to come back.
const PATIENCE_WITH_OTHERS: Duration = Duration::from_secs(15);
/// The broker drops a connection that has gone silent within this time.
const DROP_TIME: Duration = Duration::from_millis(3500);
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const NUDGE_INTERVAL: Duration = Duration::from_secs(1);

pub struct QueueDriver {
    queue: String,
    /// For logs and metrics.
    label: String,
    settings: Arc<Settings>,
    telemetry: Arc<Telemetry>,
    store: Mutex<Store>,
    is_owner: watch::Sender<bool>,
    /// The unprocessed rows as last counted, and those stored since. `None` until they are counted.
    backlog: RefCell<Option<u64>>,
    wants_count: Notify,
    has_counted: Notify,
}

impl QueueDriver {
    /// `store` is of this queue's rows.
    pub fn new(queue: String, store: Store, telemetry: Arc<Telemetry>) -> Self {
        let (backlog, wants_count, has_counted) = Default::default();
        let (settings, is_owner) = (store.settings.clone(), watch::Sender::new(false));
        Self {
            label: settings.queue_label(&queue),
            queue,
            settings,
            telemetry,
            store: store.into(),
            is_owner,
            backlog,
            wants_count,
            has_counted,
        }
    }

    /// Each change of `stop` is a signal.
    pub async fn run(&self, clock: Clock, seed: u64, stop: watch::Receiver<()>) {
        tokio::select! {
            () = self.drive(clock, seed, stop) => {}
            _ = async { tokio::join!(self.keep_counting(), self.keep_nudging(), self.keep_tidying()) } => {}
        }
    }

    async fn drive(&self, clock: Clock, seed: u64, mut stop: watch::Receiver<()>) {
        let shutdown_timeout = micros(self.settings.relay.shutdown_timeout);
        let mut intake = Intake::new(Limits { prefetch: PREFETCH, batch_bytes: BATCH_BYTES, shutdown_timeout }, seed);
        let (mut consumer, mut events, mut turn, mut is_full) = (None::<Consumer>, Vec::new(), 0, true);
        let (mut asking, mut connecting, mut token): (
            LocalBoxFuture<'_, _>,
            LocalBoxFuture<'_, _>,
            LocalBoxFuture<'_, String>,
        ) = (pending().boxed_local(), pending().boxed_local(), pending().boxed_local());
        loop {
            let now = clock.now();
            is_full = self.is_full(is_full);
            events.drain(..).chain([Event::Full(is_full)]).for_each(|event| intake.handle(now, event));
            intake.advance(now);
            self.report(&intake, is_full);
            while let Some(action) = intake.next_action() {
                match (action, &mut consumer) {
                    (Action::Ask(request), _) => asking = self.answer(request).boxed_local(),
                    (Action::Connect { is_stream, has_lost_deliveries }, _) => {
                        connecting = self.connect(turn, is_stream, has_lost_deliveries).boxed_local();
                        turn += 1;
                    }
                    (Action::Consume { prefetch, from }, Some(consumer)) => {
                        let subscribed = consumer.consume(prefetch, from).await;
                        let was_refused = matches!(subscribed, Ok(Err(_)));
                        let outcome =
                            self.telemetry.inbox_report(&self.label, InboxJob::Consuming, subscribed.flatten());
                        events.extend(outcome.is_none().then_some(Event::Disconnected { was_refused }));
                    }
                    (Action::Cancel, Some(consumer)) => consumer.cancel(),
                    (Action::AckThrough(tag), Some(consumer)) => consumer.ack_through(tag),
                    (Action::Disconnect { is_clean }, consumer) => {
                        (connecting, token) = (pending().boxed_local(), pending().boxed_local());
                        if let Some(consumer) = consumer.take().filter(|_| is_clean) {
                            consumer.close().await;
                        }
                    }
                    (Action::Tell(Finding::Gap), _) => {
                        tracing::error!(
                            queue = self.label,
                            "the stream's retention has removed messages that were not read"
                        );
                    }
                    (Action::Tell(_), _) => {
                        tracing::warn!(queue = self.label, "the stream was made anew, and is read from its start")
                    }
                    (Action::Exit, _) => return,
                    (_, None) => {}
                }
            }
            if !events.is_empty() {
                continue;
            }
            let receiving = async {
                let take = |incoming| match incoming {
                    Incoming::Delivery(delivery) => events.push(Event::Delivered(delivery)),
                    Incoming::Cancelled => events.push(Event::Cancelled),
                };
                match &mut consumer {
                    Some(consumer) => consumer.receive(intake.may_read(), take).await,
                    None => pending().await,
                }
            };
            let alarm = sleep_until(
                intake.next_deadline(now).map_or_else(|| Instant::now() + NUDGE_INTERVAL, |at| clock.instant(at)),
            );
            let failure = tokio::select! {
                received = receiving => received.err(),
                event = &mut asking => {
                    asking = pending().boxed_local();
                    events.push(event);
                    None
                }
                connected = &mut connecting => {
                    connecting = pending().boxed_local();
                    connected.map(|connected| {
                        token = next_token(self.settings.main_broker(), connected.password.clone()).boxed_local();
                        consumer = Some(connected);
                        events.push(Event::Connected);
                    }).err()
                }
                fresh = &mut token => {
                    consumer.iter_mut().for_each(|consumer| consumer.renew_token(&fresh));
                    token = next_token(self.settings.main_broker(), fresh).boxed_local();
                    None
                }
                Ok(()) = stop.changed() => {
                    events.push(Event::Stop);
                    None
                }
                () = self.has_counted.notified() => None,
                () = alarm => None,
            };
            if let Some(error) = failure {
                self.telemetry.inbox_report::<()>(&self.label, InboxJob::Consuming, Err(error));
                events.push(Event::Disconnected { was_refused: false });
            }
        }
    }

    /// Whatever an earlier consumer had must be back in the queue first, or this one would overtake it.
    async fn connect(&self, turn: usize, is_stream: bool, has_lost_deliveries: bool) -> Result<Consumer> {
        let (broker, name, began) = (self.settings.main_broker(), &self.settings.relay.name, Instant::now());
        if self.settings.acts_on_inbox {
            self.telemetry.log_refusals(&declare_topology(broker, name, turn).await?);
        }
        let mut consumer = Consumer::open(broker, name, turn, &self.queue).await?;
        while match consumer.other_consumers().await? {
            _ if is_stream => false,
            Some(others) => others > 0 && began.elapsed() < PATIENCE_WITH_OTHERS,
            None => has_lost_deliveries && began.elapsed() < DROP_TIME,
        } {
            sleep(Duration::from_millis(100)).await;
        }
        if began.elapsed() >= PATIENCE_WITH_OTHERS && self.telemetry.should_log("another consumer") {
            tracing::warn!(
                queue = self.label,
                "another consumer shares the queue; unless it is a stream, the inbox gets only a part of it"
            );
        }
        Ok(consumer)
    }

    async fn answer(&self, request: Request) -> Event {
        let (mut store, queue) = (self.store.lock().await, &self.queue);
        match request {
            Request::Renew(claim) => {
                let renewal =
                    store.renew_queue(queue, claim, self.telemetry.inbox_problem(&self.label).as_deref()).await;
                Event::Renewed(self.telemetry.inbox_report(&self.label, InboxJob::Leasing, renewal))
            }
            Request::Store { owner, number, bookmark, deliveries } => {
                let stored = store.store(queue, owner, number, bookmark, &deliveries).await;
                let stored = self.telemetry.inbox_report(&self.label, InboxJob::Storing, stored);
                if let Some(rows) = stored.flatten() {
                    self.telemetry.metrics.inbox.stored(&self.label, rows, deliveries.len() as u64 - rows);
                    self.backlog.borrow_mut().iter_mut().for_each(|backlog| *backlog += rows);
                    // If this fails, the next nudge does as well.
                    let _ = store.wake_workers(queue).await;
                }
                Event::Stored(stored.map(|rows| rows.is_some()), deliveries)
            }
        }
    }

    /// Once full, it waits for a tenth of the room.
    fn is_full(&self, was_full: bool) -> bool {
        let most = self.settings.inbox.max_backlog;
        let is_full =
            self.backlog.borrow().is_none_or(|backlog| backlog >= if was_full { most - most / 10 } else { most });
        if is_full {
            self.wants_count.notify_one();
        }
        is_full
    }

    fn report(&self, intake: &Intake, is_full: bool) {
        if self
            .is_owner
            .send_if_modified(|is_owner| std::mem::replace(is_owner, intake.is_owner()) != intake.is_owner())
        {
            tracing::info!(
                queue = self.label,
                "{}",
                if intake.is_owner() { "taking the queue" } else { "standing by for the queue" }
            );
            self.backlog.take();
        }
        let hindrance = if intake.is_halted() {
            Some(format!(
                "{MAX_FRUITLESS} subscriptions in a row ended before a row was stored, and more would make the queue drop \
                 a message; mend the cause, then run `outbox-relay resume --inbox`"
            ))
        } else {
            let most = self.settings.inbox.max_backlog;
            (is_full && self.backlog.borrow().is_some()).then(|| {
                format!("the inbox has inbox.max_backlog ({most}) unprocessed rows, so the rest wait in the queue")
            })
        };
        self.telemetry.intake(&self.label, intake.is_owner(), intake.is_taking(), hindrance);
    }

    async fn keep_counting(&self) {
        while self.is_ours().await {
            let mut store = self.store.lock().await;
            let started = Instant::now();
            let counted = store.survey_queues(Some(&self.queue), EXACTLY_COUNTED_ROWS).await;
            if let Some(report) = self
                .telemetry
                .inbox_report(&self.label, InboxJob::Counting, counted)
                .and_then(|mut reports| reports.pop())
            {
                self.backlog.replace(Some(report.backlog()));
                self.telemetry.queue_surveyed(&self.label, report);
                self.has_counted.notify_one();
            }
            drop(store);
            let took = started.elapsed();
            sleep((took * 10).max(Duration::from_millis(100))).await;
            let _ = tokio::time::timeout(SURVEY_INTERVAL.max(took * 40), self.wants_count.notified()).await;
        }
    }

    async fn keep_nudging(&self) {
        while self.is_ours().await {
            let nudged = self.store.lock().await.nudge_workers(&self.queue).await;
            self.telemetry.inbox_report(&self.label, InboxJob::Waking, nudged);
            sleep(NUDGE_INTERVAL).await;
        }
    }

    async fn keep_tidying(&self) {
        while self.is_ours().await {
            let started = Instant::now();
            self.telemetry.inbox_report(&self.label, InboxJob::Tidying, self.tidy().await);
            sleep(self.settings.relay.sweep_interval.max(started.elapsed())).await;
        }
    }

    async fn tidy(&self) -> Result<()> {
        self.store.lock().await.sweep_queue(&self.queue).await?;
        let mut next = Some(BEFORE_ALL);
        while let Some((after, keep)) = next.zip(self.settings.inbox.keep) {
            let (mut store, started) = (self.store.lock().await, Instant::now());
            let (last, deleted) = store.prune(after, keep).await?;
            drop(store);
            self.telemetry.metrics.inbox.pruned.inc_by(deleted);
            next = last;
            sleep(started.elapsed() * 2).await;
        }
        Ok(())
    }

    async fn is_ours(&self) -> bool {
        self.is_owner.subscribe().wait_for(|&is_owner| is_owner).await.is_ok()
    }
}
