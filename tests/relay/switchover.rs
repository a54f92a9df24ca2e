//! The relay works on one writable server or not at all, and what it has done there is durable.

use crate::support::{Proxy, Server, World, assert_first_deliveries_in_order, at_port, eventually};

const OURS: &str = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'";

async fn pair() -> (Server, Server, World, Proxy) {
    let primary = Server::started("postgres", "").await;
    let mut world = World::on(&primary.url(), None).await.furnished().await;
    let standby = Server::in_front_of("standby", &primary.url()).await;
    let address = Proxy::to(&world.database_url);
    world.set("DATABASE_URL", &address.url).set("relay.sweep_interval", "500ms");
    (primary, standby, world, address)
}

#[tokio::test]
async fn an_address_that_leads_to_a_standby_for_a_while_is_recovered_from() {
    let (primary, standby, world, address) = pair().await;
    let relay = world.relay().active().await;
    address.point_at(&standby.url());
    address.cut();
    relay.logs("must lead to the primary").await;
    world.let_pass(3.0).await;
    address.point_at(&primary.url());
    world.insert_many(1, 100, 10).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 100);
}

#[tokio::test]
async fn when_one_connection_moves_to_a_new_primary_all_do() {
    // The lease's connection, and one of those for rows. Each is told by a setting that only its statements have.
    for mover in ["statement_timeout = 1350", "work_mem"] {
        let (_primary, mut standby, mut world, address) = pair().await;
        let _relay = world.relay().active().await;
        world.insert_many(1, 10, 10).await;
        world.unpublished_becomes(0).await;
        standby.fall_behind(&world).await;
        standby.promote().await;
        address.point_at(&standby.url());
        let kill = format!(
            "SELECT count(pg_terminate_backend(pid)) FROM (SELECT pid {OURS} AND query LIKE '%{mover}%' LIMIT 1) one"
        );
        world.number_becomes(&kill, 1).await;
        // A straggler on the old primary makes the relay read and mark there.
        world.insert("ok", "", 0).await;
        world.number_becomes("SELECT count(*) FROM outbox.replicas WHERE expires_at > now()", 0).await;

        world.database_url = at_port(&world.database_url, standby.port);
        world.reconnect_database().await;
        world.insert_many(11, 3000, 10).await;
        world.unpublished_becomes(0).await;
        let received: Vec<_> = world.received().await.into_iter().filter(|&number| number > 0).collect();
        assert_eq!(received.len(), 3000);
        assert_first_deliveries_in_order(&received, 3000, 10);
    }
}

#[tokio::test]
async fn an_owner_that_cannot_read_or_mark_gives_way_and_status_says_why() {
    for (privilege, problem) in [("SELECT", "cannot read rows"), ("UPDATE (published_at)", "cannot mark rows")] {
        let mut world = World::new().await;
        let [_, limited, _] = world.roles("SELECT").await;
        let (direct, role) = (world.database_url.clone(), format!("{}_outbox_relay", world.name));
        world.run(&format!("migrate --grants relay={role}")).await.succeeded();
        let first = world.set("DATABASE_URL", limited).set("relay.name", "first").relay().active().await;
        let second = world.set("DATABASE_URL", direct).set("relay.name", "second").relay();
        world.number_becomes("SELECT count(*) FROM outbox.replicas WHERE ready", 2).await;
        world.sql(&format!("REVOKE {privilege} ON outbox.messages FROM {role}")).await;
        world.insert_many(1, 100, 10).await;
        world.unpublished_becomes(0).await;
        assert!(second.metric("outbox_published_total").await > 0.0);
        let status = world.command(&["status"]).await.stdout;
        let line = status.lines().find(|line| line.starts_with("first")).unwrap();
        assert!(
            line.contains("standing by") && line.contains(problem) && line.contains("permission denied"),
            "{status}"
        );
        assert_eq!(first.get("/readyz").await.0, 503);

        world.sql(&format!("GRANT {privilege} ON outbox.messages TO {role}")).await;
        eventually("it is ready again", async || first.get("/readyz").await.0 == 200).await;
    }
}

const LAZY_LOG: &str = "synchronous_commit = off\nwal_writer_delay = 10s\nwal_writer_flush_after = 1GB\nwal_buffers = 64MB\nbgwriter_lru_maxpages = 0\n";

#[tokio::test]
async fn with_asynchronous_commit_a_crash_keeps_the_bound_on_duplicates() {
    let mut postgres = Server::started("postgres", LAZY_LOG).await;
    let mut world = World::on(&postgres.url(), None).await.furnished().await;
    world.insert_many(1, 4000, 100).await;
    world.sql("CHECKPOINT").await;
    let relay = world.set("relay.max_unconfirmed", 64).relay();
    relay.metric_reaches("outbox_published_total", 4000.0).await;
    postgres.crash();
    postgres.start().await;
    world.unpublished_becomes(0).await;
    let received = world.received().await.len();
    assert!((4000..=4128).contains(&received), "{received}");
}

#[tokio::test]
async fn a_row_that_was_committed_asynchronously_is_durable_before_it_is_sent() {
    let mut postgres = Server::started("postgres", LAZY_LOG).await;
    let world = World::on(&postgres.url(), None).await.furnished().await;
    let relay = world.relay().active().await;
    // With no confirm there is no mark, whose own commit would flush the log.
    world.set_silent("inbox", true).await;
    world.sql("CHECKPOINT").await;
    world.insert("ok", "", 1).await;
    relay.metric_becomes("outbox_unconfirmed", 1.0).await;
    postgres.crash();
    postgres.start().await;
    assert_eq!(world.number("SELECT count(*) FROM outbox.messages").await, 1);
    world.set_silent("inbox", false).await;
}
