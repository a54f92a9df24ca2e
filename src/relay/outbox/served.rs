//! What there is of an outbox whether it is awake or rests.

use std::{cell::Cell, rc::Rc};

use tokio::sync::watch;

use super::{desk::Desk, housekeeping::Charge};
use crate::{
    outbox::{Memory, share::Slots},
    postgres::Oid,
    relay::database::listener::Listener,
    rota::OutboxId,
    telemetry::{Duty, LinkId},
};

pub struct Served {
    pub id: OutboxId,
    pub desk: Rc<Desk>,
    /// The link to each of its brokers.
    pub links: Vec<LinkId>,
    pub listener: Listener,
    /// `None` while it cannot rest.
    pub counters: Cell<Option<[Oid; 2]>>,
    pub memory: Cell<Option<Memory>>,
    pub charge: watch::Sender<Charge>,
}

impl Served {
    pub fn schema(&self) -> &str {
        &self.desk.settings.database.schema
    }

    pub fn can_rest(&self) -> bool {
        self.counters.get().is_some()
    }

    /// The listener keeps an eye on a lone outbox's trigger.
    pub fn can_be_notified(&self) -> bool {
        !self.desk.settings.is_one_of_many || self.desk.shape().has_wakeup_trigger()
    }

    pub fn serve(&self, slots: Slots, partitions: usize) {
        self.charge.send_modify(|charge| charge.slots = slots);
        let news = if slots == 0 { "standing by" } else { "publishing" };
        match self.desk.reporter.name() {
            Some(outbox) => tracing::debug!(outbox, partitions, "{news}"),
            None => {
                tracing::info!(partitions, "{news}");
                self.listener.set(self.schema(), slots != 0);
            }
        }
    }

    pub fn set_duty(&self, duty: Duty) {
        self.charge.send_modify(|charge| {
            charge.calls += u64::from(charge.is_awake);
            charge.is_awake = duty == Duty::Awake;
            charge.slots = if duty == Duty::Elsewhere { 0 } else { charge.slots };
        });
        self.desk.reporter.set_duty(duty);
        if self.desk.settings.is_one_of_many {
            self.listener.set(self.schema(), duty != Duty::Elsewhere);
        }
    }

    /// Has its chores done once, although it has no lease.
    pub fn count(&self) {
        self.charge.send_modify(|charge| (charge.slots, charge.calls) = (Slots::MAX, charge.calls + 1));
    }
}
