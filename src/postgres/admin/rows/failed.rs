//! Finds, describes, retries and discards the rows that are retrying or dead.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::filter::RowFilter;
use crate::{
    message::{Micros, Reason, RowId, SECOND},
    outbox::LEASE,
    postgres::{
        Store,
        connection::{Fields, Literal},
        inbox::commands,
        mapping::{Care, Sql},
    },
};

/// A relay sends what it has read within a second, and its report is at most a renewal's deadline old.
const REPORT_DELAY: Micros = 5 * SECOND / 2;
const RESEND_PATIENCE: Duration = Duration::from_secs(10);

/// A field that is `None` lets every row through.
#[derive(Default, PartialEq)]
pub struct FailedFilter {
    /// Only its ids, key, key prefix, exchange and routing key count.
    pub rows: RowFilter,
    pub reason: Option<Reason>,
    pub is_dead: Option<bool>,
}

pub struct Correction {
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
}

/// A row that is retrying, dead or scheduled.
#[derive(Serialize)]
pub struct RowReport {
    pub id: RowId,
    pub state: String,
    pub message_id: Option<String>,
    pub ordering_key: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub attempts: i32,
    pub reason: Option<String>,
    pub last_error: Option<String>,
    pub failed_at: Option<String>,
    pub next_attempt_at: Option<String>,
    /// These two are the inbox's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub behind: Option<RowId>,
}

impl Store {
    /// The first `limit` ids above `after`.
    pub async fn select_failed(&mut self, filter: &FailedFilter, after: RowId, limit: usize) -> Result<Vec<RowId>> {
        if self.shape.table.is_inbox {
            return self.select_failed_in_inbox(filter, after, limit).await;
        }
        let arguments = [
            after.into(),
            limit.into(),
            filter.rows.ids.clone().map(Literal::array).into(),
            filter.rows.key.as_deref().into(),
            filter.rows.exchange.as_deref().into(),
            filter.rows.routing_key.as_deref().into(),
            filter.reason.map(Reason::name).into(),
            filter.is_dead.into(),
            filter.rows.key_prefix.as_deref().into(),
        ];
        let rows =
            self.run("select_failed", |sql| sql.render(include_str!("sql/select_failed.sql"), &[]), &arguments).await?;
        rows.iter().map(|row| Fields::of(row).take()).collect()
    }

    pub async fn describe_rows(&mut self, ids: &[RowId]) -> Result<Vec<RowReport>> {
        let statement = self.statement("describe_rows", Care::RowByRow, |sql| {
            if sql.shape.table.is_inbox {
                return sql.render(commands::DESCRIBE, &[]);
            }
            let candidates = sql.candidates("{position} = ANY($1::int8[])");
            sql.render(include_str!("sql/describe_rows.sql"), &[("candidates", &candidates)])
        });
        let time = |micros: Option<Micros>| Some(format!("{:.0}", jiff::Timestamp::from_microsecond(micros?).ok()?));
        let is_inbox = self.shape.table.is_inbox;
        let report = |row| {
            let mut fields = Fields::of(row);
            Ok(RowReport {
                id: fields.take()?,
                state: fields.take()?,
                message_id: fields.take()?,
                ordering_key: fields.take()?,
                exchange: fields.take()?,
                routing_key: fields.take()?,
                attempts: fields.take()?,
                reason: fields.take()?,
                last_error: fields.take()?,
                failed_at: time(fields.take_micros()?),
                next_attempt_at: time(fields.take_micros()?),
                queue: if is_inbox { fields.take()? } else { None },
                behind: if is_inbox { fields.take()? } else { None },
            })
        };
        self.session.run(&statement, &[Literal::array(ids.iter().copied())]).await?.iter().map(report).collect()
    }

    /// The whole row as JSON text, payload and all.
    pub async fn row_contents(&mut self, id: RowId) -> Result<String> {
        const CONTENTS: &str =
            "SELECT row_to_json(t.*)::text FROM {table} t WHERE {position} = $1::int8 AND ({pending})";
        Fields::of_first(&self.run("contents", |sql| sql.render(CONTENTS, &[]), &[id.into()]).await?)?.take()
    }

    /// Makes the rows due, with all their attempts ahead of them, and returns how many.
    pub async fn retry(&mut self, ids: &[RowId], correction: &Correction) -> Result<u64> {
        if self.shape.table.is_inbox {
            return self.mend_in_inbox(ids, false).await;
        }
        let arguments = [
            Literal::array(ids.iter().copied()),
            correction.exchange.as_deref().into(),
            correction.routing_key.as_deref().into(),
        ];
        let rows = self.run("retry", retry, &arguments).await?;
        Ok(Fields::of_first(&rows)?.take::<i64>()? as u64)
    }

    /// The first step of a discard: no relay reads the rows as due after it.
    pub async fn withhold(&mut self, ids: &[RowId]) -> Result<()> {
        let build = |sql: &Sql<'_>| sql.render(include_str!("sql/withhold.sql"), &[]);
        self.run("withhold", build, &[Literal::array(ids.iter().copied())]).await.map(drop)
    }

    /// The second: waits until no relay can still send them. Returns the time that the wait began,
    /// and those of the rows that went to the broker first and have no outcome yet.
    pub async fn await_quiet(&mut self, ids: &[RowId]) -> Result<(String, Vec<RowId>)> {
        const SINCE: &str =
            "SELECT now()::text, (SELECT max(failed_at)::text FROM {schema}.failures WHERE id = ANY($1::int8[]))";
        const REPORTS: &str = "SELECT expires_at > $1::timestamptz + $2::int8 * interval '1 microsecond' IS NOT FALSE,
                                      ARRAY(SELECT jsonb_array_elements_text(report -> 'resending')::int8)
                               FROM {schema}.replicas WHERE expires_at > now() AND slots <> 0";
        let rows = self.run("since", |sql| sql.render(SINCE, &[]), &[Literal::array(ids.iter().copied())]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let (began, last_due): (String, Option<&str>) = (fields.take()?, fields.take()?);
        let give_up_at = Instant::now() + RESEND_PATIENCE;
        loop {
            let (mut are_current, mut resending) = (true, Vec::new());
            let arguments = [last_due.into(), (LEASE + REPORT_DELAY).into()];
            for row in &self.run("reports", |sql| sql.render(REPORTS, &[]), &arguments).await? {
                let mut fields = Fields::of(row);
                are_current &= fields.take::<bool>()?;
                resending.extend(fields.take::<Vec<RowId>>()?.into_iter().filter(|id| ids.binary_search(id).is_ok()));
            }
            if are_current && (resending.is_empty() || Instant::now() > give_up_at) {
                return Ok((began, resending));
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// The last: removes the rows that have been dead since the time that `await_quiet` gave.
    pub async fn discard(&mut self, ids: &[RowId], dead_since: &str) -> Result<u64> {
        if self.shape.table.is_inbox {
            return self.mend_in_inbox(ids, true).await;
        }
        let rows = self.run("discard", discard, &[Literal::array(ids.iter().copied()), dead_since.into()]).await?;
        Ok(Fields::of_first(&rows)?.take::<i64>()? as u64)
    }
}

fn retry(sql: &Sql<'_>) -> String {
    let correction = match sql.shape.table.is_adopted {
        true => {
            "notes AS (SELECT id, key_hash FROM retried), corrected AS (
                 INSERT INTO {schema}.corrections SELECT id, stamp, new_exchange, new_routing_key FROM retried
                 WHERE coalesce($2::text, $3::text) IS NOT NULL AND {keeps_rows}
                 ON CONFLICT (id) DO UPDATE SET (stamp, exchange, routing_key) = (excluded.stamp, excluded.exchange, excluded.routing_key)
             )"
        }
        // A row of ours may have been given another key since it failed.
        false => {
            "notes AS (
                 SELECT id, key_hash FROM retried
                 UNION SELECT id, {key_hash} FROM {table} WHERE id = ANY(ARRAY(SELECT id FROM retried))
             ), corrected AS (
                 UPDATE {table} SET exchange = coalesce($2::text, exchange), routing_key = coalesce($3::text, routing_key)
                 WHERE coalesce($2::text, $3::text) IS NOT NULL AND id = ANY(ARRAY(SELECT id FROM retried)) AND {pending}
             )"
        }
    };
    let correction = sql.render(correction, &[("keeps_rows", &sql.shape.table.mark.is_some().to_string())]);
    sql.render(include_str!("sql/retry.sql"), &[("correction", &correction)])
}

fn discard(sql: &Sql<'_>) -> String {
    let removal = if sql.shape.table.is_adopted && sql.shape.table.mark.is_some() {
        "_set_aside AS (
             UPDATE {schema}.failures SET discarded = true, next_attempt_at = NULL WHERE id = ANY(ARRAY(SELECT _id FROM _chosen))
         )"
    } else {
        "_deleted AS (DELETE FROM {table} t WHERE {position} = ANY(ARRAY(SELECT _id FROM _chosen)) AND ({pending})),
         _cleared AS (DELETE FROM {schema}.failures WHERE id = ANY(ARRAY(SELECT _id FROM _chosen)))"
    };
    sql.render(include_str!("sql/discard.sql"), &[("removal", &sql.render(removal, &[]))])
}
