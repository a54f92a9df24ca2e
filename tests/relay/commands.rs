//! The commands that an operator uses.

use serde_json::{Value, json};

use crate::support::{World, eventually, free_port};

/// Rows: 1 published, 2 retrying with 3 and 4 behind it, 5 dead, 6 scheduled, 7 for a missing exchange.
pub async fn troubled() -> World {
    let mut world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, priority, available_at, payload) VALUES
             ('events', 'ok', NULL, NULL, NULL, '1'), ('events', 'typo', 'a', NULL, NULL, '2222'),
             ('events', 'ok', 'a', NULL, NULL, '3'), ('events', 'ok', 'a', NULL, NULL, '4'),
             ('events', 'ok', E'b\\x1b[2J', 300, NULL, '5'), ('events', 'ok', NULL, NULL, now() + interval '1 day', '6'),
             ('evnets', 'ok', NULL, NULL, NULL, '7')",
        )
        .await;
    world.set("retry.initial_backoff", "1h").set("relay.sweep_interval", "1h").set("relay.poll_interval", "1h");
    world.relay_all().await.failed_with(1, "3 rows failed");
    assert_eq!(world.received().await, [1]);
    world
}

fn ids(rows: &Value) -> Vec<i64> {
    rows.as_array().unwrap().iter().map(|row| row["id"].as_i64().unwrap()).collect()
}

#[tokio::test]
async fn status_counts_each_state_and_names_what_holds_a_key() {
    let mut world = troubled().await;
    world.insert("ok", "", 8).await;
    let status = world.run("status --json").await.succeeded().json();
    let counts =
        ["pending", "scheduled", "retrying", "held", "dead", "published"].map(|state| status[state].as_u64().unwrap());
    assert_eq!((counts, &status["estimated"]), ([1, 1, 2, 2, 1, 1], &json!([])));
    assert!(status["oldest_pending_age_seconds"].as_f64().unwrap() > 0.0);
    let key = &status["held_keys"][0];
    assert_eq!((&key["ordering_key"], &key["held"], &key["held_by"]["id"]), (&json!("a"), &json!(2), &json!(2)));

    let _relay = world.set("relay.name", "pod-1").relay().active().await;
    let text = world.run("status").await.succeeded().stdout;
    assert!(text.contains("pod-1") && text.contains("NO_ROUTE"), "{text}");
}

#[tokio::test]
async fn status_says_when_a_count_is_an_estimate() {
    let world = troubled().await;
    world.sql("INSERT INTO outbox.messages (routing_key, ordering_key, payload) SELECT 'x', CASE n % 4 WHEN 0 THEN 'a' END, '0' FROM generate_series(1, 200000) n").await;
    let status = world.run("status --json").await.succeeded().json();
    for (state, truth) in [("held", 50_000.0), ("pending", 150_000.0)] {
        assert!((status[state].as_f64().unwrap() / truth - 1.0).abs() < 0.1, "{status}");
        assert!(status["estimated"].as_array().unwrap().contains(&json!(state)));
    }
    assert_eq!((&status["dead"], &status["held_keys"][0]["held_by"]["id"]), (&json!(1), &json!(2)));
    assert!(world.run("status").await.stdout.contains("~ marks an estimate"));
}

#[tokio::test]
async fn failed_rows_are_listed_by_filter_and_payloads_shown_only_on_request() {
    let world = troubled().await;
    for (filter, expected) in [
        ("--all", &[2, 5, 7][..]),
        ("--key a", &[2]),
        ("--key-prefix b", &[5]),
        ("--exchange evnets", &[7]),
        ("--reason invalid", &[5]),
        ("--state retrying", &[2, 7]),
        ("--id 5,7", &[5, 7]),
    ] {
        assert_eq!(
            ids(&world.run(&format!("failed list --json {filter}")).await.succeeded().json()),
            expected,
            "{filter}"
        );
    }
    let listed = world.run("failed list").await.succeeded().stdout;
    assert!(listed.contains(r"b\u{1b}[2J") && !listed.contains('\x1b'), "{listed}");
    assert!(!world.run("failed show 2").await.succeeded().stdout.contains(":2222"));
    assert!(world.run("failed show 2 --payload").await.succeeded().stdout.contains(":2222"));
    world.run("failed show 1").await.failed_with(1, "row 1 is not retrying or dead");
}

#[tokio::test]
async fn retry_corrects_a_row_and_a_running_relay_notices() {
    let world = troubled().await;
    let _relay = world.relay().active().await;
    world.run("failed retry").await.failed_with(2, "--all");
    world.run("failed retry 2 3").await.failed_with(1, "nothing was changed");
    let dry = world.run("failed retry --all --set-exchange x --dry-run --json").await.succeeded().json();
    assert_eq!(dry, json!({ "retried": 3, "dry_run": true }));

    world.run("failed retry --key a --set-routing-key ok").await.succeeded();
    world.unpublished_becomes(3).await;
    world.run("failed retry --exchange evnets --set-exchange events").await.succeeded();
    world.unpublished_becomes(2).await;
    assert_eq!(world.received().await, [2222, 3, 4, 7]);
}

#[tokio::test]
async fn discard_asks_first_releases_the_key_and_keeps_a_record() {
    let world = troubled().await;
    let _relay = world.relay().active().await;
    world.run("failed discard 2").await.failed_with(2, "--yes");
    world.run("failed discard 2 --dry-run").await.succeeded();
    assert_eq!(world.unpublished().await, 6);

    world.run("failed discard 2 --yes").await.succeeded();
    world.unpublished_becomes(3).await;
    assert_eq!(world.received().await, [3, 4]);
    assert_eq!(
        world.texts("SELECT concat_ws(' ', id, reason, original -> 'payload') FROM outbox.discarded").await,
        ["2 returned 2222"]
    );
    assert_eq!(world.number("SELECT count(*) FROM outbox.messages WHERE id = 2").await, 0);
}

#[tokio::test]
async fn doctor_names_each_fault_with_its_cure_and_publishes_nothing() {
    let bare = World::bare().await;
    bare.run("doctor").await.failed_with(1, "outbox-relay migrate");
    let healthy = bare.furnished().await;
    assert_eq!(healthy.run("doctor --json").await.succeeded().json()["ok"], true);

    let world = troubled().await;
    world.bind("inbox", "events", "#").await;
    world.sql("DROP INDEX outbox.messages_pending_by_key; ALTER TABLE outbox.messages ALTER id SET CACHE 20").await;
    let report = world.run("doctor --json").await.failed_with(1, "").json();
    let faults: Vec<_> =
        report["checks"].as_array().unwrap().iter().filter(|check| check["level"] == "fault").collect();
    assert_eq!(
        Vec::from_iter(faults.iter().map(|fault| &fault["check"])),
        ["indexes", "order", "rows", "rows", "rows", "exchanges"]
    );
    assert!(faults.iter().all(|fault| fault["cure"].as_str().unwrap().len() > 20));
    assert_eq!(world.depth("inbox").await, 0);

    for statement in faults[0]["cure"].as_str().unwrap().split("; ") {
        world.sql(statement).await;
    }
    assert!(world.run("doctor").await.stdout.contains("all present"));
}

#[tokio::test]
async fn doctor_finds_topology_that_the_broker_refuses_and_declares_nothing() {
    let mut world = World::new().await;
    world.configure(
        "[topology]\nexchanges = [{ name = 'events' }]\nbindings = [{ exchange = 'evnets', queue = 'inbox' }]\n\
         queues = [{ name = 'inbox', type = 'classic' }, { name = 'new', arguments = { x-max-length = 'ten' } }]",
    );
    let report = world.run("doctor").await.failed_with(1, "Faults found: 2").stdout;
    for words in
        ["inequivalent arg", r#"to "evnets" is refused: there is no such exchange"#, r#""new" does not exist yet"#]
    {
        assert!(report.contains(words), "{report}");
    }
    world.relay_all().await.succeeded();
    let report = world.run("doctor").await.failed_with(1, r#"refused the queue "new": PRECONDITION_FAILED"#).stdout;
    assert!(report.contains("Faults found: 3") && !report.contains("not exist yet"), "{report}");
}

#[tokio::test]
async fn doctor_prints_the_grants_that_a_role_lacks() {
    let mut world = World::new().await;
    world.sql(&format!("CREATE ROLE {} LOGIN", world.name)).await;
    let url = world.database_url.replace("postgres@", &format!("{}@", world.name));
    world.set("DATABASE_URL", url);
    // Without the schema's USAGE, nothing in it can be looked at.
    for _ in 0..2 {
        let report = world.run("doctor --json").await.json();
        world.sql(report["checks"][2]["cure"].as_str().unwrap()).await;
    }
    world.run("doctor").await.succeeded();
}

#[tokio::test]
async fn printed_sql_sets_up_the_same_schema_under_any_name() {
    let mut world = World::bare().await;
    let url = world.database_url.clone();
    world.set("database.schema", "Out-Box").set("DATABASE_URL", "");
    world.sql(&world.run("migrate --print").await.succeeded().stdout).await;
    assert!(world.set("DATABASE_URL", url).run("migrate").await.succeeded().stdout.contains("up to date"));
    world.queue("inbox", "quorum", &[]).await;
    let relay = world.relay();
    relay.logs("commits wake the relay").await;
    world.sql(r#"INSERT INTO "Out-Box".messages (routing_key, payload) VALUES ('inbox', '1')"#).await;
    relay.metric_becomes("outbox_published_total", 1.0).await;
}

#[tokio::test]
async fn a_sidecar_waits_for_the_schema_and_healthcheck_tells_alive_from_ready() {
    let mut world = World::bare().await;
    world.set("http.listen", format!("127.0.0.1:{}", free_port()));
    world.run("healthcheck").await.failed_with(1, "/healthz");
    let relay = world.spawn(&["run", "--wait-for-schema"]);
    relay.logs("outbox-relay migrate").await;
    world.run("healthcheck").await.succeeded();
    world.run("healthcheck --ready").await.failed_with(1, "503");
    assert_eq!(relay.metric("outbox_partitions_owned").await, 0.0);
    world.run("run").await.failed_with(1, "set http.listen");

    world.run("migrate").await.succeeded();
    eventually("it is ready", async || world.run("healthcheck --ready").await.code == Some(0)).await;
}

#[tokio::test]
async fn version_and_completions_need_no_settings() {
    let mut world = World::bare().await;
    world.set("DATABASE_URL", "").set("AMQP_URL", "");
    assert_eq!(world.run("--version").await.stdout, concat!("outbox-relay ", env!("CARGO_PKG_VERSION"), "\n"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(world.run(&format!("completions {shell}")).await.succeeded().stdout.contains("until-empty"));
    }
}
