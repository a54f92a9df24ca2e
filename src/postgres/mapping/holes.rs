//! The pieces of SQL that a table's description gives, for the holes of the templates.

use std::collections::HashMap;

use super::shape::Shape;
use crate::{
    config::{COLUMNS, Settings},
    message::MAX_KEY_BYTES,
    postgres::connection::{Literal, SERVER, quoted, render},
};

/// A larger body is read on its own, in pieces.
const INLINE_BYTES: usize = 4 << 20;

/// Has this commit wait for the log, even where the server is set not to.
const COMMIT_DURABLY: &str =
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'local', true) END";

/// How a statement keeps one row's values from failing it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Care {
    /// Evaluates the expressions on every row but the dead ones.
    Fast,
    /// Tries the expressions on each row first, at many times the cost.
    RowByRow,
}

/// What fills the holes of the templates.
pub struct Sql<'a> {
    pub shape: &'a Shape,
    pub settings: &'a Settings,
    care: Care,
    holes: HashMap<&'static str, String>,
}

impl<'a> Sql<'a> {
    pub fn new(settings: &'a Settings, shape: &'a Shape, care: Care) -> Self {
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
        let schema = format!("\"{}\"", settings.database.schema);
        let is_its_record =
            format!("{schema}.is_same_row(f.identity, f.stamp, {}, {})", shape.identity(), shape.stamp());
        let is_withdrawn = format!(
            "CASE WHEN _toucher = '0' THEN false
                  ELSE {schema}.is_withdrawn(_id, _version, _toucher, (SELECT {schema}.withdrawals_are_open())) END"
        );
        let partition_key = format!(
            "CASE WHEN octet_length({0}) > {MAX_KEY_BYTES} THEN left({0}, {MAX_KEY_BYTES} + 1) ELSE {0} END",
            holes["ordering_key"]
        );
        let streams = Literal::words(settings.streams.names.iter().map(String::as_str)).0;
        let default_exchange = quoted(&settings.default_exchange);
        holes.extend([
            ("files", format!("hashtextextended(concat_ws(' ', {}), 0)", files.join(", "))),
            ("key_hash", format!("hashtextextended({}, 0)", holes["ordering_key"])),
            (
                "partition_key",
                if settings.streams.names.is_empty()
                    && settings.brokers.iter().all(|broker| broker.key_header.is_empty())
                {
                    "NULL::text".into()
                } else {
                    partition_key
                },
            ),
            ("server", SERVER.into()),
            ("commit_durably", COMMIT_DURABLY.into()),
            ("is_withdrawn", if table.is_adopted || shape.is_of_published { "false".into() } else { is_withdrawn }),
            ("drawn", shape.drawn.clone()),
            ("stamp", shape.stamp()),
            ("identity", shape.identity()),
            ("is_its_record", if shape.is_of_published { "false".into() } else { is_its_record }),
            // The commit that numbers a row makes it durable too.
            (
                "is_for_a_stream",
                format!("(coalesce(_exchange, {default_exchange}) = '' AND _routing_key = ANY({streams})) IS TRUE"),
            ),
            ("default_exchange", default_exchange),
            ("is_ours", render("(($1::int8 >> (coalesce(_key, _id) & 63)::int) & 1 = 1)", |_| None)),
            ("position_name", format!("{}::text", quoted(shape.position().map_or("", |column| &column.name)))),
            ("schema", schema),
            ("table", shape.full_name.clone()),
            ("table_name", shape.quoted_name()),
            ("id_source", id_source),
            ("position", table.position.clone()),
            ("pending", table.pending.clone()),
            ("is_adopted", table.is_adopted.to_string()),
            ("max_size", settings.relay.max_message_size.to_string()),
            ("inline_size", INLINE_BYTES.min(settings.relay.max_message_size).to_string()),
        ]);
        let sql = Self { shape, settings, care, holes };
        if shape.is_of_published { sql.into_sent() } else { sql }
    }

    /// With the exchange and the routing key that a row went to, or will.
    pub fn into_sent(mut self) -> Self {
        const CORRECTED: &str = "CASE WHEN {position} BETWEEN (SELECT min(id) FROM {schema}.corrections) AND (SELECT max(id) FROM {schema}.corrections)
            THEN (SELECT _text FROM (SELECT id AS _of, stamp AS _stamp, {field} AS _text FROM {schema}.corrections) _corrections
                  WHERE _of = {position} AND _stamp = {stamp}) END";
        for (field, default) in [("exchange", self.holes["default_exchange"].clone()), ("routing_key", "NULL".into())] {
            let corrected =
                if self.shape.table.is_adopted { self.render(CORRECTED, &[("field", field)]) } else { "NULL".into() };
            self.holes.insert(field, format!("coalesce({corrected}, {}, {default})", self.holes[field]));
        }
        self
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

    pub fn candidates_in_order(&self, condition: &str, order: &str) -> String {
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

    /// With care, this is null for a row on which the expression raises an error.
    pub fn unless_it_fails(&self, expression: &str) -> String {
        if self.care == Care::Fast || !self.shape.table.is_adopted {
            return expression.into();
        }
        let error = format!("{}.expression_error(t.*, ARRAY[''], ARRAY[{}])", self.hole("schema"), quoted(expression));
        format!("CASE WHEN {error} IS NULL THEN {expression} END")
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
