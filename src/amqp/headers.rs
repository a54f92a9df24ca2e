//! JSON to AMQP field tables. A value that AMQP cannot carry exactly is an error.

use std::collections::BTreeMap;

use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Value, value::RawValue};

use crate::message::clipped;

const MAX_DEPTH: usize = 16;

/// JSON null means no headers.
pub fn from_json(json: &str) -> Result<Option<FieldTable>, String> {
    match json.trim_start().bytes().next() {
        Some(b'{') => table(json, 1).map(Some),
        Some(b'n') => Ok(None),
        _ => Err("must be a JSON object".into()),
    }
}

fn table(json: &str, depth: usize) -> Result<FieldTable, String> {
    let mut table = FieldTable::default();
    for (name, json) in parse::<BTreeMap<String, &RawValue>>(json)? {
        let named = |problem| if depth == 1 { format!("{:?} {problem}", clipped(&name, 64)) } else { problem };
        let value = value(json.get(), depth).map_err(named)?;
        let length = name.len();
        let name = ShortString::try_new(name).map_err(|_| format!("has a name of {length} bytes; the limit is 255"))?;
        table.insert(name, value);
    }
    Ok(table)
}

fn value(json: &str, depth: usize) -> Result<AMQPValue, String> {
    Ok(match json.as_bytes()[0] {
        b'"' => AMQPValue::LongString(parse::<String>(json)?.into()),
        b'n' => AMQPValue::Void,
        b't' | b'f' => AMQPValue::Boolean(json == "true"),
        b'{' | b'[' if depth >= MAX_DEPTH => return Err(format!("is nested more than {MAX_DEPTH} levels deep")),
        b'{' => AMQPValue::FieldTable(table(json, depth + 1)?),
        b'[' => {
            let items = parse::<Vec<&RawValue>>(json)?.into_iter().map(|item| value(item.get(), depth + 1));
            AMQPValue::FieldArray(items.collect::<Result<Vec<_>, _>>()?.into())
        }
        _ => number(json).ok_or("has a number that no 64-bit integer or double holds exactly; send it as a string")?,
    })
}

/// jsonb prints numbers without an exponent, and so does Rust, so the digits can be compared.
fn number(json: &str) -> Option<AMQPValue> {
    if !json.contains('.') {
        return json.parse().ok().map(AMQPValue::LongLongInt);
    }
    let double: f64 = json.parse().ok()?;
    (double.to_string() == json.trim_end_matches('0').trim_end_matches('.')).then_some(AMQPValue::Double(double))
}

fn parse<'json, T: serde::Deserialize<'json>>(json: &'json str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|_| "is not valid JSON".into())
}

pub fn to_json(table: &FieldTable) -> Value {
    table.inner().iter().map(|(name, value)| (name.to_string(), value_to_json(value))).collect()
}

fn value_to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::LongLongInt(integer) => (*integer).into(),
        AMQPValue::Double(double) => (*double).into(),
        AMQPValue::FieldTable(table) => to_json(table),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(value_to_json).collect(),
        _ => Value::Null,
    }
}
