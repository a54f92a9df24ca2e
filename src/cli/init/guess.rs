//! A first draft of the settings, from a preset or from the names and types of the columns.

use super::{commented, line};
use crate::{config::presets::Preset, postgres::Column};

const GUESSED: &str = "guessed from the name";
const PUBLISHED: [&str; 9] =
    ["published", "processed", "sent", "dispatched", "delivered", "completed", "completion", "acked", "done"];
/// What may stand beside one of those. Anything else can turn it round, as in `not_sent`.
const FILLERS: [&str; 12] =
    ["", "is", "was", "hasbeen", "at", "on", "utc", "atutc", "onutc", "date", "time", "timestamp"];
/// Each column of the built-in table, and the names that it commonly has, without `_` or capitals.
const USUAL_NAMES: [(&str, &str); 9] = [
    ("exchange", "exchange exchangename"),
    ("routing_key", "routingkey topic destination subject queue eventtype messagetype type eventname name"),
    ("ordering_key", "orderingkey partitionkey segment aggregateid entityid streamid messagekey key"),
    ("payload", "payload content body data eventdata serializedevent message event"),
    ("headers", "headers messageheaders eventheaders metadata"),
    ("message_type", "messagetype eventtype type"),
    ("correlation_id", "correlationid"),
    ("content_type", "contenttype"),
    ("content_encoding", "contentencoding"),
];
/// The same for times, by a part of the name.
const USUAL_TIMES: [(&str, &str); 2] = [
    (
        "available_at",
        "available scheduled notbefore deliverat deliverafter sendat sendafter publishat publishafter processat \
         processafter runat dueat visible delayuntil nextattempt nextretry",
    ),
    ("created_at", "created occurred inserted timestamp added publicationdate"),
];
const MARKING_IS_REQUIRED: &str = "REQUIRED: which rows are still to be sent cannot be guessed safely. Describe them:\n\
    pending = \"status = 'new'\"\nmark = \"status = 'sent'\"\n\
    or, if every row in the table is still to be sent, have each deleted once it is confirmed:\nmark = \"delete\"";

#[derive(Default)]
pub struct Draft {
    pub preset: Option<&'static Preset>,
    /// The user is to write `pending` and `mark`.
    pub lacks_marking: bool,
    lines: Vec<Line>,
}

struct Line {
    key: String,
    /// `None` for a comment.
    sql: Option<String>,
    text: String,
}

impl Draft {
    pub fn from_preset(preset: &'static Preset) -> Self {
        let mut draft = Self { preset: Some(preset), ..Self::default() };
        draft.set("preset", preset.name, "guessed from the columns; it sets what is commented out below");
        for (key, sql) in preset.settings.iter().filter(|(key, _)| *key != "name") {
            let text = commented(&line(key.trim_start_matches("columns."), &preset.expanded(sql), ""));
            draft.lines.push(Line { key: key.clone(), sql: Some(sql.clone()), text });
        }
        preset.written.iter().for_each(|(key, sql)| draft.set(key, sql, "the library sends none"));
        draft
    }

    pub fn guessed(columns: &[Column]) -> Self {
        let mut draft = Self::default();
        match columns.iter().find(|column| column.is_integer() && column.sequence.is_some()) {
            Some(column) => draft.set("position", &column.sql, "guessed: it is filled by a sequence"),
            None => draft.set(
                "position",
                "outbox_position",
                "no column gives an order; `migrate --alter-table` adds this one",
            ),
        }
        let published_at = says_published(columns, |column| column.is_time() && !column.is_required);
        draft.guess_marking(columns, published_at);

        let named = |names: &str| names.split(' ').find_map(|name| columns.iter().find(|column| plain(column) == name));
        // Some consumers refuse an id that is not a UUID.
        let own_uuid = columns.iter().find(|column| column.kind == "uuid" && column.is_unique);
        let id = named("messageid eventid uuid guid").or(own_uuid).or(named("publicid externalid uid id"));
        id.into_iter().for_each(|column| draft.set("columns.message_id", &column.sql, GUESSED));
        for (target, names) in USUAL_NAMES {
            let key = format!("columns.{target}");
            match (named(names), target) {
                (Some(column), _) => draft.set(&key, &column.sql, GUESSED),
                (None, "routing_key" | "payload") => {
                    draft.say(&key, &format!("REQUIRED: no column looks like it\n{target} = \"\""))
                }
                (None, "exchange") => {
                    draft.say(&key, "exchange = \"'events'\"  # without it, the setting broker.exchange")
                }
                (None, "ordering_key") => draft.say(&key, "ordering_key = \"\"  # without it, rows have no order"),
                (None, _) => {}
            }
        }
        let time = |words: &str| {
            let has = |word| columns.iter().find(|column| column.is_time() && plain(column).contains(word));
            words.split(' ').find_map(has)
        };
        let times = USUAL_TIMES.map(|(target, words)| (target, time(words)));
        for (target, column) in times.into_iter().chain([("published_at", published_at)]) {
            column.into_iter().for_each(|column| draft.set(&format!("columns.{target}"), &column.sql, GUESSED));
        }
        draft
    }

    fn guess_marking(&mut self, columns: &[Column], published_at: Option<&Column>) {
        let marking = match (published_at, says_published(columns, |column| column.kind == "boolean")) {
            // Only its owners know what a status column's values mean, and it outranks the others.
            _ if columns.iter().any(is_status) => None,
            (_, Some(Column { sql: flag, .. })) => {
                let also = published_at.map(|time| format!(", {} = now()", time.sql)).unwrap_or_default();
                Some([format!("{flag} IS NOT TRUE"), format!("{flag} = true{also}")])
            }
            (Some(Column { sql: time, .. }), None) => Some([format!("{time} IS NULL"), format!("{time} = now()")]),
            (None, None) => None,
        };
        // Deleting is never guessed: most rows may have been sent long ago.
        self.lacks_marking = marking.is_none();
        let Some([pending, mark]) = marking else { return self.say("pending", MARKING_IS_REQUIRED) };
        self.set("pending", &pending, GUESSED);
        self.set("mark", &mark, "");
    }

    pub fn set(&mut self, key: &str, sql: &str, why: &str) {
        self.lines.retain(|line| line.key != key);
        let text = line(key.trim_start_matches("columns."), sql, why);
        self.lines.push(Line { key: key.into(), sql: Some(sql.into()), text });
    }

    fn say(&mut self, key: &str, comment: &str) {
        self.lines.push(Line { key: key.into(), sql: None, text: commented(comment) });
    }

    pub fn sql_of(&self, key: &str) -> Option<&str> {
        self.lines.iter().find(|line| line.key == key)?.sql.as_deref()
    }

    pub fn reads(&self, column: &Column) -> bool {
        let of_preset = self.preset.into_iter().flat_map(Preset::any_sql);
        self.lines.iter().flat_map(|line| &line.sql).chain(of_preset).any(|sql| column.is_mentioned_in(sql))
    }

    pub fn to_toml(&self) -> String {
        let section = |is_column: bool| -> String {
            let lines = self.lines.iter().filter(|line| line.key.starts_with("columns.") == is_column);
            lines.map(|line| line.text.as_str()).collect()
        };
        format!("{}\n[table.columns]\n{}", section(false), section(true))
    }
}

pub fn plain(column: &Column) -> String {
    // W3C's header says nothing of the row.
    column.name.to_lowercase().replace('_', "").replace("tracestate", "trace")
}

pub fn is_status(column: &Column) -> bool {
    ["status", "state"].iter().any(|word| plain(column).ends_with(word))
}

fn says_published(columns: &[Column], fits: fn(&Column) -> bool) -> Option<&Column> {
    let says = |column: &Column, word: &str| {
        plain(column)
            .split_once(word)
            .is_some_and(|(before, after)| FILLERS.contains(&before) && FILLERS.contains(&after))
    };
    PUBLISHED.iter().find_map(|word| columns.iter().find(|column| fits(column) && says(column, word)))
}
