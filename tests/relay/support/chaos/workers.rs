//! Workers of the inbox that die, dawdle and fail now and then.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::time::sleep;

/// Runs until it is aborted. Each effect is a row of `effects`.
pub async fn work(url: String, queue: &'static str, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    loop {
        if let Ok(mut session) = PgConnection::connect(&url).await {
            while let Ok(true) = handle_a_claim(&mut session, queue, &mut random).await {}
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// False if the worker dies.
async fn handle_a_claim(session: &mut PgConnection, queue: &str, random: &mut fastrand::Rng) -> sqlx::Result<bool> {
    let claim = sqlx::query_as("SELECT array_agg(id), array_agg(message_id) FROM outbox.inbox_claim($1, 100, '1s')");
    let (Some(ids), Some(message_ids)): (Option<Vec<i64>>, Option<Vec<String>>) =
        claim.bind(queue).fetch_one(&mut *session).await?
    else {
        sleep(Duration::from_millis(20)).await;
        return Ok(true);
    };
    let fate = random.u16(..300);
    match fate {
        0 => {
            return sqlx::query("SELECT outbox.inbox_fail(unnest($1), 'not now')")
                .bind(ids)
                .execute(session)
                .await
                .map(|_| true);
        }
        1 => sleep(Duration::from_millis(random.u64(900..1200))).await,
        _ => {}
    }
    let work = format!(
        "BEGIN; SELECT outbox.inbox_done(unnest(ARRAY{ids:?})); INSERT INTO effects (message_id) SELECT unnest('{{{}}}'::text[])",
        message_ids.join(",")
    );
    sqlx::raw_sql(AssertSqlSafe(work)).execute(&mut *session).await?;
    Ok(fate != 2 && sqlx::raw_sql("COMMIT").execute(session).await.is_ok())
}
