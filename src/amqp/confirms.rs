//! Decides each publish's outcome from the confirms and returns of one channel.
//!
//! lapin queues returns and hands the oldest to whichever mandatory confirm resolves next, so the
//! return on a confirm may be another row's, and `Ack(None)` alone proves nothing. Three rules
//! make it exact:
//!
//! 1. A return belongs to the row that its own `app_id` names.
//! 2. Nothing is settled until every confirm that has resolved was looked at. A confirm without a
//!    return found the queue empty, so its own return, if any, came on an earlier confirm.
//! 3. A confirm that carries another row's return may have its own still in the queue. It waits
//!    for all that was unconfirmed at that moment, by when the queue has given that one up too.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker};
use lapin::{Channel, Confirmation, options::BasicPublishOptions};
use rustc_hash::FxHashMap;

use super::encode::{Envelope, row_id_in};
use crate::message::{Failure, Outcome, Reason, RowId};

/// Counts the channel's publishes, as the delivery tag does.
type Number = u64;

struct Publish {
    id: RowId,
    sent_at: Instant,
}

pub struct Answer {
    pub id: RowId,
    pub outcome: Outcome,
    pub sent_at: Instant,
}

pub struct Confirms {
    channel: Arc<Channel>,
    futures: FuturesUnordered<BoxFuture<'static, (Number, lapin::Result<Confirmation>)>>,
    signal: Arc<Signal>,
    next_number: Number,
    unresolved: BTreeMap<Number, Publish>,
    /// Acked publishes, each with the number below which every confirm must resolve first.
    acked: Vec<(Publish, Number)>,
    returns: FxHashMap<RowId, String>,
}

impl Confirms {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel: Arc::new(channel),
            futures: FuturesUnordered::new(),
            signal: Arc::default(),
            next_number: 1,
            unresolved: BTreeMap::new(),
            acked: Vec::new(),
            returns: FxHashMap::default(),
        }
    }

    /// Messages reach the wire in the order of these calls.
    pub fn publish(&mut self, id: RowId, envelope: Envelope, body: Arc<[u8]>, sent_at: Instant) {
        let Envelope { exchange, routing_key, mandatory, properties } = envelope;
        let (channel, number) = (self.channel.clone(), self.next_number);
        let confirm = async move {
            let options = BasicPublishOptions { mandatory, immediate: false };
            channel.basic_publish(exchange, routing_key, options, &body, properties).await?.await
        };
        let mut future = confirm.map(move |confirmation| (number, confirmation)).boxed();
        // The first poll queues the frames, so it decides the order on the wire.
        if let Poll::Ready(early) = future.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            future = std::future::ready(early).boxed();
        }
        self.futures.push(future);
        self.unresolved.insert(number, Publish { id, sent_at });
        self.next_number += 1;
    }

    /// Adds the outcomes that are certain. An error means that the channel is closed.
    pub fn poll(&mut self, context: &mut Context<'_>, answers: &mut Vec<Answer>) -> lapin::Result<()> {
        self.signal.outer.register(context.waker());
        let waker = Waker::from(self.signal.clone());
        let mut closed = Ok(());
        // `Pending` from FuturesUnordered can mean "ask again", which it says by waking us.
        loop {
            self.signal.woken.store(false, Ordering::SeqCst);
            while let Poll::Ready(Some((number, confirmation))) =
                self.futures.poll_next_unpin(&mut Context::from_waker(&waker))
            {
                match confirmation {
                    Ok(confirmation) => self.resolve(number, confirmation, answers),
                    Err(error) => closed = closed.and(Err(error)),
                }
            }
            if !self.signal.woken.load(Ordering::SeqCst) {
                break;
            }
        }

        let first_unresolved = self.unresolved.keys().next().copied().unwrap_or(Number::MAX);
        let returns = &self.returns;
        let is_certain = |(publish, waits_below): &mut (Publish, Number)| {
            *waits_below <= first_unresolved || returns.contains_key(&publish.id)
        };
        let certain: Vec<_> = self.acked.extract_if(.., is_certain).collect();
        for (Publish { id, sent_at }, _) in certain {
            let returned = self.returns.remove(&id).map(|error| Outcome::Failed(Failure::new(Reason::Returned, error)));
            answers.push(Answer { id, outcome: returned.unwrap_or(Outcome::Confirmed), sent_at });
        }
        closed
    }

    pub fn oldest_sent_at(&self) -> Option<Instant> {
        self.unresolved.values().next().map(|publish| publish.sent_at)
    }

    /// Ends the channel's use, with an outcome for each publish that has none.
    pub fn abandon(self, answers: &mut Vec<Answer>, mut outcome: impl FnMut(Option<Instant>) -> Outcome) {
        let acked = self.acked.into_iter().map(|(publish, _)| (None, publish));
        let unresolved = self.unresolved.into_values().map(|publish| (Some(publish.sent_at), publish));
        for (unanswered_since, Publish { id, sent_at }) in acked.chain(unresolved) {
            answers.push(Answer { id, outcome: outcome(unanswered_since), sent_at });
        }
    }

    fn resolve(&mut self, number: Number, confirmation: Confirmation, answers: &mut Vec<Answer>) {
        let publish = self.unresolved.remove(&number).expect("each publish resolves once");
        let is_ack = confirmation.is_ack();
        let mut waits_below = 0;
        if let Some(returned) = confirmation.take_message() {
            let error = format!("returned by the broker: {} {}", returned.reply_code, returned.reply_text);
            // A return that names no row is not ours to interpret, but must not pass for success.
            self.returns.insert(row_id_in(&returned.properties).unwrap_or(publish.id), error);
            waits_below = self.next_number;
        }
        if is_ack {
            self.acked.push((publish, waits_below));
        } else {
            let failure = Failure::new(Reason::Nacked, "nacked by the broker: a queue is full or unavailable");
            self.returns.remove(&publish.id);
            answers.push(Answer { id: publish.id, outcome: Outcome::Failed(failure), sent_at: publish.sent_at });
        }
    }
}

#[derive(Default)]
struct Signal {
    woken: AtomicBool,
    outer: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::SeqCst);
        self.outer.wake();
    }
}
