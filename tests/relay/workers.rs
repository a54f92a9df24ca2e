//! The inbox's three functions, as workers call them.

use sqlx::{AssertSqlSafe, PgConnection, Row};

use crate::support::{Server, World, eventually};

/// A row for each letter, which is its key; `-` has none.
async fn with_rows(keys: &str) -> World {
    let world = World::new().await;
    world.sql("INSERT INTO outbox.inbox_queues (queue, max_attempts, initial_backoff, max_backoff) VALUES ('q', 2, '1ms', '1ms')").await;
    add(&world, keys).await;
    world
}

async fn add(world: &World, keys: &str) {
    world.sql(&format!("INSERT INTO outbox.inbox (queue, ordering_key) SELECT 'q', nullif(key, '-') FROM regexp_split_to_table('{keys}', '') key")).await;
}

async fn claim(world: &World, arguments: &str) -> Vec<i64> {
    world
        .sql(&format!("SELECT id FROM outbox.inbox_claim('q', {arguments})"))
        .await
        .iter()
        .map(|row| row.get(0))
        .collect()
}

async fn next_claim(world: &World, arguments: &str) -> Vec<i64> {
    let mut ids = Vec::new();
    eventually("a row is due", async || {
        ids = claim(world, arguments).await;
        !ids.is_empty()
    })
    .await;
    ids
}

async fn execute(session: &mut PgConnection, sql: &str) -> Result<(), String> {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(session).await.map(drop).map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_claim_gives_the_oldest_rows_and_each_keys_one_at_a_time() {
    let world = with_rows("aab-ca-").await;
    world.sql("INSERT INTO outbox.inbox (queue, ordering_key) VALUES ('other', 'a')").await;
    assert_eq!(claim(&world, "1").await, [1]);
    world.sql("SELECT outbox.inbox_done(1)").await;
    assert_eq!(
        [claim(&world, "2").await, claim(&world, "10").await, claim(&world, "10").await],
        [vec![2, 3], vec![4, 5, 7], vec![]]
    );
    assert_eq!(world.number("SELECT id FROM outbox.inbox_claim('other')").await, 8);
    world.sql("DELETE FROM outbox.inbox WHERE id = 2").await;
    assert_eq!(claim(&world, "10").await, [6]);
}

#[tokio::test]
async fn of_a_slow_worker_and_its_successor_only_one_finishes_and_neither_waits() {
    let world = with_rows("aa").await;
    let (mut slow, mut successor) =
        (world.session("SET lock_timeout = 1").await, world.session("SET lock_timeout = 1").await);
    assert!(execute(&mut slow, "SELECT outbox.inbox_done(2)").await.unwrap_err().contains("has not been claimed"));
    assert_eq!((claim(&world, "5, '1ms'").await, next_claim(&world, "5, '1ms'").await), (vec![1], vec![1]));
    assert_eq!(world.texts("SELECT outbox.inbox_fail(1, 'late', 1)").await, ["f"]);
    execute(&mut slow, "BEGIN; SELECT outbox.inbox_done(1)").await.unwrap();
    assert!(execute(&mut successor, "SELECT outbox.inbox_done(1)").await.unwrap_err().contains("by another worker"));
    assert_eq!(claim(&world, "5").await, [0; 0]);
    execute(&mut slow, "COMMIT").await.unwrap();
    assert!(execute(&mut successor, "SELECT outbox.inbox_done(1)").await.unwrap_err().contains("processed already"));
    assert_eq!(
        (world.texts("SELECT outbox.inbox_fail(1, 'late')").await, claim(&world, "5").await),
        (vec!["f".into()], vec![2])
    );
}

#[tokio::test]
async fn a_row_that_comes_while_its_predecessor_is_being_finished_is_not_forgotten() {
    let world = with_rows("a").await;
    claim(&world, "1").await;
    let mut worker = world.session("BEGIN; SELECT outbox.inbox_done(1)").await;
    add(&world, "a-").await;
    // The floor passes the open transaction meanwhile.
    for expected in [&[3][..], &[], &[]] {
        assert_eq!(claim(&world, "5").await, expected);
        world.let_pass(0.25).await;
    }
    execute(&mut worker, "COMMIT").await.unwrap();
    assert_eq!(claim(&world, "5").await, [2]);
}

#[tokio::test]
async fn a_poison_message_ends_dead_and_takes_no_neighbour_with_it() {
    let world = with_rows("aabcc").await;
    assert_eq!(claim(&world, "10, '1ms'").await, [1, 3, 4]);
    // The worker dies whenever it gets row 1, and fails on row 4.
    let dead = "SELECT count(*) FROM outbox.inbox WHERE is_dead";
    eventually("two rows are dead", async || {
        match claim(&world, "10, '100ms'").await[..] {
            [] | [1] => {}
            [3] => drop(world.sql("SELECT outbox.inbox_done(3)").await),
            [4] => drop(world.sql("SELECT outbox.inbox_fail(4, 'no such customer')").await),
            ref other => panic!("{other:?}"),
        }
        world.number(dead).await == 2
    })
    .await;
    let outcomes = world
        .texts(
            "SELECT concat_ws(' ', attempts, is_dead, processed_at IS NOT NULL, reason) FROM outbox.inbox ORDER BY id",
        )
        .await;
    assert_eq!(outcomes, ["2 t f abandoned", "0 f f", "2 f t abandoned", "2 t f failed", "0 f f"]);
}

#[tokio::test]
async fn a_failed_row_backs_off_and_holds_its_key() {
    let world = with_rows("aa").await;
    world.sql("UPDATE outbox.inbox_queues SET initial_backoff = '1s', max_backoff = '1s'").await;
    claim(&world, "5").await;
    assert_eq!(world.texts("SELECT outbox.inbox_fail(1, 'busy')").await, ["t"]);
    assert_eq!(next_claim(&world, "5").await, [1]);
    assert_eq!(
        world
            .texts("SELECT available_at - interval '1 minute' - failed_at >= '750ms' FROM outbox.inbox WHERE id = 1")
            .await,
        ["t"]
    );
}

#[tokio::test]
async fn a_claim_reads_little_behind_held_rows_and_under_an_old_snapshot() {
    let world = with_rows("-").await;
    let _snapshot = world.session("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()").await;
    world.sql("INSERT INTO outbox.inbox (queue, ordering_key, is_dead) SELECT 'q', 'held', n = 1 FROM generate_series(1, 50000) n").await;
    world
        .sql("INSERT INTO outbox.inbox (queue, ordering_key) SELECT 'q', n % 1000 FROM generate_series(1, 20000) n")
        .await;
    while !world.sql("SELECT outbox.inbox_done(id) FROM outbox.inbox_claim('q', 1000, '100ms')").await.is_empty() {}
    world.let_pass(0.5).await;
    claim(&world, "1").await;
    add(&world, "7").await;
    let plan = world
        .texts("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM outbox.inbox_claim('q', 10)")
        .await
        .remove(0);
    let plan = &serde_json::from_str::<serde_json::Value>(&plan).unwrap()[0]["Plan"];
    assert!(plan["Actual Rows"].as_f64() == Some(1.0) && plan["Shared Hit Blocks"].as_u64().unwrap() < 150, "{plan}");
}

#[tokio::test]
async fn workers_need_only_their_grants_and_work_side_by_side_through_pgbouncer() {
    let world = with_rows("").await;
    world.sql(&format!("DELETE FROM outbox.inbox; CREATE ROLE {0}; CREATE TABLE effects (n serial, id int8); GRANT ALL ON effects, effects_n_seq TO {0}", world.name)).await;
    world.run(&format!("migrate --grants worker={}", world.name)).await.succeeded();
    let mut peeking = world.session(&format!("SET ROLE {}", world.name)).await;
    assert!(execute(&mut peeking, "SELECT FROM outbox.inbox").await.unwrap_err().contains("permission denied"));

    let pooler = Server::in_front_of("pgbouncer", &world.database_url).await;
    let work = async || {
        let url = crate::support::at_port(&world.database_url, pooler.port);
        let options = url.parse::<sqlx::postgres::PgConnectOptions>().unwrap().extra_float_digits(None);
        let mut session = sqlx::ConnectOptions::connect(&options).await.unwrap();
        let step = format!(
            "SET LOCAL ROLE {}; SET LOCAL lock_timeout = '1s'; INSERT INTO effects (id) SELECT id FROM outbox.inbox_claim('q', 7), outbox.inbox_done(id)",
            world.name
        );
        while world.number("SELECT count(*) FROM effects").await < 3000 {
            execute(&mut session, &step).await.unwrap();
        }
    };
    let arrive = async {
        for _ in 0..300 {
            add(&world, "abcabcdef-").await;
        }
    };
    tokio::join!(work(), work(), work(), arrive);
    let overtaken = "SELECT count(*) FROM (SELECT id < lag(id) OVER (PARTITION BY ordering_key ORDER BY n) AS is FROM effects JOIN outbox.inbox USING (id) WHERE lane IS NOT NULL) t WHERE t.is";
    assert_eq!(
        (world.number(overtaken).await, world.number("SELECT count(DISTINCT id) FROM effects").await),
        (0, 3000)
    );
}

#[tokio::test]
async fn a_due_row_that_a_slow_worker_has_locked_hides_no_other() {
    let world = with_rows("a").await;
    claim(&world, "1").await;
    world.sql("SELECT outbox.inbox_fail(1, 'busy')").await;
    let mut slow = world.session("BEGIN; SELECT outbox.inbox_done(1)").await;
    world.let_pass(0.01).await;
    add(&world, "bcde").await;
    assert_eq!([claim(&world, "1").await, claim(&world, "3").await], [vec![2], vec![3, 4, 5]]);
    execute(&mut slow, "ROLLBACK").await.unwrap();
    assert_eq!(claim(&world, "1").await, [1]);
}
