//! The AMQP sink: a link, while there is one, and the blame, which outlives it.

use std::{sync::Arc, task::Context};

use super::{
    blame::{Blame, Fate, MAIN, Order},
    encode::encode,
    link::{Link, LinkEvent},
};
use crate::{
    config::Settings,
    message::{Failure, Micros, Reason, Row, RowId, micros},
    outbox::{
        Event, SinkState,
        sink::{Manner, Offer, Sink},
    },
};

/// What the operator, or whoever dials the broker, needs to know.
pub enum Notice {
    Blocked(Option<String>),
    /// The link is gone: by a fault with this error, or else to get away from a silent queue.
    Ended(Option<String>),
}

pub struct Publisher {
    settings: Arc<Settings>,
    link: Option<Link>,
    blame: Blame,
    happened: Vec<LinkEvent>,
}

impl Publisher {
    pub fn new(settings: Arc<Settings>) -> Self {
        let blame = Blame::new(micros(settings.retry.initial_backoff));
        Self { settings, link: None, blame, happened: Vec::new() }
    }

    pub fn attach(&mut self, now: Micros, link: Link, events: &mut Vec<Event>) {
        self.link = Some(link);
        self.blame.connected(now);
        events.push(Event::Sink(SinkState::Up));
    }

    pub fn recall(&mut self, now: Micros, ids: &[RowId]) {
        self.blame.recall(now, ids);
    }

    /// Poll then too.
    pub fn next_deadline(&self) -> Option<Micros> {
        self.blame.next_deadline().filter(|_| self.link.is_some())
    }

    /// Adds what the outbox must hear of.
    pub fn poll(&mut self, now: Micros, context: &mut Context<'_>, events: &mut Vec<Event>) -> Option<Notice> {
        let mut notice = None;
        let error = loop {
            let polled = self.link.as_mut()?.poll(context, &mut self.happened);
            notice = self.judge(now, events).or(notice);
            match polled.map(|()| self.blame.next_order(now)) {
                Err(error) => break Some(error),
                Ok(Some(Order::HangUp)) => break None,
                Ok(Some(Order::Open(channel))) => self.link.as_mut()?.open_channel(channel, &mut self.happened),
                Ok(None) => {
                    events.extend(self.blame.take_room(now).then_some(Event::SinkHasRoom));
                    return notice;
                }
            }
        };
        let fate = if error.is_some() { Fate::ConnectionLost } else { Fate::Abandoned };
        self.link.take()?.end(&fate, &mut self.happened);
        self.judge(now, events);
        events.push(Event::Sink(SinkState::Down));
        Some(Notice::Ended(error))
    }

    pub async fn close(self) {
        if let Some(link) = self.link {
            link.close().await;
        }
    }

    fn judge(&mut self, now: Micros, events: &mut Vec<Event>) -> Option<Notice> {
        let mut notice = None;
        for event in self.happened.drain(..) {
            match event {
                LinkEvent::Fate(channel, id, fate) => {
                    events.push(Event::Settled(id, self.blame.judge(now, channel, id, fate)));
                }
                LinkEvent::Opened(channel) => self.blame.opened(now, channel),
                LinkEvent::Blocked(reason) => {
                    events.push(Event::Sink(if reason.is_some() { SinkState::Blocked } else { SinkState::Up }));
                    notice = Some(Notice::Blocked(reason));
                }
            }
        }
        notice
    }
}

impl Sink for Publisher {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        let Some(link) = &mut self.link else { return Offer::Full };
        let channel = match self.blame.place(now, row, manner) {
            Ok(channel) => channel,
            Err(offer) => return offer,
        };
        match encode(row, self.settings.main_broker(), link.frame_max()) {
            Ok(envelope) => {
                self.blame.sent(now, row, channel, manner);
                link.publish(channel, row.ticket.id, envelope, std::mem::take(&mut row.message.body));
                Offer::Taken { is_apart: channel != MAIN }
            }
            Err(error) => Offer::Refused(Failure::new(Reason::Invalid, error)),
        }
    }
}
