//! The invoicing producer and consumer of examples/.

use std::path::Path;

use crate::support::{Process, Proxy, World, eventually};

const INVOICES: &str = "SELECT count(*) FROM invoices";
const BLOCKED: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

fn example(world: &World, name: &str, arguments: &[&str]) -> Process {
    world.spawn_program(Path::new(env!("CARGO_BIN_EXE_outbox-relay")).with_file_name("examples").join(name), arguments)
}

async fn consumer(world: &World) -> Process {
    let consumer = example(world, "consumer", &[]);
    eventually("the consumer is subscribed", async || consumer.stdout().contains("waiting")).await;
    consumer
}

async fn shop() -> World {
    let world = World::new().await;
    world.sql(include_str!("../../examples/schema.sql")).await;
    world
}

async fn order(world: &World, count: &str) {
    example(world, "producer", &[count]).finish().await.succeeded();
    world.relay_all().await.succeeded();
}

#[tokio::test]
async fn a_consumer_killed_before_its_commit_leaves_one_invoice_in_the_end() {
    let world = shop().await;
    let lock = world.session("BEGIN; LOCK invoices IN EXCLUSIVE MODE").await;
    let mut first = consumer(&world).await;
    order(&world, "1").await;
    world.number_becomes(BLOCKED, 1).await;
    first.kill();
    drop(lock);

    let second = consumer(&world).await;
    world.number_becomes(INVOICES, 1).await;
    assert!(!second.stdout().contains("handled before"));
}

#[tokio::test]
async fn a_consumer_killed_between_commit_and_ack_leaves_one_invoice() {
    let mut world = shop().await;
    let proxy = Proxy::to(&world.amqp_url);
    let lock = world.session("BEGIN; LOCK invoices IN EXCLUSIVE MODE").await;
    let mut first = consumer(world.set("AMQP_URL", &proxy.url)).await;
    order(&world, "1").await;
    world.number_becomes(BLOCKED, 1).await;
    proxy.freeze();
    drop(lock);
    world.number_becomes(INVOICES, 1).await;
    first.kill();

    let second = consumer(&world).await;
    eventually("the copy is recognised", async || second.stdout().contains("handled before")).await;
    assert_eq!(world.number(INVOICES).await, 1);
}

#[tokio::test]
async fn prefetch_bounds_what_a_stuck_consumer_holds() {
    let world = shop().await;
    let lock = world.session("BEGIN; LOCK invoices IN EXCLUSIVE MODE").await;
    let _consumer = consumer(&world).await;
    order(&world, "30").await;
    world.number_becomes(BLOCKED, 4).await;
    assert_eq!(world.depth("invoices").await, 26);
    drop(lock);
    world.number_becomes(INVOICES, 30).await;
}

#[tokio::test]
async fn a_message_that_can_never_be_invoiced_goes_to_the_dead_letter_queue() {
    let world = shop().await;
    let _consumer = consumer(&world).await;
    world
        .sql(r#"INSERT INTO outbox.messages (exchange, routing_key, payload) VALUES
                ('billing', 'invoice.requested', '[]'), ('billing', 'invoice.requested', '{"order_id": 1, "cents": -5}')"#)
        .await;
    order(&world, "1").await;
    eventually("both are set aside", async || world.depth("invoices.dead").await == 2).await;
    world.number_becomes(INVOICES, 1).await;
}

#[tokio::test]
async fn the_demo_ends_with_a_tally_that_adds_up() {
    let mut world = World::bare().await;
    let demo = example(world.set("DEV_STATE", "set"), "demo", &[]).finish().await.succeeded().stdout;
    assert!(demo.contains("NO_ROUTE") && demo.contains("1001 orders, 1001 rows published, 1001 invoices"), "{demo}");
}

#[tokio::test]
async fn the_quick_start_ends_with_a_message_that_arrives() {
    let mut world = World::bare().await;
    let block = include_str!("../../README.md").split("```sh\n").find(|block| block.contains("cargo install")).unwrap();
    let lines = block.split("```").next().unwrap().lines().skip_while(|line| !line.starts_with("printf"));
    let script = lines.collect::<Vec<_>>().join("\n").replace("/tmp/", "").replace("%2f", &world.name);
    // The last command is repeated, in case two seconds are too few on a busy machine.
    let (start, fetch) = script.split_once("sleep 2; ").unwrap();
    let script = format!(
        "set -e\n{start}trap 'kill $!' EXIT\nfetch() {{ {fetch}\n}}\nuntil fetch | grep order_id; do sleep 0.2; done"
    );
    let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_outbox-relay")).parent().unwrap().display();
    let api = crate::support::variable("DEV_MANAGEMENT_URL").replace("://", "://guest:guest@") + "/api";
    world
        .set("PATH", format!("{binaries}:{}:/usr/bin:/bin", crate::support::variable("PG_BIN")))
        .set("RABBITMQ_API", api);
    let output = world.spawn_program("/bin/bash", &["-c", &script]).finish().await.succeeded().stdout;
    assert!(output.contains(r#""payload":"{\"order_id\": 991}""#), "{output}");
}
