//! A stream holds each row once through each fault, and where that cannot be known, at least once.

use nix::sys::signal::Signal;

use crate::support::{Process, Proxy, Server, World, assert_first_deliveries_in_order, cluster, eventually, variable};

const NUMBERED: &str = "SELECT coalesce(sum(last), 0) FROM outbox.stream_writers";

async fn assert_each_once(world: &World, rows: i64, keys: i64) {
    world.unpublished_becomes(0).await;
    let received = world.streamed().await;
    assert_first_deliveries_in_order(&received, rows, keys);
    assert_eq!(received.len() as i64, rows);
}

/// Leaves the rows `first..=last` in the stream, numbered and unmarked, as a crash at the worst moment does.
async fn sent_and_unmarked(world: &World, first: i64, last: i64, keys: i64) {
    world.sql("CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END'").await;
    world.sql("CREATE TRIGGER stall BEFORE UPDATE ON outbox.messages EXECUTE FUNCTION stall()").await;
    world.stream_many(first, last, keys).await;
    let mut relay = world.relay();
    relay.metric_becomes("outbox_published_total", (last - first + 1) as f64).await;
    relay.kill();
    let others = "FROM pg_stat_activity WHERE application_name = 'outbox-relay' AND datname = current_database()";
    world
        .sql(&format!(
            "SELECT pg_terminate_backend(pid, 5000) {others}; DROP FUNCTION stall CASCADE; DELETE FROM outbox.replicas"
        ))
        .await;
}

/// Its connection to the stream swallows the rows `1..=rows`, which have their numbers.
async fn numbered_and_unsent(world: &mut World, rows: i64, keys: i64) -> (Process, Proxy) {
    let port = Proxy::to(&variable("STREAM_URL"));
    let relay = world.set("streams.url", &port.url).relay();
    world.set("streams.url", variable("STREAM_URL"));
    world.number_becomes("SELECT count(*) FROM outbox.stream_writers", 1).await;
    port.freeze_all();
    world.stream_many(1, rows, keys).await;
    world.number_becomes(NUMBERED, rows).await;
    (relay, port)
}

#[tokio::test]
async fn rows_that_were_sent_and_not_marked_are_not_stored_again() {
    let world = World::with_stream().await;
    sent_and_unmarked(&world, 1, 900, 7).await;
    world.stream_many(901, 2000, 7).await;
    world.relay_all().await.succeeded();
    assert_each_once(&world, 2000, 7).await;
}

#[tokio::test]
async fn numbered_rows_that_never_left_go_as_the_table_has_them_now_and_in_order() {
    let mut world = World::with_stream().await;
    // Sending 5 under its old number would pass over 4, and a relay that still had that one would get a confirm.
    let (mut relay, _port) = numbered_and_unsent(&mut world, 9, 0).await;
    relay.kill();
    world.sql("UPDATE outbox.messages SET payload = '44' WHERE id = 4; DELETE FROM outbox.messages WHERE id = 2; DELETE FROM outbox.replicas").await;
    world.relay_all().await.succeeded();
    assert_eq!(world.streamed().await, [1, 3, 44, 5, 6, 7, 8, 9]);
}

#[tokio::test]
async fn an_edit_or_a_cancel_that_is_rolled_back_during_a_takeover_repeats_no_other_row() {
    let world = World::with_stream().await;
    sent_and_unmarked(&world, 1, 4, 1).await;
    world.sql("UPDATE outbox.messages SET payload = '22' WHERE id = 2").await;
    let producer = world.session("BEGIN; SELECT outbox.cancel(message_id) FROM outbox.messages WHERE id = 3").await;
    let relay = world.relay();
    relay.metric_becomes(r#"outbox_destinations_shut{reason="unavailable"}"#, 1.0).await;
    drop(producer);
    world.unpublished_becomes(0).await;
    assert_eq!(world.streamed().await, [1, 2, 3, 4, 22]);
}

#[tokio::test]
async fn kills_handovers_and_a_relay_that_wakes_beside_its_successor_repeat_nothing() {
    let mut world = World::with_stream().await;
    let (mut relays, mut rows) = ([world.set("relay.partitions", 2).relay(), world.relay()], 0);
    for signal in [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGTERM, Signal::SIGSTOP] {
        relays[0].metric_becomes("outbox_partitions_owned", 1.0).await;
        let before = relays[0].metric("outbox_published_total").await;
        world.stream_many(rows + 1, rows + 20_000, 40).await;
        rows += 20_000;
        relays[0].metric_reaches("outbox_published_total", before + 1.0).await;
        relays[0].signal(signal);
        relays[1].metric_becomes("outbox_partitions_owned", 2.0).await;
        match signal {
            Signal::SIGSTOP => relays[0].signal(Signal::SIGCONT),
            _ => relays[0] = world.relay(),
        }
    }
    assert_each_once(&world, rows, 40).await;
    assert!(relays.iter().all(|relay| !relay.log().contains("twice")));
}

#[tokio::test]
async fn a_postgres_crash_repeats_nothing_and_a_promotion_loses_nothing_and_says_so() {
    let mut primary = Server::started("postgres", "synchronous_commit = off").await;
    let address = Proxy::to(&primary.url());
    let mut world = World::on(&address.url, None).await.furnished().await;
    world.queue("stream", "stream", &[]).await;
    world.list_stream();
    sent_and_unmarked(&world, 1, 500, 5).await;
    world.sql("CHECKPOINT").await;
    let mut standby = Server::in_front_of("standby", &primary.url()).await;
    standby.fall_behind(&world).await;

    world.stream_many(501, 30_000, 5).await;
    let mut relay = world.relay();
    relay.metric_reaches("outbox_published_total", 2000.0).await;
    primary.crash();
    primary.start().await;
    assert_each_once(&world, 30_000, 5).await;
    assert_eq!(relay.metric("outbox_stream_doubts_total").await, 0.0);
    relay.stop().await;

    // The standby has the first 500 unmarked, and gives the ids after them to other rows.
    standby.promote().await;
    address.point_at(&standby.url());
    address.cut();
    world.stream_many(30_001, 30_100, 5).await;
    assert!(world.relay_all().await.succeeded().stderr.contains("restored or promoted"));
    let received = world.streamed().await;
    assert_first_deliveries_in_order(&received, 30_100, 5);
    assert_eq!(received.len(), 30_600);
}

#[tokio::test]
async fn a_database_that_went_back_unseen_or_is_new_loses_nothing() {
    let mut world = World::with_stream().await;
    sent_and_unmarked(&world, 1, 10, 0).await;
    // As after a restored snapshot: the stream has more from this writer than the table knows of.
    world.sql("UPDATE outbox.stream_writers SET last = 5").await;
    assert!(world.relay_all().await.succeeded().stderr.contains("no record of sending"));

    world.sql("DROP SCHEMA outbox CASCADE").await;
    world.run("migrate").await.succeeded();
    world.stream_many(11, 15, 0).await;
    world.list_stream().relay_all().await.succeeded();
    assert_eq!(world.streamed().await, Vec::from_iter((1..=10).chain(1..=15)));
}

#[tokio::test]
async fn a_stream_that_is_made_anew_gets_what_follows_and_the_log_says_what_it_lacks() {
    let world = World::with_stream().await;
    let relay = world.relay();
    for number in 1..=3 {
        world.stream_many(number, number, 1).await;
        world.unpublished_becomes(0).await;
    }
    world.channel.queue_delete("stream".into(), Default::default()).await.unwrap();
    world.stream_many(4, 6, 1).await;
    world.queue("stream", "stream", &[]).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.streamed().await, [4, 5, 6]);
    relay.logs("made anew or lost data").await;
}

#[tokio::test]
async fn a_leader_change_and_a_restart_of_every_node_repeat_nothing() {
    let mut nodes = cluster().await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&nodes[0].url())).await.furnished().await;
    world.queue("stream", "stream", &[]).await;
    // Only one node is listed, and it is not the leader's.
    world.list_stream().set("streams.url", nodes[2].stream_url()).set("AMQP_URL", nodes[2].url());
    let relay = world.relay();
    world.stream_many(1, 30_000, 10).await;
    relay.metric_reaches("outbox_published_total", 1000.0).await;
    nodes[0].crash();
    world.unpublished_becomes(0).await;
    nodes[0].start().await;

    world.stream_many(30_001, 60_000, 10).await;
    relay.metric_reaches("outbox_published_total", 31_000.0).await;
    nodes.iter_mut().for_each(Server::crash);
    nodes.iter_mut().for_each(Server::spawn);
    eventually("it goes on", async || relay.metric("outbox_broker_connections_total").await > 1.0).await;
    world.unpublished_becomes(0).await;
    world.reconnect(&nodes[2].url()).await;
    assert_each_once(&world, 60_000, 10).await;
}
