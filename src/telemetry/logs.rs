//! Logs go to standard error.

use std::io::IsTerminal;

use tracing_subscriber::{Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::config;

pub fn init(log: &config::Log) {
    let is_terminal = std::io::stderr().is_terminal();
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = if log.json.unwrap_or(!is_terminal) {
        layer.json().flatten_event(true).boxed()
    } else {
        layer.with_ansi(is_terminal).boxed()
    };
    // The libraries stay silent at every level: they log frames, statements and passwords.
    tracing_subscriber::registry().with(Targets::new().with_target("outbox_relay", log.level)).with(layer).init();
}
