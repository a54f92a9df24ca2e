//! Declares what `[topology]` asks for, and looks up exchanges for `doctor`.

use anyhow::{Result, anyhow, bail};
use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
    types::{FieldTable, ShortString},
};
use serde_json::{Map, Value};

use super::{
    connection::{Connection, describe},
    headers,
};
use crate::config::topology::{Binding, Exchange, Queue, Topology};

enum Declaration<'a> {
    Exchange(&'a Exchange),
    Queue(&'a Queue),
    Binding(&'a Binding),
}

/// Returns the broker's refusals.
pub async fn declare(connection: &Connection, topology: &Topology) -> Result<Vec<String>> {
    let declarations: Vec<_> = (topology.exchanges.iter().map(Declaration::Exchange))
        .chain(topology.queues.iter().map(Declaration::Queue))
        .chain(topology.bindings.iter().map(Declaration::Binding))
        .collect();
    let mut refusals = Vec::new();
    for declaration in declarations {
        // A refusal closes the channel.
        if let Err(refusal) = declaration.make(&connection.channel().await?).await {
            refusals.push(refusal.to_string());
        }
    }
    Ok(refusals)
}

impl Declaration<'_> {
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
    let declared = channel.exchange_declare(name, ExchangeKind::Direct, options, FieldTable::default()).await;
    match declared.map_err(|error| describe(&error)) {
        Ok(()) => Ok(true),
        Err(error) if error.contains("NOT_FOUND") => Ok(false),
        Err(error) => bail!(error),
    }
}
