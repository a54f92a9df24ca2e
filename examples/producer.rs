//! A shop that takes orders: `producer COUNT [ROUTING_KEY]`. It never talks to the broker.
//!
//! Needs `DATABASE_URL`, with `outbox-relay migrate` and schema.sql applied.

use anyhow::{Context, Result};
use serde_json::json;
use sqlx::{Connection, PgConnection};

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let count: u32 = arguments.next().context("usage: producer COUNT [ROUTING_KEY]")?.parse()?;
    let routing_key = arguments.next().unwrap_or_else(|| "invoice.requested".into());
    let mut database = PgConnection::connect(&std::env::var("DATABASE_URL").context("DATABASE_URL")?).await?;
    for _ in 0..count {
        place_order(&mut database, &routing_key, fastrand::i64(100..50_000)).await?;
    }
    Ok(())
}

/// The order and its message commit together, or neither does.
async fn place_order(database: &mut PgConnection, routing_key: &str, cents: i64) -> Result<()> {
    let mut transaction = database.begin().await?;
    let order_id: i64 = sqlx::query_scalar("INSERT INTO orders (cents) VALUES ($1) RETURNING id")
        .bind(cents)
        .fetch_one(&mut *transaction)
        .await?;
    sqlx::query(
        "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload) VALUES ('billing', $1, $2, $3::json)",
    )
    .bind(routing_key)
    .bind(format!("order-{order_id}"))
    .bind(json!({ "order_id": order_id, "cents": cents }).to_string())
    .execute(&mut *transaction)
    .await?;
    Ok(transaction.commit().await?)
}
