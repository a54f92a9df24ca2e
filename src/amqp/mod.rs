//! Connects to RabbitMQ, encodes and publishes rows, tells whose fault each failure is, and consumes.

mod connection;
mod consume;
mod definitions;
mod headers;
pub mod publish;
mod token;
mod topology;

pub use self::{
    connection::Connection,
    consume::{Consumer, Incoming},
    definitions::Definitions,
    publish::{
        News, Publisher,
        encode::{APP_ID_PREFIX, DEFAULT_FRAME_MAX, PERSISTENT, encode, headers_of, key_header},
        fairness::Cap,
        link::Link,
    },
    token::next_token,
    topology::{Inspection, declare_topology, exchange_exists, inspect, is_stream},
};
