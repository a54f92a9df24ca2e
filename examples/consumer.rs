//! A billing service that writes one invoice for each message, however often it is delivered.
//!
//! Needs `AMQP_URL`, and `DATABASE_URL` with schema.sql applied. See docs/consuming.md.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use lapin::{
    Channel, Connection, ExchangeKind,
    message::Delivery,
    options::{BasicQosOptions, BasicRejectOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use serde::Deserialize;
use sqlx::{PgPool, postgres::PgPoolOptions};

/// Also the prefetch: more would only wait here, out of the reach of other consumers.
const PARALLELISM: u16 = 4;

#[derive(Deserialize)]
struct InvoiceRequest {
    order_id: i64,
    cents: i64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let database_url = std::env::var("DATABASE_URL").context("DATABASE_URL")?;
    let database = PgPoolOptions::new().max_connections(PARALLELISM.into()).connect(&database_url).await?;
    let broker = Connection::connect(&std::env::var("AMQP_URL").context("AMQP_URL")?, Default::default()).await?;
    let channel = broker.create_channel().await?;
    declare(&channel).await?;

    channel.basic_qos(PARALLELISM, BasicQosOptions { global: false }).await?;
    let deliveries =
        channel.basic_consume("invoices".into(), "".into(), Default::default(), Default::default()).await?;
    println!("waiting for invoice requests");
    deliveries.try_for_each_concurrent(usize::from(PARALLELISM), |delivery| handle(&database, delivery)).await?;
    bail!("the broker ended the subscription")
}

async fn handle(database: &PgPool, delivery: Delivery) -> lapin::Result<()> {
    let is_done = match (delivery.properties.message_id(), serde_json::from_slice(&delivery.data)) {
        (Some(message_id), Ok(request)) => invoice_with_retries(database, message_id.as_str(), &request).await,
        _ => false,
    };
    // The ack follows the commit. A crash between them costs a redelivery, which changes nothing.
    if is_done {
        delivery.ack(Default::default()).await?;
    } else {
        eprintln!("message {:?} can never be invoiced, and goes to invoices.dead", delivery.properties.message_id());
        delivery.reject(BasicRejectOptions { requeue: false }).await?;
    }
    Ok(())
}

/// False if the database refuses the request itself, as it would every time.
async fn invoice_with_retries(database: &PgPool, message_id: &str, request: &InvoiceRequest) -> bool {
    let is_about_the_data = |code: &str| code.starts_with("22") || code.starts_with("23");
    loop {
        match invoice(database, message_id, request).await {
            Ok(()) => return true,
            Err(sqlx::Error::Database(error)) if error.code().is_some_and(|code| is_about_the_data(&code)) => {
                return false;
            }
            Err(error) => eprintln!("trying again in a second: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn invoice(database: &PgPool, message_id: &str, request: &InvoiceRequest) -> sqlx::Result<()> {
    let mut transaction = database.begin().await?;
    // The unique key decides, so two copies that are handled at once cannot both pass.
    let claimed = sqlx::query("INSERT INTO handled_messages (message_id) VALUES ($1) ON CONFLICT DO NOTHING")
        .bind(message_id)
        .execute(&mut *transaction)
        .await?;
    if claimed.rows_affected() == 0 {
        println!("message {message_id:?} was handled before");
        return Ok(());
    }
    sqlx::query("INSERT INTO invoices (order_id, cents) VALUES ($1, $2)")
        .bind(request.order_id)
        .bind(request.cents)
        .execute(&mut *transaction)
        .await?;
    transaction.commit().await
}

async fn declare(channel: &Channel) -> lapin::Result<()> {
    let quorum = ("x-queue-type", "quorum");
    let dead_lettering = [
        quorum,
        ("x-dead-letter-exchange", ""),
        ("x-dead-letter-routing-key", "invoices.dead"),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ];
    for (queue, settings) in [("invoices.dead", &[quorum][..]), ("invoices", &dead_lettering)] {
        let mut arguments = FieldTable::default();
        for &(name, value) in settings {
            arguments.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await?;
    }
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare("billing".into(), ExchangeKind::Topic, durable, Default::default()).await?;
    let (options, arguments) = Default::default();
    channel.queue_bind("invoices".into(), "billing".into(), "invoice.requested".into(), options, arguments).await
}
