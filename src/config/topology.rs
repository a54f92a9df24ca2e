//! Exchanges, queues and bindings to declare on connect.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::source::Source;
use crate::message::{BrokerId, MAIN_BROKER};

#[derive(Clone, Default, PartialEq)]
pub struct Topology {
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub alternate_exchange: Option<String>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub exchange: String,
    pub queue: String,
    #[serde(default)]
    pub routing_key: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SuperStream {
    name: String,
    partitions: u8,
    #[serde(default)]
    arguments: Map<String, Value>,
}

impl Topology {
    pub fn add_all(&mut self, other: &Self) {
        fn unite<T: Clone + PartialEq>(own: &mut Vec<T>, other: &[T]) {
            own.extend(other.iter().filter(|item| !own.contains(item)).cloned().collect::<Vec<_>>());
        }
        unite(&mut self.exchanges, &other.exchanges);
        unite(&mut self.queues, &other.queues);
        unite(&mut self.bindings, &other.bindings);
    }

    /// An exchange belongs where its rows go, with its bindings and its alternate. A queue belongs with its
    /// bindings, and on the main broker if it has none.
    pub(super) fn part_for(&self, broker: BrokerId, broker_of: impl Fn(&str) -> BrokerId) -> Self {
        let belongs = |name: &str| {
            let before_it = self.exchanges.iter().filter(|other| other.alternate_exchange.as_deref() == Some(name));
            before_it.map(|other| &*other.name).chain([name]).any(|name| broker_of(name) == broker)
        };
        let mut part = self.clone();
        part.bindings.retain(|binding| belongs(&binding.exchange));
        let is_bound = |queue: &Queue, bindings: &[Binding]| bindings.iter().any(|bound| bound.queue == queue.name);
        part.queues.retain(|queue| {
            is_bound(queue, &part.bindings) || (broker == MAIN_BROKER && !is_bound(queue, &self.bindings))
        });
        part.exchanges.retain(|exchange| belongs(&exchange.name));
        part
    }

    /// As `rabbitmq-streams add_super_stream` makes one.
    fn add(&mut self, SuperStream { name, partitions, arguments }: SuperStream) {
        let only = |name: &str, value: Value| Map::from_iter([(name.to_owned(), value)]);
        for number in 0..partitions {
            let (queue, order) = (format!("{name}-{number}"), only("x-stream-partition-order", number.into()));
            self.queues.push(Queue { name: queue.clone(), kind: Some("stream".into()), arguments: arguments.clone() });
            self.bindings.push(Binding {
                exchange: name.clone(),
                queue,
                routing_key: number.to_string(),
                arguments: order,
            });
        }
        let arguments = only("x-super-stream", true.into());
        self.exchanges.push(Exchange { name, kind: Some("direct".into()), alternate_exchange: None, arguments });
    }

    pub(super) fn load(source: &mut Source) -> Self {
        let mut topology = Self {
            exchanges: source.tables("topology.exchanges"),
            queues: source.tables("topology.queues"),
            bindings: source.tables("topology.bindings"),
        };
        for super_stream in source.tables::<SuperStream>("topology.super_streams") {
            if super_stream.partitions == 0 {
                source.problem("topology.super_streams", "expected from 1 to 255 partitions");
            }
            topology.add(super_stream);
        }
        for kind in topology.queues.iter().filter_map(|queue| queue.kind.as_deref()) {
            if !["quorum", "classic", "stream"].contains(&kind.to_lowercase().as_str()) {
                source
                    .problem("topology.queues", format!("expected the type quorum, classic or stream, found {kind:?}"));
            }
        }
        let names = (topology.exchanges.iter().map(|exchange| &exchange.name))
            .chain(topology.queues.iter().map(|queue| &queue.name))
            .chain(topology.bindings.iter().flat_map(|binding| [&binding.exchange, &binding.queue]));
        if names.map(String::len).any(|bytes| !(1..=255).contains(&bytes)) {
            source.problem("topology", "a name must have from 1 to 255 bytes");
        }
        topology
    }
}
