//! The bounds and times that the machines work to.

use super::Backoff;
use crate::{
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
    pub fn new(settings: &Settings, until_empty: bool, keys_are_indexed: bool) -> Self {
        let (relay, retry) = (&settings.relay, &settings.retry);
        let part = relay.max_unconfirmed / settings.brokers.len();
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
            keys_are_indexed,
            page_rows: part.clamp(256, 4096),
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
