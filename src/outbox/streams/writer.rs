//! One name under which this replica publishes to one stream, and the rows that it has under way.

use std::collections::VecDeque;

use super::request::{Batch, Encoder, Messages, Number};
use crate::{
    message::{Micros, Row, RowId, Ticket},
    outbox::settler::Progress,
};

#[derive(Default)]
struct Parcel {
    messages: Messages,
    tickets: Vec<Ticket>,
    /// When the table last vouched for the oldest.
    checked_at: Option<Micros>,
}

pub struct Writer {
    pub name: String,
    /// All rows up to this number are confirmed.
    confirmed: Number,
    /// The rows with the numbers after that. `None` is one that was confirmed early.
    unconfirmed: VecDeque<Option<RowId>>,
    unnumbered: Parcel,
    being_numbered: Option<Parcel>,
    /// Values of `confirmed`, each with how many marks the settler had been given by then.
    checkpoints: VecDeque<(Number, u64)>,
    settled: Number,
}

impl Writer {
    pub fn new(name: String) -> Self {
        let (unconfirmed, unnumbered, checkpoints) = Default::default();
        Self { name, confirmed: 0, unconfirmed, unnumbered, being_numbered: None, checkpoints, settled: 0 }
    }

    /// A row that could fail must do so here: once it has a number, the later ones depend on it.
    pub fn take(&mut self, row: &Row, checked_at: Micros, encoder: &Encoder, max_bytes: usize) -> Result<(), String> {
        let parcel = &mut self.unnumbered;
        parcel.messages.add(self.confirmed + self.unconfirmed.len() as Number + 1, row, encoder, max_bytes)?;
        parcel.tickets.push(row.ticket);
        parcel.checked_at = Some(parcel.checked_at.map_or(checked_at, |oldest| oldest.min(checked_at)));
        self.unconfirmed.push_back(Some(row.ticket.id));
        Ok(())
    }

    pub fn has_unnumbered(&self) -> bool {
        !self.unnumbered.tickets.is_empty()
    }

    pub fn start_numbering(&mut self, marks: Progress) -> Option<Batch> {
        let first = self.unnumbered.messages.ends.first()?.0;
        self.checkpoints.push_back((self.confirmed, marks.given));
        while let Some((number, _)) = self.checkpoints.pop_front_if(|(_, given)| *given <= marks.written) {
            self.settled = number;
        }
        let parcel = self.being_numbered.insert(std::mem::take(&mut self.unnumbered));
        Some(Batch {
            writer: self.name.clone(),
            first,
            tickets: std::mem::take(&mut parcel.tickets),
            settled: self.settled,
        })
    }

    /// The messages that may go now, and when the table last vouched for them.
    pub fn numbered(&mut self) -> Option<(Messages, Micros)> {
        self.being_numbered.take().and_then(|parcel| Some((parcel.messages, parcel.checked_at?)))
    }

    pub fn confirm(&mut self, number: Number) -> Option<RowId> {
        let id = self.unconfirmed.get_mut(number.checked_sub(self.confirmed + 1)? as usize)?.take();
        while self.unconfirmed.pop_front_if(|id| id.is_none()).is_some() {
            self.confirmed += 1;
        }
        id
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = RowId> {
        self.unconfirmed.iter().flatten().copied()
    }
}

impl Messages {
    pub(super) fn add(&mut self, number: Number, row: &Row, encoder: &Encoder, max_bytes: usize) -> Result<(), String> {
        let too_large =
            |bytes| format!("payload: the message has {bytes} bytes, and the stream's frame_max allows {max_bytes}");
        if row.message.body.len() > max_bytes {
            return Err(too_large(row.bytes()));
        }
        let start = self.bytes.len();
        let encoded = encoder(row, &mut self.bytes).and_then(|()| match self.bytes.len() - start {
            bytes if bytes > max_bytes => Err(too_large(bytes)),
            _ => Ok(()),
        });
        encoded.inspect_err(|_| self.bytes.truncate(start)).map(|()| self.ends.push((number, self.bytes.len())))
    }
}
