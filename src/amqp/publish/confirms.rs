//! One confirm channel: hands publishes to lapin, and its confirms to the matcher.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker};
use lapin::{Channel, Confirmation, options::BasicPublishOptions};

use super::{
    blame::Fate,
    encode::{Envelope, publish_id_in},
    matcher::{Matcher, Number, Return},
};
use crate::message::PublishId;

pub struct Confirms {
    channel: Arc<Channel>,
    futures: FuturesUnordered<BoxFuture<'static, (Number, lapin::Result<Confirmation>)>>,
    signal: Arc<Signal>,
    matcher: Matcher,
}

impl Confirms {
    pub fn new(channel: Channel) -> Self {
        let (futures, signal, matcher) = Default::default();
        Self { channel: Arc::new(channel), futures, signal, matcher }
    }

    /// Messages reach the wire in the order of these calls.
    pub fn publish(&mut self, id: PublishId, envelope: Envelope, body: Vec<u8>) {
        let Envelope { exchange, routing_key, mandatory, properties } = envelope;
        let (channel, number) = (self.channel.clone(), self.matcher.publish(id));
        let confirm = async move {
            let options = BasicPublishOptions { mandatory, immediate: false };
            let confirm = channel.basic_publish(exchange, routing_key, options, &body, properties).await?;
            // A return brings a copy of its own.
            drop(body);
            confirm.await
        };
        let mut future = confirm.map(move |confirmation| (number, confirmation)).boxed();
        // The first poll queues the frames, so it decides the order on the wire.
        if let Poll::Ready(early) = future.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            future = std::future::ready(early).boxed();
        }
        self.futures.push(future);
    }

    /// Settles the fates that are certain. An error means that the channel is closed.
    pub fn poll(&mut self, context: &mut Context<'_>, settle: impl FnMut(PublishId, Fate)) -> lapin::Result<()> {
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
                    Ok(confirmation) => self.matcher.resolve(number, confirmation.is_ack(), returned(confirmation)),
                    Err(error) => closed = closed.and(Err(error)),
                }
            }
            if !self.signal.woken.load(Ordering::SeqCst) {
                break;
            }
        }
        self.matcher.take_certain(settle);
        closed
    }

    pub fn abandon(self) -> impl Iterator<Item = PublishId> {
        self.matcher.abandon()
    }
}

fn returned(confirmation: Confirmation) -> Option<Return> {
    let message = confirmation.take_message()?;
    let error = format!("returned by the broker: {} {}", message.reply_code, message.reply_text);
    Some(Return { id: publish_id_in(&message.properties), error })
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
