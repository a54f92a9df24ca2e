//! Promise 6: the table is the truth.

use crate::support::{Proxy, Server, World, eventually, variable};

/// Of the rows with these payloads, 2 goes, 3 becomes 33, 4 is put off, and 5 stays.
async fn change_rows(world: &World) {
    world
        .sql(
            "DELETE FROM outbox.messages WHERE payload::text = '2';
             UPDATE outbox.messages SET payload = '33' WHERE payload::text = '3';
             UPDATE outbox.messages SET available_at = now() + interval '1 day', ordering_key = NULL WHERE payload::text = '4'",
        )
        .await;
    world.let_pass(1.0).await;
}

async fn assert_changes_were_seen(world: &World) {
    world.unpublished_becomes(1).await;
    let mut received = world.received().await;
    received.retain(|&number| number > 1);
    received.sort_unstable();
    assert_eq!((received, world.states().await), (vec![5, 33], vec!["scheduled".to_owned()]));
}

#[tokio::test]
async fn rows_that_change_while_the_broker_is_down_are_not_sent_as_they_were() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    proxy.go_down();
    world.insert_many(1, 5, 0).await;
    let relay = world.set("AMQP_URL", &proxy.url).set("relay.sweep_interval", "1h").relay();
    relay.metric_reaches("outbox_oldest_pending_age_seconds", 1.0).await;
    change_rows(&world).await;
    proxy.come_up();
    assert_changes_were_seen(&world).await;
}

#[tokio::test]
async fn rows_that_change_while_the_broker_is_blocked_are_not_sent_as_they_were() {
    let broker = Server::started("rabbitmq", "").await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    let relay = world.set("relay.sweep_interval", "1h").relay();
    world.insert("ok", "", 0).await;
    world.unpublished_becomes(0).await;
    broker.control(&["set_vm_memory_high_watermark", "0.0001"]).await;
    world.command(&["doctor"]).await.failed_with(1, "blocking publishers");
    world.let_pass(1.0).await;
    world.insert_many(1, 5, 0).await;
    relay.metric_becomes("outbox_broker_blocked", 1.0).await;
    change_rows(&world).await;
    broker.control(&["set_vm_memory_high_watermark", "0.6"]).await;
    assert_changes_were_seen(&world).await;
}

#[tokio::test]
async fn rows_that_change_while_they_wait_behind_their_key_are_not_sent_as_they_were() {
    let mut world = World::new().await;
    let relay = world.set("relay.sweep_interval", "1h").relay().active().await;
    world.set_silent("inbox", true).await;
    world.insert_many(1, 5, 1).await;
    relay.metric_becomes("outbox_unconfirmed", 1.0).await;
    change_rows(&world).await;
    world.set_silent("inbox", false).await;
    assert_changes_were_seen(&world).await;
}

#[tokio::test]
async fn a_row_edited_on_its_way_goes_again_and_one_that_was_only_touched_does_not() {
    let world = World::new().await;
    world.sql("ALTER TABLE outbox.messages ADD COLUMN note text").await;
    let relay = world.relay().active().await;
    world.set_silent("inbox", true).await;
    world.insert_many(1, 2, 0).await;
    relay.metric_reaches("outbox_unconfirmed", 1.0).await;
    world.sql("UPDATE outbox.messages SET payload = '11' WHERE id = 1; UPDATE outbox.messages SET note = 'seen' WHERE id = 2").await;
    world.set_silent("inbox", false).await;
    world.unpublished_becomes(0).await;
    let mut received = world.received().await;
    received.sort_unstable();
    assert_eq!(received, [1, 2, 11]);
}

#[tokio::test]
async fn cancelling_a_scheduled_head_or_moving_it_earlier_needs_no_sweep() {
    for is_adopted in [false, true] {
        let mut world = World::new().await;
        if is_adopted {
            world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz, available_at timestamptz)").await;
            world.set("table.columns.available_at", "available_at").adopt_events("sent_at = now()").await;
        }
        let (table, columns) = match is_adopted {
            true => ("events", "(topic, aggregate, body, available_at) SELECT 'ok'"),
            false => ("outbox.messages", "(routing_key, ordering_key, payload, available_at) SELECT 'inbox'"),
        };
        let rows = "CASE WHEN n < 5 THEN (n + 1) / 2 END, to_json(n), CASE n % 2 WHEN 1 THEN now() + interval '1 day' END FROM generate_series(1, 6) n";
        world.sql(&format!("INSERT INTO {table} {columns}, {rows}")).await;
        let relay = world.set("relay.sweep_interval", "1h").relay();
        relay.metric_becomes("outbox_published_total", 1.0).await;

        // The service's role may not even see the relay's schema.
        world
            .sql(&format!(
                "CREATE ROLE {0}; GRANT ALL ON {table} TO {0}; GRANT USAGE ON SCHEMA outbox TO {0}",
                world.name
            ))
            .await;
        if is_adopted {
            world.sql(&format!("REVOKE USAGE ON SCHEMA outbox FROM {}", world.name)).await;
        }
        let payload = if is_adopted { "body" } else { "payload" };
        world
            .sql(&format!(
                "SET LOCAL ROLE {}; DELETE FROM {table} WHERE {payload}::text = '1';
                 UPDATE {table} SET available_at = now() WHERE {payload}::text IN ('3', '5')",
                world.name
            ))
            .await;
        let took = relay.metric_becomes("outbox_published_total", 5.0).await;
        assert!(took.as_secs() < 10, "{took:?}");
        let received = world.received().await;
        assert_eq!(received.iter().filter(|number| [3, 4].contains(number)).collect::<Vec<_>>(), [&3, &4]);
        assert_eq!(received.iter().sum::<i64>(), 2 + 3 + 4 + 5 + 6);
    }
}

#[tokio::test]
async fn a_row_is_discarded_or_delivered_and_never_both() {
    let mut world = World::new().await;
    world.insert_routed("'later'", 1, 400, 0).await;
    world.set("retry.max_attempts", 1).relay_all().await.failed_with(1, "400 rows failed");
    world.bind("inbox", "events", "later").await;
    let relay = world.relay().active().await;
    // The discard has chosen its rows, and waits to write them down, when the retry starts.
    let lock = world.session("BEGIN; LOCK outbox.discarded").await;
    let mut discard = world.spawn(&["failed", "discard", "--all", "--yes"]);
    world
        .number_becomes(
            "SELECT count(*) FROM pg_locks WHERE relation = 'outbox.discarded'::regclass AND NOT granted",
            1,
        )
        .await;
    world.set_silent("inbox", true).await;
    world.command(&["failed", "retry", "--all"]).await.succeeded();
    relay.metric_reaches("outbox_unconfirmed", 1.0).await;
    drop(lock);
    let discard = discard.finish().await;
    world.set_silent("inbox", false).await;

    eventually("nothing is on its way", async || relay.metric("outbox_unconfirmed").await == 0.0).await;
    let discarded = world.texts("SELECT original ->> 'payload' FROM outbox.discarded").await;
    let received = world.received().await;
    assert!(!received.is_empty() && !received.iter().any(|number| discarded.contains(&number.to_string())));
    discard.failed_with(1, "not discarded");
}
