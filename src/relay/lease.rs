//! Keeps this replica's record alive, and claims and gives up slots as the roster changes.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, sleep},
};

use super::{driver::Event, duration, micros, reconnect_pause};
use crate::{
    pipeline::share::{self, Replica, Slots},
    postgres::{Heartbeat, Store},
    telemetry::{Job, ReplicaReport, Telemetry},
};

const LEASE: Duration = Duration::from_secs(4);
/// Short enough to try a fresh connection before the lease ends.
const BEAT_DEADLINE: Duration = Duration::from_millis(1500);
const OWNER_BEAT: Duration = Duration::from_secs(1);
const STANDBY_BEAT: Duration = Duration::from_secs(2);
/// The first standby looks often, so that a clean stop hands over at once, even through a pooler.
const NEXT_IN_LINE_BEAT: Duration = Duration::from_millis(400);
const CLAIMING_BEAT: Duration = Duration::from_millis(100);

/// What the main loop tells the lease.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Intent {
    pub has_broker: bool,
    /// Slots with rows that are not settled yet, which must not pass to another replica.
    pub in_use: Slots,
    pub is_leaving: bool,
}

pub struct Grant {
    pub slots: Slots,
    pub partitions: usize,
    /// Counted from before the heartbeat was sent, so it ends here before it does in the database.
    pub until: Instant,
    pub epoch: String,
}

pub async fn keep(
    mut store: Store,
    mut intents: watch::Receiver<Intent>,
    rows_changed: Arc<Notify>,
    events: mpsc::Sender<Event>,
    telemetry: Arc<Telemetry>,
) {
    let id = fastrand::i64(..);
    store.session().set_deadline(BEAT_DEADLINE);
    let (mut share, mut failures): (Slots, u32) = (0, 0);
    loop {
        let intent = *intents.borrow_and_update();
        if intent.is_leaving {
            // If this fails the lease runs out instead.
            let _ = store.leave(id).await;
            return;
        }
        let (asked_at, wanted) = (Instant::now(), share | intent.in_use);
        let pause =
            match store.heartbeat(&Heartbeat { id, ready: intent.has_broker, wanted, lease: micros(LEASE) }).await {
                Ok(beat) => {
                    failures = 0;
                    if telemetry.working(Job::Database) && telemetry.should_log("connected to the database") {
                        tracing::info!("connected to the database");
                    }
                    share = share::share_of(&beat.roster, id);
                    let held = beat.roster.iter().find(|replica| replica.id == id).map_or(0, |replica| replica.slots);
                    let slots = held & share;
                    let partitions = share::partitions_of(&beat.roster, slots).len();
                    telemetry.board().replicas = ReplicaReport::of_all(&beat.roster);
                    let _ = events
                        .send(Event::Granted(Grant { slots, partitions, until: asked_at + LEASE, epoch: beat.epoch }))
                        .await;
                    match held == share {
                        true => usual_pause(&beat.roster, id, held),
                        false if share & !wanted != 0 => Duration::ZERO,
                        false => CLAIMING_BEAT,
                    }
                }
                Err(error) => {
                    telemetry.failing(Job::Database, &error);
                    failures += 1;
                    reconnect_pause(failures - 1)
                }
            };
        tokio::select! {
            () = sleep(pause) => {}
            () = rows_changed.notified() => {}
            changed = intents.changed() => if changed.is_err() { return },
        }
    }
}

fn usual_pause(roster: &[Replica], id: i64, held: Slots) -> Duration {
    let beat = match held {
        0 if share::is_next_in_line(roster, id) => NEXT_IN_LINE_BEAT,
        0 => STANDBY_BEAT,
        _ => OWNER_BEAT,
    };
    let other_owners = roster.iter().filter(|replica| replica.id != id && replica.slots != 0);
    other_owners.map(|owner| duration(owner.expires_in) + Duration::from_millis(10)).fold(beat, Duration::min)
}
