//! Three relays, a three-node cluster and busy writers, under a seeded schedule of faults. The rows of
//! odd keys go to a stream, and the others to two queues. The inbox takes the stream and one queue, and
//! workers take the inbox.

mod check;
mod workers;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use nix::sys::signal::Signal;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tokio::time::sleep;

pub use self::check::Verdict;
use super::{Process, Proxy, Server, World, at_port, eventually, port_of, world::UNPUBLISHED};

const WINDOW: usize = 256;
const PARTITIONS: usize = 2;
const WRITERS: u64 = 4;
const KEYS: i32 = 400;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum TableStyle {
    BuiltIn,
    AdoptedUpdate,
    AdoptedDelete,
}

#[derive(Clone, Copy, Debug, clap::Parser)]
pub struct Plan {
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[arg(long, default_value_t = 1_000_000)]
    pub messages: usize,
    #[arg(long, default_value_t = 200)]
    pub faults: usize,
    #[arg(long, value_enum, default_value_t = TableStyle::BuiltIn)]
    pub table: TableStyle,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillRelay,
    FreezeRelay,
    CutBrokerLink,
    CutDatabaseLink,
    RemoveBinding,
    FillQueue,
    CrashPostgres,
    FailOver,
    KillNode,
    FreezeNode,
}

/// Each round of the schedule is this list, shuffled. Nodes are slow to restart, so they go less often.
const ROUND: [Fault; 13] = {
    use Fault::*;
    [
        KillRelay,
        KillRelay,
        FreezeRelay,
        CutBrokerLink,
        CutBrokerLink,
        CutDatabaseLink,
        RemoveBinding,
        RemoveBinding,
        FillQueue,
        CrashPostgres,
        FailOver,
        KillNode,
        FreezeNode,
    ]
};

struct Relay {
    process: Process,
    database: Proxy,
    nodes: Vec<Proxy>,
    stream_ports: Vec<Proxy>,
}

/// The writers stay just ahead of the schedule, so that every fault meets traffic.
#[derive(Default)]
struct Progress {
    committed: AtomicUsize,
    allowed: AtomicUsize,
}

struct Chaos<'a> {
    world: World,
    relays: Vec<Relay>,
    postgres: Server,
    /// Leads the writers and the relays to the primary.
    address: Proxy,
    nodes: &'a mut [Server],
    random: fastrand::Rng,
    /// SQL for the message ids of the rows that have numbers.
    numbered: &'static str,
    /// Those that had one at a promotion, and so may be in the stream twice.
    in_doubt: HashSet<String>,
}

/// Returns the verdicts on the queue, on the stream and on the workers' effects. Panics if a promise was broken.
pub async fn run(plan: Plan, cluster: &mut [Server]) -> [Verdict; 3] {
    let mut chaos = Chaos::start(plan, cluster).await;
    let progress = Arc::new(Progress::default());
    let writers: Vec<_> = (0..WRITERS)
        .map(|number| tokio::spawn(write(chaos.world.database_url.clone(), plan, number, progress.clone())))
        .collect();

    let workers = [("work", 0), ("work", 1), ("stream", 2), ("stream", 3)].map(|(queue, number)| {
        tokio::spawn(workers::work(chaos.world.database_url.clone(), queue, plan.seed * 4 + number))
    });

    let (mut fault_starts, mut schedule) = (Vec::new(), Vec::new());
    for number in 1..=plan.faults {
        if schedule.is_empty() {
            schedule = ROUND.to_vec();
            chaos.random.shuffle(&mut schedule);
        }
        let fault = schedule.pop().unwrap();
        let depth = chaos.depth().await;
        fault_starts.push(depth);
        progress.allowed.store((plan.messages * number).div_ceil(plan.faults), Relaxed);
        let is_written = || progress.committed.load(Relaxed) >= progress.allowed.load(Relaxed);
        eventually("messages flow", async || is_written() || chaos.depth().await > depth).await;
        println!(
            "fault {number}: {fault:?}, with {} committed and {depth} in the queue",
            progress.committed.load(Relaxed)
        );
        chaos.inject(fault).await;
    }
    for writer in writers {
        writer.await.unwrap();
    }

    let unpublished = match plan.table {
        TableStyle::BuiltIn => UNPUBLISHED,
        _ => "SELECT count(*) FROM events WHERE sent_at IS NULL",
    };
    for backlog in [unpublished, "SELECT (SELECT count(*) FROM written) - count(*) FROM effects"] {
        let mut left = chaos.world.number(backlog).await;
        while left > 0 {
            let before = left;
            eventually(&format!("`{backlog}` falls below {before}"), async || {
                left = chaos.world.number(backlog).await;
                left < before
            })
            .await;
        }
    }
    workers.iter().for_each(tokio::task::JoinHandle::abort);
    for relay in &mut chaos.relays {
        assert!(relay.process.is_running(), "a relay ended by itself: {}", relay.process.log());
    }
    chaos.relays.clear();

    let mut nodes = chaos.nodes.iter().cycle();
    eventually("a node has a member of the stream running", async || {
        chaos.world.reconnect(&nodes.next().unwrap().url()).await;
        chaos.world.channel.basic_qos(1, Default::default()).await.unwrap();
        chaos
            .world
            .channel
            .basic_consume("stream".into(), "".into(), Default::default(), Default::default())
            .await
            .is_ok()
    })
    .await;
    let (queue, _) = chaos.judge("inbox", 0, &fault_starts).await;
    let (stream, streamed) = chaos.judge("stream", 1, &[]).await;
    // Every row is marked by now, so a missing row is also one that was marked without arriving.
    let is_whole = |verdict: &Verdict| verdict.missing + verdict.never_committed + verdict.out_of_order == 0;
    assert!(is_whole(&queue) && queue.most_duplicates_in_one_fault <= 2 * WINDOW * PARTITIONS, "{plan:?}: {queue:#?}");
    let mut seen = HashSet::new();
    let repeated = streamed.iter().find(|id| !seen.insert(*id) && !chaos.in_doubt.contains(*id));
    assert!(is_whole(&stream) && repeated.is_none(), "{plan:?}: {repeated:?} is repeated; {stream:#?}");
    let effects = chaos.world.texts("SELECT message_id FROM effects ORDER BY number").await;
    let effects = check::check(&chaos.committed("true").await, &effects, &[]);
    assert!(is_whole(&effects) && effects.duplicates == 0, "{plan:?}: {effects:#?}");
    // The cluster may serve another run.
    for name in ["inbox", "work", "stream"] {
        chaos.world.channel.queue_delete(name.into(), Default::default()).await.unwrap();
    }
    [queue, stream, effects]
}

impl<'a> Chaos<'a> {
    async fn start(plan: Plan, nodes: &'a mut [Server]) -> Self {
        let postgres = Server::started("postgres", "").await;
        let address = Proxy::to(&postgres.url());
        let mut world = World::on(&address.url, Some(&nodes[0].url())).await.furnished().await;
        world.queue("work", "quorum", &[]).await;
        world.bind("work", "events", "ok.#").await;
        // One binding leads to both queues, so that a row is never routed to only one.
        world.exchange("both", false, &[]).await;
        for queue in ["inbox", "work"] {
            world.bind(queue, "both", "#").await;
        }
        set_fragile_binding(&world, true).await;
        world.set("inbox.queues", "work,stream");
        world.queue("stream", "stream", &[]).await;
        world
            .sql(&format!(
                "CREATE TABLE aggregates AS SELECT key, 0::int8 AS last FROM generate_series(1, {KEYS}) key;
                 ALTER TABLE aggregates ADD PRIMARY KEY (key);
                 CREATE TABLE written (message_id text, key int, number int8);
                 CREATE TABLE effects (number bigserial, message_id text);
                 CREATE TABLE events (id text, topic text, aggregate text, body jsonb, sent_at timestamptz)"
            ))
            .await;
        if let TableStyle::AdoptedUpdate | TableStyle::AdoptedDelete = plan.table {
            let mark = if let TableStyle::AdoptedDelete = plan.table { "delete" } else { "sent_at = now()" };
            world
                .set("table.columns.exchange", "CASE topic WHEN 'stream' THEN '' ELSE 'events' END")
                .adopt_events(mark)
                .await;
        }
        world.list_stream().retry_quickly().set("relay.max_unconfirmed", WINDOW).set("relay.partitions", PARTITIONS);
        let mut relays = Vec::new();
        for first_node in 0..3 {
            let database = Proxy::to(&world.database_url);
            let stream_ports: Vec<_> = nodes.iter().map(|node| Proxy::to(&node.stream_url())).collect();
            let nodes: Vec<_> = (0..3).map(|node| Proxy::to(&nodes[(first_node + node) % 3].url())).collect();
            let process = start_relay(&mut world, &database, &nodes, &stream_ports);
            relays.push(Relay { process, database, nodes, stream_ports });
        }
        let numbered = match plan.table {
            TableStyle::BuiltIn => {
                "SELECT message_id FROM outbox.messages WHERE id IN (SELECT unnest(ids) FROM outbox.stream_batches)"
            }
            _ => "SELECT id FROM events WHERE seq IN (SELECT unnest(ids) FROM outbox.stream_batches)",
        };
        let random = fastrand::Rng::with_seed(plan.seed);
        Self { world, relays, postgres, address, nodes, random, numbered, in_doubt: HashSet::new() }
    }

    /// Also returns the message ids that arrived.
    async fn judge(&self, queue: &str, parity: i32, fault_starts: &[usize]) -> (Verdict, Vec<String>) {
        let mut received = Vec::new();
        self.world
            .drain_each(queue, |delivery| received.push(delivery.properties.message_id().clone().unwrap().to_string()))
            .await;
        (check::check(&self.committed(&format!("key % 2 = {parity}")).await, &received, fault_starts), received)
    }

    async fn committed(&self, condition: &str) -> check::Committed {
        let rows = self.world.sql(&format!("SELECT message_id, key, number FROM written WHERE {condition}")).await;
        rows.iter().map(|row| (row.get(0), (row.get(1), row.get(2)))).collect()
    }

    async fn depth(&mut self) -> usize {
        let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
        let mut depth = None;
        eventually("the queue has a leader", async || {
            match self.world.channel.queue_declare("inbox".into(), passive, Default::default()).await {
                Ok(queue) => depth = Some(queue.message_count() as usize),
                Err(_) => self.world.reconnect(&self.nodes[0].url()).await,
            }
            depth.is_some()
        })
        .await;
        depth.unwrap()
    }

    /// The standby is synchronous by then, or it would lack rows that were delivered.
    async fn fail_over(&mut self) {
        let standby = Server::in_front_of("standby", &self.postgres.url()).await;
        self.world.sql("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
        self.world.sql("SELECT pg_reload_conf()").await;
        self.world.number_becomes("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'", 1).await;
        // This commit waits until the standby has every earlier one.
        self.world.session("CREATE TABLE barrier (); DROP TABLE barrier").await;
        self.postgres = standby;
        self.postgres.promote().await;
        let mut promoted = PgConnection::connect(&at_port(&self.world.database_url, self.postgres.port)).await.unwrap();
        self.in_doubt
            .extend(sqlx::raw_sql(self.numbered).fetch_all(&mut promoted).await.unwrap().iter().map(|row| row.get(0)));
        self.address.point_at(&self.postgres.url());
        self.address.cut();
    }

    /// Causes the fault, lets it last, and mends it.
    async fn inject(&mut self, fault: Fault) {
        let (brief, past_a_lease) =
            (Duration::from_millis(self.random.u64(100..1000)), Duration::from_millis(self.random.u64(2000..5500)));
        let (victim, is_silent) = (self.random.usize(..3), self.random.bool());
        let (relay, node) = (&mut self.relays[victim], &mut self.nodes[victim]);
        match fault {
            Fault::KillRelay => {
                relay.process.kill();
                sleep(brief).await;
                relay.process = start_relay(&mut self.world, &relay.database, &relay.nodes, &relay.stream_ports);
            }
            Fault::FreezeRelay => {
                relay.process.signal(Signal::SIGSTOP);
                sleep(past_a_lease).await;
                relay.process.signal(Signal::SIGCONT);
            }
            Fault::CutBrokerLink | Fault::CutDatabaseLink => {
                let links: Vec<_> = match fault {
                    Fault::CutBrokerLink => relay.nodes.iter().chain(&relay.stream_ports).collect(),
                    _ => vec![&relay.database],
                };
                links.iter().copied().for_each(if is_silent { Proxy::freeze_all } else { Proxy::go_down });
                sleep(brief).await;
                links.iter().copied().for_each(Proxy::cut);
                links.iter().copied().for_each(Proxy::come_up);
            }
            Fault::RemoveBinding => {
                set_fragile_binding(&self.world, false).await;
                sleep(brief).await;
                set_fragile_binding(&self.world, true).await;
            }
            Fault::CrashPostgres => {
                self.postgres.crash();
                self.postgres.start().await;
            }
            Fault::FillQueue => {
                node.control(&["set_policy", "full", "^inbox$", r#"{"max-length":1,"overflow":"reject-publish"}"#])
                    .await;
                sleep(brief).await;
                node.control(&["clear_policy", "full"]).await;
            }
            Fault::FailOver => self.fail_over().await,
            Fault::KillNode => {
                node.crash();
                node.start().await;
            }
            Fault::FreezeNode => {
                node.signal(Signal::SIGSTOP);
                sleep(past_a_lease).await;
                node.signal(Signal::SIGCONT);
            }
        }
    }
}

async fn set_fragile_binding(world: &World, exists: bool) {
    let (channel, [to, from, key]) = (&world.channel, ["both", "events", "fragile"].map(Into::into));
    match exists {
        true => channel.exchange_bind(to, from, key, Default::default(), Default::default()).await.unwrap(),
        false => channel.exchange_unbind(to, from, key, Default::default(), Default::default()).await.unwrap(),
    }
}

fn start_relay(world: &mut World, database: &Proxy, nodes: &[Proxy], stream_ports: &[Proxy]) -> Process {
    world.set("streams.url", stream_ports.iter().map(|port| port.url.as_str()).collect::<Vec<_>>().join(","));
    let urls: Vec<_> = nodes.iter().map(|node| at_port(&world.amqp_url, port_of(&node.url))).collect();
    world.set("DATABASE_URL", &database.url).set("AMQP_URL", urls.join(",")).relay()
}

/// Takes a key's lock, adds rows to it, and commits late or rolls back now and then.
async fn write(url: String, plan: Plan, writer: u64, progress: Arc<Progress>) {
    let mut random = fastrand::Rng::with_seed(plan.seed * WRITERS + writer);
    let into_outbox = match plan.table {
        TableStyle::BuiltIn => {
            "outbox.messages (exchange, message_id, routing_key, ordering_key, payload) SELECT CASE key % 2 WHEN 1 THEN '' ELSE 'events' END,"
        }
        _ => "events (id, topic, aggregate, body) SELECT",
    };
    let mut connection = None;
    while progress.committed.load(Relaxed) < plan.messages {
        if connection.is_none() {
            connection = PgConnection::connect(&url).await.ok();
        }
        let is_allowed = progress.committed.load(Relaxed) < progress.allowed.load(Relaxed);
        let Some(session) = connection.as_mut().filter(|_| is_allowed) else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let (key, rows, commits) = (random.i32(1..=KEYS), random.usize(1..20), random.u8(..10) > 0);
        let delay = if random.u8(..200) == 0 { 0.6 } else { random.f64() * 0.004 };
        let transaction = format!(
            "BEGIN;
             WITH locked AS (UPDATE aggregates SET last = last + {rows} WHERE key = {key} RETURNING last),
             made AS (INSERT INTO written SELECT gen_random_uuid(), {key}, generate_series(last - {rows} + 1, last) FROM locked RETURNING *)
             INSERT INTO {into_outbox} message_id, CASE WHEN key % 2 = 1 THEN 'stream' WHEN number % 5 = 0 THEN 'fragile' ELSE 'ok' END, key, to_jsonb(number)
             FROM made ORDER BY number;
             SELECT pg_sleep({delay}); {}",
            if commits { "COMMIT" } else { "ROLLBACK" }
        );
        match sqlx::raw_sql(AssertSqlSafe(transaction)).execute(session).await {
            Ok(_) => drop(progress.committed.fetch_add(if commits { rows } else { 0 }, Relaxed)),
            Err(_) => connection = None,
        }
    }
}
