//! The statements of the commands that differ for the inbox.

use anyhow::Result;

use crate::{
    message::RowId,
    postgres::{
        FailedFilter, Store,
        connection::{Fields, Literal, quoted},
        mapping::Sql,
    },
};

pub const DESCRIBE: &str = include_str!("describe.sql");
/// The table's trigger lets the later rows of their keys go.
pub const REMOVE: &str =
    "SET LOCAL lock_timeout = 200; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    WITH _deleted AS (DELETE FROM {table} t WHERE t.ctid = ANY({places}::tid[]) AND ({condition}) IS TRUE RETURNING 1)
    SELECT count(*) FROM _deleted";

impl Store {
    pub(in crate::postgres) async fn select_failed_in_inbox(
        &mut self,
        filter: &FailedFilter,
        after: RowId,
        limit: usize,
    ) -> Result<Vec<RowId>> {
        let reason = filter.reason.map_or("reason".into(), |reason| quoted(reason.name()));
        let is_dead = filter.is_dead.map_or("is_dead".into(), |is_dead| is_dead.to_string());
        let build = |sql: &Sql<'_>| {
            format!(
                "SELECT id FROM {} t WHERE reason IS NOT NULL AND processed_at IS NULL AND id > '{after}'
                 AND (reason = {reason} AND is_dead = {is_dead} AND {}) IS TRUE ORDER BY id LIMIT {limit}",
                sql.hole("table"),
                filter.rows.condition(sql)
            )
        };
        self.search(build).await?.iter().map(|row| Fields::of(row).take()).collect()
    }

    pub(in crate::postgres) async fn mend_in_inbox(&mut self, ids: &[RowId], discards: bool) -> Result<u64> {
        let arguments = [Literal::array(ids.iter().copied()), discards.into()];
        let rows = self.run("mend", |sql| sql.render(include_str!("mend.sql"), &[]), &arguments).await?;
        Ok(Fields::of_first(&rows)?.take::<i64>()? as u64)
    }

    /// A queue that is paused already keeps its first pause.
    pub async fn pause_queue(&mut self, queue: &str, user: Option<&str>, reason: Option<&str>) -> Result<()> {
        const PAUSE: &str = "UPDATE {schema}.inbox_queues SET is_paused = true,
            pause = format('paused by %s at %s', concat_ws(' as ', $2::text, session_user), date_trunc('second', now())) || coalesce(': ' || $3::text, '')
            WHERE queue = $1::text AND NOT is_paused";
        self.run("pause_queue", |sql| sql.render(PAUSE, &[]), &[queue.into(), user.into(), reason.into()])
            .await
            .map(drop)
    }

    /// It also lets an intake that has halted try again.
    pub async fn resume_queue(&mut self, queue: &str) -> Result<()> {
        const RESUME: &str =
            "UPDATE {schema}.inbox_queues SET is_paused = false, pause = NULL, fruitless = 0 WHERE queue = $1::text";
        self.run("resume_queue", |sql| sql.render(RESUME, &[]), &[queue.into()]).await.map(drop)
    }
}
