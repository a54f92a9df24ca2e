//! A model of the table: transactions that commit late or roll back, and reads in a snapshot.

use std::collections::BTreeMap;

use crate::{
    message::{Key, Message, Micros, Row, RowId},
    pipeline::{
        Census, FailureRecord, Found, LaneId, Page, Read, Reply, Snapshot, Standing, Timer, Writer, share::Slots,
    },
};

/// What the broker does with a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nature {
    Good,
    /// Returned or nacked at random until the faults end.
    Flaky,
    MissingExchange,
    ClosesChannel,
    ClosesConnection,
    Invalid,
}

pub struct Stored {
    pub key: Option<Key>,
    pub bytes: usize,
    pub nature: Nature,
    pub available_at: Micros,
    pub is_published: bool,
    pub failure: Option<FailureRecord>,
}

pub struct Transaction {
    pub number: u64,
    pub xid: Option<u64>,
    pub rows: Vec<(RowId, Stored)>,
    pub is_long: bool,
}

#[derive(Default)]
pub struct Table {
    pub rows: BTreeMap<RowId, Stored>,
    pub open: Vec<Transaction>,
    pub last_id: RowId,
    pub next_xid: u64,
}

impl Table {
    pub fn is_locked(&self, key: Key) -> bool {
        self.open.iter().flat_map(|transaction| &transaction.rows).any(|(_, row)| row.key == Some(key))
    }

    pub fn read(&self, now: Micros, read: &Read) -> Reply {
        let (rows, max_bytes): (Vec<Found>, _) = match read {
            Read::Census { position, .. } => {
                let writer = |open: &Transaction| Writer { name: Some(open.number.to_string()), xid: open.xid };
                let top = self.pending(RowId::MIN, RowId::MAX).map(|(id, _)| id).fold(*position, RowId::max);
                return Reply::Census(Census { top, writers: self.open.iter().map(writer).collect() });
            }
            Read::Scan { spans, limit, passed_keys, slots, max_bytes } => {
                let rows = spans.iter().flat_map(|span| self.pending(span.low, span.high)).take(*limit);
                (rows.map(|(id, row)| found(now, id, row, *slots, passed_keys)).collect(), max_bytes)
            }
            Read::Refill { refills, through, slots, max_bytes } => {
                let rows = refills.iter().flat_map(|refill| {
                    let of_key =
                        self.pending(refill.after + 1, *through).filter(|(_, row)| row.key == Some(refill.key));
                    of_key.take(refill.limit)
                });
                (rows.map(|(id, row)| found(now, id, row, *slots, &[])).collect(), max_bytes)
            }
        };
        let mut bytes = 0;
        let fits = |found: &Found| {
            let had_room = bytes <= *max_bytes;
            bytes += found.bytes();
            had_room
        };
        let rows: Vec<_> = rows.into_iter().take_while(fits).collect();
        let snapshot =
            Snapshot { next_xid: self.next_xid, running: self.open.iter().filter_map(|open| open.xid).collect() };
        Reply::Page(Page {
            bytes: rows.iter().map(Found::bytes).sum(),
            rows,
            snapshot,
            database_time: now,
            generation: 0,
        })
    }

    pub fn sweep(&self, through: RowId) -> Vec<(RowId, Timer)> {
        let timer = |(id, row): (RowId, &Stored)| {
            let due_at = row.failure.as_ref().map_or(Some(row.available_at), |failure| failure.next_attempt_at)?;
            Some((id, Timer { due_at, lane: LaneId::of(id, row.key), is_retry: row.failure.is_some() }))
        };
        self.pending(RowId::MIN, through).filter_map(timer).collect()
    }

    fn pending(&self, low: RowId, high: RowId) -> impl Iterator<Item = (RowId, &Stored)> {
        let rows = self.rows.range(low..).take_while(move |(id, _)| **id <= high);
        rows.filter(|(_, row)| !row.is_published).map(|(id, row)| (*id, row))
    }
}

fn found(now: Micros, id: RowId, row: &Stored, slots: Slots, passed_keys: &[Key]) -> Found {
    let failure = row.failure.as_ref();
    let standing = match failure.map_or(Some(row.available_at), |failure| failure.next_attempt_at) {
        _ if slots >> (row.key.unwrap_or(id) & 63) & 1 == 0 => Standing::NotOurs,
        None => Standing::Dead,
        Some(until) if until > now => Standing::Waiting { until, is_retry: failure.is_some() },
        Some(_) if row.key.is_some_and(|key| passed_keys.contains(&key)) => Standing::DueWithoutBody,
        Some(_) => Standing::Due(Box::new(Row {
            id,
            key: row.key,
            attempts: failure.map_or(0, |failure| failure.attempts),
            last_reason: failure.map(|failure| failure.failure.reason),
            caution: failure.map(|failure| failure.caution).unwrap_or_default(),
            defect: (row.nature == Nature::Invalid).then(|| "invalid".into()),
            message: Message {
                exchange: if row.nature == Nature::MissingExchange { "missing".into() } else { (id % 3).to_string() },
                body: vec![0; row.bytes].into(),
                ..Message::default()
            },
            ..Row::default()
        })),
    };
    Found { id, key: row.key, standing }
}
