//! A message, what became of it, and why it failed.

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

pub type RowId = i64;
/// The 64-bit hash of an `ordering_key`, computed by Postgres.
pub type Key = i64;
/// Names one run of one Postgres server.
pub type Server = i64;
/// The transaction that last wrote a row. On one server it changes with every edit.
pub type Version = u32;
/// The place of a stream or a super stream among those that are listed.
pub type Track = u16;
/// The place of a broker among an outbox's.
pub type BrokerId = usize;
/// A time or a duration in microseconds.
pub type Micros = i64;

/// That of `[broker]`, which also has the streams and the inbox's queues.
pub const MAIN_BROKER: BrokerId = 0;
pub const MAX_BROKERS: usize = 64;
pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;
/// A longer ordering key is not read whole.
pub const MAX_KEY_BYTES: usize = 4096;
const MAX_TTL_MS: i64 = 315_360_000_000;
/// What RabbitMQ calls the exchange `""` where it needs a name.
pub const DEFAULT_EXCHANGE_NAME: &str = "amq.default";

/// Names a row as it stood when it was read. Only that row can be marked with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub server: Server,
    pub id: RowId,
    pub version: Version,
}

/// Tells apart the outboxes that share a link, whose rows' ids may be the same. A lone outbox is 0.
pub type Sender = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublishId {
    pub sender: Sender,
    pub row: RowId,
}

/// Rows of one lane go in order. A row without a key has a lane to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LaneId {
    Key(Key),
    Row(RowId),
}

impl LaneId {
    pub fn of(id: RowId, key: Option<Key>) -> Self {
        key.map_or(Self::Row(id), Self::Key)
    }

    pub fn key(self) -> Option<Key> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }
}

/// A row's fields as they are in the table; the sink decides whether they can be sent.
#[derive(Clone, Default, Hash)]
pub struct Message {
    pub message_id: String,
    pub exchange: String,
    pub routing_key: String,
    /// Read only if it is to be sent, or may have to pick a partition.
    pub ordering_key: Option<String>,
    pub body: Vec<u8>,
    pub body_is_json: bool,
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub message_type: Option<String>,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    /// JSON text.
    pub headers: Option<String>,
    pub priority: Option<i64>,
    pub ttl_ms: Option<i64>,
    pub created_at: Option<Micros>,
    /// The row's own exchange and routing key, if a replay sends it to one queue instead.
    pub original: Option<Box<[String; 2]>>,
}

impl Message {
    pub fn redirect_to(&mut self, queue: &str) {
        let original = [std::mem::take(&mut self.exchange), std::mem::replace(&mut self.routing_key, queue.into())];
        self.original = Some(original.into());
    }

    /// The stream or super stream that it would be for, if that name were listed.
    pub fn stream_name(&self) -> &str {
        if self.exchange.is_empty() { &self.routing_key } else { &self.exchange }
    }

    pub fn content_type_to_send(&self) -> Option<&str> {
        let usual = if self.body_is_json { "application/json" } else { "application/octet-stream" };
        Some(self.content_type.as_deref().unwrap_or(usual)).filter(|content_type| !content_type.is_empty())
    }

    /// A long key is cut, and stays apart from the others by its hash.
    pub fn key_to_send(&self) -> Option<Cow<'_, str>> {
        let key = self.ordering_key.as_deref()?;
        Some(if key.len() <= 255 {
            key.into()
        } else {
            format!("{}#{:016x}", clipped(key, 238), xxh3_64(key.as_bytes())).into()
        })
    }

    pub fn creation_time(&self) -> Option<jiff::Timestamp> {
        let micros = self.created_at?;
        jiff::Timestamp::new(micros / SECOND, (micros % SECOND * 1_000) as i32).ok()
    }

    /// Tells an edit that changed the message from one that left it as it was sent.
    pub fn digest(&self) -> u64 {
        let mut hasher = Xxh3Default::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// A due row, with what is known of its earlier attempts.
#[derive(Clone, Default)]
pub struct Row {
    pub ticket: Ticket,
    pub key: Option<Key>,
    pub broker: BrokerId,
    /// `None` for a row that goes over AMQP.
    pub track: Option<Track>,
    pub attempts: u32,
    pub has_failed: bool,
    /// When the row was created or, if that is later, when its schedule came due.
    pub due_since: Option<Micros>,
    pub message: Message,
    /// Why the row could not even be read into a message.
    pub defect: Option<String>,
    /// Its part of the process's room for large bodies, which is given back when it is dropped.
    pub room: Option<Arc<dyn Send + Sync>>,
}

impl Row {
    pub fn lane(&self) -> LaneId {
        LaneId::of(self.ticket.id, self.key)
    }

    /// What no sink can send, but for the headers. The error names the field at fault.
    pub fn check(&self) -> Result<(), String> {
        self.defect.clone().map_or(Ok(()), Err)?;
        let message = &self.message;
        let texts = [
            ("message_id", Some(&message.message_id)),
            ("exchange", Some(&message.exchange)),
            ("routing_key", Some(&message.routing_key)),
            ("content_type", message.content_type.as_ref()),
            ("content_encoding", message.content_encoding.as_ref()),
            ("message_type", message.message_type.as_ref()),
            ("correlation_id", message.correlation_id.as_ref()),
            ("reply_to", message.reply_to.as_ref()),
        ];
        if let Some((field, _)) = texts.iter().find(|(_, text)| text.is_some_and(|text| text.len() > 255)) {
            return Err(format!("{field}: longer than the 255 bytes that AMQP allows"));
        }
        if message.reply_to.as_deref() == Some("amq.rabbitmq.reply-to") {
            return Err("reply_to: direct reply-to works only on the consumer's own channel; name a queue".into());
        }
        match (message.priority.unwrap_or(0), message.ttl_ms.unwrap_or(0)) {
            (0..=255, 0..=MAX_TTL_MS) => Ok(()),
            (0..=255, ttl_ms) => Err(format!("ttl_ms: {ttl_ms} is not from 0 to {MAX_TTL_MS} (ten years)")),
            (priority, _) => Err(format!("priority: {priority} is not from 0 to 255")),
        }
    }

    pub fn bytes(&self) -> usize {
        let message = &self.message;
        let optional = [
            &message.headers,
            &message.ordering_key,
            &message.content_type,
            &message.content_encoding,
            &message.message_type,
            &message.correlation_id,
            &message.reply_to,
        ];
        message.body.len()
            + message.message_id.len()
            + message.exchange.len()
            + message.routing_key.len()
            + optional.into_iter().flatten().map(String::len).sum::<usize>()
    }
}

/// What became of a publish, and whose fault that is.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Acked, and not returned.
    Confirmed,
    /// The row is bad, or has no route. Nothing else uses its attempts.
    RowFault(Failure),
    /// Any row for this destination would meet the same.
    DestinationFault(Scope, Failure),
    /// It may or may not have arrived, and nothing is known to be wrong with it.
    LinkFault,
}

/// How much of a message's address makes its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Exchange,
    /// The routing keys that differ only in words with digits, as `order.991.paid` and `order.7.paid`.
    /// They are likely to share a queue, though nothing says so.
    Family,
    Route,
}

impl Scope {
    pub const ALL: [Self; 3] = [Self::Exchange, Self::Family, Self::Route];

    pub fn destination_of(self, message: &Message) -> DestinationId {
        let exchange = xxh3_64(message.exchange.as_bytes());
        match self {
            Self::Exchange => exchange,
            Self::Family => exchange.rotate_left(2) ^ xxh3_64(family_of(&message.routing_key).as_bytes()),
            Self::Route => exchange.rotate_left(1) ^ xxh3_64(message.routing_key.as_bytes()),
        }
    }
}

pub fn family_of(routing_key: &str) -> String {
    let words =
        routing_key.split('.').map(|word| if word.bytes().any(|byte| byte.is_ascii_digit()) { "*" } else { word });
    words.collect::<Vec<_>>().join(".")
}

/// A hash. Two destinations that collide are shut together, which is safe.
pub type DestinationId = u64;

/// A destination that takes no rows for now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shut {
    pub exchange: String,
    /// One, or a family of them. `None` means all.
    pub routing_key: Option<String>,
    pub reason: Reason,
}

impl Shut {
    pub fn cure(&self) -> &'static str {
        match self.reason {
            Reason::Rejected => "grant the relay's account write on it, or correct the rows if it is mistyped",
            reason => reason.cure(),
        }
    }

    pub fn covers(&self, exchange: &str, routing_key: &str) -> bool {
        self.exchange == exchange
            && self
                .routing_key
                .as_deref()
                .is_none_or(|key| key == routing_key || (key.contains('*') && key == family_of(routing_key)))
    }
}

impl fmt::Display for Shut {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "exchange {:?}", self.exchange)?;
        self.routing_key.iter().try_for_each(|key| write!(formatter, " with routing key {key:?}"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: Reason,
    pub error: String,
}

impl Failure {
    pub fn new(reason: Reason, error: impl Into<String>) -> Self {
        Self { reason, error: error.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Returned,
    Nacked,
    Rejected,
    Invalid,
    Timeout,
    /// The row was confirmed, and the table refuses its mark.
    Unmarked,
    /// Of a stream, and never of a row.
    Unavailable,
    /// These three are the inbox's. An earlier message has its id and another body.
    Conflict,
    /// A worker said so.
    Failed,
    /// Its claim ran out.
    Abandoned,
}

impl Reason {
    /// Those that an outbox's row can have.
    pub const ALL: [Self; 6] =
        [Self::Returned, Self::Nacked, Self::Rejected, Self::Invalid, Self::Timeout, Self::Unmarked];

    pub const OF_DESTINATIONS: [Self; 4] = [Self::Nacked, Self::Rejected, Self::Timeout, Self::Unavailable];

    pub const OF_INBOX: [Self; 3] = [Self::Conflict, Self::Failed, Self::Abandoned];

    pub fn name(self) -> &'static str {
        match self {
            Self::Conflict => "conflict",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
            Self::Returned => "returned",
            Self::Nacked => "nacked",
            Self::Rejected => "rejected",
            Self::Invalid => "invalid",
            Self::Timeout => "timeout",
            Self::Unmarked => "unmarked",
            Self::Unavailable => "unavailable",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().chain(Self::OF_INBOX).find(|reason| reason.name() == name)
    }

    pub fn cure(self) -> &'static str {
        match self {
            Self::Returned => "bind a queue to this destination, or correct the row's routing key",
            Self::Nacked => "drain the full queue or raise its limit, or bring it back if it is down",
            Self::Rejected => "declare the exchange, grant write on it, or correct the row",
            Self::Invalid => "correct the field that the error names, or discard the row",
            Self::Timeout => "check that most of the silent queue's members are up",
            Self::Unmarked => "mend the constraint or trigger that refuses the mark, or end the row's lock",
            Self::Conflict => {
                "compare the two with `show --inbox --message-id ID --payload`, and discard this one unless it is wanted too"
            }
            Self::Failed => "mend the worker, or what its error names",
            Self::Abandoned => "find why this message ends the worker, or give its claims a longer lease",
            Self::Unavailable => "mend the stream or its plugin, as `outbox-relay doctor` says",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Cuts text from a row to a length that is safe to store and to log.
pub fn clipped(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].to_owned()
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

pub fn duration(micros: Micros) -> Duration {
    Duration::from_micros(micros.max(0) as u64)
}
