//! The three reads that the pipeline asks for.

use anyhow::{Context, Result, bail, ensure};
use sqlx::postgres::PgRow;

use super::{
    session::Fields,
    statement::Literal,
    store::{Builder, Sql, Store},
};
use crate::{
    message::{Caution, Message, Reason, Row, RowId},
    pipeline::{BEFORE_ALL, Census, Found, Page, Read, Reply, Snapshot, Span, Standing, Writer, share::Slots},
};

const LARGE_PAGE_BYTES: usize = 1 << 20;

impl Store {
    pub async fn read(&mut self, read: &Read) -> Result<Reply> {
        match read {
            Read::Scan { spans, limit, passed_keys, slots, max_bytes } => {
                let arguments = [
                    (*slots as i64).into(),
                    Literal::array(passed_keys.iter().copied()),
                    (*limit).into(),
                    Literal::array(spans.iter().map(|span| span.low)),
                    Literal::array(spans.iter().map(|span| span.high)),
                ];
                let page = self.page("scan", scan, &arguments, *max_bytes).await?;
                let is_ascending = page.rows.is_sorted_by(|earlier, later| earlier.id < later.id);
                ensure!(is_ascending, "two unpublished rows share a position; table.position must be unique");
                Ok(Reply::Page(page))
            }
            Read::Refill { refills, through, slots, max_bytes } => {
                let arguments = [
                    (*slots as i64).into(),
                    Literal::array([]),
                    refills.iter().map(|refill| refill.limit).sum::<usize>().into(),
                    Literal::array(refills.iter().map(|refill| refill.key)),
                    Literal::array(refills.iter().map(|refill| refill.after)),
                    Literal::array(refills.iter().map(|refill| refill.limit as i64)),
                    (*through).into(),
                ];
                self.page("refill", refill, &arguments, *max_bytes).await.map(Reply::Page)
            }
            Read::Census { position, is_urgent } => self.census(*position, *is_urgent).await.map(Reply::Census),
        }
    }

    /// What a relay that starts now would read first.
    pub async fn first_page(&mut self, limit: usize) -> Result<Page> {
        let (spans, max_bytes) =
            (vec![Span { low: BEFORE_ALL, high: RowId::MAX }], self.settings.relay.max_unconfirmed_bytes);
        match self.read(&Read::Scan { spans, limit, passed_keys: Vec::new(), slots: Slots::MAX, max_bytes }).await? {
            Reply::Page(page) => Ok(page),
            Reply::Census(_) => unreachable!("a scan gives a page"),
        }
    }

    async fn page(
        &mut self,
        name: &'static str,
        build: Builder,
        arguments: &[Literal],
        max_bytes: usize,
    ) -> Result<Page> {
        // EXECUTE gathers its whole result first, on disk once that is above work_mem.
        let settings = format!("SET LOCAL work_mem = '32MB'; SET LOCAL outbox_relay.room = {max_bytes};");
        let mut rows = self.run_with(&settings, name, build, arguments).await?.into_iter();
        let heading = heading(&rows.next().context("the page has no heading")?)?;
        let rows: Vec<Found> = rows.map(|row| self.found(&row)).collect::<Result<_>>()?;
        let bytes = rows.iter().map(Found::bytes).sum();
        if bytes > LARGE_PAGE_BYTES {
            self.session.shrink_buffers();
        }
        Ok(Page { rows, bytes, ..heading })
    }

    fn found(&self, row: &PgRow) -> Result<Found> {
        let mut fields = Fields::of(row);
        let (id, key, standing): (RowId, _, &str) = (fields.take()?, fields.take()?, fields.take()?);
        let due_at = fields.take_micros()?;
        let (stamp, attempts): (i64, Option<i32>) = (fields.take()?, fields.take()?);
        let standing = match standing {
            "not ours" => Standing::NotOurs,
            "dead" => Standing::Dead,
            "passed" => Standing::DueWithoutBody,
            "waiting" => Standing::Waiting { until: due_at.unwrap_or_default(), is_retry: attempts.is_some() },
            _ => {
                let mut row =
                    Box::new(Row { id, key, stamp, attempts: attempts.unwrap_or(0) as u32, ..Row::default() });
                self.fill(&mut row, &mut fields)?;
                row.due_since = row.message.created_at.max(due_at.filter(|_| attempts.is_none()));
                Standing::Due(row)
            }
        };
        Ok(Found { id, key, standing })
    }

    fn fill(&self, row: &mut Row, fields: &mut Fields<'_>) -> Result<()> {
        row.last_reason = fields.take::<Option<&str>>()?.and_then(Reason::named);
        row.caution = match fields.take::<Option<i16>>()? {
            Some(1) => Caution::OwnChannel,
            Some(2) => Caution::OwnConnection,
            _ => Caution::None,
        };
        let defect: Option<String> = fields.take()?;
        let created_at = fields.take_micros()?;
        let excess_size: Option<i64> = fields.take()?;
        let (json, hex): (Option<&[u8]>, Option<&[u8]>) = (fields.take_bytes()?, fields.take_bytes()?);
        let headers = fields.take()?;
        let [message_id, exchange, routing_key]: [Option<String>; 3] = [fields.take()?, fields.take()?, fields.take()?];

        let limit = self.settings.relay.max_message_size;
        row.defect = defect
            .or_else(|| excess_size.map(|size| format!("payload: {size} bytes, and relay.max_message_size is {limit}")))
            .or_else(|| routing_key.is_none().then(|| "routing_key: is null".into()))
            .or_else(|| json.or(hex).is_none().then(|| "payload: is null".into()));
        row.message = Message {
            message_id: message_id.unwrap_or_else(|| row.id.to_string()),
            exchange: exchange.unwrap_or_else(|| self.settings.broker.exchange.clone()),
            routing_key: routing_key.unwrap_or_default(),
            body_is_json: json.is_some(),
            body: match json {
                Some(json) => json.into(),
                None => const_hex::decode(hex.unwrap_or_default())?.into(),
            },
            content_type: fields.take()?,
            content_encoding: fields.take()?,
            message_type: fields.take()?,
            correlation_id: fields.take()?,
            reply_to: fields.take()?,
            priority: fields.take()?,
            ttl_ms: fields.take()?,
            headers,
            created_at,
        };
        Ok(())
    }

    async fn census(&mut self, position: RowId, is_urgent: bool) -> Result<Census> {
        let rows = self
            .run("census", |sql| sql.render(include_str!("sql/census.sql"), &[]), &[position.into(), is_urgent.into()])
            .await?;
        let mut census = Census { top: position, writers: Vec::new() };
        for row in &rows {
            let mut fields = Fields::of(row);
            census.top = fields.take()?;
            let next_xid: i64 = fields.take()?;
            if fields.take::<Option<bool>>()?.is_some() {
                // pg_locks has the low 32 bits of an xid, and snapshots have all 64.
                let widen = |xid: i64| (next_xid + i64::from((xid - next_xid) as i32)) as u64;
                census.writers.push(Writer { name: fields.take()?, xid: fields.take::<Option<i64>>()?.map(widen) });
            }
        }
        Ok(census)
    }
}

fn scan(sql: &Sql<'_>) -> String {
    let source = sql.render(
        "unnest($4::int8[], $5::int8[]) AS _spans(_low, _high) CROSS JOIN LATERAL ({candidates}) t",
        &[("candidates", &sql.candidates("{position} BETWEEN _low AND _high"))],
    );
    sql.render(include_str!("sql/page.sql"), &[("source", &source)])
}

fn refill(sql: &Sql<'_>) -> String {
    let source = sql.render(
        "unnest($4::int8[], $5::int8[], $6::int8[]) AS _refills(_wanted, _after, _limit)
         CROSS JOIN LATERAL (SELECT * FROM ({candidates}) t LIMIT _limit) t",
        &[("candidates", &sql.candidates_of_key("{position} > _after AND {position} <= $7::int8"))],
    );
    sql.render(include_str!("sql/page.sql"), &[("source", &source)])
}

fn heading(row: &PgRow) -> Result<Page> {
    let mut fields = Fields::of(row);
    ensure!(fields.take::<Option<RowId>>()?.or(fields.take()?).is_none(), "the page does not start with its heading");
    let snapshot = match fields.take::<&str>()?.split(':').collect::<Vec<_>>().as_slice() {
        [_, next_xid, running] => Snapshot {
            next_xid: next_xid.parse()?,
            running: running.split_terminator(',').map(str::parse).collect::<Result<_, _>>()?,
        },
        _ => bail!("the address leads to a read-only standby, and must lead to the primary"),
    };
    let database_time = fields.take_micros()?.unwrap_or_default();
    Ok(Page { snapshot, database_time, generation: fields.take()?, ..Page::default() })
}
