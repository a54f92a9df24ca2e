//! Runs a task for each link to a stream and for each look at a name, and reports on them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::{sync::mpsc, task::AbortHandle};

use crate::{
    config::Settings,
    outbox::streams::{LinkId, News, Order},
    stream,
    telemetry::{Job, Reporter},
};

/// The window bounds what these channels can hold.
pub struct StreamLinks {
    settings: Arc<Settings>,
    telemetry: Reporter,
    links: FxHashMap<LinkId, (mpsc::UnboundedSender<Order>, AbortHandle)>,
    sender: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
}

impl StreamLinks {
    pub fn new(settings: Arc<Settings>, telemetry: Reporter) -> Self {
        let (sender, news) = mpsc::unbounded_channel();
        Self { settings, telemetry, links: FxHashMap::default(), sender, news }
    }

    pub fn carry_out(&mut self, order: Order) {
        match order {
            Order::Look(place) => {
                let (settings, telemetry, sender) = self.handles();
                tokio::task::spawn_local(async move {
                    let layout = stream::look(&settings, &settings.streams.names[place]).await;
                    let _ = sender.send(News::Looked(
                        place,
                        layout.inspect_err(|error| telemetry.failing(Job::Streams, error)).ok(),
                    ));
                });
            }
            Order::Dial { link, stream } => {
                let ((settings, telemetry, sender), (orders, queue)) = (self.handles(), mpsc::unbounded_channel());
                let task = tokio::task::spawn_local(async move {
                    let (error, may_have_gap) =
                        stream::serve(&settings, link, &stream, queue, |news| drop(sender.send(news))).await;
                    telemetry.failing(Job::Streams, &error);
                    let _ = sender.send(News::Down { link, may_have_gap });
                });
                self.links.insert(link, (orders, task.abort_handle()));
            }
            Order::HangUp(link) => self.links.remove(&link).into_iter().for_each(|(_, task)| task.abort()),
            Order::Ask { link, .. } | Order::Send { link, .. } => {
                self.links
                    .get(&link)
                    .into_iter()
                    .zip([order])
                    .for_each(|((orders, _), order)| drop(orders.send(order)));
            }
        }
    }

    pub async fn next_news(&mut self) -> News {
        self.news.recv().await.expect("it keeps a sender")
    }

    fn handles(&self) -> (Arc<Settings>, Reporter, mpsc::UnboundedSender<News>) {
        (self.settings.clone(), self.telemetry.clone(), self.sender.clone())
    }
}
