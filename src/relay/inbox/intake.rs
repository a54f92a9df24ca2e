//! Drives one queue's intake: one loop owns it and the consumer, and the database's work goes on beside that.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, sleep_until},
};

use super::chores::{Backlog, Chores};
use crate::{
    amqp::{Consumer, Incoming, declare_topology, next_token},
    config::Settings,
    inbox::{Action, Event, Finding, Intake, Limits, MAX_FRUITLESS, Request},
    message::micros,
    postgres::Store,
    relay::{Clock, TICK},
    telemetry::{InboxJob, QueueReporter},
};

const PREFETCH: u16 = 2000;
const BATCH_BYTES: usize = 2 << 20;
/// After this, another consumer is there to stay, and is no replica whose messages are about to come back.
const PATIENCE_WITH_OTHERS: Duration = Duration::from_secs(15);
/// The broker drops a connection that has gone silent within this time.
const DROP_TIME: Duration = Duration::from_millis(3500);

pub struct QueueDriver {
    queue: String,
    settings: Arc<Settings>,
    reporter: QueueReporter,
    store: Mutex<Store>,
    is_owner: watch::Sender<bool>,
    backlog: Backlog,
}

impl QueueDriver {
    /// `store` is of this queue's rows.
    pub fn new(queue: String, store: Store, reporter: QueueReporter) -> Self {
        let (settings, is_owner) = (store.settings.clone(), watch::Sender::new(false));
        Self { queue, settings, reporter, store: store.into(), is_owner, backlog: Backlog::default() }
    }

    /// Each change of `stop` is a signal.
    pub async fn run(&self, clock: Clock, seed: u64, stop: watch::Receiver<()>) {
        let Self { queue, settings, reporter, store, is_owner, backlog } = self;
        let chores = Chores { queue, settings, store, reporter, backlog, is_owner: is_owner.subscribe() };
        tokio::select! {
            () = self.drive(clock, seed, stop) => {}
            () = chores.run() => {}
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
                        let outcome = self.reporter.report(InboxJob::Consuming, subscribed.flatten());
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
                            queue = self.reporter.queue,
                            "the stream's retention has removed messages that were not read"
                        );
                    }
                    (Action::Tell(_), _) => {
                        tracing::warn!(
                            queue = self.reporter.queue,
                            "the stream was made anew, and is read from its start"
                        )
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
            let alarm =
                sleep_until(intake.next_deadline(now).map_or_else(|| Instant::now() + TICK, |at| clock.instant(at)));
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
                () = self.backlog.has_counted.notified() => None,
                () = alarm => None,
            };
            if let Some(error) = failure {
                self.reporter.report::<()>(InboxJob::Consuming, Err(error));
                events.push(Event::Disconnected { was_refused: false });
            }
        }
    }

    /// Whatever an earlier consumer had must be back in the queue first, or this one would overtake it.
    async fn connect(&self, turn: usize, is_stream: bool, has_lost_deliveries: bool) -> Result<Consumer> {
        let (broker, name, began) = (self.settings.main_broker(), &self.settings.relay.name, Instant::now());
        if self.settings.acts_on_inbox {
            self.reporter.telemetry.log_refusals(&declare_topology(broker, name, turn).await?);
        }
        let mut consumer = Consumer::open(broker, name, turn, &self.queue).await?;
        while match consumer.other_consumers().await? {
            _ if is_stream => false,
            Some(others) => others > 0 && began.elapsed() < PATIENCE_WITH_OTHERS,
            None => has_lost_deliveries && began.elapsed() < DROP_TIME,
        } {
            sleep(Duration::from_millis(100)).await;
        }
        if began.elapsed() >= PATIENCE_WITH_OTHERS && self.reporter.telemetry.should_log("another consumer") {
            tracing::warn!(
                queue = self.reporter.queue,
                "another consumer shares the queue; unless it is a stream, the inbox gets only a part of it"
            );
        }
        Ok(consumer)
    }

    async fn answer(&self, request: Request) -> Event {
        let (mut store, queue) = (self.store.lock().await, &self.queue);
        match request {
            Request::Renew(bid) => {
                let renewal = store.renew_queue(queue, bid, self.reporter.problem().as_deref()).await;
                Event::Renewed(self.reporter.report(InboxJob::Leasing, renewal))
            }
            Request::Store { owner, number, bookmark, deliveries } => {
                let stored = store.store(queue, owner, number, bookmark, &deliveries).await;
                let stored = self.reporter.report(InboxJob::Storing, stored);
                if let Some(rows) = stored.flatten() {
                    self.reporter.stored(rows, deliveries.len() as u64 - rows);
                    self.backlog.rows.update(|backlog| Some(backlog? + rows));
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
            self.backlog.rows.get().is_none_or(|backlog| backlog >= if was_full { most - most / 10 } else { most });
        if is_full {
            self.backlog.wants_count.notify_one();
        }
        is_full
    }

    fn report(&self, intake: &Intake, is_full: bool) {
        if self
            .is_owner
            .send_if_modified(|is_owner| std::mem::replace(is_owner, intake.is_owner()) != intake.is_owner())
        {
            tracing::info!(
                queue = self.reporter.queue,
                "{}",
                if intake.is_owner() { "taking the queue" } else { "standing by for the queue" }
            );
            self.backlog.rows.take();
        }
        let hindrance = if intake.is_halted() {
            Some(format!(
                "{MAX_FRUITLESS} subscriptions in a row ended before a row was stored, and more would make the queue drop \
                 a message; mend the cause, then run `outbox-relay resume --inbox`"
            ))
        } else {
            let most = self.settings.inbox.max_backlog;
            (is_full && self.backlog.rows.get().is_some()).then(|| {
                format!("the inbox has inbox.max_backlog ({most}) unprocessed rows, so the rest wait in the queue")
            })
        };
        self.reporter.intake(intake.is_owner(), intake.is_taking(), hindrance);
    }
}
