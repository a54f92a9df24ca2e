//! Several relays on one table.

use nix::sys::signal::Signal;

use crate::support::{Process, Proxy, Server, World, assert_first_deliveries_in_order, at_port, eventually};

const OWNED: &str = "outbox_partitions_owned";

async fn standby(world: &World, number_of_replicas: i64) -> Process {
    let relay = world.relay();
    world.number_becomes("SELECT count(*) FROM outbox.replicas WHERE ready", number_of_replicas).await;
    relay
}

#[tokio::test]
async fn one_publishes_and_a_clean_stop_hands_over_with_no_duplicate() {
    let world = World::new().await;
    let mut first = world.relay().active().await;
    let second = standby(&world, 2).await;
    world.insert_many(1, 30_000, 1000).await;
    first.metric_reaches("outbox_published_total", 1000.0).await;
    assert_eq!((second.metric(OWNED).await, second.metric("outbox_published_total").await), (0.0, 0.0));

    first.stop().await.succeeded();
    // The record is gone, so the standby has no lease to wait out.
    assert_eq!(world.number("SELECT count(*) FROM outbox.replicas").await, 1);
    world.unpublished_becomes(0).await;
    assert!(second.metric("outbox_published_total").await > 0.0);
    let received = world.received().await;
    assert_eq!(received.len(), 30_000);
    assert_first_deliveries_in_order(&received, 30_000, 1000);
}

#[tokio::test]
async fn a_frozen_owner_is_replaced_and_stops_when_it_thaws() {
    let mut world = World::new().await;
    let first = world.set("relay.max_unconfirmed", 100).relay().active().await;
    let second = standby(&world, 2).await;
    world.insert_many(1, 30_000, 50).await;
    first.metric_reaches("outbox_published_total", 500.0).await;
    first.signal(Signal::SIGSTOP);
    second.metric_reaches("outbox_published_total", 500.0).await;
    first.signal(Signal::SIGCONT);

    world.unpublished_becomes(0).await;
    assert_eq!(first.metric(OWNED).await, 0.0);
    let received = world.received().await;
    assert!(received.len() <= 30_200, "{}", received.len());
    assert_first_deliveries_in_order(&received, 30_000, 50);
}

#[tokio::test]
async fn an_owner_that_loses_either_link_gives_way() {
    for variable in ["AMQP_URL", "DATABASE_URL"] {
        let mut world = World::new().await;
        let direct = if variable == "AMQP_URL" { world.amqp_url.clone() } else { world.database_url.clone() };
        let proxy = Proxy::to(&direct);
        let first = world.set(variable, &proxy.url).relay().active().await;
        let second = standby(world.set(variable, direct), 2).await;
        proxy.go_down();
        world.insert_many(1, 100, 10).await;
        second.metric_becomes("outbox_published_total", 100.0).await;
        first.metric_becomes(OWNED, 0.0).await;
    }
}

#[tokio::test]
async fn partitions_are_shared_and_rebalanced_through_a_change_of_their_number() {
    let mut world = World::new().await;
    let owned = async |relays: &[Process], expected: &[f64]| {
        eventually(&format!("the shares are {expected:?}"), async || {
            futures_util::future::join_all(relays.iter().map(|relay| relay.metric(OWNED))).await == expected
        })
        .await
    };
    world.insert_many(1, 20_000, 200).await;
    let mut relays = vec![world.set("relay.partitions", 2).relay().active().await];
    relays.push(standby(&world, 2).await);
    owned(&relays, &[1.0, 1.0]).await;

    world.insert_many(20_001, 40_000, 200).await;
    relays.push(standby(world.set("relay.partitions", 6), 3).await);
    owned(&relays, &[2.0, 2.0, 2.0]).await;
    world.insert_many(40_001, 60_000, 200).await;
    relays.remove(0).stop().await.succeeded();
    owned(&relays, &[3.0, 3.0]).await;

    world.unpublished_becomes(0).await;
    assert!(relays[1].metric("outbox_published_total").await > 0.0);
    let received = world.received().await;
    assert_eq!(received.len(), 60_000);
    assert_first_deliveries_in_order(&received, 60_000, 200);
}

#[tokio::test]
async fn two_relays_work_through_stock_pgbouncer_and_leak_no_setting() {
    let mut world = World::bare().await;
    let pooler = Server::in_front_of("pgbouncer", &world.database_url).await;
    let pooled = at_port(&world.database_url, pooler.port);
    world.set("DATABASE_URL", &pooled).set("relay.partitions", 2);
    let world = world.furnished().await;
    // PgBouncer sets the first five itself, and Postgres resets the last for each transaction.
    let script = world.file(
        "other.sql",
        "SELECT 1 / (NOT EXISTS (SELECT FROM pg_settings WHERE source = 'session' AND name <> ALL(
             '{application_name,client_encoding,DateStyle,TimeZone,standard_conforming_strings,transaction_isolation}')))::int,
                1 / (NOT EXISTS (SELECT FROM pg_listening_channels()))::int, pg_sleep(0.002)",
    );
    let pgbench = format!("{}/pgbench", crate::support::variable("PG_BIN"));
    let mut others = world.spawn_program(pgbench, &["-n", "-c4", "-R100", "-T600", "-f", &script, &pooled]);
    let relays = [world.relay().active().await, world.relay().active().await];
    for first in (1..5000).step_by(250) {
        world.insert_many(first, first + 249, 50).await;
        world.unpublished_becomes(0).await;
    }
    let received = world.received().await;
    assert_eq!(received.len(), 5000);
    assert_first_deliveries_in_order(&received, 5000, 50);
    for relay in &relays {
        relay.logs("LISTEN does not work").await;
        assert!(!relay.log().contains("ERROR") && relay.log().matches("LISTEN").count() == 1, "{}", relay.log());
    }
    assert!(others.is_running() && !others.log().contains("error"), "{}", others.log());
    assert!(world.command(&["doctor"]).await.succeeded().stdout.contains("pooler"));
}

#[tokio::test]
async fn a_one_off_run_beside_the_daemon_waits_for_it_and_repeats_nothing() {
    let world = World::new().await;
    let _daemon = world.relay().active().await;
    world.insert_many(1, 5000, 50).await;
    world.relay_all().await.succeeded();
    assert_eq!(world.unpublished().await, 0);
    assert_eq!(world.received().await.len(), 5000);
}
