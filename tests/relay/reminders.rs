//! The functions `outbox.cancel` and `outbox.reschedule`, as a producer calls them.

use sqlx::{AssertSqlSafe, PgConnection, Row};

use crate::support::World;

/// The reminder `r` holds the key `k`, with row 2 behind it. The session has the producer's grants.
async fn with_reminder(due_in: &str) -> (World, PgConnection) {
    let mut world = World::new().await;
    world.sql(&format!("CREATE ROLE {}", world.name)).await;
    world.run(&format!("migrate --grants producer={}", world.name)).await.succeeded();
    world.set("relay.sweep_interval", "1h").set("relay.poll_interval", "1h");
    let setup = format!(
        "SET ROLE {}; INSERT INTO outbox.messages (message_id, exchange, routing_key, ordering_key, available_at, payload)
         VALUES ('r', 'events', 'ok', 'k', now() + interval '{due_in}', '1'), ('next', 'events', 'ok', 'k', NULL, '2')",
        world.name
    );
    let producer = world.session(&setup).await;
    (world, producer)
}

async fn answer(session: &mut PgConnection, sql: &str) -> bool {
    sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(session).await.unwrap().last().is_some_and(|row| row.get(0))
}

#[tokio::test]
async fn cancel_and_reschedule_are_part_of_the_transaction_and_wake_the_relay() {
    for (call, expected) in [("cancel('r')", &[2][..]), ("reschedule('r', now())", &[1, 2])] {
        let (world, mut producer) = with_reminder("1 day").await;
        let relay = world.relay().active().await;
        relay.logs("commits wake the relay").await;
        assert!(answer(&mut producer, &format!("BEGIN; SELECT outbox.{call}; ROLLBACK")).await);
        assert!(!answer(&mut producer, "SELECT outbox.cancel('unknown')").await);
        assert_eq!(world.states().await, ["scheduled", "held"]);

        assert!(answer(&mut producer, &format!("SELECT outbox.{call}")).await);
        world.unpublished_becomes(0).await;
        assert_eq!(world.received().await, expected);
        assert!(!answer(&mut producer, &format!("SELECT outbox.{call}")).await);
    }
}

#[tokio::test]
async fn a_row_that_comes_due_while_its_cancel_is_uncommitted_waits_for_the_outcome() {
    let locking = "RESET ROLE; SELECT true FROM outbox.messages WHERE id = 1 FOR UPDATE;";
    for (first, end, expected) in
        [("", "COMMIT", &[3, 2][..]), ("", "ROLLBACK", &[3, 1, 2]), (locking, "COMMIT", &[3, 2])]
    {
        let (world, mut producer) = with_reminder("0s").await;
        assert!(answer(&mut producer, &format!("BEGIN; {first} SELECT outbox.cancel('r')")).await);
        world.insert("ok", "", 3).await;
        let relay = world.relay();
        relay.metric_reaches("outbox_published_total", 1.0).await;
        world.let_pass(1.0).await;
        answer(&mut producer, end).await;
        world.unpublished_becomes(0).await;
        assert_eq!(world.received().await, expected);
    }
}

#[tokio::test]
async fn neither_waits_for_a_mark_nor_fails_the_transaction_over_one() {
    let (world, mut producer) = with_reminder("0s").await;
    answer(&mut producer, "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = 1; SELECT true").await;
    let mut marking = world.session("BEGIN; UPDATE outbox.messages SET published_at = now()").await;
    let both = "SELECT outbox.cancel('r') OR outbox.reschedule('next', now())";
    assert!(!answer(&mut producer, both).await);
    answer(&mut marking, "COMMIT").await;
    assert!(!answer(&mut producer, &format!("{both}; COMMIT")).await);
}

#[tokio::test]
async fn only_a_producer_may_call_them_and_an_adopted_table_gets_a_clear_error() {
    let mut world = World::new().await;
    world.sql(&format!("CREATE ROLE {0}; GRANT USAGE ON SCHEMA outbox TO {0}", world.name)).await;
    let error_of = async |world: &World, role: &str| {
        let mut session = world.session(&format!("SET ROLE {role}")).await;
        sqlx::raw_sql("SELECT outbox.cancel('r')").execute(&mut session).await.unwrap_err().to_string()
    };
    assert!(error_of(&world, &world.name).await.contains("permission denied"));
    world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz)").await;
    world.adopt_events("sent_at = now()").await;
    assert!(error_of(&world, "postgres").await.contains("public.events"));
}
