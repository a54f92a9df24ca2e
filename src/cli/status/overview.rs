//! `status` for many outboxes: a line for each that needs a look, the worst first.

use std::cmp::Reverse;

use anyhow::Result;
use serde_json::json;

use super::Status;
use crate::{
    cli::{
        outboxes::{Answer, NO_OUTBOX, Outboxes, all_succeeded},
        output::{self, Format, print, shortened, table},
        rows::replay::problem_of,
    },
    postgres::{CHEAPLY_COUNTED_ROWS, Counts, Tour},
};

const LISTED: usize = 30;

pub async fn execute(outboxes: &Outboxes, format: Format) -> Result<()> {
    let look = async |tour: &mut Tour, settings: &_| {
        tour.visit(settings, async |store| Status::of(store, CHEAPLY_COUNTED_ROWS).await).await
    };
    let mut answers = outboxes.ask(Tour::impatient(), look).await;
    answers.sort_by_cached_key(|answer| {
        let badness = |status: &Status| {
            let survey = &status.survey;
            let own = survey.counts.badness(
                status.problem().is_some(),
                !survey.shut.is_empty(),
                survey.oldest_age_seconds.unwrap_or(0.0),
            );
            (own, status.remark().is_some())
        };
        Reverse((answer.result.is_err(), answer.result.as_ref().ok().map(badness)))
    });
    let total = answers
        .iter()
        .flat_map(|answer| &answer.result)
        .map(|status| status.survey.counts)
        .fold(Counts::default(), Counts::plus);
    if format.json {
        let own = |answer: &Answer<Status>| {
            let result = answer.result.as_ref().ok().map(Status::to_json);
            json!({ "outbox": answer.name(), "result": result, "error": answer.error() })
        };
        let mut report = json!(total);
        report["outboxes"] = answers.iter().map(own).collect();
        output::print_json(&report)?;
    } else if answers.is_empty() {
        print(NO_OUTBOX)?;
    } else {
        print_text(&answers, total)?;
    }
    all_succeeded(answers.iter())
}

fn print_text(answers: &[Answer<Status>], total: Counts) -> Result<()> {
    let line = |name: &str, counts: Option<Counts>, oldest: Option<f64>, remark: &str| {
        let [pending, scheduled, retrying, held, dead, _] =
            counts.map_or([(); 6].map(|()| "-".into()), |counts| counts.by_state().map(|(_, rows)| rows.to_string()));
        [
            name.into(),
            pending,
            scheduled,
            retrying,
            held,
            dead,
            oldest.map_or("-".into(), output::age),
            shortened(Some(remark), 160),
        ]
    };
    let of_outbox = |answer: &Answer<Status>| match &answer.result {
        Ok(status @ Status { survey, .. }) => {
            let remark = status.problem().or_else(|| status.remark()).unwrap_or_else(|| status.doing());
            line(answer.name(), Some(survey.counts), survey.oldest_age_seconds, &remark)
        }
        Err(error) => line(answer.name(), None, None, &format!("{error:#}")),
    };
    let oldest =
        answers.iter().filter_map(|answer| answer.result.as_ref().ok()?.survey.oldest_age_seconds).reduce(f64::max);
    let unlisted = answers.len().saturating_sub(LISTED);
    let remark = if unlisted > 0 { format!("{unlisted} are not listed; --json has them") } else { " ".into() };
    let lines = answers.iter().take(LISTED).map(of_outbox).chain([line(
        &format!("(all {})", answers.len()),
        Some(total),
        oldest,
        &remark,
    )]);
    print(table(["OUTBOX", "PENDING", "SCHEDULED", "RETRYING", "HELD", "DEAD", "OLDEST", "STATE"], lines))?;
    print("\n`outbox-relay status --outbox NAME` shows one in full.")
}

impl Status {
    /// Why no row can go.
    fn problem(&self) -> Option<String> {
        let at_work = || self.replicas.iter().filter(|replica| replica.is_watching || !replica.partitions.is_empty());
        let problems: Option<Vec<_>> =
            at_work().map(|replica| Some(format!("{}: {}", replica.name, replica.problem.as_ref()?))).collect();
        if self.replicas.is_empty() { Some("no relay is running".into()) } else { problems?.into_iter().next() }
    }

    fn remark(&self) -> Option<String> {
        let survey = &self.survey;
        let of_brokers = self.replicas.iter().flat_map(|replica| &replica.broker_problems);
        (survey.orders.pauses.iter().map(ToString::to_string))
            .chain(survey.shut.iter().map(|shut| format!("{} is shut ({})", shut.destination, shut.destination.reason)))
            .chain(survey.failures.iter().map(|group| format!("rows have failed ({})", group.reason)))
            .chain(of_brokers.filter(|_| survey.counts.pending > 0).map(|(name, problem)| format!("{name}: {problem}")))
            .chain(
                survey
                    .replays
                    .iter()
                    .filter_map(|replay| Some(format!("replay {} cannot send {}", replay.number, problem_of(replay)?))),
            )
            .chain(survey.replays.iter().map(|replay| format!("replay {} is running", replay.number)))
            .next()
    }

    fn doing(&self) -> String {
        let owners: Vec<_> = self
            .replicas
            .iter()
            .filter(|replica| !replica.partitions.is_empty())
            .map(|replica| &*replica.name)
            .collect();
        if owners.is_empty() { "resting".into() } else { format!("published by {}", owners.join(", ")) }
    }
}
