//! What a listed name is, and the way to a stream's leader.

use anyhow::{Context, Result, anyhow, bail};
use rabbitmq_stream_protocol::{
    ResponseCode, ResponseKind,
    commands::{metadata::MetadataCommand, superstream_partitions::SuperStreamPartitionsRequest},
};

use super::connection::{CORRELATION, Connection};
use crate::{
    config::{BrokerNode, Settings},
    outbox::streams::Layout,
};

const MAX_PARTITIONS: usize = 256;
/// Behind a load balancer, each connection may reach another node.
const TRIES_OF_AN_ADDRESS: usize = 8;

enum Leader {
    At(String, u32),
    NoStream,
    NoneNow,
}

pub async fn look(settings: &Settings, name: &str) -> Result<Layout> {
    let (mut connection, _) = any_node(settings).await?;
    if !matches!(leader_of(&mut connection, name).await?, Leader::NoStream) {
        return Ok(Layout::Stream);
    }
    let partitions = match connection.call(SuperStreamPartitionsRequest::new(CORRELATION, name.into())).await?.kind {
        ResponseKind::SuperStreamPartitions(answer) => answer.streams,
        _ => Vec::new(),
    };
    if partitions.is_empty() || partitions.len() > MAX_PARTITIONS {
        bail!(
            "there is no stream {name:?}, nor a super stream of up to {MAX_PARTITIONS} partitions; \
             declare it, as [topology] can, or take it out of streams.names"
        );
    }
    // The broker takes any exchange's queues for partitions. An ordinary one only shares a missing stream's name.
    for partition in &partitions {
        if !partition.starts_with(&format!("{name}-"))
            || matches!(leader_of(&mut connection, partition).await?, Leader::NoStream)
        {
            return Ok(Layout::Stream);
        }
    }
    Ok(Layout::Partitions(partitions))
}

/// Between two nodes a message can be lost while a later one arrives, and would then pass for a duplicate.
/// So only the leader's own node will do.
pub async fn connect_to_leader(settings: &Settings, stream: &str) -> Result<Connection> {
    let (mut connection, mut node) = any_node(settings).await?;
    let leader = match leader_of(&mut connection, stream).await? {
        Leader::At(host, port) => Some((host, port)),
        Leader::NoStream => bail!("there is no stream {stream:?}; declare it, as [topology] can"),
        Leader::NoneNow => bail!("the stream {stream:?} has no leader; check that most of its members are up"),
    };
    if connection.advertised == leader {
        return Ok(connection);
    }
    let mut nodes = settings.stream_nodes()?;
    for _ in 0..TRIES_OF_AN_ADDRESS {
        for place in (0..nodes.len()).rev() {
            match Connection::open(settings, &nodes[place]).await {
                Ok(connection) if connection.advertised == leader => return Ok(connection),
                Ok(_) => {}
                Err(_) => drop(nodes.remove(place)),
            }
        }
    }
    let (host, port) = leader.expect("it has just been found");
    (node.host, node.port) = (host, port as u16);
    Connection::open(settings, &node).await.with_context(|| {
        format!("{stream:?} is led by a node that is not listed; list every node, or set its stream.advertised_host")
    })
}

async fn any_node(settings: &Settings) -> Result<(Connection, BrokerNode)> {
    let (mut nodes, mut error) = (settings.stream_nodes()?, anyhow!("no node is listed"));
    fastrand::shuffle(&mut nodes);
    for node in nodes {
        match Connection::open(settings, &node).await {
            Ok(connection) => return Ok((connection, node)),
            Err(failure) => error = failure,
        }
    }
    Err(error)
}

async fn leader_of(connection: &mut Connection, stream: &str) -> Result<Leader> {
    let answer = connection.call(MetadataCommand::new(CORRELATION, vec![stream.into()])).await?;
    let ResponseKind::Metadata(metadata) = answer.kind else { bail!("the broker did not describe the stream") };
    let described = metadata.stream_metadata.first().context("the broker did not describe the stream")?;
    let leader = metadata.brokers.into_iter().find(|broker| broker.reference == described.leader_reference);
    Ok(match (&described.code, leader) {
        (ResponseCode::StreamDoesNotExist, _) => Leader::NoStream,
        (ResponseCode::Ok, Some(leader)) => Leader::At(leader.host, leader.port),
        _ => Leader::NoneNow,
    })
}
