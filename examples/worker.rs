//! A billing service that writes one invoice for each row of the inbox. It has no AMQP client.
//!
//! Needs `DATABASE_URL` with schema.sql applied, and a relay that takes the queue `invoices`. See docs/consuming.md.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use sqlx::{PgPool, postgres::PgListener};

#[derive(Deserialize)]
struct InvoiceRequest {
    order_id: i64,
    cents: i64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let database = PgPool::connect(&std::env::var("DATABASE_URL").context("DATABASE_URL")?).await?;
    let mut wakeups = PgListener::connect_with(&database).await?;
    wakeups.listen("outbox_inbox").await?;
    loop {
        // The claim commits alone, so it counts as an attempt even if this process dies.
        let claim = sqlx::query_as("SELECT id, attempts, payload::text FROM outbox.inbox_claim('invoices', 10)");
        let rows: Vec<(i64, i32, Option<String>)> = claim.fetch_all(&database).await?;
        if rows.is_empty() {
            let _ = tokio::time::timeout(Duration::from_secs(1), wakeups.recv()).await;
        }
        for (id, attempt, payload) in rows {
            if let Err(error) = invoice(&database, id, payload).await {
                sqlx::query("SELECT outbox.inbox_fail($1, $2, $3)")
                    .bind(id)
                    .bind(error.to_string())
                    .bind(attempt)
                    .execute(&database)
                    .await?;
            }
        }
    }
}

async fn invoice(database: &PgPool, id: i64, payload: Option<String>) -> Result<()> {
    let request: InvoiceRequest = serde_json::from_str(&payload.context("the body is not JSON")?)?;
    let mut transaction = database.begin().await?;
    sqlx::query("SELECT outbox.inbox_done($1)").bind(id).execute(&mut *transaction).await?;
    sqlx::query("INSERT INTO invoices (order_id, cents) VALUES ($1, $2)")
        .bind(request.order_id)
        .bind(request.cents)
        .execute(&mut *transaction)
        .await?;
    Ok(transaction.commit().await?)
}
