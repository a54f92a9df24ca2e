//! A model of one server: transactions that commit late or roll back, snapshots, tickets and leases.

use std::collections::BTreeMap;

use super::streams::{NAMES, STREAM_ROUTES, StoredNumber, StoredWriter};
use crate::{
    message::{Key, LaneId, Message, Micros, Reason, Row, RowId, Server, Ticket, Version},
    outbox::{
        Call, Census, Choice, Found, Hint, Hints, LEASE, Orders, Owed, Page, Producer, Read, Record, Renewal,
        ReplayNumber, ReplayStep, Reply, Snapshot, Standing, Sweep, Write, Written,
        share::{Reach, Replica, Report, Slots, slot_of},
    },
};

const SWEEP_ROWS: usize = 6;

/// What the broker or the table does with a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nature {
    Good,
    /// Returned at random until the faults end.
    Unroutable,
    MissingExchange,
    ClosesChannel,
    ClosesConnection,
    Invalid,
    /// Its mark is refused until the faults end.
    Unmarkable,
}

#[derive(Clone, Debug)]
pub struct Stored {
    /// The same through every edit, and never reused.
    pub serial: u64,
    /// The same only while the message is.
    pub content: u64,
    pub version: Version,
    pub replay: Option<ReplayNumber>,
    pub key: Option<Key>,
    pub route: usize,
    pub is_streamed: bool,
    pub bytes: usize,
    pub nature: Nature,
    pub available_at: Micros,
    pub is_published: bool,
    pub record: Option<Record>,
}

impl Stored {
    /// Its record, unless that says that another version was delivered.
    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| !is_delivery(record) || record.ticket.version == self.version)
    }

    /// Route 0 has an exchange to itself.
    pub fn exchange(&self) -> String {
        match self.nature {
            _ if self.is_streamed => if self.route == STREAM_ROUTES[0] { "" } else { NAMES[1] }.into(),
            Nature::MissingExchange => "missing".into(),
            _ if self.route >= 6 => super::wire::PARTNER_EXCHANGE.into(),
            _ => self.route.min(1).to_string(),
        }
    }

    /// `None` if it is dead.
    pub fn due_at(&self) -> Option<Micros> {
        self.record().map_or(Some(0), |record| record.next_attempt_at).map(|at| at.max(self.available_at))
    }
}

#[derive(Clone)]
pub struct Transaction {
    pub number: u64,
    pub xid: Option<u64>,
    pub rows: Vec<(RowId, Stored)>,
}

#[derive(Clone, Default)]
pub struct Table {
    pub server: Server,
    pub files: i64,
    pub history: u32,
    /// Rows as they were before the marks that a crash would undo.
    pub unflushed: Vec<(RowId, Stored)>,
    pub writers: Vec<StoredWriter>,
    pub numbers: Vec<StoredNumber>,
    pub rows: BTreeMap<RowId, Stored>,
    pub open: Vec<Transaction>,
    pub last_id: RowId,
    pub next_xid: u64,
    pub changes: Vec<(RowId, Option<Key>)>,
    /// In the order of `since`, each with the time that it expires.
    pub roster: Vec<(Replica, Micros)>,
    pub refuses_marks: bool,
    pub orders: Orders,
    /// What each replay still owes, with the message that it makes of each row.
    pub replay_rows: BTreeMap<(ReplayNumber, RowId), Stored>,
}

impl Table {
    pub fn new_xid(&mut self) -> u64 {
        self.unflushed.clear();
        self.next_xid += 1;
        self.next_xid - 1
    }

    pub fn is_locked(&self, key: Key) -> bool {
        self.open.iter().flat_map(|transaction| &transaction.rows).any(|(_, row)| row.key == Some(key))
    }

    pub fn pending(&self, low: RowId, high: RowId) -> impl DoubleEndedIterator<Item = (RowId, &Stored)> {
        let rows = (low <= high).then(|| self.rows.range(low..=high)).into_iter().flatten();
        rows.filter(|(_, row)| !row.is_published).map(|(id, row)| (*id, row))
    }

    pub fn read(&mut self, now: Micros, read: &Read) -> Reply {
        match read {
            Read::Rows { choice, slots, max_bytes } => Reply::Page(self.page(now, choice, *slots, *max_bytes)),
            Read::Check(ids) => {
                let rows = ids.iter().flat_map(|&id| self.pending(id, id));
                let due = rows.filter(|(_, row)| row.due_at().is_some_and(|at| at <= now));
                Reply::Due(due.map(|(id, row)| self.ticket(id, row)).collect())
            }
            Read::Newest { after, limit, slots } => {
                Reply::Hints(hints(now, self.pending(after.saturating_add(1), RowId::MAX).rev(), *limit, *slots))
            }
            Read::Changes { limit, slots } => {
                let ours = self.changes.extract_if(.., |(id, key)| slot_of(LaneId::of(*id, *key)) & slots != 0);
                Reply::Changes(ours.take(*limit).collect())
            }
            Read::Census { position, .. } => {
                let writer = |open: &Transaction| Producer { name: Some(open.number.to_string()), xid: open.xid };
                let top = self.pending(RowId::MIN, RowId::MAX).map(|(id, _)| id).fold(*position, RowId::max);
                Reply::Census(
                    Census { top: top.min(self.last_id), writers: self.open.iter().map(writer).collect() },
                    self.server,
                )
            }
        }
    }

    pub fn sweep(&self, now: Micros, Sweep { after, through, slots, horizon }: Sweep) -> Hints {
        hints(now + horizon, self.pending(after.saturating_add(1), through), SWEEP_ROWS, slots)
    }

    /// Also returns the rows that it marked.
    pub fn write(&mut self, write: &Write) -> Option<(Written, Vec<Stored>)> {
        let (mut written, mut marked) = (Written::default(), Vec::new());
        if write.server != self.server {
            return None;
        }
        for record in &write.records {
            let row = self.rows.get_mut(&record.ticket.id).filter(|row| !row.is_published);
            match row
                .filter(|row| row.version == record.ticket.version && (row.due_at().is_some() || is_delivery(record)))
            {
                Some(row) => row.record = Some(record.clone()),
                None => written.unrecorded.push(record.ticket.id),
            }
        }
        for Ticket { id, version, .. } in write.marks.iter().map(|mark| mark.ticket) {
            match self.rows.get_mut(&id).filter(|row| !row.is_published) {
                None => {}
                Some(row) if row.version != version => written.changed.push(id),
                Some(row) if row.nature == Nature::Unmarkable && self.refuses_marks => {
                    written.refused.push((id, version, String::new()));
                }
                Some(row) => {
                    self.unflushed.push((id, row.clone()));
                    (row.is_published, row.record) = (true, None);
                    marked.push(row.clone());
                }
            }
        }
        if !(write.records.is_empty() && write.marks.iter().all(|mark| mark.is_numbered)) {
            self.unflushed.clear();
        }
        Some((written, marked))
    }

    pub fn call(&mut self, now: Micros, call: Call, partitions: u32, reach: Reach) -> Option<Renewal> {
        self.roster.retain(|(_, expires_at)| *expires_at > now);
        let (Call::Renew { id, .. } | Call::Leave { id }) = call;
        let place = self.roster.iter().position(|(replica, _)| replica.id == id);
        let old = place.map(|place| self.roster.remove(place).0);
        let Call::Renew { is_ready, wanted, .. } = call else { return None };
        let taken = self.roster.iter().fold(0, |taken, (replica, _)| taken | replica.slots);
        let report = Report { reach, ..Report::default() };
        let replica = Replica { id, partitions, ready: is_ready, slots: wanted & !taken, report, ..Replica::default() };
        let place = place.filter(|_| old.is_some_and(|old| old.ready == is_ready)).unwrap_or(self.roster.len());
        self.roster.insert(place, (replica, now + LEASE));
        let roster = self.roster.iter().map(|(replica, at)| Replica { expires_in: at - now, ..replica.clone() });
        Some(Renewal { roster: roster.collect(), server: self.server, orders: self.orders.clone() })
    }

    pub fn replay_step(&mut self, step: ReplayStep) -> Option<Owed> {
        let (replay, after, limit) = match step {
            ReplayStep::Read { replay, after, limit, .. } => (replay, after, limit),
            ReplayStep::Write { server, .. } if server != self.server => return None,
            ReplayStep::Write { replay, sent, .. } => {
                sent.into_iter().for_each(|id| _ = self.replay_rows.remove(&(replay, id)));
                return Some(Owed { server: self.server, ..Owed::default() });
            }
        };
        let has_ended = !self.replay_rows.keys().any(|owed| owed.0 == replay);
        self.orders.replays.retain(|&number| number != replay || !has_ended);
        let owed = self.replay_rows.range((replay, after + 1)..=(replay, RowId::MAX)).take(limit);
        let row = |(&(_, id), row)| match self.found(0, id, row, Slots::MAX, &[]).standing {
            Standing::Due(row) => row,
            _ => unreachable!("a published row is due"),
        };
        let rows: Vec<_> = owed.map(|id| *row(id)).collect();
        Some(Owed { server: self.server, through: rows.last().map(|row| row.ticket.id), rows, has_ended })
    }

    fn page(&self, now: Micros, choice: &Choice, slots: Slots, max_bytes: usize) -> Page {
        let (rows, passed_keys, position): (Vec<_>, &[Key], _) = match choice {
            Choice::Scan { spans, limit, passed_keys, position } => {
                assert!(spans.is_sorted_by(|earlier, later| earlier.high < later.low), "the spans overlap: {spans:?}");
                (
                    spans.iter().flat_map(|span| self.pending(span.low, span.high)).take(*limit).collect(),
                    passed_keys,
                    *position,
                )
            }
            Choice::Ids(ids) => (ids.iter().flat_map(|&id| self.pending(id, id)).collect(), &[], 0),
            Choice::Keys { refills, through } => {
                let rows = refills.iter().flat_map(|refill| {
                    let of_key =
                        self.pending(refill.after + 1, *through).filter(|(_, row)| row.key == Some(refill.key));
                    of_key.take(refill.limit)
                });
                (rows.collect(), &[], 0)
            }
        };
        let mut bytes = 0;
        let fits = |found: &Found| {
            let had_room = bytes <= max_bytes;
            bytes += found.bytes();
            had_room
        };
        let rows = rows.into_iter().map(|(id, row)| self.found(now, id, row, slots, passed_keys));
        let rows: Vec<_> = rows.take_while(fits).collect();
        Page {
            bytes: rows.iter().map(Found::bytes).sum(),
            rows,
            snapshot: Snapshot {
                next_xid: self.next_xid,
                running: self.open.iter().filter_map(|open| open.xid).collect(),
            },
            database_time: now,
            server: self.server,
            files: self.files,
            drawn: self.last_id,
            version_at_position: self.pending(position, position).next().map(|(_, row)| row.version),
        }
    }

    fn ticket(&self, id: RowId, row: &Stored) -> Ticket {
        Ticket { server: self.server, id, version: row.version }
    }

    fn found(&self, now: Micros, id: RowId, row: &Stored, slots: Slots, passed_keys: &[Key]) -> Found {
        let (ticket, record) = (self.ticket(id, row), row.record());
        let attempts = record.map_or(0, |record| record.attempts);
        let standing = match row.due_at() {
            _ if slot_of(LaneId::of(id, row.key)) & slots == 0 => Standing::NotOurs,
            None => Standing::Dead,
            Some(until) if record.is_some_and(is_delivery) => Standing::Unmarked { until, attempts },
            Some(until) if until > now && record.is_some() => Standing::Retrying(until),
            Some(until) if until > now => Standing::Scheduled(until),
            Some(_) if row.key.is_some_and(|key| passed_keys.contains(&key)) => Standing::DueWithoutBody,
            Some(_) => Standing::Due(Box::new(Row {
                broker: 0,
                room: None,
                ticket,
                key: row.key,
                track: None,
                attempts,
                has_failed: record.is_some(),
                due_since: None,
                defect: (row.nature == Nature::Invalid).then(|| "invalid".into()),
                message: Message {
                    exchange: row.exchange(),
                    routing_key: match row.route {
                        _ if row.is_streamed => NAMES[0].into(),
                        7 => "alone".into(),
                        route => route.to_string(),
                    },
                    message_id: row.serial.to_string(),
                    ordering_key: row.key.map(|key| key.to_string()),
                    body: vec![0; row.bytes],
                    ttl_ms: Some(row.content as i64),
                    ..Message::default()
                },
            })),
        };
        Found { ticket, key: row.key, standing }
    }
}

fn is_delivery(record: &Record) -> bool {
    record.failure.reason == Reason::Unmarked
}

fn hints<'a>(until: Micros, rows: impl Iterator<Item = (RowId, &'a Stored)>, limit: usize, slots: Slots) -> Hints {
    let rows: BTreeMap<_, _> = rows.take(limit).collect();
    let mut hints = Hints { last: rows.keys().last().copied(), is_full: rows.len() == limit, ..Hints::default() };
    for (id, row) in rows {
        let lane = LaneId::of(id, row.key);
        match row.due_at().filter(|_| slot_of(lane) & slots != 0) {
            None => {}
            Some(at) if at > until => {
                hints.beyond_horizon = Some(hints.beyond_horizon.map_or(at, |first| first.min(at)))
            }
            Some(at) => {
                let (due_at, is_retry) = (Some(at).filter(|&at| at > 0), row.record().is_some());
                hints.lanes.push(Hint { lane, first: (id, row.version), due_at, is_retry });
            }
        }
    }
    hints
}
