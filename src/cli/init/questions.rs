//! What only the table's owners can tell.

use super::{
    super::output::printable,
    guess::{Draft, is_status, plain},
};
use crate::postgres::Column;

/// How the name of a column ends that only labels its row.
const LABELS: &str = "id type name key source subject schema ref version sequence address trace traceparent baggage";
/// What outweighs that.
const STATE_WORDS: &str =
    "status state error fail lock lease claim owner listener handler consumer target worker process";
const ROUTES: [&str; 5] = ["routingkey", "topic", "destination", "subject", "queue"];
const MESSAGES: &str = "No column names a destination, so your old relay built the routing key itself, and perhaps the body\n\
    and the headers too. Make `run --dry-run` show what it sends. Then answer \"checked\".";
const ENCODED_TWICE: &str = "Some bodies are JSON strings that hold JSON, and would be sent so. If your old relay sent what is\n\
    inside, map `payload` to `COLUMN #>> '{}'`. Then answer \"checked\".";

/// The name and the text of each question.
pub fn asked(draft: &Draft, columns: &[Column], is_encoded_twice: bool) -> Vec<(String, String)> {
    let of_preset = draft.preset.iter().flat_map(|preset| &preset.questions);
    let is_known = |column: &Column| draft.preset.is_some_and(|preset| preset.holds_no_state.contains(&column.name));
    let is_asked_already = |column: &Column| draft.lacks_marking && is_status(column);
    let unread = columns.iter().filter(|column| !draft.reads(column) && !is_known(column) && !is_asked_already(column));
    let about = |(number, column): (usize, &Column)| {
        let is_key = column.name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        let question = format!(
            "Nothing above reads {}, which may say that a row is not to be sent, or not yet.\n\
             If it does, add it to `pending`, or map it as `available_at`. Then answer \"checked\".",
            printable(&column.sql)
        );
        (if is_key { column.name.to_lowercase() } else { format!("column_{number}") }, question)
    };
    let names_route = |column: &Column| ROUTES.contains(&plain(column).as_str());
    let doubts = [
        ("messages", MESSAGES, draft.preset.is_none() && !columns.iter().any(names_route)),
        ("encoded_twice", ENCODED_TWICE, is_encoded_twice),
    ];
    (of_preset.map(|question| (question.name.clone(), question.asks.clone())))
        .chain(unread.filter(|column| may_hold_state(column)).enumerate().map(about))
        .chain(doubts.into_iter().filter(|doubt| doubt.2).map(|(name, text, _)| (name.into(), text.into())))
        .collect()
}

/// Any column may, unless both its type and its name show otherwise.
fn may_hold_state(column: &Column) -> bool {
    const LABEL_KINDS: [&str; 4] = ["text", "character varying", "character", "uuid"];
    let name = plain(column);
    let has = |words: &str| words.split(' ').any(|word| name.contains(word));
    let can_be_label = LABEL_KINDS.contains(&column.kind.as_str()) || column.is_integer();
    let is_label = can_be_label && LABELS.split(' ').any(|ending| name.ends_with(ending));
    has(STATE_WORDS) || !(is_label || (column.is_time() && has("created updated modified occurred inserted")))
}
