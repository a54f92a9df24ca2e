//! The lease: which keys this replica may publish now, on which server, and when it leaves.
//!
//! Leases only prevent duplicates. A slot is given up once its rows are settled, so a handover
//! repeats nothing; a replica that cannot do its work offers its slots to the others.

pub mod share;

use self::share::{Replica, Slots};
use super::{Orders, Policy};
use crate::{
    backoff::retry_pause,
    message::{MILLISECOND, Micros, SECOND, Server},
};

pub const LEASE: Micros = 4 * SECOND;
const OWNER_BEAT: Micros = SECOND;
const STANDBY_BEAT: Micros = 2 * SECOND;
/// The first standby looks often, so that a clean stop hands over at once, even through a pooler.
const NEXT_IN_LINE_BEAT: Micros = 400 * MILLISECOND;
const CLAIMING_BEAT: Micros = 100 * MILLISECOND;
/// A fault that passes this fast is no reason to hand over.
const GRACE: Micros = 2 * SECOND;
/// If saying goodbye takes longer, the lease runs out instead.
const FAREWELL: Micros = SECOND;

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Renew { id: i64, is_ready: bool, wanted: Slots },
    Leave { id: i64 },
}

pub struct Renewal {
    pub roster: Vec<Replica>,
    pub server: Server,
    pub orders: Orders,
}

/// When any of this changes, all that was read must be read again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tenure {
    pub slots: Slots,
    pub server: Server,
    /// Counts the lapses, in each of which another replica may have published.
    term: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    Stopping { by: Micros },
    Leaving { by: Micros },
    Left,
}

/// A rest waits for its confirms and marks for as long as they take.
const RESTING: Phase = Phase::Stopping { by: Micros::MAX };

pub struct Lease {
    id: i64,
    shutdown_timeout: Micros,
    random: fastrand::Rng,
    phase: Phase,
    tenure: Tenure,
    partitions: usize,
    share: Slots,
    held: Slots,
    /// Counted from before the renewal was sent, so it ends here before it does in the database.
    until: Micros,
    release_by: Option<Micros>,
    /// `None` until it has worked once.
    worked_at: Option<Micros>,
    works: bool,
    last_call: Option<(bool, Slots)>,
    asked_at: Option<Micros>,
    beat_at: Micros,
    failures: u32,
}

impl Lease {
    pub fn new(policy: &Policy, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            id: random.i64(..),
            shutdown_timeout: policy.shutdown_timeout,
            random,
            phase: Phase::Serving,
            tenure: Tenure::default(),
            partitions: 0,
            // Nobody else is likely to have it, and asking at once saves a round trip.
            share: if policy.can_rest { Slots::MAX } else { 0 },
            held: 0,
            until: 0,
            release_by: None,
            worked_at: None,
            works: false,
            last_call: None,
            asked_at: None,
            beat_at: 0,
            failures: 0,
        }
    }

    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn tenure(&self, now: Micros) -> Tenure {
        let is_valid = now < self.until && self.phase == Phase::Serving;
        Tenure { slots: if is_valid { self.tenure.slots } else { 0 }, ..self.tenure }
    }

    pub fn partitions(&self, now: Micros) -> usize {
        if self.tenure(now).slots == 0 { 0 } else { self.partitions }
    }

    /// Whether it has a broker, and can read and mark.
    pub fn set_working(&mut self, now: Micros, works: bool) {
        if std::mem::replace(&mut self.works, works) || works {
            self.worked_at = Some(now);
        }
    }

    pub fn beat_now(&mut self) {
        if self.failures == 0 {
            self.beat_at = 0;
        }
    }

    /// A second call ends the wait.
    pub fn stop(&mut self, now: Micros) {
        match self.phase {
            Phase::Serving | RESTING => self.phase = Phase::Stopping { by: now + self.shutdown_timeout },
            Phase::Stopping { .. } => self.phase = Phase::Stopping { by: now },
            Phase::Leaving { .. } | Phase::Left => {}
        }
    }

    pub fn rest(&mut self) {
        if self.phase == Phase::Serving {
            self.phase = RESTING;
        }
    }

    /// Calls a rest off, unless it is too late.
    pub fn rouse(&mut self) -> bool {
        if self.phase == RESTING {
            self.phase = Phase::Serving;
        }
        self.phase == Phase::Serving
    }

    /// Whether it has yet to hear who else is there.
    pub fn is_new(&self) -> bool {
        self.until == 0 && self.failures == 0
    }

    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Serving
    }

    pub fn is_releasing(&self) -> bool {
        self.is_stopping() || self.release_by.is_some()
    }

    pub fn has_left(&self, now: Micros) -> bool {
        self.phase == Phase::Left || matches!(self.phase, Phase::Leaving { by } if now >= by)
    }

    /// `unsettled` gives the slots of the rows whose outcomes may still reach the table.
    pub fn next_call(&mut self, now: Micros, is_settled: bool, unsettled: impl FnOnce() -> Slots) -> Option<Call> {
        if matches!(self.phase, Phase::Stopping { by } if is_settled || now >= by) {
            self.phase = Phase::Leaving { by: now + FAREWELL };
        }
        if self.asked_at.is_some() || self.phase == Phase::Left {
            return None;
        }
        if let Phase::Leaving { .. } = self.phase {
            (self.asked_at, self.last_call) = (Some(now), None);
            return Some(Call::Leave { id: self.id });
        }
        let is_ready = self.works || self.worked_at.is_some_and(|worked_at| now < worked_at + GRACE);
        let is_news = self.failures == 0 && self.last_call.is_some_and(|(was_ready, _)| was_ready != is_ready);
        if now < self.beat_at && !is_news {
            return None;
        }
        let kept = if self.release_by.is_some_and(|by| now < by) { self.held & unsettled() } else { 0 };
        (self.asked_at, self.last_call) = (Some(now), Some((is_ready, self.share | kept)));
        self.beat_at = Micros::MAX;
        Some(Call::Renew { id: self.id, is_ready, wanted: self.share | kept })
    }

    /// Takes the answer to either call: `None` if it failed, or was to leave.
    pub fn answered(&mut self, now: Micros, renewal: Option<&Renewal>) {
        let asked_at = self.asked_at.take().expect("a call is under way");
        let Some((_, wanted)) = self.last_call else { return self.phase = Phase::Left };
        let Some(Renewal { roster, server, .. }) = renewal else {
            self.beat_at = now + retry_pause(self.failures, &mut self.random);
            return self.failures += 1;
        };
        self.share = share::share_of(roster, self.id);
        self.held = roster.iter().find(|replica| replica.id == self.id).map_or(0, |replica| replica.slots);
        let term = self.tenure.term.wrapping_add((now >= self.until).into());
        self.tenure = Tenure { slots: self.held & self.share, server: *server, term };
        self.partitions = share::partitions_of(roster, self.tenure.slots).len();
        (self.until, self.failures) = (asked_at + LEASE, 0);
        let must_release = self.held & !self.share != 0;
        self.release_by = must_release.then(|| self.release_by.unwrap_or(now + self.shutdown_timeout));
        // News that came while the call was under way has not been told.
        self.beat_at = now
            + match self.held == self.share {
                _ if self.beat_at == 0 => 0,
                true => self.usual_pause(roster),
                false if self.share & !wanted != 0 => 0,
                false => CLAIMING_BEAT,
            };
    }

    pub fn next_deadline(&self, now: Micros) -> Option<Micros> {
        let end = match self.phase {
            Phase::Serving => Some(self.until).filter(|&until| until > now),
            Phase::Stopping { by } | Phase::Leaving { by } => Some(by),
            Phase::Left => None,
        };
        end.into_iter().chain(self.asked_at.is_none().then_some(self.beat_at)).min()
    }

    fn usual_pause(&self, roster: &[Replica]) -> Micros {
        let beat = match self.held {
            0 if share::is_next_in_line(roster, self.id) => NEXT_IN_LINE_BEAT,
            0 => STANDBY_BEAT,
            _ => OWNER_BEAT,
        };
        let other_owners = roster.iter().filter(|replica| replica.id != self.id && replica.slots != 0);
        other_owners.map(|owner| owner.expires_in.max(0) + 10 * MILLISECOND).fold(beat, Micros::min)
    }
}
