//! The AMQP sink: a link, while there is one, and the blame, which outlives it.

pub mod blame;
mod confirms;
pub mod encode;
pub mod fairness;
pub mod link;
mod matcher;

use std::task::Context;

use self::{
    blame::{Blame, Fate, MAIN, Order},
    encode::encode,
    fairness::{Cap, Fairness},
    link::{Link, LinkEvent},
};
use crate::{
    config,
    message::{Failure, Micros, Outcome, PublishId, Reason, Row, RowId, Sender},
    outbox::sink::{Manner, Offer},
};

pub enum News {
    Settled(PublishId, Outcome),
    /// A row of this outbox that was put off may go now.
    HasRoom(Sender),
    /// The broker's reason for blocking publishers, or `None` when it stops.
    Blocked(Option<String>),
    /// The link is gone: by a fault with this error, or else to get away from a silent queue.
    Ended(Option<String>),
}

pub struct Publisher {
    link: Option<Link>,
    blame: Blame,
    /// `None` for a lone outbox, whose own window is all there is.
    fairness: Option<Fairness>,
    happened: Vec<LinkEvent>,
}

impl Publisher {
    pub fn new(initial_backoff: Micros, shared_cap: Option<Cap>) -> Self {
        Self {
            link: None,
            blame: Blame::new(initial_backoff),
            fairness: shared_cap.map(Fairness::new),
            happened: Vec::new(),
        }
    }

    pub fn attach(&mut self, now: Micros, link: Link) {
        self.link = Some(link);
        self.blame.connected(now);
        self.fairness.iter_mut().for_each(Fairness::reconnected);
    }

    pub fn offer(
        &mut self,
        now: Micros,
        sender: Sender,
        broker: &config::Broker,
        row: &mut Row,
        manner: Manner,
    ) -> Offer {
        let Some(link) = &mut self.link else { return Offer::Full };
        let (id, bytes) = (PublishId { sender, row: row.ticket.id }, row.message.body.len());
        let has_room = self.fairness.as_ref().is_none_or(|fairness| fairness.has_room(sender, bytes));
        let channel = match if has_room { self.blame.place(now, id, row, manner) } else { Err(Offer::OverCap) } {
            Ok(channel) => channel,
            Err(offer) => {
                self.fairness.iter_mut().for_each(|fairness| fairness.put_off(sender));
                return offer;
            }
        };
        match encode(row, sender, broker, link.frame_max()) {
            Ok(envelope) => {
                self.blame.sent(now, id, row, channel, manner);
                self.fairness.iter_mut().for_each(|fairness| fairness.sent(now, id, bytes));
                link.publish(channel, id, envelope, std::mem::take(&mut row.message.body));
                Offer::Taken { is_apart: channel != MAIN }
            }
            Err(error) => Offer::Refused(Failure::new(Reason::Invalid, error)),
        }
    }

    pub fn has_others_than(&self, sender: Sender) -> bool {
        self.fairness.as_ref().is_some_and(|fairness| fairness.has_others(sender))
    }

    pub fn recall(&mut self, now: Micros, sender: Sender, rows: &[RowId]) {
        self.blame.recall(now, rows.iter().map(|&row| PublishId { sender, row }));
    }

    /// Poll then too.
    pub fn next_deadline(&self) -> Option<Micros> {
        self.blame.next_deadline().filter(|_| self.link.is_some())
    }

    pub fn poll(&mut self, now: Micros, context: &mut Context<'_>, news: &mut Vec<News>) {
        let error = loop {
            let Some(link) = &mut self.link else { return };
            let polled = link.poll(context, &mut self.happened);
            self.judge(now, news);
            match (polled.map(|()| self.blame.next_order(now)), &mut self.link) {
                (Err(error), _) => break Some(error),
                (Ok(Some(Order::HangUp)), _) => break None,
                (Ok(Some(Order::Open(channel))), Some(link)) => link.open_channel(channel, &mut self.happened),
                _ => return self.tell_of_room(now, news),
            }
        };
        let fate = if error.is_some() { Fate::ConnectionLost } else { Fate::Abandoned };
        self.link.take().into_iter().for_each(|link| link.end(&fate, &mut self.happened));
        self.judge(now, news);
        news.push(News::Ended(error));
    }

    pub async fn close(self) {
        if let Some(link) = self.link {
            link.close().await;
        }
    }

    fn tell_of_room(&mut self, now: Micros, news: &mut Vec<News>) {
        match (self.blame.take_room(now), &mut self.fairness) {
            (true, None) => news.push(News::HasRoom(0)),
            (has_room, Some(fairness)) if has_room || !news.is_empty() => {
                news.extend(fairness.take_waiting().into_iter().map(News::HasRoom));
            }
            _ => {}
        }
    }

    fn judge(&mut self, now: Micros, news: &mut Vec<News>) {
        for event in self.happened.drain(..) {
            match event {
                LinkEvent::Fate(channel, id, fate) => {
                    self.fairness.iter_mut().for_each(|fairness| fairness.settled(now, id, fate == Fate::Acked));
                    news.push(News::Settled(id, self.blame.judge(now, channel, id, fate)));
                }
                LinkEvent::Opened(channel) => self.blame.opened(now, channel),
                LinkEvent::Blocked(reason) => news.push(News::Blocked(reason)),
            }
        }
    }
}
