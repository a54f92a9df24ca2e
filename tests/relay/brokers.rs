//! Several brokers, chosen by a row's exchange.

use std::time::Duration;

use crate::support::{Proxy, ScriptedBroker, World, assert_first_deliveries_in_order, eventually};

const OURS: &str = "SELECT count(*) FROM outbox.messages WHERE published_at IS NULL AND exchange = 'events'";

/// A vhost whose exchange `partner.orders` leads to its queue `inbox`.
async fn partner() -> World {
    let partner = World::bare().await;
    partner.exchange("partner.orders", false, &[]).await;
    partner.queue("inbox", "classic", &[]).await;
    partner.bind("inbox", "partner.orders", "#").await;
    partner
}

fn name_partner<'a>(world: &'a mut World, url: &str) -> &'a mut World {
    world.set("brokers.partner.url", url).set("brokers.partner.exchanges", "partner.*")
}

async fn insert_for_partner(world: &World, first: i64, last: i64, keys: i64) {
    world
        .sql(&format!(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
             SELECT 'partner.orders', 'ok', 'partner ' || n % nullif({keys}, 0), to_json(n) FROM generate_series({first}, {last}) n"
        ))
        .await;
}

#[tokio::test]
async fn rows_and_topology_go_to_the_broker_that_their_exchange_picks() {
    let (mut world, partner) = (World::new().await, World::bare().await);
    name_partner(&mut world, &partner.amqp_url).set("brokers.partner.key_header", "").configure(
        "[topology]\nexchanges = [{ name = 'partner.orders' }]\nqueues = [{ name = 'theirs' }, { name = 'ours' }]\n\
         bindings = [{ exchange = 'partner.orders', queue = 'theirs', routing_key = '#' }]",
    );
    world.insert("ok", "key", 1).await;
    insert_for_partner(&world, 2, 2, 1).await;
    assert_eq!(world.command(&["run", "--dry-run"]).await.stdout.matches("\"broker\": \"partner\"").count(), 1);
    world.relay_all().await.succeeded();

    assert_eq!((world.received().await, world.depth("ours").await), (vec![1], 0));
    let theirs = partner.drain("theirs").await;
    assert_eq!((theirs.len(), theirs[0].properties.headers()), (1, &None));
    let definitions: serde_json::Value = serde_json::from_str(&world.definitions().await).unwrap();
    let queues_in = |vhost: &str| {
        let queues = definitions["queues"].as_array().unwrap().iter().filter(|queue| queue["vhost"] == vhost);
        queues.map(|queue| queue["name"].as_str().unwrap()).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!((queues_in(&partner.name), queues_in(&world.name)), (["theirs"].into(), ["inbox", "ours"].into()));

    // A partner's row must not end up on our own broker.
    world.run("replay --exchange partner.orders --to-queue theirs").await.succeeded();
    world.relay_all().await.succeeded();
    assert_eq!(partner.drain("theirs").await.len(), 1);
}

#[tokio::test]
async fn a_broker_that_is_down_delays_only_its_rows_and_those_behind_them_and_charges_none() {
    let (mut world, partner) = (World::new().await, partner().await);
    let proxy = Proxy::to(&partner.amqp_url);
    proxy.go_down();
    insert_for_partner(&world, 1, 6000, 3000).await;
    world.insert("ok", "partner 1", 0).await;
    world.insert_many(1, 500, 10).await;
    let relay = name_partner(&mut world, &proxy.url).retry_quickly().relay();

    world.number_becomes(OURS, 1).await;
    assert_first_deliveries_in_order(&world.received().await, 500, 10);
    assert_eq!(relay.metric("outbox_named_broker_up{broker=\"partner\"}").await, 0.0);
    assert_eq!((relay.metric("outbox_broker_up").await, relay.get("/readyz").await.0), (1.0, 200));
    assert!(relay.get("/status.json").await.1.contains("The broker partner is unreachable"));
    assert!(world.run("status").await.succeeded().stdout.contains("partner: cannot connect"));
    assert!(world.run("show 6001").await.succeeded().stdout.contains("the broker partner"));
    world.run("doctor").await.failed_with(1, "check brokers.partner.url");

    proxy.come_up();
    world.unpublished_becomes(0).await;
    assert_first_deliveries_in_order(&partner.received().await, 6000, 3000);
    assert_eq!((world.received().await, world.attempts().await), (vec![0], 0));
}

#[tokio::test]
async fn a_slow_broker_does_not_set_the_pace_of_the_others() {
    let (mut world, partner) = (World::new().await, partner().await);
    let proxy = Proxy::with_round_trip(&partner.amqp_url, Duration::from_millis(100));
    name_partner(&mut world, &proxy.url).set("relay.max_unconfirmed", 32).set("relay.sweep_interval", "1h");
    let mut relay = world.relay();
    relay.metric_becomes("outbox_named_broker_up{broker=\"partner\"}", 1.0).await;
    insert_for_partner(&world, 1, 8000, 0).await;
    world.insert_many(1, 200, 0).await;

    world.number_becomes(OURS, 0).await;
    let sent = partner.depth("inbox").await;
    assert!(sent < 4000, "our rows waited for {sent} of the partner's");
    eventually("the slow one goes on", async || partner.depth("inbox").await > sent + 100).await;
    relay.stop().await.succeeded();
    name_partner(&mut world, &partner.amqp_url).relay_all().await.succeeded();
    assert_eq!(partner.received().await.len(), 8000);
}

#[tokio::test]
async fn a_blocked_broker_keeps_its_part_of_the_window_and_no_more() {
    let mut world = World::new().await;
    let broker = ScriptedBroker::start(|peer, publish| match publish.number {
        1 => peer.ack(&publish, false),
        1000 => peer.block(),
        _ => {}
    });
    let relay = name_partner(&mut world, &broker.url).relay();
    insert_for_partner(&world, 1, 5000, 0).await;
    relay.metric_becomes("outbox_broker_blocked", 1.0).await;

    world.insert_many(1, 3000, 0).await;
    world.number_becomes(OURS, 0).await;
    assert_eq!((world.received().await.len(), world.attempts().await), (3000, 0));
    assert!(relay.metric("outbox_unconfirmed").await <= 1024.0);
}

#[tokio::test]
async fn the_lease_moves_only_to_a_replica_that_reaches_more_brokers() {
    let (mut world, partner) = (World::new().await, partner().await);
    let proxies = [Proxy::to(&partner.amqp_url), Proxy::to(&partner.amqp_url)];
    let owner = name_partner(&mut world, &proxies[0].url).relay().active().await;
    let standby = name_partner(&mut world, &proxies[1].url).relay();
    let lacking = "SELECT count(*) FROM outbox.replicas WHERE report -> 'reach' -> 'lost' = '[1]'";
    world
        .number_becomes("SELECT count(*) FROM outbox.replicas WHERE report -> 'reach' -> 'steady' = '[0, 1]'", 2)
        .await;

    proxies.iter().for_each(Proxy::go_down);
    world.number_becomes(lacking, 2).await;
    insert_for_partner(&world, 1, 1, 0).await;
    world.insert("ok", "", 1).await;
    world.unpublished_becomes(1).await;
    assert!(!owner.log().contains("standing by") && !standby.log().contains("\"publishing\""));

    proxies[1].come_up();
    world.unpublished_becomes(0).await;
    assert_eq!(standby.metric("outbox_published_total").await, 1.0);
}
