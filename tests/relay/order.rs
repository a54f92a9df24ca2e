//! Promise 3: order per key.

use crate::support::{Proxy, World, assert_first_deliveries_in_order, eventually, numbers};

#[tokio::test]
async fn a_failing_row_holds_its_key_and_no_other() {
    let mut world = World::new().await;
    world.insert("ok", "a", 0).await;
    world.insert("later", "a", 1).await;
    world.insert("ok", "a", 2).await;
    world.insert("ok", "b", 3).await;
    let relay = world.retry_quickly().relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"returned\"}", 3.0).await;
    assert_eq!(world.states().await, ["retrying", "held"]);
    assert_eq!(world.received().await.iter().sum::<i64>(), 3);

    world.bind("inbox", "events", "later").await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await, [1, 2]);
}

#[tokio::test]
async fn a_thousand_rows_of_one_key_go_in_order_without_waiting_for_polls() {
    let mut world = World::new().await;
    world.insert_many(1, 1000, 1).await;
    world.set("relay.poll_interval", "1h").relay_all().await.succeeded();
    assert_eq!(world.received().await, Vec::from_iter(1..=1000));
}

#[tokio::test]
async fn a_row_that_commits_behind_the_reader_is_not_overtaken() {
    let mut world = World::new().await;
    let _relay = world.set("relay.sweep_interval", "1h").relay().active().await;
    // The longer rounds outlast several censuses, so the gap lies dormant when it fills.
    for (round, others) in [1, 1, 3000, 1, 10_000].into_iter().enumerate() {
        let mut late = world.session(&format!("BEGIN; {}", World::insertion("ok", "a", -1))).await;
        world.insert_many(1, others, 2).await;
        world.unpublished_becomes(0).await;
        let commit_and_follow = format!("COMMIT; {}", World::insertion("ok", "a", -2));
        sqlx::raw_sql(sqlx::AssertSqlSafe(commit_and_follow)).execute(&mut late).await.unwrap();
        world.unpublished_becomes(0).await;
        assert_eq!(world.received().await[others as usize..], [-1, -2], "round {round}");
    }
}

#[tokio::test]
async fn a_scheduled_row_goes_at_its_time_and_holds_its_key_until_then() {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, available_at, payload) VALUES
             ('events', 'ok', 'a', now() + interval '3 s', '1'), ('events', 'ok', 'a', NULL, '2'),
             ('events', 'ok', 'b', '-infinity', '3'), ('events', 'ok', 'c', 'infinity', '4')",
        )
        .await;
    assert_eq!(world.states().await, ["scheduled", "held", "pending", "scheduled"]);
    let _relay = world.set("relay.sweep_interval", "1h").relay();
    world.unpublished_becomes(1).await;
    assert_eq!(world.received().await, [3, 1, 2]);
    assert_eq!(world.number("SELECT count(*) FROM outbox.messages WHERE published_at < available_at").await, 0);
}

#[tokio::test]
async fn order_holds_while_a_full_queue_refuses_some_rows() {
    let mut world = World::new().await;
    world.unbind("inbox", "events", "ok.#").await;
    world.limited_queue("small", 7, "ok").await;
    world.insert_many(1, 120, 4).await;
    let relay = world.retry_quickly().relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"nacked\"}", 4.0).await;
    world.unpublished_becomes(113).await;

    let mut received = Vec::new();
    eventually("every row has arrived", async || {
        while let Some(got) = world.channel.basic_get("small".into(), Default::default()).await.unwrap() {
            got.delivery.ack(Default::default()).await.unwrap();
            received.extend(numbers(&[got.delivery]));
        }
        received.len() >= 120
    })
    .await;
    assert_first_deliveries_in_order(&received, 120, 4);
}

#[tokio::test]
async fn a_million_held_rows_take_no_memory_and_delay_no_other_key() {
    let world = World::new().await;
    world.insert(&"x".repeat(256), "0", 0).await;
    world.insert_many(1, 1_000_000, 1).await;
    world.insert("ok", "free", -1).await;
    let relay = world.relay();
    relay.metric_becomes("outbox_published_total", 1.0).await;
    world.insert("ok", "0", 1_000_001).await;
    world.insert("ok", "free", -2).await;
    relay.metric_becomes("outbox_published_total", 2.0).await;
    assert_eq!(world.received().await, [-1, -2]);
    assert!(relay.peak_megabytes() < 48.0, "{} MB", relay.peak_megabytes());
}

#[tokio::test]
async fn a_pipelined_key_fills_the_window_and_keeps_its_order_through_cuts_and_a_crash() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    world.insert_many(1, 30_000, 1).await;
    let mut relay = world.set("AMQP_URL", &proxy.url).set("relay.ordering", "Pipelined").relay();
    for published in [1000.0, 6000.0] {
        relay.metric_reaches("outbox_published_total", published).await;
        proxy.freeze();
        relay.metric_becomes("outbox_unconfirmed", 1024.0).await;
        proxy.cut();
    }
    relay.metric_reaches("outbox_published_total", 15_000.0).await;
    relay.kill();
    world.relay_all().await.succeeded();
    assert_first_deliveries_in_order(&world.received().await, 30_000, 1);
}

#[tokio::test]
async fn an_id_that_is_drawn_well_before_its_insert_is_not_overtaken() {
    let mut world = World::new().await;
    let _relay = world.set("relay.sweep_interval", "1h").relay().active().await;
    // The first draw from a sequence is logged, and so gives its transaction an xid. The second is not.
    world.insert("ok", "", 0).await;
    let mut slow = world.session("BEGIN; SELECT nextval('outbox.messages_id_seq')").await;
    world.insert_many(1, 3000, 1).await;
    world.unpublished_becomes(0).await;
    let insert =
        "INSERT INTO outbox.messages (id, exchange, routing_key, ordering_key, payload) OVERRIDING SYSTEM VALUE
                  VALUES (2, 'events', 'ok', 'a', '-1'); COMMIT";
    sqlx::raw_sql(insert).execute(&mut slow).await.unwrap();
    world.insert("ok", "a", -2).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await[3001..], [-1, -2]);
}

#[tokio::test]
async fn a_session_that_only_holds_the_sequence_cannot_stop_the_scan() {
    let world = World::new().await;
    world.insert_many(1, 20_000, 0).await;
    world.sql("DELETE FROM outbox.messages WHERE id % 2 = 0").await;
    let _idle = world.session("BEGIN; SELECT last_value FROM pg_sequences").await;
    world.relay_all().await.succeeded();
    assert_eq!(world.unpublished().await, 0);
}

#[tokio::test]
async fn new_rows_and_commands_do_not_wait_for_a_walk_past_held_and_scheduled_rows() {
    let mut world = World::new().await;
    world.insert("typo", "corrected", -3).await;
    world.insert(&"x".repeat(256), "0", 0).await;
    let hindrance = "INSERT INTO outbox.messages (routing_key, ordering_key, available_at, payload)
        SELECT 'inbox', n * (n % 2), CASE n % 2 WHEN 1 THEN now() + interval '1 day' END, '0' FROM generate_series(1, 400000) n";
    world.sql(hindrance).await;
    world.insert("ok", "old", -1).await;
    world.insert_many(1, 100, 1).await;
    world.insert("ok", "new", -2).await;
    let relay = world.set("retry.initial_backoff", "1h").set("relay.sweep_interval", "1h").relay();
    relay.metric_becomes("outbox_published_total", 2.0).await;
    assert_eq!(world.received().await, [-2, -1]);

    // A relay that walked the table again would come upon this row, which nothing tells it of.
    world.sql("UPDATE outbox.messages SET published_at = NULL WHERE ordering_key = 'old'").await;
    world.command(&["failed", "retry", "1", "--set-routing-key", "ok"]).await.succeeded();
    relay.metric_becomes("outbox_published_total", 3.0).await;
    world.insert("ok", "old too", -4).await;
    relay.metric_reaches("outbox_published_total", 4.0).await;
    assert_eq!(world.received().await, [-3, -4]);
}
