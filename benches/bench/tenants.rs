//! One relay for many outboxes in one database.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use tokio::time::sleep;

use crate::{
    fresh_queue, fresh_world, latency, median,
    overhead::percent_of_a_core,
    rounds,
    support::{Process, World},
};

/// The rate, the megabytes and the most connections.
type Drained = (f64, f64, i64);

const ROWS: usize = 300_000;

pub async fn report(tenants: usize) {
    let mut world = fresh_world("quorum").await;
    world.add_tenants(0..tenants).await;
    world.queue("quiet", "quorum", &[]).await;
    world.bind("quiet", "events", "quiet").await;

    for rows in [ROWS, 1_000_000] {
        backlogs(&mut world, tenants, rows).await;
    }

    let (relay, started) = (world.set("database.schema", "outbox_*").relay(), Instant::now());
    insert(&world, tenants - 1).await;
    world.is_drained([tenants - 1]).await;
    println!("  {:26}{:.1} s", "from the start to a row", started.elapsed().as_secs_f64());
    // Each is opened and glanced at once.
    sleep(Duration::from_millis(20) * tenants as u32).await;
    let ([own, postgres], connections) = (percent_of_a_core(&world, &relay).await, world.relay_connections().await);
    let megabytes = relay.peak_megabytes();
    println!(
        "  {:26}relay {own:.2}%  Postgres {postgres:.2}% of a core  {megabytes:.0} MB  {connections} connections",
        "idle"
    );

    beside_a_drain(&world, &relay, "a quiet tenant", |_| 1).await;
    beside_a_drain(&world, &relay, "each row wakes a tenant", |row| 1 + row * 7 % (tenants - 1)).await;
    for command in ["status", "doctor", "migrate"] {
        let started = Instant::now();
        world.prepare(env!("CARGO_BIN_EXE_outbox-relay"), &[command]).output().unwrap();
        println!("  {command:26}{:.1} s", started.elapsed().as_secs_f64());
    }
}

/// The same rows in one outbox and spread over all, in turn.
async fn backlogs(world: &mut World, tenants: usize, rows: usize) {
    let mut rates = Vec::new();
    for _ in 0..rounds() {
        fill(world, "outbox", rows).await;
        let alone = drain(world, world.relay(), rows).await.0;
        for tenant in 0..tenants {
            fill(world, &format!("outbox_{tenant}"), rows / tenants).await;
        }
        let relay = world.set("database.schema", "outbox_*").relay();
        rates.push((drain(world, relay, rows).await, alone));
        world.set("database.schema", "outbox");
    }
    let figure = |pick: fn(&(Drained, f64)) -> f64| median(rates.iter().map(pick));
    println!(
        "  {:26}{:.0} rows/s, {:.2} of one outbox's  {:.0} MB  {:.0} connections",
        format!("{tenants} backlogs of {}", rows / tenants),
        figure(|run| run.0.0),
        figure(|run| run.0.0 / run.1),
        figure(|run| run.0.1),
        figure(|run| run.0.2 as f64)
    );
}

async fn fill(world: &World, schema: &str, rows: usize) {
    world
        .sql(&format!(
            "TRUNCATE {schema}.messages; INSERT INTO {schema}.messages (exchange, routing_key, ordering_key, payload)
             SELECT 'events', 'ok', n % 1000, to_json(repeat('x', 254)) FROM generate_series(1, {rows}) n"
        ))
        .await;
}

/// From the start of the process to the last confirm.
async fn drain(world: &World, mut relay: Process, rows: usize) -> Drained {
    let (started, mut connections) = (Instant::now(), 0);
    while relay.metric("outbox_published_total").await < rows as f64 {
        connections = world.relay_connections().await.max(connections);
        sleep(Duration::from_millis(200)).await;
    }
    let figures = (rows as f64 / started.elapsed().as_secs_f64(), relay.peak_megabytes(), connections);
    relay.stop().await.succeeded();
    fresh_queue(world, "quorum").await;
    world.sql("CHECKPOINT").await;
    figures
}

async fn insert(world: &World, tenant: usize) {
    world
        .sql(&format!(
            "INSERT INTO outbox_{tenant}.messages (exchange, routing_key, payload)
             VALUES ('events', 'quiet', to_json(rpad((extract(epoch FROM clock_timestamp()) * 1e6)::int8::text, 254)))"
        ))
        .await;
}

/// Twenty rows a second, for a queue of their own, for as long as the first tenant drains.
async fn beside_a_drain(world: &World, relay: &Process, name: &str, tenant_of: impl Fn(usize) -> usize) {
    fill(world, "outbox_0", ROWS).await;
    world.channel.queue_purge("quiet".into(), Default::default()).await.unwrap();
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consumer = world.channel.basic_consume("quiet".into(), name.into(), no_ack, Default::default()).await.unwrap();
    let delay_of = |body: Vec<u8>| latency::delay_of(str::from_utf8(&body).unwrap()).unwrap();
    let delays = tokio::spawn(consumer.map(move |delivery| delay_of(delivery.unwrap().data)).collect::<Vec<_>>());
    let is_draining =
        "SELECT count(*) FROM (SELECT FROM outbox_0.messages WHERE published_at IS NULL ORDER BY id DESC LIMIT 1) t";
    for row in 0.. {
        insert(world, tenant_of(row)).await;
        sleep(Duration::from_millis(50)).await;
        if row % 10 == 9 && world.number(is_draining).await == 0 {
            break;
        }
    }
    sleep(Duration::from_secs(2)).await;
    world.channel.basic_cancel(name.into(), Default::default()).await.unwrap();
    latency::print(name, delays.await.unwrap(), relay);
    fresh_queue(world, "quorum").await;
}
