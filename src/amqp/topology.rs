//! Declares what `[topology]` asks for, and looks at it for `doctor`.

use std::fmt;

use anyhow::{Result, anyhow, bail};
use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
    types::{FieldTable, ShortString},
};
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::{
    connection::{Connection, describe},
    headers,
};
use crate::config::{
    self,
    topology::{Binding, Exchange, Queue, Topology},
};

enum Declaration<'a> {
    Exchange(&'a Exchange),
    Queue(&'a Queue),
    Binding(&'a Binding),
}

/// On a connection of its own, for a process that publishes nothing.
pub async fn declare_topology(broker: &config::Broker, name: &str, turn: usize) -> Result<Vec<String>> {
    if Declaration::all(&broker.topology).is_empty() {
        return Ok(Vec::new());
    }
    let connection = Connection::open(broker, name, turn).await?;
    let refusals = declare(&connection, broker).await;
    connection.close().await;
    refusals
}

/// Returns the broker's refusals.
pub async fn declare(connection: &Connection, broker: &config::Broker) -> Result<Vec<String>> {
    let declaring = timeout(broker.timeout * 3, declare_all(connection, &broker.topology));
    declaring.await.map_err(|_| anyhow!("the broker did not answer a declaration in time"))?
}

async fn declare_all(connection: &Connection, topology: &Topology) -> Result<Vec<String>> {
    let mut refusals = Vec::new();
    for declaration in Declaration::all(topology) {
        // A refusal closes the channel.
        if let Err(refusal) = declaration.make(&connection.channel().await?).await {
            refusals.push(format!("{declaration}: {refusal}"));
        }
    }
    Ok(refusals)
}

pub enum Inspection {
    Sound,
    Missing,
    Refused(String),
}

/// Creates nothing. Declaring what exists changes nothing, and shows whether the two agree.
pub async fn inspect(connection: &Connection, topology: &Topology) -> Result<Vec<(String, Inspection)>> {
    let mut inspections = Vec::new();
    for declaration in Declaration::all(topology) {
        let inspection = match declaration {
            Declaration::Exchange(exchange) if !exchange_exists(connection, &exchange.name).await.unwrap_or(true) => {
                Inspection::Missing
            }
            Declaration::Queue(queue) if !queue_exists(connection, &queue.name).await.unwrap_or(true) => {
                Inspection::Missing
            }
            Declaration::Binding(Binding { exchange, queue, .. }) => {
                let has_exchange = topology.exchanges.iter().any(|own| own.name == *exchange)
                    || exchange_exists(connection, exchange).await.unwrap_or(true);
                let has_queue = topology.queues.iter().any(|own| own.name == *queue)
                    || queue_exists(connection, queue).await.unwrap_or(true);
                match (has_exchange, has_queue) {
                    (true, true) => continue,
                    (false, _) => Inspection::Refused("there is no such exchange".into()),
                    (_, false) => Inspection::Refused("there is no such queue".into()),
                }
            }
            _ => match declaration.make(&connection.channel().await?).await {
                Ok(()) => Inspection::Sound,
                Err(refusal) => Inspection::Refused(refusal.to_string()),
            },
        };
        inspections.push((declaration.to_string(), inspection));
    }
    Ok(inspections)
}

impl fmt::Display for Declaration<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(exchange) => write!(formatter, "the exchange {:?}", exchange.name),
            Self::Queue(queue) => write!(formatter, "the queue {:?}", queue.name),
            Self::Binding(binding) => write!(formatter, "the binding of {:?} to {:?}", binding.queue, binding.exchange),
        }
    }
}

impl<'a> Declaration<'a> {
    fn all(topology: &'a Topology) -> Vec<Self> {
        (topology.exchanges.iter().map(Self::Exchange))
            .chain(topology.queues.iter().map(Self::Queue))
            .chain(topology.bindings.iter().map(Self::Binding))
            .collect()
    }

    async fn make(&self, channel: &Channel) -> Result<()> {
        let made = match self {
            Self::Exchange(exchange) => {
                let kind = ExchangeKind::Custom(exchange.kind.as_deref().unwrap_or("topic").to_lowercase());
                let alternate = exchange.alternate_exchange.as_deref().map(|name| ("alternate-exchange", name));
                let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
                let arguments = arguments(&exchange.arguments, alternate)?;
                channel.exchange_declare(ShortString::try_new(&exchange.name)?, kind, options, arguments).await
            }
            Self::Queue(queue) => {
                let kind = queue.kind.as_deref().unwrap_or("quorum").to_lowercase();
                let options = QueueDeclareOptions { durable: true, ..Default::default() };
                let arguments = arguments(&queue.arguments, Some(("x-queue-type", &kind)))?;
                channel.queue_declare(ShortString::try_new(&queue.name)?, options, arguments).await.map(drop)
            }
            Self::Binding(binding) => {
                let [queue, exchange, key] =
                    [&binding.queue, &binding.exchange, &binding.routing_key].map(ShortString::try_new);
                let arguments = arguments(&binding.arguments, None)?;
                channel.queue_bind(queue?, exchange?, key?, QueueBindOptions::default(), arguments).await
            }
        };
        made.map_err(|error| anyhow!(describe(&error)))
    }
}

fn arguments(given: &Map<String, Value>, extra: Option<(&str, &str)>) -> Result<FieldTable> {
    let mut all = given.clone();
    all.extend(extra.map(|(name, value)| (name.to_owned(), value.into())));
    let table = headers::from_json(&Value::Object(all).to_string());
    Ok(table.map_err(|problem| anyhow!("arguments: {problem}"))?.unwrap_or_default())
}

/// An error means that the broker would not say, as recent ones do without `configure` permission.
pub async fn exchange_exists(connection: &Connection, name: &str) -> Result<bool> {
    let Ok(name) = ShortString::try_new(name) else { return Ok(false) };
    if name.as_str().is_empty() {
        return Ok(true);
    }
    let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let channel = connection.channel().await?;
    is_found(channel.exchange_declare(name, ExchangeKind::Direct, options, FieldTable::default()).await)
}

/// AMQP has no way to ask, but declaring a queue that exists as a stream shows whether it is one.
pub async fn is_stream(connection: &Connection, name: &str) -> Result<bool> {
    if name.is_empty() || !queue_exists(connection, name).await? {
        return Ok(false);
    }
    let queue = Queue { name: name.into(), kind: Some("stream".into()), arguments: Map::new() };
    let refusal = Declaration::Queue(&queue).make(&connection.channel().await?).await.err();
    let of_streams = ["arg 'x-max-age'", "arg 'x-stream-", "arg 'x-initial-cluster-size'"];
    Ok(refusal.is_none_or(|refusal| of_streams.iter().any(|argument| refusal.to_string().contains(argument))))
}

async fn queue_exists(connection: &Connection, name: &str) -> Result<bool> {
    let (name, options) = (ShortString::try_new(name)?, QueueDeclareOptions { passive: true, ..Default::default() });
    is_found(connection.channel().await?.queue_declare(name, options, FieldTable::default()).await.map(drop))
}

fn is_found(declared: lapin::Result<()>) -> Result<bool> {
    match declared.map_err(|error| describe(&error)) {
        Ok(()) => Ok(true),
        Err(error) if error.contains("NOT_FOUND") => Ok(false),
        Err(error) => bail!(error),
    }
}
