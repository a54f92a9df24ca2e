//! The deliveries that are not acked yet, on their way from the broker to the table.

use std::collections::VecDeque;

use super::request::{Delivery, Limits};

#[derive(Default)]
pub struct Held {
    unstored: VecDeque<Delivery>,
    unstored_bytes: usize,
    /// It is asked for again as it was, since it may have been stored.
    failed_batch: Option<Vec<Delivery>>,
    is_storing: bool,
    /// Whether the batch came on the present connection.
    batch_is_current: bool,
    /// The last tag that is stored, and how many deliveries its ack would cover.
    ack_due: Option<(u64, usize)>,
    unacked: usize,
}

impl Held {
    pub fn add(&mut self, delivery: Delivery) {
        self.unacked += 1;
        self.unstored_bytes += delivery.bytes();
        self.unstored.push_back(delivery);
    }

    pub fn unacked(&self) -> usize {
        self.unacked
    }

    pub fn has_room(&self, limits: &Limits) -> bool {
        self.unstored_bytes < limits.batch_bytes
    }

    pub fn is_all_stored(&self) -> bool {
        self.unstored.is_empty() && self.failed_batch.is_none() && !self.is_storing
    }

    pub fn has_batch(&self) -> bool {
        !self.unstored.is_empty() || self.failed_batch.is_some()
    }

    /// Half of the prefetch, so that the other half can arrive meanwhile.
    pub fn take_batch(&mut self, limits: &Limits) -> Vec<Delivery> {
        self.is_storing = true;
        self.failed_batch.take().unwrap_or_else(|| {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < usize::from(limits.prefetch).div_ceil(2)
                && bytes < limits.batch_bytes
                && let Some(delivery) = self.unstored.pop_front()
            {
                bytes += delivery.bytes();
                batch.push(delivery);
            }
            (self.unstored_bytes, self.batch_is_current) = (self.unstored_bytes - bytes, true);
            batch
        })
    }

    pub fn stored(&mut self, batch: &[Delivery]) {
        self.is_storing = false;
        if let Some(last) = batch.last().filter(|_| self.batch_is_current) {
            self.ack_due = Some((last.tag, self.ack_due.map_or(0, |due| due.1) + batch.len()));
        }
    }

    pub fn failed(&mut self, batch: Vec<Delivery>) {
        (self.is_storing, self.failed_batch) = (false, Some(batch));
    }

    pub fn take_ack(&mut self) -> Option<u64> {
        let (tag, count) = self.ack_due.take()?;
        self.unacked -= count;
        Some(tag)
    }

    /// The broker has them back. A batch that failed stays, to show when the table takes rows again.
    pub fn disconnect(&mut self) {
        *self = Self { failed_batch: self.failed_batch.take(), is_storing: self.is_storing, ..Self::default() };
    }
}
