//! The metrics by exchange. Rows name the exchanges, so only so many get a label of their own.

use std::sync::{Mutex, PoisonError};

use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry};
use rustc_hash::FxHashMap;

use super::metrics::register;
use crate::message::{DEFAULT_EXCHANGE_NAME, clipped};

const MAX_LABELS: usize = 100;
/// Mistyped names must leave room for those that work.
const MAX_UNPROVEN_LABELS: usize = 50;
const OTHERS: &str = "(other)";

struct Series {
    label: String,
    published: IntCounter,
    failures: IntCounter,
}

pub struct Exchanges {
    published: IntCounterVec,
    failures: IntCounterVec,
    waiting: IntGaugeVec,
    series: Mutex<FxHashMap<String, Series>>,
}

impl Exchanges {
    pub fn new(registry: &Registry) -> Self {
        let counter = |name, help| register(registry, IntCounterVec::new(Opts::new(name, help), &["exchange"]));
        let waiting = Opts::new("outbox_exchange_waiting", "Pending, retrying and held rows, by exchange");
        Self {
            published: counter("outbox_exchange_published_total", "Rows acked and not returned, by exchange"),
            failures: counter("outbox_exchange_failures_total", "Publishes that failed, by exchange"),
            waiting: register(registry, IntGaugeVec::new(waiting, &["exchange"])),
            series: Mutex::default(),
        }
    }

    pub fn published(&self, exchange: &str) {
        self.with_series(exchange, MAX_LABELS, |series| series.published.inc());
    }

    pub fn failed(&self, exchange: &str) {
        self.with_series(exchange, MAX_UNPROVEN_LABELS, |series| series.failures.inc());
    }

    /// `None` on a replica that does not count.
    pub fn set_waiting(&self, waiting: Option<&[(String, u64)]>) {
        let Some(waiting) = waiting else { return self.waiting.reset() };
        let mut by_label = FxHashMap::<String, u64>::default();
        for (exchange, rows) in waiting {
            self.with_series(exchange, MAX_UNPROVEN_LABELS, |series| {
                *by_label.entry(series.label.clone()).or_default() += rows;
            });
        }
        for Series { label, .. } in self.series.lock().unwrap_or_else(PoisonError::into_inner).values() {
            self.waiting.with_label_values(&[label]).set(by_label.get(label).copied().unwrap_or(0) as i64);
        }
    }

    fn with_series(&self, exchange: &str, max_labels: usize, update: impl FnOnce(&Series)) {
        let mut all = self.series.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(series) = all.get(exchange) {
            return update(series);
        }
        let exchange = if all.len() < max_labels { exchange } else { OTHERS };
        update(all.entry(exchange.to_owned()).or_insert_with(|| {
            let label = label_of(exchange);
            let [published, failures] =
                [&self.published, &self.failures].map(|counter| counter.with_label_values(&[&label]));
            Series { label, published, failures }
        }));
    }
}

/// Prometheus takes an empty label for none.
pub fn label_of(exchange: &str) -> String {
    if exchange.is_empty() { DEFAULT_EXCHANGE_NAME.into() } else { clipped(exchange, 255) }
}
