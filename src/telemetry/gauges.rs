//! The gauges that only say what is on the board, made at each scrape.
//!
//! With many outboxes each is their total or their worst, and only the worst few have series by name.

use std::collections::BTreeMap;

use prometheus::{GaugeVec, Opts, Registry};

use super::{
    board::{Board, Duty, Job, OutboxBoard},
    exchanges::{Exchanges, label_of},
    metrics::register,
};
use crate::{message::Reason, postgres::ReplayReport};

const NAMED_OUTBOXES: usize = 20;
const MAX_PAUSES: usize = 101;

struct Gauges(Registry);

impl Gauges {
    fn one(&self, name: &str, help: &str, value: impl Into<f64>) {
        self.by(name, help, [], [([], value.into())]);
    }

    fn by<'a, const LABELS: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; LABELS],
        series: impl IntoIterator<Item = ([&'a str; LABELS], f64)>,
    ) {
        let gauge = register(&self.0, GaugeVec::new(Opts::new(name, help), &labels));
        series.into_iter().for_each(|(values, value)| gauge.with_label_values(&values).set(value));
    }
}

pub fn of(board: &Board, exchanges: &Exchanges) -> Registry {
    let gauges = Gauges(Registry::new());
    of_links(&gauges, board);
    of_rows(&gauges, board, exchanges);
    of_pauses(&gauges, board);
    if board.lone().is_none() && !board.databases.is_empty() {
        of_outboxes(&gauges, board);
    }
    gauges.0
}

fn of_links(gauges: &Gauges, board: &Board) {
    let has_broker = board.links.is_empty() || board.links.iter().any(|link| link.error.is_none());
    let has_database = board.lone().map_or_else(
        || board.databases.is_empty() || board.databases.iter().any(|known| !known.errors.contains_key(&Job::Watching)),
        |outbox| !outbox.is_failing(),
    );
    gauges.one("outbox_broker_up", "1 while connected to a broker", has_broker);
    gauges.one("outbox_database_up", "1 while leasing, reading and marking work", has_database);
    let is_blocked = board.links.iter().any(|link| link.blocked_reason.is_some());
    gauges.one("outbox_broker_blocked", "1 while a broker alarm blocks publishing", is_blocked);
    let named = board.links.iter().filter(|_| board.links.len() > 1);
    let series = named.map(|link| ([&*link.name], link.problem().is_none().into()));
    gauges.by("outbox_named_broker_up", "1 while this broker takes rows", ["broker"], series);
}

fn of_rows(gauges: &Gauges, board: &Board, exchanges: &Exchanges) {
    let ours = || board.ours().map(|(_, outbox)| outbox);
    let surveys = || ours().filter_map(|outbox| outbox.survey.as_deref());
    let partitions = ours().map(OutboxBoard::partitions_owned);
    gauges.one("outbox_partitions_owned", "Partitions that this replica publishes", partitions.sum::<usize>() as f64);
    let by_state = board.counts().into_iter().flat_map(|counts| counts.by_state());
    // An outbox that rests with nothing unpublished is not counted.
    let by_state = by_state.filter(|(state, _)| *state != "published" || board.lone().is_some());
    let help = "Rows in the table by state; estimates when it is large";
    gauges.by("outbox_messages", help, ["state"], by_state.map(|(state, rows)| ([state], rows as f64)));
    let help = "How long the oldest pending or retrying row has been due";
    gauges.one("outbox_oldest_pending_age_seconds", help, board.oldest_age_seconds());

    let shut = |reason: Reason| {
        let counts = ours().flat_map(|outbox| &outbox.shut_counts).filter(|(its, _)| *its == reason);
        ([reason.name()], counts.map(|(_, count)| *count).sum::<usize>() as f64)
    };
    let help = "Destinations that take no rows for now, by reason";
    gauges.by("outbox_destinations_shut", help, ["reason"], Reason::OF_DESTINATIONS.map(shut));
    let left: u64 = surveys().flat_map(|survey| &survey.replays).map(ReplayReport::left).sum();
    gauges.one("outbox_replay_rows_left", "Rows that replays have yet to send", left as f64);
    let paused: u64 = surveys().map(|survey| survey.paused_rows).sum();
    gauges.one("outbox_paused_rows", "Pending rows that wait for a pause", paused as f64);

    let waiting = exchanges.by_label(surveys().flat_map(|survey| &survey.waiting_by_exchange));
    let series = waiting.iter().filter(|_| board.counts().is_some()).map(|(label, rows)| ([&**label], *rows as f64));
    gauges.by("outbox_exchange_waiting", "Pending, retrying and held rows, by exchange", ["exchange"], series);
}

fn of_pauses(gauges: &Gauges, board: &Board) {
    let all_are_paused = board.ours().count() > 0 && board.ours().all(|(_, outbox)| outbox.is_paused());
    gauges.one("outbox_paused", "1 while all publishing is paused", all_are_paused);
    let mut pauses: Vec<_> = board.ours().flat_map(|(_, outbox)| &outbox.pauses).collect();
    pauses.sort_by_key(|pause| pause.paused_at);
    let mut earliest = BTreeMap::new();
    for pause in pauses {
        let exchange = pause.exchange.as_deref().map_or("*".into(), label_of);
        if earliest.len() < MAX_PAUSES {
            let labels = (exchange, &pause.paused_by, pause.reason.as_deref().unwrap_or_default());
            earliest.entry(labels).or_insert(pause.paused_at.as_second() as f64);
        }
    }
    let series = earliest.iter().map(|((exchange, by, reason), since)| ([&**exchange, by, reason], *since));
    let help = "When each pause began, with who made it and why";
    gauges.by("outbox_pause_start_time_seconds", help, ["exchange", "paused_by", "reason"], series);
}

fn of_outboxes(gauges: &Gauges, board: &Board) {
    let state_of = |outbox: &OutboxBoard| match outbox.duty {
        Duty::Elsewhere => "elsewhere",
        _ if outbox.is_failing() => "failing",
        Duty::Awake => "awake",
        Duty::Resting => "resting",
    };
    let count = |state| ([state], board.outboxes.values().filter(|outbox| state_of(outbox) == state).count() as f64);
    let series = ["awake", "resting", "failing", "elsewhere"].map(count);
    gauges.by("outbox_outboxes", "The outboxes that this replica knows, by state", ["state"], series);
    let down = board.databases.iter().filter(|database| database.errors.contains_key(&Job::Watching));
    gauges.one("outbox_databases_down", "Databases in which this replica cannot look for rows", down.count() as f64);

    let mut worst = board.worst_first();
    worst.truncate(NAMED_OUTBOXES);
    let each =
        |value: fn(&OutboxBoard) -> f64| worst.iter().map(move |(name, outbox)| ([name.as_str()], value(outbox)));
    let help = "1 while this outbox cannot be leased, read or marked";
    gauges.by("outbox_named_failing", help, ["outbox"], each(|outbox| outbox.is_failing().into()));
    let help = "How long this outbox's oldest pending or retrying row has been due";
    gauges.by("outbox_named_oldest_pending_age_seconds", help, ["outbox"], each(OutboxBoard::oldest_age_seconds));
    let by_state = worst.iter().flat_map(|(name, outbox)| {
        let unpublished = outbox.counts().by_state().into_iter().filter(|(state, _)| *state != "published");
        unpublished.map(|(state, rows)| ([name.as_str(), state], rows as f64))
    });
    gauges.by("outbox_named_messages", "This outbox's unpublished rows by state", ["outbox", "state"], by_state);
}
