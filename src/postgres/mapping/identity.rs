//! How a failure record tells its row from a later one at the same position.
//!
//! A row's version cannot do that: an edit and a restore both change it, and the record must stay.

use super::shape::{Column, Shape};
use crate::postgres::connection::quoted;

const CREATION_WORDS: [&str; 3] = ["created", "occurred", "inserted"];

impl Shape {
    /// A jsonb object with a hash of each column of the row `t` that should never change.
    pub fn identity(&self) -> String {
        let is_creation_time = |column: &Column| {
            self.mapped("created_at").is_some_and(|mapped| mapped.name == column.name)
                || (column.is_time() && CREATION_WORDS.iter().any(|word| column.name.to_lowercase().starts_with(word)))
        };
        let others = || self.columns.iter().filter(|column| !column.is_named_by(&self.table.position));
        let is_telling = |column: &&Column| (column.is_unique && column.sequence.is_none()) || is_creation_time(column);
        let mut columns: Vec<&Column> = others().filter(is_telling).collect();
        if columns.is_empty() {
            columns.extend(self.body_columns());
        }
        columns.extend(self.mapped("message_id"));
        let entry = |column: &Column| {
            let text = match column.kind.as_str() {
                _ if column.is_time() => format!("extract(epoch FROM t.{})::text", column.sql),
                "bytea" => format!("encode(t.{}, 'hex')", column.sql),
                _ => format!("t.{}::text COLLATE \"C\"", column.sql),
            };
            format!("{}::text, hashtextextended({text}, 0)", quoted(&column.name))
        };
        format!("jsonb_build_object({})", columns.into_iter().map(entry).collect::<Vec<_>>().join(", "))
    }

    /// All that a record of schema version 1 has to name its row by. It must never change.
    pub fn stamp(&self) -> String {
        let identity = match (self.mapped("message_id"), self.mapped("created_at")) {
            (Some(id), _) => format!("t.{}::text", id.sql),
            (None, Some(time)) => format!("date_part('epoch', t.{})::text", time.sql),
            (None, None) => {
                format!(
                    "concat(''{})",
                    self.body_columns().map(|column| format!(", t.{}", column.sql)).collect::<String>()
                )
            }
        };
        format!("coalesce(hashtextextended({identity}, 0), 0)")
    }

    /// The column that a field is mapped to, unless that is an expression or the position.
    pub fn mapped(&self, field: &str) -> Option<&Column> {
        self.column(self.table.column(field)?).filter(|column| !column.is_named_by(&self.table.position))
    }

    fn body_columns(&self) -> impl Iterator<Item = &Column> {
        let bodies = ["payload", "payload_bytes"].map(|name| self.table.column(name).unwrap_or_default()).join(" ");
        self.columns.iter().filter(move |column| column.is_mentioned_in(&bodies))
    }
}
