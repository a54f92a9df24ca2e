//! The indexes that only an operator needs. Each slows every insert and every mark, so none is there unasked.

use std::str::FromStr;

use anyhow::{Result, ensure};

use super::{
    adopt::{Step, index_steps, partitions},
    holes::{Care, Sql},
    shape::Shape,
};
use crate::{config::Settings, postgres::connection::Session};

#[derive(Clone, Copy, PartialEq)]
pub enum OptionalIndex {
    Key,
    MessageId,
    Position,
}

impl FromStr for OptionalIndex {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().replace('_', "-").as_str() {
            "key" => Ok(Self::Key),
            "message-id" => Ok(Self::MessageId),
            "position" => Ok(Self::Position),
            _ => Err("expected key, message-id or position"),
        }
    }
}

impl OptionalIndex {
    fn name(self) -> &'static str {
        match self {
            Self::Key => "by_key",
            Self::MessageId => "by_message_id",
            Self::Position => "position_order",
        }
    }

    /// None if it is there already.
    pub async fn steps(self, session: &mut Session, settings: &Settings, shape: &Shape) -> Result<Vec<Step>> {
        let sql = Sql::new(settings, shape, Care::Fast);
        let hashed = |field: &str| {
            ensure!(
                shape.is_indexable(field),
                "table.columns.{field} must be a column, or a path into a jsonb column, to be indexed safely"
            );
            Ok(format!("(hashtextextended({}, 0))", sql.hole(field)))
        };
        let (purpose, definition) = match self {
            _ if shape.has_index(self.name()) => return Ok(Vec::new()),
            Self::Position if shape.positions_are_indexed() => return Ok(Vec::new()),
            Self::Key => ("index all rows by key", hashed("ordering_key")?),
            Self::MessageId => ("index all rows by message id", hashed("message_id")?),
            Self::Position => ("index all rows by position", format!("({})", shape.table.position)),
        };
        Ok(index_steps(
            shape,
            partitions(session, &shape.full_name).await?.as_deref(),
            purpose,
            self.name(),
            &definition,
        ))
    }

    pub fn removal(self, shape: &Shape) -> Step {
        let index = format!("{}.{}", shape.namespace, shape.index_name(self.name()));
        let manner = if shape.is_partitioned { "" } else { " CONCURRENTLY" };
        let statements = vec![format!("DROP INDEX{manner} IF EXISTS {index}")];
        Step { purpose: "drop an index", statements, is_transaction: shape.is_partitioned }
    }
}
