//! One connection with its confirm channels, from opening to the first fault.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Fuse},
};
use lapin::{
    Channel, ErrorKind, Event,
    options::ConfirmSelectOptions,
    protocol::{AMQPErrorKind, AMQPSoftError},
};
use tokio::time::timeout;

use super::{
    blame::{ChannelNumber, Closure, Fate},
    confirms::Confirms,
    encode::Envelope,
};
use crate::{
    amqp::{
        connection::{Connection, describe},
        token::keep_fresh,
        topology,
    },
    config,
    message::{PublishId, Scope},
};

pub enum LinkEvent {
    Fate(ChannelNumber, PublishId, Fate),
    Opened(ChannelNumber),
    /// The broker's reason for blocking publishers, or `None` when it stops.
    Blocked(Option<String>),
}

enum ChannelState {
    Open(Confirms),
    Opening(BoxFuture<'static, Result<Channel>>),
    Closed,
}

pub struct Link {
    connection: Connection,
    timeout: Duration,
    frame_max: usize,
    channels: Vec<ChannelState>,
    renewing: Fuse<BoxFuture<'static, ()>>,
}

impl Link {
    /// Also returns what could not be declared; that is no reason to hold up other rows.
    pub async fn open(broker: &config::Broker, name: &str, turn: usize) -> Result<(Self, Vec<String>)> {
        let connection = Connection::open(broker, name, turn).await?;
        let undeclared = topology::declare(&connection, broker).await?;
        let mut channels = Vec::new();
        for _ in 0..2 {
            channels.push(ChannelState::Open(Confirms::new(confirm_channel(&connection, broker.timeout).await?)));
        }
        let frame_max = connection.inner.configuration().frame_max() as usize;
        let renewing = keep_fresh(connection.inner.clone(), broker.clone(), connection.password.clone()).boxed().fuse();
        Ok((Self { connection, timeout: broker.timeout, frame_max, channels, renewing }, undeclared))
    }

    pub fn address(&self) -> &str {
        &self.connection.address
    }

    pub fn frame_max(&self) -> usize {
        self.frame_max
    }

    pub fn publish(&mut self, channel: ChannelNumber, id: PublishId, envelope: Envelope, body: Vec<u8>) {
        let ChannelState::Open(confirms) = &mut self.channels[channel] else { unreachable!("the channel is open") };
        confirms.publish(id, envelope, body);
    }

    /// Opens the next new channel, or replaces one.
    pub fn open_channel(&mut self, number: ChannelNumber, events: &mut Vec<LinkEvent>) {
        if number == self.channels.len() {
            self.channels.push(ChannelState::Closed);
        }
        self.abandon(number, &Fate::Abandoned, events);
        self.channels[number] = ChannelState::Opening(confirm_channel(&self.connection, self.timeout));
    }

    /// After an error, only `end` may follow.
    pub fn poll(&mut self, context: &mut Context<'_>, events: &mut Vec<LinkEvent>) -> Result<(), String> {
        let _ = self.renewing.poll_unpin(context);
        for number in 0..self.channels.len() {
            self.poll_channel(number, context, events)?;
        }
        while let Poll::Ready(event) = self.connection.events.poll_next_unpin(context) {
            match event {
                Some(Event::ConnectionBlocked(reason)) => events.push(LinkEvent::Blocked(Some(reason))),
                Some(Event::ConnectionUnblocked) => events.push(LinkEvent::Blocked(None)),
                Some(Event::Error(error)) if !error.is_amqp_soft_error() => return Err(describe(&error)),
                Some(_) => {}
                None => return Err("the connection was closed".into()),
            }
        }
        if self.connection.inner.status().connected() { Ok(()) } else { Err("the connection was closed".into()) }
    }

    /// Gives this fate to every publish that has none.
    pub fn end(mut self, fate: &Fate, events: &mut Vec<LinkEvent>) {
        (0..self.channels.len()).for_each(|number| self.abandon(number, fate, events));
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    fn poll_channel(
        &mut self,
        number: ChannelNumber,
        context: &mut Context<'_>,
        events: &mut Vec<LinkEvent>,
    ) -> Result<(), String> {
        match &mut self.channels[number] {
            ChannelState::Closed => {}
            ChannelState::Opening(opening) => {
                if let Poll::Ready(channel) = opening.poll_unpin(context) {
                    self.channels[number] = ChannelState::Closed;
                    self.channels[number] =
                        ChannelState::Open(Confirms::new(channel.map_err(|error| error.to_string())?));
                    events.push(LinkEvent::Opened(number));
                }
            }
            ChannelState::Open(confirms) => {
                if let Err(error) = confirms.poll(context, |id, fate| events.push(LinkEvent::Fate(number, id, fate))) {
                    let closure = match error.kind() {
                        // The channel is closing; the broker's reason follows on the earlier publishes.
                        ErrorKind::InvalidChannelState(..) if self.connection.inner.status().connected() => {
                            Closure::Other
                        }
                        _ => closure(&error).ok_or_else(|| describe(&error))?,
                    };
                    self.abandon(number, &Fate::ChannelClosed(closure, describe(&error)), events);
                }
            }
        }
        Ok(())
    }

    fn abandon(&mut self, number: ChannelNumber, fate: &Fate, events: &mut Vec<LinkEvent>) {
        if let ChannelState::Open(confirms) = std::mem::replace(&mut self.channels[number], ChannelState::Closed) {
            events.extend(confirms.abandon().map(|id| LinkEvent::Fate(number, id, fate.clone())));
        }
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

/// Why the channel closed, if the connection is still of use.
fn closure(error: &lapin::Error) -> Option<Closure> {
    let ErrorKind::ProtocolError(closure) = error.kind() else { return None };
    let AMQPErrorKind::Soft(kind) = closure.kind() else { return None };
    // The text quotes names from the row, so only its two ends can be trusted.
    let text = closure.get_message().as_str();
    let says = |words: &str| text.split('\'').next().is_some_and(|start| start.contains(words));
    let has_expired = text.rsplit('\'').next().is_some_and(|end| end.contains("expired"));
    match kind {
        AMQPSoftError::NOTFOUND if says("no exchange") => Some(Closure::NoSuchExchange),
        AMQPSoftError::ACCESSREFUSED if says("internal exchange") => Some(Closure::NoSuchExchange),
        // Only a new connection brings a new token.
        AMQPSoftError::ACCESSREFUSED if has_expired => None,
        AMQPSoftError::ACCESSREFUSED if says("access to topic") => Some(Closure::Forbidden(Scope::Route)),
        AMQPSoftError::ACCESSREFUSED => Some(Closure::Forbidden(Scope::Exchange)),
        _ => Some(Closure::Other),
    }
}
