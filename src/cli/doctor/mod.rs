//! Looks and publishes nothing.

mod broker;
mod inbox;
mod messages;
mod streams;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{
    output::{self, Format, print, printable},
    replay::problem_of,
};
use crate::{
    config::{Settings, SettingsError},
    message::Reason,
    outbox::share::Replica,
    postgres::{
        FailureGroup, Health, Session, ShutReport, Store, Survey, Wakeups, health, missing_steps, probe_wakeups,
    },
};

const OLD_TRANSACTION_SECONDS: f64 = 600.0;
const BLOAT_TUPLES: i64 = 500_000;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    /// Also find the rows that no queue would take, by the output of `rabbitmqctl export_definitions`
    #[arg(long, value_name = "PATH")]
    definitions: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    finding: String,
    cure: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, finding: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Ok, finding: finding.into(), cure: None });
    }

    fn add(&mut self, level: Level, check: &'static str, finding: impl Into<String>, cure: impl Into<String>) {
        self.0.push(Finding { check, level, finding: finding.into(), cure: Some(cure.into()) });
    }

    /// Records an error as a fault.
    fn passed<T>(&mut self, check: &'static str, result: Result<T>, cure: &str) -> Option<T> {
        result.map_err(|error| self.add(Level::Fault, check, format!("{error:#}"), cure)).ok()
    }
}

pub async fn execute(settings: Result<Arc<Settings>, SettingsError>, arguments: Arguments) -> Result<ExitCode> {
    let Arguments { format, definitions } = arguments;
    let mut findings = Findings::default();
    match &settings {
        Ok(settings) => {
            findings.ok("settings", "valid");
            let addressed = check_database(&mut findings, settings, definitions.as_deref()).await.unwrap_or_default();
            for broker in 0..if settings.acts_on_inbox { 1 } else { settings.brokers.len() } {
                broker::check_broker(&mut findings, settings, broker, &addressed).await;
            }
            if !settings.acts_on_inbox {
                streams::check_listed(&mut findings, settings).await;
            }
        }
        Err(SettingsError(problems)) => {
            problems
                .iter()
                .for_each(|problem| findings.add(Level::Fault, "settings", problem, "see docs/configuration.md"));
        }
    }

    let faults = findings.0.iter().filter(|finding| finding.level == Level::Fault).count();
    if format.json {
        output::print_json(&json!({ "ok": faults == 0, "checks": findings.0 }))?;
    } else {
        for Finding { check, level, finding, cure } in &findings.0 {
            let level = ["ok", "warn", "FAULT"][*level as usize];
            print(format!("{level:<6}{check:<14}{}", printable(finding)))?;
            cure.iter().try_for_each(|cure| print(format!("{:20}cure: {}", "", printable(cure))))?;
        }
        print(if faults == 0 { "\nNo fault found.".into() } else { format!("\nFaults found: {faults}.") })?;
    }
    Ok(ExitCode::from(if settings.is_err() { 2 } else { u8::from(faults > 0) }))
}

/// What the rows are addressed to.
#[derive(Default)]
struct Addressed {
    /// By the unpublished ones.
    exchanges: Vec<String>,
    destinations: Vec<[String; 2]>,
}

async fn check_database(
    findings: &mut Findings,
    settings: &Arc<Settings>,
    definitions: Option<&Path>,
) -> Option<Addressed> {
    let health = health(&mut Session::to_any_server(&settings.database), settings).await;
    let health =
        findings.passed("database", health, "check database.url, and that the server is up and lets this role in")?;
    if !check_access(findings, &health) {
        return None;
    }
    let cure = "run `outbox-relay migrate`, or correct the setting that is named";
    let mut store = findings.passed("schema", Store::open(settings.clone()).await, cure)?;
    findings.ok(
        "schema",
        format!(
            "up to date; {} {}",
            if settings.acts_on_inbox { "filling" } else { "relaying" },
            store.shape().full_name
        ),
    );

    inbox::check(findings, &mut store).await;
    if settings.acts_on_inbox {
        return None;
    }

    let shape = store.shape().clone();
    let steps = findings.passed("indexes", missing_steps(store.session(), settings, &shape).await, cure)?;
    let missing: Vec<_> = steps.iter().filter(|step| !step.is_transaction).collect();
    for step in &missing {
        let by_hand = || step.statements.join("; ");
        let cure = if shape.table.is_adopted { "run `outbox-relay migrate --alter-table`".into() } else { by_hand() };
        findings.add(
            Level::Fault,
            "indexes",
            format!("an index is missing or invalid: the one to {}", step.purpose),
            cure,
        );
    }
    for step in steps.iter().filter(|step| step.purpose.contains("rescheduled")) {
        let finding = "a cancelled or rescheduled row is noticed only by the sweep, for want of a trigger";
        let cure = if shape.table.is_adopted {
            "run `outbox-relay migrate --alter-table`".into()
        } else {
            step.statements.join("; ")
        };
        findings.add(Level::Warning, "wake-up", finding, cure);
    }
    if shape.table.column("ordering_key").is_some() && !shape.key_is_indexable() {
        let finding =
            "the ordering key is an expression that cannot be indexed safely, so a held or busy key is slow to resume";
        findings.add(
            Level::Warning,
            "indexes",
            finding,
            "map ordering_key to a column, or to a path into a jsonb column",
        );
    } else if missing.is_empty() {
        findings.ok("indexes", "all present");
    }

    check_wakeups(findings, settings).await;
    check_table(findings, settings, &health);
    check_order(findings, &mut store, &health.role).await;
    check_rows(findings, &mut store).await;
    for refusal in findings.passed("topology", store.refusals().await, cure).unwrap_or_default() {
        let cure = "correct [topology], the broker or the account's permissions, and start a relay anew";
        findings.add(
            Level::Fault,
            "topology",
            format!("when a relay last connected, the broker refused {refusal}"),
            cure,
        );
    }
    messages::check_bodies(findings, &mut store).await;
    if let Some(path) = definitions {
        messages::check_routes(findings, &mut store, path).await;
    }
    let exchanges = findings.passed("rows", store.pending_exchanges().await, "mend the cause that is named")?;
    // A row on which an expression fails is another check's business.
    Some(Addressed { exchanges, destinations: store.destinations().await.unwrap_or_default() })
}

/// Returns whether the table can be looked at.
fn check_access(findings: &mut Findings, health: &Health) -> bool {
    let tls = if health.uses_tls { "with TLS" } else { "without TLS" };
    let server = format!("PostgreSQL {} as {}, {tls}", health.version_name, health.role);
    match health {
        Health { is_standby: true, .. } => {
            findings.add(
                Level::Fault,
                "database",
                format!("{server}: a read-only standby"),
                "point database.url at the primary",
            );
        }
        Health { version: ..140_000, .. } => {
            findings.add(Level::Fault, "database", server, "upgrade to PostgreSQL 14 or later")
        }
        _ => findings.ok("database", server),
    }
    match health.missing_grants.as_slice() {
        [] => findings.ok("grants", "enough to relay"),
        grants => findings.add(Level::Fault, "grants", format!("{} lacks privileges", health.role), grants.join(" ")),
    }
    if health.hides_rows {
        let cure = format!("ALTER ROLE {} BYPASSRLS;", health.role);
        findings.add(
            Level::Fault,
            "row security",
            "a policy can hide rows from the relay, so it refuses to read",
            cure,
        );
    } else {
        findings.ok("row security", "hides nothing");
    }
    findings.0.iter().all(|finding| finding.level != Level::Fault)
}

async fn check_wakeups(findings: &mut Findings, settings: &Settings) {
    let Some(wakeups) = findings.passed("wake-up", probe_wakeups(settings).await, "check the database's log") else {
        return;
    };
    let cure = match wakeups {
        Wakeups::Working => return findings.ok("wake-up", "commits wake the relay, and no pooler is in the way"),
        Wakeups::Pooled => "for the lowest latency, connect the relay to Postgres directly or in session mode",
        Wakeups::NoTrigger => "for the lowest latency, run `outbox-relay migrate --alter-table`",
        Wakeups::PreparedTransactions => "none is needed; lower relay.poll_interval for lower latency",
    };
    findings.add(Level::Warning, "wake-up", wakeups.explanation(), cure);
}

fn check_table(findings: &mut Findings, settings: &Settings, health: &Health) {
    match health.oldest_transaction_seconds.filter(|&age| age > OLD_TRANSACTION_SECONDS) {
        Some(age) => {
            let finding = format!("one has been open for {}, and vacuum must wait for it", output::age(age));
            findings.add(
                Level::Warning,
                "transactions",
                finding,
                "find it in pg_stat_activity by xact_start, and end it",
            );
        }
        None => findings.ok("transactions", "none that this role can see is old"),
    }
    let tuples = format!("{} dead tuples to {} rows", health.dead_tuples, health.live_rows);
    if health.dead_tuples > BLOAT_TUPLES.max(health.live_rows) {
        findings.add(
            Level::Warning,
            "bloat",
            tuples,
            format!("VACUUM {}; and check that autovacuum runs", settings.table.name),
        );
    } else {
        findings.ok("bloat", tuples);
    }
    // A relay that marks by deleting leaves the same statistics, but only once it has run.
    let is_emptied_by_others =
        health.deleted_rows > 0 && health.updated_rows == 0 && health.live_rows <= health.deleted_rows / 100;
    if settings.table.is_adopted && is_emptied_by_others {
        let finding = "nearly every row was deleted and none updated; unless a relay did that, the producer deletes \
                       in the transaction that inserts, and no poller can see those rows";
        findings.add(
            Level::Warning,
            "producer",
            finding,
            "turn the producer's delete off; see docs/existing-tables.md",
        );
    }
}

async fn check_order(findings: &mut Findings, store: &mut Store, role: &str) {
    let shape = store.shape().clone();
    let sequence = shape.position().and_then(|column| column.sequence.as_deref()).unwrap_or_default();
    match findings.passed("order", shape.disorder(store.session()).await, "mend the cause that is named") {
        Some(Some((problem, cure))) => findings.add(Level::Fault, "order", problem, cure),
        Some(None) if !shape.may_read_sequence => {
            let finding =
                "the relay cannot read the position's sequence, so it would be slow to notice it being set back";
            findings.add(Level::Warning, "order", finding, format!("GRANT SELECT ON SEQUENCE {sequence} TO {role};"));
        }
        Some(None) => findings.ok("order", "a sequence gives out the positions one by one"),
        None => {}
    }
}

fn check_replicas(findings: &mut Findings, survey: &Survey) {
    let is_publishing = |replica: &&Replica| replica.slots != 0 && replica.ready && replica.report.problem.is_none();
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

async fn check_rows(findings: &mut Findings, store: &mut Store) {
    let looked = async { Ok((store.first_page(100).await?, store.survey(5_000).await?)) }.await;
    let Some((_, survey)) = findings.passed("rows", looked, "mend the cause that is named") else { return };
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
        findings.add(Level::Fault, "rows", finding, format!("{cure}; then: {}", group.retry_command("")));
    }
}
