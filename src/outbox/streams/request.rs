//! What the stream machine asks of the table and of the broker, and what comes back.

use crate::{
    message::{Row, RowId, Server, Ticket, Version},
    outbox::{Page, share::Slots},
};

/// Counts one writer's messages, from 1.
pub type Number = u64;
/// Names one connection. News from an earlier one is void.
pub type DialId = u64;
/// Appends a row's message, or says why it cannot be sent.
pub type Encoder = Box<dyn Fn(&Row, &mut Vec<u8>) -> Result<(), String>>;

/// Messages end to end, each with its number and the place where it ends.
#[derive(Clone, Debug, Default)]
pub struct Messages {
    pub bytes: Vec<u8>,
    pub ends: Vec<(Number, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Layout {
    Stream,
    /// In the broker's order.
    Partitions(Vec<String>),
}

#[derive(Debug)]
pub enum Order {
    /// Finds out what the listed name at this place is.
    Look(usize),
    Dial {
        link: DialId,
        stream: String,
    },
    /// Asks for the last number that the stream has of each of these writers.
    Ask {
        link: DialId,
        writers: Vec<String>,
    },
    /// The writer changes only once all earlier messages are confirmed.
    Send {
        link: DialId,
        writer: String,
        messages: Messages,
    },
    HangUp(DialId),
}

#[derive(Debug)]
pub enum News {
    Looked(usize, Option<Layout>),
    Up {
        link: DialId,
        max_message_bytes: usize,
    },
    /// `None` where the broker will not say.
    Sequences {
        link: DialId,
        last: Vec<Option<Number>>,
    },
    Confirmed {
        link: DialId,
        numbers: Vec<Number>,
    },
    /// With `may_have_gap`, the broker has refused a message and may yet take a later one.
    Down {
        link: DialId,
        may_have_gap: bool,
    },
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Closes the stream's writers that have any of these slots, and opens a new one. Strikes out for good
    /// the numbers of rows that are gone, and for each cut, its writer's from that number on.
    Open { server: Server, stream: String, writer: String, slots: Slots, cuts: Vec<(String, Number)> },
    /// These rows, in this order.
    Fetch { ids: Vec<RowId>, max_bytes: usize },
    /// Commits the batches whose writers are still open.
    Number { server: Server, batches: Vec<Batch> },
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub writer: String,
    pub first: Number,
    pub tickets: Vec<Ticket>,
    /// The rows up to this number are confirmed and marked, so their batches can go.
    pub settled: Number,
}

pub enum Answer {
    Opened(Opened),
    Fetched(Page),
    /// The writers that were still open.
    Numbered(Vec<String>),
}

#[derive(Default)]
pub struct Opened {
    pub closed: Vec<Closed>,
    /// Writer after writer, each in the order of its numbers.
    pub owed: Vec<Numbered>,
    /// The database is a restored or a promoted one, and none of its earlier numbers was kept.
    pub has_new_history: bool,
}

#[derive(Clone)]
pub struct Closed {
    pub writer: String,
    pub last: Number,
    pub settled: Number,
}

#[derive(Clone)]
pub struct Numbered {
    pub writer: String,
    pub number: Number,
    pub id: RowId,
    pub version: Version,
    /// Its row is due, and as it was.
    pub is_sound: bool,
}

/// Why a stream may not hold each row exactly once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    NewHistory,
    StreamIsAhead,
    StreamIsBehind,
    /// The broker refused a numbered row, or it can no longer be encoded.
    Unsendable,
    /// A numbered row was changed, and the broker will not say whether it has the rows after it.
    Changed,
}
