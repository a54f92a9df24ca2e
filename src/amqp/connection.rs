//! A connection on a socket of our own, so that dropping it really ends it.

use std::{
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use async_compat::Compat;
use futures_util::{StreamExt, stream::BoxStream};
use lapin::{
    AsyncTcpStream, Channel, ConnectionProperties, ErrorKind, Event,
    tcp::RustlsConnector,
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use tokio::time::timeout;

use crate::{
    config::{self, BrokerNode, ENCODING_HINT, TlsFiles},
    socket::{TLS_FAILED, dial},
};

pub struct Connection {
    pub(super) inner: Arc<lapin::Connection>,
    pub(super) events: BoxStream<'static, Event>,
    /// The node's host and port.
    pub address: String,
    pub(super) password: String,
    _socket: SocketGuard,
}

/// lapin keeps a hung connection's thread and may send its queued frames much later.
struct SocketGuard(TcpStream);

impl Drop for SocketGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Connection {
    /// Connects to one of the broker's nodes; each value of `turn` picks the next.
    pub async fn open(broker: &config::Broker, name: &str, turn: usize) -> Result<Self> {
        let node = BrokerNode::in_turn(&broker.endpoint, turn).await?;
        dial("the broker", &node, broker.timeout, Self::handshake(node.clone(), &broker.endpoint.tls, name)).await
    }

    async fn handshake(node: BrokerNode, files: &TlsFiles, name: &str) -> Result<Self> {
        let address = format!("{}:{}", node.host, node.port);
        let socket = tokio::net::TcpStream::connect((node.host.as_str(), node.port)).await?.into_std()?;
        socket.set_nodelay(true)?;
        let guard = SocketGuard(socket.try_clone()?);
        let mut stream = AsyncTcpStream::Plain(Compat::new(tokio::net::TcpStream::from_std(socket)?));
        if node.uses_tls {
            let connector = RustlsConnector::from(files.client_config()?);
            stream = (stream.into_rustls(&connector, &node.host).await).context(TLS_FAILED)?;
        }

        let uri = AMQPUri {
            authority: AMQPAuthority {
                userinfo: AMQPUserInfo { username: node.username, password: node.password.clone() },
                host: node.host,
                port: node.port,
            },
            vhost: node.vhost,
            query: AMQPQueryString {
                heartbeat: Some(node.heartbeat_seconds),
                frame_max: node.frame_max,
                auth_mechanism: node.logs_in_by_certificate.then_some(SASLMechanism::External),
                ..Default::default()
            },
            ..Default::default()
        };
        let stream = Mutex::new(Some(stream));
        let take_stream = async move |_, _| {
            let stream = stream.lock().ok().and_then(|mut stream| stream.take());
            stream.ok_or_else(|| std::io::Error::other("the broker closed the connection").into())
        };
        let properties = ConnectionProperties::default().with_connection_name(format!("outbox-relay {name}").into());
        let connecting = lapin::Connection::connector(uri, async_rs::Runtime::tokio_current(), take_stream, properties);
        let inner = connecting.await.map_err(|error| match describe(&error) {
            refusal if refusal.contains("ACCESS") => anyhow!("{refusal} Check the user and password: {ENCODING_HINT}"),
            other => anyhow!(other),
        })?;
        Ok(Self {
            events: inner.events_listener().boxed(),
            inner: Arc::new(inner),
            address,
            password: node.password,
            _socket: guard,
        })
    }

    pub(super) async fn channel(&self) -> Result<Channel> {
        self.inner.create_channel().await.map_err(|error| anyhow!(describe(&error)))
    }

    /// The broker's reason, if it is blocking publishers. It tells only those who publish, so this
    /// publishes to an exchange that cannot exist, inside a transaction that is never committed.
    pub async fn alarm(&mut self) -> Result<Option<String>> {
        let channel = self.channel().await?;
        let nowhere = format!("amq.outbox-relay-doctor-{:x}", fastrand::u64(..));
        let answered = async {
            channel.tx_select().await?;
            channel.basic_publish(nowhere.into(), "".into(), Default::default(), &[], Default::default()).await?;
            channel.tx_rollback().await
        };
        let blocked = async {
            loop {
                match self.events.next().await {
                    Some(Event::ConnectionBlocked(reason)) => return Some(reason),
                    Some(_) => {}
                    None => return None,
                }
            }
        };
        // The refusal of the publish and the notice of the alarm can come in either order.
        let waited = async {
            let _ = answered.await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        Ok(tokio::select! {
            reason = blocked => reason,
            () = waited => None,
        })
    }

    /// Says goodbye if the broker is listening. A blocked one is not.
    pub async fn close(self) {
        let _ = timeout(Duration::from_millis(250), self.inner.close(200, "stopping".into())).await;
    }
}

/// The broker's own words where there are any. lapin's parse errors quote the bytes they met.
pub(super) fn describe(error: &lapin::Error) -> String {
    match error.kind() {
        ErrorKind::ProtocolError(error) => error.get_message().to_string(),
        ErrorKind::IOError(error) => error.to_string(),
        ErrorKind::ParsingError(_) => {
            "the answer is not AMQP 0-9-1; check the port, and amqp:// against amqps://".into()
        }
        _ => error.to_string(),
    }
}
