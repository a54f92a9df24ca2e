//! What arrives, where, and how soon.

use lapin::types::AMQPValue;
use serde_json::json;

use crate::support::{ScriptedBroker, World, assert_first_deliveries_in_order, eventually, numbers};

#[tokio::test]
async fn a_message_carries_the_properties_of_its_row() {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (routing_key, message_id, content_type, content_encoding, message_type,
                                          correlation_id, reply_to, priority, ttl_ms, created_at, payload)
             VALUES ('ok', 'm-1', 'text/x', 'gzip', 'kind', 'c-1', 'replies', 7, 600000, to_timestamp(1800000000), '1')",
        )
        .await;
    world.set("broker.exchange", "events").relay_all().await.succeeded();
    let expected = lapin::BasicProperties::default()
        .with_delivery_mode(2)
        .with_app_id("outbox-relay:1".into())
        .with_message_id("m-1".into())
        .with_content_type("text/x".into())
        .with_content_encoding("gzip".into())
        .with_type("kind".into())
        .with_correlation_id("c-1".into())
        .with_reply_to("replies".into())
        .with_priority(7)
        .with_expiration("600000".into())
        .with_timestamp(1_800_000_000);
    let delivery = world.drain("inbox").await.remove(0);
    assert_eq!((delivery.exchange.as_str(), delivery.routing_key.as_str()), ("events", "ok"));
    let no_headers = |properties: lapin::BasicProperties| properties.with_headers(Default::default());
    assert_eq!(no_headers(delivery.properties), no_headers(expected));
}

#[tokio::test]
async fn bodies_arrive_byte_for_byte() {
    let world = World::new().await;
    let json = r#" {"$type":"x",  "id":1, "id":123456789012345678901234567890, "é":"\u0000'\\"} "#;
    world
        .sql(&format!(
            r"INSERT INTO outbox.messages (routing_key, ordering_key, payload, payload_bytes) VALUES
              ('inbox', 'k', $json${json}$json$, NULL), ('inbox', 'k', NULL, '\x00ff80c3'), ('inbox', 'k', NULL, '')"
        ))
        .await;
    world.relay_all().await.succeeded();
    let deliveries = world.drain("inbox").await;
    let arrived: Vec<_> = deliveries
        .iter()
        .map(|delivery| (&delivery.data[..], delivery.properties.content_type().as_ref().unwrap().as_str()))
        .collect();
    let bytes = "application/octet-stream";
    assert_eq!(arrived, [(json.as_bytes(), "application/json"), (b"\x00\xff\x80\xc3", bytes), (b"", bytes)]);
}

#[tokio::test]
async fn headers_keep_their_types() {
    let world = World::new().await;
    let headers =
        json!({ "null": null, "flag": true, "float": 0.1, "big": i64::MAX, "text": "é", "nested": { "list": [1] } });
    world
        .sql(&format!("INSERT INTO outbox.messages (routing_key, headers, payload) VALUES ('inbox', '{headers}', '1')"))
        .await;
    world.relay_all().await.succeeded();
    let delivery = world.drain("inbox").await.remove(0);
    let header = |name: &str| delivery.properties.headers().as_ref().unwrap().inner()[name].clone();
    assert_eq!(
        ["null", "flag", "float", "big", "text"].map(header),
        [
            AMQPValue::Void,
            AMQPValue::Boolean(true),
            AMQPValue::Double(0.1),
            AMQPValue::LongLongInt(i64::MAX),
            AMQPValue::LongString("é".into())
        ]
    );
    let list = header("nested").as_field_table().unwrap().inner()["list"].clone();
    assert_eq!(list.as_array().unwrap().as_slice(), [AMQPValue::LongLongInt(1)]);
}

#[tokio::test]
async fn classic_quorum_and_stream_queues_get_every_row_once_and_in_order() {
    let world = World::new().await;
    for kind in ["classic", "stream"] {
        world.queue(kind, kind, &[]).await;
        world.bind(kind, "events", "ok").await;
    }
    world.insert_many(1, 3000, 40).await;
    world.relay_all().await.succeeded();
    for queue in ["inbox", "classic", "stream"] {
        let received = numbers(&world.drain(queue).await);
        assert_eq!(received.len(), 3000);
        assert_first_deliveries_in_order(&received, 3000, 40);
    }
}

#[tokio::test]
async fn declared_topology_routes_rows_and_its_alternate_exchange_catches_the_rest() {
    let mut world = World::new().await;
    world.configure(
        r#"[topology]
        exchanges = [{ name = "billing", alternate_exchange = "strays" }, { name = "strays", type = "Fanout" }]
        queues = [{ name = "invoices", arguments = { x-max-length = 100 } }, { name = "strays", type = "classic" },
                  { name = "inbox", type = "stream" }]
        bindings = [{ exchange = "billing", queue = "invoices", routing_key = "Invoice.*" }, { exchange = "strays", queue = "strays" }]"#,
    );
    world
        .sql("INSERT INTO outbox.messages (exchange, routing_key, payload) VALUES ('billing', 'Invoice.x', '1'), ('billing', 'y', '2')")
        .await;
    let run = world.relay_all().await.succeeded();
    assert!(run.stderr.contains("inequivalent arg"), "the clash on `inbox` is reported: {}", run.stderr);
    assert_eq!(numbers(&world.drain("invoices").await), [1]);
    assert_eq!(numbers(&world.drain("strays").await), [2]);
    // Declaring it again as a quorum queue fails unless it is one.
    world.queue("invoices", "quorum", &[("x-max-length", AMQPValue::LongLongInt(100))]).await;
}

#[tokio::test]
async fn polling_delivers_when_the_trigger_is_gone() {
    let world = World::new().await;
    world.sql("DROP TRIGGER outbox_wake_relay ON outbox.messages").await;
    let relay = world.relay();
    relay.logs("no wake-up trigger").await;
    world.insert("ok", "", 1).await;
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn the_caps_on_rows_and_bytes_bound_what_is_unconfirmed() {
    for (setting, value, most) in [("relay.max_unconfirmed", "7", 7), ("relay.max_unconfirmed_bytes", "1KiB", 21)] {
        let broker = ScriptedBroker::start(|peer, publish| {
            if publish.number == 1000 {
                peer.ack(&publish, false);
            }
        });
        let mut world = World::new().await;
        // With its id, exchange and routing key, each row has 48 bytes.
        world.insert_many(1000, 9999, 0).await;
        let mut relay =
            world.set("AMQP_URL", &broker.url).set(setting, value).set("relay.shutdown_timeout", "300ms").relay();
        eventually("the window is full", async || broker.published().len() > most).await;
        relay.stop().await.failed_with(1, "will be sent again");
        assert_eq!((broker.published().len(), world.unpublished().await), (most + 1, 8999));
    }
}
