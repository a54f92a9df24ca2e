//! Exchanges, queues and bindings to declare on connect.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::source::Source;

#[derive(Clone, Default)]
pub struct Topology {
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub alternate_exchange: Option<String>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Deserialize)]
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
