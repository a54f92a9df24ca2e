//! Runs the intakes on a thread of their own, so that nothing else can make them miss a heartbeat.

mod chores;
mod intake;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

use self::intake::QueueDriver;
use super::{Clock, random_seed, reconnect_pause};
use crate::{
    config::Settings,
    postgres::Store,
    telemetry::{InboxJob, QueueReporter, Telemetry},
};

#[derive(Default)]
pub struct Inbox {
    stop: watch::Sender<()>,
    ended: Option<oneshot::Receiver<()>>,
}

impl Inbox {
    pub fn start(&mut self, all: &[Arc<Settings>], telemetry: &Arc<Telemetry>, clock: Clock) -> Result<()> {
        let queues = all.iter().flat_map(|settings| settings.inbox.queues.iter().map(move |queue| (settings, queue)));
        let parts: Vec<_> = queues
            .map(|(settings, queue)| Ok((settings.clone(), queue.clone(), random_seed()?)))
            .collect::<Result<_>>()?;
        if parts.is_empty() || self.is_running() {
            return Ok(());
        }
        let ((end, ended), stop, telemetry) = (oneshot::channel(), self.stop.subscribe(), telemetry.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("inbox".into()).spawn(move || {
            let drive = async |(settings, queue, seed): (Arc<Settings>, String, _)| {
                let (mut stop, reporter) = (stop.clone(), telemetry.add_queue(settings.queue_label(&queue)));
                let store = tokio::select! {
                    store = open(&settings, &queue, &reporter) => store,
                    _ = stop.changed() => return,
                };
                QueueDriver::new(queue, store, reporter).run(clock, seed, stop).await
            };
            runtime.block_on(join_all(parts.into_iter().map(drive)));
            let _ = end.send(());
            runtime.shutdown_background();
        })?;
        self.ended = Some(ended);
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.ended.is_some()
    }

    /// A second call ends the wait for the last batch.
    pub fn stop(&self) {
        self.stop.send_replace(());
    }

    pub async fn ended(&mut self) -> Result<()> {
        let Some(ended) = &mut self.ended else { return Ok(()) };
        let ended = ended.await.map_err(|_| anyhow!("the inbox's thread has failed"));
        self.ended = None;
        ended
    }
}

async fn open(settings: &Arc<Settings>, queue: &str, reporter: &QueueReporter) -> Store {
    let mut failures = 0;
    loop {
        sleep(reconnect_pause(failures)).await;
        let opened = Store::of_queue(settings.clone(), queue).await;
        match reporter.report(InboxJob::Leasing, opened) {
            Some(store) => return store,
            None => failures += 1,
        }
    }
}
