mod overview;

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    inbox,
    outboxes::Outboxes,
    output::{self, Format, print, printable, shortened, table},
};
use crate::{
    postgres::{QueueReport, RowReport, ShutReport, Store, Survey},
    telemetry::ReplicaReport,
};

pub const EXACTLY_COUNTED_ROWS: usize = 100_000;

struct Status {
    survey: Survey,
    replicas: Vec<ReplicaReport>,
    /// The rows that hold the most others, each with how many.
    holders: Vec<(RowReport, u64)>,
    queues: Vec<QueueReport>,
}

pub async fn execute(outboxes: &Outboxes, format: Format) -> Result<()> {
    if outboxes.0[0].acts_on_inbox {
        return outboxes.visit(format, async |store| inbox::status(store, format).await).await;
    }
    if outboxes.only().is_none() {
        return overview::execute(outboxes, format).await;
    }
    let show = async |store: &mut Store| {
        let status = Status::of(store, EXACTLY_COUNTED_ROWS).await?;
        if format.json {
            return output::print_json(&status.to_json());
        }
        print_text(&status)?;
        if status.queues.is_empty() { Ok(()) } else { print(format!("\n{}", inbox::listing(&status.queues))) }
    };
    outboxes.visit(format, show).await
}

impl Status {
    async fn of(store: &mut Store, exact_rows: usize) -> Result<Self> {
        // Among many, few have an inbox, and to ask costs more than all the rest.
        let may_have_inbox = !store.settings.is_one_of_many || !store.settings.inbox.queues.is_empty();
        let queues = if may_have_inbox { inbox::queues(store).await? } else { Vec::new() };
        let survey = store.survey(exact_rows).await?;
        let replicas = ReplicaReport::of_all(&store.replicas().await?);
        let ids: Vec<_> = survey.holders.iter().map(|&(id, _)| id).collect();
        let mut reports = if ids.is_empty() { Vec::new() } else { store.describe_rows(&ids).await? };
        let holder = |&(id, held)| Some((reports.swap_remove(reports.iter().position(|row| row.id == id)?), held));
        Ok(Self { holders: survey.holders.iter().filter_map(holder).collect(), survey, replicas, queues })
    }

    fn to_json(&self) -> Value {
        let Self { survey, replicas, holders, queues } = self;
        let mut report = json!(survey.counts);
        report["estimated"] = json!(survey.estimated);
        report["oldest_pending_age_seconds"] = json!(survey.oldest_age_seconds);
        report["replicas"] = json!(replicas);
        report["inbox"] = json!(queues);
        report["pauses"] = json!(survey.orders.pauses);
        report["paused_rows"] = json!(survey.paused_rows);
        report["replays"] = json!(survey.replays);
        report["shut"] = json!(survey.shut);
        report["unlisted_shut"] = json!(survey.unlisted_shut());
        report["failures"] = json!(survey.failures);
        let held_key =
            |(row, held): &(RowReport, u64)| json!({ "ordering_key": row.ordering_key, "held": held, "held_by": row });
        report["held_keys"] = holders.iter().map(held_key).collect::<Value>();
        report
    }
}

fn print_text(Status { survey, replicas, holders, queues }: &Status) -> Result<()> {
    let has_intake = queues.iter().any(|queue| queue.taken_by.is_some());
    let figure =
        |state, count: u64| if survey.estimated.contains(&state) { format!("~{count}") } else { count.to_string() };
    for pause in &survey.orders.pauses {
        print(format!("PAUSED: {}", printable(&pause.to_string())))?;
    }
    if !survey.orders.pauses.is_empty() {
        print(format!("Rows that wait for `outbox-relay resume`: {}\n", figure("pending", survey.paused_rows)))?;
    }
    print(table(
        ["STATE", "ROWS"],
        survey.counts.by_state().map(|(state, count)| [state.into(), figure(state, count)]),
    ))?;
    if !survey.estimated.is_empty() {
        print("(~ marks an estimate: the table is too large to count quickly)")?;
    }
    print(format!("\nOldest due row: {}\n", survey.oldest_age_seconds.map_or("none".into(), output::age)))?;

    let replica = |replica: &ReplicaReport| {
        let partitions: Vec<_> = replica.partitions.iter().map(u32::to_string).collect();
        let partitions = if replica.is_watching {
            "watching while the outbox rests".into()
        } else if partitions.is_empty() {
            "standing by".into()
        } else {
            format!("publishing partition {}", partitions.join(", "))
        };
        let broker = if !replica.has_broker {
            "DOWN"
        } else if replica.is_blocked {
            "BLOCKED"
        } else if !replica.broker_problems.is_empty() {
            "NOT ALL"
        } else {
            "up"
        };
        let of_brokers = replica.broker_problems.iter().map(|(name, problem)| format!("{name}: {problem}"));
        let problem = replica.problem.clone().or_else(|| of_brokers.reduce(|all, next| format!("{all}; {next}")));
        [replica.name.clone(), partitions, broker.into(), shortened(problem.as_deref(), 160)]
    };
    match replicas.as_slice() {
        [] if has_intake => print("No relay runs the outbox.")?,
        [] => print("No relay is running.")?,
        replicas => print(table(["REPLICA", "ROLE", "BROKER", "PROBLEM"], replicas.iter().map(replica)))?,
    }

    if !survey.replays.is_empty() {
        print(format!("\n{}", super::rows::replay::listing(&survey.replays)))?;
    }
    if !survey.shut.is_empty() {
        let line = |ShutReport { destination, waiting }: &ShutReport| {
            let routing_key = destination.routing_key.as_deref().map_or("(all)".into(), |key| shortened(Some(key), 40));
            let exchange = shortened(Some(&destination.exchange), 40);
            [
                exchange,
                routing_key,
                destination.reason.to_string(),
                figure("pending", *waiting),
                destination.cure().into(),
            ]
        };
        let header = ["SHUT EXCHANGE", "ROUTING KEY", "REASON", "WAITING", "TO MEND"];
        print(format!("\n{}", table(header, survey.shut.iter().map(line))))?;
        if survey.unlisted_shut() > 0 {
            print(format!("and {} more", survey.unlisted_shut()))?;
        }
    }
    if !holders.is_empty() {
        let holder = |(row, held): &(RowReport, u64)| {
            let why =
                row.last_error.clone().or_else(|| row.next_attempt_at.as_ref().map(|time| format!("until {time}")));
            let key = shortened(row.ordering_key.as_deref(), 40);
            [key, figure("held", *held), row.id.to_string(), row.state.clone(), shortened(why.as_deref(), 80)]
        };
        print(format!("\n{}", table(["KEY", "HELD", "BY ROW", "STATE", "WHY"], holders.iter().map(holder))))?;
    }
    if !survey.failures.is_empty() {
        print("\n`outbox-relay failed list` shows the failed rows, and `outbox-relay doctor` how to mend them.")?;
    }
    Ok(())
}
