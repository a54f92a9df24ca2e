//! The broker's nodes, its alarms, and what is declared on it.

use tokio::time::timeout;

use super::{Addressed, Findings, Level, streams};
use crate::{
    amqp::{Connection, Inspection, exchange_exists, inspect},
    config::{Broker, BrokerNode, Settings},
    message::{BrokerId, MAIN_BROKER},
};

pub async fn check_broker(findings: &mut Findings, settings: &Settings, id: BrokerId, addressed: &Addressed) {
    let broker = &settings.brokers[id];
    let cure = format!("check {}.url, and that the node is up and has this user and vhost", broker.endpoint.section);
    let exchanges: Vec<_> = addressed.exchanges.iter().filter(|name| settings.broker_of(name) == id).cloned().collect();
    let nodes = BrokerNode::all(&broker.endpoint).unwrap_or_default();
    let mut connections = Vec::new();
    for (turn, node) in nodes.iter().enumerate() {
        let opened = Connection::open(broker, "doctor", turn).await;
        if let Some(connection) = findings.passed("broker", opened, &cure) {
            findings.ok(
                "broker",
                format!("{}, {} TLS", connection.address, if node.uses_tls { "with" } else { "without" }),
            );
            connections.push(connection);
        }
    }
    if let Some(connection) = connections.first_mut() {
        let checks = async {
            if !settings.acts_on_inbox {
                check_exchanges(findings, broker, connection, &exchanges).await;
            }
            if id == MAIN_BROKER {
                streams::find_unlisted(findings, settings, connection, &addressed.destinations).await;
            }
            check_topology(findings, broker, connection).await;
            connection.alarm().await
        };
        match timeout(broker.timeout, checks).await {
            Ok(Ok(None)) => findings.ok("alarms", "the broker is not blocking publishers"),
            Ok(Ok(Some(reason))) => {
                let finding = format!("the broker is blocking publishers: {reason}");
                findings.add(
                    Level::Fault,
                    "alarms",
                    finding,
                    "free memory or disk on the broker; the relay then goes on by itself",
                );
            }
            Ok(Err(error)) => drop(findings.passed::<()>("alarms", Err(error), "check the broker's log")),
            Err(_) => findings.add(Level::Fault, "broker", "it stopped answering", "check the broker's log"),
        }
    }
    for connection in connections {
        connection.close().await;
    }
}

async fn check_topology(findings: &mut Findings, broker: &Broker, connection: &Connection) {
    let inspected = inspect(connection, &broker.topology).await;
    for (what, inspection) in findings.passed("topology", inspected, "check the broker's log").unwrap_or_default() {
        let is_told = findings
            .0
            .iter()
            .any(|told| told.check == "topology" && told.finding.contains(&format!("refused {what}:")));
        match inspection {
            _ if is_told => {}
            Inspection::Sound => findings.ok("topology", format!("{what} can be used as it is")),
            Inspection::Missing => {
                let cure = "a relay declares it when it connects; run this again once one has";
                findings.add(Level::Warning, "topology", format!("{what} does not exist yet"), cure);
            }
            Inspection::Refused(refusal) => {
                let cure = "make [topology] agree with the broker, or give the account the permission";
                findings.add(Level::Fault, "topology", format!("{what} is refused: {refusal}"), cure);
            }
        }
    }
}

async fn check_exchanges(findings: &mut Findings, broker: &Broker, connection: &Connection, exchanges: &[String]) {
    let before = findings.0.len();
    let is_ours = |name: &&String| broker.topology.exchanges.iter().any(|exchange| exchange.name == **name);
    for name in exchanges.iter().filter(|name| !is_ours(name)) {
        match exchange_exists(connection, name).await {
            Ok(true) => {}
            Ok(false) => {
                let cure = "declare it, or correct the rows with `outbox-relay failed retry --set-exchange`";
                findings.add(
                    Level::Fault,
                    "exchanges",
                    format!("unpublished rows name {name:?}, which does not exist"),
                    cure,
                );
            }
            Err(error) => {
                let finding = format!("cannot tell whether {name:?} exists: {error}");
                findings.add(Level::Warning, "exchanges", finding, "look it up with an account that may configure it");
            }
        }
    }
    if findings.0.len() == before {
        findings.ok("exchanges", "no unpublished row names a missing one");
    }
}
