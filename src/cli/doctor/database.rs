//! The server, the role, the schema and the table.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::{Findings, Level, inbox, messages, rows::check_rows};
use crate::{
    cli::output,
    config::Settings,
    postgres::{Health, Session, Store, Tour, Wakeups, health, missing_steps, probe_wakeups},
};

const OLD_TRANSACTION_SECONDS: f64 = 600.0;
const SCHEMA_CURE: &str = "run `outbox-relay migrate` as that says, or correct the setting that is named";
const BLOAT_TUPLES: i64 = 500_000;

/// What the rows are addressed to.
#[derive(Default)]
pub struct Addressed {
    /// By the unpublished ones.
    pub exchanges: BTreeSet<String>,
    pub destinations: BTreeSet<[String; 2]>,
}

pub async fn check_database(
    findings: &mut Findings,
    tour: &mut Tour,
    settings: &Arc<Settings>,
    definitions: Option<&Path>,
) -> Option<Addressed> {
    let health = match settings.is_one_of_many {
        true => async { health(tour.session(settings).await?, settings).await }.await,
        false => health(&mut Session::to_any_server(&settings.database), settings).await,
    };
    let health =
        findings.passed("database", health, "check database.url, and that the server is up and lets this role in")?;
    if !check_access(findings, &health) {
        return None;
    }
    let checked =
        tour.visit(settings, async |store| Ok(check_outbox(findings, store, &health, definitions).await)).await;
    findings.passed("schema", checked, SCHEMA_CURE)?
}

async fn check_outbox(
    findings: &mut Findings,
    store: &mut Store,
    health: &Health,
    definitions: Option<&Path>,
) -> Option<Addressed> {
    let (settings, cure) = (&store.settings.clone(), SCHEMA_CURE);
    findings.ok(
        "schema",
        format!(
            "up to date; {} {}",
            if settings.acts_on_inbox { "filling" } else { "relaying" },
            store.shape.full_name
        ),
    );

    if !(settings.is_one_of_many && settings.inbox.queues.is_empty()) {
        inbox::check(findings, store).await;
    }
    if settings.acts_on_inbox {
        return None;
    }

    let shape = store.shape.clone();
    let steps = findings.passed("indexes", missing_steps(&mut store.session, settings, &shape).await, cure)?;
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

    match settings.is_one_of_many {
        false => check_wakeups(findings, settings, Some(&settings.table.name)).await,
        true if shape.has_wakeup_trigger() => {}
        true => judge_wakeups(findings, Wakeups::NoTrigger),
    }
    if settings.is_one_of_many && !shape.may_read_sequence {
        let finding = "it can never rest, as the relay cannot read its position's sequence";
        findings.add(Level::Warning, "order", finding, "run `outbox-relay migrate --grants`");
    }
    check_table(findings, settings, health);
    check_order(findings, store, &health.role).await;
    check_rows(findings, store).await;
    for refusal in findings.passed("topology", store.refusals().await, cure).unwrap_or_default() {
        let cure = "correct [topology], the broker or the account's permissions, and start a relay anew";
        findings.add(
            Level::Fault,
            "topology",
            format!("when a relay last connected, the broker refused {refusal}"),
            cure,
        );
    }
    messages::check_bodies(findings, store).await;
    if let Some(path) = definitions {
        messages::check_routes(findings, store, path).await;
    }
    let exchanges = findings.passed("rows", store.pending_exchanges().await, "mend the cause that is named")?;
    // A row on which an expression fails is another check's business.
    let destinations = store.destinations().await.unwrap_or_default();
    Some(Addressed { exchanges: exchanges.into_iter().collect(), destinations: destinations.into_iter().collect() })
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
    findings.faults() == 0
}

pub async fn check_wakeups(findings: &mut Findings, settings: &Settings, table: Option<&str>) {
    let probed = findings.passed("wake-up", probe_wakeups(&settings.database, table).await, "check the database's log");
    probed.into_iter().for_each(|wakeups| judge_wakeups(findings, wakeups));
}

fn judge_wakeups(findings: &mut Findings, wakeups: Wakeups) {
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
    let shape = store.shape.clone();
    let sequence = shape.position().and_then(|column| column.sequence.as_deref()).unwrap_or_default();
    match findings.passed("order", shape.disorder(&mut store.session).await, "mend the cause that is named") {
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
