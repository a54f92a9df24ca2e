//! A connection that consumes one queue. Methods are in lapin's codec, and deliveries in `decode`.

mod decode;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lapin::{
    protocol::{AMQPClass, basic, channel, connection, gen_class, parse_class, queue},
    types::{AMQPValue, FieldTable, ShortString},
};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    config::{self, BrokerNode, ENCODING_HINT},
    inbox::Delivery,
    socket::{Socket, dial},
};

/// The broker drops a frozen consumer after three of these, which must come before its lease ends.
const HEARTBEAT_SECONDS: u16 = 1;
const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, FRAME_END];
const FRAME_END: u8 = 0xce;
const DELIVER: [u8; 4] = [0, 60, 0, 60];
/// A message's properties come in one frame, however large another connection has made them.
const MAX_FRAME_BYTES: usize = 128 << 20;
const CHANNEL: u16 = 1;
const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;

pub enum Incoming {
    Delivery(Box<Delivery>),
    /// No delivery follows.
    Cancelled,
}

enum Frame {
    Incoming(Incoming),
    Method(AMQPClass),
}

pub struct Consumer {
    socket: Socket,
    queue: String,
    key_header: String,
    deadline: Duration,
    /// With the size of its body, once that is known.
    partial: Option<(Box<Delivery>, Option<usize>)>,
    refuses_offsets: bool,
    subscriptions: u32,
    pub password: String,
}

impl Consumer {
    /// Each value of `turn` picks the next node.
    pub async fn open(broker: &config::Broker, name: &str, turn: usize, queue: &str) -> Result<Self> {
        let node = BrokerNode::in_turn(&broker.endpoint, turn).await?;
        let opening = async {
            let stream = TcpStream::connect((node.host.as_str(), node.port)).await?;
            let mut consumer = Self {
                socket: Socket::over(stream, &node, &broker.endpoint.tls).await?,
                queue: queue.into(),
                key_header: broker.key_header.clone(),
                deadline: broker.timeout,
                partial: None,
                refuses_offsets: false,
                subscriptions: 0,
                password: node.password.clone(),
            };
            consumer.log_in(&node, name).await.map(|()| consumer)
        };
        dial("the broker", &node, broker.timeout, opening).await
    }

    async fn log_in(&mut self, node: &BrokerNode, name: &str) -> Result<()> {
        self.socket.outgoing.extend(b"AMQP\0\0\x09\x01");
        self.answer().await?;
        let (mut capabilities, mut client_properties) = (FieldTable::default(), FieldTable::default());
        for capability in ["consumer_cancel_notify", "authentication_failure_close"] {
            capabilities.insert(capability.into(), AMQPValue::Boolean(true));
        }
        client_properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
        client_properties
            .insert("connection_name".into(), AMQPValue::LongString(format!("outbox-relay {name}").into()));
        let (mechanism, secret) = node.login();
        let login = connection::StartOk {
            client_properties,
            mechanism: mechanism.into(),
            response: secret.into(),
            locale: "en_US".into(),
        };
        self.send(0, AMQPClass::Connection(connection::AMQPMethod::StartOk(login)));
        let limits =
            self.answer().await.map_err(|error| anyhow!("{error} Check the user and password: {ENCODING_HINT}"))?;
        let AMQPClass::Connection(connection::AMQPMethod::Tune(limits)) = limits else {
            bail!("the broker did not say its limits")
        };
        let agreed =
            connection::TuneOk { channel_max: CHANNEL, frame_max: limits.frame_max, heartbeat: HEARTBEAT_SECONDS };
        self.send(0, AMQPClass::Connection(connection::AMQPMethod::TuneOk(agreed)));
        self.send(
            0,
            AMQPClass::Connection(connection::AMQPMethod::Open(connection::Open {
                virtual_host: node.vhost.as_str().into(),
            })),
        );
        self.answer().await?;
        self.socket.beat(Duration::from_secs(HEARTBEAT_SECONDS.into()), HEARTBEAT.into());
        self.open_channel().await
    }

    /// `None` if the account may not ask.
    pub async fn other_consumers(&mut self) -> Result<Option<u32>> {
        let asking = queue::Declare { queue: self.queue.as_str().into(), passive: true, ..Default::default() };
        match self.call(AMQPClass::Queue(queue::AMQPMethod::Declare(asking))).await? {
            Ok(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(found))) => Ok(Some(found.consumer_count)),
            Err(refusal) if refusal.reply_code != ACCESS_REFUSED => Err(self.with_cure(&refusal)),
            _ => Ok(None),
        }
    }

    /// A stream is read from this offset, or from its start. Nothing says beforehand whether it is one.
    /// The inner error is the broker's refusal.
    pub async fn consume(&mut self, prefetch: u16, from: Option<i64>) -> Result<Result<()>> {
        self.subscriptions += 1;
        loop {
            let mut arguments = FieldTable::default();
            if !self.refuses_offsets {
                let offset = from.map_or_else(|| AMQPValue::LongString("first".into()), AMQPValue::LongLongInt);
                arguments.insert("x-stream-offset".into(), offset);
            }
            self.call(AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count: prefetch, global: false })))
                .await?
                .ok();
            let consuming = basic::Consume {
                queue: self.queue.as_str().into(),
                consumer_tag: self.tag(),
                arguments,
                ..Default::default()
            };
            match self.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consuming))).await? {
                Ok(_) => return Ok(Ok(())),
                Err(refusal) if !self.refuses_offsets && refusal.reply_text.as_str().contains("x-stream-offset") => {
                    self.refuses_offsets = true
                }
                Err(refusal) => return Ok(Err(self.with_cure(&refusal))),
            }
        }
    }

    pub fn cancel(&mut self) {
        self.send(
            CHANNEL,
            AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag: self.tag(), nowait: false })),
        );
    }

    pub fn ack_through(&mut self, delivery_tag: u64) {
        self.send(CHANNEL, AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: true })));
    }

    pub fn renew_token(&mut self, token: &str) {
        let update = connection::UpdateSecret { new_secret: token.into(), reason: "renewed".into() };
        self.send(0, AMQPClass::Connection(connection::AMQPMethod::UpdateSecret(update)));
    }

    /// The answer shows that the broker has taken the acks before it.
    pub async fn close(mut self) {
        self.deadline = Duration::from_secs(1);
        let _ = self
            .call(AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
                reply_code: 200,
                ..Default::default()
            })))
            .await;
        self.send(
            0,
            AMQPClass::Connection(connection::AMQPMethod::Close(connection::Close {
                reply_code: 200,
                ..Default::default()
            })),
        );
        let _ = self.answer().await;
    }

    /// Waits for at least one, and takes all that has been read. Safe to cancel.
    pub async fn receive(&mut self, may_read: bool, mut take: impl FnMut(Incoming)) -> Result<()> {
        let mut has_taken = false;
        loop {
            match self.take_frame()? {
                Some(Frame::Incoming(incoming)) => {
                    has_taken = true;
                    take(incoming);
                }
                Some(Frame::Method(AMQPClass::Channel(channel::AMQPMethod::Close(refusal)))) => {
                    return Err(self.with_cure(&refusal));
                }
                Some(Frame::Method(AMQPClass::Basic(basic::AMQPMethod::Cancel(_)))) => {
                    bail!("the broker has ended the subscription to {:?}", self.queue)
                }
                Some(Frame::Method(_)) => {}
                None if has_taken => return Ok(()),
                None => self.socket.pump(may_read).await?,
            }
        }
    }

    fn tag(&self) -> ShortString {
        format!("outbox-relay-{}", self.subscriptions).into()
    }

    async fn open_channel(&mut self) -> Result<()> {
        self.send(CHANNEL, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
        self.answer().await.map(drop)
    }

    /// A refusal closes the channel, so it opens another. No delivery may be unacked then.
    async fn call(&mut self, method: AMQPClass) -> Result<Result<AMQPClass, channel::Close>> {
        self.send(CHANNEL, method);
        match self.answer().await? {
            AMQPClass::Channel(channel::AMQPMethod::Close(refusal)) => {
                self.send(CHANNEL, AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})));
                self.open_channel().await.map(|()| Err(refusal))
            }
            answer => Ok(Ok(answer)),
        }
    }

    async fn answer(&mut self) -> Result<AMQPClass> {
        let deadline = self.deadline;
        let waiting = async {
            loop {
                match self.take_frame()? {
                    Some(Frame::Method(AMQPClass::Connection(connection::AMQPMethod::UpdateSecretOk(_)))) => {}
                    Some(Frame::Method(method)) => return Ok(method),
                    // A later ack would cover it.
                    Some(Frame::Incoming(_)) => bail!("a delivery came between two subscriptions"),
                    None => self.socket.pump(true).await?,
                }
            }
        };
        timeout(deadline, waiting).await.map_err(|_| anyhow!("the broker did not answer within {deadline:?}"))?
    }

    fn send(&mut self, channel: u16, method: AMQPClass) {
        let payload = gen_class(&method)(Vec::new().into()).expect("a vector takes any method").write;
        let head = [METHOD].into_iter().chain(channel.to_be_bytes()).chain((payload.len() as u32).to_be_bytes());
        self.socket.outgoing.extend(head.chain(payload).chain([FRAME_END]));
    }

    fn take_frame(&mut self) -> Result<Option<Frame>> {
        const NOT_AMQP: &str = "the answer is not AMQP 0-9-1; check the port, and amqp:// against amqps://";
        while let Some(&[kind, _, _, size @ ..]) = self.socket.unread().first_chunk::<7>() {
            let size = u32::from_be_bytes(size) as usize;
            ensure!(size <= MAX_FRAME_BYTES && [METHOD, HEADER, BODY, HEARTBEAT[0]].contains(&kind), NOT_AMQP);
            if self.socket.unread().len() < size + 8 {
                break;
            }
            let payload = &self.socket.take(size + 8)[7..size + 7];
            match (kind, &mut self.partial) {
                (METHOD, _) if payload.starts_with(&DELIVER) => {
                    self.partial = Some((decode::begin(&payload[4..]).context(NOT_AMQP)?.into(), None))
                }
                (METHOD, _) => {
                    return Ok(Some(match parse_class(payload).map_err(|_| anyhow!(NOT_AMQP))?.1 {
                        AMQPClass::Connection(connection::AMQPMethod::Close(closing)) => {
                            bail!("{}", closing.reply_text)
                        }
                        AMQPClass::Basic(basic::AMQPMethod::CancelOk(_)) => Frame::Incoming(Incoming::Cancelled),
                        method => Frame::Method(method),
                    }));
                }
                (HEADER, Some((delivery, body_size))) => {
                    let size = decode::describe(delivery, payload, &self.key_header).context(NOT_AMQP)?;
                    delivery
                        .message
                        .body
                        .try_reserve_exact(size)
                        .context("a message is too large for the memory that there is")?;
                    *body_size = Some(size);
                }
                (BODY, Some((delivery, _))) => delivery.message.body.extend_from_slice(payload),
                _ => {}
            }
            if let Some((mut delivery, _)) =
                self.partial.take_if(|(delivery, size)| size.is_some_and(|size| delivery.message.body.len() >= size))
            {
                decode::finish(&mut delivery);
                delivery.stream_offset.take_if(|_| self.refuses_offsets);
                return Ok(Some(Frame::Incoming(Incoming::Delivery(delivery))));
            }
        }
        Ok(None)
    }

    fn with_cure(&self, refusal: &channel::Close) -> anyhow::Error {
        let cure = match refusal.reply_code {
            NOT_FOUND => "; declare it, as [topology] can, or correct inbox.queues",
            ACCESS_REFUSED => "; grant the account read on it",
            _ => "",
        };
        anyhow!("{}{cure}", refusal.reply_text)
    }
}
