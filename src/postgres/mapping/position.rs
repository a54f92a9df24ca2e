//! Whether the position gives every row a place, and in the order of its key's writers.
//!
//! That takes a sequence which hands out one number at a time, on this server. Anything else would
//! break order in silence, so the relay refuses it.

use anyhow::Result;

use super::shape::{Shape, UNUSED_SEQUENCE};
use crate::{
    config::{Settings, SettingsError, Table},
    postgres::connection::{Fields, Session, Statement, code_of, render},
};

const NEW_COLUMN: &str = "name a new column as table.position, and `outbox-relay migrate --alter-table` adds it";

impl Shape {
    pub async fn check_position(&self, session: &mut Session) -> Result<()> {
        let position = &self.table.position;
        let problem = match self.position() {
            None => format!("{} has no column {position}", self.full_name),
            Some(_) if self.has_unnumbered_rows(session).await? => format!("some pending rows have no {position}"),
            Some(_) => return Ok(()),
        };
        let cure = "`outbox-relay migrate --print` shows how to add and fill it, and `migrate --alter-table` does so";
        Err(SettingsError(vec![format!("table.position: {problem}; {cure}")]).into())
    }

    pub async fn has_unnumbered_rows(&self, session: &mut Session) -> Result<bool> {
        if self.position().is_some_and(|column| column.is_required) {
            return Ok(false);
        }
        let Table { name, position, pending, .. } = &self.table;
        let rows =
            session.script(&format!("SELECT FROM {name} t WHERE ({pending}) AND {position} IS NULL LIMIT 1")).await?;
        Ok(!rows.is_empty())
    }

    /// The column that some failure records still go by, if `table.position` has been changed.
    pub async fn former_position(&self, session: &mut Session, settings: &Settings) -> Result<Option<String>> {
        let look = Statement::new(render(
            "SELECT position_column FROM \"{schema}\".failures WHERE position_column <> $1::text LIMIT 1",
            |_| Some(&settings.database.schema),
        ));
        match session.query(&look, &[self.position().map_or("", |column| &column.name).into()]).await {
            // The schema is yet to be made or upgraded.
            Err(error) if ["3F000", "42P01", "42703"].contains(&code_of(&error)) => Ok(None),
            rows => rows?.first().map(|row| Fields::of(row).take()).transpose(),
        }
    }

    /// What keeps the positions from being in order, and the cure.
    pub async fn disorder(&self, session: &mut Session) -> Result<Option<(String, String)>> {
        let Table { name, position, pending, is_adopted, .. } = &self.table;
        let Some(sequence) = self.position().and_then(|column| column.sequence.as_deref()) else {
            let problem = format!("no sequence fills {position}, and numbers from the application are not in order");
            return Ok(Some((problem, NEW_COLUMN.into())));
        };
        let facts = Statement::new(render(
            "SELECT seqcache, seqincrement, EXISTS (
                        SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass($2::text)
                            OR srrelid IN (SELECT relid FROM pg_partition_tree(to_regclass($2::text)))),
                    (SELECT max({position}) FROM {name} t WHERE {pending}) > nullif({drawn}, {unused}) IS TRUE
             FROM pg_sequence WHERE seqrelid = to_regclass($1::text)",
            |hole| match hole {
                "position" => Some(position),
                "name" => Some(name),
                "pending" => Some(pending),
                "unused" => Some(UNUSED_SEQUENCE),
                _ => Some(&self.drawn),
            },
        ));
        let rows = session.run(&facts, &[sequence.into(), name.as_str().into()]).await?;
        let mut fields = Fields::of_first(&rows)?;
        let (cache, step, is_subscribed, is_behind): (i64, i64, bool, bool) =
            (fields.take()?, fields.take()?, fields.take()?, fields.take()?);
        let or_new_column = |cure: String| if *is_adopted { format!("{cure}, or {NEW_COLUMN}") } else { cure };
        Ok(if cache > 1 {
            let problem = format!("{sequence} gives each session {cache} numbers at a time, so they are not in order");
            Some((problem, format!("run ALTER SEQUENCE {sequence} CACHE 1")))
        } else if step != 1 {
            let problem = format!("{sequence} counts in steps of {step}, as when an ORM hands out the numbers between");
            Some((problem, or_new_column(format!("if none does, run ALTER SEQUENCE {sequence} INCREMENT 1"))))
        } else if is_subscribed && !sequence.contains("outbox_position_") {
            let problem = format!("rows are replicated into {} with numbers from another server", self.full_name);
            Some((problem, or_new_column("run the relay against the publisher".into())))
        } else if is_behind && *is_adopted {
            let problem = format!("pending rows have numbers that {sequence} has not given out");
            Some((problem, or_new_column("if it was set back, move it past them with setval()".into())))
        } else {
            None
        })
    }
}
