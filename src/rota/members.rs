//! How the replicas that serve the same outboxes share them out. Each works out the same answer alone.
//!
//! This only says who looks after an outbox. Its own lease still says who may publish, so replicas that
//! disagree for a moment repeat nothing.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::outbox::share::{Reach, Report};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub id: i64,
    /// Its reach is over all of its links.
    pub report: Report,
    /// The hashes of some outboxes that it cannot open, lease, read or mark, or whose stream it has lost.
    pub failing: Vec<u64>,
}

/// What the sharing goes by.
#[derive(Clone)]
pub struct Terms {
    /// Of its schema's name.
    pub hash: u64,
    pub links: Vec<usize>,
    /// How many replicas may publish it at once.
    pub partitions: usize,
}

impl Terms {
    /// Ranks go by a hash of both names, so a replica that comes or goes moves only its own outboxes.
    pub fn is_for(&self, me: &Member, others: &[Member]) -> bool {
        // It goes on trying, or it could never offer to take the outbox back.
        if others.is_empty() || me.failing.contains(&self.hash) {
            return true;
        }
        let all = || others.iter().chain([me]);
        let reach = |member: &Member| {
            let own = |links: &[usize]| links.iter().copied().filter(|link| self.links.contains(link)).collect();
            Reach { steady: own(&member.report.reach.steady), lost: own(&member.report.reach.lost) }
        };
        let rank = |member: &Member| {
            let is_outdone = all().any(|other| reach(other).outdoes(&reach(member)));
            (member.failing.contains(&self.hash), is_outdone, xxh3_64_with_seed(&member.id.to_le_bytes(), self.hash))
        };
        let own = rank(me);
        others.iter().filter(|other| rank(other) < own).count() < self.partitions
    }
}
