//! Looks and publishes nothing.

mod broker;
mod database;
mod findings;
mod inbox;
mod messages;
mod rows;
mod streams;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Result;

use self::{
    database::{Addressed, check_database, check_wakeups},
    findings::{Findings, Level},
};
use super::{
    outboxes::{NO_OUTBOX, Outboxes},
    output::Format,
};
use crate::{
    config::{Broker, Settings, SettingsError},
    postgres::Tour,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    /// Also find the rows that no queue would take, by the output of `rabbitmqctl export_definitions`
    #[arg(long, value_name = "PATH")]
    definitions: Option<PathBuf>,
}

pub async fn execute(outboxes: Result<Outboxes, SettingsError>, arguments: Arguments) -> Result<ExitCode> {
    let (mut findings, definitions) = (Findings::default(), arguments.definitions.as_deref());
    match outboxes.as_ref().map(|outboxes| (outboxes, outboxes.only())) {
        Ok((_, Some(settings))) => {
            findings.ok("settings", "valid");
            let addressed = check_database(&mut findings, &mut Tour::default(), settings, definitions).await;
            check_brokers(&mut findings, settings, &addressed.unwrap_or_default()).await;
        }
        Ok((outboxes, None)) => check_many(&mut findings, outboxes, definitions).await,
        Err(SettingsError(problems)) => {
            problems
                .iter()
                .for_each(|problem| findings.add(Level::Fault, "settings", problem, "see docs/configuration.md"));
        }
    }
    findings.print(arguments.format)?;
    Ok(ExitCode::from(if outboxes.is_err() { 2 } else { u8::from(findings.faults() > 0) }))
}

/// What outboxes share is looked at once.
async fn check_many(findings: &mut Findings, outboxes: &Outboxes, definitions: Option<&Path>) {
    findings.ok("settings", "valid");
    let mut by_brokers: Vec<(Arc<Settings>, Addressed)> = Vec::new();
    for settings in &outboxes.0 {
        if !by_brokers.iter().any(|(known, _)| has_same_brokers(known, settings)) {
            by_brokers.push((settings.clone(), Addressed::default()));
        }
    }
    let (mut last, has_many_databases) = (None::<Arc<Settings>>, Settings::by_database(&outboxes.0).len() > 1);
    let check = async |tour: &mut Tour, settings: &Arc<Settings>| {
        let mut own = Findings::default();
        let Some(addressed) = check_database(&mut own, tour, settings, definitions).await else { return Ok(own) };
        if last.replace(settings.clone()).is_none_or(|last| !last.database.is_reached_like(&settings.database)) {
            let name = has_many_databases.then(|| format!("as {} reaches it", settings.name));
            findings.of_server(name, async |findings| check_wakeups(findings, settings, None).await).await;
        }
        for (_, all) in by_brokers.iter_mut().filter(|(known, _)| has_same_brokers(known, settings)) {
            all.exchanges.extend(addressed.exchanges.iter().cloned());
            all.destinations.extend(addressed.destinations.iter().cloned());
        }
        Ok(own)
    };
    let answers = outboxes.ask(Tour::impatient(), check).await;
    if answers.is_empty() {
        findings.add(Level::Warning, "schema", "there is no outbox", NO_OUTBOX);
    }
    for answer in answers {
        let (name, mut failed) = (answer.name().to_owned(), Findings::default());
        let own = failed.passed("database", answer.result, "check database.url, and that the server is up");
        findings.merge(&name, own.unwrap_or(failed));
    }
    for (settings, addressed) in &by_brokers {
        let name = (by_brokers.len() > 1).then(|| format!("as {} reaches it", settings.name));
        findings.of_server(name, async |findings| check_brokers(findings, settings, addressed).await).await;
    }
    findings.put_worst_first();
}

fn has_same_brokers(one: &Settings, other: &Settings) -> bool {
    let is_same = |(one, other): (&Broker, &Broker)| {
        one.is_reached_like(other) && (&one.exchanges, &one.topology) == (&other.exchanges, &other.topology)
    };
    one.streams.names == other.streams.names
        && one.brokers.len() == other.brokers.len()
        && one.brokers.iter().zip(&other.brokers).all(is_same)
}

async fn check_brokers(findings: &mut Findings, settings: &Settings, addressed: &Addressed) {
    for broker in 0..if settings.acts_on_inbox { 1 } else { settings.brokers.len() } {
        let name = (settings.brokers.len() > 1).then(|| settings.brokers[broker].name.clone());
        findings
            .of_server(name, async |findings| broker::check_broker(findings, settings, broker, addressed).await)
            .await;
    }
    if !settings.acts_on_inbox {
        streams::check_listed(findings, settings).await;
    }
}
