//! Keeps one broker's sink supplied with a link, taking its nodes in turn, and reports on it.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::anyhow;
use futures_util::FutureExt;
use tokio::{task::JoinHandle, time::sleep};

use super::reconnect_pause;
use crate::{
    amqp::{self, Cap, News, Publisher},
    config::{self, Settings},
    message::{BrokerId, Micros, Row, Sender, micros},
    outbox::{
        Event, LinkHealth, LinkState,
        sink::{Manner, Offer, Sink},
    },
    telemetry::{LinkId, LinkReporter, Telemetry},
};

/// Enough for the longest pause between reconnects.
const MANY_FAILURES: u32 = 8;

/// What the outboxes must hear of.
pub enum Heard {
    ByOne(Sender, Event),
    ByAll(LinkId, LinkState),
}

pub struct Link {
    id: LinkId,
    dialler: Dialler,
    pub publisher: Publisher,
    pub health: LinkHealth,
    /// Gives the link and the node that it leads to.
    dialling: Option<JoinHandle<(amqp::Link, usize)>>,
    node: usize,
    is_reported_down: bool,
    news: Vec<News>,
}

#[derive(Clone)]
struct Dialler {
    broker: Arc<config::Broker>,
    name: String,
    reporter: LinkReporter,
}

/// Outboxes that have the same broker share its link. Also returns the links of each outbox.
pub fn dial_all(all: &[Arc<Settings>], telemetry: &Arc<Telemetry>) -> (Vec<Link>, Vec<Vec<LinkId>>) {
    let (mut wanted, mut links_of) = (Vec::<(config::Broker, &Settings, Cap)>::new(), Vec::new());
    for settings in all {
        let Settings { name, relay, brokers, .. } = &**settings;
        let link_to = |broker: &config::Broker| {
            let link = wanted.iter().position(|(known, ..)| known.is_reached_like(broker)).unwrap_or_else(|| {
                let is_taken = wanted.iter().any(|(known, ..)| known.name == broker.name);
                let name = if is_taken { format!("{name}/{}", broker.name) } else { broker.name.clone() };
                wanted.push((config::Broker { name, ..broker.clone() }, settings, Cap::default()));
                wanted.len() - 1
            });
            let (known, _, cap) = &mut wanted[link];
            known.topology.add_all(&broker.topology);
            cap.rows = cap.rows.max(relay.max_unconfirmed / brokers.len());
            cap.bytes = cap.bytes.max(relay.max_unconfirmed_bytes / brokers.len());
            link
        };
        links_of.push(brokers.iter().map(link_to).collect());
    }
    let dial = |(broker, settings, cap): (_, &Settings, _)| {
        Link::dial(broker, settings, settings.is_one_of_many.then_some(cap), telemetry)
    };
    (wanted.into_iter().map(dial).collect(), links_of)
}

impl Link {
    /// `settings` are of an outbox that uses it.
    fn dial(broker: config::Broker, settings: &Settings, shared_cap: Option<Cap>, telemetry: &Arc<Telemetry>) -> Self {
        let reporter = telemetry.add_link(&broker.name);
        let dialler = Dialler { broker: broker.into(), name: settings.relay.name.clone(), reporter };
        Self {
            id: dialler.reporter.id,
            publisher: Publisher::new(micros(settings.retry.initial_backoff), shared_cap),
            health: LinkHealth::default(),
            dialling: Some(tokio::task::spawn_local(dialler.clone().dial(0, 0))),
            dialler,
            node: 0,
            is_reported_down: true,
            news: Vec::new(),
        }
    }

    pub fn poll(&mut self, now: Micros, context: &mut Context<'_>, heard: &mut Vec<Heard>) {
        if let Some(Poll::Ready(dialled)) = self.dialling.as_mut().map(|dialling| dialling.poll_unpin(context)) {
            let (link, node) = dialled.expect("dialling does not panic");
            (self.dialling, self.node) = (None, node);
            self.publisher.attach(now, link);
            heard.push(self.change(now, LinkState::Up));
        }
        // While it flaps, a new link is not yet good news.
        if self.is_reported_down && self.health.works(now) {
            self.is_reported_down = false;
            self.dialler.reporter.working();
        }
        let mut news = std::mem::take(&mut self.news);
        self.publisher.poll(now, context, &mut news);
        heard.extend(news.drain(..).map(|news| self.hear(now, news)));
        self.news = news;
    }

    fn hear(&mut self, now: Micros, news: News) -> Heard {
        match news {
            News::Settled(id, outcome) => {
                self.health.settled(&outcome);
                Heard::ByOne(id.sender, Event::Settled(id.row, outcome))
            }
            News::HasRoom(sender) => Heard::ByOne(sender, Event::SinkHasRoom),
            News::Blocked(reason) => {
                let state = if reason.is_some() { LinkState::Blocked } else { LinkState::Up };
                self.dialler.reporter.blocked(reason);
                self.change(now, state)
            }
            News::Ended(error) => {
                self.redial(error, self.health.is_flapping(now));
                self.change(now, LinkState::Down)
            }
        }
    }

    fn change(&mut self, now: Micros, state: LinkState) -> Heard {
        self.health.change(now, state);
        Heard::ByAll(self.id, state)
    }

    fn redial(&mut self, error: Option<String>, is_flapping: bool) {
        let (failures, reporter) =
            (if is_flapping { MANY_FAILURES } else { error.is_some().into() }, &self.dialler.reporter);
        match error {
            Some(error) if is_flapping => {
                reporter.failing(&anyhow!("each connection ends at its first publish: {error}"))
            }
            Some(error) => reporter.failing(&anyhow!("lost the broker: {error}")),
            None => reporter.recalling(),
        }
        reporter.blocked(None);
        self.is_reported_down = true;
        self.dialling = Some(tokio::task::spawn_local(self.dialler.clone().dial(self.node + 1, failures)));
    }
}

impl Dialler {
    async fn dial(self, mut node: usize, mut failures: u32) -> (amqp::Link, usize) {
        loop {
            sleep(reconnect_pause(failures)).await;
            match amqp::Link::open(&self.broker, &self.name, node).await {
                Ok((link, refusals)) => {
                    self.reporter.connected(link.address(), refusals);
                    return (link, node);
                }
                Err(error) => self.reporter.failing(&error),
            }
            node += 1;
            failures += 1;
        }
    }
}

/// The links as one outbox sees them.
pub struct Outlet<'a> {
    pub links: &'a mut [Link],
    /// The link to each of its brokers.
    pub own: &'a [LinkId],
    pub settings: &'a Settings,
    pub sender: Sender,
}

impl Sink for Outlet<'_> {
    fn offer(&mut self, now: Micros, row: &mut Row, manner: Manner) -> Offer {
        self.links[self.own[row.broker]].publisher.offer(
            now,
            self.sender,
            &self.settings.brokers[row.broker],
            row,
            manner,
        )
    }

    fn is_shared(&self, broker: BrokerId) -> bool {
        self.links[self.own[broker]].publisher.has_others_than(self.sender)
    }
}
