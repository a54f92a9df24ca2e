//! The inbox's tables: the intake's lease and batches, and the upkeep. The workers' functions are in the migration.

mod batch;
pub(super) mod commands;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use self::batch::Form;
use super::{
    Store,
    connection::{Fields, Literal, Statement, is_data_error},
    mapping::{Care, Sql},
};
use crate::{
    inbox::{Bid, Bookmark, Delivery, Position, Renewal},
    message::micros,
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub queue: String,
    pub taken_by: Option<String>,
    pub is_taking: bool,
    pub problem: Option<String>,
    pub is_paused: bool,
    pub pause: Option<String>,
    pub pending: u64,
    pub retrying: u64,
    pub held: u64,
    pub dead: u64,
    /// Whether `pending` and `held` are.
    pub is_estimated: bool,
    /// Of the oldest pending or retrying row.
    pub oldest_age_seconds: Option<f64>,
}

impl QueueReport {
    pub fn by_state(&self) -> [(&'static str, u64); 4] {
        [("pending", self.pending), ("retrying", self.retrying), ("held", self.held), ("dead", self.dead)]
    }

    pub fn backlog(&self) -> u64 {
        self.pending + self.retrying + self.held + self.dead
    }
}

impl Store {
    pub async fn renew_queue(&mut self, queue: &str, bid: Bid, problem: Option<&str>) -> Result<Renewal> {
        let retry = &self.settings.retry;
        let arguments = [
            queue.into(),
            bid.owner.into(),
            self.settings.relay.name.as_str().into(),
            bid.lease.into(),
            bid.is_taking.into(),
            problem.into(),
            bid.fruitless.into(),
            retry.max_attempts.into(),
            micros(retry.initial_backoff).into(),
            micros(retry.max_backoff).into(),
        ];
        let rows = self.run("renew_queue", |sql| sql.render(include_str!("renew.sql"), &[]), &arguments).await?;
        let Some(mut fields) = rows.first().map(Fields::of) else { return Ok(Renewal::default()) };
        let (is_paused, last_batch, marks): (_, _, Vec<i64>) = (fields.take()?, fields.take()?, fields.take()?);
        let mark = |at: usize| Some(Position { offset: *marks.get(at)?, digest: *marks.get(at + 1)? });
        let bookmark = mark(0).zip(mark(2)).map(|(last, first)| Bookmark { first, last });
        Ok(Renewal { is_ours: true, is_paused, last_batch, bookmark, fruitless: fields.take::<i32>()? as u32 })
    }

    /// Returns how many rows are new, or `None` if the queue has another owner.
    pub async fn store(
        &mut self,
        queue: &str,
        owner: i64,
        number: i64,
        bookmark: Option<Bookmark>,
        deliveries: &[Delivery],
    ) -> Result<Option<u64>> {
        let (usual, bytes) = (
            self.settings.database.timeout,
            deliveries.iter().map(|delivery| delivery.message.body.len()).sum::<usize>(),
        );
        let of_names = if self.shape.is_unicode { Form::Usual } else { Form::Ascii };
        let statement = self.statement("store", Care::Fast, |sql| sql.render(include_str!("store.sql"), &[]));
        let arguments = |form| -> Vec<Literal> {
            let marks = bookmark
                .iter()
                .flat_map(|Bookmark { first, last }| [last.offset, last.digest, first.offset, first.digest]);
            [queue.into(), owner.into(), number.into(), Literal::array(marks)]
                .into_iter()
                .chain(batch::columns(deliveries, form, of_names))
                .collect()
        };
        self.allow_time_for(bytes);
        let rows = match self.session.run(&statement, &arguments(Form::Usual)).await {
            Err(error) if is_data_error(&error) => self.session.run(&statement, &arguments(Form::Ascii)).await,
            rows => rows,
        };
        self.session.set_deadline(usual);
        self.session.shrink_buffers();
        let rows = rows?;
        let mut fields = Fields::of_first(&rows)?;
        Ok(fields.take::<bool>()?.then_some(fields.take::<i64>()? as u64))
    }

    /// Apart from the batch's commit: whoever notifies keeps all others that do waiting until its commit ends.
    pub async fn wake_workers(&mut self, queue: &str) -> Result<()> {
        let wake = Statement::plain("SELECT pg_notify($1::text, $2::text) WHERE pg_notification_queue_usage() < 0.01");
        self.session.bare(wake.inline(&[self.inbox_channel(), queue.into()])).await.map(drop)
    }

    /// For the rows that come due by themselves, or that nobody was listening for.
    pub async fn nudge_workers(&mut self, queue: &str) -> Result<()> {
        self.run("nudge", |sql| sql.render(include_str!("nudge.sql"), &[]), &[queue.into(), self.inbox_channel()])
            .await
            .map(drop)
    }

    pub async fn sweep_queue(&mut self, queue: &str) -> Result<()> {
        self.run("sweep_queue", |sql| sql.render(include_str!("sweep.sql"), &[]), &[queue.into()]).await.map(drop)
    }

    pub async fn survey_queues(&mut self, queue: Option<&str>, exact_rows: usize) -> Result<Vec<QueueReport>> {
        let build = |sql: &Sql<'_>| sql.render(include_str!("survey.sql"), &[]);
        let rows = self.run("survey_queues", build, &[queue.into(), exact_rows.into()]).await?;
        rows.iter().map(|row| Ok(serde_json::from_str(Fields::of(row).take()?)?)).collect()
    }

    fn inbox_channel(&self) -> Literal {
        format!("{:.57}_inbox", self.settings.database.schema).as_str().into()
    }
}
