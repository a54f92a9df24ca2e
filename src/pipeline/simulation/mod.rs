//! Drives pipelines through seeded faults, checks the promises at every step, then ends the faults
//! and requires every row that can be delivered to be so.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --lib simulation` reruns one seed; a wider range explores.

mod table;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use self::table::{Nature, Stored, Table, Transaction};
use super::{Backoff, Limits, Pipeline, Read, Reply, RetryPolicy, Write, share, share::Slots};
use crate::message::{Failure, MILLISECOND, Micros, Outcome, Reason, Route, RowId, SECOND};

/// Each pipeline's clock is unrelated to the database's.
const DATABASE_EPOCH: Micros = 1_000_000 * SECOND;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    replicas: usize,
    keys: i64,
    limits: Limits,
    has_bad_rows: bool,
    has_outages: bool,
}

enum Reading {
    Asked(Read),
    Answered(Reply),
}

struct Replica {
    pipeline: Pipeline,
    reading: Option<Reading>,
    /// The write, and whether it has reached the table.
    writing: Option<(Write, bool)>,
    on_the_wire: VecDeque<(RowId, Route)>,
    answers: Vec<(RowId, Route, Outcome)>,
    unconfirmed_bytes: HashMap<RowId, usize>,
    delivered_unmarked: HashSet<RowId>,
    paused_until: Micros,
}

struct World {
    scenario: Scenario,
    random: fastrand::Rng,
    now: Micros,
    is_healed: bool,
    table: Table,
    replicas: Vec<Replica>,
    deliveries: BTreeMap<RowId, u32>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let pipelined = random.u8(..4) == 0;
        // Tiny limits bring every boundary within reach of a few hundred rows.
        let mut limits = Limits::new(random.usize(1..12), random.usize(200..4000), pipelined);
        (limits.page_rows, limits.read_ahead_rows) = (random.usize(2..16), random.usize(2..16));
        limits.lane_rows = if pipelined { usize::MAX } else { random.usize(1..6) };
        limits.parked_keys = random.usize(1..30);
        let scenario = Scenario {
            replicas: *random.choice(&[1, 1, 2, 3]).unwrap(),
            keys: random.i64(1..20),
            limits,
            has_bad_rows: random.bool(),
            has_outages: random.bool(),
        };
        let mut world = Self {
            scenario,
            random,
            now: 0,
            is_healed: false,
            table: Table::default(),
            replicas: Vec::new(),
            deliveries: BTreeMap::new(),
        };
        world.replicas = (0..scenario.replicas).map(|_| world.new_replica()).collect();
        world.assign_shares(1.0);
        world
    }

    fn new_replica(&mut self) -> Replica {
        let retry =
            RetryPolicy { backoff: Backoff { initial: 5 * MILLISECOND, max: 50 * MILLISECOND }, max_attempts: 6 };
        Replica {
            pipeline: Pipeline::new(self.scenario.limits, retry, 100 * MILLISECOND, self.random.u64(..)),
            reading: None,
            writing: None,
            on_the_wire: VecDeque::new(),
            answers: Vec::new(),
            unconfirmed_bytes: HashMap::new(),
            delivered_unmarked: HashSet::new(),
            paused_until: 0,
        }
    }

    /// Each replica hears of its new share with this probability, so old and new ones overlap.
    fn assign_shares(&mut self, heard: f64) {
        let replica = |id| share::Replica {
            id,
            name: String::new(),
            partitions: self.random.u32(1..4),
            ready: self.random.bool(),
            slots: 0,
            expires_in: 0,
        };
        let roster: Vec<_> = (0..self.scenario.replicas as i64).map(replica).collect();
        for (id, replica) in self.replicas.iter_mut().enumerate() {
            let slots = share::share_of(&roster, id as i64);
            if self.random.f64() < heard && slots != replica.pipeline.slots() {
                replica.pipeline.restart(slots);
            }
        }
    }

    fn step(&mut self) {
        self.now += self.random.i64(0..MILLISECOND);
        let index = self.random.usize(..self.replicas.len());
        match self.random.u16(..1000) {
            0..60 if !self.is_healed => self.insert(),
            60..140 => self.end_a_transaction(),
            _ if self.replicas[index].paused_until > self.now => {}
            140..146 if !self.is_healed && self.scenario.has_outages => self.inject_fault(index),
            146..148 if self.scenario.replicas > 1 => {
                let pipeline = &mut self.replicas[index].pipeline;
                self.table
                    .sweep(pipeline.position())
                    .into_iter()
                    .for_each(|(id, timer)| pipeline.swept(self.now, id, timer));
            }
            148..400 => self.advance_read(index),
            400..500 => self.advance_write(index),
            500..750 => self.route_one(index),
            _ => self.answer_one(index),
        }
        if self.replicas[index].paused_until <= self.now {
            self.pump(index);
        }
    }

    fn insert(&mut self) {
        let mut rows = Vec::new();
        for _ in 0..self.random.usize(1..5) {
            // The product favours low keys, which makes them hot. Writers of a key take turns.
            let key = (self.random.f64() * self.random.f64() * self.scenario.keys as f64) as i64;
            let key = Some(key).filter(|&key| self.random.u8(..6) > 0 && !self.table.is_locked(key));
            let nature = match self.random.u16(..400) {
                _ if !self.scenario.has_bad_rows => Nature::Good,
                0..30 => Nature::Flaky,
                30 => Nature::MissingExchange,
                31 => Nature::ClosesChannel,
                32 => Nature::ClosesConnection,
                33 => Nature::Invalid,
                _ => Nature::Good,
            };
            let delay = if self.random.u8(..25) == 0 { self.random.i64(0..SECOND) } else { -SECOND };
            let bytes = if self.random.u8(..30) == 0 { 5000 } else { self.random.usize(..100) };
            let available_at = if delay < 0 { 0 } else { DATABASE_EPOCH + self.now + delay };
            self.table.last_id += 1;
            rows.push((
                self.table.last_id,
                Stored { key, bytes, nature, available_at, is_published: false, failure: None },
            ));
        }
        let is_long = self.random.u8(..20) == 0;
        self.table.open.push(Transaction { number: self.table.last_id as u64, xid: None, rows, is_long });
    }

    fn end_a_transaction(&mut self) {
        let Some(index) = self.random.choice(0..self.table.open.len()) else { return };
        let transaction = &mut self.table.open[index];
        if transaction.xid.is_none() {
            transaction.xid = Some(self.table.next_xid);
            self.table.next_xid += 1;
        }
        if self.random.u8(..if transaction.is_long { 100 } else { 2 }) > 0 {
            return;
        }
        let transaction = self.table.open.swap_remove(index);
        if self.random.u8(..10) > 0 {
            self.table.rows.extend(transaction.rows);
            self.replicas.iter_mut().filter(|_| self.random.bool()).for_each(|replica| replica.pipeline.wake());
        }
    }

    fn inject_fault(&mut self, index: usize) {
        match self.random.u8(..5) {
            0 => {
                let slots: Slots = self.replicas[index].pipeline.slots();
                self.replicas[index] = self.new_replica();
                self.replicas[index].pipeline.restart(slots);
            }
            1 => self.lose_connection(index),
            2 if self.replicas[index].reading.take().is_some() => self.replicas[index].pipeline.read_failed(),
            3 => self.replicas[index].paused_until = self.now + self.random.i64(0..SECOND),
            _ => self.assign_shares(0.7),
        }
    }

    fn pump(&mut self, index: usize) {
        let (replica, limits) = (&mut self.replicas[index], self.scenario.limits);
        while let Some((row, route)) = replica.pipeline.next_publish(self.now) {
            replica.on_the_wire.push_back((row.id, route));
            replica.unconfirmed_bytes.insert(row.id, row.bytes());
            let (rows, bytes) = (replica.unconfirmed_bytes.len(), replica.unconfirmed_bytes.values().sum::<usize>());
            assert!(rows <= limits.window_rows && (bytes <= limits.window_bytes || rows == 1), "the cap is exceeded");
        }
        replica.pipeline.drain_settled().for_each(drop);
        if let Some(read) = replica.pipeline.next_read(self.now) {
            replica.reading = Some(Reading::Asked(read));
        }
        if let Some(write) = replica.pipeline.next_write(self.now) {
            replica.writing = Some((write, false));
        }
        assert!(replica.pipeline.next_deadline().is_none_or(|deadline| deadline > self.now), "the driver would spin");
    }

    fn advance_read(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        match replica.reading.take() {
            Some(Reading::Asked(read)) => {
                replica.reading = Some(Reading::Answered(self.table.read(DATABASE_EPOCH + self.now, &read)))
            }
            Some(Reading::Answered(reply)) => replica.pipeline.read_finished(self.now, reply),
            None => {}
        }
    }

    fn advance_write(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        let Some((write, has_arrived)) = replica.writing.take() else { return };
        if has_arrived {
            return replica.pipeline.written(self.now, write, &[]);
        }
        for mark in &write.marks {
            assert!(self.deliveries.contains_key(&mark.id), "promise 1: row {} is marked but never arrived", mark.id);
            self.table.rows.get_mut(&mark.id).unwrap().is_published = true;
            replica.delivered_unmarked.remove(&mark.id);
        }
        for record in &write.failures {
            let row = self.table.rows.get_mut(&record.id).unwrap();
            // Outages that strike one row twice running while it is sent alone do look like its fault.
            let is_bad_luck = self.scenario.has_outages && record.failure.error.contains("connection");
            assert!(row.nature != Nature::Good || is_bad_luck, "promise 4: the good row {} is charged", record.id);
            row.failure = Some(record.clone());
        }
        replica.writing = Some((write, true));
    }

    fn route_one(&mut self, index: usize) {
        let wire = &mut self.replicas[index].on_the_wire;
        // The two channels overtake each other.
        let Some(channel) = self.random.choice(0..wire.len()).map(|place| wire[place].1) else { return };
        let (id, route) = wire.remove(wire.iter().position(|&(_, route)| route == channel).unwrap()).unwrap();
        let outcome = match self.table.rows[&id].nature {
            Nature::Flaky if !self.is_healed && self.random.bool() => {
                Outcome::Failed(Failure::new(*self.random.choice(&[Reason::Returned, Reason::Nacked]).unwrap(), ""))
            }
            Nature::Good | Nature::Flaky => {
                self.deliver(index, id);
                Outcome::Confirmed
            }
            Nature::Invalid => panic!("the invalid row {id} was sent"),
            nature => {
                self.replicas[index].on_the_wire.push_front((id, route));
                if nature == Nature::ClosesConnection {
                    return self.lose_connection(index);
                }
                let closed =
                    Outcome::ChannelClosed { error: String::new(), whole_exchange: nature == Nature::MissingExchange };
                return self.abandon(index, |other| other == route, &closed);
            }
        };
        self.replicas[index].answers.push((id, route, outcome));
    }

    fn deliver(&mut self, index: usize, id: RowId) {
        let (row, scenario) = (&self.table.rows[&id], self.scenario);
        assert!(row.available_at <= DATABASE_EPOCH + self.now, "row {id} went before its time");
        if row.key.is_some() && !(scenario.limits.pipelined && scenario.has_bad_rows) {
            let skipped = self
                .table
                .rows
                .range(..id)
                .find(|(id, earlier)| earlier.key == row.key && !self.deliveries.contains_key(id));
            assert_eq!(skipped.map(|(id, _)| id), None, "promise 3: row {id} overtook this row of its key");
        }
        let copies = self.deliveries.entry(id).or_default();
        *copies += 1;
        assert!(
            *copies == 1 || scenario.has_outages || scenario.has_bad_rows,
            "promise 2: row {id} was repeated with no fault"
        );
        let at_risk = &mut self.replicas[index].delivered_unmarked;
        at_risk.insert(id);
        assert!(at_risk.len() <= 2 * scenario.limits.window_rows, "promise 2: a crash now would repeat too many");
    }

    fn answer_one(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        if let Some(place) = self.random.choice(0..replica.answers.len()) {
            let (id, _, outcome) = replica.answers.swap_remove(place);
            replica.unconfirmed_bytes.remove(&id);
            replica.pipeline.settle(self.now, id, outcome);
        }
    }

    fn lose_connection(&mut self, index: usize) {
        self.abandon(index, |_| true, &Outcome::ConnectionLost);
    }

    fn abandon(&mut self, index: usize, is_lost: impl Fn(Route) -> bool, outcome: &Outcome) {
        let replica = &mut self.replicas[index];
        let mut ids: Vec<_> =
            replica.answers.extract_if(.., |(_, route, _)| is_lost(*route)).map(|(id, ..)| id).collect();
        ids.extend(replica.on_the_wire.iter().filter(|(_, route)| is_lost(*route)).map(|(id, _)| id));
        replica.on_the_wire.retain(|(_, route)| !is_lost(*route));
        for id in ids {
            replica.unconfirmed_bytes.remove(&id);
            replica.delivered_unmarked.remove(&id);
            replica.pipeline.settle(self.now, id, outcome.clone());
        }
    }

    /// The first row that is neither published, nor dead, nor held by a dead row.
    fn first_undecided(&self) -> Option<RowId> {
        let mut held_keys = HashSet::new();
        let mut unpublished = self.table.rows.iter().filter(|(_, row)| !row.is_published);
        let undecided = unpublished.find(|(_, row)| {
            let is_dead = row.failure.as_ref().is_some_and(|failure| failure.next_attempt_at.is_none());
            held_keys.extend(row.key.filter(|_| is_dead));
            !is_dead && !row.key.is_some_and(|key| held_keys.contains(&key))
        });
        undecided.map(|(id, _)| *id)
    }
}

fn simulate(seed: u64) {
    let mut world = World::new(seed);
    (0..4000).for_each(|_| world.step());
    world.is_healed = true;
    if world.scenario.has_outages {
        world.assign_shares(1.0);
    }
    for _ in 0..400 {
        (0..500).for_each(|_| world.step());
        if world.table.open.is_empty() && world.first_undecided().is_none() {
            return assert!(!world.deliveries.is_empty());
        }
    }
    panic!("row {:?} is still not delivered in {:?}", world.first_undecided(), world.scenario);
}

#[test]
fn the_promises_hold_through_seeded_faults_and_the_table_then_drains() {
    let range = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..400".into());
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is a range such as 7..8");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        assert!(
            std::panic::catch_unwind(|| simulate(seed)).is_ok(),
            "failed with SIMULATION_SEEDS={seed}..{}",
            seed + 1
        );
    }
}
