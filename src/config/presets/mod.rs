//! `[table]` settings for the outbox tables of well-known libraries, a file for each.
//!
//! In their SQL, `{answer}` is the answer to the question, and a recognised column's name in braces is
//! that column as text, whatever its type.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

/// What `init` writes where it needs an answer.
pub const UNANSWERED: &str = "?";

pub type Mapping = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    #[serde(skip)]
    pub name: &'static str,
    /// The columns by which `init` recognises the table.
    pub recognised_by: Vec<String>,
    /// Columns that look as if they did, and that `init` need not ask about.
    #[serde(default)]
    pub holds_no_state: Vec<String>,
    pub settings: Mapping,
    /// What `init` writes out as well, so that files from before it was known keep their meaning.
    #[serde(default)]
    pub written: Mapping,
    #[serde(default)]
    pub questions: Vec<Question>,
}

/// Something that the table alone cannot tell.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub name: String,
    pub asks: String,
    /// For a file that lacks the question.
    pub default: Option<String>,
    #[serde(default)]
    choices: BTreeMap<String, Mapping>,
    otherwise: Option<Mapping>,
    /// SQL that is true if an answer for `otherwise` makes sense.
    check: Option<String>,
}

pub struct Answered {
    pub settings: Mapping,
    pub check: Option<String>,
}

pub static PRESETS: LazyLock<[Preset; 7]> = LazyLock::new(|| {
    [
        ("debezium", include_str!("debezium.toml")),
        ("eventuate", include_str!("eventuate.toml")),
        ("watermill", include_str!("watermill.toml")),
        ("cap", include_str!("cap.toml")),
        ("masstransit", include_str!("masstransit.toml")),
        ("brighter", include_str!("brighter.toml")),
        ("dotnet", include_str!("dotnet.toml")),
    ]
    .map(|(name, text)| Preset { name, ..toml::from_str(text).expect("each preset has a test") })
});

impl Preset {
    pub fn expanded(&self, sql: &str) -> String {
        self.recognised_by.iter().fold(sql.to_owned(), |sql, name| {
            let column = format!("\"{name}\"");
            let text = format!(
                "(CASE WHEN pg_typeof({column}) = 'bytea'::regtype THEN convert_from({column}::text::bytea, 'UTF8') \
                 ELSE {column}::text END)"
            );
            sql.replace(&format!("{{{name}}}"), &text)
        })
    }

    /// All of its SQL, under any answer.
    pub fn any_sql(&self) -> impl Iterator<Item = &String> {
        self.settings.values().chain(self.questions.iter().flat_map(Question::outcomes).flat_map(Mapping::values))
    }
}

impl Question {
    /// `None` if it is no answer to this question.
    pub fn answered(&self, answer: &str) -> Option<Answered> {
        if let Some(settings) = self.choices.get(&answer.to_lowercase()) {
            return Some(Answered { settings: settings.clone(), check: None });
        }
        let filled = |sql: &String| sql.replace("{answer}", &answer.replace('\'', "''"));
        let settings = self.otherwise.as_ref().filter(|_| answer != UNANSWERED)?;
        let settings = settings.iter().map(|(key, sql)| (key.clone(), filled(sql))).collect();
        Some(Answered { settings, check: self.check.as_ref().map(filled) })
    }

    pub fn affects_settings(&self) -> bool {
        self.outcomes().any(|settings| !settings.is_empty())
    }

    fn outcomes(&self) -> impl Iterator<Item = &Mapping> {
        self.choices.values().chain(&self.otherwise)
    }
}
