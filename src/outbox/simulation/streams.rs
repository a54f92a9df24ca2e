//! A model of the streams, which deduplicate by number, and of the table's record of those numbers.

use std::collections::{HashMap, VecDeque};

use super::{DATABASE_EPOCH, Health, World, table::Table};
use crate::{
    message::{Micros, Reason, Row, RowId, Version},
    outbox::{
        Choice, Event, Read, Reply,
        share::Slots,
        streams::{Answer, Closed, DialId, Layout, News, Number, Numbered, Opened, Order, Step},
    },
};

pub const NAMES: [&str; 2] = ["plain", "super"];
/// The routes that lead to them.
pub const STREAM_ROUTES: [usize; 2] = [2, 3];

#[derive(Clone)]
pub struct StoredWriter {
    closed: Closed,
    stream: String,
    slots: Slots,
    history: u32,
}

#[derive(Clone)]
pub struct StoredNumber {
    numbered: Numbered,
    of: StoredWriter,
}

pub struct Link {
    id: DialId,
    route: usize,
    /// `None` once its replica has hung up or died. The broker may still read what it wrote.
    pub replica: Option<usize>,
    unread: VecDeque<(String, Number, RowId, u64)>,
    unconfirmed: Vec<Number>,
    /// What is written to it is delayed until then.
    pub stalled_until: Micros,
}

#[derive(Default)]
pub struct Broker {
    pub links: Vec<Link>,
    last_numbers: HashMap<String, Number>,
}

impl Broker {
    pub fn unread(&self) -> impl Iterator<Item = (RowId, u64)> {
        self.links.iter().flat_map(|link| &link.unread).map(|&(_, _, id, content)| (id, content))
    }
}

pub fn encode(row: &Row, output: &mut Vec<u8>) -> Result<(), String> {
    row.defect.clone().map_or(Ok(()), Err)?;
    output.extend(row.ticket.id.to_le_bytes());
    output.extend(row.message.ttl_ms.expect("the table puts the content there").to_le_bytes());
    Ok(())
}

impl World {
    pub(super) fn carry_out(&mut self, index: usize, order: Order) {
        let (broker, lacks_streams) = (&mut self.streams, self.replicas[index].lacks_streams);
        let news = match order {
            Order::Look(place) if lacks_streams => News::Looked(place, None),
            Order::Dial { link, .. } if lacks_streams => News::Down { link, may_have_gap: false },
            Order::Look(place) => {
                let layout =
                    [Layout::Stream, Layout::Partitions(vec!["super-0".into(), "super-1".into()])][place].clone();
                News::Looked(place, Some(layout).filter(|_| self.routes[STREAM_ROUTES[place]].health != Health::Full))
            }
            Order::Dial { link, stream } => {
                let route = STREAM_ROUTES[usize::from(stream != NAMES[0])];
                if let Health::Full | Health::Forbidden = self.routes[route].health {
                    News::Down { link, may_have_gap: false }
                } else {
                    broker.links.push(Link {
                        id: link,
                        route,
                        replica: Some(index),
                        unread: VecDeque::new(),
                        unconfirmed: Vec::new(),
                        stalled_until: 0,
                    });
                    News::Up { link, max_message_bytes: usize::MAX }
                }
            }
            Order::Ask { link, writers } => {
                let last = |writer| self.random.bool().then(|| broker.last_numbers.get(writer).copied().unwrap_or(0));
                News::Sequences { link, last: writers.iter().map(last).collect() }
            }
            Order::Send { link, writer, messages } => {
                for (number, end) in messages.ends {
                    let [id, content] =
                        [16, 8].map(|back| u64::from_le_bytes(messages.bytes[end - back..][..8].try_into().unwrap()));
                    self.promises.written(self.now, DATABASE_EPOCH + self.now, content);
                    let open = broker.links.iter_mut().filter(|open| open.id == link);
                    open.for_each(|open| open.unread.push_back((writer.clone(), number, id as RowId, content)));
                }
                return;
            }
            Order::HangUp(link) => {
                return broker.links.iter_mut().filter(|open| open.id == link).for_each(|open| open.replica = None);
            }
        };
        self.replicas[index].events.push(Event::Stream(news));
    }

    pub(super) fn streams_are_busy(&self) -> bool {
        let is_busy = |link: &Link| link.unread.len() + link.unconfirmed.len() > 0 && self.now >= link.stalled_until;
        self.streams.links.iter().any(|link| is_busy(link) && self.routes[link.route].health != Health::Silent)
    }

    pub(super) fn step_streams(&mut self) {
        let broker = &mut self.streams;
        for link in broker.links.iter_mut().filter(|link| self.routes[link.route].health != Health::Silent) {
            if self.now < link.stalled_until {
                continue;
            }
            // What a dead replica wrote comes late, and often not at all.
            let count =
                if link.replica.is_some() { self.random.usize(..4) } else { usize::from(self.random.u8(..20) == 0) };
            for (writer, number, _, content) in link.unread.drain(..count.min(link.unread.len())) {
                let last = broker.last_numbers.entry(writer).or_default();
                if number > *last {
                    *last = number;
                    self.promises.delivered(&self.scenario, &self.table, content);
                }
                link.unconfirmed.push(number);
            }
            if let Some(index) = link.replica.filter(|_| !link.unconfirmed.is_empty() && self.random.bool()) {
                self.random.shuffle(&mut link.unconfirmed);
                let numbers = link.unconfirmed.split_off(self.random.usize(..link.unconfirmed.len()));
                self.replicas[index].events.push(Event::Stream(News::Confirmed { link: link.id, numbers }));
            }
        }
        broker.links.retain(|link| link.replica.is_some() || (!link.unread.is_empty() && self.random.u8(..50) > 0));
    }

    pub(super) fn recreate_streams(&mut self) {
        STREAM_ROUTES.into_iter().for_each(|route| self.change_leader(route));
        self.streams.last_numbers.clear();
    }

    pub(super) fn change_leader(&mut self, route: usize) {
        for link in self.streams.links.extract_if(.., |link| link.route == route) {
            let news = News::Down { link: link.id, may_have_gap: false };
            link.replica
                .into_iter()
                .zip([news])
                .for_each(|(index, news)| self.replicas[index].events.push(Event::Stream(news)));
        }
    }
}

impl Table {
    pub fn stream_step(&mut self, now: Micros, step: Step) -> Option<Answer> {
        if !matches!(step, Step::Fetch { .. }) {
            self.unflushed.clear();
        }
        match step {
            Step::Open { server, .. } | Step::Number { server, .. } if server != self.server => None,
            Step::Open { stream, writer, slots, cuts, .. } => {
                let overlaps = |other: &StoredWriter| other.stream == stream && other.slots & slots != 0;
                let closed: Vec<_> = self.writers.extract_if(.., |other| overlaps(other)).collect();
                let owed = self.strike_out(now, overlaps, &cuts);
                let own = Closed { writer, last: 0, settled: 0 };
                self.writers.push(StoredWriter { closed: own, stream, slots, history: self.history });
                let has_new_history = closed.iter().any(|closed| closed.history != self.history);
                Some(Answer::Opened(Opened {
                    closed: closed.into_iter().map(|stored| stored.closed).collect(),
                    owed,
                    has_new_history,
                }))
            }
            Step::Fetch { ids, max_bytes } => {
                match self.read(now, &Read::Rows { choice: Choice::Ids(ids), slots: Slots::MAX, max_bytes }) {
                    Reply::Page(page) => Some(Answer::Fetched(page)),
                    _ => unreachable!("rows come as a page"),
                }
            }
            Step::Number { batches, .. } => {
                let mut still_open = Vec::new();
                for batch in batches {
                    let Some(of) = self.writers.iter_mut().find(|open| open.closed.writer == batch.writer) else {
                        continue;
                    };
                    for (number, ticket) in (batch.first..).zip(batch.tickets) {
                        (of.closed.last, of.closed.settled) = (number, batch.settled);
                        let numbered = Numbered {
                            writer: batch.writer.clone(),
                            number,
                            id: ticket.id,
                            version: ticket.version,
                            is_sound: true,
                        };
                        self.numbers.push(StoredNumber { numbered, of: of.clone() });
                    }
                    self.numbers.retain(|stored| {
                        stored.numbered.writer != batch.writer || stored.numbered.number > batch.settled
                    });
                    still_open.push(batch.writer);
                }
                Some(Answer::Numbered(still_open))
            }
        }
    }

    fn strike_out(
        &mut self,
        now: Micros,
        overlaps: impl Fn(&StoredWriter) -> bool,
        cuts: &[(String, Number)],
    ) -> Vec<Numbered> {
        let (mut numbers, mut owed) = (std::mem::take(&mut self.numbers), Vec::new());
        numbers.retain(|StoredNumber { numbered, of }| {
            if !overlaps(of) {
                return true;
            }
            let is_cut = of.history != self.history
                || cuts.iter().any(|(writer, first)| *writer == numbered.writer && numbered.number >= *first);
            let Some((version, is_due)) = self.undelivered(now, numbered.id).filter(|_| !is_cut) else { return false };
            owed.push(Numbered { is_sound: is_due && version == numbered.version, ..numbered.clone() });
            true
        });
        self.numbers = numbers;
        owed.sort_by(|one, other| (&one.writer, one.number).cmp(&(&other.writer, other.number)));
        owed
    }

    fn undelivered(&self, now: Micros, id: RowId) -> Option<(Version, bool)> {
        let (_, row) = self.pending(id, id).next()?;
        let is_delivered = row.record().is_some_and(|record| record.failure.reason == Reason::Unmarked);
        (!is_delivered).then_some((row.version, row.due_at().is_some_and(|at| at <= now)))
    }
}
