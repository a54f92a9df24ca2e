//! One connection: the handshake, and requests with their deadlines.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rabbitmq_stream_protocol::{
    Request, Response, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        heart_beat::HeartBeatCommand, open::OpenCommand, peer_properties::PeerPropertiesCommand,
        sasl_authenticate::SaslAuthenticateCommand, sasl_handshake::SaslHandshakeCommand, tune::TunesCommand,
    },
};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    config::{BrokerNode, Settings},
    socket::{Socket, dial},
};

/// Requests go one at a time, so they need no numbers of their own.
pub const CORRELATION: u32 = 1;
pub const OK: u16 = 1;
pub const NO_SUCH_STREAM: u16 = 2;
pub const ACCESS_REFUSED: u16 = 16;
const IS_RESPONSE: u8 = 0x80;
/// No answer is larger. What is, comes from another protocol.
const MAX_INCOMING_BYTES: usize = 16 << 20;

pub struct Connection {
    pub socket: Socket,
    deadline: Duration,
    pub frame_max: usize,
    /// The host and port that this node tells clients to use.
    pub advertised: Option<(String, u32)>,
}

pub struct Frame {
    /// Of a response.
    pub code: Option<u16>,
    pub kind: ResponseKind,
}

impl Connection {
    pub async fn open(settings: &Settings, node: &BrokerNode) -> Result<Self> {
        dial("the stream port", node, settings.main_broker().timeout, Self::handshake(settings, node)).await
    }

    async fn handshake(settings: &Settings, node: &BrokerNode) -> Result<Self> {
        let socket = TcpStream::connect((node.host.as_str(), node.port)).await.map_err(|error| {
            anyhow!("{error}; run `rabbitmq-plugins enable rabbitmq_stream` on each node, or correct streams.url")
        })?;
        let socket = Socket::over(socket, node, settings.stream_tls()).await?;
        let mut connection = Self { socket, deadline: settings.main_broker().timeout, frame_max: 0, advertised: None };
        connection.log_in(settings, node).await?;
        Ok(connection)
    }

    async fn log_in(&mut self, settings: &Settings, node: &BrokerNode) -> Result<()> {
        let name = HashMap::from([("connection_name".to_owned(), format!("outbox-relay {}", settings.relay.name))]);
        let greeted = self.call(PeerPropertiesCommand::new(CORRELATION, name)).await;
        greeted.context("check that this is the stream port, and rabbitmq-stream:// against rabbitmq-stream+tls://")?;
        self.call(SaslHandshakeCommand::new(CORRELATION)).await?;
        let password = settings.stream_password().await?.unwrap_or_else(|| node.password.clone());
        let (mechanism, secret) = BrokerNode { password, ..node.clone() }.login();
        let login = self.call(SaslAuthenticateCommand::new(CORRELATION, mechanism.into(), secret.into())).await?;
        ensure!(login.code == Some(OK), "the login was refused; check the user and password");

        let ResponseKind::Tunes(offer) = self.next_frame().await?.kind else {
            bail!("the broker did not say its limits")
        };
        let frame_max = if offer.max_frame_size == 0 { i32::MAX as u32 } else { offer.max_frame_size };
        self.send(TunesCommand::new(frame_max, node.heartbeat_seconds.into()));
        self.frame_max = frame_max as usize;
        let mut heartbeat = Vec::new();
        Request::from(HeartBeatCommand::default()).encode(&mut heartbeat).expect("a vector takes any request");
        self.socket.beat(Duration::from_secs(node.heartbeat_seconds.into()), heartbeat);

        let opened = self.call(OpenCommand::new(CORRELATION, node.vhost.clone())).await?;
        let (Some(OK), ResponseKind::Open(opened)) = (opened.code, opened.kind) else {
            bail!("the vhost {:?} does not exist, or this user may not use it", node.vhost)
        };
        let property = |name: &str| opened.connection_properties.get(name);
        self.advertised =
            property("advertised_host").cloned().zip(property("advertised_port").and_then(|port| port.parse().ok()));
        Ok(())
    }

    pub async fn call(&mut self, request: impl Into<Request>) -> Result<Frame> {
        self.send(request);
        let deadline = self.deadline;
        let answer = async {
            loop {
                match self.next_frame().await? {
                    Frame { kind: ResponseKind::MetadataUpdate(_), .. } => bail!("the stream has lost its leader"),
                    frame if frame.code.is_some() => return Ok(frame),
                    _ => {}
                }
            }
        };
        timeout(deadline, answer).await.map_err(|_| anyhow!("no answer within {deadline:?}"))?
    }

    /// Safe to cancel.
    pub async fn next_frame(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.take_frame()? {
                return Ok(frame);
            }
            self.socket.pump(true).await?;
        }
    }

    fn send(&mut self, request: impl Into<Request>) {
        request.into().encode(&mut self.socket.outgoing).expect("a vector takes any request");
    }

    fn take_frame(&mut self) -> Result<Option<Frame>> {
        const NOT_THE_PROTOCOL: &str = "the answer is not in the stream protocol";
        let Some(size) = self.socket.unread().first_chunk().map(|size| u32::from_be_bytes(*size) as usize + 4) else {
            return Ok(None);
        };
        ensure!((8..=MAX_INCOMING_BYTES).contains(&size), NOT_THE_PROTOCOL);
        let Some(bytes) = self.socket.unread().get(..size) else { return Ok(None) };
        // The codec keeps some responses' codes to itself.
        let code = bytes
            .get(12..14)
            .filter(|_| bytes[4] & IS_RESPONSE != 0)
            .map(|code| u16::from_be_bytes([code[0], code[1]]));
        // It also panics on some frames that are cut short.
        let decoded = std::panic::catch_unwind(|| Response::decode(bytes).ok().map(|(_, response)| response.kind()));
        let kind = decoded.ok().flatten().context(NOT_THE_PROTOCOL)?;
        ensure!(!matches!(kind, ResponseKind::Close(_)), "the broker closed the connection; its log says why");
        self.socket.take(size);
        Ok(Some(Frame { code, kind }))
    }
}
