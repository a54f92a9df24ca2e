//! What the intake is told, and what it asks for.

use super::bookmark::{Bookmark, Finding};
use crate::message::{Message, Micros};

#[derive(Clone, Default)]
pub struct Delivery {
    pub tag: u64,
    /// An empty `message_id` is none.
    pub message: Message,
    pub app_id: Option<String>,
    pub user_id: Option<String>,
    pub stream_offset: Option<i64>,
    pub earlier_deliveries: i64,
}

impl Delivery {
    pub(super) fn bytes(&self) -> usize {
        let texts = [&self.message.headers, &self.message.ordering_key];
        self.message.body.len() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub prefetch: u16,
    pub batch_bytes: usize,
    pub shutdown_timeout: Micros,
}

pub enum Request {
    Renew(Bid),
    /// Storing a number again does nothing. The deliveries come back with the answer.
    Store {
        owner: i64,
        number: i64,
        bookmark: Option<Bookmark>,
        deliveries: Vec<Delivery>,
    },
}

#[derive(Clone, Copy)]
pub struct Bid {
    /// New for each tenure, so that nothing which was sent in an earlier one can land in this.
    pub owner: i64,
    /// Zero gives the queue up.
    pub lease: Micros,
    pub is_taking: bool,
    /// A new count of the fruitless subscriptions.
    pub fruitless: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Renewal {
    pub is_ours: bool,
    pub is_paused: bool,
    pub last_batch: i64,
    pub bookmark: Option<Bookmark>,
    pub fruitless: u32,
}

/// `None` in an answer means that the database failed to give one.
pub enum Event {
    Renewed(Option<Renewal>),
    /// Whether the lease was still ours.
    Stored(Option<bool>, Vec<Delivery>),
    /// No other consumer has any of the queue's messages, as far as can be known.
    Connected,
    Delivered(Box<Delivery>),
    Cancelled,
    /// With `was_refused`, the broker would not have the subscription, so it delivered nothing.
    Disconnected {
        was_refused: bool,
    },
    /// Whether the inbox has all of this queue that it may.
    Full(bool),
    Stop,
}

pub enum Action {
    /// Answered before the next is asked.
    Ask(Request),
    Connect {
        is_stream: bool,
        has_lost_deliveries: bool,
    },
    Consume {
        prefetch: u16,
        from: Option<i64>,
    },
    Cancel,
    Tell(Finding),
    AckThrough(u64),
    /// Nothing more is heard of this connection.
    Disconnect {
        is_clean: bool,
    },
    Exit,
}
