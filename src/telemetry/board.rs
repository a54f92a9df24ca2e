//! All that is known of this process's links, databases and outboxes, for the probes, the page and the gauges.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use serde::Serialize;

use super::{QueueBoard, Throttle};
use crate::{
    message::{Reason, Shut},
    outbox::{
        Pause,
        share::{self, Replica},
    },
    postgres::{Counts, Survey},
};

const STANDSTILL_SAMPLES: usize = 5;

/// The places of a link and of a database among the process's.
pub type LinkId = usize;
pub type DatabaseId = usize;

/// A job of the relay that can be failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Broker,
    Database,
    Reading,
    Marking,
    Listening,
    Watching,
    Counting,
    Sweeping,
    Checking,
    Pruning,
    Replaying,
    Streams,
    Tracing,
}

/// The last error of each job that is failing.
pub type Errors = BTreeMap<Job, String>;

#[derive(Default)]
pub struct Board {
    pub links: Vec<LinkBoard>,
    pub databases: Vec<DatabaseBoard>,
    /// A lone outbox has the empty name.
    pub outboxes: BTreeMap<String, OutboxBoard>,
    pub inbox: BTreeMap<String, QueueBoard>,
    /// Those of the whole process.
    pub errors: Errors,
    pub history: VecDeque<Sample>,
    pub(super) throttle: Throttle,
}

#[derive(Serialize)]
pub struct LinkBoard {
    pub name: String,
    pub error: Option<String>,
    pub address: Option<String>,
    pub blocked_reason: Option<String>,
    /// What the broker refused of `[topology]` when it was last connected to.
    #[serde(skip)]
    pub refused: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
pub struct DatabaseBoard {
    pub errors: Errors,
    pub wakeups: Option<&'static str>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Duty {
    Awake,
    Resting,
    /// Another replica looks after it.
    #[default]
    Elsewhere,
}

#[derive(Default)]
pub struct OutboxBoard {
    pub database: DatabaseId,
    /// For each of its brokers.
    pub links: Vec<LinkId>,
    pub duty: Duty,
    pub errors: Errors,
    pub(super) failing_since: Option<Instant>,
    pub replicas: Vec<ReplicaReport>,
    pub partitions: usize,
    /// Only a replica that has partitions counts the rows.
    pub survey: Option<Box<Survey>>,
    pub(super) surveyed_at: Option<Instant>,
    pub oldest_in_memory: Option<Duration>,
    /// Those with the most rows waiting.
    pub shut: Vec<Shut>,
    pub shut_counts: Vec<(Reason, usize)>,
    pub pauses: Vec<Pause>,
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
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub broker_problems: BTreeMap<String, String>,
    pub partitions: Vec<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_watching: bool,
}

impl ReplicaReport {
    pub fn of_all(roster: &[Replica]) -> Vec<Self> {
        let report = |replica: &Replica| Self {
            name: replica.name.clone(),
            has_broker: replica.report.has_broker.unwrap_or(replica.ready),
            is_blocked: replica.report.is_blocked,
            problem: replica.report.problem.clone(),
            broker_problems: replica.report.broker_problems.clone(),
            partitions: share::partitions_of(roster, replica.slots),
            is_watching: replica.is_watching,
        };
        roster.iter().map(report).collect()
    }
}

impl LinkBoard {
    /// Why it takes no rows.
    pub fn problem(&self) -> Option<String> {
        let blocked = || Some(format!("the broker is blocking publishers: {}", self.blocked_reason.as_ref()?));
        self.error.clone().or_else(blocked)
    }
}

impl OutboxBoard {
    pub(super) fn forget(&mut self) {
        *self = Self {
            database: self.database,
            links: std::mem::take(&mut self.links),
            duty: self.duty,
            ..Self::default()
        };
    }

    pub fn counts(&self) -> Counts {
        self.survey.as_ref().map(|survey| survey.counts).unwrap_or_default()
    }

    pub fn oldest_age_seconds(&self) -> f64 {
        let surveyed = self.survey.as_ref().and_then(|survey| survey.oldest_age_seconds);
        // Nobody counts again while it rests, and its rows go on waiting.
        let since =
            self.surveyed_at.filter(|_| self.duty == Duty::Resting).map_or(0.0, |at| at.elapsed().as_secs_f64());
        surveyed.map_or(0.0, |age| age + since).max(self.oldest_in_memory.unwrap_or_default().as_secs_f64())
    }

    /// Whether leasing, reading or marking fails.
    pub fn is_failing(&self) -> bool {
        self.errors.keys().next().is_some_and(|&job| job <= Job::Marking)
    }

    /// One that rests has no lease, but this replica answers for it once it has opened it.
    pub fn partitions_owned(&self) -> usize {
        if self.duty == Duty::Resting { (!self.errors.contains_key(&Job::Database)).into() } else { self.partitions }
    }

    pub fn is_paused(&self) -> bool {
        self.pauses.iter().any(|pause| pause.exchange.is_none())
    }

    /// Higher is worse.
    pub fn badness(&self) -> impl Ord + use<> {
        self.counts().badness(self.is_failing(), !self.shut.is_empty(), self.oldest_age_seconds())
    }
}

impl Board {
    pub fn lone(&self) -> Option<&OutboxBoard> {
        self.outboxes.get("")
    }

    /// Those that this replica looks after.
    pub fn ours(&self) -> impl Iterator<Item = (&String, &OutboxBoard)> {
        self.outboxes.iter().filter(|(name, outbox)| name.is_empty() || outbox.duty != Duty::Elsewhere)
    }

    /// `None` on a replica that counts no rows.
    pub fn counts(&self) -> Option<Counts> {
        let counted = self.ours().filter(|(name, outbox)| outbox.survey.is_some() || !name.is_empty());
        counted.map(|(_, outbox)| outbox.counts()).reduce(Counts::plus)
    }

    pub fn oldest_age_seconds(&self) -> f64 {
        self.ours().map(|(_, outbox)| outbox.oldest_age_seconds()).fold(0.0, f64::max)
    }

    pub fn worst_first(&self) -> Vec<(&String, &OutboxBoard)> {
        let mut ours: Vec<_> = self.ours().collect();
        ours.sort_by_cached_key(|(_, outbox)| std::cmp::Reverse(outbox.badness()));
        ours
    }

    /// With those of all that it depends on. A broker that is down counts only if all of them are.
    pub fn errors_of(&self, outbox: &OutboxBoard) -> Errors {
        let mut errors = outbox.errors.clone();
        errors.extend(
            self.errors.iter().chain(&self.databases[outbox.database].errors).map(|(job, error)| (*job, error.clone())),
        );
        let of_links: Option<Vec<_>> = outbox.links.iter().map(|&link| self.links[link].error.clone()).collect();
        errors.extend(of_links.into_iter().flatten().take(1).map(|error| (Job::Broker, error)));
        errors
    }

    /// What this replica says of itself in the database, as far as these links and errors go.
    pub fn report(&self, links: &[LinkId], errors: &Errors) -> share::Report {
        let links = || links.iter().map(|&link| &self.links[link]);
        let of_brokers = links().map(LinkBoard::problem).collect::<Option<Vec<_>>>().into_iter().flatten().next();
        let has_broker = links().any(|link| link.error.is_none());
        let own = [(Job::Reading, "cannot read rows"), (Job::Marking, "cannot mark rows")];
        let own = own.into_iter().find_map(|(job, what)| Some(format!("{what}: {}", errors.get(&job)?)));
        let problems =
            links().filter(|_| links().len() > 1).filter_map(|link| Some((link.name.clone(), link.problem()?)));
        share::Report {
            is_blocked: has_broker && of_brokers.is_some(),
            problem: if has_broker { own.or(of_brokers) } else { of_brokers },
            has_broker: Some(has_broker),
            broker_problems: problems.collect(),
            ..share::Report::default()
        }
    }

    /// With many outboxes or brokers, one that fails is no reason to keep a replica from the others.
    pub fn is_ready(&self) -> bool {
        let has_broker = self.links.is_empty() || self.links.iter().any(|link| link.problem().is_none());
        let intake_works = |queue: &QueueBoard| queue.problem().is_none();
        let Some(outbox) = self.lone() else {
            let has_database = self.databases.iter().any(|database| !database.errors.contains_key(&Job::Watching));
            return has_broker
                && (has_database || (self.databases.is_empty() && self.inbox.values().all(intake_works)));
        };
        let mut recent = self.history.iter().rev().take(STANDSTILL_SAMPLES).map(|sample| sample.published_total);
        // Some destination is shut, and no other has taken a row for a while.
        let is_at_a_standstill =
            !outbox.shut.is_empty() && outbox.pauses.is_empty() && recent.next() == recent.next_back();
        has_broker && !outbox.is_failing() && !is_at_a_standstill && self.inbox.values().all(intake_works)
    }
}
