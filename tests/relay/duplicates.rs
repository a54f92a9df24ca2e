//! Promise 2: no duplicate without a fault, and a bounded number with one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use nix::sys::signal::Signal;

use crate::support::{Proxy, ScriptedBroker, Server, World, assert_first_deliveries_in_order, eventually, variable};

#[tokio::test]
async fn clean_stops_in_mid_stream_repeat_nothing() {
    let world = World::new().await;
    world.insert_many(1, 40_000, 2000).await;
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut relay = world.relay();
        relay.metric_reaches("outbox_published_total", 1000.0).await;
        relay.signal(signal);
        relay.finish().await.succeeded();
    }
    assert!(world.unpublished().await > 0);
    world.relay_all().await.succeeded();
    assert_eq!(world.received().await.len(), 40_000);
}

#[tokio::test]
async fn a_stop_is_bounded_in_a_backoff_with_the_database_cut_and_by_a_second_signal() {
    let mut world = World::new().await;
    world.insert("unbound", "", 0).await;
    let mut relay = world.set("retry.initial_backoff", "1h").set("relay.shutdown_timeout", "1h").relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 1).await;
    relay.stop().await.succeeded();

    let (database, broker) = (Proxy::to(&world.database_url), Proxy::to(&world.amqp_url));
    let mut relay = world.set("DATABASE_URL", &database.url).set("AMQP_URL", &broker.url).relay().active().await;
    broker.freeze_all();
    world.insert("ok", "", 1).await;
    relay.metric_becomes("outbox_unconfirmed", 1.0).await;
    database.freeze_all();
    relay.signal(Signal::SIGTERM);
    relay.logs("stopping").await;
    relay.stop().await.failed_with(1, "will be sent again");

    let mut relay = world.relay();
    relay.logs("starting").await;
    relay.stop().await.succeeded();
}

#[tokio::test]
async fn mandatory_can_be_turned_off_for_one_exchange() {
    let mut world = World::new().await;
    world.exchange("delayed", false, &[]).await;
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, payload) VALUES ('delayed', 'x', '1'), ('events', 'x', '2')").await;
    world.set("broker.non_mandatory_exchanges", "other, delayed").relay_all().await.failed_with(1, "1 row failed");
    assert_eq!(world.texts("SELECT exchange FROM outbox.unpublished").await, ["events"]);
}

#[tokio::test]
async fn an_alarm_is_waited_out_on_one_connection_and_charged_to_no_row() {
    let broker = Server::started("rabbitmq", "").await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    world
        .set("broker.confirm_timeout", "1s")
        .set("relay.shutdown_timeout", "1s")
        .set("AMQP_URL", broker.url() + "?heartbeat=1");
    let mut relay = world.relay().active().await;
    broker.control(&["set_vm_memory_high_watermark", "0.0001"]).await;
    world.command(&["doctor"]).await.failed_with(1, "blocking publishers: low on memory");

    world.insert_many(1, 100, 10).await;
    relay.metric_becomes("outbox_broker_blocked", 1.0).await;
    relay.metric_reaches("outbox_oldest_pending_age_seconds", 10.0).await;
    assert!(relay.get("/status.json").await.1.contains("low on memory"));
    assert_eq!((relay.metric("outbox_broker_connections_total").await, relay.get("/readyz").await.0), (1.0, 503));
    assert!(world.command(&["status"]).await.stdout.contains("BLOCKED"));
    relay.stop().await.failed_with(1, "will be sent again");

    let relay = world.relay();
    relay.metric_becomes("outbox_broker_blocked", 1.0).await;
    broker.control(&["set_vm_memory_high_watermark", "0.6"]).await;
    world.unpublished_becomes(0).await;
    assert_eq!((relay.failures("timeout").await, relay.metric("outbox_broker_blocked").await), (0.0, 0.0));
    assert_first_deliveries_in_order(&world.received().await, 100, 10);
}

#[tokio::test]
async fn when_marking_fails_publishing_stops_and_only_the_mark_is_retried() {
    let mut world = World::new().await;
    world
        .sql(
            "CREATE SEQUENCE tries;
             CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('tries'); RAISE 'no updates'; END $$;
             CREATE TRIGGER refuse BEFORE UPDATE ON outbox.messages EXECUTE FUNCTION refuse()",
        )
        .await;
    world.insert_many(1, 2000, 100).await;
    let relay = world.set("relay.max_unconfirmed", 50).relay();
    relay.logs("no updates").await;
    eventually("the mark was tried often", async || world.number("SELECT last_value FROM tries").await > 10).await;
    assert!(world.depth("inbox").await <= 100);
    assert_eq!(relay.get("/readyz").await.0, 503);
    assert_eq!(relay.log().matches("no updates").count(), 1);

    world.sql("DROP TRIGGER refuse ON outbox.messages").await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 2000);
}

#[tokio::test]
async fn a_cut_database_repeats_nothing() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.database_url);
    world.insert_many(1, 30_000, 300).await;
    let relay = world.set("DATABASE_URL", &proxy.url).relay();
    relay.metric_reaches("outbox_published_total", 1000.0).await;
    proxy.go_down();
    relay.metric_becomes("outbox_partitions_owned", 0.0).await;
    proxy.come_up();
    world.unpublished_becomes(0).await;
    let received = world.received().await;
    assert_eq!(received.len(), 30_000);
    assert_first_deliveries_in_order(&received, 30_000, 300);
}

#[tokio::test]
async fn a_row_that_another_session_has_locked_is_sent_once_and_delays_no_other() {
    let world = World::new().await;
    world.insert_many(1, 3000, 100).await;
    let lock = world.session("BEGIN; SELECT FROM outbox.messages WHERE id = 5 FOR UPDATE").await;
    let _relay = world.relay();
    world.unpublished_becomes(1).await;
    drop(lock);
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 3000);
}

#[tokio::test]
async fn a_confirm_that_never_comes_times_out_uncharged_and_holds_up_no_other_row() {
    let is_silent = Arc::new(AtomicBool::new(true));
    let silence = is_silent.clone();
    let broker = ScriptedBroker::start(move |peer, publish| {
        if publish.number != 2 || !silence.load(SeqCst) {
            peer.ack(&publish, false);
        }
    });
    let mut world = World::new().await;
    world.insert_many(1, 5, 0).await;
    world.retry_quickly().set("retry.max_attempts", 2).set("broker.confirm_timeout", "500ms");
    let relay = world.set("AMQP_URL", &broker.url).relay();
    relay.metric_reaches("outbox_publish_failures_total{reason=\"timeout\"}", 4.0).await;
    assert_eq!(
        world.texts("SELECT concat_ws(' ', id, state, attempts) FROM outbox.unpublished").await,
        ["2 retrying 0"]
    );
    is_silent.store(false, SeqCst);
    world.unpublished_becomes(0).await;
}
