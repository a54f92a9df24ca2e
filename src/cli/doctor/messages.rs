//! Whether the rows would arrive, and as their producer meant them.

use std::path::Path;

use super::{Findings, Level};
use crate::{
    amqp::Definitions,
    config::BrokerNode,
    message::MAIN_BROKER,
    postgres::{Bodies, Store},
};

pub async fn check_bodies(findings: &mut Findings, store: &mut Store) {
    let shape = store.shape.clone();
    let Some(key) = ["payload", "payload_bytes"].into_iter().find(|key| shape.table.column(key).is_some()) else {
        return;
    };
    let body = &shape.table.columns[key];
    // A row on which the expression fails is another check's business.
    let Ok(bodies) = Bodies::sampled(&mut store.session, &shape.full_name, body).await else { return };
    if bodies.are_large_objects && shape.table.is_adopted {
        let cure = format!("set table.columns.{key} = {:?}", Bodies::large_object(body, "text"));
        findings.add(Level::Fault, "bodies", "each is the number of a large object, and would be sent as digits", cure);
    }
    if bodies.are_encoded_twice {
        let cure = "give an ORM's JSON column the value itself, and not its JSON text; see docs/producing.md";
        findings.add(Level::Warning, "bodies", "some are JSON that was encoded twice", cure);
    }
}

pub async fn check_routes(findings: &mut Findings, store: &mut Store, path: &Path) {
    let read = async {
        let vhost = BrokerNode::all(&store.settings.main_broker().endpoint)?.remove(0).vhost;
        Ok((Definitions::read(path, &vhost)?, store.destinations().await?))
    };
    let Some((definitions, mut destinations)) = findings.passed("routes", read.await, "mend the cause that is named")
    else {
        return;
    };
    destinations.retain(|[exchange, _]| store.settings.broker_of(exchange) == MAIN_BROKER);
    let unrouted: Vec<_> = destinations.iter().filter(|[exchange, key]| !definitions.routes(exchange, key)).collect();
    let (level, unless) = match definitions.has_alternate_exchange_policy() {
        true => (Level::Warning, ", unless a policy gives it an alternate exchange"),
        false => (Level::Fault, ""),
    };
    for [exchange, key] in &unrouted {
        let finding = format!("no queue takes the routing key {key:?} from the exchange {exchange:?}{unless}");
        let cure = "bind a queue, or give the exchange an alternate exchange; such rows would die and hold their keys";
        findings.add(level, "routes", finding, cure);
    }
    if unrouted.is_empty() {
        findings.ok("routes", format!("each of {} destinations reaches a queue", destinations.len()));
    }
}
