//! Connects to RabbitMQ, encodes and publishes rows, tells whose fault each failure is, and consumes.

pub mod blame;
mod confirms;
mod connection;
mod consumer;
mod decode;
mod definitions;
mod encode;
mod fairness;
mod headers;
mod link;
mod matcher;
mod publisher;
mod token;
mod topology;

pub use self::{
    connection::Connection,
    consumer::{Consumer, Incoming},
    definitions::Definitions,
    encode::{APP_ID_PREFIX, DEFAULT_FRAME_MAX, encode, headers_of, key_header},
    fairness::Cap,
    link::Link,
    publisher::{News, Publisher},
    token::next_token,
    topology::{Inspection, declare_topology, exchange_exists, inspect, is_stream},
};
