//! Whether each listed stream takes rows, and which others could be listed.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Findings, Level};
use crate::{
    amqp::{Connection, is_stream},
    config::Settings,
    outbox::streams::Layout,
    stream,
};

const MOST_ASKED_ABOUT: usize = 50;

pub async fn check_listed(findings: &mut Findings, settings: &Settings) {
    for name in &settings.streams.names {
        let topology = &settings.main_broker().topology;
        let mut declared = topology
            .queues
            .iter()
            .map(|queue| &queue.name)
            .chain(topology.exchanges.iter().map(|exchange| &exchange.name));
        match check(settings, name).await {
            Ok(what) => findings.ok("streams", format!("{name:?} is {what}")),
            // The check of the topology has said so.
            Err(error) if error.to_string().starts_with("there is no stream") && declared.any(|own| own == name) => {}
            Err(error) => findings.add(
                Level::Fault,
                "streams",
                format!("{name:?}: {error:#}"),
                "do that; its rows wait, and then go by themselves",
            ),
        }
    }
}

async fn check(settings: &Settings, name: &str) -> Result<String> {
    let (streams, what) = match stream::look(settings, name).await? {
        Layout::Stream => (vec![name.to_owned()], "a stream".into()),
        Layout::Partitions(streams) => (streams.clone(), format!("a super stream of {} partitions", streams.len())),
    };
    for stream in streams {
        stream::check_writable(settings, &stream).await?;
    }
    Ok(what)
}

/// `destinations` are exchanges with their routing keys.
pub async fn find_unlisted(
    findings: &mut Findings,
    settings: &Settings,
    connection: &Connection,
    destinations: &BTreeSet<[String; 2]>,
) {
    // Each is a queue that may be a stream, the name to list, and what its rows would then have to say.
    let mut candidates = BTreeSet::new();
    for [exchange, routing_key] in destinations {
        if exchange.is_empty() {
            candidates.insert((routing_key.clone(), routing_key, ""));
            continue;
        }
        candidates.insert((format!("{exchange}-0"), exchange, ""));
        for binding in settings.main_broker().topology.bindings.iter().filter(|binding| binding.exchange == *exchange) {
            if !binding.arguments.contains_key("x-stream-partition-order") {
                let readdress = ", and give its rows the default exchange with that name as their routing key";
                candidates.insert((binding.queue.clone(), &binding.queue, readdress));
            }
        }
    }
    let unlisted =
        candidates.into_iter().filter(|(_, name, more)| !(settings.streams.names.contains(name) && more.is_empty()));
    for (queue, name, more) in unlisted.take(MOST_ASKED_ABOUT) {
        if is_stream(connection, &queue).await.unwrap_or(false) {
            let finding = format!("{name:?} is fed over AMQP, where a fault can repeat rows");
            findings.add(
                Level::Warning,
                "streams",
                finding,
                format!("for exactly once and more speed, list it in streams.names{more}"),
            );
        }
    }
}
