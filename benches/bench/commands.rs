//! How long the operator's commands take, on a small table and a large one.

use std::time::Duration;

use crate::{
    fresh_world,
    overhead::timed,
    support::{World, eventually},
};

/// Published rows of 256 bytes. Each ten in a row share a key.
pub async fn add_history(world: &World, rows: usize) {
    world
        .sql(&format!(
            "INSERT INTO outbox.messages (message_id, exchange, routing_key, ordering_key, payload, published_at)
             SELECT 'm' || n, 'events', 'ok', 'order-' || n / 10, to_json(repeat('x', 254)), now() FROM generate_series(1, {rows}) n"
        ))
        .await;
    world.sql("VACUUM ANALYZE outbox.messages").await;
    world.sql("CHECKPOINT").await;
}

pub async fn report() {
    for rows in [250_000, 10_000_000] {
        println!("  {rows} rows");
        let world = fresh_world("quorum").await;
        add_history(&world, rows).await;
        let relay = world.relay().active().await;
        let recent = rows - 1000;
        let searches = [
            format!("show --key order-{}", recent / 10),
            format!("show --message-id m{recent}"),
            "show --key order-7".into(),
            "replay --key order-7".into(),
        ];
        let others = ["status", "pause", "resume", "show 7", "replay --all --dry-run", "cancel --key order-7 --yes"];
        time(&world, others.map(String::from).iter().chain(&searches)).await;
        time(&world, &["erase --key order-8 --yes".into(), "erase --key-prefix order-12 --yes".into()]).await;
        time(&world, &[format!("replay --from-id {}", rows - 200_000), "replay stop 2".into()]).await;
        eventually("the relay has stopped", async || relay.metric("outbox_unconfirmed").await == 0.0).await;
        time_cancel(&world).await;
        time(&world, ["migrate --index key message-id".into()].iter().chain(&searches)).await;
        time(&world, &["erase --key order-9 --yes".into()]).await;
        time_cancel(&world).await;
    }
}

async fn time(world: &World, commands: impl IntoIterator<Item = &String>) {
    for command in commands {
        let arguments: Vec<_> = command.split(' ').collect();
        let mut process = world.prepare(env!("CARGO_BIN_EXE_outbox-relay"), &arguments);
        let (output, took) = timed(async { process.output().unwrap() }).await;
        assert!(output.status.success(), "{output:?}");
        print(command, took);
    }
}

async fn time_cancel(world: &World) {
    world
        .sql(
            "INSERT INTO outbox.messages (message_id, routing_key, available_at, payload)
             SELECT 'r' || n, 'ok', now() + interval '1 day', '0' FROM generate_series(1, 100000) n",
        )
        .await;
    world.sql("SELECT outbox.cancel('r1')").await;
    print("outbox.cancel(), 100,000 scheduled", timed(world.sql("SELECT outbox.cancel('r2')")).await.1);
    world.sql("DELETE FROM outbox.messages WHERE published_at IS NULL").await;
}

fn print(what: &str, took: Duration) {
    println!("    {what:40}{:7} ms", took.as_millis());
}
