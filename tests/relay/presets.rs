//! Each preset against the table that its library creates.

use lapin::message::Delivery;
use serde_json::{Value, json};

use crate::support::World;

/// Adopts the table as `init` suggests, and returns the one message that then reaches the exchange.
async fn relay_one(preset: &str, table: &str, exchange: &str, sql: &str) -> (World, Delivery) {
    let mut world = World::new().await;
    world.exchange(exchange, false, &[]).await;
    world.bind("inbox", exchange, "#").await;
    world.sql(sql).await;
    let settings = world.command(&["init", "--table", table, "-o", "-"]).await.succeeded().stdout;
    assert!(settings.contains(&format!("preset = \"{preset}\"")), "{settings}");
    world
        .configure(&settings)
        .set("broker.exchange", "events")
        .command(&["migrate", "--alter-table"])
        .await
        .succeeded();
    for _ in 0..2 {
        world.relay_all().await.succeeded();
    }
    let [delivery] = world.drain("inbox").await.try_into().unwrap();
    (world, delivery)
}

fn header(delivery: &Delivery, name: &str) -> String {
    delivery.properties.headers().as_ref().unwrap().inner()[name].as_long_string().unwrap().to_string()
}

fn body(delivery: &Delivery) -> Value {
    serde_json::from_slice(&delivery.data).unwrap()
}

const ID: &str = "406c07f3-26f0-4eea-a50c-109940064b8f";

#[tokio::test]
async fn debezium() {
    let sql = format!(
        r#"CREATE TABLE outbox (id uuid NOT NULL PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
                                aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload jsonb);
           INSERT INTO outbox VALUES ('{ID}', 'Order', '1', 'OrderCreated', '{{"n": 1}}')"#
    );
    let (world, message) = relay_one("debezium", "public.outbox", "outbox.event.Order", &sql).await;
    assert_eq!((header(&message, "id"), body(&message)), (ID.into(), json!({ "n": 1 })));
    assert_eq!(world.number("SELECT count(*) FROM public.outbox").await, 0);
}

#[tokio::test]
async fn eventuate() {
    let sql = r#"CREATE SCHEMA eventuate;
        CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text NOT NULL, headers text NOT NULL,
            payload text NOT NULL, published smallint DEFAULT 0, message_partition smallint, creation_time bigint);
        INSERT INTO eventuate.message VALUES ('a', 'orders', '{"PARTITION_ID":"7"}', '{"n":1}', 0, NULL, 1800000000000),
                                             ('b', 'orders', '{}', '{}', 1, NULL, NULL)"#;
    let (_, message) = relay_one("eventuate", "eventuate.message", "orders", sql).await;
    assert_eq!(body(&message), json!({ "payload": r#"{"n":1}"#, "headers": { "PARTITION_ID": "7" } }));
    assert_eq!((message.routing_key.as_str(), &*header(&message, "key")), ("7", "7"));
}

#[tokio::test]
async fn watermill() {
    let sql = format!(
        r#"CREATE TABLE watermill_orders ("offset" serial PRIMARY KEY, uuid varchar(36) NOT NULL, payload json DEFAULT NULL,
               metadata json DEFAULT NULL, acked boolean NOT NULL DEFAULT false, created_at timestamp NOT NULL DEFAULT current_timestamp);
           INSERT INTO watermill_orders (uuid, payload, metadata) VALUES ('{ID}', '{{"n":1}}', '{{"trace":"t"}}')"#
    );
    let (_, message) = relay_one("watermill", "watermill_orders", "events", &sql).await;
    assert_eq!((&*header(&message, "_watermill_message_uuid"), &*header(&message, "trace")), (ID, "t"));
    assert_eq!(message.data, br#"{"n":1}"#);
}

#[tokio::test]
async fn cap() {
    let sql = r#"CREATE SCHEMA cap;
        CREATE TABLE cap.published ("Id" bigint PRIMARY KEY NOT NULL, "Version" varchar(20) NOT NULL, "Name" varchar(200) NOT NULL,
            "Content" text NULL, "Retries" int NOT NULL, "Added" timestamp NOT NULL, "ExpiresAt" timestamp NULL, "StatusName" varchar(50) NOT NULL);
        INSERT INTO cap.published VALUES
            (9, 'v1', 'order.placed', '{"Headers":{"cap-msg-id":"9","cap-corr-id":null},"Value":{"n":1}}', 0, now(), NULL, 'Scheduled'),
            (8, 'v1', 'order.placed', '{}', 0, now(), NULL, 'Succeeded')"#;
    let (_, message) = relay_one("cap", "cap.published", "cap.default.router", sql).await;
    assert_eq!((message.routing_key.as_str(), &*header(&message, "cap-msg-id")), ("order.placed", "9"));
    assert_eq!(message.data, br#"{"n":1}"#);
}

#[tokio::test]
async fn dotnet() {
    let sql = format!(
        r#"CREATE TABLE outbox_messages (id uuid PRIMARY KEY, type varchar(255) NOT NULL, content jsonb NOT NULL,
               occurred_on_utc timestamptz NOT NULL, processed_on_utc timestamptz NULL, error text NULL);
           INSERT INTO outbox_messages VALUES ('{ID}', 'Shop.OrderPlaced', '{{"n": 1}}', now())"#
    );
    let (_, message) = relay_one("dotnet", "outbox_messages", "events", &sql).await;
    assert_eq!((message.routing_key.as_str(), body(&message)), ("Shop.OrderPlaced", json!({ "n": 1 })));
    assert_eq!(message.properties.message_id().as_ref().unwrap().as_str(), ID);
}
