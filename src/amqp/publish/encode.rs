//! A row's fields as AMQP properties. Whatever the broker would close a channel or the connection
//! over, and that can be seen from here, is refused here.

use std::borrow::Cow;

use lapin::{
    BasicProperties,
    protocol::basic::gen_properties,
    types::{AMQPValue, FieldTable, ShortString},
};
use serde_json::{Value, json};

use crate::{
    amqp::headers,
    config,
    message::{Message, PublishId, Row, Sender},
};

pub const DEFAULT_FRAME_MAX: usize = 131_072;
/// `app_id` names the row inside a returned message. No column sets it, so no row can forge it.
pub const APP_ID_PREFIX: &str = "outbox-relay:";
pub const PERSISTENT: u8 = 2;
/// The frame's own 8 bytes, then the class, the weight and the body's size.
const HEADER_FRAME_OVERHEAD: usize = 20;

pub struct Envelope {
    pub(super) exchange: ShortString,
    pub(super) routing_key: ShortString,
    pub(super) mandatory: bool,
    pub(super) properties: BasicProperties,
}

/// The error names the field at fault.
pub fn encode(row: &Row, sender: Sender, broker: &config::Broker, frame_max: usize) -> Result<Envelope, String> {
    row.check()?;
    let message = &row.message;
    let app_id = match sender {
        0 => format!("{APP_ID_PREFIX}{}", row.ticket.id),
        _ => format!("{APP_ID_PREFIX}{}:{sender}", row.ticket.id),
    };
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_app_id(app_id.into())
        .with_message_id(message.message_id.as_str().into());

    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(Option<&str>, Setter); 5] = [
        (message.content_type_to_send(), BasicProperties::with_content_type),
        (message.content_encoding.as_deref(), BasicProperties::with_content_encoding),
        (message.message_type.as_deref(), BasicProperties::with_type),
        (message.correlation_id.as_deref(), BasicProperties::with_correlation_id),
        (message.reply_to.as_deref(), BasicProperties::with_reply_to),
    ];
    for (text, set) in texts {
        if let Some(text) = text {
            properties = set(properties, text.into());
        }
    }
    if let Some(priority) = message.priority {
        properties = properties.with_priority(priority as u8);
    }
    if let Some(ttl_ms) = message.ttl_ms {
        properties = properties.with_expiration(ttl_ms.to_string().into());
    }
    if let Some(seconds) = message.creation_time().and_then(|time| u64::try_from(time.as_second()).ok()) {
        properties = properties.with_timestamp(seconds);
    }
    let mut headers = headers_of(message, broker)?;
    let may_be_large = headers.is_some();
    if let Some(key) = key_header(message, broker, headers.as_ref()) {
        headers
            .get_or_insert_default()
            .insert(broker.key_header.as_str().into(), AMQPValue::LongString(key.as_bytes().into()));
    }
    if let Some(headers) = headers {
        properties = properties.with_headers(headers);
    }
    if may_be_large {
        check_fits_frame(&properties, frame_max)?;
    }
    Ok(Envelope {
        exchange: message.exchange.as_str().into(),
        routing_key: message.routing_key.as_str().into(),
        mandatory: !broker.non_mandatory_exchanges.contains(&message.exchange),
        properties,
    })
}

pub(super) fn publish_id_in(properties: &BasicProperties) -> Option<PublishId> {
    let numbers = properties.app_id().as_ref()?.as_str().strip_prefix(APP_ID_PREFIX)?;
    let (row, sender) = numbers.split_once(':').unwrap_or((numbers, "0"));
    Some(PublishId { sender: sender.parse().ok()?, row: row.parse().ok()? })
}

impl Envelope {
    /// Everything but the body, for people to read.
    pub fn to_json(&self) -> Value {
        let properties = &self.properties;
        let mut json = json!({
            "exchange": self.exchange,
            "routing_key": self.routing_key,
            "mandatory": self.mandatory,
            "message_id": properties.message_id(),
            "app_id": properties.app_id(),
            "content_type": properties.content_type(),
            "content_encoding": properties.content_encoding(),
            "type": properties.kind(),
            "correlation_id": properties.correlation_id(),
            "reply_to": properties.reply_to(),
            "priority": properties.priority(),
            "expiration": properties.expiration(),
            "timestamp": properties.timestamp(),
            "headers": properties.headers().as_ref().map(headers::to_json),
        });
        if let Value::Object(fields) = &mut json {
            fields.retain(|_, value| !value.is_null());
        }
        json
    }
}

/// The value for `broker.key_header`, unless the row has a header of that name.
pub fn key_header<'a>(
    message: &'a Message,
    broker: &config::Broker,
    headers: Option<&FieldTable>,
) -> Option<Cow<'a, str>> {
    let name = broker.key_header.as_str();
    message.key_to_send().filter(|_| !name.is_empty() && !headers.is_some_and(|headers| headers.contains_key(name)))
}

/// The row's own, and those that the relay adds but for the key's.
pub fn headers_of(message: &Message, broker: &config::Broker) -> Result<Option<FieldTable>, String> {
    let parsed = message.headers.as_deref().map_or(Ok(None), headers::from_json);
    let mut headers = parsed.map_err(|problem| format!("headers: {problem}"))?;
    for name in ["CC", "BCC"] {
        let value = headers.as_ref().and_then(|headers| headers.inner().get(name));
        if value.is_some_and(|value| value.as_array().is_none()) {
            return Err(format!("headers: {name} must be an array of routing keys"));
        }
    }
    let mut routing_key = &message.routing_key;
    if let Some([exchange, original_key]) = message.original.as_deref() {
        // On the default exchange, CC and BCC would name further queues.
        let mut kept = headers.map(|headers| headers.inner().clone()).unwrap_or_default();
        kept.retain(|name, _| !["CC", "BCC"].contains(&name.as_str()));
        let original = [("x-original-exchange", exchange), ("x-original-routing-key", original_key)];
        kept.extend(original.map(|(name, text)| (name.into(), AMQPValue::LongString(text.as_str().into()))));
        (headers, routing_key) = (Some(kept.into()), original_key);
    }
    if let Some(cloudevents) = &broker.cloudevents {
        let headers = headers.get_or_insert_default();
        let attributes = [
            ("specversion", Some("1.0".to_owned())),
            ("id", Some(message.message_id.clone())),
            ("source", Some(cloudevents.source.clone())),
            ("type", Some(message.message_type.clone().unwrap_or_else(|| routing_key.clone()))),
            ("time", message.creation_time().map(|time| time.to_string())),
        ];
        for (attribute, value) in attributes {
            let name = ShortString::try_new(format!("{}{attribute}", cloudevents.prefix))
                .map_err(|_| "cloudevents.prefix: longer than the 255 bytes that AMQP allows")?;
            if let Some(value) = value.filter(|_| !headers.contains_key(name.as_str())) {
                headers.insert(name, AMQPValue::LongString(value.into()));
            }
        }
    }
    Ok(headers)
}

/// Properties cannot be split across frames, and one that is too large fails the connection.
fn check_fits_frame(properties: &BasicProperties, frame_max: usize) -> Result<(), String> {
    let encoded = gen_properties(properties)(Vec::new().into()).map_err(|_| "headers: cannot be encoded as AMQP")?;
    let bytes = encoded.write.len() + HEADER_FRAME_OVERHEAD;
    if bytes > frame_max {
        return Err(format!("headers: with the properties they take {bytes} bytes, and frame_max is {frame_max}"));
    }
    Ok(())
}
