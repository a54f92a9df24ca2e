//! Slow walks over the table, a small page at a time. Each step returns the id to go on after, or
//! `None` at the end.

use std::time::Duration;

use anyhow::Result;

use super::{
    session::Fields,
    store::{Sql, Store},
};
use crate::{
    message::{RowId, SECOND},
    pipeline::{HORIZON, LaneId, Timer, share::Slots},
};

const SWEEP_ROWS: usize = 4096;
const DELETE_ROWS: usize = 2000;

impl Store {
    /// Finds the rows behind the scan that are due or soon will be. A plain pending row gets the
    /// time 0. This is the net for whatever the scan cannot know of, such as a hand-made UPDATE.
    pub async fn sweep(
        &mut self,
        after: RowId,
        through: RowId,
        slots: Slots,
    ) -> Result<(Option<RowId>, Vec<(RowId, Timer)>)> {
        let build = |sql: &Sql<'_>| {
            let candidates = sql.candidates("{position} > $1::int8 AND {position} <= $2::int8");
            sql.render(include_str!("sql/sweep.sql"), &[("candidates", &candidates)])
        };
        let arguments =
            [after.into(), through.into(), SWEEP_ROWS.into(), (HORIZON / SECOND).into(), (slots as i64).into()];
        let rows = self.run("sweep", build, &arguments).await?;
        let timer = |row| {
            let mut fields = Fields::of(row);
            let (id, key, is_retry) = (fields.take()?, fields.take()?, fields.take()?);
            Ok((id, Timer { due_at: fields.take_micros()?.unwrap_or(0), lane: LaneId::of(id, key), is_retry }))
        };
        Ok((Fields::of_first(&rows)?.take()?, rows[1..].iter().map(timer).collect::<Result<_>>()?))
    }

    pub async fn forget_orphaned_failures(&mut self, after: RowId) -> Result<Option<RowId>> {
        let build = |sql: &Sql<'_>| sql.render(include_str!("sql/forget_orphans.sql"), &[]);
        Fields::of_first(&self.run("forget_orphans", build, &[after.into(), DELETE_ROWS.into()]).await?)?.take()
    }

    /// Deletes published rows older than `keep`, and also returns how many.
    pub async fn prune(&mut self, after: RowId, keep: Duration) -> Result<(Option<RowId>, u64)> {
        let build = |sql: &Sql<'_>| {
            // An expression that can raise an error would let one row stop the walk for good.
            let is_column =
                sql.shape.table.column("created_at").is_some_and(|created| sql.shape.column(created).is_some());
            let created_at = if is_column { sql.hole("created_at") } else { "NULL" };
            sql.render(include_str!("sql/prune.sql"), &[("created_at", created_at)])
        };
        let rows = self.run("prune", build, &[after.into(), DELETE_ROWS.into(), keep.as_secs_f64().into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        Ok((fields.take()?, fields.take::<i64>()? as u64))
    }
}
