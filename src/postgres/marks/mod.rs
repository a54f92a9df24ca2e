//! Marks confirmed rows and records failures, each only if its row still matches its ticket. Both
//! can be repeated safely.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    Store,
    connection::{Fields, Literal, code_of},
    mapping::{Care, Sql},
};
use crate::{
    message::{RowId, Server, clipped},
    outbox::{Mark, Record, Write, Written},
};

const NO_EFFECT: &str = "another session has it locked, or the mark has no effect";

/// Which rows a mark is for, and where in the list of versions each row's is.
type Rows = [&'static str; 2];
const LISTED: Rows = ["{position} = ANY($1::int8[])", "width_bucket({position}::int8, $1::int8[])"];
/// `$1` then has only the two ends.
const IN_RANGE: Rows = [
    "{position} BETWEEN ($1::int8[])[1] AND ($1::int8[])[2]",
    "least(greatest({position} - ($1::int8[])[1] + 1, 0), 1000000)::int",
];
/// Locking each row first costs as much as marking it, so it is not the usual way.
const UNLOCKED: Rows = [
    "{position} = ANY(ARRAY(SELECT {position} FROM {table} t WHERE {position} = ANY($1::int8[]) AND ({pending}) FOR UPDATE SKIP LOCKED))",
    LISTED[1],
];

/// The rows that the mark itself touched and could not mark, with the error if it raised one.
type Refusals = HashMap<RowId, Option<String>>;

impl Store {
    pub async fn write(&mut self, write: &Write) -> Result<Written> {
        let mut written = Written::default();
        if !write.records.is_empty() {
            let recorded = self.record(write).await?;
            let ids = write.records.iter().map(|record| record.ticket.id);
            written.unrecorded = ids.filter(|id| recorded.binary_search(id).is_err()).collect();
        }
        if let Some(mut refusals) = self.mark(&write.marks, write.server).await? {
            let build = |sql: &Sql<'_>| sql.render(include_str!("unmarked.sql"), &[]);
            for row in &self.run("unmarked", build, &arguments(&write.marks, write.server)[..1]).await? {
                let mut fields = Fields::of(row);
                let (id, version) = (fields.take()?, fields.take_version()?.unwrap_or_default());
                let place = write.marks.partition_point(|mark| mark.ticket.id < id);
                let refusal = refusals.remove(&id);
                // A mark that leaves the row pending makes a new version of it, and that is no edit.
                if version == write.marks[place].ticket.version || refusal == Some(None) {
                    written.refused.push((id, version, refusal.flatten().unwrap_or_else(|| NO_EFFECT.into())));
                } else {
                    written.changed.push(id);
                }
            }
        }
        Ok(written)
    }

    async fn record(&mut self, write: &Write) -> Result<Vec<RowId>> {
        let build = |sql: &Sql<'_>| {
            let is_same =
                sql.render("{schema}.is_same_row(old.identity, old.stamp, excluded.identity, excluded.stamp)", &[]);
            sql.render(include_str!("record_failures.sql"), &[("is_same", &is_same)])
        };
        let records = Value::from_iter(write.records.iter().map(to_json)).to_string();
        let arguments = [records.as_str().into(), write.server.into(), self.settings.default_exchange.as_str().into()];
        let rows = self.run("record_failures", build, &arguments).await?;
        let mut fields = Fields::of_first(&rows)?;
        check_server(&mut fields, write.server)?;
        fields.take()
    }

    /// `None` if every row is marked.
    async fn mark(&mut self, marks: &[Mark], server: Server) -> Result<Option<Refusals>> {
        if marks.is_empty() {
            return Ok(None);
        }
        let (first, mut given) = (marks[0].ticket.id, arguments(marks, server));
        let all = if marks[marks.len() - 1].ticket.id.abs_diff(first) == marks.len() as u64 - 1 {
            given[0] = Literal::array([first, marks[marks.len() - 1].ticket.id]);
            self.statement("mark_range", Care::Fast, |sql| mark(sql, IN_RANGE))
        } else {
            self.statement("mark", Care::Fast, |sql| mark(sql, LISTED))
        };
        let are_numbered = if marks.iter().all(|mark| mark.is_numbered) { "on" } else { "off" };
        let settings = format!("SET LOCAL lock_timeout = 200; SET LOCAL outbox_relay.numbered = {are_numbered};");
        let rows = match self.session.run_with(&settings, &all, &given).await {
            Err(error) if !code_of(&error).is_empty() => return self.mark_each(marks, server).await.map(Some),
            rows => rows?,
        };
        let mut fields = Fields::of_first(&rows)?;
        check_server(&mut fields, server)?;
        let (marked, still_pending): (i64, Vec<RowId>) = (fields.take()?, fields.take()?);
        Ok((marked < marks.len() as i64).then(|| still_pending.into_iter().map(|id| (id, None)).collect()))
    }

    async fn mark_each(&mut self, marks: &[Mark], server: Server) -> Result<Refusals> {
        let unlocked = self.statement("mark_unlocked", Care::Fast, |sql| mark(sql, UNLOCKED));
        // If marking no row at all fails too, no row is to blame.
        let rows = self.session.run(&unlocked, &arguments(&[], server)).await?;
        check_server(&mut Fields::of_first(&rows)?, server)?;

        const EACH: &str = "SELECT * FROM {schema}.mark_each($4::text, $1::int8[], $2::xid[], $3::int8)";
        let each = self.statement("mark_each", Care::Fast, |sql| sql.render(EACH, &[]));
        let arguments: Vec<Literal> = arguments(marks, server).into_iter().chain([unlocked.as_literal()]).collect();
        let rows = self.session.run_with("SET LOCAL lock_timeout = 200;", &each, &arguments).await?;
        rows.iter().map(Fields::of).map(|mut fields| Ok((fields.take()?, fields.take()?))).collect()
    }
}

fn arguments(marks: &[Mark], server: Server) -> [Literal; 3] {
    let tickets = || marks.iter().map(|mark| mark.ticket);
    [
        Literal::array(tickets().map(|ticket| ticket.id)),
        Literal::array(tickets().map(|ticket| ticket.version.into())),
        server.into(),
    ]
}

fn check_server(fields: &mut Fields<'_>, expected: Server) -> Result<()> {
    ensure!(fields.take::<Server>()? == expected, "the database has restarted, or the address leads to another server");
    Ok(())
}

fn mark(sql: &Sql<'_>, rows: Rows) -> String {
    let table = &sql.shape.table;
    let (change, is_still_pending) = match &table.mark {
        Some(clause) => (format!("UPDATE {} t SET {clause}", sql.hole("table")), format!("({})", table.pending)),
        None => (format!("DELETE FROM {} t", sql.hole("table")), "false".into()),
    };
    let [chosen, place] = rows.map(|part| sql.render(part, &[]));
    let holes = [
        ("change", &*change),
        ("is_still_pending", &is_still_pending),
        ("chosen", &chosen),
        ("place", &place),
        ("empty", "{}"),
    ];
    sql.render(include_str!("mark.sql"), &holes)
}

fn to_json(record: &Record) -> Value {
    let (exchange, routing_key) = record.destination.clone().unzip();
    json!({
        "_id": record.ticket.id,
        "_version": record.ticket.version,
        "_key": record.key,
        "_attempts": record.attempts,
        "_next_attempt_at": record.next_attempt_at,
        "_reason": record.failure.reason,
        "_error": clipped(&record.failure.error, 1024).replace('\0', ""),
        "_exchange": exchange,
        "_routing_key": routing_key,
    })
}
