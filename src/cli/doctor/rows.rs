//! The replicas, and the rows that wait or have failed.

use super::{Findings, Level};
use crate::{
    cli::{output, rows::replay::problem_of},
    message::Reason,
    outbox::share::Replica,
    postgres::{CHEAPLY_COUNTED_ROWS, FailureGroup, ShutReport, Store, Survey},
};

fn check_replicas(findings: &mut Findings, survey: &Survey) {
    let is_publishing = |replica: &&Replica| {
        (replica.slots != 0 || replica.is_watching) && replica.ready && replica.report.problem.is_none()
    };
    let active = survey.replicas.iter().filter(is_publishing).count();
    for Replica { name, slots, report, .. } in &survey.replicas {
        if let Some(problem) = &report.problem {
            let level = if *slots != 0 || active == 0 { Level::Fault } else { Level::Warning };
            findings.add(level, "replicas", format!("{name}: {problem}"), "mend that; the relay goes on by itself");
        }
    }
    for Replica { name, report, .. } in survey.replicas.iter().filter(|replica| replica.report.problem.is_none()) {
        for (broker, problem) in &report.broker_problems {
            let finding = format!("{name} lacks the broker {broker}: {problem}");
            findings.add(Level::Warning, "replicas", finding, "mend that; its rows then go by themselves");
        }
    }
    match active {
        0 => findings.add(
            Level::Warning,
            "replicas",
            "no relay is publishing",
            "start `outbox-relay run`, or read its log",
        ),
        _ => findings.ok("replicas", format!("{active} publishing, {} standing by", survey.replicas.len() - active)),
    }
    for pause in &survey.orders.pauses {
        findings.add(Level::Warning, "pauses", pause.to_string(), "run `outbox-relay resume` when that is over");
    }
    for (number, problem) in survey.replays.iter().filter_map(|replay| Some((replay.number, problem_of(replay)?))) {
        let cure = format!("mend that and it goes on by itself, or run `outbox-relay replay stop {number}`");
        findings.add(Level::Fault, "replays", format!("replay {number} cannot send {problem}"), cure);
    }
    if survey.unlisted_shut() > 0 {
        let finding = format!("{} more are shut than are listed here", survey.unlisted_shut());
        findings.add(Level::Fault, "destinations", finding, "mend those that are listed, which may share their queue");
    }
    for ShutReport { destination, waiting } in &survey.shut {
        let finding =
            format!("{destination} is shut ({}), with {} waiting", destination.reason, output::rows(*waiting));
        findings.add(
            Level::Fault,
            "destinations",
            finding,
            format!("{}; its rows then go by themselves", destination.cure()),
        );
    }
}

pub async fn check_rows(findings: &mut Findings, store: &mut Store) {
    let looked = async {
        Ok((store.first_page(100).await?, store.survey(CHEAPLY_COUNTED_ROWS).await?, store.replicas().await?))
    }
    .await;
    let Some((_, survey, replicas)) = findings.passed("rows", looked, "mend the cause that is named") else { return };
    let survey = Survey { replicas, ..survey };
    check_replicas(findings, &survey);
    if survey.failures.is_empty() {
        findings.ok("rows", "none is retrying or dead");
    }
    let is_shut = |group: &&FailureGroup| {
        group.dead == 0 && survey.shut.iter().any(|shut| shut.destination.covers(&group.exchange, &group.routing_key))
    };
    for group in survey.failures.iter().filter(|group| !is_shut(group)) {
        let finding = format!(
            "{}: {} retrying and {} dead, for exchange {:?} with routing key {:?}",
            group.reason, group.retrying, group.dead, group.exchange, group.routing_key
        );
        let cure = Reason::named(&group.reason).map_or("see `outbox-relay failed list`", Reason::cure);
        findings.add(
            Level::Fault,
            "rows",
            finding,
            format!("{cure}; then: {}", group.retry_command(store.settings.label())),
        );
    }
}
