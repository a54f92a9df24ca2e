//! One connection: the handshake, requests with their deadlines, and frames in both directions at once.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rabbitmq_stream_protocol::{
    Request, Response, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        heart_beat::HeartBeatCommand, open::OpenCommand, peer_properties::PeerPropertiesCommand,
        sasl_authenticate::SaslAuthenticateCommand, sasl_handshake::SaslHandshakeCommand, tune::TunesCommand,
    },
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, Interval, MissedTickBehavior, interval, timeout},
};
use tokio_rustls::TlsConnector;

use crate::config::{BrokerNode, Settings};

/// Requests go one at a time, so they need no numbers of their own.
pub const CORRELATION: u32 = 1;
pub const OK: u16 = 1;
pub const NO_SUCH_STREAM: u16 = 2;
pub const ACCESS_REFUSED: u16 = 16;
const IS_RESPONSE: u8 = 0x80;
/// No answer is larger. What is, comes from another protocol.
const MAX_INCOMING_BYTES: usize = 16 << 20;
const MISSED_HEARTBEATS: u32 = 3;

pub struct Connection {
    reader: Box<dyn AsyncRead + Unpin>,
    writer: Box<dyn AsyncWrite + Unpin>,
    incoming: Vec<u8>,
    /// Frames are appended here, and leave while `next_frame` is awaited.
    pub outgoing: Vec<u8>,
    written: usize,
    is_flushed: bool,
    heartbeat: Option<Interval>,
    heard_at: Instant,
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
        let limit = settings.broker.timeout;
        let opened = timeout(limit, Self::handshake(settings, node)).await;
        let opened = opened.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}")));
        opened.with_context(|| format!("cannot connect to the stream port at {}:{}", node.host, node.port))
    }

    async fn handshake(settings: &Settings, node: &BrokerNode) -> Result<Self> {
        let socket = TcpStream::connect((node.host.as_str(), node.port)).await.map_err(|error| {
            anyhow!("{error}; run `rabbitmq-plugins enable rabbitmq_stream` on each node, or correct streams.url")
        })?;
        socket.set_nodelay(true)?;
        let (reader, writer): (Box<dyn AsyncRead + Unpin>, Box<dyn AsyncWrite + Unpin>) = if node.uses_tls {
            let connector = TlsConnector::from(Arc::new(settings.stream_tls().client_config()?));
            let secured = connector.connect(node.host.clone().try_into()?, socket).await;
            let (reader, writer) = tokio::io::split(
                secured.context("the TLS handshake failed; check the port, the host name and broker.tls.ca_file")?,
            );
            (Box::new(reader), Box::new(writer))
        } else {
            let (reader, writer) = socket.into_split();
            (Box::new(reader), Box::new(writer))
        };
        let mut connection = Self {
            reader,
            writer,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            written: 0,
            is_flushed: true,
            heartbeat: None,
            heard_at: Instant::now(),
            deadline: settings.broker.timeout,
            frame_max: 0,
            advertised: None,
        };
        connection.log_in(settings, node).await?;
        Ok(connection)
    }

    async fn log_in(&mut self, settings: &Settings, node: &BrokerNode) -> Result<()> {
        let name = HashMap::from([("connection_name".to_owned(), format!("outbox-relay {}", settings.relay.name))]);
        let greeted = self.call(PeerPropertiesCommand::new(CORRELATION, name)).await;
        greeted.context("check that this is the stream port, and rabbitmq-stream:// against rabbitmq-stream+tls://")?;
        self.call(SaslHandshakeCommand::new(CORRELATION)).await?;
        let password = settings.stream_password().await?.unwrap_or_else(|| node.password.clone());
        let (mechanism, secret) = match node.logs_in_by_certificate {
            true => ("EXTERNAL", String::new()),
            false => ("PLAIN", format!("\0{}\0{password}", node.username)),
        };
        let login = self.call(SaslAuthenticateCommand::new(CORRELATION, mechanism.into(), secret.into())).await?;
        ensure!(login.code == Some(OK), "the login was refused; check the user and password");

        let ResponseKind::Tunes(offer) = self.next_frame().await?.kind else {
            bail!("the broker did not say its limits")
        };
        let frame_max = if offer.max_frame_size == 0 { i32::MAX as u32 } else { offer.max_frame_size };
        self.send(TunesCommand::new(frame_max, node.heartbeat_seconds.into()));
        self.frame_max = frame_max as usize;
        self.heartbeat =
            (node.heartbeat_seconds > 0).then(|| interval(Duration::from_secs(node.heartbeat_seconds.into())));
        self.heartbeat.iter_mut().for_each(|beat| beat.set_missed_tick_behavior(MissedTickBehavior::Delay));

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
            self.incoming.reserve(16 << 10);
            let unwritten = &self.outgoing[self.written..];
            let has_output = !unwritten.is_empty() || !self.is_flushed;
            let writing = async {
                if unwritten.is_empty() {
                    self.writer.flush().await.map(|()| 0)
                } else {
                    self.writer.write(unwritten).await
                }
            };
            let beating = async {
                let heartbeat = self.heartbeat.as_mut()?;
                heartbeat.tick().await;
                Some(heartbeat.period())
            };
            tokio::select! {
                biased;
                bytes = writing, if has_output => self.wrote(bytes?),
                bytes = self.reader.read_buf(&mut self.incoming) => {
                    ensure!(bytes? > 0, "the broker closed the connection");
                    self.heard_at = Instant::now();
                }
                Some(period) = beating => {
                    ensure!(self.heard_at.elapsed() < period * MISSED_HEARTBEATS, "the broker's heartbeats have stopped");
                    self.send(HeartBeatCommand::default());
                }
            }
        }
    }

    fn send(&mut self, request: impl Into<Request>) {
        request.into().encode(&mut self.outgoing).expect("a vector takes any request");
    }

    fn wrote(&mut self, bytes: usize) {
        (self.written, self.is_flushed) = (self.written + bytes, bytes == 0);
        // Under a steady load it may never be empty.
        if self.written >= self.outgoing.len() - self.written {
            self.outgoing.drain(..std::mem::take(&mut self.written));
        }
    }

    fn take_frame(&mut self) -> Result<Option<Frame>> {
        const NOT_THE_PROTOCOL: &str = "the answer is not in the stream protocol";
        let Some(size) = self.incoming.first_chunk().map(|size| u32::from_be_bytes(*size) as usize + 4) else {
            return Ok(None);
        };
        ensure!((8..=MAX_INCOMING_BYTES).contains(&size), NOT_THE_PROTOCOL);
        let Some(bytes) = self.incoming.get(..size) else { return Ok(None) };
        // The codec keeps some responses' codes to itself.
        let code = bytes
            .get(12..14)
            .filter(|_| bytes[4] & IS_RESPONSE != 0)
            .map(|code| u16::from_be_bytes([code[0], code[1]]));
        // It also panics on some frames that are cut short.
        let decoded = std::panic::catch_unwind(|| Response::decode(bytes).ok().map(|(_, response)| response.kind()));
        let kind = decoded.ok().flatten().context(NOT_THE_PROTOCOL)?;
        ensure!(!matches!(kind, ResponseKind::Close(_)), "the broker closed the connection; its log says why");
        self.incoming.drain(..size);
        Ok(Some(Frame { code, kind }))
    }
}
