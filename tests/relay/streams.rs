//! Rows for listed streams: what arrives, where, and what fails alone.

use std::process::Command;

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::support::{Process, Proxy, World, assert_first_deliveries_in_order, free_port, numbers, variable};

/// What a client that we did not write makes of it.
async fn by_stream_client(world: &World, script: &str, arguments: &[&str]) -> Value {
    let home = variable("STREAM_CLIENTS");
    let mut command = Command::new(if script.ends_with(".py") { format!("{home}/bin/python") } else { "node".into() });
    command.arg(format!("{}/tests/clients/{script}", env!("CARGO_MANIFEST_DIR")));
    command.arg(format!("{}/{}", variable("STREAM_URL"), world.name)).args(arguments);
    Process::spawn(command.env("NODE_PATH", format!("{home}/node_modules"))).finish().await.succeeded().json()
}

#[tokio::test]
async fn both_kinds_of_consumer_get_the_properties_and_headers() {
    let world = World::with_stream().await;
    world
        .sql(
            r#"INSERT INTO outbox.messages (routing_key, message_id, message_type, correlation_id, reply_to, content_encoding, priority, ttl_ms, created_at, headers, payload)
               SELECT key, 'm', 'paid', 'c', 'replies', 'utf-8', 7, 315360000000, '2027-01-02 03:04:05.678Z',
                      '{"text": "é", "n": -5, "half": 0.5, "yes": true, "none": null, "x-own": "o"}', to_json(repeat('b', 300))
               FROM unnest(ARRAY['stream', 'inbox']) key"#,
        )
        .await;
    world.relay_all().await.succeeded();
    let expected = json!([{
        "body": format!("\"{}\"", "b".repeat(300)),
        "properties": {
            "message_id": "m", "reply_to": "replies", "correlation_id": "c", "content_type": "application/json",
            "content_encoding": "utf-8", "creation_time": 1_798_859_045_678_i64, "group_id": "outbox-relay:1",
        },
        "annotations": { "x-basic-delivery-mode": 2, "x-basic-type": "paid", "x-basic-priority": 7, "x-basic-expiration": "315360000000" },
        "headers": { "half": 0.5, "n": -5, "none": null, "text": "é", "x-own": "o", "yes": true },
    }]);
    assert_eq!(by_stream_client(&world, "read.py", &["stream", "1"]).await, expected);

    let ([streamed], [queued]) =
        (world.drain("stream").await.try_into().unwrap(), world.drain("inbox").await.try_into().unwrap());
    let own_headers = |delivery: &lapin::message::Delivery| {
        let mut headers = delivery.properties.headers().as_ref().unwrap().inner().clone();
        headers.retain(|name, _| !["x-stream-offset", "x-delivery-count"].contains(&name.as_str()));
        delivery.properties.clone().with_headers(headers.into()).with_app_id("".into())
    };
    assert_eq!((own_headers(&streamed), &streamed.data), (own_headers(&queued), &queued.data));
    assert_eq!((streamed.exchange.as_str(), streamed.routing_key.as_str()), ("", "stream"));
}

#[tokio::test]
async fn a_declared_super_stream_gets_each_key_in_the_partition_that_a_client_picks() {
    let mut world = World::with_stream().await;
    world.configure(
        "[topology]\nsuper_streams = [{ name = 'orders', partitions = 3, arguments = { x-max-age = '7D' } }]",
    );
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload) SELECT 'orders', 'paid', 'é' || n % 30, to_json(n) FROM generate_series(1, 3000) n").await;
    world.set("streams.names", "orders").relay_all().await.succeeded();
    assert!(world.run("doctor").await.succeeded().stdout.contains("a super stream of 3 partitions"));

    let keys: Vec<String> = (0..30).map(|key| format!("é{key}")).collect();
    let picked = by_stream_client(
        &world,
        "route.js",
        &Vec::from_iter(["orders"].into_iter().chain(keys.iter().map(String::as_str))),
    )
    .await;
    let mut all = Vec::new();
    for partition in ["orders-0", "orders-1", "orders-2"] {
        let deliveries = world.drain(partition).await;
        assert_eq!((deliveries[0].exchange.as_str(), deliveries[0].routing_key.as_str()), ("orders", "paid"));
        assert!(numbers(&deliveries).iter().all(|&number| picked[number as usize % 30] == partition));
        all.extend(numbers(&deliveries));
    }
    assert_first_deliveries_in_order(&all, 3000, 30);
}

#[tokio::test]
async fn a_key_keeps_its_order_across_a_queue_and_a_stream() {
    let mut world = World::with_stream().await;
    // Both ways end in one stream, which shows the order. An exchange may share a listed stream's name.
    world.exchange("stream", false, &[]).await;
    world.bind("stream", "stream", "#").await;
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload) SELECT CASE WHEN n % 7 < 2 THEN 'stream' ELSE '' END, 'stream', n % 5, to_json(n) FROM generate_series(1, 3000) n").await;
    world.set("relay.ordering", "pipelined").relay_all().await.succeeded();
    let received = world.streamed().await;
    assert_first_deliveries_in_order(&received, 3000, 5);
    assert_eq!(received.len(), 3000);
    assert_eq!(world.number("SELECT last FROM outbox.stream_writers").await, 2143);
}

#[tokio::test]
async fn a_row_that_is_too_large_or_cannot_be_mapped_fails_alone() {
    let world = World::with_stream().await;
    world
        .sql(
            r#"INSERT INTO outbox.messages (routing_key, ordering_key, headers, content_type, payload) VALUES
               ('stream', 'a', NULL, NULL, '1'), ('stream', 'a', NULL, NULL, to_json(repeat('x', 1048500))), ('stream', 'a', NULL, NULL, '3'),
               ('stream', 'b', '{"list": [1]}', NULL, '4'), ('stream', 'c', NULL, 'tëxt', '5'),
               ('stream', 'd', NULL, NULL, to_json(repeat('x', 1048000))), ('stream', 'd', NULL, NULL, '7')"#,
        )
        .await;
    world.relay_all().await.failed_with(1, "3 rows failed");
    let errors = world.texts("SELECT last_error FROM outbox.failures ORDER BY id").await;
    for (error, words) in errors.iter().zip(["frame_max", r#"headers: "list""#, "content_type"]) {
        assert!(error.contains(words), "{errors:?}");
    }
    assert_eq!(
        (world.states().await, world.drain("stream").await.len()),
        (["dead", "held", "dead", "dead"].map(String::from).into(), 3)
    );
}

#[tokio::test]
async fn a_missing_stream_or_plugin_delays_only_its_own_rows() {
    let mut world = World::with_stream().await;
    let port = Proxy::to(&variable("STREAM_URL"));
    port.go_down();
    world.sql("INSERT INTO outbox.messages (routing_key, ordering_key, payload) VALUES ('late', 'a', '1'), ('inbox', 'a', '2'), ('stream', 'b', '3'), ('inbox', 'c', '4')").await;
    let nothing_there = format!("rabbitmq-stream://127.0.0.1:{}", free_port());
    world
        .set("streams.names", "stream,late")
        .set("streams.url", nothing_there)
        .run("doctor")
        .await
        .failed_with(1, "rabbitmq-plugins enable rabbitmq_stream");
    let relay = world.set("streams.url", &port.url).relay();
    relay.metric_becomes(r#"outbox_destinations_shut{reason="unavailable"}"#, 2.0).await;
    world.unpublished_becomes(3).await;

    port.come_up();
    world.unpublished_becomes(2).await;
    world.run("doctor").await.failed_with(1, r#"there is no stream "late""#);
    relay.metric_becomes(r#"outbox_destinations_shut{reason="unavailable"}"#, 1.0).await;
    assert!(world.run("show 2").await.succeeded().stdout.contains("is shut (unavailable)"));
    world.queue("late", "stream", &[]).await;
    world.unpublished_becomes(0).await;
    assert_eq!((world.received().await, world.streamed().await, world.attempts().await), (vec![4, 2], vec![3], 0));
}

#[tokio::test]
async fn write_permission_on_the_stream_is_enough_and_a_replay_is_a_new_message() {
    let mut world = World::with_stream().await;
    world.stream_many(1, 3, 1).await;
    let account = world.write_only_account("^events$", "secret").await;
    world.set("AMQP_URL", account).run("doctor").await.failed_with(1, "grant it write");
    world.write_only_account("^stream$", "secret").await;
    for command in ["run --until-empty", "replay --all", "run --until-empty"] {
        world.run(command).await.succeeded();
    }
    assert_eq!(world.streamed().await, [1, 2, 3, 1, 2, 3]);
}

#[tokio::test]
async fn doctor_points_out_a_stream_that_is_fed_over_amqp() {
    let mut world = World::new().await;
    world.queue("stream", "stream", &[("x-max-age", AMQPValue::LongString("7D".into()))]).await;
    world.sql("INSERT INTO outbox.messages (routing_key, payload) VALUES ('stream', '1'), ('inbox', '2'), ('nowhere', '3')").await;
    let report = world.run("doctor").await.succeeded().stdout;
    assert!(report.contains(r#""stream" is fed over AMQP"#) && report.matches("fed over").count() == 1, "{report}");
    assert!(!world.list_stream().run("doctor").await.succeeded().stdout.contains("fed over"));
    world.set("AMQP_URL", "amqps://localhost").run("run").await.failed_with(2, "rabbitmq-stream+tls://");
}

#[tokio::test]
async fn an_exchange_that_has_a_missing_streams_name_routes_as_ever() {
    let mut world = World::with_stream().await;
    world.queue("other", "stream", &[]).await;
    world.unbind("inbox", "events", "ok.#").await;
    for stream in ["stream", "other"] {
        world.bind(stream, "events", "ok").await;
    }
    world.insert_many(1, 20, 20).await;
    let _relay = world.set("streams.names", "events").relay();
    world.unpublished_becomes(0).await;
    assert_eq!(world.streamed().await.len(), 20);
    world.run("doctor").await.failed_with(1, r#"there is no stream "events""#);
}

/// Whichever has the lease at first, one of the two rounds needs a handover.
async fn give_way_for_the_stream_port(schemas: &str) {
    let mut world = World::with_stream().await;
    let ports = [(); 2].map(|()| Proxy::to(&variable("STREAM_URL")));
    world.set("database.schema", schemas);
    let relays = [0, 1].map(|place| world.set("streams.url", &ports[place].url).relay());
    for (lost, first) in [(0, 1), (1, 11)] {
        ports[lost].go_down();
        ports[1 - lost].come_up();
        world.stream_many(first, first + 9, 3).await;
        world.unpublished_becomes(0).await;
        assert_eq!(relays[1 - lost].metric("outbox_published_total").await, 10.0);
    }
    assert_first_deliveries_in_order(&world.streamed().await, 20, 3);
}

#[tokio::test]
async fn a_replica_that_loses_the_stream_port_gives_way_to_one_that_has_it() {
    tokio::join!(give_way_for_the_stream_port("outbox"), give_way_for_the_stream_port("outbo*"));
}
