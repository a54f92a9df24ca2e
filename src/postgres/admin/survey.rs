//! Counts by state, at a cost that does not grow with the table.
//!
//! A small backlog is counted. A large one is cut into spans of ids, and the first rows of each
//! span stand for the rest of it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use serde::Serialize;
use sqlx::postgres::PgRow;

use super::rows::replay::ReplayReport;
use crate::{
    message::{Key, RowId, Shut},
    outbox::{Orders, Span, share::Replica},
    postgres::{
        Store,
        connection::{Fields, Literal},
        mapping::{Care, Sql},
    },
};

/// As many rows as can be counted every few seconds, or for each of many outboxes.
pub const CHEAPLY_COUNTED_ROWS: usize = 5_000;
const SPANS: i128 = 100;
const ROWS_A_SPAN: usize = 50;
const MAX_FAILURES_COUNTED: usize = 500_000;
const WORST_KEYS: usize = 10;
pub const LATE_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub pending: u64,
    pub scheduled: u64,
    pub retrying: u64,
    pub held: u64,
    pub dead: u64,
    pub published: u64,
}

impl Counts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            pending: self.pending + other.pending,
            scheduled: self.scheduled + other.scheduled,
            retrying: self.retrying + other.retrying,
            held: self.held + other.held,
            dead: self.dead + other.dead,
            published: self.published + other.published,
        }
    }

    /// Orders outboxes by how much they need an operator.
    pub fn badness(self, is_failing: bool, has_shut: bool, oldest_age_seconds: f64) -> impl Ord + use<> {
        let is_late = oldest_age_seconds > LATE_SECONDS;
        (is_failing, self.dead, is_late, has_shut, self.retrying, oldest_age_seconds as u64, self.pending + self.held)
    }

    pub fn by_state(self) -> [(&'static str, u64); 6] {
        [
            ("pending", self.pending),
            ("scheduled", self.scheduled),
            ("retrying", self.retrying),
            ("held", self.held),
            ("dead", self.dead),
            ("published", self.published),
        ]
    }
}

#[derive(Clone, Serialize)]
pub struct FailureGroup {
    pub exchange: String,
    pub routing_key: String,
    pub reason: String,
    pub retrying: u64,
    pub dead: u64,
}

impl FailureGroup {
    /// Safe to paste into a shell, whatever the row's text is.
    pub fn retry_command(&self, outbox: &str) -> String {
        let option = |name: &str, text: &str| match text.contains(char::is_control) {
            true => String::new(),
            false => format!(" --{name}='{}'", text.replace('\'', r"'\''")),
        };
        let destination = option("exchange", &self.exchange) + &option("routing-key", &self.routing_key);
        let outbox = if outbox.is_empty() { String::new() } else { option("outbox", outbox) };
        format!("outbox-relay failed retry{outbox} --reason={}{destination}", self.reason)
    }
}

#[derive(Clone, Serialize)]
pub struct ShutReport {
    #[serde(flatten)]
    pub destination: Shut,
    /// The due rows for it. An estimate whenever the pending count is one.
    pub waiting: u64,
}

#[derive(Clone, Default)]
pub struct Survey {
    pub replicas: Vec<Replica>,
    pub shut: Vec<ShutReport>,
    pub orders: Orders,
    /// Those that are running.
    pub replays: Vec<ReplayReport>,
    /// The pending rows that are for a paused exchange, or behind one that is.
    pub paused_rows: u64,
    /// The pending, retrying and held rows, with the busiest exchange first.
    pub waiting_by_exchange: Vec<(String, u64)>,
    /// The pending rows that wait for no pause and no shut destination, and those of replays that move.
    pub sendable: u64,
    pub counts: Counts,
    /// The states whose counts are estimates.
    pub estimated: Vec<&'static str>,
    /// How long the oldest pending or retrying row has been due, unless it waits for a pause.
    pub oldest_age_seconds: Option<f64>,
    /// The rows that hold the most others, each with how many.
    pub holders: Vec<(RowId, u64)>,
    pub failures: Vec<FailureGroup>,
}

impl Survey {
    /// How many more destinations are shut than `shut` lists.
    pub fn unlisted_shut(&self) -> usize {
        self.replicas.iter().map(|replica| replica.report.shut_count.saturating_sub(replica.report.shut.len())).sum()
    }
}

struct Sampled {
    span: usize,
    id: RowId,
    key: Option<Key>,
    state: String,
    is_delivered: bool,
    age_seconds: Option<f64>,
    holder: Option<RowId>,
    destination: Option<[String; 2]>,
    head_exchange: Option<String>,
}

impl Store {
    /// Counts are exact up to `exact_rows` rows.
    pub async fn survey(&mut self, exact_rows: usize) -> Result<Survey> {
        let mut survey = Survey { replicas: self.roster().await?, orders: self.orders().await?, ..Survey::default() };
        if !survey.orders.replays.is_empty() {
            survey.replays = self.replays().await?.into_iter().filter(ReplayReport::is_running).collect();
        }
        for destination in survey.replicas.iter().flat_map(|replica| &replica.report.shut) {
            if !survey.shut.iter().any(|known| known.destination == *destination) {
                survey.shut.push(ShutReport { destination: destination.clone(), waiting: 0 });
            }
        }
        let extent =
            self.run("extent", |sql| sql.render(include_str!("sql/extent.sql"), &[]), &[exact_rows.into()]).await?;
        let mut fields = Fields::of_first(&extent)?;
        let ends: Option<(RowId, RowId)> = fields.take::<Option<_>>()?.zip(fields.take()?);
        let (counted, estimate): (Option<i64>, i64) = (fields.take()?, fields.take()?);

        let mut unpublished = 0;
        if let Some((low, high)) = ends {
            unpublished = self.count_unpublished(&mut survey, Span { low, high }, exact_rows).await?;
            self.group_failures(&mut survey).await?;
        }
        let is_moving = |replay: &&ReplayReport| replay.failed_id.is_none() && survey.orders.pauses.is_empty();
        survey.sendable += survey.replays.iter().filter(is_moving).map(ReplayReport::left).sum::<u64>();
        let exact_total = counted.filter(|&count| count <= exact_rows as i64);
        if exact_total.is_none() {
            survey.estimated.push("published");
        }
        if self.shape.table.pending != "true" {
            let total = exact_total.unwrap_or(estimate.max(counted.unwrap_or(0)));
            survey.counts.published = (total.max(0) as u64).saturating_sub(unpublished);
        }
        Ok(survey)
    }

    /// Returns how many rows are unpublished.
    async fn count_unpublished(&mut self, survey: &mut Survey, all: Span, exact_rows: usize) -> Result<u64> {
        const COUNTING: &str = "SELECT count(*) FROM (SELECT FROM {table} t WHERE ({pending}) AND {position} >= $1::int8 ORDER BY {position} LIMIT $2::int8) t";
        let counted =
            self.run("count", |sql| sql.render(COUNTING, &[]), &[all.low.into(), (exact_rows + 1).into()]).await?;
        let is_exact = Fields::of_first(&counted)?.take::<i64>()? <= exact_rows as i64;
        let (spans, limit) = if is_exact { (vec![all], exact_rows + 1) } else { (split(all), ROWS_A_SPAN) };
        let arguments = [
            Literal::array(spans.iter().map(|span| span.low)),
            Literal::array(spans.iter().map(|span| span.high)),
            limit.into(),
            (!is_exact).into(),
            (!survey.shut.is_empty()).into(),
            self.settings.default_exchange.as_str().into(),
            (!survey.orders.pauses.is_empty()).into(),
        ];
        let sample: Vec<Sampled> =
            self.run("sample", sample, &arguments).await?.iter().map(sampled).collect::<Result<_>>()?;

        let (mut by_state, mut held_by) = (HashMap::<&str, f64>::new(), HashMap::<RowId, f64>::new());
        let (mut holder_of_key, mut waiting, mut sendable) = (HashMap::new(), vec![0.0; survey.shut.len()], 0.0);
        let (mut by_exchange, mut paused_keys, mut paused) = (HashMap::<&str, f64>::new(), HashSet::new(), 0.0);
        for rows in sample.chunk_by(|one, next| one.span == next.span) {
            // A span that was cut short is taken to go on as densely as it began.
            let (first, last, end) =
                (rows[0].id as f64, rows[rows.len() - 1].id as f64, spans[rows[0].span].high as f64);
            let weight = if rows.len() < limit { 1.0 } else { (end - first + 1.0) / (last - first + 1.0) };
            for row in rows {
                let holder = row.holder.or_else(|| holder_of_key.get(&row.key?).copied());
                let state = if row.state == "pending" && holder.is_some() { "held" } else { &row.state };
                *by_state.entry(state).or_default() += weight;
                if let Some(holder) = holder.filter(|_| state == "held") {
                    *held_by.entry(holder).or_default() += weight;
                }
                let exchange = row.destination.as_ref().map(|[exchange, _]| exchange);
                exchange.into_iter().for_each(|exchange| *by_exchange.entry(exchange).or_default() += weight);
                let is_paused = row.key.is_some_and(|key| paused_keys.contains(&key))
                    || exchange
                        .into_iter()
                        .chain(&row.head_exchange)
                        .any(|name| survey.orders.pause_of(name).is_some());
                paused_keys.extend(row.key.filter(|_| is_paused));
                paused += if is_paused && state == "pending" { weight } else { 0.0 };
                let waits_for = |shut: &ShutReport| {
                    row.destination.as_ref().is_some_and(|[exchange, key]| shut.destination.covers(exchange, key))
                };
                match survey.shut.iter().position(waits_for) {
                    Some(place) => waiting[place] += weight,
                    None if state == "pending" && !is_paused => sendable += weight,
                    None => {}
                }
                if let Some(key) =
                    row.key.filter(|_| !row.is_delivered && ["dead", "retrying", "scheduled"].contains(&state))
                {
                    holder_of_key.entry(key).or_insert(row.id);
                }
                if let Some(age) = row.age_seconds.filter(|_| !is_paused && ["pending", "retrying"].contains(&state)) {
                    survey.oldest_age_seconds = Some(age.clamp(survey.oldest_age_seconds.unwrap_or(0.0), 1e10));
                }
            }
        }
        let count = |state| by_state.get(state).map_or(0, |count| count.round() as u64);
        let [pending, scheduled, retrying, held, dead] =
            ["pending", "scheduled", "retrying", "held", "dead"].map(count);
        survey.counts = Counts { pending, scheduled, retrying, held, dead, published: 0 };
        (survey.sendable, survey.paused_rows) = (sendable.round() as u64, paused.round() as u64);
        survey.waiting_by_exchange =
            by_exchange.into_iter().map(|(name, rows)| (name.into(), rows.round() as u64)).collect();
        survey.waiting_by_exchange.sort_unstable_by_key(|&(_, rows)| std::cmp::Reverse(rows));
        survey.shut.iter_mut().zip(waiting).for_each(|(shut, waiting)| shut.waiting = waiting.round() as u64);
        if !is_exact {
            survey.estimated.extend(["pending", "scheduled", "held"]);
        }
        survey.holders = held_by.into_iter().map(|(id, held)| (id, held.round() as u64)).collect();
        survey.holders.sort_unstable_by_key(|&(id, held)| (std::cmp::Reverse(held), id));
        survey.holders.truncate(WORST_KEYS);
        Ok(by_state.values().sum::<f64>().round() as u64)
    }

    async fn group_failures(&mut self, survey: &mut Survey) -> Result<()> {
        let is_sampled = !survey.estimated.is_empty();
        if !is_sampled && survey.counts.retrying + survey.counts.dead == 0 {
            return Ok(());
        }
        let statement =
            self.statement("failure_groups", Care::Fast, |sql| sql.render(include_str!("sql/failure_groups.sql"), &[]));
        let mut totals = (0, 0);
        for row in &self.session.query(&statement, &[MAX_FAILURES_COUNTED.into()]).await? {
            let mut fields = Fields::of(row);
            let (exchange, routing_key, reason) = (fields.take()?, fields.take()?, fields.take()?);
            let mut count = || fields.take::<i64>().map(|count| count as u64);
            survey.failures.push(FailureGroup { exchange, routing_key, reason, retrying: count()?, dead: count()? });
            totals = (count()?, count()?);
        }
        if is_sampled {
            (survey.counts.retrying, survey.counts.dead) = totals;
        }
        if totals.0 + totals.1 >= MAX_FAILURES_COUNTED as u64 {
            survey.estimated.extend(["retrying", "dead"]);
        }
        Ok(())
    }

    /// The exchanges and routing keys of the table's rows, published or not, as far as a sample shows.
    pub async fn destinations(&mut self) -> Result<Vec<[String; 2]>> {
        const DESTINATIONS: &str = "SELECT DISTINCT ARRAY[coalesce({exchange}, $1::text), {routing_key}]
            FROM ((SELECT * FROM {table} t LIMIT 50000) UNION ALL
                  (SELECT * FROM {table} t WHERE ({pending}) ORDER BY {position} DESC LIMIT 50000)) t
            WHERE {routing_key} IS NOT NULL LIMIT 1000";
        let default = self.settings.default_exchange.as_str().into();
        let rows = self.run("destinations", |sql| sql.render(DESTINATIONS, &[]), &[default]).await?;
        rows.iter().map(|row| Fields::of(row).take()).collect()
    }

    /// The exchanges that the first unpublished rows name.
    pub async fn pending_exchanges(&mut self) -> Result<Vec<String>> {
        let build = |sql: &Sql<'_>| {
            sql.render(
                "SELECT DISTINCT coalesce(_new_exchange, {exchange}, $1::text)
                 FROM (SELECT * FROM ({candidates}) t LIMIT 10000) t WHERE _defect IS NULL AND _dead IS NOT TRUE LIMIT 100",
                &[("candidates", &sql.candidates("true"))],
            )
        };
        let default = self.settings.default_exchange.as_str().into();
        self.run("exchanges", build, &[default]).await?.iter().map(|row| Fields::of(row).take()).collect()
    }
}

fn sample(sql: &Sql<'_>) -> String {
    let of_head = |expression: &str, is_needed: bool| match is_needed && sql.shape.has_index("pending_by_key") {
        true => format!(
            "(SELECT _answer FROM (SELECT _key AS _wanted) _of, LATERAL (SELECT {} AS _answer FROM ({}) t LIMIT 1) _head)",
            sql.render(expression, &[]),
            sql.candidates_of_key("{position} >= ($1::int8[])[1]")
        ),
        false => "NULL".into(),
    };
    let scheduled_head =
        of_head("CASE WHEN _state = 'scheduled' THEN _id END", sql.shape.table.column("available_at").is_some());
    let head_exchange = of_head(
        "CASE WHEN _defect IS NULL AND _dead IS NOT TRUE THEN coalesce(_new_exchange, {exchange}, $6::text) END",
        true,
    );
    let candidates = sql.candidates("{position} BETWEEN _low AND _high");
    let holes = [("candidates", &*candidates), ("scheduled_head", &scheduled_head), ("head_exchange", &head_exchange)];
    sql.render(include_str!("sql/sample.sql"), &holes)
}

fn sampled(row: &PgRow) -> Result<Sampled> {
    let mut fields = Fields::of(row);
    Ok(Sampled {
        span: fields.take::<i64>()? as usize - 1,
        id: fields.take()?,
        key: fields.take()?,
        state: fields.take()?,
        is_delivered: fields.take()?,
        age_seconds: fields.take::<Option<f64>>()?.filter(|age| !age.is_nan()),
        holder: fields.take()?,
        destination: fields.take()?,
        head_exchange: fields.take()?,
    })
}

/// Equal spans, then the newest ids on their own, where a fresh backlog would show first.
fn split(all: Span) -> Vec<Span> {
    let newest = all.high - ROWS_A_SPAN as RowId + 1;
    let edge =
        |number: i128| (i128::from(all.low) + (i128::from(newest) - i128::from(all.low)) * number / SPANS) as RowId;
    let spans = (0..SPANS).map(|number| Span { low: edge(number), high: edge(number + 1) - 1 });
    spans.chain([Span { low: newest, high: all.high }]).collect()
}
