//! Drains a backlog, and measures the middle of the run.

use std::time::{Duration, Instant};

use sqlx::PgConnection;
use tokio::time::sleep;

use crate::{
    fresh_queue, fresh_world, median, postgres_cpu_seconds, rounds,
    support::{Process, Proxy, World, cpu_seconds},
    yardsticks,
};

const TO_QUEUE: &str = "'events', 'ok'";
pub const TO_STREAM: &str = "'', 'stream'";

#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    pub bytes: usize,
    /// SQL over the row's number `n`.
    pub key: &'static str,
    pub headers: usize,
    pub queue: &'static str,
    /// SQL over `n` for the exchange and the routing key. `stream` and the super stream `orders` are listed.
    pub destination: &'static str,
    pub ordering: &'static str,
    /// The ceiling's cap on unconfirmed publishes.
    pub window: usize,
    pub adopted_mark: Option<&'static str>,
    pub hindrance: Option<Hindrance>,
}

impl Default for Work {
    fn default() -> Self {
        Self {
            rows: 250_000,
            bytes: 256,
            key: "n % 1000",
            headers: 0,
            queue: "quorum",
            destination: TO_QUEUE,
            ordering: "strict",
            window: 1024,
            adopted_mark: None,
            hindrance: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Hindrance {
    RoundTrips,
    OldSnapshot,
    OpenWriter,
    Held,
    Failing,
    Scheduled,
    FullQueue,
    SilentQueue,
    HotKey,
    Replay,
}

/// What must stay open for a hindrance to last.
#[derive(Default)]
pub struct Hold(Vec<Proxy>, Option<PgConnection>);

impl Hindrance {
    pub const ALL: [Self; 8] = [
        Self::RoundTrips,
        Self::OldSnapshot,
        Self::OpenWriter,
        Self::Held,
        Self::Failing,
        Self::Scheduled,
        Self::FullQueue,
        Self::SilentQueue,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RoundTrips => "2 ms round trips",
            Self::OldSnapshot => "old snapshot, 1M marked",
            Self::OpenWriter => "open writer, 1M marked",
            Self::Held => "1M held behind one key",
            Self::Failing => "100,000 failing",
            Self::Scheduled => "1M scheduled",
            Self::FullQueue => "full queue, 100,000 wait",
            Self::SilentQueue => "silent queue, 100,000 wait",
            Self::HotKey => "one key, 300,000 behind",
            Self::Replay => "a replay of 1M",
        }
    }

    pub async fn set_up(self, world: &mut World) -> Hold {
        let rows = |count, routing_key: &str, key, available_at| {
            format!(
                "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, available_at, payload)
                 SELECT 'events', {routing_key}, {key}, {available_at}, '0' FROM generate_series(1, {count}) n"
            )
        };
        let mut hold = Hold::default();
        match self {
            Self::RoundTrips => {
                hold.0 = [&world.database_url, &world.amqp_url]
                    .map(|url| Proxy::with_round_trip(url, Duration::from_millis(2)))
                    .into();
                world.set("DATABASE_URL", &hold.0[0].url).set("AMQP_URL", &hold.0[1].url);
            }
            Self::OldSnapshot | Self::OpenWriter => {
                world.sql(&rows(1_000_000, "'ok'", "n % 1000", "NULL")).await;
                let start = match self {
                    Self::OldSnapshot => "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1".into(),
                    _ => format!("BEGIN; {}", World::insertion("ok", "open", 0)),
                };
                hold.1 = Some(world.session(&start).await);
                world.sql("UPDATE outbox.messages SET published_at = now()").await;
            }
            Self::Held => drop(
                world.sql(&rows(1_000_000, "repeat('x', CASE n WHEN 1 THEN 256 ELSE 1 END)", "'held'", "NULL")).await,
            ),
            Self::Failing => drop(world.sql(&rows(100_000, "'unbound'", "'failing ' || n", "NULL")).await),
            Self::Scheduled => {
                drop(world.sql(&rows(1_000_000, "'ok'", "'later ' || n", "now() + interval '1 day'")).await)
            }
            Self::FullQueue => {
                world.limited_queue("full", 0, "full").await;
                world.sql(&rows(100_000, "'full'", "'waiting ' || n", "NULL")).await;
            }
            Self::SilentQueue => {
                // It cannot be deleted while it is silent, so each run has its own.
                world.queue(&world.name, "quorum", &[]).await;
                world.bind(&world.name, "events", &world.name).await;
                world.set_silent(&world.name, true).await;
                world.sql(&rows(100_000, &format!("'{}'", world.name), "'waiting ' || n", "NULL")).await;
            }
            Self::HotKey => drop(world.sql(&rows(300_000, "'ok'", "'hot'", "NULL")).await),
            Self::Replay => crate::commands::add_history(world, 1_000_000).await,
        }
        hold
    }
}

#[derive(Clone, Copy)]
pub struct Figures {
    pub rate: f64,
    pub relay_micros: f64,
    pub postgres_micros: f64,
    pub megabytes: f64,
    pub first_message_seconds: f64,
}

pub async fn against_ceiling(name: &str, work: Work) {
    let mut runs = Vec::new();
    for _ in 0..rounds() {
        let (world, figures) = drain(work).await;
        fresh_queue(&world, work.queue).await;
        let ceiling = if work.destination == TO_QUEUE {
            yardsticks::ceiling(&world.amqp_url, work)
        } else {
            yardsticks::stream_ceiling(work)
        };
        runs.push((figures, ceiling));
    }
    print(name, "the ceiling", &runs);
}

pub async fn against_plain(plain: Work, others: &[(&str, Work)]) {
    let mut runs = vec![Vec::new(); others.len()];
    for _ in 0..rounds() {
        let plain_rate = drain(plain).await.1.rate;
        for ((_, work), runs) in others.iter().zip(&mut runs) {
            runs.push((drain(*work).await.1, plain_rate));
        }
    }
    others.iter().zip(&runs).for_each(|((name, _), runs)| print(name, "the plain rate", runs));
}

pub async fn textbook(work: Work) {
    for batch in [100, 1000] {
        let world = fresh_world(work.queue).await;
        fill(&world, work).await;
        let rate = yardsticks::textbook_loop(&world, batch).await;
        fresh_queue(&world, work.queue).await;
        let share = rate / yardsticks::ceiling(&world.amqp_url, work);
        println!("  {:26}{rate:7.0} msg/s  {share:.2} of the ceiling", format!("SKIP LOCKED, batch {batch}"));
    }
}

pub fn print(name: &str, yardstick: &str, runs: &[(Figures, f64)]) {
    let middle = |figure: fn(&Figures) -> f64| median(runs.iter().map(|(figures, _)| figure(figures)));
    println!(
        "  {name:26}{:7.0} msg/s  {:.2} of {yardstick}  relay {:.1} µs  Postgres {:.1} µs  {:.0} MB  first in {:.2} s",
        middle(|figures| figures.rate),
        median(runs.iter().map(|(figures, yardstick)| figures.rate / yardstick)),
        middle(|figures| figures.relay_micros),
        middle(|figures| figures.postgres_micros),
        middle(|figures| figures.megabytes),
        middle(|figures| figures.first_message_seconds),
    );
}

pub async fn drain(work: Work) -> (World, Figures) {
    let mut world = fresh_world(work.queue).await;
    let _hold = match work.hindrance {
        Some(hindrance) => hindrance.set_up(&mut world).await,
        None => Hold::default(),
    };
    if let Some(mark) = work.adopted_mark {
        world.sql("CREATE TABLE events (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), topic text, aggregate text, body json, sent_at timestamptz)").await;
        world.adopt_events(mark).await;
    }
    if work.destination != TO_QUEUE {
        list_streams(&mut world).await;
        if work.adopted_mark.is_some() {
            world.set("table.columns.exchange", "''").set("table.columns.routing_key", "'stream'");
        } else if work.destination.contains("orders") {
            world
                .set("streams.names", "orders")
                .configure("[topology]\nsuper_streams = [{ name = 'orders', partitions = 4 }]");
        }
    }
    fill(&world, work).await;
    world.set("relay.ordering", work.ordering);
    let figures = watch(&world, &world.relay(), work.rows).await;
    (world, figures)
}

pub async fn list_streams(world: &mut World) {
    for stream in ["stream", "orders-0", "orders-1", "orders-2", "orders-3"] {
        world.channel.queue_delete(stream.into(), Default::default()).await.unwrap();
    }
    world.list_stream().queue("stream", "stream", &[]).await;
}

pub async fn fill(world: &World, work: Work) {
    let Work { rows, bytes, key, headers, destination, .. } = work;
    // Hashes, so that the body does not shrink to nothing when Postgres compresses it.
    let body = format!(
        "SELECT to_json(left(string_agg(md5(n::text), ''), {bytes} - 2)) FROM generate_series(0, {bytes} / 32) n"
    );
    let headers =
        format!("SELECT jsonb_object_agg('header-' || n, 'value-' || n) FROM generate_series(0, {headers} - 1) n");
    let insert = match work.adopted_mark {
        Some(_) => format!("events (topic, aggregate, body) SELECT 'ok', {key}, ({body})"),
        None => format!(
            "outbox.messages (exchange, routing_key, ordering_key, payload, headers) SELECT {destination}, {key}, ({body}), ({headers})"
        ),
    };
    world.sql(&format!("INSERT INTO {insert} FROM generate_series(1, {rows}) n")).await;
    world.sql("ANALYZE").await;
    world.sql("CHECKPOINT").await;
}

pub async fn watch(world: &World, relay: &Process, rows: usize) -> Figures {
    watch_counter(world, relay, "outbox_published_total", rows).await
}

/// Leaves out the first and the last tenth of the rows.
pub async fn watch_counter(world: &World, relay: &Process, counter: &str, rows: usize) -> Figures {
    let started = Instant::now();
    let sample_at = async |wanted: f64, pause| loop {
        let published = relay.metric(counter).await;
        if published >= wanted {
            break [
                started.elapsed().as_secs_f64(),
                published,
                cpu_seconds(relay.pid()),
                postgres_cpu_seconds(world).await,
            ];
        }
        sleep(Duration::from_millis(pause)).await;
    };
    let first_message_seconds = sample_at(1.0, 10).await[0];
    let (first, last) = (sample_at(rows as f64 * 0.1, 50).await, sample_at(rows as f64 * 0.9, 100).await);
    let [seconds, messages, relay_cpu, postgres_cpu] = std::array::from_fn(|figure| last[figure] - first[figure]);
    Figures {
        rate: messages / seconds,
        relay_micros: relay_cpu / messages * 1e6,
        postgres_micros: postgres_cpu / messages * 1e6,
        megabytes: relay.peak_megabytes(),
        first_message_seconds,
    }
}
