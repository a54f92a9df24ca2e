//! Starts, lists and stops replays. The relay sends them.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::filter::RowFilter;
use crate::{
    outbox::ReplayNumber,
    postgres::{
        Store,
        connection::{Fields, Literal},
        mapping::Sql,
    },
};

#[derive(Clone, Serialize, Deserialize)]
pub struct ReplayReport {
    pub number: ReplayNumber,
    /// `running`, `done` or `stopped`.
    pub state: String,
    pub to_queue: Option<String>,
    pub rows: u64,
    pub sent: u64,
    /// Deleted from the table before their turn.
    pub gone: u64,
    pub started_at: Timestamp,
    pub started_by: String,
    pub ended_at: Option<Timestamp>,
    pub failed_id: Option<i64>,
    pub last_error: Option<String>,
}

impl ReplayReport {
    pub fn is_running(&self) -> bool {
        self.ended_at.is_none()
    }

    pub fn left(&self) -> u64 {
        self.rows.saturating_sub(self.sent + self.gone)
    }
}

impl Store {
    pub async fn count_to_replay(&mut self, filter: &RowFilter) -> Result<u64> {
        let build = |sql: &Sql<'_>| format!("SELECT count(*) FROM ({}) t", chosen(sql, filter));
        Ok(Fields::of_first(&self.search(build).await?)?.take::<i64>()? as u64)
    }

    /// Returns its number and its rows, unless no row passes the filter.
    pub async fn start_replay(
        &mut self,
        filter: &RowFilter,
        to_queue: Option<&str>,
    ) -> Result<Option<(ReplayNumber, u64)>> {
        let to_queue = Literal::from(to_queue).0;
        let build = |sql: &Sql<'_>| {
            sql.render(
                include_str!("sql/start_replay.sql"),
                &[("chosen", &chosen(sql, filter)), ("to_queue", &to_queue)],
            )
        };
        let rows = self.search(build).await?;
        let Some(mut fields) = rows.first().map(Fields::of) else { return Ok(None) };
        let started = (fields.take()?, fields.take::<i64>()? as u64);
        self.announce_change().await.map(|()| Some(started))
    }

    /// Those that run, and the latest others, oldest first.
    pub async fn replays(&mut self) -> Result<Vec<ReplayReport>> {
        const REPLAYS: &str = "SELECT to_json(r)::text FROM (
            SELECT *, CASE WHEN ended_at IS NULL THEN 'running' WHEN was_stopped THEN 'stopped' ELSE 'done' END AS state
            FROM {schema}.replays ORDER BY ended_at DESC LIMIT 40) r ORDER BY number";
        let rows = self.run("replays", |sql| sql.render(REPLAYS, &[]), &[]).await?;
        rows.iter().map(|row| Ok(serde_json::from_str(Fields::of(row).take()?)?)).collect()
    }

    /// The relay deletes its list later.
    pub async fn stop_replay(&mut self, number: ReplayNumber) -> Result<()> {
        const STOP: &str = "UPDATE {schema}.replays SET ended_at = now(), was_stopped = true WHERE number = $1::int8 AND ended_at IS NULL";
        self.run("stop_replay", |sql| sql.render(STOP, &[]), &[number.into()]).await?;
        self.announce_change().await
    }

    /// Deletes some of what ended replays have left, and returns whether there may be more.
    pub async fn tidy_replays(&mut self) -> Result<bool> {
        let rows = self.run("tidy_replays", |sql| sql.render(include_str!("sql/tidy_replays.sql"), &[]), &[]).await?;
        Fields::of_first(&rows)?.take()
    }
}

fn chosen(sql: &Sql<'_>, filter: &RowFilter) -> String {
    let condition = RowFilter { is_published: Some(true), ..filter.clone() }.condition(sql);
    const CHOSEN: &str =
        "SELECT {position}::int8 AS _id, {stamp} AS _stamp FROM {table} t WHERE {position} IS NOT NULL AND {condition}";
    sql.render(CHOSEN, &[("condition", &condition)])
}
