//! Makes published rows pending again.

use anyhow::Result;
use jiff::Timestamp;

use crate::{
    message::RowId,
    outbox::Span,
    postgres::{Store, connection::Fields, mapping::Sql},
};

const PAGE_ROWS: usize = 5000;

/// A field that is `None` lets every row through.
pub struct ReplayFilter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub key: Option<String>,
    pub routing_key: Option<String>,
}

impl Store {
    /// The lowest and the highest id, if there are rows.
    pub async fn id_range(&mut self) -> Result<Option<Span>> {
        const ENDS: &str = "SELECT min({position})::int8, max({position})::int8 FROM {table} t";
        let rows = self.run("id_range", |sql| sql.render(ENDS, &[]), &[]).await?;
        let mut fields = Fields::of_first(&rows)?;
        Ok(fields.take::<Option<_>>()?.zip(fields.take()?).map(|(low, high)| Span { low, high }))
    }

    /// Replays from the first page of these ids. Returns the last id of the page if more follow,
    /// and how many rows passed the filter.
    pub async fn replay_page(
        &mut self,
        ids: Span,
        filter: &ReplayFilter,
        dry_run: bool,
    ) -> Result<(Option<RowId>, u64)> {
        let build = |sql: &Sql<'_>| {
            let unmark = sql.shape.table.unmark.as_deref().expect("the command checks for table.unmark");
            // Without its key a row is looked up by its id, which is slower, and no expression can fail.
            let key = if sql.shape.key_is_indexable() { sql.hole("key_hash") } else { "NULL::int8" };
            sql.render(include_str!("sql/replay.sql"), &[("unmark", unmark), ("key", key)])
        };
        let arguments = [
            ids.low.saturating_sub(1).into(),
            PAGE_ROWS.into(),
            ids.high.into(),
            filter.since.into(),
            filter.until.into(),
            filter.key.as_deref().into(),
            filter.routing_key.as_deref().into(),
            dry_run.into(),
        ];
        let rows = self.run("replay", build, &arguments).await?;
        let mut fields = Fields::of_first(&rows)?;
        Ok((fields.take()?, fields.take::<i64>()? as u64))
    }
}
