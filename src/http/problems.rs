//! What is wrong, in a few words each. The worst comes first.

use crate::{
    postgres::{LATE_SECONDS, QueueReport},
    telemetry::{Board, Job, LinkId, OutboxBoard, ReplicaReport},
};

const OF_JOBS: [(Job, &str); 11] = [
    (Job::Database, "The database is unreachable"),
    (Job::Watching, "A database cannot be looked at"),
    (Job::Broker, "The broker is unreachable"),
    (Job::Reading, "Rows cannot be read"),
    (Job::Marking, "Rows cannot be marked"),
    (Job::Streams, "A stream takes no rows"),
    (Job::Sweeping, "Some rows may be missed"),
    (Job::Checking, "Some rows may be missed or out of order"),
    (Job::Counting, "Rows cannot be counted"),
    (Job::Pruning, "Old rows cannot be deleted"),
    (Job::Replaying, "A replay cannot be read or recorded"),
];

pub fn of_one(board: &Board, outbox: &OutboxBoard) -> Vec<String> {
    let errors = board.errors_of(outbox);
    // A broker that is away during a pause is no surprise, so this outranks it.
    let mut problems = those([(outbox.is_paused(), "Publishing is paused")]);
    problems.extend(those(OF_JOBS.map(|(job, problem)| (errors.contains_key(&job), problem))));
    problems.extend(of_links(board, &outbox.links));
    let is_stuck = |replica: &ReplicaReport| !replica.partitions.is_empty() && replica.problem.is_some();
    if problems.is_empty() && outbox.replicas.iter().any(is_stuck) {
        problems.push("The replica that should publish cannot".into());
    }
    let mut problems = [problems, of_rows(outbox), of_inbox(board)].concat();
    let mut seen = std::collections::HashSet::new();
    problems.retain(|problem| seen.insert(problem.clone()));
    problems
}

pub fn of_all(board: &Board) -> Vec<String> {
    let is_unwatched = board.databases.iter().any(|database| database.errors.contains_key(&Job::Watching));
    let mut problems = those([(is_unwatched, OF_JOBS[1].1)]);
    problems.extend(of_links(board, &(0..board.links.len()).collect::<Vec<_>>()));
    let failing = board.ours().filter(|(_, outbox)| !outbox.errors.is_empty()).count();
    let troubled = board.ours().filter(|(_, outbox)| outbox.errors.is_empty() && !of_rows(outbox).is_empty()).count();
    problems.extend(counted(failing as u64, ["outbox is", "outboxes are"], "failing"));
    problems.extend(counted(troubled as u64, ["outbox needs", "outboxes need"], "a look"));
    [problems, of_inbox(board)].concat()
}

pub fn of_rows(outbox: &OutboxBoard) -> Vec<String> {
    let mut replays = outbox.survey.iter().flat_map(|survey| &survey.replays);
    let mut problems = those([
        (outbox.is_paused(), "Publishing is paused"),
        (outbox.shut.len() == 1, "A destination is shut"),
        (outbox.shut.len() > 1, "Several destinations are shut"),
    ]);
    problems.extend(counted(outbox.counts().dead, ["row is", "rows are"], "dead"));
    problems.extend(counted(outbox.counts().retrying, ["row is", "rows are"], "retrying"));
    problems.extend(those([
        (!outbox.is_paused() && !outbox.pauses.is_empty(), "An exchange is paused"),
        (replays.any(|replay| replay.failed_id.is_some()), "A replay has rows that fail"),
        (outbox.oldest_age_seconds() > LATE_SECONDS, "Delivery is more than a minute behind"),
    ]));
    problems
}

fn of_links(board: &Board, links: &[LinkId]) -> Vec<String> {
    let problem = |&link: &LinkId| {
        let link = &board.links[link];
        let what = link
            .error
            .as_ref()
            .map(|_| "unreachable")
            .or(link.blocked_reason.as_ref().map(|_| "blocking publishers"))?;
        Some(if links.len() > 1 {
            format!("The broker {} is {what}", link.name)
        } else {
            format!("The broker is {what}")
        })
    };
    links.iter().filter_map(problem).collect()
}

fn of_inbox(board: &Board) -> Vec<String> {
    let any_queue =
        |is_so: fn(&QueueReport) -> bool| board.inbox.values().filter_map(|known| known.survey.as_ref()).any(is_so);
    those([
        (board.inbox.values().any(|known| known.problem().is_some()), "A queue is not reaching the inbox"),
        (any_queue(|rows| rows.dead + rows.retrying > 0), "The inbox has rows that fail"),
        (any_queue(|rows| rows.is_paused), "The intake is paused"),
        (any_queue(|rows| rows.oldest_age_seconds > Some(LATE_SECONDS)), "The workers are more than a minute behind"),
    ])
}

fn those<const COUNT: usize>(problems: [(bool, &str); COUNT]) -> Vec<String> {
    problems.into_iter().filter(|(is_so, _)| *is_so).map(|(_, problem)| problem.into()).collect()
}

fn counted(count: u64, [one, many]: [&str; 2], what: &str) -> Option<String> {
    (count > 0).then(|| format!("{count} {} {what}", if count == 1 { one } else { many }))
}
