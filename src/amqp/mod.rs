//! Connects to RabbitMQ, encodes and publishes rows, and matches confirms and returns to them.

mod confirms;
mod connection;
mod encode;
mod headers;
mod link;
mod topology;

pub use self::{
    confirms::Answer,
    connection::Connection,
    encode::{DEFAULT_FRAME_MAX, encode},
    link::{Link, LinkEvent},
    topology::exchange_exists,
};
