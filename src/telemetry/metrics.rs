//! The metrics that count events. No label here takes its value from a row.

use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder, core::Collector,
};

use super::{exchanges::Exchanges, inbox::InboxMetrics};
use crate::message::Reason;

const CONFIRM_BUCKETS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];
const LAG_BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0, 1800.0, 86400.0];

pub struct Metrics {
    registry: Registry,
    pub published: IntCounter,
    pub failures: IntCounterVec,
    pub pruned: IntCounter,
    pub connections: IntCounter,
    pub unconfirmed: IntGauge,
    pub unconfirmed_limit: IntGauge,
    pub confirm_duration: Histogram,
    pub delivery_lag: Histogram,
    pub dropped_log_lines: IntCounter,
    pub replayed: IntCounter,
    pub stream_doubts: IntCounter,
    pub inbox: InboxMetrics,
    pub exchanges: Exchanges,
}

impl Metrics {
    pub fn new(max_unconfirmed: usize) -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))
            .expect("the registry is empty");
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let histogram = |name, help, buckets: &[f64]| {
            register(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into())))
        };
        let failures = Opts::new("outbox_publish_failures_total", "Publishes that failed, by reason");
        let metrics = Self {
            published: counter("outbox_published_total", "Rows acked by the broker and not returned"),
            failures: register(&registry, IntCounterVec::new(failures, &["reason"])),
            pruned: counter("outbox_pruned_total", "Published rows deleted by retention"),
            connections: counter("outbox_broker_connections_total", "Connections opened to the broker"),
            unconfirmed: gauge("outbox_unconfirmed", "Publishes that await their confirm"),
            unconfirmed_limit: gauge("outbox_unconfirmed_limit", "The setting relay.max_unconfirmed"),
            confirm_duration: histogram("outbox_confirm_duration_seconds", "From publish to confirm", &CONFIRM_BUCKETS),
            delivery_lag: histogram("outbox_delivery_lag_seconds", "From a row being due to its confirm", &LAG_BUCKETS),
            dropped_log_lines: counter("outbox_log_lines_dropped_total", "Log lines that nobody read in time"),
            replayed: counter("outbox_replayed_total", "Published rows that a replay has sent again"),
            stream_doubts: counter(
                "outbox_stream_doubts_total",
                "Times that a stream may not have got each row exactly once",
            ),
            inbox: InboxMetrics::new(&registry),
            exchanges: Exchanges::new(&registry),
            registry,
        };
        metrics.unconfirmed_limit.set(max_unconfirmed as i64);
        for reason in Reason::ALL {
            metrics.failures.with_label_values(&[reason.name()]);
        }
        metrics
    }

    pub fn text(&self, gauges: Registry) -> String {
        TextEncoder::new()
            .encode_to_string(&[self.registry.gather(), gauges.gather()].concat())
            .expect("metrics encode")
    }
}

pub fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("the metric is well formed");
    registry.register(Box::new(metric.clone())).expect("the name is unique");
    metric
}
