//! `scripts/dev bench [WORK...]`: each workload beside its yardstick, in the same run.

mod commands;
mod drain;
mod inbox;
mod latency;
mod overhead;
mod producers;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/relay/support/mod.rs"]
mod support;
mod tenants;
mod yardsticks;

use drain::{Hindrance, TO_STREAM, Work, against_ceiling, against_plain};
use support::{World, variable};

const WORKLOADS: [(&str, &str); 24] = [
    ("drain", "250,000 rows beside the ceiling and the textbook loop (the default)"),
    ("stream", "a million rows into a listed stream, beside its ceiling; one key; the latency"),
    ("stream-shapes", "the same with large bodies, headers, a super stream, an adopted table, and a queue beside it"),
    ("inbox", "the intake beside the broker's delivery ceiling; from the INSERT to a worker's claim"),
    ("workers", "four workers that claim in batches"),
    ("claims", "a claim behind a million rows, and under an old snapshot"),
    ("keys", "no keys, distinct keys, skewed keys; a classic queue and a stream"),
    ("bodies", "4 KiB, 64 KiB and 1 MiB bodies; ten headers"),
    ("hot", "one key with a backlog, strict and pipelined, and the latency of the other keys"),
    ("hindered", "long round trips, old transactions, and held, failing, scheduled or waiting rows"),
    ("adopted", "an adopted table in both marking styles"),
    ("latency", "insert to consumer at 5, 500 and 10,000 rows a second"),
    ("hindered-latency", "the same at 500 rows a second, beside each hindrance"),
    ("large", "2.5 million pending and 10 million published rows, and the commands' times"),
    ("commands", "show, pause, replay, cancel and erase, on 250,000 and on ten million rows"),
    ("replay", "the latency of live rows during a replay of a million"),
    ("retention", "a drain while a million expired rows are deleted"),
    ("handover", "how soon a standby publishes after the owner stops, is killed or freezes"),
    ("behind", "how long a new row waits at a start and after a command, behind a million rows"),
    ("idle", "one idle relay, and fifty standbys"),
    ("tenants", "200 outboxes in one relay: a drain, the idle cost, a quiet one's latency, the commands"),
    ("tenants-2000", "the same with 2,000"),
    ("producers", "32 writers, and one that imports, with and without the wake-up trigger"),
    ("all", "all of these"),
];

#[tokio::main]
async fn main() {
    let mut chosen: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if chosen.is_empty() {
        chosen.push("drain".into());
    } else if chosen == ["all"] {
        chosen = WORKLOADS[..WORKLOADS.len() - 1].iter().map(|(name, _)| name.to_string()).collect();
    }
    for name in chosen {
        println!("\n{name}");
        run(&name).await;
    }
}

async fn run(name: &str) {
    let plain = Work::default();
    let short = Work { rows: 150_000, ..plain };
    let streamed = Work { destination: TO_STREAM, rows: 500_000, ..plain };
    match name {
        "drain" => {
            against_ceiling("256 B, 1,000 keys", plain).await;
            drain::textbook(plain).await;
        }
        "stream" => {
            against_ceiling("256 B, 1,000 keys", Work { rows: 1_000_000, ..streamed }).await;
            against_ceiling("one key", Work { key: "1", ..streamed }).await;
            latency::of_stream(500).await;
            latency::report("a queue, 500 rows/s", 500, None).await;
        }
        "stream-shapes" => {
            let mixed = "CASE n % 2 WHEN 0 THEN 'events' ELSE '' END, CASE n % 2 WHEN 0 THEN 'ok' ELSE 'stream' END";
            for (name, work) in [
                ("4 KiB", Work { bytes: 4 << 10, rows: 150_000, ..streamed }),
                ("64 KiB", Work { bytes: 64 << 10, rows: 15_000, ..streamed }),
                ("ten headers", Work { headers: 10, rows: 300_000, ..streamed }),
                ("four partitions", Work { destination: "'orders', 'paid'", ..streamed }),
                ("an adopted table", Work { adopted_mark: Some("sent_at = now()"), ..streamed }),
                ("half to a queue", Work { destination: mixed, rows: 300_000, ..streamed }),
            ] {
                against_ceiling(name, work).await;
            }
        }
        "inbox" => {
            inbox::intake("a classic queue", Work { queue: "classic", ..plain }).await;
            inbox::intake("a quorum queue", short).await;
            inbox::intake("64 KiB", Work { bytes: 64 << 10, rows: 5_000, ..plain }).await;
            inbox::end_to_end(500).await;
            latency::report("to a consumer, 500 rows/s", 500, None).await;
        }
        "workers" => inbox::workers().await,
        "claims" => inbox::claims().await,
        "keys" => {
            against_ceiling("no keys", Work { key: "NULL", ..short }).await;
            against_ceiling("every key different", Work { key: "n", ..short }).await;
            // The busiest of these 100,000 keys has 0.3% of the rows, and a quarter of them have half.
            against_ceiling("skewed keys", Work { key: "floor(100000 * random() ^ 2)", ..short }).await;
            against_ceiling("classic queue", Work { queue: "classic", ..plain }).await;
            against_ceiling("stream, over AMQP", Work { queue: "stream", ..plain }).await;
        }
        "bodies" => {
            against_ceiling("4 KiB", Work { bytes: 4 << 10, rows: 80_000, ..plain }).await;
            against_ceiling("64 KiB", Work { bytes: 64 << 10, rows: 8_000, ..plain }).await;
            against_ceiling("1 MiB", Work { bytes: 1 << 20, rows: 500, ..plain }).await;
            against_ceiling("ten headers", Work { headers: 10, ..short }).await;
        }
        "hot" => {
            against_ceiling("one key, strict", Work { key: "1", rows: 6_000, window: 1, ..plain }).await;
            against_ceiling("one key, pipelined", Work { key: "1", rows: 300_000, ordering: "pipelined", ..plain })
                .await;
            latency::report(Hindrance::HotKey.name(), 500, Some(Hindrance::HotKey)).await;
        }
        "hindered" => {
            against_plain(
                short,
                &Hindrance::ALL.map(|hindrance| (hindrance.name(), Work { hindrance: Some(hindrance), ..short })),
            )
            .await
        }
        "adopted" => {
            let marked_by = |mark| Work { adopted_mark: Some(mark), ..plain };
            against_plain(
                plain,
                &[("marked by UPDATE", marked_by("sent_at = now()")), ("marked by DELETE", marked_by("delete"))],
            )
            .await;
        }
        "latency" => {
            for rate in [5, 500, 10_000] {
                latency::report(&format!("{rate} rows/s"), rate, None).await;
            }
        }
        "hindered-latency" => {
            for hindrance in Hindrance::ALL.into_iter().skip(1) {
                latency::report(hindrance.name(), 500, Some(hindrance)).await;
            }
        }
        "large" => overhead::large_table().await,
        "commands" => commands::report().await,
        "replay" => latency::report(Hindrance::Replay.name(), 500, Some(Hindrance::Replay)).await,
        "retention" => overhead::retention().await,
        "handover" => overhead::handover().await,
        "behind" => overhead::behind_a_million().await,
        "idle" => overhead::idle().await,
        "tenants" => tenants::report(200).await,
        "tenants-2000" => tenants::report(2000).await,
        "producers" => producers::report().await,
        _ => WORKLOADS.iter().for_each(|(name, what)| println!("  {name:18}{what}")),
    }
}

/// A new database, and the queue `inbox` made anew as this kind.
async fn fresh_world(queue: &str) -> World {
    let world = World::on(&variable("DATABASE_URL"), Some(&variable("AMQP_URL"))).await;
    for old in world
        .texts("SELECT datname FROM pg_database WHERE datname LIKE 'test_%' AND datname <> current_database()")
        .await
    {
        world.sql(&format!("DROP DATABASE {old} WITH (FORCE)")).await;
    }
    world.command(&["migrate"]).await.succeeded();
    world.exchange("events", false, &[]).await;
    fresh_queue(&world, queue).await;
    world
}

async fn fresh_queue(world: &World, kind: &str) {
    world.channel.queue_delete("inbox".into(), Default::default()).await.unwrap();
    world.queue("inbox", kind, &[]).await;
    world.bind("inbox", "events", "ok").await;
}

/// The CPU time of each backend that serves a relay, by its process id.
async fn backends_cpu_seconds(world: &World) -> std::collections::HashMap<String, f64> {
    let pids = world.texts("SELECT pid FROM pg_stat_activity WHERE application_name = 'outbox-relay'").await;
    pids.into_iter().map(|pid| (pid.clone(), support::cpu_seconds(pid.parse().unwrap()))).collect()
}

async fn postgres_cpu_seconds(world: &World) -> f64 {
    backends_cpu_seconds(world).await.values().sum()
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// How often each measurement is made; the median is reported.
fn rounds() -> usize {
    std::env::var("BENCH_ROUNDS").map_or(3, |rounds| rounds.parse().expect("BENCH_ROUNDS is a number"))
}
