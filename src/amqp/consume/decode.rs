//! A delivery's frames as a message. It takes any bytes in any field, where lapin would fail the connection
//! and so cost every other prefetched message one of its deliveries.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value, json};

use crate::{inbox::Delivery, message::SECOND};

const MAX_DEPTH: usize = 32;
/// The end of the year 9999.
const LAST_SECOND: u64 = 253_402_300_799;

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn array<const COUNT: usize>(&mut self) -> Option<[u8; COUNT]> {
        self.take(COUNT)?.try_into().ok()
    }

    fn short(&mut self) -> Option<&'a [u8]> {
        let [count] = self.array()?;
        self.take(count.into())
    }

    fn long(&mut self) -> Option<&'a [u8]> {
        let count = u32::from_be_bytes(self.array()?);
        self.take(count as usize)
    }
}

/// From the arguments of `basic.deliver`.
pub fn begin(arguments: &[u8]) -> Option<Delivery> {
    let (mut bytes, mut delivery) = (Bytes(arguments), Delivery::default());
    bytes.short()?;
    delivery.tag = u64::from_be_bytes(bytes.array()?);
    bytes.take(1)?;
    (delivery.message.exchange, delivery.message.routing_key) = (text(bytes.short()?), text(bytes.short()?));
    Some(delivery)
}

/// Fills in the properties from a content header, and returns the size of the body.
pub fn describe(delivery: &mut Delivery, header: &[u8], key_header: &str) -> Option<usize> {
    let mut bytes = Bytes(header.get(4..)?);
    let (size, flags) = (u64::from_be_bytes(bytes.array()?), u16::from_be_bytes(bytes.array()?));
    for place in (0..13).filter(|place| flags & (0x8000 >> place) != 0) {
        let message = &mut delivery.message;
        match place {
            2 => take_headers(delivery, bytes.long()?, key_header),
            3 => drop(bytes.take(1)?),
            4 => message.priority = Some(bytes.take(1)?[0].into()),
            9 => {
                let seconds = Some(u64::from_be_bytes(bytes.array()?)).filter(|&seconds| seconds <= LAST_SECOND);
                message.created_at = seconds.map(|seconds| seconds as i64 * SECOND);
            }
            _ => {
                let value = text(bytes.short()?);
                match place {
                    0 => message.content_type = Some(value),
                    1 => message.content_encoding = Some(value),
                    5 => message.correlation_id = Some(value),
                    6 => message.reply_to = Some(value),
                    7 => message.ttl_ms = value.parse().ok(),
                    8 => message.message_id = value,
                    10 => message.message_type = Some(value),
                    11 => delivery.user_id = Some(value),
                    _ => delivery.app_id = Some(value),
                }
            }
        }
    }
    Some(size as usize)
}

/// Once the body is whole.
pub fn finish(delivery: &mut Delivery) {
    let message = &mut delivery.message;
    let kind = message
        .content_type
        .as_deref()
        .and_then(|text| text.split(';').next())
        .unwrap_or_default()
        .trim()
        .to_ascii_lowercase();
    let says_so = kind == "application/json" || kind == "text/json" || kind.ends_with("+json");
    message.body_is_json = says_so
        && str::from_utf8(&message.body).is_ok_and(|body| serde_json::from_str::<serde::de::IgnoredAny>(body).is_ok());
}

fn take_headers(delivery: &mut Delivery, encoded: &[u8], key_header: &str) {
    let mut headers =
        table(encoded, 1).unwrap_or_else(|| Map::from_iter([("x-unreadable-headers".into(), binary(encoded))]));
    let mut number = |name| headers.shift_remove(name).and_then(|value| value.as_i64());
    delivery.stream_offset = number("x-stream-offset");
    delivery.earlier_deliveries = number("x-delivery-count").max(number("x-acquired-count")).unwrap_or(0);
    delivery.message.ordering_key = match headers.shift_remove(key_header).filter(|_| !key_header.is_empty()) {
        None | Some(Value::Null) => None,
        Some(Value::String(key)) => Some(key),
        Some(other) => Some(other.to_string()),
    };
    delivery.message.headers = (!headers.is_empty()).then(|| Value::Object(headers).to_string());
}

fn table(encoded: &[u8], depth: usize) -> Option<Map<String, Value>> {
    let (mut bytes, mut table) = (Bytes(encoded), Map::new());
    while !bytes.0.is_empty() {
        table.insert(text(bytes.short()?), value(&mut bytes, depth)?);
    }
    Some(table)
}

/// The types are RabbitMQ's, which differ from the specification's.
fn value(bytes: &mut Bytes<'_>, depth: usize) -> Option<Value> {
    let float = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
    Some(match bytes.take(1)?[0] {
        b't' => (bytes.array()? != [0]).into(),
        b'b' => i8::from_be_bytes(bytes.array()?).into(),
        b'B' => u8::from_be_bytes(bytes.array()?).into(),
        b's' | b'U' => i16::from_be_bytes(bytes.array()?).into(),
        b'u' => u16::from_be_bytes(bytes.array()?).into(),
        b'I' => i32::from_be_bytes(bytes.array()?).into(),
        b'i' => u32::from_be_bytes(bytes.array()?).into(),
        b'l' | b'L' => i64::from_be_bytes(bytes.array()?).into(),
        b'T' => u64::from_be_bytes(bytes.array()?).into(),
        b'f' => float(f32::from_be_bytes(bytes.array()?).to_string().parse().ok()?),
        b'd' => float(f64::from_be_bytes(bytes.array()?)),
        b'D' => {
            let (scale, digits) = (bytes.take(1)?[0], u32::from_be_bytes(bytes.array()?));
            float(format!("{digits}e-{scale}").parse().ok()?)
        }
        b'V' => Value::Null,
        b'S' => {
            let bytes = bytes.long()?;
            as_text(bytes).map_or_else(|| binary(bytes), Value::from)
        }
        b'x' => binary(bytes.long()?),
        b'F' | b'A' if depth >= MAX_DEPTH => binary(bytes.long()?),
        b'F' => table(bytes.long()?, depth + 1)?.into(),
        b'A' => {
            let mut items = Bytes(bytes.long()?);
            std::iter::from_fn(|| (!items.0.is_empty()).then(|| value(&mut items, depth + 1))).collect::<Option<_>>()?
        }
        _ => return None,
    })
}

fn binary(bytes: &[u8]) -> Value {
    json!({ "base64": STANDARD.encode(bytes) })
}

/// Postgres takes no NUL in a text.
fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// Bytes that are no text are escaped, behind a sign that keeps them apart from any text.
fn text(bytes: &[u8]) -> String {
    let plain = as_text(bytes).filter(|text| !text.starts_with(char::REPLACEMENT_CHARACTER));
    plain.map_or_else(|| format!("{}{}", char::REPLACEMENT_CHARACTER, bytes.escape_ascii()), str::to_owned)
}
