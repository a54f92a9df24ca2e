//! Reads a row's columns from left to right.

use anyhow::{Context, Result};
use sqlx::{Decode, Postgres, Row, ValueRef, postgres::PgRow};

use crate::message::{Micros, Version};

pub struct Fields<'row> {
    row: &'row PgRow,
    index: usize,
}

impl<'row> Fields<'row> {
    pub fn of(row: &'row PgRow) -> Self {
        Self { row, index: 0 }
    }

    pub fn at(row: &'row PgRow, index: usize) -> Self {
        Self { row, index }
    }

    pub fn at_last(row: &'row PgRow) -> Self {
        Self { row, index: row.len() - 1 }
    }

    pub fn of_first(rows: &'row [PgRow]) -> Result<Self> {
        rows.first().map(Self::of).context("the database returned no row")
    }

    pub fn take<T: Decode<'row, Postgres>>(&mut self) -> Result<T> {
        self.index += 1;
        Ok(self.row.try_get_unchecked(self.index - 1)?)
    }

    /// A text column's bytes, without the cost of checking them.
    pub fn take_bytes(&mut self) -> Result<Option<&'row [u8]>> {
        self.index += 1;
        let value = self.row.try_get_raw(self.index - 1)?;
        Ok(if value.is_null() { None } else { value.as_bytes().ok() })
    }

    /// A column of the type `xid`.
    pub fn take_version(&mut self) -> Result<Option<Version>> {
        Ok(self.take::<Option<&str>>()?.map(str::parse).transpose()?)
    }

    /// A column of seconds, such as `date_part('epoch', ...)` gives. Infinity saturates.
    pub fn take_micros(&mut self) -> Result<Option<Micros>> {
        Ok(self.take::<Option<f64>>()?.map(|seconds| (seconds * 1e6).round() as Micros))
    }
}
