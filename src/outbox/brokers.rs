//! Which broker a row is for, and how each link is doing.

use super::{lease::share::Reach, window::BrokerSet};
use crate::{
    config::broker_of,
    message::{BrokerId, Micros, Outcome, Row, SECOND},
    pattern::Pattern,
};

/// After this many links in a row have ended with no answer to their publishes, the broker is down
/// in all but name, until one answers or lasts.
const FRUITLESS_LINKS: u32 = 3;
const LASTING: Micros = 5 * SECOND;
/// Longer than the pause between reconnects, so that by then every replica has met the same.
pub(super) const SETTLED: Micros = 3 * SECOND;

pub struct Broker {
    pub exchanges: Vec<Pattern>,
    pub confirm_timeout: Micros,
    pub health: LinkHealth,
}

pub struct Brokers(pub Vec<Broker>);

impl Brokers {
    /// A replay to one queue stays on the row's own broker.
    pub(super) fn assign(&self, row: &mut Row) {
        let exchange = row.message.original.as_deref().map_or(&row.message.exchange, |[exchange, _]| exchange);
        row.broker = broker_of(exchange, self.0.iter().map(|broker| &*broker.exchanges));
    }

    pub(super) fn health(&mut self, broker: BrokerId) -> &mut LinkHealth {
        &mut self.0[broker].health
    }

    pub(super) fn up(&self) -> BrokerSet {
        let brokers = self.0.iter().enumerate();
        brokers.fold(0, |set, (id, broker)| set | BrokerSet::from(broker.health.state == LinkState::Up) << id)
    }

    pub(super) fn any_works(&self, now: Micros) -> bool {
        self.0.iter().any(|broker| broker.health.works(now))
    }

    /// With one broker, being ready says it all.
    pub(super) fn reach(&self, now: Micros) -> Reach {
        LinkHealth::reach(now, self.0.iter().filter(|_| self.0.len() > 1).map(|broker| &broker.health))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LinkState {
    #[default]
    Down,
    Up,
    Blocked,
}

#[derive(Clone, Default)]
pub struct LinkHealth {
    state: LinkState,
    since: Micros,
    /// When it last began to work, or ceased to. `None` until it has worked.
    turned_at: Option<Micros>,
    has_lost_rows: bool,
    fruitless_links: u32,
}

impl LinkHealth {
    pub fn state(&self) -> LinkState {
        self.state
    }

    pub fn change(&mut self, now: Micros, state: LinkState) {
        let worked = self.works(now);
        self.fruitless_links += u32::from(state == LinkState::Down && self.has_lost_rows);
        (self.state, self.since, self.has_lost_rows) = (state, now, false);
        if self.works(now) != worked {
            self.turned_at = Some(now);
        }
    }

    pub fn settled(&mut self, outcome: &Outcome) {
        self.has_lost_rows = *outcome == Outcome::LinkFault;
        if !self.has_lost_rows {
            self.fruitless_links = 0;
        }
    }

    pub fn is_flapping(&self, now: Micros) -> bool {
        self.fruitless_links >= FRUITLESS_LINKS && (self.state == LinkState::Down || now < self.since + LASTING)
    }

    pub fn works(&self, now: Micros) -> bool {
        self.state != LinkState::Down && !self.is_flapping(now)
    }

    pub fn reach<'a>(now: Micros, links: impl Iterator<Item = &'a Self>) -> Reach {
        let mut reach = Reach::default();
        for (id, link) in links.enumerate().filter(|(_, link)| link.turned_at.is_none_or(|at| now >= at + SETTLED)) {
            if link.works(now) { &mut reach.steady } else { &mut reach.lost }.push(id);
        }
        reach
    }
}
