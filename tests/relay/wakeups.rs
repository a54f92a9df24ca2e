//! The wake-up trigger wakes the relay, and never holds up a producer.

use sqlx::postgres::PgListener;

use crate::support::{Process, Server, World, eventually, variable};

async fn assert_a_commit_wakes(world: &World, relay: &Process, insertion: &str) {
    let prompt = "outbox_delivery_lag_seconds_bucket{le=\"1\"}";
    relay.polls_die_down().await;
    let (before, all) = (relay.metric(prompt).await, relay.metric("outbox_published_total").await);
    world.sql(insertion).await;
    relay.metric_becomes("outbox_published_total", all + 1.0).await;
    assert_eq!(relay.metric(prompt).await, before + 1.0);
}

async fn sleepy_relay(world: &mut World) -> Process {
    let relay = world.set("relay.poll_interval", "1h").set("relay.sweep_interval", "1h").relay();
    relay.logs("commits wake the relay").await;
    relay
}

#[tokio::test]
async fn a_commit_wakes_the_relay_even_beside_a_long_transaction() {
    let mut world = World::new().await;
    let relay = sleepy_relay(&mut world).await;
    let _long = world.session(&format!("BEGIN; {}", World::insertion("ok", "", 0))).await;
    assert_a_commit_wakes(&world, &relay, &World::insertion("ok", "", 1)).await;
}

#[tokio::test]
async fn an_insert_straight_into_a_partition_wakes_the_relay() {
    let mut world = World::new().await;
    world
        .sql(
            "CREATE TABLE events (seq serial, id text, topic text, aggregate text, body json, sent_at timestamptz,
                                  made timestamptz DEFAULT now()) PARTITION BY LIST (topic)",
        )
        .await;
    world.set("table.columns.created_at", "made").adopt_events("sent_at = now()").await;
    let relay = sleepy_relay(&mut world).await;
    world.sql("CREATE TABLE newest PARTITION OF events DEFAULT").await;
    assert_a_commit_wakes(&world, &relay, "INSERT INTO newest (topic, body) VALUES ('ok', '1')").await;
}

#[tokio::test]
async fn a_killed_listening_connection_delays_nothing_and_comes_back() {
    const LISTENER: &str = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE '%FROM pg_' || 'trigger WHERE tgrelid = to_regclass%'";
    let mut world = World::new().await;
    let relay = sleepy_relay(&mut world).await;
    relay.polls_die_down().await;
    // The relay's other connections stay, and it cannot listen again.
    let mut admin = <sqlx::PgConnection as sqlx::Connection>::connect(&variable("DATABASE_URL")).await.unwrap();
    let mut allow = async |connections: bool| {
        let sql = format!("ALTER DATABASE {} ALLOW_CONNECTIONS {connections}", world.name);
        sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut admin).await.unwrap();
    };
    allow(false).await;
    world.sql(&format!("SELECT pg_terminate_backend(pid, 5000) {LISTENER}")).await;
    assert_a_commit_wakes(&world, &relay, &World::insertion("ok", "", 1)).await;

    allow(true).await;
    world.number_becomes(&format!("SELECT count(*) {LISTENER}"), 1).await;
    assert_a_commit_wakes(&world, &relay, &World::insertion("ok", "", 2)).await;
}

#[tokio::test]
async fn slow_commits_never_queue_for_the_notification_lock() {
    const WAITING: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'object' AND objid = 0 AND NOT granted";
    // The lock is shared by a server's databases.
    let postgres = Server::started("postgres", "commit_delay = 40000\ncommit_siblings = 0\n").await;
    let world = World::on(&postgres.url(), None).await.furnished().await;
    let script = world
        .file("insert.sql", format!("\\set pause random(0, 40)\n\\sleep :pause ms\n{}", World::insertion("ok", "", 0)));
    let arguments = ["-n", "-c32", "-T600", "-f", &script, &world.database_url];
    let _writers = world.spawn_program(format!("{}/pgbench", variable("PG_BIN")), &arguments);
    eventually("many have committed", async || {
        assert_eq!(world.number(WAITING).await, 0);
        world.unpublished().await > 1000
    })
    .await;
}

#[tokio::test]
async fn the_trigger_falls_silent_long_before_the_notification_queue_is_full() {
    let postgres = Server::started("postgres", "").await;
    let world = World::on(&postgres.url(), None).await.furnished().await;
    let mut listener = PgListener::connect(&world.database_url).await.unwrap();
    listener.listen("outbox").await.unwrap();
    let mut notified_by_insert = async || {
        world.insert("ok", "", 0).await;
        world.sql("NOTIFY outbox, 'end'").await;
        listener.recv().await.unwrap().payload().is_empty() && listener.recv().await.is_ok()
    };
    assert!(notified_by_insert().await);

    // A listener that stays in a transaction keeps the queue from being emptied.
    let mut stuck = world.session("LISTEN other").await;
    sqlx::raw_sql("BEGIN").execute(&mut stuck).await.unwrap();
    world.sql("SELECT count(pg_notify('other', n || repeat('x', 7900))) FROM generate_series(1, 12000) n").await;
    assert!(!notified_by_insert().await);
}

#[tokio::test]
async fn a_producer_can_import_alter_and_be_serializable_as_if_there_were_no_trigger() {
    let (world, insert) = (World::new().await, World::insertion("ok", "", 0));
    let mut import = world
        .session(&format!("BEGIN; DO $$ BEGIN FOR i IN 1..20 LOOP {insert}; PERFORM pg_sleep(0.02); END LOOP; END $$"))
        .await;
    let locks = "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory' AND datname = current_database()";
    assert_eq!(world.number(locks).await, 2);
    let ddl = "ALTER TABLE outbox.messages ADD COLUMN extra int; TRUNCATE outbox.messages; COMMIT";
    sqlx::raw_sql(ddl).execute(&mut import).await.unwrap();

    world.sql("ANALYZE").await;
    let begin =
        format!("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT pg_sleep(0.03); {insert}; SET CONSTRAINTS ALL IMMEDIATE");
    for mut producer in [world.session(&begin).await, world.session(&begin).await, world.session(&begin).await] {
        sqlx::raw_sql("COMMIT").execute(&mut producer).await.unwrap();
    }
}

#[tokio::test]
async fn a_busy_relay_silences_the_trigger_and_lets_it_speak_again() {
    let mut world = World::new().await;
    let relay = sleepy_relay(&mut world).await;
    world.insert_many(1, 30_000, 1000).await;
    let hushes = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    world.number_becomes(hushes, 1).await;
    world.unpublished_becomes(0).await;
    assert_a_commit_wakes(&world, &relay, &World::insertion("ok", "", 1)).await;
}
