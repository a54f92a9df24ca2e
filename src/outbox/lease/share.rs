//! How replicas share the keys.
//!
//! Keys hash to 64 slots whatever `relay.partitions` is, and leases are on slots. Replicas that
//! disagree about the number of partitions therefore still agree on who has which key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    message::{BrokerId, LaneId, Micros, RowId, Shut},
    outbox::orders::PauseNumber,
};

pub const SLOT_COUNT: u32 = u64::BITS;

/// A bit for each slot.
pub type Slots = u64;

/// Its owner does the work that concerns the whole table.
pub const FIRST_SLOT: Slots = 1;

pub fn slot_of(lane: LaneId) -> Slots {
    let (LaneId::Key(hash) | LaneId::Row(hash)) = lane;
    1 << (hash & 63)
}

/// The brokers and streams that a replica has had for a while, and those that it has lacked for a while.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub steady: Vec<BrokerId>,
    pub lost: Vec<BrokerId>,
}

impl Reach {
    /// Whether it can do all that the other can, and more. Of a broker that neither has, nothing follows.
    pub fn outdoes(&self, other: &Self) -> bool {
        other.lost.iter().any(|broker| self.steady.contains(broker))
            && self.lost.iter().all(|broker| other.lost.contains(broker))
    }
}

/// What a replica tells the commands and the other replicas about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Why it cannot publish.
    pub problem: Option<String>,
    pub has_broker: Option<bool>,
    pub is_blocked: bool,
    pub reach: Reach,
    /// If there are several: why each that takes no rows does not, by its name.
    pub broker_problems: BTreeMap<String, String>,
    /// Those with the most rows waiting, and how many there are in all.
    pub shut: Vec<Shut>,
    pub shut_count: usize,
    /// Rows that failed before and are on their way again. It is too late to discard them.
    pub resending: Vec<RowId>,
    /// The pauses that it heeds, and for which nothing is at the broker any more.
    pub stopped_for: Vec<PauseNumber>,
}

/// A live replica. A roster lists them by how long they have been ready or not.
#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub id: i64,
    pub name: String,
    pub partitions: u32,
    /// Whether it has a broker, and can read and mark.
    pub ready: bool,
    pub slots: Slots,
    pub expires_in: Micros,
    pub report: Report,
    /// It has no lease, as the outbox rests, and would take one if there were work.
    pub is_watching: bool,
}

/// The slots that this replica should have.
pub fn share_of(roster: &[Replica], id: i64) -> Slots {
    let Some((place, candidates)) = place_of(roster, id) else { return 0 };
    let partitions = partition_count(roster);
    (0..SLOT_COUNT)
        .filter(|slot| slot % partitions % candidates.min(partitions) == place)
        .fold(0, |slots, slot| slots | 1 << slot)
}

/// Whether this replica would get a share if one other left.
pub fn is_next_in_line(roster: &[Replica], id: i64) -> bool {
    place_of(roster, id).is_some_and(|(place, _)| place == partition_count(roster))
}

/// The numbers of the partitions that these slots belong to.
pub fn partitions_of(roster: &[Replica], slots: Slots) -> Vec<u32> {
    let count = partition_count(roster);
    let has_slot_of =
        |partition: &u32| (*partition..SLOT_COUNT).step_by(count as usize).any(|slot| slots >> slot & 1 == 1);
    (0..count).filter(has_slot_of).collect()
}

fn partition_count(roster: &[Replica]) -> u32 {
    roster.iter().map(|replica| replica.partitions).max().unwrap_or(1).clamp(1, SLOT_COUNT)
}

/// When no replica is ready one still takes the table, so that the backlog is reported.
fn place_of(roster: &[Replica], id: i64) -> Option<(u32, u32)> {
    let any_ready = roster.iter().any(|replica| replica.ready);
    let is_outdone = |replica: &Replica| {
        let reach = &replica.report.reach;
        !reach.lost.is_empty() && roster.iter().any(|other| other.ready && other.report.reach.outdoes(reach))
    };
    let candidates = || roster.iter().filter(|replica| !any_ready || (replica.ready && !is_outdone(replica)));
    let place = candidates().position(|replica| replica.id == id)?;
    Some((place as u32, candidates().count() as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_exactly_one_owner_and_it_is_ready_if_any_is() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let replica =
                |id| Replica { id, partitions: random.u32(1..=64), ready: random.bool(), ..Replica::default() };
            let roster: Vec<_> = (0..7).map(replica).collect();
            let roster = &roster[..random.usize(1..=7)];
            let shares: Vec<_> = roster.iter().map(|replica| share_of(roster, replica.id)).collect();
            assert_eq!(shares.iter().fold(0, |all, share| all | share), Slots::MAX);
            assert_eq!(shares.iter().map(|share| share.count_ones()).sum::<u32>(), SLOT_COUNT);
            if roster.iter().any(|replica| replica.ready) {
                assert!(roster.iter().zip(&shares).all(|(replica, &share)| replica.ready || share == 0));
            }
        }
    }
}
