//! Reads rows with their messages.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sqlx::postgres::PgRow;
use tokio::sync::Semaphore;

use crate::{
    message::{MILLISECOND, Message, Micros, Row, RowId, Ticket},
    outbox::{BEFORE_ALL, Choice, Found, Page, Snapshot, Standing, share::Slots},
    postgres::{
        Store,
        connection::{Fields, Literal, NOT_PRIMARY, is_data_error},
        mapping::{Care, Column, Sql},
        store::Builder,
    },
};

/// Nothing tells of a transaction that has cancelled a row and then rolls back, nor of room for a large body.
const RECHECK: Micros = 200 * MILLISECOND;
/// EXECUTE gathers its whole result first, on disk once that is above this.
const WORK_MEMORY: &str = "SET LOCAL work_mem = '32MB';";
/// A page of such rows needs no count of its bytes.
const SMALL_BYTES: usize = 4096;
/// The column, counted from 0.
const STANDING: usize = 3;
const LARGE_PAGE_BYTES: usize = 1 << 20;

/// What many outboxes together may hold of bodies that are read in pieces. A larger one takes all of it.
const LARGE_BODIES_BYTES: usize = 64 << 20;
static LARGE_BODIES: Semaphore = Semaphore::const_new(LARGE_BODIES_BYTES);

/// How many plain pages in a row were void, and how many scans are to pass before the next.
#[derive(Clone, Copy, Default)]
pub struct PlainPages {
    misses: u32,
    rest: u32,
}

/// A statement's name and text, and its arguments from `$2` on.
type Query = (&'static str, Builder, Vec<Literal>);

impl Store {
    pub async fn page(&mut self, choice: &Choice, slots: Slots, max_bytes: usize) -> Result<Page> {
        let query = statement_for(choice);
        let is_whole_scan =
            slots == Slots::MAX && matches!(choice, Choice::Scan { passed_keys, .. } if passed_keys.is_empty());
        let page = match if is_whole_scan { self.plain_page(&query.2).await? } else { None } {
            Some(page) => page,
            None => self.read_page(query, slots, max_bytes).await?,
        };
        let is_in_order = matches!(choice, Choice::Keys { .. })
            || page.rows.is_sorted_by(|earlier, later| earlier.ticket.id < later.ticket.id);
        ensure!(is_in_order, "two unpublished rows share a position; table.position must be unique");
        Ok(page)
    }

    pub async fn page_in_order_of(&mut self, ids: &[RowId], max_bytes: usize) -> Result<Page> {
        self.read_page(statement_for(&Choice::Ids(ids.into())), Slots::MAX, max_bytes).await
    }

    /// Those of these sorted ids whose rows still have these stamps.
    pub(super) async fn stamped_page(&mut self, ids: &[RowId], stamps: &[i64], max_bytes: usize) -> Result<Page> {
        let [ids, stamps] = [ids, stamps].map(|numbers| Literal::array(numbers.iter().copied()));
        let arguments = vec![Literal::array([]), RowId::MAX.into(), BEFORE_ALL.into(), ids, stamps];
        self.read_page(("stamped", stamped, arguments), Slots::MAX, max_bytes).await
    }

    /// `None` if the scan meets any row that is out of the ordinary, or has of late.
    async fn plain_page(&mut self, arguments: &[Literal]) -> Result<Option<Page>> {
        let PlainPages { misses, rest } = self.plain_pages;
        if rest > 0 || self.shape.stored_body_columns().is_none() || self.settings.relay.max_message_size < SMALL_BYTES
        {
            self.plain_pages.rest = rest.saturating_sub(1);
            return Ok(None);
        }
        let statement = self.statement("plain", Care::Fast, plain);
        let rows = match self.session.run_with(WORK_MEMORY, &statement, &with_slots(Slots::MAX, arguments)).await {
            Err(error) if is_data_error(&error) => None,
            rows => Some(rows?).filter(|rows| {
                rows.iter().all(|row| Fields::at(row, STANDING).take_bytes().is_ok_and(|text| text.is_some()))
            }),
        };
        let Some(rows) = rows else {
            self.plain_pages = PlainPages { misses: misses + 1, rest: 1 << misses.min(7) };
            return Ok(None);
        };
        // An empty page says nothing of the rows to come.
        self.plain_pages.misses = if rows.len() > 1 { 0 } else { misses };
        self.page_of(rows, usize::MAX).await.map(Some)
    }

    async fn read_page(&mut self, (name, build, arguments): Query, slots: Slots, max_bytes: usize) -> Result<Page> {
        let settings = format!("{WORK_MEMORY} SET LOCAL outbox_relay.room = {max_bytes};");
        let rows = self.run_with(&settings, name, build, &with_slots(slots, &arguments)).await?;
        self.page_of(rows, max_bytes).await
    }

    async fn page_of(&mut self, rows: Vec<PgRow>, max_bytes: usize) -> Result<Page> {
        let mut rows = rows.into_iter();
        let heading = rows.next().context("the page has no heading")?;
        let mut page = heading_of(&heading).inspect_err(|_| self.session.disconnect())?;
        for row in rows {
            let (mut found, missing_bytes) = self.found(&row, &page)?;
            if let (Standing::Due(due), Some(bytes)) = (&mut found.standing, missing_bytes) {
                // A replay reads one round at a time, and would take a row that is put off for gone.
                let needs_room = self.settings.is_one_of_many && !self.shape.is_of_published;
                let wanted = if needs_room { bytes.min(LARGE_BODIES_BYTES) as u32 } else { 0 };
                if let Ok(room) = LARGE_BODIES.try_acquire_many(wanted) {
                    due.room = Some(Arc::new(room));
                    due.message.body = self.large_body(due.ticket, bytes).await?;
                }
                // There is no room yet, or it was changed meanwhile. It is to be read again.
                if due.message.body.is_empty() {
                    found.standing =
                        Standing::Scheduled(if due.room.is_some() { 0 } else { page.database_time + RECHECK });
                }
            }
            page.bytes += found.bytes();
            page.rows.push(found);
            // The statement's own count decides whether it left rows out.
            if Fields::at_last(&row).take::<Option<&str>>()?.is_some_and(|room| room.starts_with('-')) {
                page.bytes = page.bytes.max(max_bytes + 1);
            }
        }
        if page.bytes > LARGE_PAGE_BYTES {
            self.session.shrink_buffers();
        }
        Ok(page)
    }

    async fn large_body(&mut self, ticket: Ticket, bytes: usize) -> Result<Vec<u8>> {
        let statement = self.statement("body", Care::Fast, |sql| sql.render(include_str!("sql/body.sql"), &[]));
        let mut body = Vec::with_capacity(bytes);
        let append = |row: PgRow| {
            body.extend(const_hex::decode(Fields::of(&row).take_bytes()?.unwrap_or_default())?);
            Ok(())
        };
        let (arguments, usual) =
            ([ticket.id.into(), ticket.version.into(), ticket.server.into()], self.settings.database.timeout);
        // On a slow link the row would otherwise never be read, nor any row after it.
        self.allow_time_for(bytes);
        let streamed = self.session.stream("", &statement, &arguments, append).await;
        self.session.set_deadline(usual);
        streamed.map(|()| body)
    }

    /// Also returns the size of a body that is still to be read.
    fn found(&self, row: &PgRow, page: &Page) -> Result<(Found, Option<usize>)> {
        let mut fields = Fields::of(row);
        let (id, key) = (fields.take()?, fields.take()?);
        let ticket = Ticket { server: page.server, id, version: fields.take_version()?.unwrap_or_default() };
        let (standing, due_at, attempts): (&str, _, Option<i32>) =
            (fields.take()?, fields.take_micros()?, fields.take()?);
        let (until, has_failed, attempts) =
            (due_at.unwrap_or_default(), attempts.is_some(), attempts.unwrap_or(0) as u32);
        let mut missing_bytes = None;
        let standing = match standing {
            "not ours" => Standing::NotOurs,
            "unmarked" => Standing::Unmarked { until, attempts },
            "dead" => Standing::Dead,
            "retrying" => Standing::Retrying(until),
            "passed" => Standing::DueWithoutBody,
            "withdrawn" => Standing::Scheduled(page.database_time + RECHECK),
            "due" => {
                let mut row = Box::new(Row { ticket, key, attempts, has_failed, ..Row::default() });
                missing_bytes = self.fill(&mut row, &mut fields)?;
                row.due_since = row.message.created_at.max(due_at.filter(|_| !has_failed));
                Standing::Due(row)
            }
            _ => Standing::Scheduled(until),
        };
        Ok((Found { ticket, key, standing }, missing_bytes))
    }

    fn fill(&self, row: &mut Row, fields: &mut Fields<'_>) -> Result<Option<usize>> {
        let (defect, created_at): (Option<String>, _) = (fields.take()?, fields.take_micros()?);
        let [body_size, headers_size]: [Option<i64>; 2] = [fields.take()?, fields.take()?];
        let (json, hex) = (fields.take_bytes()?, fields.take_bytes()?);
        let headers = fields.take()?;
        let [message_id, exchange, routing_key]: [Option<String>; 3] = [fields.take()?, fields.take()?, fields.take()?];

        let (body_size, limit) = (body_size.map(|size| size as usize), self.settings.relay.max_message_size);
        let excess = body_size.filter(|&size| size > limit);
        row.defect = defect
            .or_else(|| excess.map(|size| format!("payload: {size} bytes, and relay.max_message_size is {limit}")))
            .or_else(|| headers_size.map(|size| format!("headers: {size} bytes, which is more than a frame holds")))
            .or_else(|| routing_key.is_none().then(|| "routing_key: is null".into()))
            .or_else(|| json.or(hex).is_none().then(|| "payload: is null".into()));
        row.message = Message {
            message_id: message_id.unwrap_or_else(|| row.ticket.id.to_string()),
            exchange: exchange.unwrap_or_else(|| self.settings.default_exchange.clone()),
            routing_key: routing_key.unwrap_or_default(),
            body_is_json: json.is_some(),
            body: match json {
                Some(json) => json.into(),
                None => const_hex::decode(hex.unwrap_or_default())?,
            },
            content_type: fields.take()?,
            content_encoding: fields.take()?,
            message_type: fields.take()?,
            correlation_id: fields.take()?,
            reply_to: fields.take()?,
            priority: fields.take()?,
            ttl_ms: fields.take()?,
            ordering_key: fields.take()?,
            headers,
            created_at,
            original: None,
        };
        Ok(body_size.filter(|_| row.defect.is_none()))
    }
}

fn statement_for(choice: &Choice) -> Query {
    let no_position = || BEFORE_ALL.into();
    match choice {
        Choice::Scan { spans, limit, passed_keys, position } => {
            let lows = Literal::array(spans.iter().map(|span| span.low));
            let highs = Literal::array(spans.iter().map(|span| span.high));
            let passed_keys = Literal::array(passed_keys.iter().copied());
            ("scan", scan, vec![passed_keys, (*limit).into(), (*position).into(), lows, highs])
        }
        Choice::Ids(ids) => {
            let all = || Literal::array(ids.iter().copied());
            ("scan", scan, vec![Literal::array([]), ids.len().into(), no_position(), all(), all()])
        }
        Choice::Keys { refills, through } => {
            let arguments = vec![
                Literal::array([]),
                refills.iter().map(|refill| refill.limit).sum::<usize>().into(),
                no_position(),
                Literal::array(refills.iter().map(|refill| refill.key)),
                Literal::array(refills.iter().map(|refill| refill.after)),
                Literal::array(refills.iter().map(|refill| refill.limit as i64)),
                (*through).into(),
            ];
            ("refill", refill, arguments)
        }
    }
}

fn with_slots(slots: Slots, arguments: &[Literal]) -> Vec<Literal> {
    [(slots as i64).into()].into_iter().chain(arguments.iter().cloned()).collect()
}

fn render_page(sql: &Sql<'_>, template: &str, own: (&str, &str)) -> String {
    const PROPERTIES: &str =
        "{message_id} AS _message_id, {content_type} AS _content_type, {content_encoding} AS _content_encoding,
        {message_type} AS _message_type, {correlation_id} AS _correlation_id, {reply_to} AS _reply_to,
        {priority} AS _priority, {ttl_ms} AS _ttl_ms, {partition_key} AS _partition_key";
    // One character more than AMQP allows is enough to refuse the row. Counting characters is slow.
    let texts = [
        "message_id",
        "exchange",
        "routing_key",
        "content_type",
        "content_encoding",
        "message_type",
        "correlation_id",
        "reply_to",
    ];
    let texts = texts
        .map(|name| format!("CASE WHEN octet_length(_{name}) > 256 THEN left(_{name}, 256) ELSE _{name} END"))
        .join(", ");
    let [heading, properties] = [include_str!("sql/heading.sql"), PROPERTIES].map(|part| sql.render(part, &[]));
    sql.render(
        template,
        &[
            ("heading", &heading),
            ("properties", &properties),
            ("texts", &texts),
            ("small", &SMALL_BYTES.to_string()),
            own,
        ],
    )
}

/// A stored size is known without unpacking the value.
fn plain(sql: &Sql<'_>) -> String {
    let is_small = |column: &&Column| format!("pg_column_size(t.{}) > {SMALL_BYTES} IS NOT TRUE", column.sql);
    let conditions: Vec<_> = sql.shape.stored_body_columns().iter().flatten().map(is_small).collect();
    render_page(sql, include_str!("sql/plain_page.sql"), ("is_stored_small", &conditions.join(" AND ")))
}

fn scan(sql: &Sql<'_>) -> String {
    let source = sql.render(
        "unnest($5::int8[], $6::int8[]) AS _spans(_low, _high) CROSS JOIN LATERAL ({candidates}) t",
        &[("candidates", &sql.candidates("{position} BETWEEN _low AND _high"))],
    );
    render_page(sql, include_str!("sql/page.sql"), ("source", &source))
}

fn stamped(sql: &Sql<'_>) -> String {
    let condition =
        "{position} = ANY($5::int8[]) AND {stamp} = ($6::int8[])[width_bucket({position}::int8, $5::int8[])]";
    render_page(sql, include_str!("sql/page.sql"), ("source", &format!("({}) t", sql.candidates(condition))))
}

fn refill(sql: &Sql<'_>) -> String {
    let source = sql.render(
        "unnest($5::int8[], $6::int8[], $7::int8[]) AS _refills(_wanted, _after, _limit)
         CROSS JOIN LATERAL (SELECT * FROM ({candidates}) t LIMIT _limit) t",
        &[("candidates", &sql.candidates_of_key("{position} > _after AND {position} <= $8::int8"))],
    );
    render_page(sql, include_str!("sql/page.sql"), ("source", &source))
}

fn heading_of(row: &PgRow) -> Result<Page> {
    let mut fields = Fields::of(row);
    ensure!(fields.take::<Option<RowId>>()?.or(fields.take()?).is_none(), "the page does not start with its heading");
    let version_at_position = fields.take_version()?;
    let facts: Vec<&str> = fields.take::<Option<&str>>()?.context(NOT_PRIMARY)?.split([' ', ':']).collect();
    let [server, files, drawn, _, next_xid, running] = facts[..] else { bail!("the page's heading is malformed") };
    let running = running.split_terminator(',').map(str::parse).collect::<Result<_, _>>()?;
    Ok(Page {
        server: server.parse()?,
        files: files.parse()?,
        drawn: drawn.parse()?,
        snapshot: Snapshot { next_xid: next_xid.parse()?, running },
        database_time: fields.take_micros()?.unwrap_or_default(),
        version_at_position,
        ..Page::default()
    })
}
