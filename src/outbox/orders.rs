//! What operators have asked of every replica. It comes with each renewal of the lease, so no replica
//! publishes without knowing it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ReplayNumber;

pub type PauseNumber = i64;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Orders {
    pub pauses: Vec<Pause>,
    /// Those that are running.
    pub replays: Vec<ReplayNumber>,
}

impl Orders {
    pub fn pause_all(&self) -> bool {
        self.pauses.iter().any(|pause| pause.exchange.is_none())
    }

    pub fn pause_of(&self, exchange: &str) -> Option<&Pause> {
        self.pauses.iter().find(|pause| pause.covers(exchange))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub number: PauseNumber,
    /// `None` means all.
    pub exchange: Option<String>,
    pub paused_at: Timestamp,
    pub paused_by: String,
    pub reason: Option<String>,
}

impl Pause {
    pub fn covers(&self, exchange: &str) -> bool {
        self.exchange.as_deref().is_none_or(|paused| paused == exchange)
    }

    pub fn subject(&self) -> String {
        self.exchange.as_ref().map_or("publishing".into(), |exchange| format!("exchange {exchange:?}"))
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} was paused by {} at {:.0}", self.subject(), self.paused_by, self.paused_at)?;
        self.reason.iter().try_for_each(|reason| write!(formatter, ": {reason}"))
    }
}
