//! How a link, a database and an outbox each write on the board and in the log.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Telemetry,
    board::{DatabaseBoard, DatabaseId, Duty, Job, LinkBoard, LinkId, OutboxBoard},
};
use crate::{
    message::{Failure, Reason, Row, RowId, Shut, clipped},
    outbox::{Pause, share::Report, streams::Doubt},
    postgres::Survey,
};

const SHOWN_DESTINATIONS: usize = 20;

#[derive(Clone)]
pub struct LinkReporter {
    pub id: LinkId,
    telemetry: Arc<Telemetry>,
}

#[derive(Clone)]
pub struct DatabaseReporter {
    pub id: DatabaseId,
    telemetry: Arc<Telemetry>,
}

#[derive(Clone)]
pub struct Reporter {
    name: Arc<str>,
    pub telemetry: Arc<Telemetry>,
    /// How long an error must last to be logged.
    patience: Duration,
}

impl Telemetry {
    pub fn add_link(self: &Arc<Self>, name: &str) -> LinkReporter {
        let (mut board, error) = (self.board(), Some("connecting".into()));
        board.links.push(LinkBoard { name: name.into(), error, address: None, blocked_reason: None, refused: None });
        LinkReporter { id: board.links.len() - 1, telemetry: self.clone() }
    }

    pub fn add_database(self: &Arc<Self>, is_watched: bool) -> DatabaseReporter {
        let (mut board, errors) = (self.board(), is_watched.then(|| (Job::Watching, "connecting".into())));
        board.databases.push(DatabaseBoard { errors: errors.into_iter().collect(), wakeups: None });
        DatabaseReporter { id: board.databases.len() - 1, telemetry: self.clone() }
    }

    pub fn add_outbox(
        self: &Arc<Self>,
        name: &str,
        database: DatabaseId,
        links: &[LinkId],
        patience: Duration,
    ) -> Reporter {
        let mut outbox = OutboxBoard::default();
        (outbox.database, outbox.links) = (database, links.into());
        outbox.errors.extend(name.is_empty().then(|| (Job::Database, "connecting".into())));
        self.board().outboxes.insert(name.into(), outbox);
        Reporter { name: name.into(), telemetry: self.clone(), patience }
    }
}

impl LinkReporter {
    pub fn connected(&self, address: &str, refusals: Vec<String>) {
        let broker = self.name();
        self.telemetry.log_refusals(&refusals);
        if self.telemetry.should_log(&format!("connected to the broker {}", broker.as_deref().unwrap_or_default())) {
            tracing::info!(broker, address, "connected to the broker");
        }
        self.change(|link| (link.address, link.refused) = (Some(address.into()), Some(refusals)));
        self.telemetry.metrics.connections.inc();
    }

    pub fn working(&self) {
        self.change(|link| link.error = None);
    }

    pub fn failing(&self, error: &anyhow::Error) {
        let (broker, error) = (self.name(), format!("{error:#}"));
        if self.telemetry.should_log(&error) {
            tracing::error!(job = ?Job::Broker, broker, error, "failing; the relay keeps trying");
        }
        self.change(|link| link.error = Some(error));
    }

    pub fn recalling(&self) {
        if self.telemetry.should_log("recall") {
            tracing::warn!(broker = self.name(), "reconnecting, as some confirms do not come");
        }
    }

    /// The broker's reason for blocking publishers, or `None`.
    pub fn blocked(&self, reason: Option<String>) {
        let broker = self.name();
        match (self.change(|link| std::mem::replace(&mut link.blocked_reason, reason.clone())), reason) {
            (None, Some(reason)) => tracing::warn!(broker, reason, "the broker is blocking publishers"),
            (Some(_), None) => tracing::info!(broker, "the broker no longer blocks this connection"),
            _ => {}
        }
    }

    /// `None` if there is no other.
    fn name(&self) -> Option<String> {
        let board = self.telemetry.board();
        (board.links.len() > 1).then(|| board.links[self.id].name.clone())
    }

    fn change<T>(&self, edit: impl FnOnce(&mut LinkBoard) -> T) -> T {
        edit(&mut self.telemetry.board().links[self.id])
    }
}

impl DatabaseReporter {
    pub fn report<T>(&self, job: Job, result: anyhow::Result<T>) -> Option<T> {
        let mut board = self.telemetry.board();
        let error = note_error(&mut board.databases[self.id].errors, job, &result);
        // Another job that waits for the same server has said so.
        let is_echo = board.lone().is_some_and(|outbox| outbox.errors.contains_key(&Job::Database));
        if let Some(error) = error.filter(|error| !is_echo && board.throttle.admits(error)) {
            tracing::error!(?job, error, "failing; the relay keeps trying");
        }
        result.ok()
    }

    pub fn wakeups(&self, explanation: Option<&'static str>) {
        let before = std::mem::replace(&mut self.telemetry.board().databases[self.id].wakeups, explanation);
        if let Some(explanation) = explanation.filter(|&news| before != Some(news) && self.telemetry.should_log(news)) {
            tracing::info!("{explanation}");
        }
    }
}

impl Reporter {
    /// For the log, which does not name a lone outbox.
    pub fn name(&self) -> Option<&str> {
        Some(&*self.name).filter(|name| !name.is_empty())
    }

    /// `None` once the outbox is gone.
    pub fn change<T>(&self, edit: impl FnOnce(&mut OutboxBoard) -> T) -> Option<T> {
        self.telemetry.board().outboxes.get_mut(&*self.name).map(edit)
    }

    pub fn remove(&self) {
        self.telemetry.board().outboxes.remove(&*self.name);
    }

    /// Logs the error the first time, and counts it after that.
    pub fn failing(&self, job: Job, error: &anyhow::Error) {
        let error = format!("{error:#}");
        let is_news = self.change(|outbox| {
            // These jobs wait for the same server, so they would only repeat its error.
            let is_echo = job > Job::Database && job != Job::Streams && outbox.errors.contains_key(&Job::Database);
            outbox.errors.insert(job, error.clone());
            outbox.failing_since.get_or_insert_with(Instant::now).elapsed() >= self.patience && !is_echo
        });
        if is_news == Some(true) && self.telemetry.should_log(&error) {
            tracing::error!(outbox = self.name(), ?job, error, "failing; the relay keeps trying");
        }
    }

    /// Returns whether it was failing.
    pub fn working(&self, job: Job) -> bool {
        let mend = |outbox: &mut OutboxBoard| {
            let was_failing = outbox.errors.remove(&job).is_some();
            outbox.failing_since.take_if(|_| outbox.errors.is_empty());
            was_failing
        };
        self.change(mend).unwrap_or_default()
    }

    pub fn report<T>(&self, job: Job, result: anyhow::Result<T>) -> Option<T> {
        result.inspect(|_| _ = self.working(job)).inspect_err(|error| self.failing(job, error)).ok()
    }

    pub fn has_failed_for(&self, time: Duration) -> bool {
        let is_so = |outbox: &mut OutboxBoard| {
            outbox.is_failing() && outbox.failing_since.is_some_and(|at| at.elapsed() > time)
        };
        self.change(is_so) == Some(true)
    }

    pub fn set_duty(&self, duty: Duty) {
        self.change(|outbox| {
            outbox.duty = duty;
            match duty {
                Duty::Awake => {}
                Duty::Resting => (outbox.replicas, outbox.oldest_in_memory) = Default::default(),
                Duty::Elsewhere => outbox.forget(),
            }
        });
    }

    pub fn opened(&self, has_work: bool) {
        self.working(Job::Database);
        if !has_work {
            self.paused(&[]);
            self.change(OutboxBoard::forget);
        }
    }

    pub fn surveyed(&self, survey: Option<Survey>) {
        self.change(|outbox| (outbox.survey, outbox.surveyed_at) = (survey.map(Box::new), Some(Instant::now())));
    }

    pub fn lease_report(&self) -> Report {
        let board = self.telemetry.board();
        board.outboxes.get(&*self.name).map(|outbox| board.report(&outbox.links, &outbox.errors)).unwrap_or_default()
    }

    /// What its brokers have refused of `[topology]`, once any has been asked.
    pub fn refusals(&self) -> Option<Vec<String>> {
        let board = self.telemetry.board();
        let links = board.outboxes.get(&*self.name)?.links.iter();
        links.filter_map(|&link| board.links[link].refused.clone()).reduce(|all, more| [all, more].concat())
    }

    pub fn shut(&self, shut: &[&Shut]) {
        let count = |reason| (reason, shut.iter().filter(|shut| shut.reason == reason).count());
        self.change(|outbox| {
            outbox.shut_counts = Reason::OF_DESTINATIONS.into_iter().filter(|_| !shut.is_empty()).map(count).collect();
            outbox.shut = shut.iter().take(SHOWN_DESTINATIONS).map(|&shut| shut.clone()).collect();
        });
    }

    pub fn paused(&self, pauses: &[Pause]) {
        let Some(before) = self.change(|outbox| std::mem::replace(&mut outbox.pauses, pauses.into())) else { return };
        for pause in before.iter().filter(|pause| !pauses.contains(pause)) {
            tracing::info!(outbox = self.name(), exchange = pause.exchange, "resumed");
        }
        for Pause { exchange, paused_by, reason, .. } in pauses.iter().filter(|pause| !before.contains(pause)) {
            tracing::warn!(outbox = self.name(), exchange, paused_by, reason, "paused");
        }
    }

    pub fn stream_in_doubt(&self, stream: &str, doubt: Doubt) {
        self.telemetry.metrics.stream_doubts.inc();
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
        if self.telemetry.should_log(&format!("{stream}: {what}")) {
            tracing::warn!(outbox = self.name(), stream, "{what}");
        }
    }

    pub fn row_failed(&self, row: &Row, Failure { reason, error }: &Failure, is_dead: bool) {
        let metrics = &self.telemetry.metrics;
        metrics.failures.with_label_values(&[reason.name()]).inc();
        metrics.exchanges.failed(&row.message.exchange);
        let state = if is_dead { "dead" } else { "retrying" };
        if self.telemetry.should_log(&format!("a row is {state}: {reason}")) {
            let [exchange, routing_key] =
                [&row.message.exchange, &row.message.routing_key].map(|text| clipped(text, 255));
            tracing::warn!(outbox = self.name(), id = row.ticket.id, state, %reason, exchange, routing_key, error, "a row failed; see `outbox-relay failed list`");
        }
    }

    /// The error is left out: a trigger can put anything in it.
    pub fn mark_refused(&self, id: RowId) {
        self.telemetry.metrics.failures.with_label_values(&[Reason::Unmarked.name()]).inc();
        if self.telemetry.should_log("a row cannot be marked") {
            tracing::warn!(
                outbox = self.name(),
                "row {id} is confirmed but cannot be marked; see `outbox-relay failed show {id}`"
            );
        }
    }
}

/// Keeps the job's error until it works again, and returns it.
pub(super) fn note_error<J: Ord, T>(
    errors: &mut BTreeMap<J, String>,
    job: J,
    result: &anyhow::Result<T>,
) -> Option<String> {
    let error = result.as_ref().err().map(|error| format!("{error:#}"));
    errors.remove(&job);
    errors.extend(error.clone().map(|error| (job, error)));
    error
}
