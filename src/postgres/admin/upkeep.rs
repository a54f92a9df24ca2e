//! Slow walks over the table, a small page at a time. Each step returns the id to go on after, or
//! `None` at the end.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    message::RowId,
    outbox::BEFORE_ALL,
    postgres::{Store, connection::Fields, mapping::Sql},
};

const DELETE_ROWS: usize = 2000;

impl Store {
    pub async fn tidy_records(&mut self, after: RowId) -> Result<Option<RowId>> {
        let build = |sql: &Sql<'_>| sql.render(include_str!("sql/tidy_records.sql"), &[]);
        Fields::of_first(&self.run("tidy_records", build, &[after.into(), DELETE_ROWS.into()]).await?)?.take()
    }

    /// At full speed, for a command.
    pub async fn tidy_all_records(&mut self) -> Result<()> {
        let mut next = Some(BEFORE_ALL);
        while let Some(after) = next {
            next = self.tidy_records(after).await?;
        }
        Ok(())
    }

    pub async fn tidy_library_tables(&mut self) -> Result<()> {
        let Some(statements) = &self.shape.table.tidy else { return Ok(()) };
        let statements =
            statements.replace("{table}", &self.shape.full_name).replace("{namespace}", &self.shape.namespace);
        self.session.script(&statements).await.map(drop).context("table.tidy failed")
    }

    /// Deletes published rows older than `keep`, and also returns how many.
    pub async fn prune(&mut self, after: RowId, keep: Duration) -> Result<(Option<RowId>, u64)> {
        let build = |sql: &Sql<'_>| {
            // An expression that can raise an error would let one row stop the walk for good.
            let is_column =
                sql.shape.table.column("created_at").is_some_and(|created| sql.shape.column(created).is_some());
            let created_at = if is_column { sql.hole("created_at") } else { "NULL" };
            let unless_owed =
                if sql.shape.table.is_inbox { String::new() } else { sql.render("{schema}.unless_owed", &[]) };
            sql.render(include_str!("sql/prune.sql"), &[("created_at", created_at), ("unless_owed", &unless_owed)])
        };
        let rows = self.run("prune", build, &[after.into(), DELETE_ROWS.into(), keep.as_secs_f64().into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        Ok((fields.take()?, fields.take::<i64>()? as u64))
    }
}
