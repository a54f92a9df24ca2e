//! Metrics, logs, traces, and the state that the probes and the status page report.

mod board;
mod exchanges;
mod gauges;
mod inbox;
pub mod logs;
mod metrics;
mod reporters;
mod throttle;
pub mod traces;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use self::{board::Sample, metrics::Metrics, throttle::Throttle};
pub use self::{
    board::{Board, DatabaseId, Duty, Job, LinkId, OutboxBoard, ReplicaReport},
    inbox::{InboxJob, QueueBoard, QueueReporter},
    reporters::{DatabaseReporter, LinkReporter, Reporter},
};

const HISTORY_SAMPLES: usize = 300;
const LIVENESS_LIMIT: Duration = Duration::from_secs(30);

pub struct Telemetry {
    pub metrics: Metrics,
    board: Mutex<Board>,
    started_at: Instant,
}

impl Telemetry {
    pub fn new(max_unconfirmed: usize) -> Self {
        Self { metrics: Metrics::new(max_unconfirmed), board: Mutex::default(), started_at: Instant::now() }
    }

    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether to log something that may happen again and again.
    pub fn should_log(&self, event: &str) -> bool {
        self.board().throttle.admits(event)
    }

    pub fn log_refusals(&self, refusals: &[String]) {
        for error in refusals.iter().filter(|refusal| self.should_log(refusal)) {
            tracing::error!(error, "the broker refused a declaration from [topology]");
        }
    }

    fn traced(&self, error: Option<String>) {
        let Some(error) = error else { return drop(self.board().errors.remove(&Job::Tracing)) };
        if self.should_log(&error) {
            tracing::error!(job = ?Job::Tracing, error, "failing; the relay keeps trying");
        }
        self.board().errors.insert(Job::Tracing, error);
    }

    /// Called once a second by the main loop, which shows that it is alive.
    pub fn tick(&self, peak_unconfirmed: usize) {
        self.metrics.dropped_log_lines.inc_by(logs::dropped_lines() as u64 - self.metrics.dropped_log_lines.get());
        let mut board = self.board();
        let sample = Sample {
            published_total: self.metrics.published.get(),
            unpublished: board.counts().map(|counts| counts.pending + counts.retrying + counts.held + counts.dead),
            oldest_age_seconds: board.oldest_age_seconds(),
            unconfirmed: peak_unconfirmed,
            uptime_seconds: self.started_at.elapsed().as_secs_f64(),
        };
        if board.history.len() == HISTORY_SAMPLES {
            board.history.pop_front();
        }
        board.history.push_back(sample);
        board.throttle.log_counts();
    }

    pub fn is_alive(&self) -> bool {
        let ticked_at = self.board().history.back().map_or(0.0, |sample| sample.uptime_seconds);
        self.started_at.elapsed().as_secs_f64() < ticked_at + LIVENESS_LIMIT.as_secs_f64()
    }

    pub fn metrics_text(&self) -> String {
        let gauges = gauges::of(&self.board(), &self.metrics.exchanges);
        self.metrics.text(gauges)
    }
}
