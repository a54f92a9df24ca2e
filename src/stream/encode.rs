//! A row as an AMQP 1.0 message, laid out so that the broker gives an AMQP 0-9-1 consumer the same
//! properties as over a queue. It writes straight into the batch: the codec allocates for each field.

use std::io::Write;

use lapin::types::AMQPValue;

use crate::{
    amqp::{APP_ID_PREFIX, PERSISTENT, headers_of, key_header},
    config,
    message::{MILLISECOND, Row, clipped},
};

const ANNOTATIONS: u8 = 0x72;
const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;

const NULL: u8 = 0x40;
const TRUE: u8 = 0x41;
const FALSE: u8 = 0x42;
const UBYTE: u8 = 0x50;
const LONG: u8 = 0x81;
const DOUBLE: u8 = 0x82;
const TIMESTAMP: u8 = 0x83;
/// For these three, the form with a size of four bytes is `WIDE` higher.
const BINARY: u8 = 0xa0;
const STRING: u8 = 0xa1;
const SYMBOL: u8 = 0xa3;
const WIDE: u8 = 0x10;
const LIST: u8 = 0xd0;
const MAP: u8 = 0xd1;

/// The error names the field at fault.
pub fn encode(row: &Row, broker: &config::Broker, output: &mut Vec<u8>) -> Result<(), String> {
    row.check()?;
    let message = &row.message;
    let symbols =
        [("content_type", message.content_type_to_send()), ("content_encoding", message.content_encoding.as_deref())];
    if let Some((field, _)) = symbols.iter().find(|(_, text)| text.is_some_and(|text| !text.is_ascii())) {
        return Err(format!("{field}: a stream takes only ASCII here"));
    }

    // RabbitMQ 3 cannot read a header section, so its fields go as the annotations that every release reads.
    let mut annotations = Section::begin(output, ANNOTATIONS, MAP);
    annotations.symbol("x-basic-delivery-mode").fixed(UBYTE, &[PERSISTENT]);
    if !message.exchange.is_empty() {
        annotations.symbol("x-exchange").string(&message.exchange).symbol("x-routing-key").string(&message.routing_key);
    }
    if let Some(kind) = &message.message_type {
        annotations.symbol("x-basic-type").string(kind);
    }
    if let Some(priority) = message.priority {
        annotations.symbol("x-basic-priority").fixed(UBYTE, &[priority as u8]);
    }
    if let Some(ttl_ms) = message.ttl_ms {
        annotations.symbol("x-basic-expiration").string(&ttl_ms.to_string());
    }
    annotations.end();

    let mut properties = Section::begin(output, PROPERTIES, LIST);
    properties.string(&message.message_id);
    // The user, the address and the subject have no column.
    for text in [&None, &None, &None, &message.reply_to, &message.correlation_id] {
        properties.optional(STRING, text.as_deref());
    }
    symbols.into_iter().for_each(|(_, text)| _ = properties.optional(SYMBOL, text));
    properties.fixed(NULL, &[]);
    match message.creation_time().filter(|time| time.as_second() >= 0) {
        Some(time) => properties.fixed(TIMESTAMP, &(time.as_microsecond() / MILLISECOND).to_be_bytes()),
        None => properties.fixed(NULL, &[]),
    };
    let mut app_id = std::io::Cursor::new([0; 40]);
    write!(app_id, "{APP_ID_PREFIX}{}", row.ticket.id).expect("an id has at most twenty characters");
    properties.variable(STRING, &app_id.get_ref()[..app_id.position() as usize]);
    properties.end();

    let headers = headers_of(message, broker)?.unwrap_or_default();
    let key = key_header(message, broker, Some(&headers));
    if key.is_some() || !headers.inner().is_empty() {
        let mut section = Section::begin(output, APPLICATION_PROPERTIES, MAP);
        key.into_iter().for_each(|key| _ = section.string(&broker.key_header).string(&key));
        for (name, value) in headers.inner() {
            section.string(name.as_str());
            match value {
                AMQPValue::LongString(text) => section.variable(STRING, text.as_bytes()),
                AMQPValue::LongLongInt(integer) => section.fixed(LONG, &integer.to_be_bytes()),
                AMQPValue::Double(double) => section.fixed(DOUBLE, &double.to_be_bytes()),
                AMQPValue::Boolean(flag) => section.fixed(if *flag { TRUE } else { FALSE }, &[]),
                AMQPValue::Void => section.fixed(NULL, &[]),
                _ => {
                    let name = clipped(name.as_str(), 64);
                    return Err(format!(
                        "headers: {name:?} is an array or an object, which a stream cannot carry; send it as a string"
                    ));
                }
            };
        }
        section.end();
    }
    output.extend([0, 0x53, DATA]);
    variable(output, BINARY, &message.body);
    Ok(())
}

/// A described list or map, whose size and count are filled in at its end.
struct Section<'a> {
    output: &'a mut Vec<u8>,
    head: usize,
    count: u32,
}

impl<'a> Section<'a> {
    fn begin(output: &'a mut Vec<u8>, descriptor: u8, kind: u8) -> Self {
        output.extend([0, 0x53, descriptor, kind, 0, 0, 0, 0, 0, 0, 0, 0]);
        Self { head: output.len() - 8, output, count: 0 }
    }

    fn fixed(&mut self, kind: u8, bytes: &[u8]) -> &mut Self {
        self.output.push(kind);
        self.output.extend_from_slice(bytes);
        self.count += 1;
        self
    }

    fn variable(&mut self, kind: u8, bytes: &[u8]) -> &mut Self {
        variable(self.output, kind, bytes);
        self.count += 1;
        self
    }

    fn optional(&mut self, kind: u8, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.variable(kind, text.as_bytes()),
            None => self.fixed(NULL, &[]),
        }
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.variable(STRING, text.as_bytes())
    }

    fn symbol(&mut self, text: &str) -> &mut Self {
        self.variable(SYMBOL, text.as_bytes())
    }

    fn end(self) {
        let size = (self.output.len() - self.head - 4) as u32;
        self.output[self.head..self.head + 4].copy_from_slice(&size.to_be_bytes());
        self.output[self.head + 4..self.head + 8].copy_from_slice(&self.count.to_be_bytes());
    }
}

fn variable(output: &mut Vec<u8>, kind: u8, bytes: &[u8]) {
    match u8::try_from(bytes.len()) {
        Ok(size) => output.extend([kind, size]),
        Err(_) => output.extend([kind + WIDE].into_iter().chain((bytes.len() as u32).to_be_bytes())),
    }
    output.extend_from_slice(bytes);
}
