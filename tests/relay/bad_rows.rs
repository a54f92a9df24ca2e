//! Promise 4: a bad row hurts only its own key.

use std::collections::HashMap;

use crate::support::{ScriptedBroker, Server, World, cpu_seconds, eventually, variable};

const ERRORS: &str = "SELECT concat_ws(' ', state, reason, last_error) FROM outbox.unpublished ORDER BY id";

fn most_copies(received: &[i64]) -> usize {
    let mut copies = HashMap::new();
    received.iter().for_each(|number| *copies.entry(number).or_default() += 1);
    copies.into_values().max().unwrap()
}

#[tokio::test]
async fn a_missing_or_internal_exchange_is_charged_to_its_row_alone_and_a_forbidden_one_to_none() {
    let mut world = World::new().await;
    world.exchange("internal", true, &[]).await;
    world.exchange("forbidden", false, &[]).await;
    world.bind("inbox", "forbidden", "ok").await;
    world.insert_many(1, 2000, 0).await;
    world.sql("UPDATE outbox.messages SET exchange = (ARRAY['missing', 'internal', 'forbidden'])[id / 500] WHERE id IN (500, 1000, 1500)").await;
    let account = world.write_only_account("^(events|missing|internal)$", "secret").await;
    let _relay = world.retry_quickly().set("AMQP_URL", account).relay();
    world.unpublished_becomes(3).await;
    world.number_becomes("SELECT count(*) FROM outbox.failures WHERE attempts > 5", 2).await;
    assert_eq!(world.number("SELECT attempts FROM outbox.failures WHERE exchange = 'forbidden'").await, 0);
    let errors = world.texts(ERRORS).await;
    for (error, cause) in errors.iter().zip(["no exchange 'missing'", "internal exchange", "'forbidden'"]) {
        assert!(error.starts_with("retrying rejected") && error.contains(cause), "{error}");
    }
    assert_eq!(world.received().await.len(), 1997);

    world.exchange("missing", false, &[]).await;
    world.bind("inbox", "missing", "ok").await;
    world.write_only_account(".*", "secret").await;
    world.unpublished_becomes(1).await;
    assert_eq!(world.received().await.iter().sum::<i64>(), 500 + 1500);
}

#[tokio::test]
async fn an_exchange_deleted_while_in_use_costs_good_rows_one_extra_copy_at_most() {
    let mut world = World::new().await;
    world.exchange("doomed", false, &[]).await;
    world.bind("inbox", "doomed", "ok").await;
    let _relay = world.set("retry.initial_backoff", "1h").relay();
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, payload) VALUES ('doomed', 'ok', '0'), ('events', 'ok', '-1')").await;
    world.unpublished_becomes(0).await;
    world.channel.exchange_delete("doomed".into(), Default::default()).await.unwrap();

    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, payload)
             SELECT CASE n % 1000 WHEN 501 THEN 'doomed' ELSE 'events' END, 'ok', to_json(n) FROM generate_series(1, 3000) n",
        )
        .await;
    world.unpublished_becomes(3).await;
    world.number_becomes("SELECT count(*) FROM outbox.failures", 3).await;
    assert_eq!(world.texts("SELECT DISTINCT exchange FROM outbox.failures").await, ["doomed"]);
    assert!(most_copies(&world.received().await) <= 2);
}

#[tokio::test]
async fn failing_rows_ten_windows_deep_let_a_good_row_by_and_stay_quiet() {
    let mut world = World::new().await;
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload) SELECT 'events', 'unbound', n, '0' FROM generate_series(1, 10240) n").await;
    world.insert("ok", "good", 1).await;
    let relay = world.set("retry.initial_backoff", "1h").relay();
    world.unpublished_becomes(10_240).await;
    let busy = cpu_seconds(relay.pid());
    relay.metric_becomes("outbox_messages{state=\"retrying\"}", 10_240.0).await;
    assert!(cpu_seconds(relay.pid()) - busy < 0.5);
    assert_eq!(relay.failures("returned").await, 10_240.0);
    assert!(relay.log().lines().count() < 12, "{}", relay.log());
}

#[tokio::test]
async fn a_row_is_dead_but_kept_after_its_last_attempt() {
    let mut world = World::new().await;
    world.insert("unbound", "a", 1).await;
    world.insert("ok", "a", 2).await;
    let relay = world.retry_quickly().set("retry.max_attempts", 3).relay();
    eventually("it is dead", async || world.states().await == ["dead", "held"]).await;
    assert_eq!(world.texts(ERRORS).await[0], "dead returned returned by the broker: 312 NO_ROUTE");
    assert_eq!(relay.failures("returned").await, 3.0);
}

#[tokio::test]
async fn a_body_above_the_brokers_limit_fails_alone_with_both_sizes() {
    let broker = Server::started("rabbitmq", "max_message_size = 100000\n").await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    world.insert_many(1, 600, 0).await;
    world.sql("UPDATE outbox.messages SET payload = to_json(repeat('x', 149998)) WHERE id = 300").await;
    world.set("retry.initial_backoff", "1h").relay_all().await.failed_with(1, "1 row failed");
    let error = world.texts(ERRORS).await.remove(0);
    assert!(error.contains("rejected") && error.contains("150000") && error.contains("100000"), "{error}");
    assert!(most_copies(&world.received().await) <= 2);
}

#[tokio::test]
async fn a_row_above_the_byte_cap_goes_alone_and_one_above_the_size_limit_is_dead() {
    let mut world = World::new().await;
    world.insert_many(1, 9, 0).await;
    world
        .sql("UPDATE outbox.messages SET payload = to_json(repeat('x', id::int * 100000 - 2)) WHERE id IN (2, 6)")
        .await;
    world.set("relay.max_unconfirmed_bytes", "64KiB").set("relay.max_message_size", "500kB");
    world.relay_all().await.failed_with(1, "1 row failed");
    assert_eq!(world.texts(ERRORS).await, ["dead invalid payload: 600000 bytes, and relay.max_message_size is 500000"]);
    assert_eq!(world.drain("inbox").await.iter().map(|delivery| delivery.data.len()).sum::<usize>(), 200_007);
}

#[tokio::test]
async fn headers_are_measured_against_the_negotiated_frame() {
    for (parameters, bytes, limit) in [("", 200 << 10, "131072"), ("?frame_max=8192", 10 << 10, "8192")] {
        let mut world = World::new().await;
        world.insert_many(1, 3, 0).await;
        world.sql(&format!("UPDATE outbox.messages SET headers = jsonb_build_object('h', repeat('x', CASE id WHEN 2 THEN {bytes} ELSE 7000 END))")).await;
        let url = format!("{}{parameters}", world.amqp_url);
        let run = world.set("AMQP_URL", url).relay_all().await.failed_with(1, "1 row failed");
        let error = world.texts(ERRORS).await.remove(0);
        assert!(error.starts_with("dead invalid headers:") && error.ends_with(limit), "{error}");
        assert!(!run.stderr.contains("lost the broker"));
        assert_eq!(world.received().await, [1, 3]);
    }
}

#[tokio::test]
async fn each_short_string_takes_255_bytes_and_no_more() {
    let world = World::new().await;
    let longest = "x".repeat(255);
    world.exchange(&longest, false, &[]).await;
    world.bind("inbox", &longest, "#").await;
    let fields = [
        "exchange",
        "routing_key",
        "message_id",
        "content_type",
        "content_encoding",
        "message_type",
        "correlation_id",
        "reply_to",
    ];
    world
        .sql(&format!(
            "INSERT INTO outbox.messages ({}, payload) VALUES ({}'1')",
            fields.join(", "),
            format!("'{longest}', ").repeat(8)
        ))
        .await;
    let mut expected = Vec::new();
    for field in fields {
        for text in ["x".repeat(256), "é".repeat(128)] {
            world.insert("ok", "", 0).await;
            world.sql(&format!("UPDATE outbox.messages SET {field} = '{text}' WHERE id = lastval()")).await;
            expected.push(format!("dead invalid {field}: longer than the 255 bytes that AMQP allows"));
        }
    }
    world.relay_all().await.failed_with(1, "16 rows failed");
    assert_eq!(world.texts(ERRORS).await, expected);
    let arrived = world.drain("inbox").await;
    assert_eq!(arrived[0].properties.reply_to().as_ref().unwrap().as_str(), longest);
}

#[tokio::test]
async fn a_field_that_cannot_be_sent_makes_its_row_dead_and_is_named() {
    let world = World::new().await;
    let deep = format!(r#"headers = '{{"h":{}1{}}}'"#, "[".repeat(200), "]".repeat(200));
    let long_name = format!(r#"headers = '{{"{}":1}}'"#, "x".repeat(256));
    let cases = [
        ("ttl_ms = -1", "ttl_ms:"),
        ("ttl_ms = 9223372036854775807", "ttl_ms:"),
        ("priority = 300", "priority:"),
        ("priority = -1", "priority:"),
        ("reply_to = 'amq.rabbitmq.reply-to'", "reply_to:"),
        (r#"headers = '{"CC":"x"}'"#, "headers: CC"),
        ("headers = '[1]'", "headers: must be a JSON object"),
        (r#"headers = '{"h":9223372036854775808}'"#, r#"headers: "h" has a number"#),
        (r#"headers = '{"h":1e400}'"#, r#"headers: "h" has a number"#),
        (r#"headers = '{"h":0.12345678901234567890123}'"#, r#"headers: "h" has a number"#),
        (&deep, r#"headers: "h" is nested"#),
        (&long_name, "headers: has a name of 256 bytes"),
    ];
    for change in cases.iter().map(|(change, _)| *change).chain(["headers = 'null'", "created_at = 'infinity'"]) {
        world.insert("ok", "", 1).await;
        world.sql(&format!("UPDATE outbox.messages SET {change} WHERE id = lastval()")).await;
    }
    world.relay_all().await.failed_with(1, "12 rows failed");
    for (error, (_, field)) in world.texts(ERRORS).await.iter().zip(cases) {
        assert!(error.starts_with(&format!("dead invalid {field}")), "{error}");
    }
    assert_eq!(world.received().await, [1, 1]);
}

#[tokio::test]
async fn a_row_that_closes_the_connection_is_found_and_charged() {
    let broker = ScriptedBroker::start(|peer, publish| match publish.number {
        13 => peer.hang_up(),
        _ => peer.ack(&publish, false),
    });
    let mut world = World::new().await;
    world.insert_many(1, 30, 0).await;
    world
        .set("AMQP_URL", &broker.url)
        .set("retry.initial_backoff", "1h")
        .relay_all()
        .await
        .failed_with(1, "1 row failed");
    assert_eq!(world.texts("SELECT id FROM outbox.failures").await, ["13"]);
    assert!(world.texts(ERRORS).await[0].contains("closes each time this row is sent"));
}

#[tokio::test]
async fn many_routing_keys_and_missing_exchanges_keep_series_and_memory_bounded() {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, payload)
             SELECT CASE n % 101 WHEN 0 THEN 'missing ' || n ELSE 'events' END, 'ok.' || n, '0' FROM generate_series(1, 101000) n",
        )
        .await;
    let relay = world.set("retry.initial_backoff", "1h").relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 1000).await;
    relay.metric_becomes("outbox_publish_failures_total{reason=\"rejected\"}", 1000.0).await;
    relay.metric_becomes("outbox_published_total", 100_000.0).await;
    let metrics = relay.get("/metrics").await.1;
    let (by_exchange, others): (Vec<_>, Vec<_>) =
        metrics.lines().partition(|line| line.starts_with("outbox_exchange_"));
    assert!(by_exchange.len() <= 3 * 52 && others.len() < 150, "{metrics}");
    assert!(world.open_channels().await < 10);
    assert_eq!(relay.metric("outbox_broker_connections_total").await, 1.0);
    assert!(relay.peak_megabytes() < 48.0 && relay.log().lines().count() < 12);
}

#[tokio::test]
async fn a_row_whose_mark_is_refused_is_named_and_stops_no_other() {
    let world = World::new().await;
    world.insert_many(1, 5000, 100).await;
    world.sql("ALTER TABLE outbox.messages ADD CONSTRAINT picky CHECK (id <> 77) NOT VALID").await;
    let relay = world.relay();
    world.unpublished_becomes(1).await;
    relay.logs("row 77 is confirmed but cannot be marked").await;
    world.sql("ALTER TABLE outbox.messages DROP CONSTRAINT picky").await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 5000);
}

#[tokio::test]
async fn text_that_is_not_utf8_makes_only_its_row_dead() {
    let mut world = World::new().await;
    world.sql(&format!("CREATE DATABASE {}_ascii TEMPLATE template0 ENCODING 'SQL_ASCII'", world.name)).await;
    world.database_url += "_ascii";
    let url = world.database_url.clone();
    world.set("DATABASE_URL", url).command(&["migrate"]).await.succeeded();
    world.session(r"INSERT INTO outbox.messages (routing_key, payload) VALUES ('inbox', '1'), ('inbox', to_json(E'\xff'::text))").await;
    world.relay_all().await.failed_with(1, "1 row failed");
    assert!(world.command(&["failed", "list"]).await.stdout.contains("payload: invalid byte sequence"));
    assert_eq!(world.received().await, [1]);
}
