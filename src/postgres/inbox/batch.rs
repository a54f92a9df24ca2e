//! Deliveries as the arrays that store.sql takes.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::{inbox::Delivery, message::SECOND, postgres::connection::Literal};

/// Postgres parses JSON on its stack.
const MAX_DEPTH: usize = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Usual,
    /// For a database that is not UTF-8. Other letters are escaped, and a body that has any is bytes.
    Ascii,
}

type Text = fn(&Delivery) -> Option<&String>;

struct Entry<'a> {
    delivery: &'a Delivery,
    digest: Option<i64>,
    is_conflict: bool,
    json: Option<&'a str>,
}

/// From `$5` on. Ids and keys are compared across batches, so their form is the same for all.
pub fn columns(deliveries: &[Delivery], form: Form, of_names: Form) -> Vec<Literal> {
    let entries = without_copies(deliveries, form);
    let number =
        |of: fn(&Entry<'_>) -> Option<i64>| Literal::texts(entries.iter().map(|entry| Some(of(entry)?.to_string())));
    let text_in = |form, of: Text| {
        Literal::texts(entries.iter().map(|entry| of(entry.delivery).map(|text| in_form(text, form, "\\u"))))
    };
    let text = |of: Text| text_in(form, of);
    let bytes = |entry: &Entry<'_>| {
        entry.json.is_none().then(|| format!("\\x{}", const_hex::encode(&entry.delivery.message.body)))
    };
    // Within JSON, a `\u` escape would be turned back into its letter.
    let headers =
        entries.iter().map(|entry| entry.delivery.message.headers.as_ref().map(|json| in_form(json, form, "\\\\u")));
    vec![
        number(|entry| Some(entry.delivery.message.created_at? / SECOND)),
        number(|entry| entry.delivery.message.priority),
        number(|entry| entry.digest),
        number(|entry| entry.is_conflict.then_some(1)),
        number(|entry| entry.delivery.message.ttl_ms),
        Literal::texts(entries.iter().map(bytes)),
        Literal::texts(entries.iter().map(|entry| entry.json)),
        Literal::texts(headers),
        text_in(of_names, |delivery| Some(&delivery.message.message_id).filter(|id| !id.is_empty())),
        text(|delivery| Some(&delivery.message.exchange)),
        text(|delivery| Some(&delivery.message.routing_key)),
        text_in(of_names, |delivery| delivery.message.ordering_key.as_ref()),
        text(|delivery| delivery.message.content_type.as_ref()),
        text(|delivery| delivery.message.content_encoding.as_ref()),
        text(|delivery| delivery.message.message_type.as_ref()),
        text(|delivery| delivery.message.correlation_id.as_ref()),
        text(|delivery| delivery.message.reply_to.as_ref()),
        text(|delivery| delivery.app_id.as_ref()),
        text(|delivery| delivery.user_id.as_ref()),
    ]
}

/// The statement cannot see the rows that it is inserting.
fn without_copies(deliveries: &[Delivery], form: Form) -> Vec<Entry<'_>> {
    let (mut entries, mut bodies) = (Vec::new(), FxHashMap::<&str, Vec<i64>>::default());
    for delivery in deliveries {
        let message = &delivery.message;
        let (digest, mut is_conflict) =
            ((!message.message_id.is_empty()).then(|| xxh3_64(&message.body) as i64), false);
        if let Some(digest) = digest {
            let earlier = bodies.entry(&message.message_id).or_default();
            if earlier.contains(&digest) {
                continue;
            }
            is_conflict = !earlier.is_empty();
            earlier.push(digest);
        }
        let is_storable =
            message.body_is_json && (form == Form::Usual || message.body.is_ascii()) && !is_deep(&message.body);
        entries.push(Entry {
            delivery,
            digest,
            is_conflict,
            json: str::from_utf8(&message.body).ok().filter(|_| is_storable),
        });
    }
    entries
}

fn is_deep(json: &[u8]) -> bool {
    let (mut depth, mut is_in_string, mut bytes) = (0_usize, false, json.iter());
    while let Some(byte) = bytes.next().filter(|_| json.len() > MAX_DEPTH && depth <= MAX_DEPTH) {
        match (byte, is_in_string) {
            (b'\\', _) => drop(bytes.next()),
            (b'"', _) => is_in_string = !is_in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    depth > MAX_DEPTH
}

fn in_form<'a>(text: &'a str, form: Form, escape: &str) -> Cow<'a, str> {
    let ascii =
        |letter: char| if letter.is_ascii() { letter.to_string() } else { format!("{escape}{:04x}", letter as u32) };
    if form == Form::Usual || text.is_ascii() {
        text.into()
    } else {
        text.chars().map(ascii).collect::<String>().into()
    }
}
