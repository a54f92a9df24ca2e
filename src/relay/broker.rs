//! Keeps the sink supplied with a link, taking the broker's nodes in turn, and reports on it.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::anyhow;
use futures_util::FutureExt;
use tokio::{task::JoinHandle, time::sleep};

use super::{Clock, reconnect_pause};
use crate::{
    amqp::{Link, Notice, Publisher},
    config::Settings,
    message::Micros,
    outbox::Event,
    telemetry::{Job, Telemetry},
};

/// Enough for the longest pause between reconnects.
const MANY_FAILURES: u32 = 8;

pub struct Broker {
    settings: Arc<Settings>,
    telemetry: Arc<Telemetry>,
    publisher: Publisher,
    /// Gives the link and the node that it leads to.
    dialling: Option<JoinHandle<(Link, usize)>>,
    node: usize,
    is_reported_down: bool,
}

impl Broker {
    pub fn dial(settings: Arc<Settings>, telemetry: Arc<Telemetry>) -> Self {
        let dialling = Some(tokio::task::spawn_local(dial(settings.clone(), telemetry.clone(), 0, 0)));
        Self {
            publisher: Publisher::new(settings.clone()),
            settings,
            telemetry,
            dialling,
            node: 0,
            is_reported_down: true,
        }
    }

    pub fn sink(&mut self) -> &mut Publisher {
        &mut self.publisher
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        self.publisher.next_deadline()
    }

    /// Ready once it has added events. While `is_flapping`, a new link is not yet good news.
    pub fn poll(
        &mut self,
        clock: Clock,
        is_flapping: bool,
        context: &mut Context<'_>,
        events: &mut Vec<Event>,
    ) -> Poll<()> {
        let now = clock.now();
        if let Some(Poll::Ready(dialled)) = self.dialling.as_mut().map(|dialling| dialling.poll_unpin(context)) {
            let (link, node) = dialled.expect("dialling does not panic");
            (self.dialling, self.node) = (None, node);
            self.publisher.attach(now, link, events);
        }
        if self.is_reported_down && self.dialling.is_none() && !is_flapping {
            self.is_reported_down = false;
            self.telemetry.working(Job::Broker);
        }
        match self.publisher.poll(now, context, events) {
            Some(Notice::Blocked(reason)) => self.telemetry.blocked(reason),
            Some(Notice::Ended(error)) => self.redial(error, is_flapping),
            None => {}
        }
        if events.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub async fn close(self) {
        self.publisher.close().await;
    }

    fn redial(&mut self, error: Option<String>, is_flapping: bool) {
        let failures = if is_flapping { MANY_FAILURES } else { error.is_some().into() };
        match error {
            Some(error) if is_flapping => {
                self.telemetry.failing(Job::Broker, &anyhow!("each connection ends at its first publish: {error}"));
            }
            Some(error) => self.telemetry.failing(Job::Broker, &anyhow!("lost the broker: {error}")),
            None if self.telemetry.should_log("recall") => tracing::warn!("reconnecting, as some confirms do not come"),
            None => {}
        }
        self.telemetry.blocked(None);
        self.is_reported_down = true;
        let dialling = dial(self.settings.clone(), self.telemetry.clone(), self.node + 1, failures);
        self.dialling = Some(tokio::task::spawn_local(dialling));
    }
}

async fn dial(settings: Arc<Settings>, telemetry: Arc<Telemetry>, mut node: usize, mut failures: u32) -> (Link, usize) {
    loop {
        sleep(reconnect_pause(failures)).await;
        match Link::open(settings.main_broker(), &settings.relay.name, node).await {
            Ok((link, refusals)) => {
                telemetry.declared(refusals);
                if telemetry.should_log("connected to the broker") {
                    tracing::info!(address = link.address(), "connected to the broker");
                }
                telemetry.board().broker_address = Some(link.address().to_owned());
                // With the database down too, nothing else would say that the broker is up.
                if telemetry.metrics.connections.get() == 0 {
                    telemetry.working(Job::Broker);
                }
                telemetry.metrics.connections.inc();
                return (link, node);
            }
            Err(error) => telemetry.failing(Job::Broker, &error),
        }
        node += 1;
        failures += 1;
    }
}
