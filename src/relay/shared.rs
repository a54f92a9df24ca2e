//! What all outboxes of the process have in common.

use std::sync::Arc;

use anyhow::Result;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
};

use super::{Clock, Options, database::News, inbox::Inbox, link::Link};
use crate::{
    config::{MAX_NAMED, Settings},
    message::{Micros, Sender},
    outbox::{Ending, Event},
    telemetry::{DatabaseId, Telemetry, traces::Traces},
};

/// What a task tells the main loop. Each task has a bound on what it can tell at once.
pub enum Note {
    ForShift(Sender, Event),
    ForDatabase(DatabaseId, News),
}

pub struct Shared {
    pub clock: Clock,
    pub options: Options,
    pub telemetry: Arc<Telemetry>,
    pub traces: Option<Traces>,
    pub links: Vec<Link>,
    pub inbox: Inbox,
    pub tasks: JoinSet<Option<Note>>,
    pub notes: mpsc::UnboundedSender<Note>,
    /// A listener has notices.
    pub bell: Arc<Notify>,
    pub numbers: u64,
    /// When an outbox was last opened or emptied.
    pub worked_at: Micros,
    /// Why the run has failed, if it has.
    pub failure: Option<String>,
}

impl Shared {
    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// Each shift has a new one, so that it never gets an outcome that an earlier one was owed.
    pub fn next_sender(&mut self, database: DatabaseId) -> Sender {
        self.next_number() * MAX_NAMED as u64 + database as u64
    }

    pub fn database_of(sender: Sender) -> DatabaseId {
        (sender % MAX_NAMED as u64) as DatabaseId
    }

    /// A lone outbox's inbox waits for this, so that a fault in their schema is told once, and ends the run.
    pub fn opened(&mut self, now: Micros, settings: &Arc<Settings>) -> Result<()> {
        self.worked_at = now;
        match settings.is_one_of_many || self.options.until_empty {
            true => Ok(()),
            false => self.inbox.start(std::slice::from_ref(settings), &self.telemetry, self.clock),
        }
    }

    pub fn ended(&mut self, now: Micros, ending: Ending) {
        match ending {
            Ending::Stopped | Ending::Emptied => self.worked_at = now,
            Ending::Unsettled => {
                let failure = "stopped before every publish was confirmed and marked; those rows will be sent again";
                self.failure = Some(failure.into());
            }
            Ending::GaveUp => self.failure = Some(super::gave_up(&self.telemetry)),
        }
    }
}
