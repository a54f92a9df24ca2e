//! Metrics, logs, traces, and the state that the probes and the status page report.

mod exchanges;
mod inbox;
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

pub use self::{
    inbox::{InboxJob, QueueBoard},
    metrics::Metrics,
    throttle::Throttle,
};
use crate::{
    message::{Failure, Reason, Row, RowId, Shut, clipped},
    outbox::{
        Orders, Pause,
        share::{self, Replica},
        streams::Doubt,
    },
    postgres::Survey,
};

const HISTORY_SAMPLES: usize = 300;
const STANDSTILL_SAMPLES: usize = 5;
const SHOWN_DESTINATIONS: usize = 20;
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
    Checking,
    Pruning,
    Replaying,
    Streams,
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
    pub is_blocked: bool,
    /// Why it cannot publish.
    pub problem: Option<String>,
    pub partitions: Vec<u32>,
}

impl ReplicaReport {
    pub fn of_all(roster: &[Replica]) -> Vec<Self> {
        let report = |replica: &Replica| Self {
            name: replica.name.clone(),
            has_broker: replica.report.has_broker.unwrap_or(replica.ready),
            is_blocked: replica.report.is_blocked,
            problem: replica.report.problem.clone(),
            partitions: share::partitions_of(roster, replica.slots),
        };
        roster.iter().map(report).collect()
    }
}

/// What the main loop tells once a second.
#[derive(Default)]
pub struct Pulse<'a> {
    pub uptime: Duration,
    pub peak_unconfirmed: usize,
    pub oldest_in_memory: Option<Duration>,
    pub shut: Vec<&'a Shut>,
}

pub struct Board {
    /// The last error of each job that is failing.
    pub errors: BTreeMap<Job, String>,
    pub broker_address: Option<String>,
    pub blocked_reason: Option<String>,
    /// The declarations from `[topology]` that the broker refused, until they are stored for `doctor`.
    pub refused: Option<Vec<String>>,
    pub wakeups: Option<&'static str>,
    pub replicas: Vec<ReplicaReport>,
    /// Only a replica that has partitions counts the rows.
    pub survey: Option<Survey>,
    pub shut: Vec<Shut>,
    pub pauses: Vec<Pause>,
    pub inbox: BTreeMap<String, QueueBoard>,
    pub history: VecDeque<Sample>,
    last_tick: Instant,
    throttle: Throttle,
}

impl Board {
    /// Why this replica cannot publish, if it is still able to say so in the database.
    pub fn problem(&self) -> Option<String> {
        let jobs = [(Job::Broker, ""), (Job::Reading, "cannot read rows: "), (Job::Marking, "cannot mark rows: ")];
        let error = jobs.into_iter().find_map(|(job, what)| Some(format!("{what}{}", self.errors.get(&job)?)));
        error.or_else(|| Some(format!("the broker is blocking publishers: {}", self.blocked_reason.as_ref()?)))
    }

    /// Whether some destination is shut, and no other has taken a row for a while.
    fn is_at_a_standstill(&self) -> bool {
        let mut recent = self.history.iter().rev().take(STANDSTILL_SAMPLES).map(|sample| sample.published_total);
        !self.shut.is_empty() && self.pauses.is_empty() && recent.next() == recent.next_back()
    }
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
            refused: None,
            wakeups: None,
            replicas: Vec::new(),
            survey: None,
            shut: Vec::new(),
            pauses: Vec::new(),
            inbox: BTreeMap::new(),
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
        let is_echo = job > Job::Database
            && ![Job::Streams, Job::Tracing].contains(&job)
            && board.errors.contains_key(&Job::Database);
        if !is_echo && board.throttle.admits(&error) {
            tracing::error!(?job, error, "failing; the relay keeps trying");
        }
        board.errors.insert(job, error);
        self.update_link_gauges(&board);
    }

    pub fn working(&self, job: Job) {
        let mut board = self.board();
        if board.errors.remove(&job).is_some() {
            self.update_link_gauges(&board);
        }
    }

    pub fn report<T>(&self, job: Job, result: anyhow::Result<T>) -> Option<T> {
        result.inspect(|_| self.working(job)).inspect_err(|error| self.failing(job, error)).ok()
    }

    /// The broker's reason for blocking publishers, or `None`.
    pub fn blocked(&self, reason: Option<String>) {
        self.metrics.broker_blocked.set(reason.is_some().into());
        match (std::mem::replace(&mut self.board().blocked_reason, reason.clone()), reason) {
            (None, Some(reason)) => tracing::warn!(reason, "the broker is blocking publishers"),
            (Some(_), None) => tracing::info!("the broker no longer blocks this connection"),
            _ => {}
        }
    }

    /// What the broker has refused of `[topology]`.
    pub fn declared(&self, refusals: Vec<String>) {
        for error in refusals.iter().filter(|refusal| self.should_log(refusal)) {
            tracing::error!(error, "the broker refused a declaration from [topology]");
        }
        self.board().refused = Some(refusals);
    }

    pub fn paused(&self, orders: &Orders) {
        let before = std::mem::replace(&mut self.board().pauses, orders.pauses.clone());
        if before == orders.pauses {
            return;
        }
        for pause in before.iter().filter(|pause| !orders.pauses.contains(pause)) {
            tracing::info!(exchange = pause.exchange, "resumed");
        }
        self.metrics.paused.set(orders.pause_all().into());
        self.metrics.pause_start.reset();
        for pause @ Pause { exchange, paused_at, paused_by, reason, .. } in &orders.pauses {
            if !before.contains(pause) {
                tracing::warn!(exchange, paused_by, reason, "paused");
            }
            let exchange = exchange.as_deref().map_or("*".into(), exchanges::label_of);
            let labels = [&exchange, paused_by, reason.as_deref().unwrap_or_default()];
            self.metrics.pause_start.with_label_values(&labels).set(paused_at.as_second());
        }
    }

    pub fn stream_in_doubt(&self, stream: &str, doubt: Doubt) {
        self.metrics.stream_doubts.inc();
        let what = match doubt {
            Doubt::NewHistory => "the database was restored or promoted, so its latest rows may be in the stream twice",
            Doubt::StreamIsAhead => {
                "the stream has rows that the database has no record of sending, so they may be in it twice"
            }
            Doubt::StreamIsBehind => {
                "the stream lacks rows that it confirmed: it was made anew or lost data; see `outbox-relay replay`"
            }
            Doubt::Changed => {
                "a numbered row was changed, so the rows after it may be in the stream twice; `read` on the stream prevents that"
            }
            Doubt::Unsendable => "some numbered rows cannot be sent as they were, so they may be in the stream twice",
        };
        if self.should_log(&format!("{stream}: {what}")) {
            tracing::warn!(stream, "{what}");
        }
    }

    /// Whether to log something that may happen again and again.
    pub fn should_log(&self, event: &str) -> bool {
        self.board().throttle.admits(event)
    }

    pub fn row_failed(&self, row: &Row, Failure { reason, error }: &Failure, is_dead: bool) {
        self.metrics.failures.with_label_values(&[reason.name()]).inc();
        self.metrics.exchanges.failed(&row.message.exchange);
        let state = if is_dead { "dead" } else { "retrying" };
        if self.should_log(&format!("a row is {state}: {reason}")) {
            let [exchange, routing_key] =
                [&row.message.exchange, &row.message.routing_key].map(|text| clipped(text, 255));
            tracing::warn!(id = row.ticket.id, state, %reason, exchange, routing_key, error, "a row failed; see `outbox-relay failed list`");
        }
    }

    /// The error is left out: a trigger can put anything in it.
    pub fn mark_refused(&self, id: RowId) {
        self.metrics.failures.with_label_values(&[Reason::Unmarked.name()]).inc();
        if self.should_log("a row cannot be marked") {
            tracing::warn!("row {id} is confirmed but cannot be marked; see `outbox-relay failed show {id}`");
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
        let replays = survey.iter().flat_map(|survey| &survey.replays);
        self.metrics.replay_rows_left.set(replays.map(|replay| replay.left() as i64).sum());
        self.metrics.paused_rows.set(survey.as_ref().map_or(0, |survey| survey.paused_rows as i64));
        self.metrics.exchanges.set_waiting(survey.as_ref().map(|survey| &*survey.waiting_by_exchange));
        self.board().survey = survey;
    }

    /// Called once a second by the main loop, which shows that it is alive.
    pub fn tick(&self, Pulse { uptime, peak_unconfirmed, oldest_in_memory, shut }: Pulse<'_>) {
        for reason in Metrics::SHUT_REASONS {
            let count = shut.iter().filter(|shut| shut.reason == reason).count();
            self.metrics.destinations_shut.with_label_values(&[reason.name()]).set(count as i64);
        }
        self.metrics.dropped_log_lines.inc_by(logs::dropped_lines() as u64 - self.metrics.dropped_log_lines.get());
        let mut board = self.board();
        board.shut = shut.into_iter().take(SHOWN_DESTINATIONS).cloned().collect();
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
        let board = self.board();
        let intake_is_stuck = board.inbox.values().any(|queue| queue.problem().is_some());
        !(intake_is_stuck
            || board.errors.contains_key(&Job::Database)
            || board.problem().is_some()
            || board.is_at_a_standstill())
    }

    fn update_link_gauges(&self, board: &Board) {
        let all_work = |jobs: &[Job]| i64::from(!jobs.iter().any(|job| board.errors.contains_key(job)));
        self.metrics.broker_up.set(all_work(&[Job::Broker]));
        self.metrics.database_up.set(all_work(&[Job::Database, Job::Reading, Job::Marking]));
    }
}
