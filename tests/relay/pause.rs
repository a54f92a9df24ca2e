//! `pause` and `resume`.

use serde_json::json;

use crate::support::{World, assert_first_deliveries_in_order, eventually};

#[tokio::test]
async fn a_pause_stops_every_replica_in_mid_drain_and_outlasts_them() {
    let mut world = World::new().await;
    world.insert_many(1, 40_000, 200).await;
    world.set("relay.partitions", 2).set("USER", "oncall");
    let mut relays = [world.relay(), world.relay()];
    for relay in &relays {
        relay.metric_reaches("outbox_published_total", 1.0).await;
    }
    world.command(&["pause", "--reason", "<b>upgrade</b>"]).await.succeeded();
    let left = world.unpublished().await;
    let mut received = world.received().await;
    assert!(left > 0 && received.len() as i64 == 40_000 - left, "{left} left, {} received", received.len());

    relays.iter_mut().for_each(|relay| relay.kill());
    let relay = world.relay().active().await;
    relay.metric_reaches("outbox_paused_rows", left as f64 * 0.9).await;
    relay.polls_die_down().await;
    assert_eq!((world.unpublished().await, world.depth("inbox").await, world.attempts().await), (left, 0, 0));
    let pause = &world.status().await["pauses"][0];
    assert_eq!((&pause["paused_by"], &pause["reason"]), (&json!("oncall as postgres"), &json!("<b>upgrade</b>")));
    let series =
        r#"outbox_pause_start_time_seconds{exchange="*",paused_by="oncall as postgres",reason="<b>upgrade</b>"}"#;
    assert!(relay.metric(series).await > 1e9);
    assert_eq!(
        (relay.metric("outbox_paused").await, relay.metric("outbox_oldest_pending_age_seconds").await),
        (1.0, 0.0)
    );
    assert!(relay.get("/status.json").await.1.contains("Publishing is paused"));
    assert!(world.run("status").await.stdout.contains("PAUSED: publishing was paused by oncall"));
    world.relay_all().await.failed_with(1, "outbox-relay resume");

    world.run("resume --dry-run").await.succeeded();
    assert_eq!(world.run("resume --json").await.succeeded().json()["resumed"][0], *pause);
    world.unpublished_becomes(0).await;
    received.extend(world.received().await);
    assert_first_deliveries_in_order(&received, 40_000, 200);
    assert_eq!((received.len(), relay.metric("outbox_paused").await), (40_000, 0.0));
}

#[tokio::test]
async fn a_paused_exchange_holds_its_rows_and_their_keys_and_no_others() {
    let mut world = World::new().await;
    let relay = world.set("relay.sweep_interval", "1h").relay().active().await;
    world.run("pause --exchange events --dry-run").await.succeeded();
    world.run("pause --exchange amq.default").await.succeeded();
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload) VALUES
             ('', 'inbox', 'a', '1'), ('events', 'ok', 'a', '2'), ('', 'inbox', NULL, '3'), ('events', 'ok', 'b', '4')",
        )
        .await;
    relay.metric_becomes("outbox_paused_rows", 3.0).await;
    relay.metric_becomes("outbox_oldest_pending_age_seconds", 0.0).await;
    assert_eq!((world.received().await, relay.metric("outbox_paused").await), (vec![4], 0.0));

    assert!(world.run("resume --exchange events").await.succeeded().stdout.contains("Still paused"));
    world.run("resume --exchange amq.default").await.succeeded();
    world.unpublished_becomes(0).await;
    let received = world.received().await;
    assert_eq!(Vec::from_iter(received.iter().filter(|&&number| number != 3)), [&1, &2]);
    assert_eq!((received.len(), world.attempts().await), (3, 0));
}

#[tokio::test]
async fn pause_returns_only_when_the_confirms_are_in() {
    let world = World::new().await;
    let relay = world.relay().active().await;
    world.set_silent("inbox", true).await;
    world.insert("ok", "", 1).await;
    relay.metric_becomes("outbox_unconfirmed", 1.0).await;
    let mut pausing = world.spawn(&["pause"]);
    relay.metric_becomes("outbox_paused", 1.0).await;
    world.let_pass(1.5).await;
    assert!(pausing.is_running());
    world.set_silent("inbox", false).await;
    eventually("it returns", async || !pausing.is_running()).await;
    assert_eq!((pausing.finish().await.code, world.unpublished().await), (Some(0), 0));
}
