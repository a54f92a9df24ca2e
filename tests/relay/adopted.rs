//! A table that a team already has.

use crate::support::{World, assert_first_deliveries_in_order, eventually};

const TABLE: &str = r#"CREATE TABLE "Events" ("Id" uuid DEFAULT gen_random_uuid(), "Topic" text, aggregate text, body text,
                                              meta text, made timestamptz DEFAULT now(), "SentAt" timestamptz)"#;
const UNSENT: &str = r#"SELECT count(*) FROM "Events" WHERE "SentAt" IS NULL"#;
const MARKS: [&str; 2] = [r#""SentAt" = now()"#, "DELETE"];

async fn unprepared(mark: &str) -> World {
    let mut world = World::new().await;
    world.sql(TABLE).await;
    world.configure(&format!(
        r#"[table]
        name = '"Events"'
        position = '"Seq"'
        pending = '"SentAt" IS NULL'
        mark = '{mark}'
        unmark = '"SentAt" = NULL'
        [table.columns]
        message_id = '"Id"'
        exchange = "'events'"
        routing_key = '"Topic"'
        ordering_key = "aggregate"
        payload = "body::jsonb -> 'number'"
        headers = "meta"
        created_at = "made"
        published_at = '"SentAt"'"#
    ));
    world
}

async fn adopted(mark: &str) -> World {
    let world = unprepared(mark).await;
    world.command(&["migrate", "--alter-table"]).await.succeeded();
    world
}

fn insertion(topic: &str, key: &str, first: i64, last: i64) -> String {
    format!(
        r#"INSERT INTO "Events" ("Topic", aggregate, body)
           SELECT '{topic}', {key}, json_build_object('number', n) FROM generate_series({first}, {last}) n"#
    )
}

#[tokio::test]
async fn the_promises_hold_in_both_marking_styles() {
    for mark in MARKS {
        let mut world = adopted(mark).await;
        world.retry_quickly().set("relay.max_unconfirmed", 100).set("relay.sweep_interval", "1h");
        let mut late = world.session(&format!("BEGIN; {}", insertion("ok", "'late'", -1, -1))).await;
        world.sql(&insertion("later", "1", 1, 1)).await;
        world.sql(&insertion("ok", "n % 20", 2, 10_000)).await;
        let mut relay = world.relay();
        relay.metric_reaches("outbox_published_total", 500.0).await;
        relay.kill();
        let _relay = world.relay();
        world.number_becomes(UNSENT, 500).await;
        let status = world.command(&["status", "--json"]).await.json();
        assert_eq!((status["retrying"].as_i64(), status["held"].as_i64()), (Some(1), Some(499)));

        world.bind("inbox", "events", "later").await;
        world.number_becomes(UNSENT, 0).await;
        let received = world.received().await;
        assert!(received.len() <= 10_200);
        assert_first_deliveries_in_order(&received, 10_000, 20);

        sqlx::raw_sql("COMMIT").execute(&mut late).await.unwrap();
        world.sql(&insertion("ok", "'late'", -2, -2)).await;
        world.number_becomes(UNSENT, 0).await;
        assert_eq!(world.received().await, [-1, -2]);
        assert_eq!(world.number(r#"SELECT count(*) FROM "Events""#).await, if mark == "DELETE" { 0 } else { 10_002 });
    }
}

#[tokio::test]
async fn an_expression_that_fails_on_a_row_fails_that_row_alone_and_the_commands_mend_it() {
    for mark in MARKS {
        let world = adopted(mark).await;
        world.sql(&insertion("ok", "n % 5", 1, 10)).await;
        world
            .sql(
                r#"UPDATE "Events" SET body = '{private' WHERE body LIKE '% 1}'; UPDATE "Events" SET "Topic" = NULL WHERE body LIKE '% 2}';
                   UPDATE "Events" SET meta = repeat('[', 100000) WHERE body LIKE '% 3}'"#,
            )
            .await;
        let run = world.relay_all().await.failed_with(1, "3 rows failed");
        assert_eq!(world.received().await.iter().sum::<i64>(), 4 + 5 + 9 + 10);
        let listed = world.command(&["failed", "list"]).await.succeeded().stdout;
        for error in ["payload: invalid input syntax for type json", "routing_key: is null", "headers: stack depth"] {
            assert!(listed.contains(error), "{listed}");
        }
        assert!(!listed.contains("private") && !run.stderr.contains("private"));
        world.command(&["doctor"]).await.failed_with(1, "invalid: 0 retrying");

        world.command(&["failed", "retry", "--key", "2", "--set-routing-key", "ok"]).await.succeeded();
        world.command(&["failed", "discard", "--state", "dead", "--yes"]).await.succeeded();
        world.relay_all().await.succeeded();
        assert_eq!(world.received().await.iter().sum::<i64>(), 2 + 6 + 7 + 8);
        assert_eq!(world.number(UNSENT).await, if mark == "DELETE" { 0 } else { 2 });
    }
}

#[tokio::test]
async fn settings_that_do_not_fit_the_table_are_refused_by_name() {
    let world = adopted(MARKS[0]).await;
    for (setting, value) in [
        ("table.name", "Events"),
        ("table.position", "made"),
        ("table.position", "absent"),
        ("table.pending", "aggregate"),
        ("table.pending", r#""SentAt" IS NULL AND made <= now()"#),
        ("table.mark", "absent = 1"),
        ("table.mark", "aggregate = 'sent'"),
        ("table.mark", r#""SentAt" = NULL"#),
        ("table.columns.exchange", "events"),
        ("table.columns.routing_key", "lower("),
        ("table.columns.routing_key", "max(aggregate)"),
        ("table.columns.priority", "aggregate"),
        ("table.columns.payload", "made"),
    ] {
        let variable = format!("OUTBOX__{}={value}", setting.replace('.', "__").to_uppercase());
        let mut run = world.spawn_program("/usr/bin/env", &[&variable, env!("CARGO_BIN_EXE_outbox-relay"), "run"]);
        run.finish().await.failed_with(2, &format!("{setting}: "));
    }
}

#[tokio::test]
async fn the_table_is_altered_only_when_asked_without_a_rewrite_and_keeps_its_writers() {
    const FILE: &str = r#"SELECT pg_relation_filenode('"Events"')"#;
    let world = unprepared(MARKS[0]).await;
    world.sql(&format!(r#"CREATE ROLE {0}; GRANT INSERT ON "Events" TO {0}"#, world.name)).await;
    world.sql(&insertion("ok", "0", 1, 50)).await;
    world.sql(&insertion("ok", "0", 51, 100)).await;
    // The oldest rows move to the end of the file.
    world.sql(r#"UPDATE "Events" SET meta = '{}' WHERE made = (SELECT min(made) FROM "Events")"#).await;
    let file = world.number(FILE).await;

    assert!(world.command(&["migrate", "--print"]).await.succeeded().stdout.contains("CREATE INDEX CONCURRENTLY"));
    assert!(world.command(&["migrate"]).await.succeeded().stdout.contains("left as it is"));
    assert!(world.command(&["run", "--dry-run"]).await.succeeded().stdout.contains(r#""routing_key": "ok""#));
    world.command(&["run"]).await.failed_with(2, "migrate --alter-table");

    let mut open = world.session(&format!("BEGIN; {}", insertion("ok", "0", 101, 101))).await;
    let mut migrate = world.spawn(&["migrate", "--alter-table"]);
    world.number_becomes("SELECT count(*) FROM pg_stat_activity WHERE query LIKE '%ADD ' || 'COLUMN%' AND datname = current_database()", 1).await;
    world.sql(&format!("SET LOCAL lock_timeout = '2s'; {}", insertion("ok", "0", 102, 102))).await;
    sqlx::raw_sql("COMMIT").execute(&mut open).await.unwrap();
    migrate.finish().await.succeeded();

    world.sql(&format!("SET LOCAL ROLE {}; {}", world.name, insertion("ok", "0", 103, 103))).await;
    assert_eq!((world.number(FILE).await, world.depth("inbox").await), (file, 0));
    world.relay_all().await.succeeded();
    assert_eq!(world.received().await, Vec::from_iter(1..=103));
    assert!(!world.command(&["migrate"]).await.stdout.contains("not done"));
}

#[tokio::test]
async fn nothing_is_deleted_unless_retention_is_set_and_a_replay_changes_no_row() {
    let mut world = adopted(MARKS[0]).await;
    world.sql(&insertion("ok", "0", 1, 3)).await;
    world.sql(r#"UPDATE "Events" SET made = '2020-01-01', "SentAt" = '2020-01-01' WHERE body NOT LIKE '% 3}'"#).await;
    let mut relay = world.relay();
    world.number_becomes(UNSENT, 0).await;
    let versions = world.texts(r#"SELECT xmin FROM "Events""#).await;
    world.run("replay --since 1h --wait").await.succeeded();
    assert_eq!((world.depth("inbox").await, world.texts(r#"SELECT xmin FROM "Events""#).await), (2, versions));
    relay.stop().await.succeeded();
    assert_eq!(world.number(r#"SELECT count(*) FROM "Events""#).await, 3);

    let _relay = world.set("retention.keep", "1d").relay();
    world.number_becomes(r#"SELECT count(*) FROM "Events""#, 1).await;
}

#[tokio::test]
async fn positions_of_any_width_and_bodies_of_any_type_work() {
    for (position, kind) in [
        ("smallserial", "json"),
        ("serial", "jsonb"),
        ("bigserial", "text"),
        ("int GENERATED ALWAYS AS IDENTITY", "bytea"),
    ] {
        let mut world = World::new().await;
        world.sql(&format!("CREATE TABLE outbox (id {position} PRIMARY KEY, queue text, payload {kind}, headers {kind}, sent boolean)")).await;
        world.sql(r#"INSERT INTO outbox (queue, payload, headers) VALUES ('inbox', '{"a": 1}', '{"h": 2}')"#).await;
        let init = world.command(&["init", "--table", "outbox"]).await.succeeded();
        assert!(init.stdout.contains("outbox-relay.toml"));
        world.command(&["init", "--table", "outbox"]).await.failed_with(1, "--output");
        world.set("OUTBOX_CONFIG", "outbox-relay.toml").command(&["migrate"]).await.succeeded();
        world.relay_all().await.succeeded();

        let delivery = world.drain("inbox").await.remove(0);
        assert_eq!(delivery.data, br#"{"a": 1}"#, "{kind}");
        assert_eq!(delivery.properties.headers().as_ref().unwrap().inner()["h"].as_long_long_int(), Some(2));
        assert_eq!(world.number("SELECT count(*) FROM outbox WHERE sent").await, 1);
    }
}

#[tokio::test]
async fn doctor_warns_of_a_producer_that_deletes_what_it_inserts() {
    let world = adopted(MARKS[1]).await;
    world.session(&format!(r#"{}; DELETE FROM "Events""#, insertion("ok", "0", 1, 500))).await;
    eventually("the statistics show it", async || {
        world.command(&["doctor"]).await.stdout.contains("no poller can see")
    })
    .await;
}

#[tokio::test]
async fn a_new_row_inherits_nothing_from_a_discarded_one_with_its_position() {
    for extra_column in ["", ", created_at timestamptz DEFAULT now()"] {
        let mut world = World::new().await;
        world
            .sql(&format!(
                "CREATE TABLE box (id serial PRIMARY KEY, queue text, payload json, sent boolean{extra_column})"
            ))
            .await;
        world.sql("INSERT INTO box (queue, payload) VALUES ('absent', '1')").await;
        let settings = world.command(&["init", "--table", "box", "-o", "-"]).await.succeeded().stdout;
        world.configure(&settings).command(&["migrate"]).await.succeeded();
        world.relay_all().await.failed_with(1, "1 row failed");
        world.command(&["failed", "discard", "1", "--yes"]).await.succeeded();

        world.sql("TRUNCATE box RESTART IDENTITY; INSERT INTO box (queue, payload) VALUES ('inbox', '2')").await;
        world.relay_all().await.succeeded();
        assert_eq!(world.received().await, [2]);
    }
}

#[tokio::test]
async fn a_partitioned_table_with_a_status_column_is_adopted_and_an_unnumbered_row_is_reported() {
    let mut world = World::new().await;
    world
        .sql(
            "CREATE TABLE box (queue text, key text, payload json, status text, sent_at timestamptz) PARTITION BY HASH (key);
             CREATE TABLE box_0 PARTITION OF box FOR VALUES WITH (MODULUS 2, REMAINDER 0);
             CREATE TABLE box_1 PARTITION OF box FOR VALUES WITH (MODULUS 2, REMAINDER 1);
             INSERT INTO box SELECT 'inbox', n % 9, to_json(n), CASE n WHEN 0 THEN 'claimed' ELSE 'new' END FROM generate_series(0, 900) n",
        )
        .await;
    let settings = world.command(&["init", "--table", "box", "-o", "-"]).await.succeeded().stdout;
    world.configure(&settings).command(&["migrate"]).await.failed_with(2, "table.mark: required");
    world
        .set("table.pending", "status = 'new'")
        .set("table.mark", "status = 'sent'")
        .set("relay.sweep_interval", "200ms");
    world.command(&["migrate", "--alter-table"]).await.succeeded();
    assert!(world.command(&["doctor"]).await.succeeded().stdout.contains("all present"));
    assert_eq!(world.number("SELECT count(*) FROM pg_indexes WHERE tablename = 'box_0'").await, 2);
    let relay = world.relay();
    world.number_becomes("SELECT count(*) FROM box WHERE status = 'sent'", 900).await;
    assert_first_deliveries_in_order(&world.received().await, 900, 9);

    world.sql("UPDATE box SET status = 'new' WHERE status = 'claimed'").await;
    relay.logs("some pending rows have no outbox_position").await;
    world.command(&["migrate", "--alter-table"]).await.succeeded();
    world.number_becomes("SELECT count(*) FROM box WHERE status = 'sent'", 901).await;
}

#[tokio::test]
async fn a_command_without_the_tables_settings_asks_for_them() {
    let mut world = adopted(MARKS[0]).await;
    world.configure("");
    for command in ["migrate", "status"] {
        world.command(&[command]).await.failed_with(1, "OUTBOX_CONFIG");
    }
}

#[tokio::test]
async fn an_expression_that_raises_an_unusual_error_fails_its_row_alone() {
    let mut world = adopted(MARKS[0]).await;
    world.sql(r#"INSERT INTO "Events" ("Topic", body) VALUES ('ok', '999999'), ('ok', lo_from_bytea(0, '2'))"#).await;
    world.set("table.columns.payload", "lo_get(body::oid)").relay_all().await.failed_with(1, "1 row failed");
    assert_eq!(world.received().await, [2]);
}

#[tokio::test]
async fn a_large_row_that_is_dead_unread_does_not_let_later_rows_overtake() {
    let mut world = adopted(MARKS[0]).await;
    world.sql(&insertion("later", "n", 1, 2)).await;
    world
        .sql(
            r#"INSERT INTO "Events" (aggregate, body) VALUES ('1', json_build_object('number', repeat('x', 5000000)))"#,
        )
        .await;
    world.sql(&insertion("ok", "2", 3, 3)).await;
    let _relay = world.set("retry.initial_backoff", "1h").set("relay.sweep_interval", "1h").relay();
    world.number_becomes("SELECT count(*) FROM outbox.failures", 2).await;
    world.bind("inbox", "events", "later").await;
    world.command(&["failed", "retry", "--all"]).await.succeeded();
    world.number_becomes(UNSENT, 1).await;
    assert_eq!(world.received().await.iter().filter(|&&number| number > 1).collect::<Vec<_>>(), [&2, &3]);
}
