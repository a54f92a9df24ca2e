//! The metrics by exchange.

use crate::support::World;

#[tokio::test]
async fn rows_are_counted_by_exchange_and_mistyped_names_cannot_take_every_label() {
    let mut world = World::new().await;
    world.insert("unbound", "a", 0).await;
    world.insert("ok", "a", 0).await;
    let relay = world.set("retry.initial_backoff", "1h").relay();
    relay.metric_becomes(r#"outbox_exchange_failures_total{exchange="events"}"#, 1.0).await;
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, payload) SELECT 'typo' || n, '', '0' FROM generate_series(1, 120) n").await;
    relay.metric_becomes(r#"outbox_exchange_failures_total{exchange="(other)"}"#, 71.0).await;

    world.insert_many(1, 5, 0).await;
    world.sql("INSERT INTO outbox.messages (routing_key, payload) VALUES ('inbox', '6')").await;
    relay.metric_becomes(r#"outbox_exchange_published_total{exchange="events"}"#, 5.0).await;
    relay.metric_becomes(r#"outbox_exchange_published_total{exchange="amq.default"}"#, 1.0).await;
    relay.metric_becomes(r#"outbox_exchange_waiting{exchange="(other)"}"#, 71.0).await;
    relay.metric_becomes(r#"outbox_exchange_waiting{exchange="events"}"#, 2.0).await;
    assert_eq!(relay.get("/metrics").await.1.matches("outbox_exchange_published_total{").count(), 52);
}
