//! What the status page shows. It has no payload, header, ordering key or row error.

use serde_json::{Value, json};

use crate::{
    message::{Reason, Shut},
    postgres::{FailureGroup, QueueReport, ReplayReport},
    telemetry::{Board, Job, QueueBoard, ReplicaReport, Telemetry},
};

const LATE_SECONDS: f64 = 60.0;

pub fn report(name: &str, telemetry: &Telemetry) -> Value {
    let board = telemetry.board();
    let survey = board.survey.as_ref();
    let failure = |group: &FailureGroup| {
        let cure = Reason::named(&group.reason).map(Reason::cure);
        json!({ "group": group, "cure": cure, "command": group.retry_command() })
    };
    let shut = |shut: &Shut| {
        let counted = survey.and_then(|survey| survey.shut.iter().find(|report| report.destination == *shut));
        json!({ "destination": shut, "waiting": counted.map(|report| report.waiting), "cure": shut.cure() })
    };
    let replay = |replay: &ReplayReport| {
        let ReplayReport { number, to_queue, sent, failed_id, .. } = replay;
        json!({ "number": number, "to_queue": to_queue, "sent": sent, "left": replay.left(), "failed_id": failed_id })
    };
    let queue = |(name, known): (&String, &QueueBoard)| json!({ "queue": name, "is_owner": known.is_owner, "is_taking": known.is_taking, "problem": known.problem(), "rows": known.survey });
    let is_alone = telemetry.metrics.inbox.is_alone.get() > 0;
    let is_active =
        telemetry.metrics.partitions_owned.get() > 0 || (is_alone && board.inbox.values().any(|known| known.is_owner));
    json!({
        "name": name,
        "version": env!("CARGO_PKG_VERSION"),
        "problems": problems(&board),
        "is_active": is_active,
        "is_inbox_only": is_alone,
        "inbox": board.inbox.iter().map(queue).collect::<Vec<_>>(),
        "errors": board.errors,
        "broker_address": board.broker_address,
        "blocked_reason": board.blocked_reason,
        "wakeups": board.wakeups,
        "replicas": board.replicas,
        "pauses": board.pauses,
        "replays": survey.iter().flat_map(|survey| &survey.replays).map(replay).collect::<Vec<_>>(),
        "counts": survey.map(|survey| survey.counts),
        "estimated": survey.map(|survey| &survey.estimated),
        "failures": survey.iter().flat_map(|survey| &survey.failures).map(failure).collect::<Vec<_>>(),
        "shut": board.shut.iter().map(shut).collect::<Vec<_>>(),
        "unconfirmed_limit": telemetry.metrics.unconfirmed_limit.get(),
        "history": board.history,
    })
}

/// The worst comes first.
fn problems(board: &Board) -> Vec<String> {
    let mut problems = Vec::new();
    // A broker that is away during a pause is no surprise, so this outranks it.
    let pauses_all = board.pauses.iter().any(|pause| pause.exchange.is_none());
    problems.extend(pauses_all.then(|| "Publishing is paused".to_owned()));
    for (job, problem) in [
        (Job::Database, "The database is unreachable"),
        (Job::Broker, "The broker is unreachable"),
        (Job::Reading, "Rows cannot be read"),
        (Job::Marking, "Rows cannot be marked"),
        (Job::Streams, "A stream takes no rows"),
        (Job::Sweeping, "Some rows may be missed"),
        (Job::Checking, "Some rows may be missed or out of order"),
        (Job::Counting, "Rows cannot be counted"),
        (Job::Pruning, "Old rows cannot be deleted"),
        (Job::Replaying, "A replay cannot be read or recorded"),
    ] {
        problems.extend(board.errors.contains_key(&job).then(|| problem.to_owned()));
    }
    problems.extend(board.blocked_reason.as_ref().map(|_| "The broker is blocking publishers".to_owned()));
    let is_stuck = |replica: &ReplicaReport| !replica.partitions.is_empty() && replica.problem.is_some();
    if problems.is_empty() && board.replicas.iter().any(is_stuck) {
        problems.push("The replica that should publish cannot".into());
    }
    match board.shut.len() {
        0 => {}
        1 => problems.push("A destination is shut".into()),
        _ => problems.push("Several destinations are shut".into()),
    }
    let counts = board.survey.as_ref().map(|survey| survey.counts).unwrap_or_default();
    for (count, state) in [(counts.dead, "dead"), (counts.retrying, "retrying")] {
        problems
            .extend((count > 0).then(|| format!("{count} {} {state}", if count == 1 { "row is" } else { "rows are" })));
    }
    problems.extend((!pauses_all && !board.pauses.is_empty()).then(|| "An exchange is paused".to_owned()));
    let mut replays = board.survey.iter().flat_map(|survey| &survey.replays);
    problems.extend(replays.any(|replay| replay.failed_id.is_some()).then(|| "A replay has rows that fail".to_owned()));
    let any_queue =
        |is_so: fn(&QueueReport) -> bool| board.inbox.values().filter_map(|known| known.survey.as_ref()).any(is_so);
    for (is_so, problem) in [
        (board.inbox.values().any(|known| known.problem().is_some()), "A queue is not reaching the inbox"),
        (any_queue(|rows| rows.dead + rows.retrying > 0), "The inbox has rows that fail"),
        (any_queue(|rows| rows.is_paused), "The intake is paused"),
        (any_queue(|rows| rows.oldest_age_seconds > Some(LATE_SECONDS)), "The workers are more than a minute behind"),
    ] {
        problems.extend(is_so.then(|| problem.to_owned()));
    }
    let is_late = board.history.back().is_some_and(|sample| sample.oldest_age_seconds > LATE_SECONDS);
    problems.extend(is_late.then(|| "Delivery is more than a minute behind".to_owned()));
    problems
}
