//! Links that hang, servers that move, and recovery without help.

use crate::support::{Proxy, Server, World, assert_first_deliveries_in_order, at_port, cluster, eventually, variable};

#[tokio::test]
async fn with_both_servers_down_at_start_it_stays_up_logs_once_and_then_works() {
    let mut world = World::new().await;
    let proxies = [Proxy::to(&world.database_url), Proxy::to(&world.amqp_url)];
    proxies.iter().for_each(Proxy::go_down);
    world.insert("ok", "", 1).await;
    let relay = world.set("DATABASE_URL", &proxies[0].url).set("AMQP_URL", &proxies[1].url).relay();
    eventually("each was tried often", async || proxies.iter().all(|proxy| proxy.accepted() > 6)).await;
    assert_eq!((relay.get("/healthz").await.0, relay.get("/readyz").await.0), (200, 503));
    // A closed socket shows as a reset or as an early end, by chance.
    for server in ["cannot connect to the database", "cannot connect to the broker"] {
        assert!((1..=3).contains(&relay.log().matches(server).count()), "{}", relay.log());
    }

    proxies.iter().for_each(Proxy::come_up);
    world.unpublished_becomes(0).await;
    assert_eq!(relay.get("/readyz").await.0, 200);
}

#[tokio::test]
async fn servers_that_accept_and_say_nothing_meet_a_deadline() {
    let mut world = World::new().await;
    let proxies = [Proxy::to(&world.database_url), Proxy::to(&world.amqp_url)];
    proxies.iter().for_each(Proxy::freeze_all);
    world.set("DATABASE_URL", &proxies[0].url).set("database.timeout", "500ms");
    let relay = world.set("AMQP_URL", &proxies[1].url).set("broker.timeout", "500ms").relay();
    eventually("each was tried often", async || proxies.iter().all(|proxy| proxy.accepted() > 5)).await;
    assert_eq!(relay.log().matches("no answer within 500ms").count(), 2);
    assert!(relay.get("/status.json").await.1.contains("uptime_seconds"), "it shows no sign of life");
    assert!(relay.status("Threads") < 7.0 && relay.open_files() < 25);
}

#[tokio::test]
async fn a_half_open_broker_link_is_noticed_by_its_heartbeats() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url);
    let relay = world
        .set("AMQP_URL", format!("{}?heartbeat=1", proxy.url))
        .set("broker.confirm_timeout", "1h")
        .relay()
        .active()
        .await;
    proxy.freeze();
    world.insert("ok", "", 1).await;
    world.unpublished_becomes(0).await;
    assert!(relay.metric("outbox_broker_connections_total").await >= 2.0);
}

#[tokio::test]
async fn database_connections_that_freeze_again_and_again_are_replaced() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.database_url);
    let relay = world.set("DATABASE_URL", &proxy.url).set("database.timeout", "1s").relay().active().await;
    for number in 1..=8 {
        proxy.freeze();
        world.insert("ok", "a", number).await;
        world.unpublished_becomes(0).await;
    }
    assert_eq!(world.received().await, Vec::from_iter(1..=8));
    assert!(relay.open_files() < 30, "{}", relay.open_files());
}

#[tokio::test]
async fn nothing_is_sent_from_a_standby_and_its_promotion_is_followed() {
    let mut primary = Server::started("postgres", "").await;
    let mut world = World::on(&primary.url(), None).await.furnished().await;
    world.insert_many(1, 100, 10).await;
    let standby = Server::in_front_of("standby", &primary.url()).await;
    let standby_url = at_port(&world.database_url, standby.port);
    let address = Proxy::to(&standby_url);
    let relay = world.set("DATABASE_URL", &address.url).relay();
    relay.logs("must lead to the primary").await;
    world.command(&["doctor"]).await.failed_with(1, "read-only standby");
    assert_eq!(world.depth("inbox").await, 0);

    address.point_at(&primary.url());
    world.unpublished_becomes(0).await;
    world.insert_many(101, 200, 10).await;
    world.number_becomes("SELECT count(*) FROM pg_stat_replication WHERE replay_lsn = pg_current_wal_lsn()", 1).await;
    primary.crash();
    address.point_at(&standby_url);
    world.database_url = standby_url;
    world.sql("SELECT pg_promote()").await;
    world.insert_many(201, 300, 10).await;
    world.unpublished_becomes(0).await;
    assert_first_deliveries_in_order(&world.received().await, 300, 10);
}

#[tokio::test]
async fn the_relay_moves_on_when_its_node_or_the_queues_leader_dies() {
    let mut nodes = cluster().await;
    // The queue's leader is where it is declared, on the first node. The relay starts on the second.
    let mut world = World::on(&variable("DATABASE_URL"), Some(&nodes[0].url())).await.furnished().await;
    let relay = world.retry_quickly().set("AMQP_URL", [1, 2, 0].map(|node| nodes[node].url()).join(",")).relay();
    for (victim, first) in [(1, 1), (0, 10_001)] {
        world.insert_many(first, first + 9999, 100).await;
        relay.metric_reaches("outbox_published_total", first as f64 + 500.0).await;
        nodes[victim].crash();
        world.unpublished_becomes(0).await;
        nodes[victim].start().await;
    }
    world.reconnect(&nodes[2].url()).await;
    assert_first_deliveries_in_order(&world.received().await, 20_000, 100);
}

#[tokio::test]
async fn memory_threads_and_sockets_are_flat_over_500_reconnects() {
    let mut world = World::new().await;
    let proxies = [Proxy::to(&world.database_url), Proxy::to(&world.amqp_url)];
    let relay = world.set("DATABASE_URL", &proxies[0].url).set("AMQP_URL", &proxies[1].url).relay().active().await;
    let mut early = [0.0; 3];
    let usage = || [relay.status("VmRSS") / 1024.0, relay.status("Threads"), relay.open_files() as f64];
    for round in 1..=500 {
        proxies.iter().for_each(Proxy::cut);
        relay.metric_reaches("outbox_broker_connections_total", f64::from(round + 1)).await;
        if round % 50 == 0 {
            world.insert("ok", "a", round.into()).await;
            world.unpublished_becomes(0).await;
        }
        if round == 50 {
            early = usage();
        }
    }
    let late = usage();
    assert!(late[0] < early[0] + 2.0 && late[1] <= early[1] + 1.0 && late[2] <= early[2] + 6.0, "{early:?} {late:?}");
}
