//! Metrics, logs, traces, and the state that the probes and the status page report.

pub mod logs;
mod metrics;
mod throttle;
pub mod traces;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use serde::Serialize;

pub use self::{metrics::Metrics, throttle::Throttle};
use crate::{
    message::Reason,
    pipeline::share::{self, Replica},
    postgres::Survey,
};

const HISTORY_SAMPLES: usize = 300;
const LIVENESS_LIMIT: Duration = Duration::from_secs(30);

/// A job of the relay that can be failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Broker,
    Database,
    Reading,
    Marking,
    Listening,
    Counting,
    Sweeping,
    Pruning,
    Tracing,
}

#[derive(Serialize)]
pub struct Sample {
    pub published_total: u64,
    pub unpublished: Option<u64>,
    pub oldest_age_seconds: f64,
    pub unconfirmed: usize,
    pub uptime_seconds: f64,
}

#[derive(Serialize)]
pub struct ReplicaReport {
    pub name: String,
    pub has_broker: bool,
    pub partitions: Vec<u32>,
}

impl ReplicaReport {
    pub fn of_all(roster: &[Replica]) -> Vec<Self> {
        let report = |replica: &Replica| Self {
            name: replica.name.clone(),
            has_broker: replica.ready,
            partitions: share::partitions_of(roster, replica.slots),
        };
        roster.iter().map(report).collect()
    }
}

pub struct Board {
    /// The last error of each job that is failing.
    pub errors: BTreeMap<Job, String>,
    pub broker_address: Option<String>,
    pub blocked_reason: Option<String>,
    pub wakeups: Option<&'static str>,
    pub replicas: Vec<ReplicaReport>,
    /// Only a replica that has partitions counts the rows.
    pub survey: Option<Survey>,
    pub history: VecDeque<Sample>,
    last_tick: Instant,
    throttle: Throttle,
}

pub struct Telemetry {
    pub metrics: Metrics,
    board: Mutex<Board>,
}

impl Telemetry {
    pub fn new(max_unconfirmed: usize) -> Self {
        let board = Board {
            errors: [Job::Broker, Job::Database].map(|job| (job, "connecting".to_owned())).into(),
            broker_address: None,
            blocked_reason: None,
            wakeups: None,
            replicas: Vec::new(),
            survey: None,
            history: VecDeque::new(),
            last_tick: Instant::now(),
            throttle: Throttle::default(),
        };
        Self { metrics: Metrics::new(max_unconfirmed), board: Mutex::new(board) }
    }

    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs the error the first time, and counts it after that.
    pub fn failing(&self, job: Job, error: &anyhow::Error) {
        let error = format!("{error:#}");
        let mut board = self.board();
        // These jobs wait for the same server, so they would only repeat its error.
        let is_echo = job > Job::Database && job != Job::Tracing && board.errors.contains_key(&Job::Database);
        if !is_echo && board.throttle.admits(&error) {
            tracing::error!(?job, error, "failing; the relay keeps trying");
        }
        board.errors.insert(job, error);
        self.update_link_gauges(&board);
    }

    /// Returns whether the job had been failing.
    pub fn working(&self, job: Job) -> bool {
        let mut board = self.board();
        let was_failing = board.errors.remove(&job).is_some();
        self.update_link_gauges(&board);
        was_failing
    }

    /// Whether to log something that may happen again and again.
    pub fn should_log(&self, event: &str) -> bool {
        self.board().throttle.admits(event)
    }

    pub fn row_failed(&self, row: &crate::message::Row, reason: Reason, error: &str, is_dead: bool) {
        self.metrics.failures.with_label_values(&[reason.name()]).inc();
        let state = if is_dead { "dead" } else { "retrying" };
        if self.should_log(&format!("a row is {state}: {reason}")) {
            let [exchange, routing_key] =
                [&row.message.exchange, &row.message.routing_key].map(|text| crate::message::clipped(text, 255));
            tracing::warn!(id = row.id, state, %reason, exchange, routing_key, error, "a row failed; see `outbox-relay failed list`");
        }
    }

    pub fn surveyed(&self, survey: Option<Survey>) {
        match &survey {
            Some(survey) => {
                for (state, count) in survey.counts.by_state() {
                    self.metrics.messages.with_label_values(&[state]).set(count as i64);
                }
            }
            None => self.metrics.messages.reset(),
        }
        self.board().survey = survey;
    }

    /// Called once a second by the main loop, which shows that it is alive.
    pub fn tick(&self, uptime: Duration, peak_unconfirmed: usize, oldest_in_memory: Option<Duration>) {
        let mut board = self.board();
        let survey = board.survey.as_ref();
        let surveyed_age = survey.and_then(|survey| survey.oldest_age_seconds).unwrap_or(0.0);
        let sample = Sample {
            published_total: self.metrics.published.get(),
            unpublished: survey
                .map(|Survey { counts, .. }| counts.pending + counts.retrying + counts.held + counts.dead),
            oldest_age_seconds: surveyed_age.max(oldest_in_memory.unwrap_or_default().as_secs_f64()),
            unconfirmed: peak_unconfirmed,
            uptime_seconds: uptime.as_secs_f64(),
        };
        self.metrics.oldest_pending_age.set(sample.oldest_age_seconds);
        if board.history.len() == HISTORY_SAMPLES {
            board.history.pop_front();
        }
        board.history.push_back(sample);
        board.last_tick = Instant::now();
        board.throttle.log_counts();
    }

    pub fn is_alive(&self) -> bool {
        self.board().last_tick.elapsed() < LIVENESS_LIMIT
    }

    pub fn is_ready(&self) -> bool {
        self.metrics.broker_up.get() == 1 && self.metrics.database_up.get() == 1
    }

    fn update_link_gauges(&self, board: &Board) {
        let all_work = |jobs: &[Job]| i64::from(!jobs.iter().any(|job| board.errors.contains_key(job)));
        self.metrics.broker_up.set(all_work(&[Job::Broker]));
        self.metrics.database_up.set(all_work(&[Job::Database, Job::Reading, Job::Marking]));
    }
}
