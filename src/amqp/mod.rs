//! Connects to RabbitMQ, encodes and publishes rows, and tells whose fault each failure is.

pub mod blame;
mod confirms;
mod connection;
mod definitions;
mod encode;
mod headers;
mod link;
mod matcher;
mod publisher;
mod token;
mod topology;

pub use self::{
    connection::Connection,
    definitions::Definitions,
    encode::{APP_ID_PREFIX, DEFAULT_FRAME_MAX, encode, headers_of},
    link::Link,
    publisher::{Notice, Publisher},
    topology::{Inspection, exchange_exists, inspect, is_stream},
};
