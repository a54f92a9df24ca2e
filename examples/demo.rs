//! Runs the producer, the relay and a worker together. `scripts/dev demo` starts it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::PgPool;
use tokio::process::Command;

const RELAY: &str = "../outbox-relay";
const ORDERS: i64 = 1000;

#[tokio::main]
async fn main() -> Result<()> {
    std::env::var("DEV_STATE").context("this needs throwaway servers: run `scripts/dev demo`")?;
    let database = PgPool::connect(&std::env::var("DATABASE_URL")?).await?;

    step("Creating the outbox and the inbox, then starting the relay and a worker");
    run(RELAY, &["migrate"]).await?;
    sqlx::raw_sql(include_str!("schema.sql")).execute(&database).await?;
    let _relay =
        command(RELAY, &["run", "--config", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo.toml")])?.spawn()?;
    let _worker = command("worker", &[])?.spawn()?;
    wait_for(&database, "SELECT count(*) FROM outbox.inbox_queues WHERE is_taking", 1).await?;

    step(&format!("Placing one order whose routing key has no binding, then {ORDERS} that have"));
    run("producer", &["1", "invoice.express"]).await?;
    run("producer", &[&ORDERS.to_string()]).await?;
    wait_for(&database, "SELECT count(*) FROM invoices", ORDERS).await?;
    wait_for(&database, "SELECT count(*) FROM outbox.unpublished", 1).await?;

    step(&format!("{ORDERS} invoices are written. The unroutable row waits, and held up no other"));
    run(RELAY, &["failed", "list"]).await?;

    step("Binding invoice.express; the row goes at its next attempt");
    let broker = lapin::Connection::connect(&std::env::var("AMQP_URL")?, Default::default()).await?;
    let (channel, (options, arguments)) = (broker.create_channel().await?, Default::default());
    channel.queue_bind("invoices".into(), "billing".into(), "invoice.express".into(), options, arguments).await?;
    wait_for(&database, "SELECT count(*) FROM outbox.unpublished", 0).await?;
    wait_for(&database, "SELECT count(DISTINCT order_id) FROM invoices", ORDERS + 1).await?;

    const TALLY: &str = "SELECT (SELECT count(*) FROM orders), (SELECT count(published_at) FROM outbox.messages),
                                (SELECT count(*) FROM invoices)";
    let (orders, published, invoices): (i64, i64, i64) = sqlx::query_as(TALLY).fetch_one(&database).await?;
    step(&format!("Tally: {orders} orders, {published} rows published, {invoices} invoices"));
    ensure!(orders == published && orders == invoices, "the tally does not add up");
    Ok(())
}

fn step(text: &str) {
    println!("\n== {text}");
}

/// `program` is relative to the folder of the built examples.
fn command(program: &str, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name(program));
    command.args(arguments).envs([("OUTBOX__HTTP__LISTEN", "127.0.0.1:0"), ("OUTBOX__LOG__FORMAT", "text")]);
    command.kill_on_drop(true);
    Ok(command)
}

async fn run(program: &str, arguments: &[&str]) -> Result<()> {
    ensure!(command(program, arguments)?.status().await?.success(), "{program} failed");
    Ok(())
}

async fn wait_for(database: &PgPool, query: &'static str, expected: i64) -> Result<()> {
    let polling = async {
        while sqlx::query_scalar::<_, i64>(query).fetch_one(database).await? != expected {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    let waited = tokio::time::timeout(Duration::from_secs(60), polling).await;
    waited.with_context(|| format!("`{query}` did not reach {expected}"))?
}
