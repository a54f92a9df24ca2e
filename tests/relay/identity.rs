//! A mark and a failure record belong to one row, whatever else comes to have its id.

use std::collections::BTreeSet;

use crate::support::{Process, Proxy, Server, World, assert_first_deliveries_in_order, at_port};

fn lookalikes(first: i64, last: i64) -> String {
    format!(
        "INSERT INTO outbox.messages (exchange, routing_key, message_id, created_at, payload)
         SELECT 'events', 'ok', 'the same', '2027-01-01Z', to_json(n) FROM generate_series({first}, {last}) n"
    )
}

/// Returns once the rows 1 to 100 are at a queue that does not confirm them yet.
async fn with_unconfirmed_lookalikes(world: &World) -> Process {
    let relay = world.relay();
    world.sql(&lookalikes(0, 0)).await;
    world.unpublished_becomes(0).await;
    world.set_silent("inbox", true).await;
    world.sql(&lookalikes(1, 100)).await;
    relay.metric_becomes("outbox_unconfirmed", 100.0).await;
    relay
}

async fn assert_successors_arrive(world: &World) {
    world.sql(&lookalikes(1000, 1100)).await;
    world.set_silent("inbox", false).await;
    world.unpublished_becomes(0).await;
    let received = BTreeSet::from_iter(world.received().await);
    assert_eq!(received.range(1000..).count(), 101);
}

#[tokio::test]
async fn confirms_for_truncated_rows_do_not_mark_their_successors() {
    let world = World::new().await;
    let _relay = with_unconfirmed_lookalikes(&world).await;
    world.sql("TRUNCATE outbox.messages RESTART IDENTITY").await;
    assert_successors_arrive(&world).await;
}

#[tokio::test]
async fn confirms_for_rows_that_a_promoted_standby_lacks_do_not_mark_their_successors() {
    let mut primary = Server::started("postgres", "").await;
    let mut world = World::on(&primary.url(), None).await.furnished().await;
    let mut standby = Server::in_front_of("standby", &primary.url()).await;
    standby.fall_behind(&world).await;
    let address = Proxy::to(&world.database_url);
    let _relay = with_unconfirmed_lookalikes(world.set("DATABASE_URL", &address.url)).await;

    primary.crash();
    standby.promote().await;
    world.database_url = at_port(&world.database_url, standby.port);
    address.point_at(&world.database_url);
    address.cut();
    assert_successors_arrive(&world).await;
}

#[tokio::test]
async fn rows_that_reuse_unconfirmed_ids_keep_their_order_and_need_no_sweep() {
    let mut world = World::new().await;
    let _relay = with_unconfirmed_lookalikes(world.set("relay.sweep_interval", "1h")).await;
    world.sql("TRUNCATE outbox.messages RESTART IDENTITY").await;
    world.insert_many(1001, 1600, 200).await;
    world.let_pass(1.5).await;
    world.set_silent("inbox", false).await;
    world.unpublished_becomes(0).await;
    let received: Vec<_> =
        world.received().await.iter().map(|number| number - 1000).filter(|&number| number > 0).collect();
    assert_first_deliveries_in_order(&received, 600, 200);
}

#[tokio::test]
async fn a_new_row_with_a_dead_ones_id_and_message_id_is_not_dead() {
    let world = World::new().await;
    let insert = |priority| {
        format!(
            "INSERT INTO outbox.messages (routing_key, message_id, priority, payload) VALUES ('inbox', 'm', {priority}, '1')"
        )
    };
    world.sql(&insert(300)).await;
    world.relay_all().await.failed_with(1, "1 row failed");
    world.sql("TRUNCATE outbox.messages RESTART IDENTITY").await;
    world.sql(&insert(1)).await;
    assert_eq!(world.states().await, ["pending"]);
    world.relay_all().await.succeeded();
    assert_eq!(world.received().await, [1]);
}

#[tokio::test]
async fn a_discarded_row_stays_discarded_through_changes_of_the_mapping_and_the_table() {
    let mut world = World::new().await;
    world
        .sql("CREATE TABLE events (id text, other_id text, topic text, aggregate text, body json, sent_at timestamptz)")
        .await;
    world.adopt_events("sent_at = now()").await;
    world.sql("INSERT INTO events VALUES ('a', 'b', 'later', 'k', '1')").await;
    world.relay_all().await.failed_with(1, "1 row failed");
    world.command(&["failed", "discard", "--all", "--yes"]).await.succeeded();
    world.bind("inbox", "events", "later").await;

    let changes = [
        ("table.columns.message_id", "other_id"),
        ("table.columns.created_at", "created_at"),
        ("table.position", "place"),
    ];
    world.sql("ALTER TABLE events ADD COLUMN created_at timestamptz DEFAULT clock_timestamp()").await;
    for (number, (setting, value)) in (2..).zip(changes) {
        world.set(setting, value).command(&["migrate", "--alter-table"]).await.succeeded();
        world.sql(&format!("INSERT INTO events VALUES ('{number}', '{number}', 'ok', 'k', '{number}')")).await;
        world.relay_all().await.succeeded();
        assert_eq!(world.received().await, [number], "{setting}");
    }
    world.set("table.position", "seq").relay_all().await.failed_with(2, "carries them over");
}
