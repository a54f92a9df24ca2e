//! A model of one replica's connection to the broker, under the real blame.

use std::collections::VecDeque;

use crate::{
    amqp::publish::blame::{Blame, ChannelNumber, Fate, MAIN, Order},
    message::{BrokerId, Failure, Micros, PublishId, Reason, Row, RowId},
    outbox::{
        Event, LinkState,
        sink::{Manner, Offer, Sink},
    },
};

pub const PARTNER_EXCHANGE: &str = "2";
/// With this many publishes to a silent queue on it, the broker reads no more of a connection.
const FLOW_CREDIT: usize = 20;

#[derive(Clone, Copy, Debug)]
pub struct Publish {
    pub id: RowId,
    pub content: u64,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Channel {
    pub is_opening: bool,
    pub unread: VecDeque<Publish>,
    /// Read by the broker. A silent queue gives no fate.
    pub unanswered: Vec<(Publish, Option<Fate>)>,
}

pub struct Wire {
    broker: BrokerId,
    pub connects_at: Micros,
    pub blocked_until: Option<Micros>,
    pub blame: Blame,
    /// Empty while there is no connection.
    pub channels: Vec<Channel>,
    pub just_written: Vec<Publish>,
    pub events: Vec<Event>,
}

impl Wire {
    pub fn new(broker: BrokerId, initial_backoff: Micros) -> Self {
        let (channels, just_written, events) = Default::default();
        Self {
            broker,
            connects_at: 0,
            blocked_until: None,
            blame: Blame::new(initial_backoff),
            channels,
            just_written,
            events,
        }
    }

    pub fn next_moment(&self, now: Micros) -> Option<Micros> {
        let is_busy = self.blocked_until.is_none() && !self.busy_channels().is_empty();
        let own = if self.channels.is_empty() { Some(self.connects_at) } else { self.blame.next_deadline() };
        [(is_busy || !self.events.is_empty()).then_some(now), own, self.blocked_until].into_iter().flatten().min()
    }

    pub fn connect(&mut self, now: Micros) {
        self.channels = vec![Channel::default(), Channel::default()];
        self.blame.connected(now);
        self.events.push(Event::Link(self.broker, LinkState::Up));
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Publish> {
        let of = |channel| Channel::publishes(channel);
        self.channels.iter().flat_map(of)
    }

    /// The channels on which the broker has something to do.
    pub fn busy_channels(&self) -> Vec<ChannelNumber> {
        let silent = |channel: &Channel| channel.unanswered.iter().filter(|(_, fate)| fate.is_none()).count();
        let is_read = self.channels.first().is_some_and(|main| silent(main) < FLOW_CREDIT);
        let is_busy = |channel: &Channel| {
            silent(channel) < channel.unanswered.len()
                || (is_read && (channel.is_opening || !channel.unread.is_empty()))
        };
        (0..self.channels.len()).filter(|&number| is_busy(&self.channels[number])).collect()
    }

    pub fn answer(&mut self, now: Micros, channel: ChannelNumber, id: RowId, fate: Fate) {
        self.events.push(Event::Settled(id, self.blame.judge(now, channel, publish_id(id), fate)));
    }

    pub fn close_channel(&mut self, now: Micros, number: ChannelNumber, fate: &Fate) {
        for publish in std::mem::take(&mut self.channels[number]).publishes() {
            self.answer(now, number, publish.id, fate.clone());
        }
    }

    pub fn hang_up(&mut self, now: Micros, fate: &Fate) {
        if !self.channels.is_empty() {
            (0..self.channels.len()).for_each(|number| self.close_channel(now, number, fate));
            self.channels.clear();
            self.events.push(Event::Link(self.broker, LinkState::Down));
        }
    }

    pub fn follow_orders(&mut self, now: Micros) {
        while !self.channels.is_empty()
            && let Some(order) = self.blame.next_order(now)
        {
            let Order::Open(number) = order else { return self.hang_up(now, &Fate::Abandoned) };
            self.channels.resize_with(self.channels.len().max(number + 1), Channel::default);
            self.close_channel(now, number, &Fate::Abandoned);
            self.channels[number].is_opening = true;
        }
        if !self.channels.is_empty() && self.blame.take_room(now) {
            self.events.push(Event::SinkHasRoom);
        }
    }
}

impl Channel {
    fn publishes(&self) -> impl Iterator<Item = &Publish> {
        self.unanswered.iter().map(|(publish, _)| publish).chain(&self.unread)
    }
}

pub fn publish_id(row: RowId) -> PublishId {
    PublishId { sender: 0, row }
}

impl Sink for Vec<Wire> {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        let is_partners = self.len() > 1 && row.message.exchange == PARTNER_EXCHANGE;
        assert_eq!(row.broker, usize::from(is_partners), "a row goes to the wrong broker");
        self[row.broker].offer(now, row, manner)
    }
}

impl Sink for Wire {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        if self.channels.is_empty() {
            return Offer::Full;
        }
        let channel = match (self.blame.place(now, publish_id(row.ticket.id), row, manner), &row.defect) {
            (Err(offer), _) => return offer,
            (_, Some(defect)) => return Offer::Refused(Failure::new(Reason::Invalid, defect)),
            (Ok(channel), None) => channel,
        };
        self.blame.sent(now, publish_id(row.ticket.id), row, channel, manner);
        let content = row.message.ttl_ms.expect("the table puts it there") as u64;
        let publish = Publish { id: row.ticket.id, content, bytes: row.bytes() };
        self.channels[channel].unread.push_back(publish);
        self.just_written.push(publish);
        Offer::Taken { is_apart: channel != MAIN }
    }
}
