//! From a queue into the inbox.

use std::{io::Write, net::TcpStream, time::Duration};

use lapin::{BasicProperties, types::AMQPValue};
use nix::sys::signal::Signal;

use crate::support::{
    Process, Proxy, World, eventually, port_of,
    wire::{self, Frame, long, method, short},
};

const ROWS: &str = "SELECT count(*) FROM outbox.inbox";
const TAKING: &str = "outbox_inbox_taking{queue=\"inbox\"}";

fn intake(world: &mut World) -> Process {
    world.set("inbox.queues", "inbox").spawn(&["run", "--inbox"])
}

async fn fill(world: &World, first: i64, last: i64) {
    world.insert_many(first, last, 7).await;
    world.relay_all().await.succeeded();
}

async fn assert_stored_once_in_order(world: &World, last: i64) {
    world.number_becomes(&format!("SELECT least(count(*), {last}) FROM outbox.inbox"), last).await;
    let stored: Vec<i64> = world
        .texts("SELECT payload FROM outbox.inbox ORDER BY id")
        .await
        .iter()
        .map(|text| text.parse().unwrap())
        .collect();
    assert_eq!(stored.len() as i64, last);
    crate::support::assert_first_deliveries_in_order(&stored, last, 7);
}

#[tokio::test]
async fn a_message_arrives_with_the_columns_that_its_producer_gave_it() {
    let mut world = World::new().await;
    let columns = "message_id, exchange, routing_key, ordering_key, message_type, correlation_id, reply_to, priority, headers, payload";
    let mut listener = sqlx::postgres::PgListener::connect(&world.database_url).await.unwrap();
    listener.listen("outbox_inbox").await.unwrap();
    let _relay = world.set("inbox.queues", "inbox").relay();
    world
        .sql(&format!(
            r#"INSERT INTO outbox.messages ({columns}) VALUES ('m''1', 'events', 'ok', 'k\"é', 't', 'c', 'r', 3, '{{"n": [1, "\\"]}}', '{{"a":  "\u0000"}}')"#
        ))
        .await;
    assert_eq!(listener.recv().await.unwrap().payload(), "inbox");
    let claimed = world.texts(&format!("SELECT ROW({columns}) FROM outbox.inbox_claim('inbox')")).await;
    assert_eq!(claimed, world.texts(&format!("SELECT ROW({columns}) FROM outbox.messages")).await);
}

#[tokio::test]
async fn a_copy_is_dropped_a_conflict_is_dead_and_a_message_with_no_id_is_kept() {
    let mut world = World::new().await;
    let publish = async |world: &World| {
        for (id, body) in [("a", "1"), ("b", "1"), ("b", "1"), ("b", "2"), ("a", "1"), ("", "1"), ("", "1")] {
            let properties = if id.is_empty() {
                BasicProperties::default()
            } else {
                BasicProperties::default().with_message_id(id.into())
            };
            world
                .channel
                .basic_publish("".into(), "inbox".into(), Default::default(), body.as_bytes(), properties)
                .await
                .unwrap();
        }
    };
    publish(&world).await;
    let relay = intake(&mut world);
    world.number_becomes(ROWS, 5).await;
    publish(&world).await;
    relay.metric_becomes("outbox_inbox_received_total{queue=\"inbox\"}", 7.0).await;
    let rows = world.texts("SELECT concat_ws(' ', message_id, encode(payload_bytes, 'escape'), reason, nullif(is_dead, false)) FROM outbox.inbox ORDER BY id").await;
    assert_eq!(rows, ["a 1", "b 1", "b 2 conflict t", "1", "1", "1", "1"]);
}

#[tokio::test]
async fn any_bytes_are_stored_and_cost_their_neighbours_nothing() {
    let mut world = World::new().await;
    world.channel.queue_delete("inbox".into(), Default::default()).await.unwrap();
    world.queue("inbox", "classic", &[]).await;
    let mut socket = TcpStream::connect(("127.0.0.1", port_of(&world.amqp_url))).unwrap();
    for request in [
        b"AMQP\0\0\x09\x01".to_vec(),
        method(0, (10, 11), &[&long(b""), &short("PLAIN"), &long(b"\0guest\0guest"), &short("en_US")]),
        [method(0, (10, 31), &[&wire::tuning(0)]), method(0, (10, 40), &[&short(&world.name), &[0, 0]])].concat(),
        method(1, (20, 10), &[&[0]]),
    ] {
        socket.write_all(&request).unwrap();
        Frame::read(&mut socket).unwrap();
    }
    let headers =
        [b"\x02\xff\0S", &*long(b"\0\xfe"), b"\x01dd", &f64::MAX.to_be_bytes(), b"\x01vV", b"\x01xx", &long(b"\x01")]
            .concat();
    let (deep, large) = ("[".repeat(20_000) + &"]".repeat(20_000), vec![b'7'; 5 << 20]);
    let bodies: [&[u8]; 7] = [b"1", b"{not json", b"\"\0\"", b"\"\xff\"", b"", deep.as_bytes(), &large];
    for (number, body) in bodies.iter().enumerate() {
        let size = (body.len() as u64).to_be_bytes();
        let properties: [&[u8]; 7] = [
            &[0, 60, 0, 0],
            &size,
            &[0xa0, 0xc0],
            &short("application/json"),
            &long(&headers),
            &[3, 0xff, 0, number as u8],
            &[0xff; 8],
        ];
        socket.write_all(&method(1, (60, 40), &[&[0, 0], &short(""), &short("inbox"), &[0]])).unwrap();
        socket.write_all(&wire::frame(wire::HEADER, 1, &properties.concat())).unwrap();
        body.chunks(100_000).for_each(|chunk| socket.write_all(&wire::frame(wire::BODY, 1, chunk)).unwrap());
    }
    let relay = intake(&mut world);
    world
        .number_becomes("SELECT count(DISTINCT message_id) FROM outbox.inbox WHERE headers ? 'x' AND NOT is_dead", 7)
        .await;
    let stored = world.texts("SELECT encode(coalesce(convert_to(payload::text, 'UTF8'), payload_bytes), 'hex') FROM outbox.inbox ORDER BY id").await;
    assert!(stored == bodies.map(const_hex::encode) && !relay.log().contains("failing"), "{}", relay.log());
    assert_eq!(world.texts("SELECT id FROM outbox.inbox WHERE payload IS NOT NULL ORDER BY id").await, ["1", "7"]);
}

#[tokio::test]
async fn nothing_is_acked_before_its_commit() {
    let mut world = World::new().await;
    let mut relay = intake(&mut world);
    fill(&world, 1, 10).await;
    world.number_becomes(ROWS, 10).await;
    world.sql("ALTER TABLE outbox.inbox ADD CONSTRAINT refuses CHECK (false) NOT VALID").await;
    fill(&world, 11, 500).await;
    relay.logs("violates check constraint").await;
    assert_eq!(relay.get("/readyz").await.0, 503);
    relay.kill();
    world.sql("ALTER TABLE outbox.inbox DROP CONSTRAINT refuses").await;
    let mut relay = intake(&mut world);
    assert_stored_once_in_order(&world, 500).await;
    relay.stop().await.succeeded();
    assert_eq!(world.depth("inbox").await, 0);
}

#[tokio::test]
async fn a_crash_loop_and_an_outage_do_not_use_up_the_delivery_limit() {
    let mut world = World::new().await;
    world.channel.queue_delete("inbox".into(), Default::default()).await.unwrap();
    world.queue("inbox", "quorum", &[("x-delivery-limit", AMQPValue::LongInt(12))]).await;
    world.bind("inbox", "events", "ok.#").await;
    fill(&world, 1, 50).await;
    world.sql("ALTER TABLE outbox.inbox ADD CONSTRAINT refuses CHECK (false) NOT VALID").await;
    for _ in 0..15 {
        let mut relay = intake(&mut world);
        eventually("it fails or halts", async || {
            ["violates", "subscriptions in a row"].iter().any(|text| relay.log().contains(text))
        })
        .await;
        relay.kill();
        world.sql("UPDATE outbox.inbox_queues SET expires_at = now()").await;
    }
    world.sql("ALTER TABLE outbox.inbox DROP CONSTRAINT refuses; UPDATE outbox.inbox_queues SET fruitless = 0").await;
    let database = Proxy::to(&world.database_url);
    let relay = intake(world.set("DATABASE_URL", &database.url));
    assert_stored_once_in_order(&world, 50).await;

    database.go_down();
    let direct = world.database_url.clone();
    fill(world.set("DATABASE_URL", direct), 51, 100).await;
    relay.logs("standing by for the queue").await;
    eventually("the messages are back in the queue", async || world.depth("inbox").await == 50).await;
    database.come_up();
    assert_stored_once_in_order(&world, 100).await;
}

#[tokio::test]
async fn one_replica_takes_a_queue_and_another_follows_a_frozen_one_in_order() {
    let mut world = World::new().await;
    let first = intake(&mut world);
    first.metric_becomes(TAKING, 1.0).await;
    let second = intake(&mut world);
    fill(&world, 1, 100).await;
    world.number_becomes(ROWS, 100).await;
    assert_eq!(second.metric(TAKING).await, 0.0);
    first.signal(Signal::SIGSTOP);
    let (took, ()) = tokio::join!(second.metric_becomes(TAKING, 1.0), fill(&world, 101, 3000));
    first.signal(Signal::SIGCONT);
    first.logs("standing by for the queue").await;
    assert_stored_once_in_order(&world, 3000).await;
    assert!(took < Duration::from_secs(15), "{took:?}");
}

#[tokio::test]
async fn a_stream_is_read_on_from_the_offset_beside_the_rows() {
    let mut world = World::with_stream().await;
    world.set("inbox.queues", "stream");
    for (first, last) in [(1, 3000), (3001, 3100)] {
        let mut relay = world.relay();
        world.stream_many(first, last, 7).await;
        assert_stored_once_in_order(&world, last).await;
        assert_eq!(relay.metric("outbox_inbox_copies_total{queue=\"stream\"}").await, 0.0);
        relay.kill();
    }
    assert_eq!(world.number("SELECT count(DISTINCT ordering_key) FROM outbox.inbox").await, 7);
}

#[tokio::test]
async fn past_the_backlog_the_rest_wait_in_the_queue_and_only_processed_rows_expire() {
    let mut world = World::new().await;
    fill(&world, 1, 9000).await;
    let relay = intake(world.set("inbox.max_backlog", 100).set("inbox.keep", "0s").set("relay.sweep_interval", "1s"));
    relay.logs("inbox.max_backlog").await;
    eventually("the intake has stopped", async || relay.metric(TAKING).await == 0.0).await;
    assert!(world.depth("inbox").await > 3000);
    world.sql("SELECT outbox.inbox_done(id) FROM outbox.inbox_claim('inbox', 5)").await;
    relay.metric_becomes("outbox_inbox_pruned_total", 5.0).await;
    assert_eq!(world.number(ROWS).await as usize + world.depth("inbox").await, 8995);
    world.sql("UPDATE outbox.inbox SET processed_at = now()").await;
    relay.metric_becomes(TAKING, 1.0).await;
}

#[tokio::test]
async fn a_missing_queue_is_named_and_delays_no_other() {
    let mut world = World::new().await;
    let relay = world.set("inbox.queues", "later,inbox").relay();
    relay.logs("no queue 'later'").await;
    world.insert_many(1, 10, 7).await;
    assert_stored_once_in_order(&world, 10).await;
    world.queue("later", "classic", &[]).await;
    relay.metric_becomes("outbox_inbox_taking{queue=\"later\"}", 1.0).await;
}

#[tokio::test]
async fn a_stream_that_is_made_anew_is_read_from_its_start() {
    let mut world = World::new().await;
    // A shorter one, a longer one, and one that begins as the last did.
    for (bodies, rows) in [("abcde", 5), ("fg", 7), ("hijk", 11), ("hlmnop", 16)] {
        world.channel.queue_delete("stream".into(), Default::default()).await.unwrap();
        world.queue("stream", "stream", &[]).await;
        for body in bodies.bytes() {
            let properties = BasicProperties::default().with_message_id(body.to_string().into());
            world
                .channel
                .basic_publish("".into(), "stream".into(), Default::default(), &[body], properties)
                .await
                .unwrap();
        }
        let mut relay = world.set("inbox.queues", "stream").spawn(&["run", "--inbox"]);
        world.number_becomes(ROWS, rows).await;
        assert_eq!(relay.log().contains("made anew"), rows > 5);
        relay.stop().await.succeeded();
    }
}

#[tokio::test]
async fn a_key_stays_one_key_in_a_database_that_lacks_some_letters() {
    let mut world = World::new().await;
    world.sql(&format!("CREATE DATABASE {}_latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0", world.name)).await;
    world.sql(r#"INSERT INTO outbox.messages (routing_key, ordering_key, payload) VALUES ('inbox', 'josé', '"é"'), ('inbox', 'josé', '"€"')"#).await;
    world.relay_all().await.succeeded();
    world.database_url += "_latin";
    world.reconnect_database().await;
    let url = world.database_url.clone();
    world.set("DATABASE_URL", url).run("migrate").await.succeeded();
    let _relay = intake(&mut world);
    world.number_becomes(ROWS, 2).await;
    assert_eq!(world.texts("SELECT payload FROM outbox.inbox_claim('inbox', 9)").await, ["\"é\""]);
}

#[tokio::test]
async fn a_listener_hears_of_a_retry_that_comes_due_and_of_a_row_revived_by_hand() {
    let mut world = World::new().await;
    let relay = intake(world.set("retry.initial_backoff", "2s").set("relay.sweep_interval", "1s"));
    fill(&world, 1, 1).await;
    world.number_becomes(ROWS, 1).await;
    for change in ["SELECT", "UPDATE outbox.inbox SET available_at = NULL, claimed_with = NULL"] {
        world.sql("SELECT outbox.inbox_fail(id, 'busy') FROM outbox.inbox_claim('inbox') WHERE attempts = 1").await;
        let mut listener = sqlx::postgres::PgListener::connect(&world.database_url).await.unwrap();
        listener.listen("outbox_inbox").await.unwrap();
        world.sql(change).await;
        eventually("a wake-up leads to the row", async || {
            let is_woken = tokio::time::timeout(Duration::from_secs(1), listener.recv()).await.is_ok();
            is_woken && world.sql("SELECT FROM outbox.inbox_claim('inbox')").await.len() == 1
        })
        .await;
    }
    assert!(!relay.log().contains("failing"), "{}", relay.log());
}
