//! What the release with schema version 1 wrote opens whole, under the grants that its docs gave.

use crate::support::World;

/// Returns the URLs of the relay's role and the operator's.
async fn released(dump: &str) -> (World, [String; 2]) {
    let world = World::bare().await;
    let schema =
        include_str!("../../migrations/0001_outbox.sql").replace("{schema}", "outbox").replace("{channel}", "'outbox'");
    world
        .sql(&format!(
            "CREATE SCHEMA outbox;
             CREATE TABLE outbox.schema_migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
             INSERT INTO outbox.schema_migrations VALUES (1); {schema} {dump}"
        ))
        .await;
    let on_adopted =
        if dump.contains("public.events") { "GRANT SELECT, UPDATE ON events TO outbox_relay;" } else { "" };
    let [_, relay, operator] = world.roles(&[include_str!("released/v1_grants.sql"), on_adopted].concat()).await;
    world.exchange("events", false, &[]).await;
    world.queue("inbox", "quorum", &[]).await;
    world.bind("inbox", "events", "ok.#").await;
    (world, [relay, operator])
}

async fn assert_every_row_is_as_it_was(world: &mut World, [relay, operator]: [String; 2], table: &str, due: &str) {
    world.set("DATABASE_URL", operator.clone());
    let status = world.status().await;
    let counts = ["pending", "scheduled", "retrying", "held", "dead"].map(|state| status[state].as_u64().unwrap());
    assert_eq!(counts, [1, 1, 2, 3, 1]);
    let listed = world.command(&["failed", "list"]).await.succeeded().stdout;
    assert!(listed.contains("NO_ROUTE") && listed.contains("priority: 300"), "{listed}");
    assert_eq!(world.texts("SELECT routing_key FROM outbox.failures WHERE attempts = 0").await, ["ok"]);
    assert_eq!(world.number("SELECT count(*) FROM outbox.discarded").await, 1);

    // The discarded row would now be routed, if it were sent.
    world.bind("inbox", "events", "junk").await;
    world.bind("inbox", "events", "later").await;
    let running = world.set("DATABASE_URL", relay).relay();
    running.metric_becomes("outbox_published_total", 2.0).await;
    world.set("DATABASE_URL", operator);
    for command in ["pause", "resume", "replay --key nobody", "erase --key nobody"] {
        world.run(command).await.succeeded();
    }
    world.command(&["failed", "retry", "--key", "r"]).await.succeeded();
    world.command(&["failed", "discard", "--key", "d", "--yes"]).await.succeeded();
    world.sql(&format!("UPDATE {table} SET {due} = now() WHERE {due} IS NOT NULL")).await;
    running.metric_becomes("outbox_published_total", 7.0).await;
    let mut received = world.received().await;
    received.sort_unstable();
    assert_eq!(received, [2, 3, 5, 6, 7, 8, 10]);
    assert!(!running.log().contains("ERROR"), "{}", running.log());
}

#[tokio::test]
async fn the_built_in_table_is_upgraded_beside_a_writer() {
    let (mut world, roles) = released(include_str!("released/v1_built_in.sql")).await;
    world.command(&["status"]).await.failed_with(1, "version 1 of");
    let states = world.states().await;
    let mut open = world.session(&format!("BEGIN; {}", World::insertion("ok", "", 0))).await;
    let mut migrate = world.spawn(&["migrate"]);
    world
        .number_becomes("SELECT count(*) FROM pg_locks WHERE relation = 'outbox.messages'::regclass AND NOT granted", 1)
        .await;
    world.sql(&format!("BEGIN; SET LOCAL lock_timeout = '2s'; {}; ROLLBACK", World::insertion("ok", "", 0))).await;
    sqlx::raw_sql("ROLLBACK").execute(&mut open).await.unwrap();
    migrate.finish().await.succeeded();

    assert_eq!(world.states().await, states);
    world
        .sql(&format!(
            "BEGIN; SET LOCAL ROLE {}_my_service; {}; SELECT outbox.cancel(''); SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK",
            world.name,
            World::insertion("ok", "", 0)
        ))
        .await;
    assert_every_row_is_as_it_was(&mut world, roles, "outbox.messages", "available_at").await;
}

#[tokio::test]
async fn printed_steps_upgrade_it_too() {
    let (mut world, roles) = released(include_str!("released/v1_built_in.sql")).await;
    world.sql(&world.command(&["migrate", "--print", "--from", "1"]).await.succeeded().stdout).await;
    assert_every_row_is_as_it_was(&mut world, roles, "outbox.messages", "available_at").await;
}

#[tokio::test]
async fn an_adopted_table_is_upgraded_and_its_mapping_can_then_change() {
    let (mut world, roles) = released(include_str!("released/v1_adopted.sql")).await;
    let migration = world.configure(include_str!("released/adopted.toml")).command(&["migrate", "--alter-table"]).await;
    assert!(!migration.succeeded().stdout.contains("index"), "the released indexes were not recognised");
    world.set("table.columns.message_id", "aggregate");
    assert_every_row_is_as_it_was(&mut world, roles, "events", "not_before").await;
}
