//! Runs a task for each link to a stream and for each look at a name, and reports on them.

use std::{rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;
use tokio::{sync::mpsc, task::AbortHandle};

use crate::{
    config::Settings,
    outbox::streams::{DialId, News, Order},
    stream,
    telemetry::{Job, Reporter},
};

type Tell = Rc<dyn Fn(News)>;

/// The window bounds what these channels can hold.
pub struct StreamLinks {
    settings: Arc<Settings>,
    reporter: Reporter,
    links: FxHashMap<DialId, (mpsc::UnboundedSender<Order>, AbortHandle)>,
    tell: Tell,
}

impl StreamLinks {
    pub fn new(settings: Arc<Settings>, reporter: Reporter, tell: Tell) -> Self {
        Self { settings, reporter, links: FxHashMap::default(), tell }
    }

    pub fn carry_out(&mut self, order: Order) {
        match order {
            Order::Look(place) => {
                let (settings, reporter, tell) = self.handles();
                tokio::task::spawn_local(async move {
                    let layout = stream::look(&settings, &settings.streams.names[place]).await;
                    tell(News::Looked(place, layout.inspect_err(|error| reporter.failing(Job::Streams, error)).ok()));
                });
            }
            Order::Dial { link, stream } => {
                let ((settings, reporter, tell), (orders, queue)) = (self.handles(), mpsc::unbounded_channel());
                let task = tokio::task::spawn_local(async move {
                    let (error, may_have_gap) = stream::serve(&settings, link, &stream, queue, &*tell).await;
                    reporter.failing(Job::Streams, &error);
                    tell(News::Down { link, may_have_gap });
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

    fn handles(&self) -> (Arc<Settings>, Reporter, Tell) {
        (self.settings.clone(), self.reporter.clone(), self.tell.clone())
    }
}

impl Drop for StreamLinks {
    fn drop(&mut self) {
        self.links.values().for_each(|(_, task)| task.abort());
    }
}
