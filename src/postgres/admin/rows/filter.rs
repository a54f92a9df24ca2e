//! Which of the table's rows a command is about, and how such a search runs.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sqlx::postgres::PgRow;

use crate::{
    message::RowId,
    postgres::{
        Store,
        connection::{Literal, is_data_error, quoted},
        mapping::{Care, Sql},
    },
};

/// A search may have to read the whole table. It takes no lock that a producer or a relay waits for.
const SEARCH_DEADLINE: Duration = Duration::from_secs(3600);

/// A field that is `None` lets every row through.
#[derive(Clone, Default, PartialEq)]
pub struct RowFilter {
    pub ids: Option<Vec<RowId>>,
    pub from_id: Option<RowId>,
    pub to_id: Option<RowId>,
    /// Like `to_id`, but a row with no position passes.
    pub not_after_id: Option<RowId>,
    pub key: Option<String>,
    pub key_prefix: Option<String>,
    pub message_id: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub published_since: Option<Timestamp>,
    pub published_until: Option<Timestamp>,
    pub is_published: Option<bool>,
}

impl RowFilter {
    /// A condition on the row `t`, in the form that the indexes have.
    pub(in crate::postgres) fn condition(&self, sql: &Sql<'_>) -> String {
        let [position, key, published_at] = ["position", "ordering_key", "published_at"].map(|name| sql.hole(name));
        let text = |text: &Option<String>| text.as_deref().map(quoted);
        let hashed = |expression: &str, value: String| {
            format!("{expression} = {value} AND hashtextextended({expression}, 0) = hashtextextended({value}, 0)")
        };
        let message_id = match sql.shape.table.column("message_id") {
            Some(_) => sql.hole("message_id").to_owned(),
            None => format!("{position}::text"),
        };
        let plain = [
            self.ids.clone().map(|ids| format!("{position} = ANY({}::int8[])", Literal::array(ids).0)),
            text(&sql.settings.only_queue).map(|queue| format!("queue = {queue}")),
            self.from_id.map(|id| format!("{position} >= {id}")),
            self.to_id.map(|id| format!("{position} <= {id}")),
            self.not_after_id.map(|id| format!("{position} > {id} IS NOT TRUE")),
            self.is_published.map(|is_published| match is_published {
                true => format!("({}) IS NOT TRUE", sql.hole("pending")),
                false => format!("({})", sql.hole("pending")),
            }),
        ];
        let mapped = [
            text(&self.key).map(|value| hashed(key, value)),
            text(&self.key_prefix).map(|prefix| format!("starts_with({key}, {prefix})")),
            text(&self.message_id).map(|value| hashed(&message_id, value)),
            text(&self.exchange).map(|name| format!("{} = {name}", sql.hole("exchange"))),
            text(&self.routing_key).map(|value| format!("{} = {value}", sql.hole("routing_key"))),
            self.published_since.map(|time| format!("{published_at} >= '{time}'")),
            self.published_until.map(|time| format!("{published_at} < '{time}'")),
        ];
        let mapped = mapped.into_iter().flatten().map(|condition| sql.unless_it_fails(&condition));
        plain.into_iter().flatten().chain(mapped).chain(["true".into()]).collect::<Vec<_>>().join(" AND ")
    }
}

impl Store {
    /// Runs SQL as the planner sees fit, and again with care if one row made it fail.
    pub(in crate::postgres) async fn search(&mut self, build: impl Fn(&Sql<'_>) -> String) -> Result<Vec<PgRow>> {
        self.session.set_deadline(SEARCH_DEADLINE);
        let [fast, careful] =
            [Care::Fast, Care::RowByRow].map(|care| build(&Sql::new(&self.settings, &self.shape, care).into_sent()));
        let rows = match self.session.transaction(&fast).await {
            Err(error) if is_data_error(&error) && careful != fast => self.session.transaction(&careful).await,
            rows => rows,
        };
        self.session.set_deadline(self.settings.database.timeout);
        rows
    }
}
