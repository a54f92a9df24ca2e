//! A session on the table, with the statements built from its shape.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use sqlx::postgres::PgRow;

use super::{
    migrate::check_schema,
    session::{Session, is_data_error},
    shape::Shape,
    statement::{Literal, Statement, quoted, render},
};
use crate::config::{COLUMNS, Settings};

const PLACE_IN_FILE: &str = "((ctid::text::point)[0]::int8 * 1000 + (ctid::text::point)[1]::int8)";

/// How a statement keeps one row's values from failing it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Care {
    /// Evaluates the expressions on every row but the dead ones.
    Fast,
    /// Tries the expressions on each row first, at many times the cost.
    RowByRow,
}

/// Builds a statement; it runs once for each session.
pub(super) type Builder = fn(&Sql<'_>) -> String;

pub struct Store {
    pub(super) session: Session,
    pub(super) settings: Arc<Settings>,
    pub(super) shape: Arc<Shape>,
    statements: HashMap<(&'static str, Care), Arc<Statement>>,
}

impl Store {
    /// Checks the schema and the table, which may fail with a `SchemaError` or a `SettingsError`.
    pub async fn open(settings: Arc<Settings>) -> Result<Self> {
        let mut session = Session::new(&settings.database);
        // What is wrong with an adopted table comes first, as `migrate` would stop at it too.
        if !settings.table.is_adopted {
            check_schema(&mut session, &settings).await?;
        }
        let shape = Shape::read(&mut session, &settings.table).await?;
        if settings.table.is_adopted {
            shape.check_position(&mut session).await?;
            check_schema(&mut session, &settings).await?;
        }
        Ok(Self { session, settings, shape: Arc::new(shape), statements: HashMap::new() })
    }

    /// Like `open`, but an adopted table that has no position column yet is read in the order of
    /// its file, so that a mapping can be tried before anything is done to the table.
    pub async fn open_for_preview(settings: Arc<Settings>) -> Result<Self> {
        let mut session = Session::new(&settings.database);
        check_schema(&mut session, &settings).await?;
        let mut shape = Shape::read(&mut session, &settings.table).await?;
        if shape.position().is_none() {
            shape.table.position = PLACE_IN_FILE.into();
        }
        Ok(Self { session, settings, shape: Arc::new(shape), statements: HashMap::new() })
    }

    /// The same table on a connection of its own, which opens at first use.
    pub fn another(&self) -> Self {
        Self {
            session: Session::new(&self.settings.database),
            settings: self.settings.clone(),
            shape: self.shape.clone(),
            statements: HashMap::new(),
        }
    }

    /// Fails if a row that is pending has no position, and so cannot be read.
    pub async fn check_position(&mut self) -> Result<()> {
        self.shape.check_position(&mut self.session).await
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    pub(super) fn statement(&mut self, name: &'static str, care: Care, build: Builder) -> Arc<Statement> {
        let build = || Arc::new(Statement::new(build(&Sql::new(&self.settings, &self.shape, care))));
        self.statements.entry((name, care)).or_insert_with(build).clone()
    }

    pub(super) async fn run(
        &mut self,
        name: &'static str,
        build: Builder,
        arguments: &[Literal],
    ) -> Result<Vec<PgRow>> {
        self.run_with("", name, build, arguments).await
    }

    /// Runs the statement, and again with care if one row made it fail.
    pub(super) async fn run_with(
        &mut self,
        extra_settings: &str,
        name: &'static str,
        build: Builder,
        arguments: &[Literal],
    ) -> Result<Vec<PgRow>> {
        let fast = self.statement(name, Care::Fast, build);
        match self.session.run_with(extra_settings, &fast, arguments).await {
            Err(error) if is_data_error(&error) => {
                let careful = self.statement(name, Care::RowByRow, build);
                self.session.run_with(extra_settings, &careful, arguments).await
            }
            rows => rows,
        }
    }
}

/// What fills the holes of the templates in `sql/`.
pub(super) struct Sql<'a> {
    pub shape: &'a Shape,
    care: Care,
    holes: HashMap<&'static str, String>,
}

impl<'a> Sql<'a> {
    pub fn new(settings: &Settings, shape: &'a Shape, care: Care) -> Self {
        let table = &shape.table;
        let mut holes: HashMap<_, _> =
            COLUMNS.into_iter().map(|column| (column, typed_column(shape, column))).collect();
        // Which of the two a body goes by depends on its type, not on the name it was mapped to.
        if shape.kinds.get("payload").is_some_and(|kind| kind == "bytea") {
            let bytes = format!("coalesce(({}), {})", table.columns["payload"], holes["payload_bytes"]);
            holes.extend([("payload", "NULL::text".into()), ("payload_bytes", bytes)]);
        }
        let sequence = shape.position().and_then(|column| column.sequence.as_deref());
        let id_source = sequence.map_or_else(|| shape.quoted_name(), quoted);
        let files = [&shape.quoted_name(), &id_source].map(|name| format!("pg_relation_filenode(to_regclass({name}))"));
        holes.extend([
            ("generation", format!("hashtextextended(concat_ws(' ', {}), 0)", files.join(", "))),
            ("key_hash", format!("hashtextextended({}, 0)", holes["ordering_key"])),
            ("stamp", stamp(shape)),
            ("schema", format!("\"{}\"", settings.database.schema)),
            ("table", shape.full_name.clone()),
            ("table_name", shape.quoted_name()),
            ("id_source", id_source),
            ("position", table.position.clone()),
            ("pending", table.pending.clone()),
            ("is_adopted", table.is_adopted.to_string()),
            ("max_size", settings.relay.max_message_size.to_string()),
        ]);
        Self { shape, care, holes }
    }

    pub fn hole(&self, name: &str) -> &str {
        &self.holes[name]
    }

    pub fn render(&self, template: &str, more: &[(&str, &str)]) -> String {
        render(template, |name| {
            let given = more.iter().find(|(hole, _)| *hole == name).map(|(_, sql)| *sql);
            given.or_else(|| self.holes.get(name).map(String::as_str))
        })
    }

    /// The unpublished rows that meet `condition`, in id order.
    pub fn candidates(&self, condition: &str) -> String {
        self.candidates_in_order(condition, "{position}")
    }

    /// The unpublished rows of the key `_wanted` that meet `condition`, in id order.
    pub fn candidates_of_key(&self, condition: &str) -> String {
        if !self.shape.has_index("pending_by_key") {
            return format!("SELECT * FROM ({}) t WHERE _key = _wanted", self.candidates(condition));
        }
        // With `=` the planner could drop the hash from the order and walk the index on id instead.
        let by_key = format!("{{key_hash}} = ANY(ARRAY[_wanted]) AND {{ordering_key}} IS NOT NULL AND {condition}");
        self.candidates_in_order(&by_key, "{key_hash}, {position}")
    }

    fn candidates_in_order(&self, condition: &str, order: &str) -> String {
        let guarded = |hole: &str, otherwise: &str| match self.care {
            _ if !self.shape.table.is_adopted => self.hole(hole).to_owned(),
            Care::Fast => format!("CASE WHEN _dead THEN {otherwise} ELSE {} END", self.hole(hole)),
            Care::RowByRow => format!("CASE WHEN _defect IS NOT NULL THEN {otherwise} ELSE {} END", self.hole(hole)),
        };
        let key = match self.care {
            _ if self.shape.key_is_indexable() => self.hole("key_hash").to_owned(),
            Care::Fast => guarded("key_hash", "_failed_key"),
            // A row with a bad payload but a good key must still hold that key.
            Care::RowByRow => {
                format!("CASE WHEN _defect LIKE 'ordering_key:%' THEN NULL ELSE {} END", self.hole("key_hash"))
            }
        };
        self.render(
            include_str!("sql/candidates.sql"),
            &[
                ("key", &key),
                ("available_at", &guarded("available_at", "NULL")),
                ("created_at", &guarded("created_at", "NULL")),
                ("defect", &if self.care == Care::RowByRow { self.defect() } else { "NULL::text".into() }),
                ("condition", &self.render(condition, &[])),
                ("order", &self.render(order, &[])),
            ],
        )
    }

    /// Tries all of the expressions at once and, only if that fails, one by one, the key first.
    fn defect(&self) -> String {
        let mut fields: Vec<&str> =
            COLUMNS.into_iter().filter(|field| !self.hole(field).starts_with("NULL::")).collect();
        fields.sort_by_key(|field| *field != "ordering_key");
        // Text in a database that is not UTF-8 can fail as late as on its way out.
        let as_sent = |field: &&str| format!("convert_to(({})::text, 'UTF8')", self.hole(field));
        let expressions: Vec<String> = fields.iter().map(as_sent).collect();
        let expressions: Vec<&str> = expressions.iter().map(String::as_str).collect();
        let call = |fields: &[&str], expressions: &[&str]| {
            let list = |texts: &[&str]| texts.iter().map(|text| quoted(text)).collect::<Vec<_>>().join(", ");
            format!(
                "{}.expression_error(t.*, ARRAY[{}], ARRAY[{}])",
                self.hole("schema"),
                list(fields),
                list(expressions)
            )
        };
        format!(
            "CASE WHEN {} IS NOT NULL THEN {} END",
            call(&["row"], &[&expressions.join(", ")]),
            call(&fields, &expressions)
        )
    }
}

/// Tells a row from a later one with its position, by the cheapest plain columns that can.
fn stamp(shape: &Shape) -> String {
    let plain =
        |name| shape.column(shape.table.column(name)?).filter(|column| !column.is_named_by(&shape.table.position));
    let identity = match (plain("message_id"), plain("created_at")) {
        (Some(id), _) => format!("{}::text", id.sql),
        (None, Some(time)) => format!("date_part('epoch', {})::text", time.sql),
        (None, None) => {
            let bodies =
                ["payload", "payload_bytes"].map(|name| shape.table.column(name).unwrap_or_default()).join(" ");
            let sources = shape.columns.iter().filter(|column| column.is_mentioned_in(&bodies));
            format!("concat(''{})", sources.map(|column| format!(", {}", column.sql)).collect::<String>())
        }
    };
    format!("coalesce(hashtextextended({identity}, 0), 0)")
}

/// The column's expression, cast to the type that the reader expects.
fn typed_column(shape: &Shape, column: &str) -> String {
    let wanted = match column {
        "priority" | "ttl_ms" => "int8",
        "available_at" | "created_at" | "published_at" => "timestamptz",
        "payload_bytes" => "bytea",
        _ => "text",
    };
    let Some(sql) = shape.table.column(column) else { return format!("NULL::{wanted}") };
    let is_bytea = shape.kinds.get(column).is_some_and(|kind| kind == "bytea");
    match (column, is_bytea) {
        ("payload_bytes", false) => format!("convert_to(({sql})::text, 'UTF8')"),
        ("headers", true) => format!("convert_from(({sql}), 'UTF8')::jsonb::text"),
        ("headers", false) => format!("({sql})::jsonb::text"),
        _ => format!("({sql})::{wanted}"),
    }
}
