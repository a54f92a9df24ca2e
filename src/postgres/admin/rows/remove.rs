//! Deletes chosen rows, in small batches, with all that the relay's tables say of them.

use anyhow::{Result, ensure};

use super::filter::RowFilter;
use crate::{
    message::RowId,
    postgres::{
        Store,
        connection::{Fields, Literal, quoted},
        inbox::commands,
        mapping::{Sql, until_locks_are_free},
    },
};

const MAX_ROWS: usize = 10_000_000;

/// Where a row is in its table's file. That needs no index and no position, and an update ends it.
#[derive(Clone, Copy)]
pub struct Place {
    block: u32,
    offset: u16,
}

pub struct Chosen {
    /// Newest first: deleting a key's first row lets the later ones go.
    pub places: Vec<Place>,
    pub unpublished: u64,
    pub last_id: Option<RowId>,
}

impl Store {
    pub async fn choose(&mut self, filter: &RowFilter) -> Result<Chosen> {
        let build = |sql: &Sql<'_>| {
            let (condition, limit) = (filter.condition(sql), (MAX_ROWS + 1).to_string());
            sql.render(include_str!("sql/choose.sql"), &[("condition", &condition), ("limit", &limit)])
        };
        let rows = self.search(build).await?;
        let mut fields = Fields::of_first(&rows)?;
        let (unpublished, last_id, list): (i64, _, Option<&str>) = (fields.take()?, fields.take()?, fields.take()?);
        let place = |text: &str| {
            let (block, offset) = text.trim_matches(['(', ')']).split_once(',')?;
            Some(Place { block: block.parse().ok()?, offset: offset.parse().ok()? })
        };
        let places: Vec<Place> = list.unwrap_or_default().split(' ').filter_map(place).collect();
        ensure!(places.len() <= MAX_ROWS, "that chooses more than {MAX_ROWS} rows; choose fewer at a time");
        Ok(Chosen { places, unpublished: unpublished as u64, last_id })
    }

    /// Returns how many of the rows were still at their places, and still passed the filter.
    pub async fn remove(&mut self, filter: &RowFilter, places: &[Place]) -> Result<u64> {
        let places: Vec<_> = places.iter().map(|Place { block, offset }| format!("\"({block},{offset})\"")).collect();
        let places = quoted(&format!("{{{}}}", places.join(",")));
        let build = |sql: &Sql<'_>| {
            let key = sql.unless_it_fails(sql.hole("key_hash"));
            let holes = [("places", &*places), ("condition", &filter.condition(sql)), ("key", &key)];
            sql.render(if sql.shape.table.is_inbox { commands::REMOVE } else { include_str!("sql/remove.sql") }, &holes)
        };
        let rows = until_locks_are_free(async || self.search(build).await).await?;
        Ok(Fields::of_first(&rows)?.take::<i64>()? as u64)
    }

    /// The numbers of the copies in `discarded` that pass the filter.
    pub async fn choose_copies(&mut self, filter: &RowFilter) -> Result<Vec<i64>> {
        if self.shape.table.is_inbox {
            return Ok(Vec::new());
        }
        let build =
            |sql: &Sql<'_>| format!("SELECT _number FROM {} WHERE {}", sql.discarded_rows(), filter.condition(sql));
        self.search(build).await?.iter().map(|row| Fields::of(row).take()).collect()
    }

    pub async fn remove_copies(&mut self, numbers: &[i64]) -> Result<()> {
        let build = |sql: &Sql<'_>| sql.render("DELETE FROM {schema}.discarded WHERE number = ANY($1::int8[])", &[]);
        self.run("remove_copies", build, &[Literal::array(numbers.iter().copied())]).await.map(drop)
    }
}
