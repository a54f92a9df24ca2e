//! Promise 4: a full, silent or forbidden destination delays the rows for it, and charges none.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use serde_json::json;

use crate::support::{Process, ScriptedBroker, World, assert_first_deliveries_in_order, eventually};

async fn assert_shown_as_shut(world: &World, relay: &Process, routing_key: Option<&str>, reason: &str, waiting: u64) {
    let expected = json!([{ "exchange": "events", "routing_key": routing_key, "reason": reason, "waiting": waiting }]);
    eventually(&format!("status shows {expected}"), async || world.status().await["shut"] == expected).await;
    assert!(world.command(&["status"]).await.stdout.contains("SHUT EXCHANGE"));
    world.command(&["doctor"]).await.failed_with(1, &format!("is shut ({reason}), with {waiting} rows waiting"));
    relay.metric_becomes(&format!("outbox_destinations_shut{{reason=\"{reason}\"}}"), 1.0).await;
    assert!(relay.get("/status.json").await.1.contains("A destination is shut"));
    eventually("it is not ready", async || relay.get("/readyz").await.0 == 503).await;
}

#[tokio::test]
async fn a_full_queue_charges_no_row_delays_no_other_and_gets_all_when_it_drains() {
    let mut world = World::new().await;
    world.limited_queue("small", 10, "small").await;
    world.insert_routed("'small'", 1, 300, 50).await;
    let relay = world.retry_quickly().set("retry.max_attempts", 2).set("relay.sweep_interval", "1h").relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"nacked\"}", 55.0).await;
    world.insert_many(1, 1000, 100).await;
    world.unpublished_becomes(290).await;
    assert_eq!(world.attempts().await, 0);
    assert_shown_as_shut(&world, &relay, Some("small"), "nacked", 290).await;

    assert_first_deliveries_in_order(&world.consume("small", 300).await, 300, 50);
    world.unpublished_becomes(0).await;
    eventually("it is ready", async || relay.get("/readyz").await.0 == 200).await;
    assert_eq!(world.number("SELECT count(*) FROM outbox.failures").await, 0);
}

#[tokio::test]
async fn a_full_queue_in_a_fan_out_gives_its_sibling_one_probe_for_each_backoff() {
    // With a routing key for each row, each is tried once, as nothing says that they share a queue.
    for (routing_key, first_tries, probes_at_once) in [("'ok'", 64, 1), ("'ok.' || n", 1000, 5)] {
        let mut world = World::new().await;
        world.limited_queue("small", 0, "ok.#").await;
        world.insert_routed(routing_key, 1, 1000, 0).await;
        world.set("relay.max_unconfirmed", 64).set("retry.initial_backoff", "200ms").set("retry.max_backoff", "200ms");
        let (started, relay) = (std::time::Instant::now(), world.set("relay.sweep_interval", "1s").relay());
        relay.metric_reaches("outbox_publish_failures_total{reason=\"nacked\"}", 1.0).await;
        world.let_pass(4.0).await;
        let copies = world.depth("inbox").await;
        let backoffs = started.elapsed().as_millis() as usize / 150 + 1;
        assert!((5..=first_tries + backoffs * (probes_at_once + 1)).contains(&copies), "{routing_key}: {copies}");

        world.unbind("small", "events", "ok.#").await;
        world.unpublished_becomes(0).await;
    }
}

#[tokio::test]
async fn a_silent_queue_is_left_behind_at_once_and_gets_its_rows_when_it_returns() {
    let mut world = World::new().await;
    world.queue("quiet", "quorum", &[]).await;
    world.bind("quiet", "events", "quiet").await;
    world
        .retry_quickly()
        .set("retry.max_attempts", 1)
        .set("broker.confirm_timeout", "1h")
        .set("relay.sweep_interval", "1h");
    let relay = world.relay();
    world.set_silent("quiet", true).await;
    world.insert("ok", "", 0).await;
    world.insert_routed("'quiet'", 1, 10_000, 2000).await;
    world.insert_many(1, 5000, 100).await;
    world.unpublished_becomes(10_000).await;
    assert_eq!(world.attempts().await, 0);
    let connections = relay.metric("outbox_broker_connections_total").await;
    world.insert_many(5001, 10_000, 100).await;
    world.unpublished_becomes(10_000).await;
    assert_eq!(relay.metric("outbox_broker_connections_total").await, connections);
    assert!(relay.metric("outbox_unconfirmed").await <= 1.0);
    assert_shown_as_shut(&world, &relay, Some("quiet"), "timeout", 10_000).await;

    world.set_silent("quiet", false).await;
    world.unpublished_becomes(0).await;
    assert_first_deliveries_in_order(&world.consume("quiet", 10_000).await, 10_000, 2000);
}

#[tokio::test]
async fn an_account_that_loses_its_permission_is_an_outage() {
    let mut world = World::new().await;
    let account = world.write_only_account("^$", "secret").await;
    world.insert_many(1, 200, 20).await;
    let relay = world.retry_quickly().set("retry.max_attempts", 2).set("AMQP_URL", account).relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"rejected\"}", 30.0).await;
    assert_eq!(world.attempts().await, 0);
    assert_shown_as_shut(&world, &relay, None, "rejected", 200).await;

    world.write_only_account(".*", "secret").await;
    world.unpublished_becomes(0).await;
    assert_first_deliveries_in_order(&world.received().await, 200, 20);
}

#[tokio::test]
async fn rows_for_a_mistyped_and_so_forbidden_exchange_can_be_corrected() {
    let mut world = World::new().await;
    let account = world.write_only_account("^events$", "secret").await;
    world.insert_many(1, 50, 0).await;
    world.sql("UPDATE outbox.messages SET exchange = 'evnets'").await;
    let _relay =
        world.set("retry.initial_backoff", "1h").set("relay.sweep_interval", "1h").set("AMQP_URL", account).relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 50).await;
    world.command(&["failed", "retry", "--exchange", "evnets", "--set-exchange", "events"]).await.succeeded();
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn a_broker_that_drops_every_connection_is_an_outage() {
    let is_dropping = Arc::new(AtomicBool::new(true));
    let dropping = is_dropping.clone();
    let broker = ScriptedBroker::start(move |peer, publish| match dropping.load(SeqCst) {
        true => peer.hang_up(),
        false => peer.ack(&publish, false),
    });
    let mut world = World::new().await;
    world.insert_many(1, 2, 1).await;
    let relay = world.retry_quickly().set("retry.max_attempts", 1).set("AMQP_URL", &broker.url).relay();
    relay.metric_reaches("outbox_broker_connections_total", 9.0).await;
    assert_eq!(world.states().await, ["pending", "pending"]);
    assert!(broker.published().len() <= 10);
    relay.logs("each connection ends at its first publish").await;

    is_dropping.store(false, SeqCst);
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn a_silent_queue_with_a_routing_key_for_each_row_is_left_behind_as_one() {
    let mut world = World::new().await;
    world.queue("quiet", "quorum", &[]).await;
    world.bind("quiet", "events", "quiet.*").await;
    let relay = world.set("broker.confirm_timeout", "1h").set("relay.sweep_interval", "1h").relay();
    world.insert_routed("'quiet.0'", 0, 0, 0).await;
    world.unpublished_becomes(0).await;
    world.set_silent("quiet", true).await;
    world.insert_routed("CASE n % 10 WHEN 0 THEN 'ok.' ELSE 'quiet.' END || n", 1, 10_000, 0).await;
    world.unpublished_becomes(9000).await;
    assert!(relay.metric("outbox_broker_connections_total").await <= 3.0);
    assert!(relay.metric("outbox_destinations_shut{reason=\"timeout\"}").await <= 6.0);

    world.set_silent("quiet", false).await;
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn a_queue_that_drains_does_not_wait_for_the_many_routing_keys_of_one_that_is_still_full() {
    let mut world = World::new().await;
    for name in ["a", "b"] {
        world.limited_queue(name, 0, &format!("{name}.*")).await;
    }
    world.insert_routed("CASE WHEN n <= 1500 THEN 'a.' ELSE 'b.' END || n", 1, 1520, 0).await;
    let relay = world.set("retry.initial_backoff", "1h").set("relay.sweep_interval", "1h").relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 1520).await;
    relay.logs("commits wake the relay").await;
    eventually("status counts them", async || world.status().await["unlisted_shut"] == 1500).await;
    world.bind("inbox", "events", "b.*").await;
    world.unbind("b", "events", "b.*").await;
    world.command(&["failed", "retry", "1520"]).await.succeeded();
    world.unpublished_becomes(1500).await;
}
