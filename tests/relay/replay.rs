//! Replays: jobs that send published rows again.

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::support::{World, assert_first_deliveries_in_order, eventually, numbers};

async fn with_history(rows: i64, keys: i64) -> World {
    let world = World::new().await;
    world.insert_many(1, rows, keys).await;
    world.sql("UPDATE outbox.messages SET published_at = now()").await;
    world
}

async fn first_replay(world: &World) -> Value {
    world.run("replay list --json").await.succeeded().json()[0].take()
}

async fn replay_ends(world: &World) {
    world.number_becomes("SELECT count(*) FROM outbox.replays WHERE ended_at IS NULL", 0).await;
}

#[tokio::test]
async fn replay_sends_the_chosen_rows_again_with_their_ids() {
    let mut world = World::new().await;
    world.insert_many(1, 6000, 1000).await;
    let _relay = world.set("relay.sweep_interval", "1h").relay();
    world.unpublished_becomes(0).await;
    let first = world.drain("inbox").await;
    world.sql("UPDATE outbox.messages SET published_at = '2020-01-01Z' WHERE id = 9").await;
    world.run("replay").await.failed_with(2, "--since");
    assert_eq!(world.run("replay --since 1h --dry-run --json").await.json()["replayed"], 5999);

    for (filter, expected) in [
        ("--key 7 --from-id 2000", &[2007, 3007, 4007, 5007][..]),
        ("--until 2021-01-01T00:00:00Z", &[9]),
        ("--key-prefix 99 --exchange events --to-id 991", &[99, 990, 991]),
        ("--routing-key ok --to-id 1", &[1]),
    ] {
        world.run(&format!("replay --wait {filter}")).await.succeeded();
        let again = world.drain("inbox").await;
        assert_eq!(numbers(&again), expected);
        let original = first.iter().find(|delivery| delivery.data == again[0].data).unwrap();
        assert_eq!(again[0].properties.message_id(), original.properties.message_id());
    }
    assert_eq!(world.number("SELECT id FROM outbox.messages WHERE published_at = '2020-01-01Z'").await, 9);
}

#[tokio::test]
async fn a_replay_to_one_queue_reaches_no_other_and_waits_for_it_to_exist() {
    let mut world = with_history(3, 1).await;
    world.sql(r#"UPDATE outbox.messages SET headers = '{"CC": ["inbox"], "own": 1}'"#).await;
    world.run("replay --all --to-queue audit").await.succeeded();
    world.retry_quickly().relay_all().await.failed_with(1, "NO_ROUTE");
    world.run("doctor").await.failed_with(1, "replay stop 1");

    world.queue("audit", "quorum", &[]).await;
    world.relay_all().await.succeeded();
    let again = world.drain("audit").await;
    assert_eq!((numbers(&again), world.received().await), (vec![1, 2, 3], vec![]));
    let headers = again[0].properties.headers().as_ref().unwrap().inner();
    assert_eq!(
        Vec::from_iter(headers.keys().map(|name| name.as_str())),
        ["own", "x-ordering-key", "x-original-exchange", "x-original-routing-key"]
    );
    assert_eq!(headers["x-original-routing-key"], AMQPValue::LongString("ok".into()));
    let replay = first_replay(&world).await;
    assert_eq!((&replay["state"], &replay["sent"], &replay["last_error"]), (&json!("done"), &json!(3), &Value::Null));
}

#[tokio::test]
async fn a_replay_lets_live_rows_pass_and_keeps_its_order_through_a_stop_a_pause_and_a_kill() {
    let world = with_history(40_000, 100).await;
    world.run("replay --all").await.succeeded();
    let mut relay = world.relay();
    relay.metric_reaches("outbox_replayed_total", 1000.0).await;
    world.insert("ok", "7", 0).await;
    world.unpublished_becomes(0).await;
    relay.stop().await.succeeded();
    let mut received = world.received().await;
    received.retain(|&number| number != 0);
    assert!(received.len() < 40_000, "the live row waited for the replay");
    assert_eq!(first_replay(&world).await["sent"], received.len());

    let mut relay = world.relay();
    relay.metric_reaches("outbox_replayed_total", 1000.0).await;
    world.run("pause").await.succeeded();
    received.extend(world.received().await);
    assert_eq!(world.status().await["replays"][0]["sent"], received.len());
    world.run("resume").await.succeeded();
    eventually("it goes on", async || world.depth("inbox").await > 0).await;
    relay.kill();
    world.relay_all().await.succeeded();
    received.extend(world.received().await);
    assert_first_deliveries_in_order(&received, 40_000, 100);
    assert!(received.len() <= 40_000 + 512, "{}", received.len());
}

#[tokio::test]
async fn a_row_that_cannot_go_holds_only_its_key_and_retention_keeps_what_is_owed() {
    let mut world = with_history(3000, 10).await;
    world.sql("UPDATE outbox.messages SET routing_key = 'unbound' WHERE id = 13").await;
    world.run("replay --to-id 2000").await.succeeded();
    world.sql("DELETE FROM outbox.messages WHERE id = 2000; UPDATE outbox.messages SET message_id = 'another' WHERE id = 1999").await;
    let relay = world.retry_quickly().set("retention.keep", "1ms").set("relay.sweep_interval", "100ms").relay();
    world.number_becomes("SELECT count(*) FROM outbox.messages", 199).await;
    relay.metric_becomes("outbox_replay_rows_left", 199.0).await;
    let received = world.received().await;
    assert_eq!((received.len(), received.iter().filter(|number| *number % 10 == 3).count()), (1799, 1));
    assert!(world.run("status").await.stdout.contains("row 13: returned"));

    assert_eq!(world.run("replay stop 1 --json").await.succeeded().json()["skipped"], 199);
    world.number_becomes("SELECT (SELECT count(*) FROM outbox.messages) + count(*) FROM outbox.replay_rows", 0).await;
    world.run("replay stop 1").await.failed_with(1, "stopped already");
    assert_eq!(world.depth("inbox").await, 0);
}

#[tokio::test]
async fn a_replay_into_a_queue_with_a_limit_goes_at_its_consumers_pace() {
    let mut world = with_history(3000, 50).await;
    world.limited_queue("small", 200, "none").await;
    world.run("replay --all --to-queue small").await.succeeded();
    let _relay = world.retry_quickly().relay();
    eventually("the queue is full", async || first_replay(&world).await["failed_id"].is_number()).await;
    let received = world.consume("small", 3000).await;
    assert_first_deliveries_in_order(&received, 3000, 50);
    replay_ends(&world).await;
}

#[tokio::test]
async fn many_bad_rows_on_one_route_do_not_keep_the_good_ones_waiting() {
    let world = with_history(60, 0).await;
    world.sql("UPDATE outbox.messages SET headers = '{\"CC\": [\"ok\"]}' WHERE id > 40; UPDATE outbox.messages SET routing_key = 'x'").await;
    world.run("replay --all").await.succeeded();
    world.relay_all().await.failed_with(1, "NO_ROUTE");
    assert_eq!(world.received().await.len(), 20);
}

#[tokio::test]
async fn an_operators_correction_of_an_adopted_row_holds_for_show_and_replay() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz)").await;
    world.adopt_events("sent_at = now()").await;
    world.sql(&format!("INSERT INTO events VALUES ('a', 'typo', 'k', '1'); CREATE ROLE {} LOGIN", world.name)).await;
    world.run(&format!("migrate --grants operator={}", world.name)).await.succeeded();
    let url = world.database_url.replace("postgres@", &format!("{}@", world.name));
    world.set("DATABASE_URL", url).relay_all().await.failed_with(1, "1 row failed");
    for command in
        ["failed retry --all --set-routing-key ok", "run --until-empty", "replay --routing-key ok", "run --until-empty"]
    {
        world.run(command).await.succeeded();
    }
    assert_eq!(world.received().await, [1, 1]);
    assert_eq!(world.run("show --key k --json").await.json()["rows"][0]["routing_key"], "ok");
    world.run("erase --key k --yes").await.succeeded();
    assert_eq!(world.number("SELECT count(*) FROM outbox.corrections").await, 0);
}
