//! Drives the rota against a model of its outboxes, on a virtual clock.

use super::*;
use crate::outbox::share::{Reach, Report};

const STEP: Micros = 5 * MILLISECOND;
/// Rows that the broker takes in a step, from all that are awake.
const PACE: usize = 100;

#[derive(Clone, Default)]
struct Tenant {
    rows: usize,
    is_awake: bool,
    is_broken: bool,
    waiting_since: Micros,
    wakings: usize,
}

struct World {
    rota: Rota,
    now: Micros,
    tenants: Vec<Tenant>,
    glances: Vec<OutboxId>,
    actions: usize,
}

fn terms(id: OutboxId) -> Terms {
    Terms { hash: id, links: vec![0], partitions: 1 }
}

impl World {
    fn of(tenants: Vec<Tenant>) -> Self {
        let mut rota = Rota::new(false);
        rota.met(0, Member::default(), Vec::new());
        rota.set_links(vec![true]);
        for id in 0..tenants.len() as OutboxId {
            rota.found(0, id, Traits { terms: terms(id), glance_interval: 300 * SECOND });
        }
        Self { rota, now: 0, tenants, glances: Vec::new(), actions: 0 }
    }

    fn insert(&mut self, id: usize, rows: usize, is_notified: bool) {
        let tenant = &mut self.tenants[id];
        (tenant.waiting_since, tenant.rows) =
            (if tenant.rows == 0 { self.now } else { tenant.waiting_since }, tenant.rows + rows);
        self.rota.stirred(self.now, id as OutboxId, is_notified);
    }

    fn run_for(&mut self, time: Micros) {
        (0..time / STEP).for_each(|_| self.step());
    }

    fn step(&mut self) {
        self.now += STEP;
        for id in self.glances.drain(..) {
            let Tenant { rows, is_broken, .. } = self.tenants[id as usize];
            let seen = [Seen::Nothing, Seen::Work, Seen::Backlog][usize::from(rows > 0) + usize::from(rows > PACE)];
            self.rota.glanced(self.now, id, (!is_broken).then_some((seen, true)));
        }
        let busy = self.tenants.iter().filter(|tenant| tenant.is_awake && tenant.rows > 0).count();
        for (id, tenant) in self.tenants.iter_mut().enumerate().filter(|(_, tenant)| tenant.is_awake) {
            let sent = tenant.rows.min(PACE.div_ceil(busy.max(1)));
            (tenant.rows, tenant.waiting_since) = (tenant.rows - sent, self.now);
            self.rota.observe(
                self.now,
                id as OutboxId,
                if tenant.rows > 0 { Load::Heavy } else { Load::Light },
                sent > 0,
            );
        }
        self.rota.advance(self.now);
        while let Some(action) = self.rota.next_action() {
            let tenant = &mut self.tenants[action.outbox() as usize];
            self.actions += 1;
            match action {
                Action::Glance(id) => self.glances.push(id),
                Action::Wake(_) => {
                    assert!(!std::mem::replace(&mut tenant.is_awake, true));
                    tenant.wakings += 1;
                }
                Action::Rest(id) => {
                    assert!(std::mem::take(&mut tenant.is_awake));
                    self.rota.rests_until(id, if tenant.rows > 0 { self.now } else { Micros::MAX });
                }
                Action::Count(_) | Action::Adopt(_) | Action::Disown(_) | Action::Finish(_) => {}
            }
        }
        assert!(self.tenants.iter().filter(|tenant| tenant.is_awake).count() <= MAX_AWAKE);
    }
}

#[test]
fn every_row_goes_whatever_the_traffic_and_then_all_rest() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let tenant = |_| Tenant { is_broken: random.u8(..10) == 0, ..Tenant::default() };
        let mut world = World::of((0..150).map(tenant).collect());
        for _ in 0..1000 {
            let rows = if random.u8(..50) == 0 { 3000 } else { 1 };
            world.insert(random.usize(..150), rows, random.bool());
            if random.u16(..300) == 0 {
                world.rota.set_links(vec![random.bool()]);
            }
            world.step();
        }
        world.rota.set_links(vec![true]);
        world.tenants.iter_mut().for_each(|tenant| tenant.is_broken = false);
        world.run_for(30 * SECOND);
        assert!(world.tenants.iter().all(|tenant| tenant.rows == 0 && !tenant.is_awake), "seed {seed}");
        world.actions = 0;
        world.run_for(5 * SECOND);
        assert_eq!(world.actions, 0);
    }
}

#[test]
fn backlogs_take_turns_and_a_quiet_outbox_goes_ahead_of_them() {
    let backlog = Tenant { rows: 1_000_000, ..Tenant::default() };
    let mut world = World::of([vec![Tenant::default()], vec![backlog; 40]].concat());
    world.run_for(5 * SECOND);
    for _ in 0..8 {
        world.insert(0, 1, true);
        world.run_for(2 * STEP);
        assert_eq!(world.tenants[0].rows, 0);
        world.run_for(4 * SECOND);
        assert!(world.tenants.iter().filter(|tenant| tenant.is_awake).count() <= TURNS);
        let longest_wait = world.tenants[1..].iter().map(|tenant| world.now - tenant.waiting_since).max();
        assert!(longest_wait < Some(11 * TURN), "{longest_wait:?}");
    }
}

#[test]
fn backlogs_that_are_there_at_the_start_are_woken_once_each() {
    let mut world = World::of(vec![Tenant { rows: 1500, ..Tenant::default() }; 100]);
    world.run_for(15 * SECOND);
    assert!(world.tenants.iter().all(|tenant| (tenant.rows, tenant.wakings) == (0, 1)));
}

#[test]
fn replicas_agree_on_one_owner_each_and_pass_over_one_that_cannot_do_the_work() {
    let member = |id, steady: &[usize], lost: &[usize], failing: &[u64]| {
        let report = Report { reach: Reach { steady: steady.into(), lost: lost.into() }, ..Report::default() };
        Member { id, report, failing: failing.into() }
    };
    let owners = |members: &[Member], id| {
        let others = |me: &Member| members.iter().filter(|other| other.id != me.id).cloned().collect::<Vec<_>>();
        members.iter().filter(|me| terms(id).is_for(me, &others(me))).map(|me| me.id).collect::<Vec<_>>()
    };
    let sound = [1, 2, 3].map(|id| member(id, &[0], &[], &[]));
    let all: Vec<_> = (0..600).map(|id| owners(&sound, id)).collect();
    assert!((1..=3).all(|id| (160..240).contains(&all.iter().filter(|owners| **owners == [id]).count())));
    assert!(all.iter().all(|owners| owners.len() == 1));
    for (id, before) in (0..).zip(&all) {
        assert!(owners(&sound[..2], id) == *before || *before == [3], "only the leaver's outboxes move");
        assert_eq!(owners(&[1, 2, 3].map(|id| member(id, &[], &[0], &[])), id), *before, "nobody has the broker");
        assert_eq!(owners(&[member(1, &[], &[0], &[]), sound[1].clone()], id), [2]);
        assert_eq!(owners(&[member(1, &[0], &[], &[id]), sound[1].clone()], id), [1, 2]);
    }
}
