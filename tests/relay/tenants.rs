//! One relay for many outboxes.

use std::time::Duration;

use crate::support::{
    Process, Proxy, Server, World, assert_first_deliveries_in_order, at_port, eventually, numbers, variable,
};

async fn outboxes_become(relay: &Process, state: &str, count: usize) {
    relay.metric_becomes(&format!("outbox_outboxes{{state=\"{state}\"}}"), count as f64).await;
}

/// Started, and with every outbox looked at and at rest.
async fn resting_relay(world: &World, count: usize) -> Process {
    let relay = world.relay();
    relay.metric_becomes("outbox_broker_up", 1.0).await;
    outboxes_become(&relay, "resting", count).await;
    relay
}

#[tokio::test]
async fn many_backlogs_go_once_and_in_order_over_a_few_connections() {
    const TENANTS: usize = 70;
    let world = World::with_tenants(TENANTS).await;
    for tenant in 0..TENANTS {
        let (first, rows) = (tenant as i64 * 10_000, if tenant < 8 { 1500 } else { 20 });
        world.insert_in(tenant, "'ok'", first + 1, first + rows, 50).await;
    }
    let (mut relay, mut most_connections) = (world.relay(), 0);
    eventually("all is published", async || {
        most_connections = world.relay_connections().await.max(most_connections);
        world.unpublished_in(0..TENANTS).await == 0
    })
    .await;

    let received = world.received().await;
    assert_eq!(received.len(), 8 * 1500 + 62 * 20);
    for tenant in 0..TENANTS as i64 {
        let own: Vec<_> =
            received.iter().filter(|&number| number / 10_000 == tenant).map(|number| number % 10_000).collect();
        assert_first_deliveries_in_order(&own, own.len() as i64, 50);
    }
    assert!(most_connections <= 10, "{most_connections}");
    assert_eq!(relay.metric("outbox_broker_connections_total").await, 1.0);
    let series = relay.get("/metrics").await.1.lines().filter(|line| line.contains("outbox=\"")).count();
    assert!((1..=140).contains(&series), "{series}");
    outboxes_become(&relay, "resting", TENANTS).await;
    assert!(!relay.stop().await.succeeded().stderr.contains("ERROR"));
}

#[tokio::test]
async fn a_return_is_charged_to_its_own_outbox_though_others_have_rows_with_its_id() {
    let world = World::with_tenants(3).await;
    for tenant in 0..3 {
        let routing_key = format!("CASE WHEN n % 3 = {tenant} THEN 'nowhere' ELSE 'ok' END");
        world.insert_in(tenant, &routing_key, tenant as i64 * 3000 + 1, tenant as i64 * 3000 + 900, 0).await;
    }
    world.relay_all().await.failed_with(1, "300 rows failed");

    let mut received = world.received().await;
    received.sort_unstable();
    let marked = (0..3).map(|tenant| {
        format!("SELECT payload::text::int FROM outbox_{tenant}.messages WHERE published_at IS NOT NULL")
    });
    let marked = world.texts(&(marked.collect::<Vec<_>>().join(" UNION ALL ") + " ORDER BY 1")).await;
    assert_eq!((marked.len(), marked), (1800, received.iter().map(i64::to_string).collect()));
}

#[tokio::test]
async fn a_new_tenant_is_served_without_a_restart_and_a_dropped_one_leaves_quietly() {
    let world = World::with_tenants(2).await;
    let mut relay = resting_relay(&world, 2).await;
    world.run("migrate --outbox outbox_2").await.succeeded();
    world.insert_in(2, "'ok'", 1, 1, 0).await;
    assert!(world.is_drained([2]).await < Duration::from_secs(10));

    // One is awake and one rests, and the replicas meet in that one.
    world.sql("DROP SCHEMA outbox_2, outbox_0 CASCADE").await;
    eventually("one is left", async || {
        !relay.get("/metrics").await.1.contains("outbox_2") && relay.metric("outbox_partitions_owned").await == 1.0
    })
    .await;
    world.add_tenants(0..1).await;
    world.insert_in(0, "'ok'", 2, 2, 0).await;
    world.is_drained([0]).await;
    assert_eq!(world.received().await, [1, 2]);
    let log = relay.stop().await.succeeded().stderr;
    assert!(!log.contains("ERROR") && !log.contains("WARN"), "{log}");
}

#[tokio::test]
async fn one_that_is_locked_broken_or_not_migrated_stops_only_itself() {
    let mut world = World::with_tenants(12).await;
    world.sql("CREATE SCHEMA outbox_empty; DELETE FROM outbox_1.schema_migrations WHERE version > 2").await;
    let relay = world.set("database.timeout", "1h").relay();
    outboxes_become(&relay, "failing", 2).await;
    for tenant in 2..10 {
        world.insert_in(tenant, "'ok'", 1, 1, 0).await;
    }
    world.is_drained(2..10).await;

    // More of them than there are connections, and with them the schema that the replicas meet in.
    let tables = (2..10)
        .chain([0])
        .map(|tenant| format!("outbox_{tenant}.messages, outbox_{tenant}.replicas, outbox_{tenant}.members"));
    world.sql("ALTER TABLE outbox_10.messages RENAME payload TO body; INSERT INTO outbox_10.messages (routing_key, body) VALUES ('ok', '0')").await;
    let lock = world
        .session(&format!(
            "BEGIN; LOCK {}; ALTER SEQUENCE outbox_2.messages_id_seq CACHE 1",
            tables.collect::<Vec<_>>().join(", ")
        ))
        .await;
    relay.metric_reaches("outbox_outboxes{state=\"failing\"}", 11.0).await;
    world.sql("ALTER TABLE outbox_11.messages DISABLE TRIGGER outbox_wake_relay").await;
    world.insert_in(11, "'ok'", 2, 2, 0).await;
    world.is_drained([11]).await;
    assert_eq!(
        (relay.get("/readyz").await.0, relay.metric("outbox_named_failing{outbox=\"outbox_1\"}").await),
        (200, 1.0)
    );
    relay.logs("the schema outbox_empty is not set up").await;

    drop(lock);
    world
        .sql("ALTER TABLE outbox_10.messages RENAME body TO payload; UPDATE outbox_10.messages SET exchange = 'events'")
        .await;
    world.sql("DROP SCHEMA outbox_1 CASCADE").await;
    world.run("migrate").await.succeeded();
    world.is_drained([10]).await;
    outboxes_become(&relay, "failing", 0).await;
}

#[tokio::test]
async fn an_outbox_that_rests_misses_nothing_even_through_a_pooler() {
    let mut world = World::with_tenants(5).await;
    let pooler = Server::in_front_of("pgbouncer", &variable("DATABASE_URL")).await;
    let schedule = |tenant, delay: &str| {
        format!(
            "INSERT INTO outbox_{tenant}.messages (exchange, routing_key, payload, available_at) VALUES ('events', 'ok', '{tenant}', now() + '{delay}')"
        )
    };
    world.sql(&[schedule(0, "1 day"), schedule(1, "9 s")].join(";")).await;
    world.insert_in(2, "'nowhere'", 2, 2, 0).await;
    let mut open = world.session(&format!("BEGIN; {}", schedule(3, "0"))).await;
    let url = at_port(&world.database_url, pooler.port);
    world.set("DATABASE_URL", url).set("retry.max_attempts", 1).set("relay.sweep_interval", "1h");
    let relay = world.relay();
    relay.metric_becomes("outbox_messages{state=\"dead\"}", 1.0).await;
    outboxes_become(&relay, "resting", 5).await;

    world.is_drained([1]).await;
    world.sql("UPDATE outbox_0.messages SET available_at = now()").await;
    world.run("failed retry --all --set-routing-key ok").await.succeeded();
    sqlx::raw_sql("COMMIT").execute(&mut open).await.unwrap();
    world.insert_in(4, "'ok'", 4, 4, 0).await;
    world.is_drained(0..5).await;
    assert_eq!(world.received().await.len(), 5);
    relay.metric_becomes("outbox_messages{state=\"dead\"}", 0.0).await;
}

#[tokio::test]
async fn an_outbox_that_rests_is_still_swept_and_pruned() {
    let mut world = World::with_tenants(2).await;
    world.insert_in(0, "'ok'", 1, 1, 0).await;
    world.insert_in(1, "'ok'", 2, 2, 0).await;
    world.relay_all().await.succeeded();
    let _relay = resting_relay(world.set("relay.sweep_interval", "200ms"), 2).await;
    world.let_pass(2.0).await;

    world.sql("UPDATE outbox_0.messages SET published_at = NULL").await;
    world.sql("UPDATE outbox_1.messages SET published_at = now() - interval '8 days', created_at = now() - interval '8 days'").await;
    world.is_drained([0]).await;
    world.number_becomes("SELECT count(*) FROM outbox_1.messages", 0).await;
}

#[tokio::test]
async fn replicas_spread_the_outboxes_and_take_over_those_of_one_that_dies_or_loses_the_broker() {
    const TENANTS: usize = 24;
    let mut world = World::with_tenants(TENANTS).await;
    let proxy = Proxy::to(&world.amqp_url);
    let mut first = world.relay();
    let second = world.set("AMQP_URL", &proxy.url).relay();
    let elsewhere = async |relay: &Process| relay.metric("outbox_outboxes{state=\"elsewhere\"}").await;
    let are_spread = async || {
        let parts = [elsewhere(&first).await, elsewhere(&second).await];
        parts.iter().all(|&part| part >= 2.0) && parts[0] + parts[1] == TENANTS as f64
    };
    let round = async |number: i64| {
        for tenant in 0..TENANTS {
            world.insert_in(tenant, "'ok'", number * 100 + tenant as i64, number * 100 + tenant as i64, 1).await;
        }
        world.is_drained(0..TENANTS).await;
    };
    eventually("each has a part", are_spread).await;
    round(1).await;
    assert!(
        first.metric("outbox_published_total").await >= 2.0 && second.metric("outbox_published_total").await >= 2.0
    );

    proxy.go_down();
    round(2).await;
    proxy.come_up();
    eventually("each has a part again", are_spread).await;
    first.kill();
    round(3).await;
    assert_eq!(world.received().await.len(), 3 * TENANTS);
}

#[tokio::test]
async fn a_tenants_silent_queue_does_not_stop_the_link_that_all_share() {
    let mut world = World::with_tenants(2).await;
    world.queue("silent", "quorum", &[]).await;
    world.bind("silent", "events", "silent").await;
    let _relay = resting_relay(world.set("broker.confirm_timeout", "1h"), 2).await;
    world.insert_in(0, "'silent'", 1, 1, 0).await;
    world.is_drained([0]).await;
    world.set_silent("silent", true).await;
    world.insert_in(0, "'silent'", 2, 400, 0).await;
    world.number_becomes("SELECT count(*) FROM outbox_0.replicas WHERE (report ->> 'shut_count')::int > 0", 1).await;

    world.insert_in(1, "'ok'", 1, 2000, 0).await;
    world.is_drained([1]).await;
    world.set_silent("silent", false).await;
    world.is_drained([0]).await;
    assert_eq!(world.number("SELECT coalesce(sum(attempts), 0) FROM outbox_0.failures").await, 0);
}

#[tokio::test]
async fn named_outboxes_have_their_own_databases_brokers_streams_and_inboxes() {
    let (mut world, eu) = (World::with_stream().await, World::bare().await);
    eu.queue("orders", "classic", &[]).await;
    eu.queue("taken", "quorum", &[]).await;
    let (away, url_file) = (Proxy::to(&world.database_url), world.file("eu", &eu.database_url));
    away.freeze_all();
    world.configure(&format!(
        "[outboxes.home]\n[outboxes.eu]\ndatabase.url_file = '{url_file}'\nbroker.url = '{}'\nstreams.names = []\ninbox.queues = ['taken']\n\
         [outboxes.away]\ndatabase = {{ url = '{}', schema = 'other' }}",
        eu.amqp_url, away.url
    ));
    world.run("migrate --outbox eu").await.succeeded();
    let relay = world.relay();

    world.stream_many(1, 100, 3).await;
    eu.sql("INSERT INTO outbox.messages (routing_key, payload) VALUES ('orders', '1'), ('taken', '2')").await;
    world.unpublished_becomes(0).await;
    eu.number_becomes("SELECT count(*) FROM outbox.inbox", 1).await;
    assert_eq!((world.streamed().await.len(), numbers(&eu.drain("orders").await)), (100, vec![1]));
    assert_eq!((relay.get("/readyz").await.0, relay.metric("outbox_databases_down").await), (200, 1.0));
    relay.metric_becomes("outbox_inbox_received_total{queue=\"eu/taken\"}", 1.0).await;
    away.go_down();
    assert!(world.run("doctor").await.stdout.contains("as eu reaches it: commits wake the relay"));
    assert!(world.run("status --inbox").await.succeeded().stdout.contains("taken"));
}

#[tokio::test]
async fn a_star_in_an_adopted_tables_name_stands_for_the_tenant() {
    let mut world = World::new().await;
    for tenant in ["acme", "zeta"] {
        world
            .sql(&format!(
                "CREATE SCHEMA app_{tenant}; CREATE TABLE app_{tenant}.events (body json, sent_at timestamptz)"
            ))
            .await;
    }
    world.configure(
        "[database]\nschema = 'relay_*'\n[table]\nname = 'app_*.events'\nposition = 'seq'\npending = 'sent_at IS NULL'\n\
         mark = 'sent_at = now()'\ncolumns = { routing_key = \"'inbox'\", payload = 'body' }",
    );
    world.run("migrate --alter-table --outbox relay_acme --outbox relay_zeta").await.succeeded();
    let _relay = resting_relay(&world, 2).await;
    world.sql("INSERT INTO app_acme.events VALUES ('1'); INSERT INTO app_zeta.events VALUES ('1')").await;
    assert_eq!(world.consume("inbox", 1).await[0], 1);
    world
        .number_becomes("SELECT count(sent_at) FROM (TABLE app_acme.events UNION ALL TABLE app_zeta.events) t", 2)
        .await;
}

#[tokio::test]
async fn large_rows_of_several_outboxes_are_not_in_memory_at_once() {
    let world = World::with_tenants(4).await;
    for tenant in 0..4 {
        world.sql(&format!("INSERT INTO outbox_{tenant}.messages (routing_key, payload_bytes) VALUES ('nowhere', repeat('x', 70000000)::bytea)")).await;
    }
    let relay = world.relay();
    let failures = (0..4).map(|tenant| format!("(SELECT count(*) FROM outbox_{tenant}.failures)")).collect::<Vec<_>>();
    world.number_becomes(&format!("SELECT {}", failures.join(" + ")), 4).await;
    assert!(relay.peak_megabytes() < 260.0, "{}", relay.peak_megabytes());
}

#[tokio::test]
async fn in_a_one_off_run_no_outbox_waits_for_the_others_to_give_up_on_a_broker() {
    let mut world = World::with_tenants(12).await;
    let partner = Proxy::to(&world.amqp_url);
    partner.go_down();
    for tenant in 0..12 {
        world
            .sql(&format!(
                "INSERT INTO outbox_{tenant}.messages (exchange, routing_key, payload) VALUES ('partner', 'ok', '0')"
            ))
            .await;
        world.insert_in(tenant, "'ok'", 1, 1, 0).await;
    }
    let _run = world
        .set("brokers.partner.url", &partner.url)
        .set("brokers.partner.exchanges", "partner")
        .spawn(&["run", "--until-empty"]);
    let took = eventually("each has sent what it can", async || world.unpublished_in(0..12).await == 12).await;
    assert!(took < Duration::from_secs(25), "{took:?}");
}
