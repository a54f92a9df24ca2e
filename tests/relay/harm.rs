//! Promise 5: the producer comes first.

use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::{Proxy, Server, World, eventually, free_port, http_get};

#[tokio::test]
async fn a_flood_with_the_broker_down_takes_no_memory_and_leaves_no_transaction_open() {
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

/// Makes the roles of docs/deploying.md with its own command, and returns their URLs.
async fn documented_roles(world: &World) -> [String; 3] {
    let command = crate::support::snippets("deploying", "sh").remove(0) + " --print";
    world.roles(&world.command(&command.split_whitespace().skip(1).collect::<Vec<_>>()).await.succeeded().stdout).await
}

#[tokio::test]
async fn a_plain_owner_can_grant_on_either_kind_of_table_and_a_producer_reads_back_no_payload() {
    let mut world = World::bare().await;
    world.queue("inbox", "quorum", &[]).await;
    let [producer, relay, owner] =
        world.roles(&format!("ALTER DATABASE {} OWNER TO outbox_operator", world.name)).await;
    let grants = [format!("producer={}_my_service", world.name), format!("relay={}_outbox_relay", world.name)];
    let migrate = ["migrate", "--alter-table", "--grants", &grants[0], &grants[1]];
    world.set("DATABASE_URL", &owner).command(&migrate).await.succeeded();
    world.command(&["migrate", "--grants", "relay=nobody; --"]).await.failed_with(1, "each role must exist");
    let as_role = |role: &str, sql: &str| format!("SET LOCAL ROLE {}_{role}; {sql}", world.name);
    let statements = [
        as_role(
            "my_service",
            "INSERT INTO outbox.messages (routing_key, payload) VALUES ('inbox', '1') RETURNING id, message_id",
        ),
        as_role(
            "outbox_operator",
            "CREATE SCHEMA app; CREATE TABLE app.box (id serial PRIMARY KEY, queue text, payload json, sent boolean)",
        ),
        as_role("my_service", "INSERT INTO app.box (queue, payload) VALUES ('inbox', '2')"),
    ];
    world.sql(&statements[0]).await;
    world.set("DATABASE_URL", &relay).relay_all().await.succeeded();
    world.set("DATABASE_URL", producer).command(&["status"]).await.failed_with(1, "permission denied");
    let may_read =
        format!("SELECT has_column_privilege('{}_my_service', 'outbox.messages', 'payload', 'SELECT')", world.name);
    assert_eq!(world.texts(&may_read).await, ["f"]);

    world.sql(&statements[1]).await;
    let settings = world.set("DATABASE_URL", owner).command(&["init", "--table", "app.box", "-o", "-"]).await.stdout;
    world.configure(&settings).set("database.schema", "second").command(&migrate).await.succeeded();
    world.sql(&statements[2]).await;
    world.set("DATABASE_URL", relay).relay_all().await.succeeded();
    assert_eq!(world.received().await, [1, 2]);
}

#[tokio::test]
async fn another_tools_schema_migrations_is_named_and_left_alone() {
    let mut world = World::bare().await;
    world.sql("CREATE TABLE schema_migrations (version text); INSERT INTO schema_migrations VALUES ('20270101')").await;
    for command in ["migrate", "run", "doctor"] {
        world
            .set("database.schema", "public")
            .command(&[command])
            .await
            .failed_with(1, "another tool's schema_migrations");
    }
    assert_eq!(world.texts("SELECT version FROM schema_migrations").await, ["20270101"]);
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
    for command in [
        "status",
        "failed retry 2 --set-routing-key ok",
        "failed discard 3 --yes",
        "replay --all --wait",
        "pause",
        "resume",
        "cancel --key x --yes",
        "show 3",
        "erase 3 --yes",
    ] {
        world.run(command).await.succeeded();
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
async fn a_server_without_md5_takes_inserts_and_adopts_a_table() {
    let mut world = World::new().await;
    world.sql("ALTER FUNCTION pg_catalog.md5(text) RENAME TO disabled_for_fips").await;
    world.session(&World::insertion("ok", "", 1)).await;
    world.relay_all().await.succeeded();
    world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz)").await;
    world.adopt_events("sent_at = now()").await;
    world.sql("INSERT INTO events VALUES ('a', 'ok', 'a', '2')").await;
    world.relay_all().await.succeeded();
    assert_eq!(world.received().await, [1, 2]);
}

const WIDE_ROWS: &str = "INSERT INTO outbox.messages (routing_key, payload_bytes)
    SELECT 'inbox', convert_to(repeat('x', 500000), 'UTF8') FROM generate_series(1, 200)";
const SENDING: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'ClientWrite'";
const ALTER: &str = "SET LOCAL lock_timeout = '15s'; ALTER TABLE outbox.messages ADD COLUMN extra int";

#[tokio::test]
async fn a_link_that_stalls_in_mid_page_does_not_keep_the_table_locked() {
    let mut world = World::new().await;
    world.sql(WIDE_ROWS).await;
    let proxy = Proxy::to(&world.database_url);
    proxy.stall_after(100_000);
    world.set("DATABASE_URL", &proxy.url).set("database.timeout", "2s").set("relay.max_unconfirmed_bytes", "64MiB");
    let relay = world.relay();
    world.number_becomes(SENDING, 1).await;
    relay.signal(Signal::SIGSTOP);
    world.sql(ALTER).await;
}

#[tokio::test]
async fn a_relay_that_freezes_in_mid_page_on_a_unix_socket_does_not_keep_the_table_locked() {
    let mut postgres = Server::new("postgres", "");
    let directory = postgres.path().display().to_string();
    postgres.write("extra.conf", &format!("unix_socket_directories = '{directory}'\n"));
    postgres.start().await;
    let mut world = World::on(&postgres.url(), None).await.furnished().await;
    let url = format!("{}?host={directory}", world.database_url);
    let relay = world.set("DATABASE_URL", url).set("database.timeout", "4s").relay().active().await;
    relay.logs("commits wake the relay").await;
    // Pages start small.
    world.insert_many(1, 3000, 1000).await;
    world.unpublished_becomes(0).await;
    // The lock keeps the relay's next scan waiting until the relay is frozen.
    relay.signal(Signal::SIGSTOP);
    world.sql(&WIDE_ROWS.replace("200)", "1000)").replace("500000", "1500")).await;
    let mut writer = world.session("BEGIN; LOCK outbox.messages").await;
    relay.signal(Signal::SIGCONT);
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'relation' AND query LIKE '%work' || '_mem%'";
    world.number_becomes(waiting, 1).await;
    relay.signal(Signal::SIGSTOP);
    sqlx::raw_sql("COMMIT").execute(&mut writer).await.unwrap();
    world.number_becomes(SENDING, 1).await;
    world.sql(ALTER).await;
    relay.signal(Signal::SIGCONT);
    world.unpublished_becomes(0).await;
}

#[tokio::test]
async fn a_row_of_100_mb_is_held_at_most_twice_whether_it_is_returned_or_taken() {
    let broker = Server::started("rabbitmq", "max_message_size = 134217728\n").await;
    let mut world = World::on(&crate::support::variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    world.queue("large", "classic", &[]).await;
    world
        .sql(
            "INSERT INTO outbox.messages (routing_key, payload_bytes)
             SELECT queue, convert_to(repeat('0123456789', 10000000), 'UTF8') FROM unnest('{large,absent,large}'::text[]) queue",
        )
        .await;
    let relay = world.set("retry.initial_backoff", "1h").set("database.timeout", "60s").relay();
    world.unpublished_becomes(1).await;
    world.number_becomes("SELECT count(*) FROM outbox.failures", 1).await;
    assert!(relay.peak_megabytes() < 256.0, "{} MB", relay.peak_megabytes());
    let delivery = world.drain("large").await.remove(0);
    assert!(delivery.data.len() == 100_000_000 && delivery.data.chunks(10).all(|piece| piece == b"0123456789"));
}

#[tokio::test]
async fn a_log_that_nobody_reads_stops_neither_delivery_nor_sigterm() {
    let mut world = World::new().await;
    let (_unread, mut pipe) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut pipe, &[b'x'; 65_536]).unwrap();
    let port = free_port();
    world.set("http.listen", format!("127.0.0.1:{port}"));
    let mut command: Command = world.prepare(env!("CARGO_BIN_EXE_outbox-relay"), &["run"]);
    let mut relay = crate::support::Process::spawn_logging_to(&mut command, Some(Stdio::from(pipe)));
    world.insert_many(1, 100, 10).await;
    world.unpublished_becomes(0).await;
    let (_, metrics) = http_get(format!("http://127.0.0.1:{port}/metrics")).await.unwrap();
    assert!(metrics.contains("\noutbox_log_lines_dropped_total "));
    relay.stop().await.succeeded();
}

#[tokio::test]
async fn a_pending_condition_that_could_fail_an_insert_is_never_indexed() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE box (id serial, queue text, body json)").await;
    world.configure(
        "[table]\nname = 'box'\nposition = 'id'\nmark = 'delete'\npending = \"body ->> 'draft' IS NULL\"\n\
         columns = { routing_key = 'queue', payload = 'body' }",
    );
    let migration = world.command(&["migrate", "--alter-table"]).await;
    world.sql(r#"INSERT INTO box (queue, body) VALUES ('inbox', '{"name": "\u0000"}')"#).await;
    migration.failed_with(2, "make body jsonb");
}
