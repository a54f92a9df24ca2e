//! A message, what became of it, and why it failed.

use std::{fmt, sync::Arc};

pub type RowId = i64;
/// The 64-bit hash of an `ordering_key`, computed by Postgres.
pub type Key = i64;
/// A time or a duration in microseconds.
pub type Micros = i64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

/// A row's fields as they are in the table; `amqp` decides whether they can be sent.
#[derive(Clone, Default)]
pub struct Message {
    pub message_id: String,
    pub exchange: String,
    pub routing_key: String,
    pub body: Arc<[u8]>,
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
}

/// A due row, with what is known of its earlier attempts.
#[derive(Clone, Default)]
pub struct Row {
    pub id: RowId,
    pub key: Option<Key>,
    /// Tells this row from a later one that reuses its id.
    pub stamp: i64,
    pub attempts: u32,
    pub last_reason: Option<Reason>,
    pub caution: Caution,
    /// When the row was created or, if that is later, when its schedule came due.
    pub due_since: Option<Micros>,
    pub message: Message,
    /// Why the row could not even be read into a message.
    pub defect: Option<String>,
}

impl Row {
    pub fn bytes(&self) -> usize {
        let message = &self.message;
        let optional = [
            &message.headers,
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

/// How far a row must be kept from the others when it is sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caution {
    #[default]
    None = 0,
    OwnChannel = 1,
    OwnConnection = 2,
}

/// The channel that a publish takes. The side channel carries one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Main,
    Side,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Acked, and not returned.
    Confirmed,
    Failed(Failure),
    /// The broker closed the channel because of this publish or another one on it.
    ChannelClosed {
        error: String,
        /// Whether every publish to the culprit's exchange would meet the same.
        whole_exchange: bool,
    },
    ConnectionLost,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Returned,
    Nacked,
    Rejected,
    Invalid,
    Timeout,
}

impl Reason {
    pub const ALL: [Self; 5] = [Self::Returned, Self::Nacked, Self::Rejected, Self::Invalid, Self::Timeout];

    pub fn name(self) -> &'static str {
        match self {
            Self::Returned => "returned",
            Self::Nacked => "nacked",
            Self::Rejected => "rejected",
            Self::Invalid => "invalid",
            Self::Timeout => "timeout",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.name() == name)
    }

    pub fn cure(self) -> &'static str {
        match self {
            Self::Returned => "bind a queue to this destination, or correct the row's routing key",
            Self::Nacked => "drain the full queue or raise its limit, or bring it back if it is down",
            Self::Rejected => "declare the exchange, grant write on it, or correct the row",
            Self::Invalid => "correct the field that the error names, or discard the row",
            Self::Timeout => "check that most of the silent queue's members are up",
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
