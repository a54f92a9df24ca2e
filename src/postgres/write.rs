//! Marks confirmed rows and records failures. Both can be repeated safely.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    session::{Fields, LOCK_TIMEOUT, code_of, is_data_error},
    statement::Literal,
    store::{Care, Sql, Store},
};
use crate::{
    message::{RowId, clipped},
    pipeline::{FailureRecord, Mark, Write},
};

/// Enough to find a few bad rows in a window. When every mark fails, more would only flood the log.
const MAX_MARK_STATEMENTS: usize = 48;

/// Confirmed rows that are still unmarked.
#[derive(Default)]
pub struct Unmarked {
    pub ids: Vec<RowId>,
    /// What the first row's mark raised. Otherwise the rows are locked, or the mark has no effect.
    pub error: Option<anyhow::Error>,
}

impl Store {
    pub async fn write(&mut self, write: &Write) -> Result<Unmarked> {
        if !write.failures.is_empty() {
            let records = Value::from_iter(write.failures.iter().map(to_json)).to_string();
            let build = |sql: &Sql<'_>| sql.render(include_str!("sql/record_failures.sql"), &[]);
            self.run("record_failures", build, &[records.as_str().into()]).await?;
        }
        // A constraint or a trigger can refuse one row's mark, so a refused batch is halved.
        let (mut unmarked, mut statements) = (Unmarked::default(), 0);
        let mut batches = vec![&write.marks[..]];
        while let Some(marks) = batches.pop().filter(|marks| !marks.is_empty()) {
            statements += 1;
            match self.mark(marks).await {
                Ok(ids) => unmarked.ids.extend(ids),
                Err(error) if !is_data_error(&error) => return Err(error),
                Err(_) if marks.len() > 1 && statements < MAX_MARK_STATEMENTS => {
                    let (earlier, later) = marks.split_at(marks.len() / 2);
                    batches.extend([later, earlier]);
                }
                Err(error) => {
                    unmarked.ids.extend(marks.iter().map(|mark| mark.id));
                    unmarked.error.get_or_insert(error);
                }
            }
        }
        Ok(unmarked)
    }

    async fn mark(&mut self, marks: &[Mark]) -> Result<Vec<RowId>> {
        let arguments = [
            Literal::array(marks.iter().map(|mark| mark.id)),
            Literal::array(marks.iter().map(|mark| mark.stamp)),
            Literal::array(marks.iter().filter(|mark| mark.has_failure_record).map(|mark| mark.id)),
        ];
        let all = self.statement("mark", Care::Fast, |sql| mark(sql, "$1::int8[]"));
        let rows = match self.session.run_with("SET LOCAL lock_timeout = 200;", &all, &arguments).await {
            // Locking each row first costs as much as marking it, so it is not the usual way.
            Err(error) if code_of(&error) == LOCK_TIMEOUT => {
                const UNLOCKED: &str = "ARRAY(SELECT {position} FROM {table} t WHERE {position} = ANY($1::int8[]) AND ({pending}) FOR UPDATE SKIP LOCKED)";
                self.run("mark_unlocked", |sql| mark(sql, UNLOCKED), &arguments).await?
            }
            rows => rows?,
        };
        if Fields::of_first(&rows)?.take::<i64>()? == marks.len() as i64 {
            return Ok(Vec::new());
        }
        let rows =
            self.run("unmarked", |sql| sql.render(include_str!("sql/unmarked.sql"), &[]), &arguments[..2]).await?;
        rows.iter().map(|row| Fields::of(row).take()).collect()
    }
}

fn mark(sql: &Sql<'_>, ids: &str) -> String {
    let table = &sql.shape.table;
    let (change, is_still_pending) = match &table.mark {
        Some(clause) => (format!("UPDATE {} t SET {clause}", sql.hole("table")), format!("({})", table.pending)),
        None => (format!("DELETE FROM {} t", sql.hole("table")), "false".into()),
    };
    let holes = [("change", &*change), ("is_still_pending", &is_still_pending), ("ids", &sql.render(ids, &[]))];
    sql.render(include_str!("sql/mark.sql"), &holes)
}

fn to_json(record: &FailureRecord) -> Value {
    json!({
        "id": record.id,
        "stamp": record.stamp,
        "key": record.key,
        "attempts": record.attempts,
        "next_attempt_at": record.next_attempt_at,
        "caution": record.caution as u8,
        "reason": record.failure.reason.name(),
        "error": clipped(&record.failure.error, 1024).replace('\0', ""),
        "exchange": record.exchange,
        "routing_key": record.routing_key,
    })
}
