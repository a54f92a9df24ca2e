//! Finds rows in any state, and what an unpublished one is behind.

use anyhow::Result;
use serde::Serialize;
use sqlx::postgres::PgRow;

use super::filter::RowFilter;
use crate::{
    message::{Key, Micros, RowId},
    outbox::ReplayNumber,
    postgres::{
        Store,
        connection::{Fields, Literal, Statement},
        mapping::Sql,
    },
};

/// Few enough to read in well under a second.
pub const RECENT_ROWS: i64 = 500_000;

#[derive(Serialize)]
pub struct FoundRow {
    /// A row that was published before its table got a position has none.
    pub id: Option<RowId>,
    pub state: String,
    pub message_id: Option<String>,
    pub ordering_key: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub created_at: Option<String>,
    pub available_at: Option<String>,
    pub published_at: Option<String>,
    /// When it was discarded, by whom, and its last error.
    #[serde(skip)]
    pub discard: Option<String>,
    #[serde(skip)]
    pub key: Option<Key>,
    /// The whole row as JSON text, if it was asked for.
    #[serde(skip)]
    pub contents: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Search {
    pub limit: usize,
    pub with_contents: bool,
    /// Otherwise a large table's older rows are searched only if no recent one passes the filter.
    pub is_thorough: bool,
}

impl Store {
    /// The newest rows come last. Also returns whether the whole table was searched.
    pub async fn find(&mut self, filter: &RowFilter, search: Search) -> Result<(Vec<FoundRow>, bool)> {
        let is_indexed = filter.ids.is_some()
            || (filter.key.is_some() && self.shape.has_index("by_key"))
            || (filter.message_id.is_some() && self.shape.has_index("by_message_id"));
        let is_worth_a_look = !(search.is_thorough || is_indexed) && self.shape.positions_are_indexed();
        let mut rows = Vec::new();
        if is_worth_a_look && let Some(from_id) = self.first_recent_id().await? {
            rows = self.find_in_table(&RowFilter { from_id: Some(from_id), ..filter.clone() }, search).await?;
            if filter.key.is_some() && self.shape.has_index("pending_by_key") && rows.len() < search.limit {
                let older = RowFilter { to_id: Some(from_id - 1), is_published: Some(false), ..filter.clone() };
                rows.extend(self.find_in_table(&older, search).await?);
            }
        }
        let is_whole = rows.is_empty();
        if is_whole {
            rows = self.find_in_table(filter, search).await?;
        }
        for mut discarded in self.find_discarded(filter, search).await? {
            // An adopted table keeps the row itself too.
            rows.retain(|row| row.id != discarded.id || row.message_id != discarded.message_id);
            discarded.state = "discarded".into();
            rows.push(discarded);
        }
        rows.sort_by_key(|row| row.id);
        Ok((rows.split_off(rows.len().saturating_sub(search.limit)), is_whole))
    }

    /// `None` if the table has no older rows.
    async fn first_recent_id(&mut self) -> Result<Option<RowId>> {
        const ENDS: &str = "SELECT min({position})::int8, max({position})::int8 FROM {table} t";
        let rows = self.run("id_range", |sql| sql.render(ENDS, &[]), &[]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let ends = fields.take::<Option<RowId>>()?.zip(fields.take::<Option<RowId>>()?);
        Ok(ends.and_then(|(low, high)| Some(high.saturating_sub(RECENT_ROWS)).filter(|&first| first > low)))
    }

    pub async fn find_in_table(&mut self, filter: &RowFilter, search: Search) -> Result<Vec<FoundRow>> {
        let build = |sql: &Sql<'_>| finding(sql, sql.hole("table").to_owned() + " t", "NULL", filter, search);
        self.search(build).await?.iter().map(found).collect()
    }

    /// A relay's role may not read them, and the inbox keeps its own.
    async fn find_discarded(&mut self, filter: &RowFilter, search: Search) -> Result<Vec<FoundRow>> {
        let may_read = Statement::plain("SELECT WHERE has_table_privilege(format('%I.discarded', $1::text), 'SELECT')");
        if self.shape.table.is_inbox
            || self.session.query(&may_read, &[self.settings.database.schema.as_str().into()]).await?.is_empty()
        {
            return Ok(Vec::new());
        }
        const DISCARD: &str = "format('discarded by %s at %s, after: %s', _by, date_trunc('second', _at), _error)";
        let build = |sql: &Sql<'_>| finding(sql, sql.discarded_rows(), DISCARD, filter, search);
        self.search(build).await?.iter().map(found).collect()
    }

    /// The earlier row of this key that the row waits for: one that cannot go, or else the first.
    pub async fn row_ahead_of(&mut self, id: RowId, key: Key) -> Result<Option<RowId>> {
        let build = |sql: &Sql<'_>| {
            const AHEAD: &str = "SELECT _id FROM (SELECT $2::int8 AS _wanted) _of, LATERAL (SELECT * FROM ({candidates}) t LIMIT 1000) t
                WHERE _state <> 'discarded' AND _delivered IS NOT TRUE ORDER BY _state = 'pending', _id LIMIT 1";
            sql.render(AHEAD, &[("candidates", &sql.candidates_of_key("{position} < $1::int8"))])
        };
        self.run("ahead", build, &[id.into(), key.into()]).await?.first().map(|row| Fields::of(row).take()).transpose()
    }

    pub async fn replays_that_owe(&mut self, ids: &[RowId]) -> Result<Vec<(RowId, ReplayNumber)>> {
        const OWING: &str = "SELECT id, replay FROM {schema}.replay_rows
            WHERE replay = ANY(ARRAY(SELECT number FROM {schema}.replays WHERE ended_at IS NULL)) AND id = ANY($1::int8[])";
        let rows = self.run("owing", |sql| sql.render(OWING, &[]), &[Literal::array(ids.iter().copied())]).await?;
        rows.iter().map(Fields::of).map(|mut fields| Ok((fields.take()?, fields.take()?))).collect()
    }
}

impl Sql<'_> {
    /// For a FROM clause: each copy in `discarded` as the row `t` that it was. Postgres cannot take apart
    /// JSON that has a NUL or half of a surrogate pair, so those are left out.
    pub(super) fn discarded_rows(&self) -> String {
        const ROWS: &str = r"(SELECT number AS _number, discarded_at AS _at, discarded_by AS _by, last_error AS _error, original AS _original
             FROM {schema}.discarded) _copy
            CROSS JOIN LATERAL json_populate_record(NULL::{table}, regexp_replace(_original::text,
                E'(\\\\\\\\|\\\\ud[89ab]..\\\\ud[c-f]..)|\\\\u(0000|d[89a-f]..)', E'\\1', 'gi')::json) t";
        self.render(ROWS, &[])
    }
}

fn finding(sql: &Sql<'_>, source: String, discard: &str, filter: &RowFilter, search: Search) -> String {
    let text = |name| sql.unless_it_fails(&format!("left({}, 1024)", sql.hole(name)));
    let time = |name| sql.unless_it_fails(&format!("date_part('epoch', {})", sql.hole(name)));
    let fields = [
        ["message_id", "ordering_key", "exchange", "routing_key"].map(text).join(", "),
        ["created_at", "available_at", "published_at"].map(time).join(", "),
        discard.into(),
        sql.unless_it_fails(sql.hole("key_hash")),
        if search.with_contents { "row_to_json(t.*)::text" } else { "NULL" }.into(),
    ];
    // The `+ 0` keeps the planner from walking the whole table in index order, for the sake of the limit.
    const FINDING: &str = "SELECT {position}::int8, ({pending}) IS TRUE, {fields} FROM {source} WHERE {condition}
        ORDER BY {position}::int8 + 0 DESC NULLS LAST LIMIT {limit}";
    let (fields, condition, limit) = (fields.join(", "), filter.condition(sql), search.limit.to_string());
    sql.render(FINDING, &[("fields", &fields), ("source", &source), ("condition", &condition), ("limit", &limit)])
}

fn found(row: &PgRow) -> Result<FoundRow> {
    let mut fields = Fields::of(row);
    Ok(FoundRow {
        id: fields.take()?,
        state: if fields.take()? { "pending" } else { "published" }.into(),
        message_id: fields.take()?,
        ordering_key: fields.take()?,
        exchange: fields.take()?,
        routing_key: fields.take()?,
        created_at: time_text(fields.take_micros()?),
        available_at: time_text(fields.take_micros()?),
        published_at: time_text(fields.take_micros()?),
        discard: fields.take()?,
        key: fields.take()?,
        contents: fields.take()?,
    })
}

fn time_text(micros: Option<Micros>) -> Option<String> {
    Some(format!("{:.3}", jiff::Timestamp::from_microsecond(micros?).ok()?))
}
