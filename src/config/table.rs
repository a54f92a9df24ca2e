//! The description of the table to relay: the built-in one, or one that a team already has.

use std::collections::BTreeMap;

use super::{
    Needs,
    presets::{Mapping, PRESETS, Preset, UNANSWERED},
    source::Source,
};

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
    pub is_inbox: bool,
    pub name: String,
    pub position: String,
    pub pending: String,
    /// A SET clause. `None` deletes the row.
    pub mark: Option<String>,
    /// The order in which to number the rows that are there when the position column is added.
    pub backfill_order: Option<String>,
    pub columns: BTreeMap<&'static str, String>,
    /// Statements for a library's other tables. They run before the first read, and at each sweep.
    pub tidy: Option<String>,
    /// For each answer that only the server can judge: SQL that must be true, and the problem otherwise.
    pub checks: Vec<(String, String)>,
}

impl Table {
    pub fn built_in(schema: &str) -> Self {
        Self {
            is_adopted: false,
            is_inbox: false,
            name: format!("\"{schema}\".messages"),
            position: "id".into(),
            pending: "published_at IS NULL".into(),
            mark: Some("published_at = now()".into()),
            backfill_order: None,
            columns: COLUMNS.into_iter().map(|column| (column, column.to_owned())).collect(),
            tidy: None,
            checks: Vec::new(),
        }
    }

    /// As the commands and retention see it, for which a processed row is like a published one.
    pub fn inbox(schema: &str) -> Self {
        let mut table = Self {
            is_inbox: true,
            name: format!("\"{schema}\".inbox"),
            pending: "processed_at IS NULL".into(),
            ..Self::built_in(schema)
        };
        table.columns.extend([("published_at", "processed_at".into()), ("created_at", "received_at".into())]);
        table
    }

    pub(super) fn load(source: &mut Source, needs: Needs) -> Option<Self> {
        let is_set = source.has_section("table");
        let preset = source.choice("table.preset", &PRESETS.each_ref().map(|preset| (preset.name, preset)));
        let answered = with_answers(source, preset, needs);
        let is_settled = answered.is_some() && (preset.is_some() || source.text("table.preset").is_none());
        let (of_preset, checks) = answered.unwrap_or_default();
        // An empty text takes back what the preset set.
        let mut setting = |key: &str| {
            let from_preset = || Some(preset?.expanded(of_preset.get(key)?));
            source.text(&format!("table.{key}")).or_else(from_preset).filter(|sql| !sql.trim().is_empty())
        };
        // `unmark` has no effect, and is in files that `init` once wrote.
        let [name, position, pending, mark, _unmark, backfill_order, tidy] =
            ["name", "position", "pending", "mark", "unmark", "backfill_order", "tidy"].map(&mut setting);
        let columns: BTreeMap<_, _> =
            COLUMNS.into_iter().filter_map(|column| Some((column, setting(&format!("columns.{column}"))?))).collect();
        // What a mistyped preset or an answer would have set is not missing.
        if !is_set || !is_settled {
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
            is_inbox: false,
            name: name?,
            position: position?,
            pending: pending.unwrap_or_else(|| "true".into()),
            mark: mark.filter(|_| !deletes),
            backfill_order,
            columns,
            tidy,
            checks,
        })
    }

    pub fn column(&self, name: &str) -> Option<&str> {
        self.columns.get(name).map(String::as_str)
    }
}

/// The preset's settings and checks, or `None` if they depend on a missing answer. A question that
/// changes no setting holds up only the sending.
fn with_answers(
    source: &mut Source,
    preset: Option<&Preset>,
    needs: Needs,
) -> Option<(Mapping, Vec<(String, String)>)> {
    let mut settings = preset.map(|preset| preset.settings.clone()).unwrap_or_default();
    let (mut checks, mut is_settled, mut others) = (Vec::new(), true, source.names_in("table.answers"));
    for question in preset.iter().flat_map(|preset| &preset.questions) {
        let (name, asks) = (format!("table.answers.{}", question.name), question.asks.replace('\n', " "));
        others.retain(|other| *other != name);
        let answer = source.text(&name).or(question.default.clone());
        match answer.and_then(|answer| question.answered(answer.trim())) {
            Some(answered) => {
                settings.extend(answered.settings);
                checks.extend(answered.check.map(|sql| (sql, format!("{name}: that is no answer. {asks}"))));
            }
            None if question.affects_settings() || needs == Needs::Both => {
                is_settled &= !question.affects_settings();
                source.problem(&name, format!("needs an answer. {asks}"));
            }
            None => {}
        }
    }
    for name in others {
        if source.text(&name).is_some_and(|answer| [UNANSWERED, ""].contains(&answer.trim())) && needs == Needs::Both {
            let cure = r#"do what the comment above it in the file asks, then answer "checked""#;
            source.problem(&name, format!("needs an answer; {cure}"));
        }
    }
    is_settled.then_some((settings, checks))
}
