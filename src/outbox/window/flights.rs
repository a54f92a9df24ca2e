//! The publishes that await their confirm, broker by broker.

use super::{
    brokers::BrokerSet,
    watch::{Flight, Watch},
};
use crate::{
    message::{BrokerId, Micros, Row, RowId},
    outbox::Policy,
};

pub struct Flights {
    watches: Vec<Watch>,
    up: BrokerSet,
}

impl Flights {
    pub fn new(policy: &Policy) -> Self {
        Self { watches: (0..policy.brokers).map(|_| Watch::default()).collect(), up: 0 }
    }

    /// Those that take rows. One that was blocked has had as long as it needed.
    pub fn set_up(&mut self, now: Micros, up: BrokerSet) {
        let back = up & !std::mem::replace(&mut self.up, up);
        self.watches
            .iter_mut()
            .enumerate()
            .filter(|(id, _)| back >> id & 1 == 1)
            .for_each(|(_, watch)| watch.restart_clocks(now));
    }

    pub fn up(&self) -> BrokerSet {
        self.up
    }

    pub fn at(&self, broker: BrokerId) -> &Watch {
        &self.watches[broker]
    }

    pub fn at_mut(&mut self, broker: BrokerId) -> &mut Watch {
        &mut self.watches[broker]
    }

    pub fn len(&self) -> usize {
        self.watches.iter().map(Watch::len).sum()
    }

    pub fn bytes(&self) -> usize {
        self.watches.iter().map(Watch::bytes).sum()
    }

    pub fn broker_of(&self, id: RowId) -> Option<BrokerId> {
        self.watches.iter().position(|watch| watch.contains(id))
    }

    /// The size of the publishes that other rows should wait for: not those that may never be confirmed,
    /// nor those of a blocked broker while another takes rows.
    pub fn prompt_bytes(&self) -> usize {
        let watches = self.watches.iter().enumerate().filter(|(id, _)| self.up == 0 || self.up >> id & 1 == 1);
        watches.map(|(_, watch)| watch.prompt_bytes()).sum()
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.watches.iter().flat_map(Watch::rows)
    }

    pub fn remove(&mut self, now: Micros, id: RowId, is_confirmed: bool) -> Flight {
        let broker = self.broker_of(id).expect("each publish has one outcome");
        self.watches[broker].remove(now, id, is_confirmed)
    }

    pub fn watch_at(&self) -> Option<Micros> {
        let watches = self.watches.iter().enumerate().filter(|(id, _)| self.up >> id & 1 == 1);
        watches.filter_map(|(_, watch)| watch.watch_at()).min()
    }
}
