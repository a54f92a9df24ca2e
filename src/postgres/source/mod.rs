//! The reads that the reader asks for.

mod page;
mod replay;

use anyhow::Result;
use sqlx::postgres::PgRow;

pub use self::page::PlainPages;
use super::{
    Store,
    connection::{Fields, Literal},
    mapping::Sql,
};
use crate::{
    message::{LaneId, RowId, SECOND, Ticket, Version},
    outbox::{BEFORE_ALL, Census, Choice, Hint, Hints, Page, Producer, Read, Reply, Span, Sweep, share::Slots},
};

const SWEEP_ROWS: usize = 4096;

impl Store {
    pub async fn read(&mut self, read: &Read) -> Result<Reply> {
        Ok(match read {
            Read::Rows { choice, slots, max_bytes } => Reply::Page(self.page(choice, *slots, *max_bytes).await?),
            Read::Check(ids) => Reply::Due(self.check(ids).await?),
            Read::Newest { after, limit, slots } => {
                let build =
                    |sql: &Sql<'_>| hints(sql, &sql.candidates_in_order("{position} > $4::int8", "{position} DESC"));
                let arguments = [(*slots as i64).into(), (*limit).into(), 0_i64.into(), (*after).into()];
                let hints = hints_in(&self.run("newest", build, &arguments).await?, *limit)?;
                // The scan will come to those rows in its own time.
                Reply::Hints(Hints { beyond_horizon: None, ..hints })
            }
            Read::Changes { limit, slots } => {
                let build = |sql: &Sql<'_>| sql.render("SELECT * FROM {schema}.take_changes($1::int8, $2::int8)", &[]);
                let rows = self.run("changes", build, &[(*slots as i64).into(), (*limit).into()]).await?;
                let change = |mut fields: Fields<'_>| Ok((fields.take()?, fields.take()?));
                Reply::Changes(rows.iter().map(Fields::of).map(change).collect::<Result<_>>()?)
            }
            Read::Census { position, is_urgent } => self.census(*position, *is_urgent).await?,
        })
    }

    pub async fn sweep(&mut self, Sweep { after, through, slots, horizon }: Sweep) -> Result<Hints> {
        let build = |sql: &Sql<'_>| hints(sql, &sql.candidates("{position} > $4::int8 AND {position} <= $5::int8"));
        let arguments =
            [(slots as i64).into(), SWEEP_ROWS.into(), (horizon / SECOND).into(), after.into(), through.into()];
        hints_in(&self.run("sweep", build, &arguments).await?, SWEEP_ROWS)
    }

    /// What a relay that starts now would read first.
    pub async fn first_page(&mut self, limit: usize) -> Result<Page> {
        let spans = vec![Span { low: BEFORE_ALL, high: RowId::MAX }];
        let choice = Choice::Scan { spans, limit, passed_keys: Vec::new(), position: BEFORE_ALL };
        self.page(&choice, Slots::MAX, self.settings.relay.max_unconfirmed_bytes).await
    }

    async fn check(&mut self, ids: &[RowId]) -> Result<Vec<Ticket>> {
        let build = |sql: &Sql<'_>| {
            sql.render(
                "SELECT {server}, _id, _version FROM ({candidates}) t
                 WHERE _state NOT IN ('dead', 'discarded') AND _due_at > clock_timestamp() IS NOT TRUE AND NOT {is_withdrawn}",
                &[("candidates", &sql.candidates("{position} = ANY($1::int8[])"))],
            )
        };
        let ticket = |mut fields: Fields<'_>| {
            Ok(Ticket {
                server: fields.take()?,
                id: fields.take()?,
                version: fields.take_version()?.unwrap_or_default(),
            })
        };
        self.run("check", build, &[Literal::array(ids.iter().copied())])
            .await?
            .iter()
            .map(Fields::of)
            .map(ticket)
            .collect()
    }

    async fn census(&mut self, position: RowId, is_urgent: bool) -> Result<Reply> {
        let build = |sql: &Sql<'_>| sql.render(include_str!("sql/census.sql"), &[]);
        let (mut census, mut server) = (Census { top: position, writers: Vec::new() }, 0);
        for row in &self.run("census", build, &[position.into(), is_urgent.into()]).await? {
            let mut fields = Fields::of(row);
            (server, census.top) = (fields.take()?, fields.take()?);
            let next_xid: i64 = fields.take()?;
            if fields.take::<Option<bool>>()?.is_some() {
                // pg_locks has the low 32 bits of an xid, and snapshots have all 64.
                let widen = |xid: i64| (next_xid + i64::from((xid - next_xid) as i32)) as u64;
                census.writers.push(Producer { name: fields.take()?, xid: fields.take::<Option<i64>>()?.map(widen) });
            }
        }
        Ok(Reply::Census(census, server))
    }
}

fn hints(sql: &Sql<'_>, candidates: &str) -> String {
    sql.render(include_str!("sql/hints.sql"), &[("candidates", candidates)])
}

fn hints_in(rows: &[PgRow], limit: usize) -> Result<Hints> {
    let mut hints = Hints::default();
    for mut fields in rows.iter().map(Fields::of) {
        let ([id, number], key): ([Option<i64>; 2], _) = (fields.take()?, fields.take()?);
        let (is_retry, due_at, number) = (fields.take()?, fields.take_micros()?, number.unwrap_or_default());
        match id.zip(is_retry) {
            Some((id, is_retry)) => {
                hints.lanes.push(Hint { lane: LaneId::of(id, key), first: (id, number as Version), due_at, is_retry });
            }
            None => (hints.last, hints.is_full, hints.beyond_horizon) = (id, number as usize == limit, due_at),
        }
    }
    hints.lanes.sort_unstable_by_key(|hint| hint.first);
    Ok(hints)
}
