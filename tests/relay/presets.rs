//! Each preset against the table that its library creates.

use lapin::message::Delivery;
use serde_json::{Value, json};

use crate::support::{World, numbers};

const ID: &str = "406c07f3-26f0-4eea-a50c-109940064b8f";

/// Adopts the table as `init` suggests. Nothing may be sent before its question has the answer.
async fn adopted(preset: &str, table: &str, exchanges: &[&str], answer: Option<&str>, sql: &str) -> World {
    let mut world = World::new().await;
    for exchange in exchanges {
        world.exchange(exchange, false, &[]).await;
        world.bind("inbox", exchange, "#").await;
    }
    world.sql(sql).await;
    let mut settings = world.command(&["init", "--table", table, "-o", "-"]).await.succeeded().stdout;
    assert!(settings.contains(&format!("preset = \"{preset}\"")), "{settings}");
    assert_eq!(settings.matches("= \"?\"").count(), answer.iter().count(), "{settings}");
    if let Some(answer) = answer {
        world.configure(&settings).relay_all().await.failed_with(2, "needs an answer");
        settings = settings.replace("= \"?\"", &format!("= \"{answer}\""));
    }
    world.configure(&settings).set("broker.exchange", "events");
    world.command(&["migrate", "--alter-table"]).await.succeeded();
    world
}

/// The second run must add nothing.
async fn sent(world: &World) -> Vec<Delivery> {
    for _ in 0..2 {
        world.relay_all().await.succeeded();
    }
    world.drain("inbox").await
}

fn header(delivery: &Delivery, name: &str) -> Option<String> {
    Some(delivery.properties.headers().as_ref()?.inner().get(name)?.as_long_string()?.to_string())
}

fn route(delivery: &Delivery) -> (&str, &str) {
    (delivery.exchange.as_str(), delivery.routing_key.as_str())
}

fn content_type(delivery: &Delivery) -> Option<&str> {
    delivery.properties.content_type().as_ref().map(|text| text.as_str())
}

#[tokio::test]
async fn debezium_sends_the_payload_as_it_is_whatever_its_type() {
    let text = r#"{"n": 1}"#;
    for (kind, value, bytes) in [
        ("bytea", r"\x00ff80", &[0, 255, 128][..]),
        ("jsonb", text, text.as_bytes()),
        ("varchar", text, text.as_bytes()),
    ] {
        let sql = format!(
            "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
                                  aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload {kind});
             INSERT INTO outbox VALUES ('{ID}', 'Fee', '1', 'Charged', '{value}');
             INSERT INTO outbox VALUES (gen_random_uuid(), 'Fee', '1', 'Forgotten', NULL)"
        );
        let world = adopted("debezium", "public.outbox", &["outbox.event.Fee"], Some("Removed"), &sql).await;
        let [full, empty] = sent(&world).await.try_into().unwrap();
        assert_eq!((&*full.data, empty.data.len()), (bytes, 0), "{kind}");
        assert_eq!(
            (header(&full, "id").unwrap(), content_type(&full), full.properties.kind()),
            (ID.into(), None, &None)
        );
        assert_eq!(world.number("SELECT count(*) FROM public.outbox").await, 0);
    }
}

#[tokio::test]
async fn a_file_that_names_a_preset_and_no_answers_keeps_its_meaning() {
    let sql = "CREATE TABLE outbox (id uuid, aggregatetype text, aggregateid text, type text, payload jsonb);
               INSERT INTO outbox VALUES (gen_random_uuid(), 'Fee', '1', 'Charged', '1')";
    let mut world = adopted("debezium", "public.outbox", &["outbox.event.Fee"], Some("removed"), sql).await;
    let [message] = sent(world.configure("[table]\npreset = 'debezium'")).await.try_into().unwrap();
    assert_eq!(
        (content_type(&message), message.properties.kind()),
        (Some("application/json"), &Some("Charged".into()))
    );
}

#[tokio::test]
async fn eventuate_sends_what_is_unmarked_or_what_follows_the_cut_off() {
    let sql = r#"CREATE SCHEMA eventuate;
        CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text NOT NULL, headers text NOT NULL,
            payload text NOT NULL, published smallint DEFAULT 0, message_partition smallint, creation_time bigint);
        INSERT INTO eventuate.message SELECT '0a-0' || n, 'fees', '{"PARTITION_ID":"7"}', n, (n = 1)::int FROM generate_series(1, 3) n"#;
    for (answer, payloads) in [("polling", &["2", "3"][..]), ("0a-02", &["3"])] {
        let mut world = adopted("eventuate", "eventuate.message", &["fees"], Some(answer), sql).await;
        let messages = sent(&world).await;
        let bodies: Vec<Value> =
            messages.iter().map(|message| serde_json::from_slice(&message.data).unwrap()).collect();
        let envelope = |payload| json!({ "payload": payload, "headers": { "PARTITION_ID": "7" } });
        assert_eq!(bodies, payloads.iter().map(envelope).collect::<Vec<_>>());
        assert_eq!((route(&messages[0]), header(&messages[0], "key").unwrap()), (("fees", "7"), "7".into()));
        world.set("table.answers.sent_up_to", "poling").relay_all().await.failed_with(2, "that is no answer");
    }
}

fn watermill_table(kind: &str, payloads: &[&str]) -> String {
    format!(
        r#"CREATE TABLE box ("offset" serial PRIMARY KEY, uuid varchar(36) NOT NULL, payload {kind}, metadata json,
               acked boolean NOT NULL DEFAULT false, created_at timestamp NOT NULL DEFAULT current_timestamp);
           INSERT INTO box (uuid, metadata, payload) SELECT '{ID}', '{{"trace":"outer"}}', unnest(ARRAY['{}']::{kind}[])"#,
        payloads.join("', '")
    )
}

#[tokio::test]
async fn watermill_sends_plain_rows_as_they_are() {
    let world =
        adopted("watermill", "box", &["events"], Some("plain"), &watermill_table("json", &[r#"{"n":1}"#])).await;
    let [message] = sent(&world).await.try_into().unwrap();
    assert_eq!(["_watermill_message_uuid", "trace"].map(|name| header(&message, name).unwrap()), [ID, "outer"]);
    assert_eq!(message.data, br#"{"n":1}"#);
}

#[tokio::test]
async fn watermill_opens_the_forwarders_envelopes_and_sends_nothing_else() {
    let envelope = r#"{"destination_topic":"inbox","uuid":"u","payload":"AP+A","metadata":{"trace":"inner"}}"#;
    for (kind, answer, expected) in [("json", "to-exchanges", ("inbox", "")), ("bytea", "to-queues", ("", "inbox"))] {
        let world =
            adopted("watermill", "box", &["inbox", "events"], Some(answer), &watermill_table(kind, &["{}", envelope]))
                .await;
        world.relay_all().await.failed_with(1, "1 row failed");
        let [message] = world.drain("inbox").await.try_into().unwrap();
        assert_eq!((route(&message), &*message.data, content_type(&message)), (expected, &[0, 255, 128][..], None));
        assert_eq!(["_watermill_message_uuid", "trace"].map(|name| header(&message, name).unwrap()), ["u", "inner"]);
    }
}

#[tokio::test]
async fn cap_keeps_to_delays_versions_and_its_limit_on_retries() {
    let exchanges = ["cap.default.router", "cap.default.router.v7"];
    let mut world =
        adopted("cap", "cap.published", &exchanges, Some("Asia/Tokyo"), include_str!("libraries/cap.sql")).await;
    let mut messages = sent(&world).await;
    messages.sort_by(|one, other| one.data.cmp(&other.data));
    assert_eq!(numbers(&messages), [2, 3, 5, 6, 8]);
    assert_eq!([route(&messages[0]), route(&messages[1])], exchanges.map(|exchange| (exchange, "fee.charged")));
    assert_eq!((header(&messages[0], "cap-msg-id").unwrap(), content_type(&messages[0])), ("2".into(), None));
    let hours_kept = r#"SELECT round(extract(epoch FROM "ExpiresAt" AT TIME ZONE 'Asia/Tokyo' - now()) / 3600)
                        FROM cap.published WHERE "Id" = 2"#;
    assert_eq!(world.number(hours_kept).await, 24);
    assert_eq!(world.status().await["scheduled"], 2);
    world.set("table.answers.time_zone", "Asia/Tokio").relay_all().await.failed_with(2, "that is no answer");
}

#[tokio::test]
async fn masstransit_leaves_what_is_delivered_delayed_or_a_consumers_and_clears_drained_outboxes() {
    let (table, sql) = (r#"bus."OutboxMessage""#, include_str!("libraries/masstransit.sql"));
    let world = adopted("masstransit", table, &["Fees:Charged", "Fees:Waived"], None, sql).await;
    let mut messages = sent(&world).await;
    messages.sort_by(|one, other| one.data.cmp(&other.data));
    assert_eq!(numbers(&messages), [2, 5]);
    assert_eq!([route(&messages[0]), route(&messages[1])], [("Fees:Waived", "west"), ("Fees:Charged", "")]);
    assert_eq!(header(&messages[0], "region").unwrap(), "west");
    assert_eq!(content_type(&messages[0]), Some("application/vnd.masstransit+json"));
    assert_eq!(world.texts(&format!(r#"SELECT "Body" FROM {table} ORDER BY 1"#)).await, ["3", "4"]);
    assert_eq!(world.number(r#"SELECT count(*) FROM bus."OutboxState""#).await, 1);
}

#[tokio::test]
async fn brighter_sends_the_headers_that_its_consumers_dispatch_on() {
    let world =
        adopted("brighter", "public.outbox", &["fees"], Some("fees"), include_str!("libraries/brighter.sql")).await;
    let mut messages = sent(&world).await;
    messages.sort_by(|one, other| one.data.cmp(&other.data));
    let [full, bare] = messages.try_into().unwrap();
    let names = ["MessageType", "Topic", "CorrelationId", "region", "cloudEvents_id", "cloudEvents_time"];
    let values = ["MT_COMMAND", "fee.charge", "c2", "west", "m2", "2027-01-01T00:00:00.000Z"];
    assert_eq!(names.map(|name| header(&full, name).unwrap()), values);
    assert_eq!((route(&full), full.properties.reply_to()), (("fees", "fee.charge"), &Some("replies".into())));
    assert_eq!((&*bare.data, content_type(&bare)), (&b"three"[..], Some("text/plain")));
    assert_eq!((header(&bare, "CorrelationId"), bare.properties.reply_to()), (None, &None));
}

#[tokio::test]
async fn dotnet_routes_by_type() {
    let sql = format!(
        "CREATE TABLE outbox_messages (id uuid PRIMARY KEY, type varchar(255) NOT NULL, content jsonb NOT NULL,
             occurred_on_utc timestamptz NOT NULL, processed_on_utc timestamptz NULL, error text NULL);
         INSERT INTO outbox_messages VALUES ('{ID}', 'Shop.OrderPlaced', '1', now())"
    );
    let [message] =
        sent(&adopted("dotnet", "outbox_messages", &["events"], None, &sql).await).await.try_into().unwrap();
    assert_eq!((route(&message), &*message.data), (("events", "Shop.OrderPlaced"), &b"1"[..]));
    assert_eq!(message.properties.message_id().as_ref().unwrap().as_str(), ID);
}
