//! The metrics by exchange. Rows name the exchanges, so only so many get a label of their own.

use std::sync::{Mutex, PoisonError};

use prometheus::{IntCounter, IntCounterVec, Opts, Registry};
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
    series: Mutex<FxHashMap<String, Series>>,
}

impl Exchanges {
    pub fn new(registry: &Registry) -> Self {
        let counter = |name, help| register(registry, IntCounterVec::new(Opts::new(name, help), &["exchange"]));
        Self {
            published: counter("outbox_exchange_published_total", "Rows acked and not returned, by exchange"),
            failures: counter("outbox_exchange_failures_total", "Publishes that failed, by exchange"),
            series: Mutex::default(),
        }
    }

    pub fn published(&self, exchange: &str) {
        self.with_series(exchange, MAX_LABELS, |series| series.published.inc());
    }

    pub fn failed(&self, exchange: &str) {
        self.with_series(exchange, MAX_UNPROVEN_LABELS, |series| series.failures.inc());
    }

    /// Adds up rows by their exchanges' labels. Each label that is in use gets a sum.
    pub fn by_label<'a>(&self, rows: impl Iterator<Item = &'a (String, u64)>) -> FxHashMap<String, u64> {
        let mut sums = FxHashMap::<String, u64>::default();
        for (exchange, rows) in rows {
            self.with_series(exchange, MAX_UNPROVEN_LABELS, |series| {
                *sums.entry(series.label.clone()).or_default() += rows
            });
        }
        for Series { label, .. } in self.series.lock().unwrap_or_else(PoisonError::into_inner).values() {
            sums.entry(label.clone()).or_default();
        }
        sums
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
