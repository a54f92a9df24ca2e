//! The bounds and times that the machines work to.

use crate::{
    backoff::Backoff,
    config::Settings,
    message::{Micros, SECOND, micros},
};

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Each has an equal part of the window.
    pub brokers: usize,
    pub window_rows: usize,
    pub window_bytes: usize,
    pub pipelined: bool,
    pub backoff: Backoff,
    pub max_attempts: u32,
    /// For streams.
    pub confirm_timeout: Micros,
    pub poll_interval: Micros,
    pub sweep_interval: Micros,
    pub shutdown_timeout: Micros,
    pub until_empty: bool,
    /// A watcher looks out for it. It is told of notes, so it need not poll for them.
    pub can_rest: bool,
    /// It shares the memory and the listener.
    pub is_one_of_many: bool,
    /// Whether one key's rows can be read without walking past all the others.
    pub keys_are_indexed: bool,

    // No setting changes these. The simulation makes them tiny, to reach every edge.
    pub(super) page_rows: usize,
    pub(super) read_ahead_rows: usize,
    pub(super) lane_rows: usize,
    pub(super) lane_bytes: usize,
    pub(super) parked_keys: usize,
    pub(super) timers: usize,
    pub(super) timer_horizon: Micros,
    pub(super) shut_destinations: usize,
    pub(super) waiting_lanes: usize,
}

impl Policy {
    pub fn new(settings: &Settings, until_empty: bool, keys_are_indexed: bool, can_rest: bool) -> Self {
        let (relay, retry) = (&settings.relay, &settings.retry);
        // Several may be reading at once, and none gets more than half of a link's window.
        let part = relay.max_unconfirmed / settings.brokers.len() / if settings.is_one_of_many { 4 } else { 1 };
        Self {
            brokers: settings.brokers.len(),
            window_rows: relay.max_unconfirmed,
            window_bytes: relay.max_unconfirmed_bytes,
            pipelined: relay.pipelined,
            backoff: Backoff { initial: micros(retry.initial_backoff), max: micros(retry.max_backoff) },
            max_attempts: retry.max_attempts,
            confirm_timeout: micros(settings.main_broker().confirm_timeout),
            poll_interval: micros(relay.poll_interval),
            sweep_interval: micros(relay.sweep_interval),
            shutdown_timeout: micros(relay.shutdown_timeout),
            until_empty,
            can_rest,
            is_one_of_many: settings.is_one_of_many,
            keys_are_indexed,
            page_rows: if settings.is_one_of_many { 2 * part } else { part }.clamp(256, 4096),
            read_ahead_rows: 2 * part.max(256),
            // A pipelined key drains as fast as the scan feeds it, so it never needs to fall behind.
            lane_rows: if relay.pipelined { usize::MAX } else { 32 },
            lane_bytes: if relay.pipelined { usize::MAX } else { relay.max_unconfirmed_bytes.div_ceil(8) },
            parked_keys: 1_500_000,
            timers: 131_072,
            timer_horizon: 600 * SECOND,
            shut_destinations: 32_768,
            waiting_lanes: 200_000,
        }
    }

    pub fn rows_a_broker(&self) -> usize {
        self.window_rows / self.brokers
    }

    pub fn bytes_a_broker(&self) -> usize {
        self.window_bytes / self.brokers
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.window_bytes / 4
    }
}
