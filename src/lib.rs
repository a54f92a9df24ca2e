//! Moves rows from a Postgres outbox table to RabbitMQ. See docs/architecture.md.
//!
//! The library exists for the `outbox-relay` binary and has no stable API.

mod amqp;
mod backoff;
pub mod cli;
pub mod config;
mod http;
mod inbox;
mod message;
mod outbox;
mod pattern;
mod postgres;
mod relay;
mod rota;
mod socket;
mod stream;
mod telemetry;
