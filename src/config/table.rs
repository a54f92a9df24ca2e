//! The description of the table to relay: the built-in one, or one that a team already has.

use std::collections::BTreeMap;

use super::{presets::PRESETS, source::Source};

/// The columns of the built-in table that an adopted table can map.
pub const COLUMNS: [&str; 17] = [
    "message_id",
    "exchange",
    "routing_key",
    "ordering_key",
    "payload",
    "payload_bytes",
    "content_type",
    "headers",
    "message_type",
    "correlation_id",
    "reply_to",
    "content_encoding",
    "priority",
    "ttl_ms",
    "available_at",
    "created_at",
    "published_at",
];

/// Each field is SQL.
#[derive(Clone, Debug)]
pub struct Table {
    pub is_adopted: bool,
    pub name: String,
    pub position: String,
    pub pending: String,
    /// A SET clause. `None` deletes the row.
    pub mark: Option<String>,
    pub unmark: Option<String>,
    /// The order in which to number the rows that are there when the position column is added.
    pub backfill_order: Option<String>,
    pub columns: BTreeMap<&'static str, String>,
}

impl Table {
    pub fn built_in(schema: &str) -> Self {
        Self {
            is_adopted: false,
            name: format!("\"{schema}\".messages"),
            position: "id".into(),
            pending: "published_at IS NULL".into(),
            mark: Some("published_at = now()".into()),
            unmark: Some("published_at = NULL".into()),
            backfill_order: None,
            columns: COLUMNS.into_iter().map(|column| (column, column.to_owned())).collect(),
        }
    }

    pub(super) fn load(source: &mut Source) -> Option<Self> {
        let is_set = source.has_section("table");
        let preset = source.choice("table.preset", &PRESETS.map(|preset| (preset.name, preset)));
        // An empty text takes back what the preset set.
        let mut setting = |key: &str| {
            let from_preset = || preset?.settings.iter().find(|(name, _)| *name == key).map(|(_, sql)| sql.to_string());
            source.text(&format!("table.{key}")).or_else(from_preset).filter(|sql| !sql.trim().is_empty())
        };
        let [name, position, pending, mark, unmark, backfill_order] =
            ["name", "position", "pending", "mark", "unmark", "backfill_order"].map(&mut setting);
        let columns: BTreeMap<_, _> =
            COLUMNS.into_iter().filter_map(|column| Some((column, setting(&format!("columns.{column}"))?))).collect();
        // What a mistyped preset would have set is not missing.
        if !is_set || (preset.is_none() && source.text("table.preset").is_some()) {
            return None;
        }

        let deletes = mark.as_ref().is_some_and(|mark| mark.trim().eq_ignore_ascii_case("delete"));
        let has_body = columns.contains_key("payload") || columns.contains_key("payload_bytes");
        for (key, is_present, example) in [
            ("name", name.is_some(), r#"the table, as in "public.outbox""#),
            ("position", position.is_some(), "an increasing integer column, or the name for `migrate` to give one"),
            ("mark", mark.is_some(), r#"a SET clause such as "sent_at = now()", or "delete""#),
            ("pending", pending.is_some() || deletes, r#"what an unpublished row satisfies, as in "sent_at IS NULL""#),
            (
                "columns.routing_key",
                columns.contains_key("routing_key"),
                r#"a column, or a constant such as "'orders'""#,
            ),
            ("columns.payload", has_body, "the body's column; use payload_bytes if it is not JSON"),
        ] {
            if !is_present {
                source.problem(&format!("table.{key}"), format!("required: {example}"));
            }
        }
        Some(Self {
            is_adopted: true,
            name: name?,
            position: position?,
            pending: pending.unwrap_or_else(|| "true".into()),
            mark: mark.filter(|_| !deletes),
            unmark,
            backfill_order,
            columns,
        })
    }

    pub fn column(&self, name: &str) -> Option<&str> {
        self.columns.get(name).map(String::as_str)
    }
}
