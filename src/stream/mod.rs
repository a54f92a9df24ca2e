//! RabbitMQ's stream protocol: finding a stream's leader, encoding rows, and publishing them.

mod connection;
mod encode;
mod link;
mod locate;

pub use self::{
    encode::encode,
    link::{check_writable, serve},
    locate::look,
};
