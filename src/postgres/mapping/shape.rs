//! What the database says of the table: its columns and indexes.

use std::collections::BTreeMap;

use anyhow::Result;
use md5::{Digest, Md5};

use crate::{
    config::{SettingsError, Table},
    postgres::connection::{Fields, Session, Statement, code_of, quoted},
};

/// Stands for the last number of a sequence that has given none since it was made or restarted.
pub const UNUSED_SEQUENCE: &str = "-9223372036854775807";
pub const INTEGERS: [&str; 3] = ["smallint", "integer", "bigint"];
pub const TEXTS: [&str; 3] = ["text", "character varying", "character"];
pub const TIMES: [&str; 3] = ["timestamp with time zone", "timestamp without time zone", "date"];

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

    pub fn is_mentioned_in(&self, sql: &str) -> bool {
        let mut words = sql.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        words.any(|word| word.eq_ignore_ascii_case(&self.name)) || sql.contains(&format!("\"{}\"", self.name))
    }

    pub fn is_named_by(&self, sql: &str) -> bool {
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
    pub kinds: BTreeMap<&'static str, String>,
    /// Part of the names of the objects that `migrate` adds; it changes with what they cover.
    pub tag: String,
    pub valid_indexes: Vec<String>,
    /// Those that are enabled, have their WHEN and, on a partitioned table, reach its partitions.
    pub triggers: Vec<String>,
    pub is_partitioned: bool,
    /// The database can store any letter.
    pub is_unicode: bool,
    pub may_read_sequence: bool,
    /// SQL for the last position that was given out.
    pub drawn: String,
    /// `table.pending` then says the opposite, and no failure record counts.
    pub is_of_published: bool,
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
        let sequence = columns.iter().find(|column| column.is_named_by(&table.position));
        let sequence = sequence.and_then(|column| column.sequence.as_deref());
        let catalog = Statement::plain(include_str!("sql/catalog.sql"));
        let rows = session.query(&catalog, &[table.name.as_str().into(), sequence.into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let (name, may_read_sequence): (String, bool) = (fields.take()?, fields.take()?);
        let covered = format!("{name}{} {} {:?}", table.position, table.pending, table.column("ordering_key"));
        let mut shape = Self {
            table: table.clone(),
            tag: const_hex::encode(&Md5::digest(covered)[..4]),
            drawn: match sequence.filter(|_| may_read_sequence) {
                Some(sequence) => format!("coalesce(pg_sequence_last_value({}), {UNUSED_SEQUENCE})", quoted(sequence)),
                None => format!("{}", i64::MAX),
            },
            may_read_sequence,
            is_of_published: false,
            full_name: fields.take()?,
            namespace: fields.take()?,
            valid_indexes: fields.take()?,
            triggers: fields.take()?,
            is_partitioned: fields.take()?,
            is_unicode: fields.take()?,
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

    /// The same table as a replay reads it.
    pub fn of_published(&self) -> Self {
        let mut shape = Self { is_of_published: true, ..self.clone() };
        shape.table.pending = format!("({}) IS NOT TRUE", self.table.pending);
        shape.table.columns.remove("available_at");
        shape
    }

    pub fn column(&self, sql: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.is_named_by(sql))
    }

    /// The columns of the body and the headers, unless an expression makes one of them.
    pub fn stored_body_columns(&self) -> Option<Vec<&Column>> {
        let mapped = ["payload", "payload_bytes", "headers"].into_iter().filter_map(|field| self.table.column(field));
        mapped.map(|sql| self.column(sql)).collect()
    }

    pub fn position(&self) -> Option<&Column> {
        self.column(&self.table.position)
    }

    pub fn index_name(&self, purpose: &str) -> String {
        let ours = if self.table.is_inbox { "inbox" } else { "messages" };
        if self.table.is_adopted { format!("outbox_{purpose}_{}", self.tag) } else { format!("{ours}_{purpose}") }
    }

    pub fn has_wakeup_trigger(&self) -> bool {
        self.triggers.iter().any(|name| name == "outbox_wake_relay")
    }

    pub fn has_index(&self, purpose: &str) -> bool {
        self.valid_indexes.contains(&self.index_name(purpose))
    }

    /// Those of the published rows too.
    pub fn positions_are_indexed(&self) -> bool {
        self.position().is_some_and(|column| column.leads_an_index) || self.has_index("position_order")
    }

    pub fn keys_are_indexed(&self) -> bool {
        self.table.column("ordering_key").is_none() || self.has_index("pending_by_key")
    }

    pub fn key_is_indexable(&self) -> bool {
        self.is_indexable("ordering_key")
    }

    /// An index on an expression that can raise an error would fail the producer's INSERT, so only
    /// columns and paths into jsonb qualify.
    pub fn is_indexable(&self, field: &str) -> bool {
        let Some(key) = self.table.column(field) else { return false };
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

    pub fn quoted_name(&self) -> String {
        quoted(&self.full_name)
    }
}
