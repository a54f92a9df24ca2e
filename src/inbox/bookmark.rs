//! How far a stream has been read. An offset alone would be wrong for a stream that was made anew under the
//! same name, and the broker does not say so. So each connection looks at the stream's first message, and
//! then reads on from the last one that is stored, which must still be the same.

use std::cmp::Ordering;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::request::Delivery;

#[derive(Clone, Copy, PartialEq)]
pub struct Position {
    pub offset: i64,
    pub digest: i64,
}

#[derive(Clone, Copy)]
pub struct Bookmark {
    pub first: Position,
    pub last: Position,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    New,
    Stored,
    /// Retention has removed messages that were not read.
    Gap,
    OtherStream,
}

impl Position {
    /// `None` for a queue's delivery.
    pub fn of(delivery: &Delivery) -> Option<Self> {
        let (offset, message) = (delivery.stream_offset?, &delivery.message);
        Some(Self { offset, digest: xxh3_64_with_seed(&message.body, xxh3_64(message.message_id.as_bytes())) as i64 })
    }
}

impl Bookmark {
    /// With `is_first`, the stream has no earlier message.
    pub fn judge(self, delivery: &Delivery, is_first: bool) -> Finding {
        let Some(offset) = delivery.stream_offset else { return Finding::New };
        match offset.cmp(&self.last.offset) {
            Ordering::Greater if is_first && offset - 1 > self.last.offset => Finding::Gap,
            Ordering::Greater => Finding::New,
            Ordering::Equal if Position::of(delivery) != Some(self.last) => Finding::OtherStream,
            _ if is_first && offset <= self.first.offset && Position::of(delivery) != Some(self.first) => {
                Finding::OtherStream
            }
            _ => Finding::Stored,
        }
    }
}
