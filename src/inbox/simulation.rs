//! Drives two intakes against a model of a quorum queue and of the table, through seeded faults. Every message must
//! end in the table, first in the queue's order, and none may reach the queue's delivery limit unstored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Action, Delivery, Event, Intake, Limits, Renewal, Request};
use crate::message::{MILLISECOND, Micros, SECOND};

const DELIVERY_LIMIT: i64 = 20;
const STORM: Micros = 120 * SECOND;
/// How long the broker takes to drop a frozen consumer.
const HEARTBEATS: Micros = 3 * SECOND;

#[derive(Default)]
struct Link {
    is_announced: bool,
    prefetch: usize,
    /// Messages by their tags.
    unacked: BTreeMap<u64, u64>,
    tags: u64,
}

struct Replica {
    intake: Intake,
    link: Option<Link>,
    events: VecDeque<Event>,
    request: Option<Request>,
    frozen: std::ops::Range<Micros>,
    cut_off_until: Micros,
    /// It dies this soon after its first delivery, while a crash loop lasts.
    dies_at: Option<Micros>,
}

#[derive(Default)]
struct World {
    now: Micros,
    ready: BTreeSet<u64>,
    deliveries: Vec<i64>,
    stored: Vec<u64>,
    lease: Renewal,
    owner: (i64, Micros),
    refuses_rows_until: Micros,
    crash_loop_until: Micros,
}

impl World {
    fn hang_up(&mut self, link: Option<Link>) {
        for message in link.into_iter().flat_map(|link| link.unacked.into_values()) {
            let is_safe = self.deliveries[message as usize] < DELIVERY_LIMIT || self.stored.contains(&message);
            assert!(is_safe, "the queue has dropped message {message}");
            self.ready.insert(message);
        }
    }

    fn answer(&mut self, request: Request, is_reached: bool, is_heard: bool) -> Event {
        match request {
            Request::Renew(bid) => {
                let is_ours = is_reached && (self.owner.0 == bid.owner || self.owner.1 <= self.now);
                if is_ours {
                    self.owner = (bid.owner, self.now + bid.lease);
                    self.lease.fruitless = bid.fruitless.unwrap_or(self.lease.fruitless);
                }
                Event::Renewed((is_reached && is_heard).then_some(Renewal { is_ours, ..self.lease }))
            }
            Request::Store { owner, number, deliveries, .. } => {
                let (is_reached, is_ours) = (is_reached && self.now >= self.refuses_rows_until, owner == self.owner.0);
                if is_reached && is_ours && number > self.lease.last_batch {
                    (self.lease.last_batch, self.lease.fruitless) = (number, 0);
                    for message in deliveries.iter().map(|delivery| delivery.message.ttl_ms.unwrap() as u64) {
                        assert!(
                            message <= self.stored.len() as u64,
                            "message {message} overtook {}",
                            self.stored.len()
                        );
                        self.stored.extend((message == self.stored.len() as u64).then_some(message));
                    }
                }
                Event::Stored((is_reached && is_heard).then_some(is_ours), deliveries)
            }
        }
    }

    /// Returns whether the replica has ended.
    fn step(&mut self, replica: &mut Replica, others_consume: bool, random: &mut fastrand::Rng) -> bool {
        if let Some(request) = replica.request.take_if(|_| random.bool()) {
            let is_heard = self.now > STORM || random.u8(..50) > 0;
            replica.events.push_back(self.answer(request, self.now >= replica.cut_off_until, is_heard));
        }
        if let Some(link) = &mut replica.link {
            if !others_consume && !std::mem::replace(&mut link.is_announced, true) {
                replica.events.push_back(Event::Connected);
            }
            while link.unacked.len() < link.prefetch
                && let Some(message) = self.ready.pop_first()
            {
                link.tags += 1;
                link.unacked.insert(link.tags, message);
                let mut delivery = Delivery {
                    tag: link.tags,
                    earlier_deliveries: self.deliveries[message as usize],
                    ..Delivery::default()
                };
                (delivery.message.ttl_ms, delivery.message.body) = (Some(message as i64), vec![0; 10]);
                self.deliveries[message as usize] += 1;
                replica.events.push_back(Event::Delivered(delivery.into()));
                if self.now < self.crash_loop_until {
                    replica.dies_at.get_or_insert(self.now + random.i64(..).rem_euclid(60 * MILLISECOND));
                }
            }
        }
        if replica.frozen.contains(&self.now) {
            if self.now > replica.frozen.start + HEARTBEATS && replica.link.is_some() {
                self.hang_up(replica.link.take());
                replica.events.push_back(Event::Disconnected { was_refused: false });
            }
            return false;
        }
        replica.events.drain(..).for_each(|event| replica.intake.handle(self.now, event));
        replica.intake.advance(self.now);
        while let Some(action) = replica.intake.next_action() {
            match (action, &mut replica.link) {
                (Action::Ask(request), _) => replica.request = Some(request),
                (Action::Connect { .. }, link) => *link = Some(Link::default()),
                (Action::Consume { prefetch, .. }, Some(link)) => link.prefetch = prefetch.into(),
                (Action::Cancel, Some(link)) => {
                    link.prefetch = 0;
                    replica.events.push_back(Event::Cancelled);
                }
                (Action::AckThrough(tag), Some(link)) => {
                    let rest = link.unacked.split_off(&(tag + 1));
                    let acked = std::mem::replace(&mut link.unacked, rest);
                    assert!(
                        acked.values().all(|&message| message < self.stored.len() as u64),
                        "{acked:?} is acked unstored"
                    );
                }
                (Action::Disconnect { is_clean }, link) => {
                    assert!(
                        !is_clean || link.as_ref().is_none_or(|link| link.unacked.is_empty()),
                        "a clean end costs a delivery"
                    );
                    self.hang_up(link.take());
                }
                (Action::Exit, _) => return true,
                (Action::Tell(_), _) | (_, None) => {}
            }
        }
        replica.dies_at.is_some_and(|at| self.now >= at)
    }
}

fn simulate(seed: u64) {
    let (mut world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
    let limits = Limits { prefetch: random.u16(2..200), batch_bytes: random.usize(1..300), shutdown_timeout: SECOND };
    let start = |seed| {
        let (link, request, dies_at) = Default::default();
        Replica {
            intake: Intake::new(limits, seed),
            events: [Event::Full(false)].into(),
            link,
            request,
            frozen: 0..0,
            cut_off_until: 0,
            dies_at,
        }
    };
    let mut replicas = [start(random.u64(..)), start(random.u64(..))];
    while world.now < STORM || world.stored.len() < world.deliveries.len() {
        world.now += random.i64(1..20 * MILLISECOND);
        assert!(world.now < 4 * STORM, "{} of {} are stored", world.stored.len(), world.deliveries.len());
        let (victim, until) = (&mut replicas[random.usize(..2)], STORM.min(world.now + random.i64(0..8 * SECOND)));
        match random.u16(..2000) {
            // An operator ends the halt that a crash loop leads to.
            _ if world.now >= STORM => {
                world.lease.fruitless %= super::MAX_FRUITLESS;
                victim.events.push_back(Event::Full(false));
            }
            0..100 => (0..random.u8(..20)).for_each(|_| {
                world.ready.insert(world.deliveries.len() as u64);
                world.deliveries.push(0);
            }),
            100 => victim.dies_at = Some(world.now),
            101 => victim.events.push_back(Event::Stop),
            102 => victim.frozen = world.now..until,
            103 => victim.cut_off_until = until,
            104 => world.refuses_rows_until = until,
            105 if seed.is_multiple_of(3) => world.crash_loop_until = STORM,
            106..110 if victim.link.is_some() => {
                world.hang_up(victim.link.take());
                victim.events.push_back(Event::Disconnected { was_refused: false });
            }
            110..120 => victim.events.push_back(Event::Full(random.u8(..5) == 0)),
            _ => {}
        }
        for place in 0..2 {
            let others_consume =
                replicas[1 - place].link.as_ref().is_some_and(|link| link.prefetch + link.unacked.len() > 0);
            if world.step(&mut replicas[place], others_consume, &mut random) {
                world.hang_up(std::mem::replace(&mut replicas[place], start(random.u64(..))).link);
                // As if each restart took as long as the lease.
                world.owner.1 =
                    world.owner.1.min(if world.now < world.crash_loop_until { world.now } else { Micros::MAX });
            }
        }
    }
}

#[test]
fn every_message_is_stored_in_order_before_the_queue_drops_it() {
    let failed: Vec<u64> =
        (0..150).filter(|&seed| std::panic::catch_unwind(|| simulate(seed)).is_err()).take(8).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
