//! The tasks that wait on a server for the main loop, retrying and reporting as they go.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{driver::Event, reconnect_pause};
use crate::{
    amqp::Link,
    config::Settings,
    message::RowId,
    pipeline::{Read, Write},
    postgres::Store,
    telemetry::{Job, Telemetry},
};

/// A replica that stands by gives its spare connections back.
const IDLE_CONNECTION: Duration = Duration::from_secs(60);

pub async fn reader(
    mut store: Store,
    mut reads: mpsc::Receiver<Read>,
    events: mpsc::Sender<Event>,
    telemetry: Arc<Telemetry>,
) {
    let mut failures = 0;
    while let Some(read) = next(&mut reads, &mut store).await {
        let reply = store.read(&read).await;
        if let Err(error) = &reply {
            telemetry.failing(Job::Reading, error);
            sleep(reconnect_pause(failures)).await;
            failures += 1;
        } else if std::mem::take(&mut failures) > 0 {
            telemetry.working(Job::Reading);
        }
        let _ = events.send(Event::Read(reply.ok())).await;
    }
}

/// A write is retried until it succeeds: its rows are at the broker, and must not be sent again.
pub async fn writer(
    mut store: Store,
    mut writes: mpsc::Receiver<Write>,
    events: mpsc::Sender<Event>,
    telemetry: Arc<Telemetry>,
) {
    let mut stuck: Vec<RowId> = Vec::new();
    while let Some(write) = next(&mut writes, &mut store).await {
        let mut failures = 0;
        let unmarked = loop {
            match store.write(&write).await {
                Ok(unmarked) => break unmarked,
                Err(error) => telemetry.failing(Job::Marking, &error),
            }
            let _ = events.send(Event::WriteFailing).await;
            sleep(reconnect_pause(failures)).await;
            failures += 1;
        };
        stuck.retain(|id| write.marks.binary_search_by_key(id, |mark| mark.id).is_err());
        if let Some(id) = unmarked.ids.first().filter(|_| stuck.is_empty()) {
            let cause =
                unmarked.error.unwrap_or_else(|| anyhow!("another session has it locked, or the mark has no effect"));
            telemetry.failing(Job::Marking, &cause.context(format!("row {id} is confirmed but cannot be marked")));
        }
        stuck.extend(&unmarked.ids);
        if stuck.is_empty() {
            telemetry.working(Job::Marking);
        }
        let _ = events.send(Event::Written { write, unmarked: unmarked.ids }).await;
    }
}

async fn next<T>(requests: &mut mpsc::Receiver<T>, store: &mut Store) -> Option<T> {
    if let Ok(request) = timeout(IDLE_CONNECTION, requests.recv()).await {
        return request;
    }
    store.session().disconnect();
    requests.recv().await
}

/// Opens links to the broker, taking its nodes in turn.
pub struct Dialler {
    settings: Arc<Settings>,
    telemetry: Arc<Telemetry>,
    dialling: JoinHandle<(Link, usize)>,
    next_node: usize,
}

impl Dialler {
    pub fn start(settings: Arc<Settings>, telemetry: Arc<Telemetry>) -> Self {
        let dialling = tokio::task::spawn_local(dial(settings.clone(), telemetry.clone(), 0, 0));
        Self { settings, telemetry, dialling, next_node: 0 }
    }

    /// Call `redial` before calling this again.
    pub async fn link(&mut self) -> Link {
        let (link, node) = (&mut self.dialling).await.expect("dialling does not panic");
        self.next_node = node + 1;
        link
    }

    pub fn redial(&mut self) {
        self.dialling =
            tokio::task::spawn_local(dial(self.settings.clone(), self.telemetry.clone(), self.next_node, 1));
    }
}

async fn dial(settings: Arc<Settings>, telemetry: Arc<Telemetry>, mut node: usize, mut failures: u32) -> (Link, usize) {
    loop {
        sleep(reconnect_pause(failures)).await;
        match Link::open(settings.broker.clone(), settings.relay.name.clone(), node).await {
            Ok((link, refusals)) => {
                for error in refusals.iter().filter(|refusal| telemetry.should_log(refusal)) {
                    tracing::error!(error, "the broker refused a declaration from [topology]");
                }
                if telemetry.should_log("connected to the broker") {
                    tracing::info!(address = link.address(), "connected to the broker");
                }
                telemetry.board().broker_address = Some(link.address().to_owned());
                telemetry.metrics.connections.inc();
                telemetry.working(Job::Broker);
                return (link, node);
            }
            Err(error) => telemetry.failing(Job::Broker, &error),
        }
        node += 1;
        failures += 1;
    }
}
