//! What is known of each queue's intake. The settings name the queues, so their labels are bounded.

use std::{collections::BTreeMap, sync::Arc};

use prometheus::{GaugeVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

use super::{Telemetry, metrics::register, reporters::note_error};
use crate::postgres::QueueReport;

/// A job of an intake that can be failing. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InboxJob {
    Leasing,
    Storing,
    Consuming,
    Counting,
    Waking,
    Tidying,
}

#[derive(Default)]
pub struct QueueBoard {
    pub is_owner: bool,
    pub is_taking: bool,
    /// Only the owner counts the rows.
    pub survey: Option<QueueReport>,
    errors: BTreeMap<InboxJob, String>,
    hindrance: Option<String>,
}

impl QueueBoard {
    pub fn problem(&self) -> Option<String> {
        self.errors.values().next().or(self.hindrance.as_ref()).cloned()
    }
}

pub struct InboxMetrics {
    received: IntCounterVec,
    copies: IntCounterVec,
    messages: IntGaugeVec,
    oldest_age: GaugeVec,
    taking: IntGaugeVec,
    paused: IntGaugeVec,
    pub pruned: IntCounter,
    pub is_alone: IntGauge,
}

impl InboxMetrics {
    pub fn new(registry: &Registry) -> Self {
        let counter = |name, help| register(registry, IntCounterVec::new(Opts::new(name, help), &["queue"]));
        let gauge = |name, help, labels: &[&str]| register(registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let oldest = Opts::new(
            "outbox_inbox_oldest_age_seconds",
            "How long ago the oldest pending or retrying row was received",
        );
        Self {
            received: counter("outbox_inbox_received_total", "Messages stored in the inbox"),
            copies: counter("outbox_inbox_copies_total", "Messages that the inbox had already"),
            messages: gauge("outbox_inbox_messages", "Unprocessed rows by state", &["queue", "state"]),
            oldest_age: register(registry, GaugeVec::new(oldest, &["queue"])),
            taking: gauge(
                "outbox_inbox_taking",
                "1 while this replica consumes the queue and can store its messages",
                &["queue"],
            ),
            paused: gauge("outbox_inbox_paused", "1 while the queue's intake is paused", &["queue"]),
            pruned: register(
                registry,
                IntCounter::new("outbox_inbox_pruned_total", "Processed rows deleted by retention"),
            ),
            is_alone: register(registry, IntGauge::new("outbox_inbox_only", "1 if this process runs no outbox")),
        }
    }
}

pub struct QueueReporter {
    /// As logs and metrics name it.
    pub queue: String,
    pub telemetry: Arc<Telemetry>,
}

impl Telemetry {
    pub fn add_queue(self: &Arc<Self>, queue: String) -> QueueReporter {
        QueueReporter { queue, telemetry: self.clone() }
    }
}

impl QueueReporter {
    pub fn report<T>(&self, job: InboxJob, result: anyhow::Result<T>) -> Option<T> {
        let (queue, mut board) = (&self.queue, self.telemetry.board());
        let error = note_error(&mut board.inbox.entry(queue.clone()).or_default().errors, job, &result);
        if let Some(error) = error.filter(|error| board.throttle.admits(error)) {
            tracing::error!(queue, ?job, error, "the intake is failing; it keeps trying");
        }
        result.ok()
    }

    pub fn problem(&self) -> Option<String> {
        let board = self.telemetry.board();
        board.inbox.get(&self.queue).filter(|known| !known.errors.contains_key(&InboxJob::Leasing))?.problem()
    }

    pub fn stored(&self, rows: u64, copies: u64) {
        let metrics = &self.telemetry.metrics.inbox;
        metrics.received.with_label_values(&[&self.queue]).inc_by(rows);
        metrics.copies.with_label_values(&[&self.queue]).inc_by(copies);
    }

    /// `hindrance` is why the owner does not take the queue, though nothing fails.
    pub fn intake(&self, is_owner: bool, is_taking: bool, hindrance: Option<String>) {
        let (queue, mut board, metrics) = (&*self.queue, self.telemetry.board(), &self.telemetry.metrics.inbox);
        let is_news = board.inbox.get(queue).is_none_or(|known| known.hindrance != hindrance);
        if let Some(hindrance) = hindrance.as_ref().filter(|hindrance| is_news && board.throttle.admits(hindrance)) {
            tracing::warn!(queue, "{hindrance}");
        }
        let known = board.inbox.entry(queue.into()).or_default();
        (known.is_owner, known.is_taking, known.hindrance) = (is_owner, is_taking, hindrance);
        if !is_owner {
            known.errors.retain(|&job, _| job == InboxJob::Leasing);
            for (state, _) in known.survey.take().iter().flat_map(QueueReport::by_state) {
                let _ = metrics.messages.remove_label_values(&[queue, state]);
                let _ =
                    metrics.oldest_age.remove_label_values(&[queue]).and(metrics.paused.remove_label_values(&[queue]));
            }
        }
        self.stored(0, 0);
        metrics
            .taking
            .with_label_values(&[queue])
            .set((is_taking && !known.errors.contains_key(&InboxJob::Storing)).into());
    }

    pub fn surveyed(&self, report: QueueReport) {
        let (queue, metrics) = (&*self.queue, &self.telemetry.metrics.inbox);
        for (state, rows) in report.by_state() {
            metrics.messages.with_label_values(&[queue, state]).set(rows as i64);
        }
        metrics.oldest_age.with_label_values(&[queue]).set(report.oldest_age_seconds.unwrap_or(0.0));
        metrics.paused.with_label_values(&[queue]).set(report.is_paused.into());
        self.telemetry.board().inbox.entry(queue.into()).or_default().survey = Some(report);
    }
}
