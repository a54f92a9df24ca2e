//! From a queue into the inbox, and from there to the workers.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::{PgConnection, postgres::PgListener};

use crate::{
    drain::{Work, fill, print, watch_counter},
    fresh_queue, fresh_world, latency, median, rounds,
    support::World,
    yardsticks,
};

const RECEIVED: &str = "outbox_inbox_received_total{queue=\"inbox\"}";

pub async fn intake(name: &str, work: Work) {
    let mut runs = Vec::new();
    for _ in 0..rounds() {
        let mut world = fresh_world(work.queue).await;
        fill(&world, work).await;
        world.relay_all().await.succeeded();
        world.sql("CHECKPOINT").await;
        let relay = world.set("inbox.queues", "inbox").spawn(&["run", "--inbox"]);
        let figures = watch_counter(&world, &relay, RECEIVED, work.rows).await;
        drop(relay);
        fresh_queue(&world, work.queue).await;
        yardsticks::ceiling(&world.amqp_url, work);
        runs.push((figures, yardsticks::delivery_ceiling(&world.amqp_url, work.rows)));
    }
    print(name, "the ceiling", &runs);
}

async fn add(world: &World, rows: usize, key: &str, state: &str) {
    let columns = "queue, message_id, ordering_key, payload, is_dead, available_at, processed_at";
    let values = format!("'inbox', gen_random_uuid(), {key}, to_json(repeat('x', 254)), {state}");
    world.sql(&format!("INSERT INTO outbox.inbox ({columns}) SELECT {values} FROM generate_series(1, {rows}) n")).await;
}

async fn claim(session: &mut PgConnection, most: i32) -> Vec<i64> {
    let claim = sqlx::query_as("SELECT id, payload::text FROM outbox.inbox_claim('inbox', $1)").bind(most);
    claim.fetch_all(session).await.unwrap().into_iter().map(|(id, _): (i64, String)| id).collect()
}

/// One transaction for the batch, with an insert for each row.
async fn finish(session: &mut PgConnection, ids: &[i64]) {
    let work = sqlx::query("INSERT INTO effects SELECT id FROM unnest($1::int8[]) id, outbox.inbox_done(id)");
    work.bind(ids).execute(session).await.unwrap();
}

async fn world_with_effects() -> World {
    let world = fresh_world("quorum").await;
    world.sql("CREATE TABLE effects (id int8)").await;
    world
}

pub async fn workers() {
    const ROWS: usize = 100_000;
    for batch in [100, 20] {
        let world = world_with_effects().await;
        add(&world, ROWS, "n % 1000", "false, NULL, NULL").await;
        let work = async |_| {
            let mut session = world.session("SELECT").await;
            while let ids @ [_, ..] = &claim(&mut session, batch).await[..] {
                finish(&mut session, ids).await;
            }
        };
        let started = Instant::now();
        join_all((0..4).map(work)).await;
        let rate = world.number("SELECT count(*) FROM effects").await as f64 / started.elapsed().as_secs_f64();
        println!("  {:26}{rate:7.0} rows/s", format!("four workers, batch {batch}"));
    }
}

pub async fn claims() {
    for (name, key, state) in [
        ("1M held", "'held'", "n = 1, NULL, NULL"),
        ("1M scheduled", "gen_random_uuid()", "false, now() + '1 day', NULL"),
        ("1M processed", "n % 1000", "false, NULL, now()"),
        ("old snapshot, 200,000 done", "n % 1000", "false, NULL, NULL"),
    ] {
        let (world, is_old) = (world_with_effects().await, name.starts_with("old"));
        let _snapshot =
            world.session(if is_old { "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1" } else { "SELECT" }).await;
        let mut session = world.session("SELECT").await;
        // With a worker that keeps up.
        for _ in 0..if is_old { 4 } else { 20 } {
            add(&world, 50_000, key, state).await;
            while let ids @ [_, ..] = &claim(&mut session, 1000).await[..] {
                finish(&mut session, ids).await;
            }
        }
        world.let_pass(1.0).await;
        let mut times = Vec::new();
        for _ in 0..200 {
            add(&world, 10, "'new ' || n", "false, NULL, NULL").await;
            let started = Instant::now();
            let ids = claim(&mut session, 10).await;
            times.push(started.elapsed().as_secs_f64() * 1e3);
            assert_eq!(ids.len(), 10);
            finish(&mut session, &ids).await;
        }
        let slowest = times.iter().copied().fold(0.0, f64::max);
        println!("  {name:26} a claim of 10: p50 {:.1} ms  slowest {slowest:.1} ms", median(times));
    }
}

/// From the producer's INSERT to a listening worker's claim.
pub async fn end_to_end(rate: usize) {
    let mut world = world_with_effects().await;
    let relay = world.set("inbox.queues", "inbox").relay().active().await;
    relay.metric_becomes("outbox_inbox_taking{queue=\"inbox\"}", 1.0).await;
    let (mut session, mut wakeups) =
        (world.session("SELECT").await, PgListener::connect(&world.database_url).await.unwrap());
    wakeups.listen("outbox_inbox").await.unwrap();
    let count = rate * 10;
    let delays = tokio::spawn(async move {
        let mut delays = Vec::new();
        while delays.len() < count {
            let _ = tokio::time::timeout(Duration::from_secs(1), wakeups.recv()).await;
            loop {
                while wakeups.next_buffered().is_some() {}
                let claim = sqlx::query_as::<_, (i64, String)>(
                    "SELECT id, payload::text FROM outbox.inbox_claim('inbox', 100)",
                );
                let (ids, bodies): (Vec<i64>, Vec<String>) =
                    claim.fetch_all(&mut session).await.unwrap().into_iter().unzip();
                if ids.is_empty() {
                    break;
                }
                delays.extend(bodies.iter().filter_map(|body| latency::delay_of(body)));
                finish(&mut session, &ids).await;
            }
        }
        delays
    });
    latency::produce(&world, ["events", "ok"], rate, count).await;
    latency::print(&format!("to a claim, {rate} rows/s"), delays.await.unwrap().split_off(count / 10), &relay);
}
