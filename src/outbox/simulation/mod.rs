//! Drives replicas through seeded faults and checks the promises at every step. Then most faults end,
//! and every row that the rest do not concern must go. Then all end, and the table must drain.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --lib simulation` reruns one seed; a wider range explores.

mod faults;
mod promises;
mod replica;
mod streams;
mod table;
mod wire;

use self::{
    promises::Promises,
    replica::Replica,
    table::{Stored, Table},
    wire::PARTNER_EXCHANGE,
};
use super::Policy;
use crate::{
    backoff::Backoff,
    message::{MILLISECOND, Micros, SECOND},
};

/// Each replica's clock is unrelated to the database's.
const DATABASE_EPOCH: Micros = 1_000_000 * SECOND;
const ROUTES: usize = 8;
const STORM: Micros = 12 * SECOND;
const CONFIRM_TIMEOUT: Micros = 120 * SECOND;
/// Less than the confirm timeout, which no row for a healthy route may have to wait out.
const RECOVERY: Micros = 100 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Edits {
    None,
    Scheduled,
    Any,
}

#[derive(Clone, Copy, Debug)]
struct Scenario {
    replicas: usize,
    partitions: u32,
    keys: i64,
    policy: Policy,
    edits: Edits,
    has_bad_rows: bool,
    has_bad_routes: bool,
    has_outages: bool,
    has_handovers: bool,
    reuses_ids: bool,
    has_pauses: bool,
    has_replays: bool,
    has_streams: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Health {
    #[default]
    Well,
    Full,
    Silent,
    Forbidden,
}

#[derive(Clone, Copy, Debug, Default)]
struct Route {
    health: Health,
    since: Micros,
    refusals: usize,
}

struct World {
    scenario: Scenario,
    random: fastrand::Rng,
    now: Micros,
    is_stormy: bool,
    table: Table,
    standby: Table,
    old_primary: Table,
    routes: [Route; ROUTES],
    streams: streams::Broker,
    drops_connections_until: Micros,
    /// No replica has the second broker.
    lacks_partner: bool,
    ids_reused_at: Micros,
    replicas: Vec<Replica>,
    serials: u64,
    statements: usize,
    promises: Promises,
}

impl Scenario {
    fn new(random: &mut fastrand::Rng) -> Self {
        let [pipelined, has_bad_rows, has_bad_routes, has_outages, has_handovers, reuses_ids] =
            [4, 2, 2, 2, 2, 3].map(|one_in| random.u8(..one_in) == 0);
        let edits = *random.choice(&[Edits::None, Edits::Scheduled, Edits::Any]).unwrap();
        let (replicas, window_bytes) = (*random.choice(&[1, 1, 2, 3]).unwrap(), random.usize(200..8000));
        // Only rows changed by hand, or by a replica that overlaps, may be left to the sweep.
        let needs_sweep = edits == Edits::Any || (has_outages && replicas > 1) || reuses_ids;
        let (brokers, can_rest) = (random.usize(1..=2), random.u8(..4) == 0);
        // Tiny limits bring every boundary within reach of a few hundred rows.
        let policy = Policy {
            brokers,
            window_rows: brokers
                * if random.bool() { random.usize(if has_bad_routes { 6 } else { 1 }..12) } else { 40 },
            window_bytes,
            pipelined,
            backoff: Backoff { initial: 50 * MILLISECOND, max: 500 * MILLISECOND },
            max_attempts: 6,
            confirm_timeout: CONFIRM_TIMEOUT,
            poll_interval: 500 * MILLISECOND,
            sweep_interval: if needs_sweep { 5 * SECOND } else { 86_400 * SECOND },
            shutdown_timeout: 5 * SECOND,
            until_empty: false,
            can_rest,
            is_one_of_many: can_rest,
            keys_are_indexed: random.bool(),
            page_rows: random.usize(2..16),
            read_ahead_rows: random.usize(2..32),
            lane_rows: if pipelined { usize::MAX } else { random.usize(1..6) },
            lane_bytes: if pipelined { usize::MAX } else { window_bytes / 8 },
            parked_keys: random.usize(1..30),
            timers: random.usize(12..60),
            timer_horizon: 2 * SECOND,
            shut_destinations: random.usize(8..20),
            waiting_lanes: random.usize(1..60),
        };
        let (partitions, keys) = (random.u32(1..4), random.i64(1..40));
        Self {
            replicas,
            partitions,
            keys,
            policy,
            edits,
            has_bad_rows,
            has_bad_routes,
            has_outages,
            has_handovers,
            reuses_ids,
            has_pauses: random.u8(..3) == 0,
            has_streams: random.bool(),
            has_replays: random.u8(..3) == 0,
        }
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let table = Table { server: 1, refuses_marks: true, ..Table::default() };
        let mut world = Self {
            scenario: Scenario::new(&mut random),
            random,
            now: 0,
            is_stormy: true,
            standby: table.clone(),
            old_primary: table.clone(),
            table,
            routes: Default::default(),
            streams: streams::Broker::default(),
            drops_connections_until: 0,
            lacks_partner: false,
            ids_reused_at: Micros::MIN,
            replicas: Vec::new(),
            serials: 0,
            statements: 0,
            promises: Promises::default(),
        };
        world.replicas = (0..world.scenario.replicas).map(|_| world.new_replica()).collect();
        world
    }

    /// Moves on by a moment if anything is under way, and otherwise to the next deadline or `latest`.
    fn step(&mut self, latest: Micros) {
        let next = self.replicas.iter().map(|replica| replica.next_moment(self.now)).fold(latest, Micros::min);
        self.now =
            if self.streams_are_busy() { self.now } else { next }.max(self.now + self.random.i64(1..MILLISECOND));
        self.step_streams();
        for index in 0..self.replicas.len() {
            self.step_replica(index);
        }
    }

    fn weather_the_storm(&mut self) {
        let mut next_turn = 0;
        while self.now < STORM {
            self.step(next_turn);
            if self.now < next_turn {
                continue;
            }
            next_turn = self.now + self.random.i64(0..20 * MILLISECOND);
            match self.random.u8(..100) {
                0..15 => self.produce(),
                15..85 => self.end_a_transaction(),
                85..92 if self.scenario.edits != Edits::None => self.edit(),
                92..95 => self.strike(),
                96 if self.scenario.has_replays && self.random.u8(..3) == 0 => self.start_replay(),
                95 if self.scenario.has_pauses => self.pause_or_resume(),
                _ => {}
            }
        }
        self.is_stormy = false;
        self.end_all_transactions();
        self.run_for(SECOND);
        self.cancel_or_advance_tomorrows_rows();
    }

    fn end_all_transactions(&mut self) {
        while !self.table.open.is_empty() {
            self.end_a_transaction();
        }
    }

    fn await_rows(&mut self, patience: Micros, promise: &str) {
        let give_up_at = self.now + patience;
        loop {
            let routes = self.routes;
            // A row that was deleted while a silent queue had it still keeps its id and its key waiting.
            let unconfirmed = self.replicas.iter().flat_map(|replica| replica.unconfirmed());
            let unconfirmed = unconfirmed.map(|publish| (publish.id, publish.content)).chain(self.streams.unread());
            let unconfirmed = unconfirmed.map(|(id, content)| (id, &self.promises.contents[&content]));
            let swallowed: Vec<_> = unconfirmed.filter(|(_, row)| routes[row.route].health == Health::Silent).collect();
            let at_partner = |id, row: &Stored| {
                let mut blocked = self.replicas.iter().flat_map(|replica| replica.wires[1].unconfirmed());
                blocked.any(|sent| {
                    sent.id == id || row.key.is_some_and(|key| self.promises.contents[&sent.content].key == Some(key))
                })
            };
            let is_excused = |id, row: &Stored| {
                routes[row.route].health != Health::Well
                    || (self.lacks_partner && (row.exchange() == PARTNER_EXCHANGE || at_partner(id, row)))
                    || self.table.orders.pause_of(&row.exchange()).is_some()
                    || swallowed.iter().any(|(other, sent)| *other == id || (sent.key.is_some() && sent.key == row.key))
            };
            let Some(overdue) = Promises::first_overdue(&self.table, is_excused) else { return };
            assert!(
                self.now < give_up_at,
                "{promise}: {overdue:?} is not delivered; {:?}",
                routes.map(|route| route.health)
            );
            self.run_for(200 * MILLISECOND);
        }
    }

    fn await_replays(&mut self) {
        let give_up_at = self.now + RECOVERY + CONFIRM_TIMEOUT;
        while !self.table.orders.replays.is_empty() {
            assert!(self.now < give_up_at, "a replay still owes {:?}", self.table.replay_rows.first_key_value());
            self.run_for(200 * MILLISECOND);
        }
    }

    fn run_for(&mut self, time: Micros) {
        let until = self.now + time;
        while self.now < until {
            self.step(until);
        }
    }
}

fn simulate(seed: u64) {
    let mut world = World::new(seed);
    println!("seed {seed}: {:?}", world.scenario);
    world.weather_the_storm();

    // A route that was silent may have swallowed a probe, which only the timeout brings back.
    let lasting = world.routes.map(|route| route.health);
    let has_outages = world.scenario.has_outages;
    if has_outages && world.scenario.policy.brokers > 1 && world.random.bool() {
        world.lose_partner();
    } else if has_outages && world.replicas.len() > 1 {
        let owner = world.replicas.iter_mut().max_by_key(|replica| replica.partitions(world.now)).unwrap();
        match world.random.u8(..if world.scenario.has_streams { 4 } else { 2 }) {
            0 => owner.reads_fail_until = Micros::MAX,
            1 => owner.writes_fail_until = Micros::MAX,
            _ => {
                owner.lacks_streams = true;
                streams::STREAM_ROUTES.into_iter().for_each(|route| world.change_leader(route));
                world.produce();
                world.end_all_transactions();
                world.cancel_or_advance_tomorrows_rows();
            }
        }
    }
    world.await_rows(RECOVERY, "promise 4");

    (0..ROUTES).for_each(|route| world.set_health(route, Health::Well));
    world.regain_partner();
    world.table.refuses_marks = false;
    world.table.orders.pauses.clear();
    for replica in &mut world.replicas {
        (replica.reads_fail_until, replica.writes_fail_until, replica.lacks_streams) = (0, 0, false);
    }
    world.await_rows(RECOVERY + if lasting.contains(&Health::Silent) { CONFIRM_TIMEOUT } else { 0 }, "promise 2");
    world.await_replays();
    assert!(world.promises.deliveries() > 0 || world.scenario.has_bad_rows || world.scenario.reuses_ids);

    world.run_for(3 * SECOND);
    world.statements = 0;
    world.run_for(2 * SECOND);
    let has_work = world.scenario.has_bad_rows || world.scenario.policy.sweep_interval < 60 * SECOND;
    assert!(
        has_work || world.statements < 40 * world.replicas.len(),
        "promise 5: {} statements when idle",
        world.statements
    );
}

#[test]
fn the_promises_hold_through_seeded_faults_and_the_table_then_drains() {
    let range = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is a range such as 7..8");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let failed: Vec<u64> = seeds.filter(|&seed| std::panic::catch_unwind(|| simulate(seed)).is_err()).take(8).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
