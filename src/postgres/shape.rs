//! What the database says of the table: its columns and indexes, and whether the settings fit them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    session::{Fields, Session, code_of},
    statement::{Statement, quoted},
};
use crate::config::{SettingsError, Table};

const INTEGERS: [&str; 3] = ["smallint", "integer", "bigint"];
const TEXTS: [&str; 3] = ["text", "character varying", "character"];
const TIMES: [&str; 3] = ["timestamp with time zone", "timestamp without time zone", "date"];
const DOCUMENTS: [&str; 3] = ["json", "jsonb", "bytea"];

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// The name as SQL needs it written.
    pub sql: String,
    pub kind: String,
    pub is_required: bool,
    pub sequence: Option<String>,
    pub is_unique: bool,
    pub leads_an_index: bool,
}

impl Column {
    pub fn is_integer(&self) -> bool {
        INTEGERS.contains(&self.kind.as_str())
    }

    pub fn is_time(&self) -> bool {
        TIMES.contains(&self.kind.as_str())
    }

    pub(super) fn is_named_by(&self, sql: &str) -> bool {
        let sql = sql.trim();
        match sql.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(name) => name.replace("\"\"", "\"") == self.name,
            None => sql.to_lowercase() == self.name,
        }
    }
}

#[derive(Clone)]
pub struct Shape {
    pub table: Table,
    /// The table's name in full, and that of its schema, as SQL needs them written.
    pub full_name: String,
    pub namespace: String,
    pub columns: Vec<Column>,
    /// The type of each mapped column's expression.
    pub(super) kinds: BTreeMap<&'static str, String>,
    /// Part of the names of the objects that `migrate` adds; it changes with what they cover.
    pub(super) tag: String,
    pub(super) valid_indexes: Vec<String>,
    pub has_trigger: bool,
}

pub async fn read_columns(session: &mut Session, table: &str) -> Result<Vec<Column>> {
    let rows = match session.query(&Statement::plain(include_str!("sql/columns.sql")), &[table.into()]).await {
        Err(error) if ["42601", "42602", "0A000"].contains(&code_of(&error)) => Vec::new(),
        rows => rows?,
    };
    let column = |row| {
        let mut fields = Fields::of(row);
        Ok(Column {
            name: fields.take()?,
            sql: fields.take()?,
            kind: fields.take()?,
            is_required: fields.take()?,
            sequence: fields.take()?,
            is_unique: fields.take()?,
            leads_an_index: fields.take()?,
        })
    };
    rows.iter().map(column).collect()
}

impl Shape {
    /// Refuses, with a `SettingsError`, settings that do not fit the table. A missing position
    /// column passes, since `migrate` can add it; `check_position` is for those who need it.
    pub async fn read(session: &mut Session, table: &Table) -> Result<Self> {
        let columns = read_columns(session, &table.name).await?;
        if columns.is_empty() {
            let hint = r#"a name with capitals needs SQL quotes, as in 'app."OutboxMessages"'"#;
            return Err(SettingsError(vec![format!("table.name: there is no table {}; {hint}", table.name)]).into());
        }
        let catalog = Statement::plain(
            "SELECT format('%s.%I', relnamespace::regnamespace, relname), relnamespace::regnamespace::text,
                    left(md5(relname || $2::text), 8),
                    ARRAY(SELECT i.relname::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid
                          WHERE indrelid = c.oid AND indisvalid),
                    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'outbox_wake_relay' AND tgenabled <> 'D')
             FROM pg_class c WHERE oid = to_regclass($1::text)",
        );
        let covered = format!("{} {} {:?}", table.position, table.pending, table.column("ordering_key"));
        let rows = session.query(&catalog, &[table.name.as_str().into(), covered.as_str().into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let mut shape = Self {
            table: table.clone(),
            full_name: fields.take()?,
            namespace: fields.take()?,
            tag: fields.take()?,
            valid_indexes: fields.take()?,
            has_trigger: fields.take()?,
            columns,
            kinds: BTreeMap::new(),
        };
        if table.is_adopted {
            shape.check_settings(session).await?;
        } else {
            shape.kinds =
                table.columns.keys().filter_map(|&name| Some((name, shape.column(name)?.kind.clone()))).collect();
        }
        Ok(shape)
    }

    pub fn column(&self, sql: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.is_named_by(sql))
    }

    pub fn position(&self) -> Option<&Column> {
        self.column(&self.table.position)
    }

    pub(super) async fn check_position(&self, session: &mut Session) -> Result<()> {
        let position = &self.table.position;
        let problem = match self.position() {
            None => format!("{} has no column {position}", self.full_name),
            Some(_) if self.has_unnumbered_rows(session).await? => format!("some pending rows have no {position}"),
            Some(_) => return Ok(()),
        };
        let cure = "`outbox-relay migrate --print` shows how to add and fill it, and `migrate --alter-table` does so";
        Err(SettingsError(vec![format!("table.position: {problem}; {cure}")]).into())
    }

    pub(super) async fn has_unnumbered_rows(&self, session: &mut Session) -> Result<bool> {
        if self.position().is_some_and(|column| column.is_required) {
            return Ok(false);
        }
        let Table { name, position, pending, .. } = &self.table;
        let rows =
            session.script(&format!("SELECT FROM {name} t WHERE ({pending}) AND {position} IS NULL LIMIT 1")).await?;
        Ok(!rows.is_empty())
    }

    pub(super) fn index_name(&self, purpose: &str) -> String {
        if self.table.is_adopted { format!("outbox_{purpose}_{}", self.tag) } else { format!("messages_{purpose}") }
    }

    pub(super) fn has_index(&self, purpose: &str) -> bool {
        self.valid_indexes.contains(&self.index_name(purpose))
    }

    /// Whether the ordering key can be indexed. An index on an expression that can raise an error
    /// would fail the producer's INSERT, so only columns and paths into jsonb qualify.
    pub fn key_is_indexable(&self) -> bool {
        let Some(key) = self.table.column("ordering_key") else { return false };
        let mut steps = key.split("->");
        let Some(column) = steps.next().and_then(|first| self.column(first)) else { return false };
        let is_literal = |step: &str| {
            let text = step.trim_start_matches('>').trim().strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
            text.is_some_and(|text| !text.contains('\''))
        };
        if key.contains("->") {
            return column.kind == "jsonb" && steps.all(is_literal);
        }
        column.is_integer() || column.kind == "uuid" || TEXTS.contains(&column.kind.as_str())
    }

    async fn check_settings(&mut self, session: &mut Session) -> Result<()> {
        let mut problems = Vec::new();
        let table = self.table.clone();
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
        }
        for (setting, clause) in [("mark", &table.mark), ("unmark", &table.unmark)] {
            let Some(clause) = clause else { continue };
            // PREPARE checks names and types, and needs no privilege to update.
            let check = format!(
                "PREPARE outbox_check AS UPDATE {} t SET {clause} WHERE false; DEALLOCATE outbox_check",
                table.name
            );
            if let Err(problem) = refusal(session.script(&check).await)? {
                problems.push(format!("table.{setting}: {problem}"));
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
        let mentions = |sql: &str, column: &Column| {
            sql.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                .any(|word| word.eq_ignore_ascii_case(&column.name))
                || sql.contains(&format!("\"{}\"", column.name))
        };
        if !self.columns.iter().any(|column| mentions(mark, column) && mentions(pending, column)) {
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

    pub(super) fn quoted_name(&self) -> String {
        quoted(&self.full_name)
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
