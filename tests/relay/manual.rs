//! The snippets of the docs, run from their own text. `scripts/dev recipes` runs those in other languages.

use crate::support::{Server, World, snippets, variable};

async fn shell(world: &mut World, script: &str) -> String {
    let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_outbox-relay")).parent().unwrap().display();
    world.set("PATH", format!("{binaries}:/usr/bin:/bin"));
    world.spawn_program("/bin/bash", &["-ec", script]).finish().await.succeeded().stdout
}

#[test]
fn no_snippet_lacks_a_test() {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap().flatten() {
        let text = String::from_utf8_lossy(&std::fs::read(entry.path()).unwrap()).into_owned();
        let languages: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix("```")).filter(|name| !name.is_empty()).collect();
        found.extend(
            (!languages.is_empty()).then(|| format!("{} {}", entry.file_name().display(), languages.join(" "))),
        );
    }
    found.sort();
    let tested = [
        "configuration.md toml",
        "consuming.md toml python sql",
        "deploying.md sh sh",
        "existing-tables.md sh toml",
        "many-outboxes.md toml toml toml",
        "producing.md sql sql python python python python js java",
        "runbook.md sh sh sh sh sh sh sh",
        "streams.md toml sql",
    ];
    assert_eq!(found, tested);
}

#[tokio::test]
async fn the_producers_row_reaches_the_declared_queue_and_the_consumer_invoices_it_once() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE orders (id int, state text); CREATE TABLE invoices (order_id int)").await;
    world.sql("CREATE TABLE handled_messages (message_id text PRIMARY KEY)").await;
    world.sql(&snippets("producing", "sql")[0]).await;
    world.sql(&snippets("producing", "sql")[1]).await;
    assert_eq!(world.unpublished().await, 1);
    world.configure(&snippets("configuration", "toml")[0]).relay_all().await.succeeded();
    let [message] = world.drain("invoices").await.try_into().unwrap();
    assert_eq!(message.data, br#"{"order_id": 991}"#);
    for _ in 0..2 {
        world.sql(&snippets("consuming", "sql")[0].replace("$1", "'m'").replace("$2", "991")).await;
    }
    assert_eq!(world.texts("SELECT order_id FROM invoices").await, ["991"]);
}

#[tokio::test]
async fn the_steps_and_the_mapping_for_an_existing_table_work() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE outbox_messages (id uuid, type text, content jsonb, occurred_on_utc timestamptz, processed_on_utc timestamptz)").await;
    let insertion = "INSERT INTO outbox_messages VALUES (gen_random_uuid(), 'inbox', '1', now())";
    world.sql(insertion).await;
    shell(&mut world, &snippets("existing-tables", "sh")[0].replace("run\n", "run --until-empty\n")).await;
    assert_eq!(world.received().await, [1]);

    world.exchange("billing", false, &[]).await;
    world.bind("inbox", "billing", "#").await;
    world.configure(&snippets("existing-tables", "toml")[0]).command(&["migrate", "--alter-table"]).await.succeeded();
    world.sql(insertion).await;
    world.relay_all().await.succeeded();
    assert_eq!(world.drain("inbox").await[0].exchange.as_str(), "billing");
}

#[tokio::test]
async fn the_runbooks_commands_do_what_it_says() {
    let mut world = World::new().await;
    world.exchange("billing", false, &[]).await;
    world.bind("inbox", "billing", "#").await;
    world.queue("invoices", "quorum", &[]).await;
    world
        .sql(
            "SELECT setval(pg_get_serial_sequence('outbox.messages', 'id'), 1039);
             INSERT INTO outbox.messages (exchange, routing_key, ordering_key, priority, payload)
             VALUES ('billing', 'invoice.requested', 'order-991', NULL, '1'), ('biling', 'k', NULL, NULL, '2'), ('billing', 'k', NULL, -1, '3')",
        )
        .await;
    world.relay_all().await.failed_with(1, "2 rows failed");
    // Nobody is there to confirm, and doctor has faults to report.
    let script = snippets("runbook", "sh").concat().replace("discard 1042", "discard 1042 --yes");
    let script = script.replace("relay doctor", "relay doctor || test $? = 1");
    shell(&mut world, &script).await;
    world.relay_all().await.succeeded();
    let mut received = world.received().await;
    received.sort_unstable();
    assert_eq!((received, world.number("SELECT count(*) FROM outbox.discarded").await), (vec![1, 2], 1));
    assert_eq!(world.depth("invoices").await, 1);
}

#[tokio::test]
async fn the_broker_account_of_the_guide_can_publish() {
    let broker = Server::started("rabbitmq", "").await;
    for command in ["add_vhost shop", "add_user relay secret", "set_permissions -p shop guest .* .* .*"] {
        broker.control(&command.split(' ').collect::<Vec<_>>()).await;
    }
    let snippet = snippets("deploying", "sh")[1].replace('\'', "");
    broker.control(&snippet.split_whitespace().skip(1).collect::<Vec<_>>()).await;
    let url = broker.url().replace("%2f", "shop");
    let mut world = World::on(&variable("DATABASE_URL"), Some(&url)).await.furnished().await;
    world.sql("INSERT INTO outbox.messages (routing_key, payload) VALUES ('inbox', '1')").await;
    world.set("AMQP_URL", url.replace("guest:guest", "relay:secret")).relay_all().await.succeeded();
    assert_eq!(world.received().await, [1]);
}

#[tokio::test]
async fn debeziums_slot_on_a_quiet_table_shows_when_nothing_is_left() {
    let world = World::new().await;
    let guide = include_str!("../../docs/existing-tables.md");
    let step =
        guide.split('`').find(|code| code.contains("pg_logical_slot_peek")).unwrap().replace("debezium", &world.name);
    world.sql("CREATE TABLE box (id int PRIMARY KEY); CREATE PUBLICATION dbz_publication FOR TABLE box").await;
    world.sql(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", world.name)).await;
    world.sql("INSERT INTO box VALUES (1)").await;
    let streamed = world.texts("SELECT pg_current_wal_lsn()").await.remove(0);
    world.sql("CREATE TABLE sent AS SELECT id FROM box").await;
    let step = step.replace("POSITION", &world.texts("SELECT pg_current_wal_lsn()").await[0]);
    assert!(world.number(&step).await > 0);
    world.sql(&format!("SELECT pg_replication_slot_advance('{}', '{streamed}')", world.name)).await;
    assert_eq!(world.number(&step).await, 0);
    world.sql(&format!("SELECT pg_drop_replication_slot('{}')", world.name)).await;
}

#[tokio::test]
async fn the_rows_of_the_streams_page_reach_their_streams() {
    let mut world = World::new().await;
    world.sql(&snippets("streams", "sql")[0]).await;
    world
        .configure(&snippets("streams", "toml")[0])
        .set("streams.url", variable("STREAM_URL"))
        .relay_all()
        .await
        .succeeded();
    assert_eq!((world.unpublished().await, world.number("SELECT sum(last) FROM outbox.stream_writers").await), (0, 2));
}

#[tokio::test]
async fn the_workers_in_both_languages_invoice_each_order_once_and_set_a_bad_one_aside() {
    let rust = std::path::Path::new(env!("CARGO_BIN_EXE_outbox-relay")).with_file_name("examples").join("worker");
    let (python, program) =
        (format!("{}/bin/python", variable("STREAM_CLIENTS")), snippets("consuming", "python").remove(0));
    for (worker, arguments) in [(rust.to_str().unwrap(), &[][..]), (&python, &["-c", &program])] {
        let mut world = World::new().await;
        world.queue("invoices", "quorum", &[]).await;
        world.sql(include_str!("../../examples/schema.sql")).await;
        let _relay = world.configure(&snippets("consuming", "toml")[0]).set("retry.max_attempts", 1).relay();
        let _workers = [(); 2].map(|()| world.spawn_program(worker, arguments));
        let orders = "INSERT INTO outbox.messages (routing_key, message_id, ordering_key, payload)
                      SELECT 'invoices', n, n, json_build_object('order_id', n, 'cents', n) FROM generate_series(0, 50) n";
        world.sql(&format!("{orders}; {orders}")).await;
        world.unpublished_becomes(0).await;
        world.number_becomes("SELECT count(*) FROM outbox.inbox WHERE is_dead OR processed_at IS NOT NULL", 51).await;
        assert_eq!(world.texts("SELECT concat_ws(' ', count(*), sum(cents)) FROM invoices").await, ["50 1275"]);
    }
}
