//! One connection with its two confirm channels, from opening to the first fault.

use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use lapin::{
    Channel, ErrorKind, Event,
    options::ConfirmSelectOptions,
    protocol::{AMQPErrorKind, AMQPSoftError},
};
use tokio::time::timeout;

use super::{
    confirms::{Answer, Confirms},
    connection::{Connection, describe},
    encode::encode,
    topology,
};
use crate::{
    config,
    message::{Failure, Outcome, Reason, Route, Row},
};

pub enum LinkEvent {
    Answers(Vec<Answer>),
    /// The broker's reason for blocking publishers, or `None` when it stops.
    Blocked(Option<String>),
    /// A closed channel has been replaced.
    Ready,
    /// The link is over, and every publish has its answer here or has had it.
    Lost {
        error: String,
        answers: Vec<Answer>,
    },
}

enum Slot {
    Open(Confirms),
    Opening(BoxFuture<'static, Result<Channel>>),
}

pub struct Link {
    connection: Connection,
    broker: config::Broker,
    frame_max: usize,
    /// By `Route`.
    channels: Vec<Slot>,
    is_blocked: bool,
    unblocked_at: Instant,
}

impl Link {
    /// Also returns what could not be declared; that is no reason to hold up other rows.
    pub async fn open(broker: config::Broker, name: String, turn: usize) -> Result<(Self, Vec<String>)> {
        let connection = Connection::open(&broker, &name, turn).await?;
        let declaring = timeout(broker.timeout * 3, topology::declare(&connection, &broker.topology));
        let undeclared = declaring.await.map_err(|_| anyhow!("the broker did not answer a declaration in time"))??;
        let mut channels = Vec::new();
        for _ in [Route::Main, Route::Side] {
            channels.push(Slot::Open(Confirms::new(confirm_channel(&connection, broker.timeout).await?)));
        }
        let frame_max = connection.inner.configuration().frame_max() as usize;
        let link = Self { connection, broker, frame_max, channels, is_blocked: false, unblocked_at: Instant::now() };
        Ok((link, undeclared))
    }

    pub fn address(&self) -> &str {
        &self.connection.address
    }

    pub fn is_ready(&self) -> bool {
        !self.is_blocked && self.channels.iter().all(|slot| matches!(slot, Slot::Open(_)))
    }

    /// Call only when `is_ready`. An error is the row's outcome.
    pub fn publish(&mut self, row: &Row, route: Route, now: Instant) -> Result<(), Failure> {
        let envelope =
            encode(row, &self.broker, self.frame_max).map_err(|error| Failure::new(Reason::Invalid, error))?;
        let Slot::Open(confirms) = &mut self.channels[route as usize] else { unreachable!("the link is ready") };
        confirms.publish(row.id, envelope, row.message.body.clone(), now);
        Ok(())
    }

    /// When the oldest publish runs out of time. A blocked broker has as long as it needs.
    pub fn deadline(&self) -> Option<Instant> {
        let sent_at = self.channels.iter().filter_map(|slot| match slot {
            Slot::Open(confirms) if !self.is_blocked => confirms.oldest_sent_at(),
            _ => None,
        });
        Some(sent_at.min()?.max(self.unblocked_at) + self.broker.confirm_timeout)
    }

    /// The caller also polls at `deadline`. After `Lost` it drops the link.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<LinkEvent> {
        let mut answers = Vec::new();
        let polled = self.poll_channels(context, &mut answers).and_then(|reopened| {
            let blocked = if answers.is_empty() && !reopened { self.poll_connection(context)? } else { None };
            Ok(blocked.or(reopened.then_some(LinkEvent::Ready)))
        });
        match polled {
            Err(error) => Poll::Ready(self.end(error, answers, |_| Outcome::ConnectionLost)),
            Ok(_) if self.deadline().is_some_and(|deadline| deadline <= Instant::now()) => {
                Poll::Ready(self.time_out(answers))
            }
            Ok(_) if !answers.is_empty() => Poll::Ready(LinkEvent::Answers(answers)),
            Ok(event) => event.map_or(Poll::Pending, Poll::Ready),
        }
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    /// Returns whether a channel has just been reopened.
    fn poll_channels(&mut self, context: &mut Context<'_>, answers: &mut Vec<Answer>) -> Result<bool, String> {
        let mut reopened = false;
        for slot in &mut self.channels {
            match slot {
                Slot::Opening(opening) => {
                    if let Poll::Ready(channel) = opening.poll_unpin(context) {
                        *slot = Slot::Open(Confirms::new(channel.map_err(|error| error.to_string())?));
                        reopened = true;
                    }
                }
                Slot::Open(confirms) => {
                    let Err(error) = confirms.poll(context, answers) else { continue };
                    let outcome = match error.kind() {
                        // The channel is closing; the broker's reason follows on the earlier publishes.
                        ErrorKind::InvalidChannelState(..) if self.connection.inner.status().connected() => {
                            Outcome::ChannelClosed { error: describe(&error), whole_exchange: false }
                        }
                        _ => channel_closure(&error).ok_or_else(|| describe(&error))?,
                    };
                    let opening = Slot::Opening(confirm_channel(&self.connection, self.broker.timeout));
                    if let Slot::Open(closed) = std::mem::replace(slot, opening) {
                        closed.abandon(answers, |_| outcome.clone());
                    }
                }
            }
        }
        Ok(reopened)
    }

    fn poll_connection(&mut self, context: &mut Context<'_>) -> Result<Option<LinkEvent>, String> {
        while let Poll::Ready(event) = self.connection.events.poll_next_unpin(context) {
            let reason = match event {
                Some(Event::ConnectionBlocked(reason)) => Some(reason),
                Some(Event::ConnectionUnblocked) => None,
                Some(Event::Error(error)) if !error.is_amqp_soft_error() => return Err(describe(&error)),
                Some(_) => continue,
                None => return Err("the connection was closed".into()),
            };
            self.is_blocked = reason.is_some();
            self.unblocked_at = Instant::now();
            return Ok(Some(LinkEvent::Blocked(reason)));
        }
        if self.connection.inner.status().connected() { Ok(None) } else { Err("the connection was closed".into()) }
    }

    /// A late confirm could no longer be told from that of a resent copy, so the link must go.
    fn time_out(&mut self, answers: Vec<Answer>) -> LinkEvent {
        let limit = self.broker.confirm_timeout;
        let error = format!("no confirm within {limit:?}");
        let failure = Failure::new(Reason::Timeout, &error);
        self.end(error, answers, |unanswered_since| match unanswered_since {
            Some(sent_at) if sent_at.elapsed() >= limit / 2 => Outcome::Failed(failure.clone()),
            _ => Outcome::ConnectionLost,
        })
    }

    fn end(
        &mut self,
        error: String,
        mut answers: Vec<Answer>,
        outcome: impl Fn(Option<Instant>) -> Outcome,
    ) -> LinkEvent {
        for slot in self.channels.drain(..) {
            if let Slot::Open(confirms) = slot {
                confirms.abandon(&mut answers, &outcome);
            }
        }
        LinkEvent::Lost { error, answers }
    }
}

fn confirm_channel(connection: &Connection, limit: Duration) -> BoxFuture<'static, Result<Channel>> {
    let connection = connection.inner.clone();
    let opening = async move {
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await.map(|()| channel)
    };
    let in_time = async move {
        let opened = timeout(limit, opening).await.map_err(|_| anyhow!("no channel opened within {limit:?}"))?;
        opened.map_err(|error| anyhow!("cannot open a channel: {}", describe(&error)))
    };
    in_time.boxed()
}

/// The outcome if this error closed only a channel.
fn channel_closure(error: &lapin::Error) -> Option<Outcome> {
    let ErrorKind::ProtocolError(closure) = error.kind() else { return None };
    let AMQPErrorKind::Soft(kind) = closure.kind() else { return None };
    let error = describe(error);
    // Topic permissions refuse single routing keys, and say "access to topic".
    let whole_exchange = match kind {
        AMQPSoftError::NOTFOUND => error.contains("no exchange"),
        AMQPSoftError::ACCESSREFUSED => !error.contains("access to topic"),
        _ => false,
    };
    Some(Outcome::ChannelClosed { error, whole_exchange })
}
