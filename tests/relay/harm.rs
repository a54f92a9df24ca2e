//! Promise 5: the producer comes first.

use crate::support::{Proxy, Server, World, eventually};

#[tokio::test]
async fn a_flood_with_the_broker_down_fills_no_queue_and_leaves_no_transaction_open() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    proxy.go_down();
    let relay = world.set("AMQP_URL", &proxy.url).relay();
    relay.logs("commits wake the relay").await;
    let insert = World::insertion("ok", "", 0);
    world
        .sql(&format!(
            "DO $$ BEGIN FOR i IN 1..20000 LOOP SET LOCAL synchronous_commit = off; {insert}; COMMIT; END LOOP; END $$"
        ))
        .await;
    relay.metric_reaches("outbox_messages{state=\"pending\"}", 19_000.0).await;
    assert_eq!(world.number("SELECT (pg_notification_queue_usage() < 0.001)::int").await, 1);
    let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'";
    assert_eq!(world.number(open).await, 0);
    assert!(relay.peak_megabytes() < 48.0);
}

#[tokio::test]
async fn a_producer_can_use_two_phase_commit_and_its_row_is_not_overtaken() {
    let postgres = Server::started("postgres", "max_prepared_transactions = 4\n").await;
    let mut world = World::on(&postgres.url(), None).await.furnished().await;
    let relay = world.set("relay.sweep_interval", "1h").relay();
    relay.logs("max_prepared_transactions").await;
    world.sql(&format!("BEGIN; {}; PREPARE TRANSACTION 'order'", World::insertion("ok", "a", -1))).await;
    world.insert_many(1, 3000, 1).await;
    world.unpublished_becomes(0).await;
    world.sql("COMMIT PREPARED 'order'").await;
    world.insert("ok", "a", -2).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await[3000..], [-1, -2]);
}

#[tokio::test]
async fn wrong_statistics_never_make_the_relay_scan_the_table() {
    const TUPLES_READ: &str =
        "SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid)
                               FROM pg_stat_user_tables t WHERE relname = 'messages'";
    let world = World::new().await;
    world.sql("ALTER TABLE outbox.messages SET (autovacuum_enabled = false); ANALYZE outbox.messages").await;
    // First the table is believed empty, then believed to be all pending.
    for (change, times_read) in [("SELECT", 1), ("ANALYZE outbox.messages", 2)] {
        world.insert_many(1, 200_000, 20).await;
        world.sql(change).await;
        let mut relay = world.relay();
        relay.metric_reaches("outbox_published_total", 5000.0).await;
        relay.stop().await.succeeded();
        let others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'";
        world.number_becomes(others, 0).await;
        let read = world.number(TUPLES_READ).await;
        assert!(read > 5000 && read < times_read * 500_000, "{read} tuples read");
        world.sql("TRUNCATE outbox.messages").await;
    }
}

#[tokio::test]
async fn huge_rows_are_bounded_by_the_byte_cap_in_the_read_as_well() {
    let world = World::new().await;
    world.queue("sink", "classic", &[("x-max-length", lapin::types::AMQPValue::LongInt(1))]).await;
    // Small rows first, so that the reader asks for a full page when it meets the large ones.
    world.insert_many(1, 3000, 0).await;
    world.sql(&format!("ALTER DATABASE {} SET temp_file_limit = 0", world.name)).await;
    world
        .sql(
            "CREATE TEMP TABLE body AS SELECT convert_to(repeat('x', 10 << 20), 'UTF8') AS bytes;
             INSERT INTO outbox.messages (routing_key, payload_bytes) SELECT 'sink', bytes FROM body, generate_series(1, 100)",
        )
        .await;
    world.sql("INSERT INTO outbox.messages (routing_key, reply_to, payload) SELECT 'x', repeat('x', 1 << 20), '0' FROM generate_series(1, 300)").await;
    let relay = world.relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 300).await;
    world.unpublished_becomes(300).await;
    assert!(relay.peak_megabytes() < 160.0, "{} MB", relay.peak_megabytes());
    assert!(!relay.log().contains("ERROR"), "{}", relay.log());
}

#[tokio::test]
async fn retention_deletes_expired_published_rows_only_and_skips_locks() {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, created_at, published_at, available_at, payload)
             SELECT 'events', CASE n WHEN 70000 THEN repeat('x', 256) ELSE 'ok' END, now() - interval '30 days',
                    CASE WHEN n = 90000 THEN now() WHEN n NOT IN (70000, 80000) THEN now() - interval '8 days' END,
                    CASE n WHEN 80000 THEN now() + interval '1 day' END, '0'
             FROM generate_series(1, 200000) n",
        )
        .await;
    let _lock = world.session("BEGIN; SELECT FROM outbox.messages WHERE id = 5 FOR UPDATE").await;
    let mut keeper = world.set("retention.keep", "Forever").relay().active().await;
    keeper.metric_becomes("outbox_messages{state=\"dead\"}", 1.0).await;
    assert_eq!(keeper.metric("outbox_pruned_total").await, 0.0);
    keeper.stop().await.succeeded();

    let relay = world.set("retention.keep", "7d").relay();
    relay.metric_becomes("outbox_pruned_total", 199_996.0).await;
    assert_eq!(world.texts("SELECT id FROM outbox.messages ORDER BY id").await, ["5", "70000", "80000", "90000"]);
}

#[tokio::test]
async fn keeping_for_no_time_deletes_a_row_on_its_confirm() {
    let mut world = World::new().await;
    world.insert_many(1, 100, 3).await;
    world.insert("unbound", "", 0).await;
    world.set("retention.keep", "0s").relay_all().await.failed_with(1, "1 row failed");
    assert_eq!(world.texts("SELECT routing_key FROM outbox.messages").await, ["unbound"]);
}

#[tokio::test]
async fn migrations_at_once_all_succeed_and_touch_nothing_of_the_service() {
    let world = World::bare().await;
    world.sql("CREATE TABLE _sqlx_migrations AS SELECT 42 AS version").await;
    for round in 0..2 {
        let _writer = world
            .session(&if round == 0 { "SELECT".into() } else { format!("BEGIN; {}", World::insertion("ok", "", 1)) })
            .await;
        for mut migrate in [(); 3].map(|()| world.spawn(&["migrate"])) {
            migrate.finish().await.succeeded();
        }
    }
    assert_eq!(world.texts("SELECT version FROM _sqlx_migrations").await, ["42"]);
    assert_eq!(world.number("SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace").await, 1);
}

/// Makes the roles of docs/deploying.md with its own SQL, and returns their URLs.
async fn documented_roles(world: &World) -> [String; 3] {
    let guide = include_str!("../../docs/deploying.md");
    let mut grants =
        guide.split("```sql\n").find(|block| block.contains("GRANT")).unwrap().split("```").next().unwrap().to_owned();
    let mut urls = Vec::new();
    for role in ["my_service", "outbox_relay", "outbox_operator"] {
        let own = format!("{}_{role}", world.name);
        world.sql(&format!("CREATE ROLE {own} LOGIN")).await;
        grants = grants.replace(role, &own);
        urls.push(world.database_url.replace("postgres@", &format!("{own}@")));
    }
    world.sql(&grants).await;
    urls.try_into().unwrap()
}

#[tokio::test]
async fn the_documented_grants_are_enough_for_each_role() {
    let mut world = World::new().await;
    let [_, relay_url, operator_url] = documented_roles(&world).await;
    let inserts = ["ok", "typo", "junk"].map(|routing_key| World::insertion(routing_key, "", 1)).join(";");
    world.sql(&format!("SET ROLE {}_my_service; {inserts}; RESET ROLE", world.name)).await;
    let account = world.write_only_account("^events$", "secret").await;
    world.set("AMQP_URL", account).set("retention.keep", "1s").set("relay.sweep_interval", "100ms");
    let relay = world.set("DATABASE_URL", relay_url).relay();
    relay.metric_becomes("outbox_pruned_total", 1.0).await;
    assert!(world.command(&["doctor"]).await.stdout.contains("enough to relay"));

    world.command(&["failed", "discard", "3", "--yes"]).await.failed_with(1, "grants");
    assert_eq!(world.states().await, ["retrying", "retrying"]);
    world.set("DATABASE_URL", operator_url);
    for command in ["status", "failed retry 2 --set-routing-key ok", "failed discard 3 --yes", "replay --all"] {
        world.command(&command.split(' ').collect::<Vec<_>>()).await.succeeded();
    }
    world.unpublished_becomes(0).await;
    assert!(!relay.log().contains("ERROR"), "{}", relay.log());
}

#[tokio::test]
async fn row_security_that_hides_rows_is_a_loud_error() {
    let mut world = World::new().await;
    let [_, relay_url, _] = documented_roles(&world).await;
    world.insert("ok", "", 1).await;
    world.sql("ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY").await;
    world.set("DATABASE_URL", relay_url);
    for command in ["status", "doctor"] {
        world.command(&[command]).await.failed_with(1, "BYPASSRLS");
    }
    let relay = world.relay();
    relay.logs("BYPASSRLS").await;
    eventually("it is not ready", async || relay.get("/readyz").await.0 == 503).await;
    assert!(relay.metric("outbox_messages{state=\"pending\"}").await.is_nan());

    world.sql(&format!("ALTER ROLE {}_outbox_relay BYPASSRLS", world.name)).await;
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn a_database_with_odd_defaults_is_relayed_all_the_same() {
    let world = World::new().await;
    for setting in [
        "default_transaction_isolation = serializable",
        "bytea_output = escape",
        "standard_conforming_strings = off",
        "DateStyle = 'German'",
        "TimeZone = 'Asia/Kathmandu'",
        "extra_float_digits = -10",
        "search_path = ''",
    ] {
        world.sql(&format!("ALTER DATABASE {} SET {setting}", world.name)).await;
    }
    world.sql(r"INSERT INTO outbox.messages (routing_key, payload_bytes, created_at) VALUES ('inbox', '\x5c00ff', to_timestamp(1712345678)), ('it''s \', '', now())").await;
    world.relay_all().await.failed_with(1, "1 row failed");
    let delivery = world.drain("inbox").await.remove(0);
    assert_eq!((&delivery.data[..], *delivery.properties.timestamp()), (&b"\\\0\xff"[..], Some(1_712_345_678)));
    assert_eq!(world.texts("SELECT routing_key FROM outbox.failures").await, [r"it's \"]);
}

#[tokio::test]
async fn a_long_import_takes_one_lock_for_its_wake_up() {
    let world = World::new().await;
    let insert = World::insertion("ok", "", 0);
    let _import = world
        .session(&format!("BEGIN; DO $$ BEGIN FOR i IN 1..20 LOOP {insert}; PERFORM pg_sleep(0.02); END LOOP; END $$"))
        .await;
    let locks = "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory' AND datname = current_database()";
    assert_eq!(world.number(locks).await, 1);
}
