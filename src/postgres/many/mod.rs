//! The statements that serve all outboxes of a database at once, and the glance at one that rests.

mod tour;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::OnceCell;

pub use self::tour::Tour;
use super::{
    Session, Store,
    connection::{Fields, Literal, Statement, render},
    mapping::{Care, Sql},
};
use crate::{
    outbox::{LEASE, share::Replica},
    pattern::Pattern,
    rota::{Member, Seen},
};

/// Each is locked while it is read, and the server's room for locks is the producers' too.
const COUNTERS_AT_ONCE: usize = 500;

const BACKLOG_ROWS: i64 = 32;

/// An object's number in the catalogs.
pub type Oid = i64;

/// A command asks once for each database.
pub(super) type Watchers = Arc<OnceCell<Vec<(Vec<String>, Replica)>>>;

pub struct Schema {
    pub oid: Oid,
    pub name: String,
    pub can_be_met_in: bool,
}

/// What shows from outside of an outbox that rests.
pub struct Glance {
    /// The sequences of its positions and of its news, unless the role may not read them.
    pub counters: Option<[Oid; 2]>,
    pub seen: Seen,
}

impl Session {
    pub async fn schemas(&mut self, patterns: &[Pattern]) -> Result<Vec<Schema>> {
        let like: Vec<_> = patterns.iter().map(|pattern| pattern.0.replace('_', r"\_").replace('*', "%")).collect();
        let rows =
            self.run(&Statement::plain(include_str!("schemas.sql")), &[Literal::texts(like.iter().map(Some))]).await?;
        let schema = |mut fields: Fields<'_>| {
            Ok(Schema {
                oid: fields.take()?,
                name: fields.take()?,
                can_be_met_in: fields.take::<Option<bool>>()? == Some(true),
            })
        };
        rows.iter().map(Fields::of).map(schema).collect()
    }

    /// `None` for a sequence that is gone, or may not be read.
    pub async fn counters(&mut self, sequences: &[Oid]) -> Result<Vec<(Oid, Option<i64>)>> {
        let (statement, mut counters) = (Statement::plain(include_str!("counters.sql")), Vec::new());
        for batch in sequences.chunks(COUNTERS_AT_ONCE) {
            for mut fields in
                self.run(&statement, &[Literal::array(batch.iter().copied())]).await?.iter().map(Fields::of)
            {
                counters.push((fields.take()?, fields.take()?));
            }
        }
        Ok(counters)
    }

    /// The sequences and tables that open transactions may be writing.
    pub async fn being_written(&mut self) -> Result<Vec<Oid>> {
        const WRITTEN: &str =
            "SELECT DISTINCT relation::int8 FROM pg_locks WHERE locktype = 'relation' AND mode = 'RowExclusiveLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        self.run(&Statement::plain(WRITTEN), &[]).await?.iter().map(|row| Fields::of(row).take()).collect()
    }

    pub async fn meet(
        &mut self,
        schema: &str,
        name: &str,
        patterns: &[Pattern],
        member: &Member,
    ) -> Result<Vec<Member>> {
        let arguments = [
            member.id.into(),
            name.into(),
            Literal::texts(patterns.iter().map(|pattern| Some(&pattern.0))),
            serde_json::to_string(member)?.as_str().into(),
            LEASE.into(),
        ];
        let rows = self.run(&in_schema(include_str!("meet.sql"), schema), &arguments).await?;
        Ok(rows.iter().filter_map(|row| serde_json::from_str(Fields::of(row).take().ok()?).ok()).collect())
    }

    pub async fn part(&mut self, schema: &str, id: i64) -> Result<()> {
        self.query(&in_schema("DELETE FROM {schema}.members WHERE id = $1::int8", schema), &[id.into()]).await.map(drop)
    }

    /// The members of any group, each with the schemas that it serves. Only a table that was ever met in has pages.
    async fn members(&mut self) -> Result<Vec<(Vec<String>, Replica)>> {
        const PLACES: &str = "SELECT n.nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE c.relname = 'members' AND c.relpersistence = 'u' AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
              AND n.nspname !~ '[^A-Za-z0-9_-]' AND CASE WHEN c.relname = 'members' THEN pg_relation_size(c.oid) > 0 END";
        const LIVE: &str = "SELECT schemas, name, report::text FROM {schema}.members WHERE expires_at > now()";
        let mut members: Vec<(_, Replica)> = Vec::new();
        for place in &self.query(&Statement::plain(PLACES), &[]).await? {
            for row in &self.query(&in_schema(LIVE, Fields::of(place).take()?), &[]).await.unwrap_or_default() {
                let mut fields = Fields::of(row);
                let (schemas, name) = (fields.take()?, fields.take()?);
                let Member { id, report, .. } = serde_json::from_str(fields.take()?).unwrap_or_default();
                if members.iter().all(|(_, known)| known.id != id) {
                    let ready = report.has_broker == Some(true);
                    members
                        .push((schemas, Replica { id, name, ready, report, is_watching: true, ..Replica::default() }));
                }
            }
        }
        Ok(members)
    }
}

impl Store {
    pub async fn glance(&mut self) -> Result<Glance> {
        let sql = Sql::new(&self.settings, &self.shape, Care::Fast).render(include_str!("glance.sql"), &[]);
        let (news, keep) = (self.news_sequence(), self.settings.retention.map(|keep| keep.as_secs_f64()));
        let rows =
            self.session.query_on_indexes(&Statement::new(sql), &[news, keep.into(), BACKLOG_ROWS.into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let counters = fields.take::<Option<Oid>>()?.zip(fields.take()?).filter(|_| self.shape.may_read_sequence);
        let seen = match (fields.take()?, fields.take()?) {
            (0, false) => Seen::Nothing,
            (BACKLOG_ROWS, _) => Seen::Backlog,
            _ => Seen::Work,
        };
        Ok(Glance { counters: counters.map(Into::into), seen })
    }

    /// For commands: those that have a lease or stand by for one or, while the outbox rests, those that watch it.
    pub async fn replicas(&mut self) -> Result<Vec<Replica>> {
        let roster = self.roster().await?;
        if !roster.is_empty() {
            return Ok(roster);
        }
        let members = self.watchers.get_or_try_init(async || self.session.members().await).await?;
        let serves =
            |schemas: &[String]| schemas.iter().any(|own| Pattern(own.clone()).matches(&self.settings.database.schema));
        Ok(members.iter().filter(|(schemas, _)| serves(schemas)).map(|(_, replica)| replica.clone()).collect())
    }
}

fn in_schema(template: &str, schema: &str) -> Statement {
    let schema = format!("\"{}\"", schema.replace('"', "\"\""));
    Statement::new(render(template, |_| Some(&schema)))
}
