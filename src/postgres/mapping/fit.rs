//! Whether the settings of an adopted table fit it.

use anyhow::Result;

use super::shape::{INTEGERS, Shape, TEXTS, TIMES};
use crate::{
    config::{SettingsError, Table},
    postgres::connection::{Fields, Session, code_of},
};

const DOCUMENTS: [&str; 3] = ["json", "jsonb", "bytea"];

impl Shape {
    pub async fn check_settings(&mut self, session: &mut Session) -> Result<()> {
        let mut problems = Vec::new();
        let table = self.table.clone();
        for (check, problem) in &table.checks {
            let passed = refusal(session.script(&format!("SELECT WHERE {check}")).await)?;
            if !passed.is_ok_and(|rows| !rows.is_empty()) {
                problems.push(problem.clone());
            }
        }
        for (&column, sql) in &table.columns {
            let allowed: Vec<&str> = match column {
                "priority" | "ttl_ms" => INTEGERS.into(),
                "available_at" | "created_at" | "published_at" => TIMES.into(),
                "payload" | "payload_bytes" | "headers" => [DOCUMENTS, TEXTS].concat(),
                _ => Vec::new(),
            };
            match self.kind_of(session, sql, &allowed).await? {
                Ok(kind) => drop(self.kinds.insert(column, kind)),
                Err(problem) => problems.push(format!("table.columns.{column}: {problem}")),
            }
        }
        if let Err(problem) = self.kind_of(session, &table.pending, &["boolean"]).await? {
            problems.push(format!("table.pending: {problem}"));
        } else if !is_plain_predicate(&table.pending) {
            problems.push(
                "table.pending: only columns, constants and comparisons can be used, since it is indexed and must \
                 not fail or change by itself; to delay a row, map table.columns.available_at"
                    .into(),
            );
        } else if let Some(column) =
            self.columns.iter().find(|column| column.kind == "json" && column.is_mentioned_in(&table.pending))
        {
            problems.push(format!(
                "table.pending: a path into the json column {0} raises an error on a row with \\u0000, and in an index \
                 that would fail the INSERT; make {0} jsonb or use another column, and drop the indexes outbox_pending_*",
                column.sql
            ));
        }
        if let Some(clause) = &table.mark {
            // PREPARE checks names and types, and needs no privilege to update.
            let check = format!(
                "PREPARE outbox_check AS UPDATE {} t SET {clause} WHERE false; DEALLOCATE outbox_check",
                table.name
            );
            if let Err(problem) = refusal(session.script(&check).await)? {
                problems.push(format!("table.mark: {problem}"));
            }
        }
        if problems.is_empty() && self.mark_leaves_row_pending(session).await? {
            problems.push(format!(
                "table.mark: a marked row still satisfies {:?}, and would be sent for ever",
                table.pending
            ));
        }
        match self.position() {
            Some(column) if !column.is_integer() => problems.push(format!(
                "table.position: {} is {}, which gives no order; name a new column and `migrate --alter-table` adds it",
                column.sql, column.kind
            )),
            Some(column) if !column.is_unique && column.sequence.is_none() => problems.push(format!(
                "table.position: {} has neither a sequence nor a unique index, so two rows could share a position",
                column.sql
            )),
            _ => {}
        }
        if problems.is_empty() { Ok(()) } else { Err(SettingsError(problems).into()) }
    }

    /// The expression's type, or what is wrong with it. No row is read.
    async fn kind_of(&self, session: &mut Session, sql: &str, allowed: &[&str]) -> Result<Result<String, String>> {
        // In a WHERE clause Postgres refuses aggregates and functions that return several rows.
        let check = format!(
            "SELECT coalesce(nullif(typbasetype, 0), oid)::regtype::text FROM pg_type
             WHERE oid = pg_typeof((SELECT ({sql}) FROM {} t WHERE false AND ({sql}) IS NULL))",
            self.table.name
        );
        Ok(match refusal(session.script(&check).await)? {
            Err(problem) => Err(problem),
            Ok(rows) => match Fields::of_first(&rows)?.take::<String>()? {
                kind if allowed.is_empty() || allowed.contains(&kind.as_str()) => Ok(kind),
                kind => Err(format!("the type is {kind}, and must be one of {}", allowed.join(", "))),
            },
        })
    }

    /// Tries the mark on a private copy of one pending row, or of an empty row if none is pending.
    async fn mark_leaves_row_pending(&self, session: &mut Session) -> Result<bool> {
        let Table { name, pending, mark: Some(mark), .. } = &self.table else { return Ok(false) };
        if !self.columns.iter().any(|column| column.is_mentioned_in(mark) && column.is_mentioned_in(pending)) {
            return Ok(true);
        }
        let trial = format!(
            "CREATE TEMP TABLE outbox_trial ON COMMIT DROP AS
                 SELECT found.* FROM (SELECT) once LEFT JOIN (SELECT * FROM {name} t WHERE {pending} LIMIT 1) found ON true;
             UPDATE outbox_trial t SET {mark} RETURNING ({pending}) IS TRUE"
        );
        // Without the TEMP privilege there is no trial; the first real mark is checked in any case.
        let Ok(rows) = refusal(session.script(&trial).await)? else { return Ok(false) };
        Fields::of_first(&rows)?.take()
    }
}

/// Tells SQL that the server will not have from a server that is not there.
fn refusal<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if code_of(&error) == "42703" => {
            Ok(Err(format!("{error}; a constant needs 'single quotes', and a name with capitals \"double quotes\"")))
        }
        Err(error) if ["0A", "22", "3F", "42"].iter().any(|class| code_of(&error).starts_with(class)) => {
            Ok(Err(error.to_string()))
        }
        other => other.map(Ok),
    }
}

/// Whether no row can make the predicate raise an error, and no clock can change its value.
fn is_plain_predicate(sql: &str) -> bool {
    const BEFORE_BRACKETS: [&str; 7] = ["and", "or", "not", "in", "any", "all", "coalesce"];
    const OPERATORS: [&str; 17] =
        ["", "=", "<>", "!=", "<", ">", "<=", ">=", "->", "->>", "#>", "#>>", "?", "?|", "?&", "@>", "<@"];
    let is_not_operator = |letter: char| !"+-*/<>=~!@#%^&|`?:".contains(letter);
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    // A cast of a constant is made once, when the statement is parsed.
    let code = sql.split('\'').step_by(2).map(|code| code.trim_start_matches("::")).collect::<Vec<_>>().join(" 0 ");
    let code = code.split('"').step_by(2).collect::<Vec<_>>().join(" quoted ").to_lowercase();
    // A minus is a sign only after a comparison, a bracket or a comma.
    let code = code.split_whitespace().collect::<Vec<_>>().join(" ");
    let code = ["=", "<", " >", "(", ","].iter().fold(code, |code, before| {
        ('0'..='9').fold(code, |code, digit| {
            [" -", "-"]
                .iter()
                .fold(code, |code, sign| code.replace(&format!("{before}{sign}{digit}"), &format!("{before} 0")))
        })
    });
    let calls_function = code.match_indices('(').any(|(place, _)| {
        let name = code[..place].trim_end().rsplit(|letter| !is_word(letter)).next().unwrap_or_default();
        !name.is_empty() && !BEFORE_BRACKETS.contains(&name)
    });
    let is_unsteady = |word: &str| ["select", "localtimestamp", "current_timestamp", "current_date"].contains(&word);
    !calls_function
        && code.split(is_not_operator).all(|operator| OPERATORS.contains(&operator))
        && !code.split(|letter| !is_word(letter)).any(is_unsteady)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_predicate_that_cannot_fail_or_drift_is_plain() {
        for sql in
            ["true", r#""a(b" IN ('x:y', 'it''s now()'::state) AND NOT (done)"#, "meta ->> 'sent' IS NULL", "n > -1"]
        {
            assert!(is_plain_predicate(sql), "{sql}");
        }
        for sql in [
            "meta::jsonb ->> 'sent' IS NULL",
            "at <= now ()",
            "at < CURRENT_TIMESTAMP",
            "1 / n > 0",
            "n - 1 > 0",
            "a ~ b",
            r#""F"(n)"#,
        ] {
            assert!(!is_plain_predicate(sql), "{sql}");
        }
    }
}
