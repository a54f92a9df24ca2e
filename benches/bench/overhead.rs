//! What the relay costs when idle, on a large table, and in a handover.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::time::sleep;

use crate::{
    backends_cpu_seconds,
    drain::{self, Hindrance, Work},
    fresh_world, median, rounds,
    support::{Process, World, cpu_seconds},
};

pub async fn idle() {
    let world = fresh_world("quorum").await;
    let relay = world.relay().active().await;
    world.insert_many(1, 20_000, 1000).await;
    world.unpublished_becomes(0).await;
    let alone = percent_of_a_core(&world, &relay).await;
    println!("  {:26}relay {:.2}%  Postgres {:.2}% of a core", "one relay", alone[0], alone[1]);

    let standbys: Vec<_> = (0..50).map(|_| world.relay()).collect();
    world.number_becomes("SELECT count(*) FROM outbox.replicas WHERE ready", 51).await;
    let crowd = percent_of_a_core(&world, &standbys[49]).await;
    println!("  {:26}each {:.2}%  Postgres {:.2}% of a core for all", "fifty standbys", crowd[0], crowd[1] - alone[1]);
}

pub async fn percent_of_a_core(world: &World, relay: &Process) -> [f64; 2] {
    const SECONDS: u64 = 30;
    sleep(Duration::from_secs(6)).await;
    let (own, backends) = (cpu_seconds(relay.pid()), backends_cpu_seconds(world).await);
    sleep(Duration::from_secs(SECONDS)).await;
    // A connection that has no work is closed, and takes its count with it.
    let since = |(pid, seconds): (String, f64)| seconds - backends.get(&pid).unwrap_or(&0.0);
    let spent = [cpu_seconds(relay.pid()) - own, backends_cpu_seconds(world).await.into_iter().map(since).sum()];
    spent.map(|seconds| seconds / SECONDS as f64 * 100.0)
}

pub async fn large_table() {
    let (world, plain) = drain::drain(Work::default()).await;
    time_commands("250,000 rows", &world).await;

    let world = fresh_world("quorum").await;
    world
        .sql("INSERT INTO outbox.messages (message_id, routing_key, payload, published_at) SELECT n, 'ok', '0', now() FROM generate_series(1, 10000000) n")
        .await;
    drain::fill(&world, Work { rows: 2_500_000, ..Work::default() }).await;
    // An outbox that grew over days has been vacuumed; one filled a minute ago would be now.
    world.sql("VACUUM outbox.messages").await;
    time_commands("12.5 million rows", &world).await;
    let figures = drain::watch(&world, &world.relay(), 500_000).await;
    drain::print("2.5M pending, 10M published", "the plain rate", &[(figures, plain.rate)]);
}

pub async fn retention() {
    let mut runs = Vec::new();
    let mut prune_rates = Vec::new();
    for _ in 0..rounds() {
        let plain = drain::drain(Work::default()).await.1;
        let world = fresh_world("quorum").await;
        world
            .sql("INSERT INTO outbox.messages (routing_key, payload, created_at, published_at) SELECT 'ok', to_json(repeat('x', 254)), 'epoch', 'epoch' FROM generate_series(1, 1000000)")
            .await;
        drain::fill(&world, Work::default()).await;
        let relay = world.relay();
        let (figures, took) = timed(drain::watch(&world, &relay, Work::default().rows)).await;
        prune_rates.push(relay.metric("outbox_pruned_total").await / took.as_secs_f64());
        runs.push((figures, plain.rate));
    }
    drain::print(&format!("{:.0} deleted a second", median(prune_rates)), "the plain rate", &runs);
}

pub async fn handover() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let mut longest = Duration::ZERO;
        for _ in 0..rounds() {
            let world = fresh_world("quorum").await;
            let owner = world.relay().active().await;
            let standby = world.relay();
            world.number_becomes("SELECT count(*) FROM outbox.replicas WHERE ready", 2).await;
            world.insert_many(1, 100_000, 1000).await;
            owner.metric_reaches("outbox_published_total", 5000.0).await;
            owner.signal(signal);
            longest = longest.max(standby.metric_reaches("outbox_published_total", 1.0).await);
        }
        println!("  {:26}{:.2} s at most", signal.as_str(), longest.as_secs_f64());
    }
}

async fn time_commands(size: &str, world: &World) {
    // A relay that was killed has left its lease.
    world.sql("DELETE FROM outbox.replicas").await;
    let mut times = Vec::new();
    for command in [&["migrate"][..], &["status"], &["doctor"], &["failed", "list"]] {
        times.push((command.join(" "), timed(world.command(command)).await.1));
    }
    let (mut relay, start) = timed(world.relay().active()).await;
    relay.metric_reaches("outbox_messages{state=\"published\"}", 1.0).await;
    times.push(("start".into(), start));
    times.push(("scrape".into(), timed(relay.get("/metrics")).await.1));
    times.push(("stop".into(), timed(relay.stop()).await.1));
    let times: Vec<_> = times.iter().map(|(name, took)| format!("{name} {} ms", took.as_millis())).collect();
    println!("  {size:26}{}", times.join("  "));
}

pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let started = Instant::now();
    (work.await, started.elapsed())
}

pub async fn behind_a_million() {
    for hindrance in [Hindrance::Held, Hindrance::Scheduled] {
        let mut world = fresh_world("quorum").await;
        world.insert("typo", "corrected", 0).await;
        hindrance.set_up(&mut world).await;
        world.sql("CHECKPOINT").await;
        world.insert("ok", "new", 1).await;
        let relay = world.set("retry.initial_backoff", "1h").relay();
        let start = relay.metric_becomes("outbox_published_total", 1.0).await;
        relay.polls_die_down().await;
        world.command(&["failed", "retry", "1", "--set-routing-key", "ok"]).await.succeeded();
        world.insert("ok", "new", 2).await;
        let command = relay.metric_becomes("outbox_published_total", 3.0).await;
        println!("  {:26}start {} ms  after a command {} ms", hindrance.name(), start.as_millis(), command.as_millis());
    }
}
