//! What the status page shows. It has no payload, header, ordering key or row error.

use serde_json::{Value, json};

use super::problems;
use crate::{
    message::{Reason, Shut},
    postgres::{FailureGroup, ReplayReport},
    telemetry::{Board, OutboxBoard, QueueBoard, Telemetry},
};

const LISTED_OUTBOXES: usize = 100;

/// Of the outbox that is `wanted`, or the lone one, or else of them all.
pub fn report(name: &str, telemetry: &Telemetry, wanted: &str) -> Option<Value> {
    let board = telemetry.board();
    let queue = |(name, known): (&String, &QueueBoard)| json!({ "queue": name, "is_owner": known.is_owner, "is_taking": known.is_taking, "problem": known.problem(), "rows": known.survey });
    let mut report = json!({
        "name": name,
        "version": env!("CARGO_PKG_VERSION"),
        "is_inbox_only": board.databases.is_empty(),
        "inbox": board.inbox.iter().map(queue).collect::<Vec<_>>(),
        "unconfirmed_limit": telemetry.metrics.unconfirmed_limit.get(),
        "history": board.history,
    });
    let own = match board.outboxes.get(wanted) {
        Some(outbox) => of_one(&board, wanted, outbox),
        None if wanted.is_empty() => of_all(&board),
        None => return None,
    };
    own.as_object()?.iter().for_each(|(field, value)| report[field] = value.clone());
    Some(report)
}

fn of_one(board: &Board, name: &str, outbox: &OutboxBoard) -> Value {
    let (survey, links) = (outbox.survey.as_deref(), outbox.links.iter().map(|&link| &board.links[link]));
    let failure = |group: &FailureGroup| {
        let cure = Reason::named(&group.reason).map(Reason::cure);
        json!({ "group": group, "cure": cure, "command": group.retry_command(name) })
    };
    let shut = |shut: &Shut| {
        let counted = survey.and_then(|survey| survey.shut.iter().find(|report| report.destination == *shut));
        json!({ "destination": shut, "waiting": counted.map(|report| report.waiting), "cure": shut.cure() })
    };
    let replay = |replay: &ReplayReport| {
        let ReplayReport { number, to_queue, sent, failed_id, .. } = replay;
        json!({ "number": number, "to_queue": to_queue, "sent": sent, "left": replay.left(), "failed_id": failed_id })
    };
    let main = &board.links[outbox.links[0]];
    json!({
        "outbox": name,
        "problems": problems::of_one(board, outbox),
        "is_active": outbox.partitions_owned() > 0,
        "oldest_age_seconds": outbox.oldest_age_seconds(),
        "errors": board.errors_of(outbox),
        "brokers": links.collect::<Vec<_>>(),
        "broker_address": main.address,
        "blocked_reason": main.blocked_reason,
        "wakeups": board.databases[outbox.database].wakeups,
        "replicas": outbox.replicas,
        "pauses": outbox.pauses,
        "replays": survey.iter().flat_map(|survey| &survey.replays).map(replay).collect::<Vec<_>>(),
        "counts": survey.map(|survey| survey.counts),
        "estimated": survey.map(|survey| &survey.estimated),
        "failures": survey.iter().flat_map(|survey| &survey.failures).map(failure).collect::<Vec<_>>(),
        "shut": outbox.shut.iter().map(shut).collect::<Vec<_>>(),
    })
}

fn of_all(board: &Board) -> Value {
    let ours = board.worst_first();
    let line = |&(name, outbox): &(&String, &OutboxBoard)| {
        let problem = outbox.errors.values().next().cloned().or_else(|| problems::of_rows(outbox).into_iter().next());
        let (counts, oldest) = (outbox.counts(), outbox.oldest_age_seconds());
        json!({ "outbox": name, "duty": outbox.duty, "problem": problem, "counts": counts, "oldest_age_seconds": oldest })
    };
    let mut errors = board.errors.clone();
    errors.extend(board.databases.iter().flat_map(|database| database.errors.clone()));
    json!({
        "problems": problems::of_all(board),
        "is_active": !ours.is_empty() || board.outboxes.is_empty() && board.inbox.values().all(|known| known.is_owner),
        "oldest_age_seconds": board.oldest_age_seconds(),
        "errors": errors,
        "brokers": board.links,
        "wakeups": board.databases.iter().find_map(|database| database.wakeups),
        "counts": board.counts(),
        "estimated": [],
        "outboxes": ours.iter().take(LISTED_OUTBOXES).map(line).collect::<Vec<_>>(),
        "unlisted_outboxes": ours.len().saturating_sub(LISTED_OUTBOXES),
        "outboxes_elsewhere": board.outboxes.len() - ours.len(),
    })
}
