//! Decides each publish's fate from the confirms and returns of one channel. No I/O.
//!
//! lapin queues returns and hands the oldest to whichever mandatory confirm resolves next, so the
//! return on a confirm may be another row's, and `Ack(None)` alone proves nothing. Three rules
//! make it exact:
//!
//! 1. A return belongs to the row that its own `app_id` names.
//! 2. Nothing is settled until every confirm that has resolved was looked at. A confirm without a
//!    return found the queue empty, so its own return, if any, came on an earlier confirm.
//! 3. A confirm that carries another row's return may have its own still in the queue. It waits
//!    for all that was unconfirmed at that moment, by when the queue has given that one up too.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::blame::Fate;
use crate::message::PublishId;

/// Counts the channel's publishes, as the delivery tag does.
pub type Number = u64;

pub struct Return {
    /// The row that the returned message names.
    pub id: Option<PublishId>,
    pub error: String,
}

#[derive(Default)]
pub struct Matcher {
    published: Number,
    unresolved: BTreeMap<Number, PublishId>,
    /// Acked publishes, each with the number up to which every confirm must resolve first.
    acked: Vec<(PublishId, Number)>,
    nacked: Vec<PublishId>,
    returns: FxHashMap<PublishId, String>,
}

impl Matcher {
    pub fn publish(&mut self, id: PublishId) -> Number {
        self.published += 1;
        self.unresolved.insert(self.published, id);
        self.published
    }

    pub fn resolve(&mut self, number: Number, is_ack: bool, returned: Option<Return>) {
        let id = self.unresolved.remove(&number).expect("each publish resolves once");
        let waits_for = if returned.is_some() { self.published } else { 0 };
        // A return that names no row is not ours to interpret, but must not pass for success.
        self.returns.extend(returned.map(|returned| (returned.id.unwrap_or(id), returned.error)));
        if is_ack { self.acked.push((id, waits_for)) } else { self.nacked.push(id) }
    }

    /// Call it only when no resolved confirm is left to look at.
    pub fn take_certain(&mut self, mut settle: impl FnMut(PublishId, Fate)) {
        for id in self.nacked.drain(..) {
            self.returns.remove(&id);
            settle(id, Fate::Nacked);
        }
        let first_unresolved = self.unresolved.keys().next().copied().unwrap_or(Number::MAX);
        self.acked.retain(|&(id, waits_for)| {
            match self.returns.remove(&id) {
                Some(error) => settle(id, Fate::Returned(error)),
                None if waits_for < first_unresolved => settle(id, Fate::Acked),
                None => return true,
            }
            false
        });
    }

    /// The publishes that have no fate yet.
    pub fn abandon(self) -> impl Iterator<Item = PublishId> {
        self.acked.into_iter().map(|(id, _)| id).chain(self.nacked).chain(self.unresolved.into_values())
    }
}
