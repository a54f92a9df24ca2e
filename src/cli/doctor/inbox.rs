//! Whether each of the inbox's queues is being taken, and its rows worked off.

use anyhow::Result;

use super::{Findings, Level};
use crate::{
    amqp::Consumer,
    cli::{inbox::queues, output},
    config::Settings,
    postgres::{QueueReport, Store},
};

const LATE_SECONDS: f64 = 300.0;

pub async fn check(findings: &mut Findings, store: &mut Store) {
    let settings = store.settings.clone();
    let reports = findings.passed("inbox", queues(store).await, "mend the cause that is named").unwrap_or_default();
    for queue in &settings.inbox.queues {
        let report = reports.iter().find(|report| report.queue == *queue);
        let is_to_be_declared =
            report.is_none() && settings.main_broker().topology.queues.iter().any(|declared| declared.name == *queue);
        let counted = if is_to_be_declared { Ok(None) } else { consumers(&settings, queue).await };
        let consumers = findings
            .passed("inbox", counted, "mend the cause that is named, or correct inbox.queues")
            .flatten()
            .unwrap_or(0);
        if consumers > report.is_some_and(|report| report.is_taking).into() {
            let finding =
                format!("{queue:?} has another consumer; unless it is a stream, the inbox gets only a part of it");
            findings.add(Level::Warning, "inbox", finding, "stop that consumer, or give it a queue of its own");
        }
        if report.is_none_or(|report| report.taken_by.is_none()) {
            findings.add(
                Level::Warning,
                "inbox",
                format!("no relay takes {queue:?}"),
                "start `outbox-relay run`, or read its log",
            );
        }
    }
    if settings.acts_on_inbox && settings.inbox.queues.is_empty() {
        findings.add(Level::Warning, "inbox", "the settings list no queue", "set inbox.queues");
    }
    reports.iter().for_each(|report| check_queue(findings, report));
}

async fn consumers(settings: &Settings, queue: &str) -> Result<Option<u32>> {
    let mut consumer = Consumer::open(settings.main_broker(), "doctor", 0, queue).await?;
    let count = consumer.other_consumers().await;
    consumer.close().await;
    count
}

fn check_queue(findings: &mut Findings, report: &QueueReport) {
    let QueueReport { queue, retrying, dead, .. } = report;
    match (&report.pause, &report.problem, &report.taken_by) {
        (Some(pause), ..) => {
            findings.add(
                Level::Warning,
                "inbox",
                format!("{queue:?} was {pause}"),
                "run `outbox-relay resume --inbox` when that is over",
            );
        }
        (_, Some(problem), _) => findings.add(
            Level::Fault,
            "inbox",
            format!("{queue:?}: {problem}"),
            "mend that; the messages wait in the queue",
        ),
        (_, _, Some(replica)) => findings.ok("inbox", format!("{replica} takes {queue:?}")),
        _ => {}
    }
    if retrying + dead > 0 {
        let cure = "see `outbox-relay failed list --inbox`, then retry or discard them";
        findings.add(
            if *dead > 0 { Level::Fault } else { Level::Warning },
            "inbox",
            format!("{queue:?} has {retrying} retrying and {dead} dead rows"),
            cure,
        );
    }
    if let Some(age) = report.oldest_age_seconds.filter(|&age| age > LATE_SECONDS) {
        let finding = format!("a row of {queue:?} has waited for {}", output::age(age));
        findings.add(Level::Warning, "inbox", finding, "start a worker for that queue, or more of them");
    }
}
