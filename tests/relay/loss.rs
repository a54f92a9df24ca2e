//! Promise 1: a row is marked only after its own ack, with no return.

use std::{collections::BTreeSet, time::Duration};

use crate::support::{Proxy, Publish, ScriptedBroker, Server, World, eventually, numbers, variable};

const MARKED: &str = "SELECT payload FROM outbox.messages WHERE published_at IS NOT NULL ORDER BY id";

/// Relays the rows 1 to 6 to a broker that acks row 1, which proves the exchange, and lets the
/// script answer the other five together. Returns the marked rows.
async fn marked_after(script: fn(&mut crate::support::Peer, &[Publish])) -> Vec<String> {
    let mut unanswered = Vec::new();
    let broker = ScriptedBroker::start(move |peer, publish| {
        if publish.number == 1 {
            return peer.ack(&publish, false);
        }
        unanswered.push(publish);
        if unanswered.len() == 5 {
            unanswered.sort_by_key(|publish| publish.number);
            script(peer, &unanswered);
        }
    });
    let mut world = World::new().await;
    world.insert_many(1, 6, 0).await;
    world.set("AMQP_URL", &broker.url).set("retry.initial_backoff", "1h").relay_all().await;
    world.texts(MARKED).await
}

#[tokio::test]
async fn a_return_before_a_multiple_ack_fails_its_own_row_and_no_other() {
    let last_returned = marked_after(|peer, rows| {
        peer.give_back(&rows[4]);
        peer.ack(&rows[4], true);
    });
    assert_eq!(last_returned.await, ["1", "2", "3", "4", "5"]);

    let two_returned = marked_after(|peer, rows| {
        peer.give_back(&rows[1]);
        peer.give_back(&rows[3]);
        peer.ack(&rows[4], true);
    });
    assert_eq!(two_returned.await, ["1", "2", "4", "6"]);
}

#[tokio::test]
async fn a_row_whose_return_is_queued_behind_another_is_not_marked() {
    let marked = marked_after(|peer, rows| {
        peer.give_back(&rows[0]);
        peer.give_back(&rows[1]);
        peer.ack(&rows[1], false);
        // The relay must get to see this confirm on its own; nothing tells when it has.
        std::thread::sleep(Duration::from_millis(300));
        peer.ack(&rows[4], true);
    });
    assert_eq!(marked.await, ["1", "4", "5", "6"]);
}

#[tokio::test]
async fn acks_out_of_order_and_a_multiple_nack_mark_exactly_the_acked_rows() {
    let marked = marked_after(|peer, rows| {
        peer.ack(&rows[4], false);
        peer.ack(&rows[1], false);
        peer.nack(&rows[2], true);
        peer.ack(&rows[3], false);
    });
    assert_eq!(marked.await, ["1", "3", "5", "6"]);
}

#[tokio::test]
async fn among_many_unroutable_lookalikes_the_marked_rows_are_those_in_the_queue() {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, message_id, headers, payload)
             SELECT 'events', CASE n % 7 WHEN 0 THEN 'unbound' ELSE 'ok' END, n % 50,
                    CASE n % 3 WHEN 0 THEN jsonb_build_object('app_id', 'outbox-relay:' || n - 1) END, to_json(n)
             FROM generate_series(1, 70000) n",
        )
        .await;
    world.set("retry.initial_backoff", "1h").relay_all().await.failed_with(1, "10000 rows failed");

    let mut received = world.received().await;
    received.sort_unstable();
    assert_eq!(received.len(), 60_000);
    assert!(received.iter().map(i64::to_string).eq(world.texts(MARKED).await));
}

#[tokio::test]
async fn a_late_commit_is_sent_and_neither_it_nor_a_rollback_delays_others() {
    let mut world = World::new().await;
    let _relay = world.set("relay.sweep_interval", "1h").relay().active().await;
    let mut late = world.session(&format!("BEGIN; {}", World::insertion("ok", "a", 1))).await;
    world.sql(&format!("BEGIN; {}; ROLLBACK", World::insertion("ok", "c", 99))).await;
    world.insert("ok", "b", 2).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await, [2]);

    sqlx::raw_sql("COMMIT").execute(&mut late).await.unwrap();
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await, [1]);
}

#[tokio::test]
async fn rows_wait_unpublished_for_their_binding_and_then_arrive() {
    let mut world = World::new().await;
    world.insert("later", "a", 1).await;
    world.insert("later", "", 2).await;
    let relay = world.retry_quickly().relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"returned\"}", 20.0).await;
    assert_eq!(world.states().await, ["retrying", "retrying"]);

    world.bind("inbox", "events", "later").await;
    world.unpublished_becomes(0).await;
    assert_eq!(BTreeSet::from_iter(world.received().await), [1, 2].into());
    assert_eq!(world.number("SELECT count(*) FROM outbox.failures").await, 0);
}

#[tokio::test]
async fn publishes_that_a_link_swallows_are_marked_only_once_resent() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    let relay = world.set("AMQP_URL", &proxy.url).relay();
    world.insert("ok", "", 0).await;
    world.unpublished_becomes(0).await;

    proxy.freeze();
    world.insert_many(1, 100, 0).await;
    relay.metric_becomes("outbox_unconfirmed", 100.0).await;
    eventually("the publishes are swallowed", async || proxy.swallowed_bytes() > 100 * 100).await;
    assert_eq!(world.unpublished().await, 100);

    proxy.cut();
    world.unpublished_becomes(0).await;
    assert_eq!(BTreeSet::from_iter(world.received().await), (0..=100).collect());
}

#[tokio::test]
async fn every_marked_row_survives_a_killed_broker_and_a_restarted_one() {
    let mut broker = Server::started("rabbitmq", "").await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    world.queue("classic", "classic", &[]).await;
    world.bind("classic", "events", "ok").await;
    let relay = world.relay();
    // The clean restart comes first: RabbitMQ loses a quorum queue that is seconds old when killed.
    for (queue, first) in [("classic", 1), ("inbox", 20_001)] {
        world.insert_many(first, first + 19_999, 100).await;
        relay.metric_reaches("outbox_published_total", first as f64 + 1000.0).await;
        if queue == "classic" {
            broker.stop().await
        } else {
            broker.crash()
        }
        broker.start().await;
        world.unpublished_becomes(0).await;
        world.reconnect(&broker.url()).await;
        assert_eq!(BTreeSet::from_iter(numbers(&world.drain(queue).await)), (1..first + 20_000).collect());
    }
}

#[tokio::test]
async fn an_outage_is_charged_to_no_row() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    let relay = world.retry_quickly().set("retry.max_attempts", 3).set("AMQP_URL", &proxy.url).relay().active().await;
    proxy.freeze();
    world.insert_many(1, 50, 5).await;
    relay.metric_reaches("outbox_unconfirmed", 1.0).await;
    proxy.go_down();
    // Seven reconnects take longer than twenty of the rows' backoffs.
    eventually("the relay has tried often", async || proxy.accepted() > 7).await;
    assert_eq!(world.number("SELECT count(*) FROM outbox.failures").await, 0);

    proxy.come_up();
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 50);
}

#[tokio::test]
async fn a_killed_relay_leaves_nothing_behind_and_repeats_at_most_two_windows() {
    let mut world = World::new().await;
    world.insert_many(1, 20_000, 500).await;
    let mut relay = world.set("relay.max_unconfirmed", 100).relay();
    relay.metric_reaches("outbox_published_total", 1000.0).await;
    relay.kill();
    assert!(world.unpublished().await > 0);

    world.relay_all().await.succeeded();
    let received = world.received().await;
    assert!(received.len() <= 20_200, "{}", received.len());
    assert_eq!(BTreeSet::from_iter(received), (1..=20_000).collect());
}

#[tokio::test]
async fn rows_of_a_truncated_table_with_restarted_ids_are_all_sent_in_order() {
    let mut world = World::new().await;
    world.insert("unbound", "a", 1).await;
    world.insert_many(2, 10, 0).await;
    let _relay = world.set("retry.max_attempts", 1).set("relay.sweep_interval", "1h").relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 1).await;
    world.unpublished_becomes(1).await;

    world.sql("TRUNCATE outbox.messages RESTART IDENTITY").await;
    for number in 11..30 {
        world.insert("ok", "a", number).await;
    }
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await[9..], Vec::from_iter(11..30));
}

#[tokio::test]
async fn a_row_made_pending_by_hand_is_found_by_the_sweep() {
    let mut world = World::new().await;
    world.insert_many(1, 3, 0).await;
    let relay = world.set("relay.sweep_interval", "200ms").relay();
    world.unpublished_becomes(0).await;
    world.sql("UPDATE outbox.messages SET published_at = NULL WHERE id = 2").await;
    relay.metric_becomes("outbox_published_total", 4.0).await;
    assert_eq!(world.received().await[3], 2);
}
