//! Runs the intakes on a thread of their own, so that nothing else can make them miss a heartbeat.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::sync::{oneshot, watch};

use super::{Clock, intake::QueueDriver, random_seed};
use crate::{postgres::Store, telemetry::Telemetry};

pub struct Inbox {
    stop: watch::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Inbox {
    /// `store` is of the inbox.
    pub fn start(store: &Store, telemetry: &Arc<Telemetry>, clock: Clock) -> Result<Self> {
        let queues = store.settings.inbox.queues.iter();
        let parts: Vec<_> =
            queues.map(|queue| Ok((queue.clone(), store.of_queue(queue), random_seed()?))).collect::<Result<_>>()?;
        let ((stop, signals), (end, ended), telemetry) = (watch::channel(()), oneshot::channel(), telemetry.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("inbox".into()).spawn(move || {
            let drive = async |(queue, store, seed)| {
                QueueDriver::new(queue, store, telemetry.clone()).run(clock, seed, signals.clone()).await
            };
            runtime.block_on(join_all(parts.into_iter().map(drive)));
            let _ = end.send(());
            runtime.shutdown_background();
        })?;
        Ok(Self { stop, ended })
    }

    /// A second call ends the wait for the last batch.
    pub fn stop(&self) {
        self.stop.send_replace(());
    }

    pub async fn ended(&mut self) -> Result<()> {
        (&mut self.ended).await.map_err(|_| anyhow!("the inbox's thread has failed"))
    }
}
