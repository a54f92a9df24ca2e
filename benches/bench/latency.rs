//! From a row's INSERT to a consumer, with rows arriving at random at a given rate.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;

use crate::{
    drain::{Hindrance, Hold, list_streams},
    fresh_world,
    support::{Process, World, eventually},
};

const INSERT: &str = "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
    SELECT $2, $3, floor(random() * 1000), to_json(rpad((extract(epoch FROM clock_timestamp()) * 1e6)::int8::text, 254))
    FROM generate_series(1, $1)";

pub async fn report(name: &str, rate: usize, hindrance: Option<Hindrance>) {
    measure(fresh_world("quorum").await, ["events", "ok", "inbox"], name, rate, hindrance).await;
}

/// The consumer is the same, over AMQP.
pub async fn of_stream(rate: usize) {
    let mut world = fresh_world("quorum").await;
    list_streams(&mut world).await;
    measure(world, ["", "stream", "stream"], &format!("a stream, {rate} rows/s"), rate, None).await;
}

async fn measure(
    mut world: World,
    [exchange, routing_key, queue]: [&str; 3],
    name: &str,
    rate: usize,
    hindrance: Option<Hindrance>,
) {
    let _hold = match hindrance {
        Some(hindrance) => hindrance.set_up(&mut world).await,
        None => Hold::default(),
    };
    world.sql("CHECKPOINT").await;
    let relay = world.relay().active().await;
    // A stream wants acks, but not before this many messages.
    world.channel.basic_qos(if queue == "stream" { u16::MAX } else { 0 }, Default::default()).await.unwrap();
    let options = BasicConsumeOptions { no_ack: queue != "stream", ..Default::default() };
    let consumer = world.channel.basic_consume(queue.into(), "".into(), options, Default::default()).await.unwrap();
    world.insert("ok", "", 0).await;
    let last = world.number("SELECT max(id) FROM outbox.messages").await;
    let passed = format!("SELECT count(published_at) FROM outbox.messages WHERE id = {last}");
    eventually("the relay has caught up", async || world.number(&passed).await == 1).await;

    // It may still be walking past the hindrance.
    if hindrance.is_some_and(|hindrance| hindrance != Hindrance::HotKey) {
        relay.polls_die_down().await;
    }

    let is_replay = hindrance == Some(Hindrance::Replay);
    let _replay = is_replay.then(|| world.spawn(&["replay", "--to-id", "1000000"]));
    let (started, count) = (Instant::now(), (rate * if is_replay { 30 } else { 10 }).max(100));
    let delay_of =
        |delivery: lapin::Result<lapin::message::Delivery>| delay_of(str::from_utf8(&delivery.unwrap().data).unwrap());
    let delays = tokio::spawn(
        consumer.filter_map(move |delivery| std::future::ready(delay_of(delivery))).take(count).collect::<Vec<_>>(),
    );
    produce(&world, [exchange, routing_key], rate, count).await;
    print(name, delays.await.unwrap().split_off(if is_replay { 0 } else { count / 10 }), &relay);
    if is_replay {
        let rate = relay.metric("outbox_replayed_total").await / started.elapsed().as_secs_f64();
        println!("  {:26}{rate:.0} rows/s", "the replay itself");
    }
}

/// In milliseconds, if `produce` made this body.
pub fn delay_of(body: &str) -> Option<f64> {
    let inserted_at: f64 = body.strip_prefix('"')?.split(' ').next()?.parse().ok()?;
    Some((SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as f64 - inserted_at) / 1e3)
}

pub fn print(name: &str, mut delays: Vec<f64>, relay: &Process) {
    delays.sort_by(f64::total_cmp);
    let [median, tail] = [50, 99].map(|percent| delays[delays.len() * percent / 100]);
    println!("  {name:26}p50 {median:.1} ms  p99 {tail:.1} ms  {:.0} MB", relay.peak_megabytes());
}

/// Above 1,000 rows a second each transaction has several rows.
pub async fn produce(world: &World, [exchange, routing_key]: [&str; 2], rate: usize, count: usize) {
    let mut producer = world.session("SELECT").await;
    let rows_each = rate.div_ceil(1000);
    let (mut random, mut due) = (fastrand::Rng::with_seed(1), Instant::now());
    for _ in 0..count / rows_each {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() * rows_each as f64 / rate as f64);
        // tokio's timers would round each pause up to a millisecond.
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        sqlx::query(INSERT)
            .bind(rows_each as i32)
            .bind(exchange)
            .bind(routing_key)
            .execute(&mut producer)
            .await
            .unwrap();
    }
}
