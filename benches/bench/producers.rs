//! What the wake-up trigger costs the producers, with a relay at work beside them.

use std::process::Command;

use crate::{
    fresh_world, median,
    overhead::timed,
    rounds,
    support::{Process, World, variable},
};

const INSERT: &str = "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
                      SELECT 'events', 'ok', gen_random_uuid(), to_json(repeat('x', 254))";

pub async fn report() {
    for (commit_ms, pause_ms) in [(0, 0), (10, 0), (10, 10), (40, 0), (40, 40), (100, 0), (100, 100)] {
        // Fast commits are bound by the cores, and so are the noisiest.
        let pairs = rounds() * if commit_ms == 0 { 4 } else { 1 };
        let [with, share] = compare(pairs, async |world| writer_rate(world, commit_ms, pause_ms).await).await;
        let name = format!("{commit_ms} ms commits, {}", if pause_ms == 0 { "in step" } else { "apart" });
        println!("  {name:26}{with:7.0} tx/s  {share:.2} of the rate with the trigger disabled");
    }
    for (name, sql) in [
        ("one INSERT of 100,000", format!("{INSERT} FROM generate_series(1, 100000)")),
        ("10,000 INSERTs in one", format!("DO $$ BEGIN FOR i IN 1..10000 LOOP {INSERT}; END LOOP; END $$")),
    ] {
        let [with, share] = compare(rounds() * 2, async |world| timed(world.sql(&sql)).await.1.as_secs_f64()).await;
        println!("  {name:26}{:7.0} ms    {share:.2} of the time with the trigger disabled", with * 1e3);
    }
}

/// The median figure with the trigger, and of its ratio to the figure without.
async fn compare(pairs: usize, measure: impl AsyncFn(&World) -> f64) -> [f64; 2] {
    let world = fresh_world("quorum").await;
    let mut runs = Vec::new();
    for pair in 0..pairs {
        let mut figures = [0.0; 2];
        for side in [pair % 2, 1 - pair % 2] {
            let switch = ["ENABLE", "DISABLE"][side];
            world
                .sql(&format!(
                    "TRUNCATE outbox.messages; ALTER TABLE outbox.messages {switch} TRIGGER outbox_wake_relay"
                ))
                .await;
            let mut relay = world.relay().active().await;
            figures[side] = measure(&world).await;
            relay.stop().await.succeeded();
        }
        runs.push(figures);
    }
    [median(runs.iter().map(|[with, _]| *with)), median(runs.iter().map(|[with, without]| with / without))]
}

/// 32 writers, each with a random pause of up to `pause_ms` between its transactions.
async fn writer_rate(world: &World, commit_ms: u32, pause_ms: u32) -> f64 {
    let pause =
        if pause_ms == 0 { String::new() } else { format!("\\set pause random(0, {pause_ms})\n\\sleep :pause ms\n") };
    let mut pgbench = Command::new(format!("{}/pgbench", variable("PG_BIN")));
    let (script, seconds) = (world.file("insert.sql", pause + INSERT), if commit_ms < 100 { "-T2" } else { "-T4" });
    pgbench.args(["-n", "-c32", seconds, "-Mprepared", "-f", &script, &world.database_url]);
    // commit_delay pauses a commit while it holds its locks, as a slow disk does.
    pgbench.env("PGOPTIONS", format!("-c commit_delay={} -c commit_siblings=0", commit_ms * 1000));
    let report = Process::spawn(&mut pgbench).finish().await.succeeded().stdout;
    report.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}
