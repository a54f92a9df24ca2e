//! `cancel` and `erase`.

use serde_json::json;

use crate::support::World;

/// The tables of the relay's schema, and `events`, that have this text anywhere.
async fn tables_with(world: &World, text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for table in world
        .texts(
            "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname IN ('outbox', 'public') ORDER BY 1",
        )
        .await
    {
        if world.number(&format!("SELECT count(*) FROM {table} t WHERE t::text LIKE '%{text}%'")).await > 0 {
            found.push(table);
        }
    }
    found
}

#[tokio::test]
async fn erase_leaves_no_trace_and_sends_none_of_the_rows_that_it_releases() {
    let mut world = World::new().await;
    world
        .sql(
            r#"INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload, published_at) VALUES
               ('ann', 'ok', 'ann/1', '1', now()), ('events', 'ok', 'bob/1', '2', now()),
               ('events', 'to.ann', 'ann/2', '"\u0000"', NULL), ('events', 'to.ann', 'ann/3', '4', NULL);
               INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
               SELECT 'events', 'ok', 'ann/3', '5' FROM generate_series(1, 9000)"#,
        )
        .await;
    world.run("replay --key ann/1").await.succeeded();
    world.set("retry.initial_backoff", "1h").relay_all().await.failed_with(1, "replay");
    world.run("failed discard 3 --yes").await.succeeded();
    let everywhere = ["outbox.discarded", "outbox.failures", "outbox.messages", "outbox.replays"];
    assert_eq!(tables_with(&world, "ann").await, everywhere);

    let relay = world.relay().active().await;
    world.run("erase --key-prefix ann/").await.failed_with(2, "--yes");
    world.run("erase --key-prefix  --yes").await.failed_with(2, "--key-prefix");
    let expected = |dry_run| json!({ "erased": 9002, "unpublished": 9001, "discarded": 1, "dry_run": dry_run });
    assert_eq!(world.run("erase --key-prefix ann/ --dry-run --json").await.succeeded().json(), expected(true));
    assert_eq!(tables_with(&world, "ann").await, everywhere);
    let mut locking = world.session("BEGIN; SELECT FROM outbox.messages WHERE id = 4500 FOR UPDATE").await;
    let mut erasing = world.spawn(&["erase", "--key-prefix", "ann/", "--yes", "--json"]);
    world.number_becomes("SELECT count(*) FROM outbox.messages", 5003).await;
    assert_eq!(world.states().await[0], "retrying");
    sqlx::raw_sql("COMMIT").execute(&mut locking).await.unwrap();
    assert_eq!(erasing.finish().await.succeeded().json(), expected(false));
    assert_eq!(tables_with(&world, "ann").await, [""; 0]);
    assert_eq!(world.number("SELECT count(*) FROM outbox.replay_rows").await, 0);

    world.insert("ok", "ann/3", 6).await;
    relay.metric_becomes("outbox_published_total", 1.0).await;
    assert_eq!((world.received().await, tables_with(&world, "bob").await.len()), (vec![6], 1));
}

#[tokio::test]
async fn erase_finds_a_row_again_that_moved_and_an_adopted_tables_history() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz)").await;
    world.sql("INSERT INTO events VALUES ('a', 'ok', 'ann', '1', now()), ('b', 'unbound', 'ann', '2', NULL), ('c', 'ok', 'bob', '3', NULL)").await;
    world.adopt_events("sent_at = now()").await;
    world.set("retry.max_attempts", 1).relay_all().await.failed_with(1, "1 row failed");
    world.run("failed discard --all --yes").await.succeeded();

    let mut editing = world.session("BEGIN; UPDATE events SET body = '11' WHERE id = 'a'").await;
    let mut erasing = world.spawn(&["erase", "--key", "ann", "--yes"]);
    world
        .number_becomes(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
            1,
        )
        .await;
    sqlx::raw_sql("COMMIT").execute(&mut editing).await.unwrap();
    assert!(erasing.finish().await.succeeded().stdout.contains("2 rows"));
    assert_eq!(
        (tables_with(&world, "ann").await, world.texts("SELECT id FROM events").await),
        (vec![], vec!["c".into()])
    );
    assert_eq!(world.number("SELECT count(*) FROM outbox.failures").await, 0);
}

#[tokio::test]
async fn cancel_removes_only_unpublished_rows_and_releases_their_keys() {
    let world = crate::commands::troubled().await;
    let _relay = world.relay().active().await;
    world.run("cancel 1 2").await.failed_with(2, "--yes");
    assert_eq!(world.run("cancel 1 2 --dry-run --json").await.succeeded().json()["cancelled"], 1);
    assert_eq!(world.run("cancel 1 2 --yes --json").await.succeeded().json()["cancelled"], 1);
    world.unpublished_becomes(3).await;
    assert_eq!((world.received().await, world.number("SELECT min(id) FROM outbox.messages").await), (vec![3, 4], 1));
}

#[tokio::test]
async fn erase_takes_the_error_of_a_row_that_was_cancelled_before() {
    let world = World::new().await;
    world.insert("to.ann", "ann", 1).await;
    world.relay_all().await.failed_with(1, "1 row failed");
    world.sql("SELECT outbox.cancel(message_id) FROM outbox.messages").await;
    world.run("erase --key ann --yes").await.succeeded();
    assert_eq!(tables_with(&world, "ann").await, [""; 0]);
}
