//! Exactly once into streams.
//!
//! The broker drops, and confirms, a message whose number is not above the last that it has from that
//! *writer*. So a row's number is committed to the table before the row is sent, and whoever takes over
//! first closes the old writer and sends all of its rows again, under their numbers and in order.
//!
//! A wrong number would lose a row in silence. Two rules prevent that:
//!
//! 1. A writer's name is random, and only the process that made it gives out its numbers.
//! 2. A number is passed over only if its row is gone for good. At any other row that cannot be sent as it
//!    was, the writer is *cut*: that row and all after it go under new numbers. Others may still be sending
//!    the old ones, and must never get a confirm for a row that the stream lacks.

mod request;
mod sight;
mod target;
mod writer;

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64;

pub use self::request::{
    Answer, Batch, Closed, DialId, Doubt, Encoder, Layout, Messages, News, Number, Numbered, Opened, Order, Step,
};
use self::{sight::Sight, target::Target};
use super::{
    Orders, Policy,
    lease::{Tenure, share::Replica},
    settler::Progress,
    sink::{Manner, Offer, Sink},
    window::BrokerSet,
};
use crate::{
    backoff::RECONNECT,
    message::{Failure, MAX_KEY_BYTES, Micros, Outcome, Reason, Row, RowId, Shut, Track},
};

/// What RabbitMQ's Rust and Node clients hash a key with, to pick a super stream's partition.
const PARTITION_SEED: u32 = 104_729;

pub enum Effect {
    Settled(RowId, Outcome),
    /// Rows that were set aside may go, and those read before now may have been published meanwhile.
    Ready,
    Order(Order),
    Doubt(String, Doubt),
}

struct Outputs {
    effects: VecDeque<Effect>,
    random: fastrand::Rng,
}

impl Outputs {
    fn order(&mut self, order: Order) {
        self.effects.push_back(Effect::Order(order));
    }
}

struct Listed {
    name: String,
    layout: Option<Layout>,
    targets: Vec<Target>,
    /// `None` while a look is under way.
    look_at: Option<Micros>,
    failed_looks: u32,
    sight: Sight,
    /// What the first row that had to wait was addressed to.
    wanted_as: Option<Shut>,
}

impl Listed {
    fn is_failing(&self) -> bool {
        (self.layout.is_none() && self.failed_looks > 0) || self.targets.iter().any(Target::is_failing)
    }

    /// Above every broker's, and the same in each replica whatever the order of its list.
    fn id_in_reach(&self) -> usize {
        BrokerSet::BITS as usize + (xxh3_64(self.name.as_bytes()) >> 33) as usize
    }

    fn is_out_of_reach(&self, is_owner: bool) -> bool {
        if is_owner { self.is_failing() } else { self.sight.has_failed() }
    }

    /// One that fails may have been made anew, with other partitions.
    fn look_due_at(&self, is_owner: bool) -> Option<Micros> {
        self.look_at.filter(|_| self.sight.wants_looks() || (is_owner && (self.layout.is_none() || self.is_failing())))
    }

    fn exchange(&self) -> &str {
        if self.layout == Some(Layout::Stream) { "" } else { &self.name }
    }
}

pub struct Streams {
    policy: Policy,
    encoder: Encoder,
    listed: Vec<Listed>,
    tenure: Tenure,
    may_look: bool,
    /// The links that the step under way is for, and when it was asked.
    underway: Option<(Vec<DialId>, Micros)>,
    outputs: Outputs,
}

impl Streams {
    pub fn new(policy: Policy, names: &[String], encoder: Encoder, random: fastrand::Rng) -> Self {
        let listed = |name: &String| {
            let (layout, targets, sight, wanted_as) = Default::default();
            Listed { name: name.clone(), layout, targets, look_at: Some(0), failed_looks: 0, sight, wanted_as }
        };
        let outputs = Outputs { effects: VecDeque::new(), random };
        Self {
            policy,
            encoder,
            listed: names.iter().map(listed).collect(),
            tenure: Tenure::default(),
            may_look: false,
            underway: None,
            outputs,
        }
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.outputs.effects.pop_front()
    }

    /// An exchange that only shares its name with a stream is an exchange like any other.
    pub fn assign_track(&self, row: &mut Row) {
        let message = &row.message;
        let is_for = |listed: &Listed| {
            message.stream_name() == listed.name
                && (message.exchange.is_empty() || listed.layout != Some(Layout::Stream))
        };
        row.track = self.listed.iter().position(is_for).map(|place| place as Track);
    }

    /// `is_declared` says that `[topology]` has had its chance.
    pub fn advance(&mut self, now: Micros, tenure: Tenure, is_declared: bool) {
        (self.tenure, self.may_look) = (tenure, is_declared);
        for (place, listed) in self.listed.iter_mut().enumerate() {
            if self.may_look && listed.look_due_at(tenure.slots != 0).is_some_and(|at| at <= now) {
                listed.look_at = None;
                self.outputs.order(Order::Look(place));
            }
            listed.targets.iter_mut().for_each(|target| target.advance(now, tenure, &self.policy, &mut self.outputs));
        }
    }

    pub fn hear(&mut self, now: Micros, news: News) {
        let link = match news {
            News::Looked(place, layout) => return self.looked(now, place, layout),
            News::Up { link, .. }
            | News::Sequences { link, .. }
            | News::Confirmed { link, .. }
            | News::Down { link, .. } => link,
        };
        let Some(target) = targets(&mut self.listed).find(|target| target.link == link) else { return };
        match news {
            News::Looked(..) => {}
            News::Up { max_message_bytes, .. } => target.up(max_message_bytes),
            News::Sequences { last, .. } => target.sequences(now, &last, &mut self.outputs),
            News::Confirmed { numbers, .. } => target.confirmed(now, &numbers, &mut self.outputs),
            News::Down { may_have_gap, .. } => target.down(now, may_have_gap, &mut self.outputs),
        }
    }

    /// One commit numbers the rows of all streams.
    pub fn next_step(&mut self, now: Micros, orders: &Orders, marks: Progress) -> Option<Step> {
        if self.underway.is_some() {
            return None;
        }
        for listed in &mut self.listed {
            let is_paused = orders.pause_of(listed.exchange()).is_some();
            if let Some(target) = listed.targets.iter_mut().find(|target| target.wants_step(is_paused)) {
                self.underway = Some((vec![target.link], now));
                return Some(target.step(&self.policy, &mut self.outputs));
            }
        }
        let waiting = targets(&mut self.listed).filter(|target| target.writer.has_unnumbered());
        let (links, batches): (Vec<_>, Vec<_>) =
            waiting.filter_map(|target| Some((target.link, target.writer.start_numbering(marks)?))).unzip();
        let server = batches.first()?.tickets[0].server;
        self.underway = Some((links, now));
        Some(Step::Number { server, batches })
    }

    pub fn answered(&mut self, now: Micros, mut answer: Option<Answer>) {
        let (links, asked_at) = self.underway.take().expect("a step is under way");
        for target in targets(&mut self.listed).filter(|target| links.contains(&target.link)) {
            match &mut answer {
                None => target.give_up(now, &mut self.outputs),
                Some(Answer::Opened(opened)) => target.opened(std::mem::take(opened), &mut self.outputs),
                Some(Answer::Fetched(page)) => {
                    target.fetched(now, asked_at, std::mem::take(page), &self.encoder, &mut self.outputs)
                }
                Some(Answer::Numbered(still_open)) => target.numbered(now, still_open, &mut self.outputs),
            }
        }
    }

    /// Gives up the streams that have any of these publishes, and leaves the others in the list.
    pub fn recall(&mut self, now: Micros, ids: &mut Vec<RowId>) {
        for target in targets(&mut self.listed) {
            let (own, before): (rustc_hash::FxHashSet<RowId>, _) = (target.writer.unconfirmed().collect(), ids.len());
            ids.retain(|id| !own.contains(id));
            if ids.len() < before {
                target.give_up(now, &mut self.outputs);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        let looks = self
            .listed
            .iter()
            .filter_map(|listed| listed.look_due_at(self.tenure.slots != 0))
            .filter(|_| self.may_look);
        let targets = self.listed.iter().flat_map(|listed| &listed.targets);
        looks.chain(targets.filter_map(|target| target.next_deadline(self.tenure, &self.policy))).min()
    }

    /// The exchanges for which rows may be at the broker, or about to be, that the window knows nothing of.
    pub fn resending(&self) -> impl Iterator<Item = &str> {
        let is_busy = |target: &Target| {
            target.is_resending() || self.underway.iter().any(|(links, _)| links.contains(&target.link))
        };
        self.listed.iter().filter(move |listed| listed.targets.iter().any(is_busy)).map(Listed::exchange)
    }

    pub fn is_failing(&self) -> bool {
        self.listed.iter().any(|listed| listed.is_out_of_reach(self.tenure.slots != 0))
    }

    /// A replica shows that it reaches a stream only while another says that it does not.
    pub fn compare_with<'a>(&mut self, others: impl Iterator<Item = &'a Replica> + Clone) {
        for listed in &mut self.listed {
            let id = listed.id_in_reach();
            listed.sight.set_lost_elsewhere(others.clone().any(|other| other.report.reach.lost.contains(&id)));
        }
    }

    /// For a `Reach`, like `lost`.
    pub fn steady(&self, now: Micros) -> impl Iterator<Item = usize> {
        self.listed.iter().filter(move |listed| listed.sight.is_steady(now)).map(Listed::id_in_reach)
    }

    pub fn lost(&self, now: Micros) -> impl Iterator<Item = usize> {
        let is_lost =
            move |listed: &&Listed| listed.sight.is_lost(now) && listed.is_out_of_reach(self.tenure.slots != 0);
        self.listed.iter().filter(is_lost).map(Listed::id_in_reach)
    }

    pub fn has_rows_waiting(&self) -> bool {
        self.tenure.slots != 0 && self.listed.iter().any(|listed| listed.wanted_as.is_some())
    }

    pub fn shut(&self) -> impl Iterator<Item = &Shut> {
        self.listed.iter().filter(|listed| listed.is_failing()).filter_map(|listed| listed.wanted_as.as_ref())
    }

    /// After a restart the window meets the waiting rows again.
    pub fn forget_waiting(&mut self) {
        self.listed.iter_mut().for_each(|listed| listed.wanted_as = None);
    }

    fn looked(&mut self, now: Micros, place: usize, layout: Option<Layout>) {
        let listed = &mut self.listed[place];
        listed.failed_looks += 1;
        listed.sight.looked(now, layout.is_some());
        listed.look_at = Some(now + RECONNECT.after(listed.failed_looks, &mut self.outputs.random));
        let Some(layout) = layout.filter(|layout| listed.layout.as_ref() != Some(layout)) else { return };
        listed.targets.iter_mut().for_each(|target| target.give_up(now, &mut self.outputs));
        listed.targets = match &layout {
            Layout::Stream => vec![Target::new(listed.name.clone())],
            Layout::Partitions(streams) => streams.iter().cloned().map(Target::new).collect(),
        };
        listed.layout = Some(layout);
        self.outputs.effects.push_back(Effect::Ready);
    }

    fn offer(&mut self, track: Track, row: &mut Row, manner: Manner) -> Offer {
        let (listed, message) = (&mut self.listed[usize::from(track)], &row.message);
        if message.exchange.is_empty() && matches!(listed.layout, Some(Layout::Partitions(_))) {
            return Offer::Refused(Failure::new(
                Reason::Invalid,
                "routing_key: names a super stream, which must be the row's exchange",
            ));
        }
        let key = message.ordering_key.as_ref().unwrap_or(&message.message_id);
        let partition = match listed.targets.len() {
            0 | 1 => 0,
            _ if key.len() > MAX_KEY_BYTES => {
                let error = format!("ordering_key: longer than the {MAX_KEY_BYTES} bytes that may pick a partition");
                return Offer::Refused(Failure::new(Reason::Invalid, error));
            }
            count => {
                murmur3::murmur3_32(&mut key.as_bytes(), PARTITION_SEED).expect("a slice can be read") as usize % count
            }
        };
        let Some(target) = listed.targets.get_mut(partition).filter(|target| target.is_ready(self.tenure)) else {
            let routing_key = message.exchange.is_empty().then(|| message.routing_key.clone());
            listed.wanted_as.get_or_insert(Shut {
                exchange: message.exchange.clone(),
                routing_key,
                reason: Reason::Unavailable,
            });
            return Offer::SetAside;
        };
        match target.take(row, manner.checked_at, &self.encoder, &mut self.outputs) {
            Ok(()) => {
                row.message.body = Vec::new();
                Offer::Taken { is_apart: false }
            }
            Err(error) => Offer::Refused(Failure::new(Reason::Invalid, error)),
        }
    }
}

fn targets(listed: &mut [Listed]) -> impl Iterator<Item = &mut Target> {
    listed.iter_mut().flat_map(|listed| &mut listed.targets)
}

/// Rows for a listed stream go to it, and all others to the queues' sink.
pub struct Fork<'a, S> {
    pub streams: &'a mut Streams,
    pub queues: &'a mut S,
}

impl<S: Sink> Sink for Fork<'_, S> {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        match row.track {
            Some(track) => self.streams.offer(track, row, manner),
            None => self.queues.offer(now, row, manner),
        }
    }
}
