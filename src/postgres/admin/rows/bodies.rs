//! Signs that a table's bodies are not what their producer meant to send. No body leaves the server.

use anyhow::Result;

use crate::postgres::connection::{Fields, Session};

pub struct Bodies {
    /// Each is the number of a large object.
    pub are_large_objects: bool,
    /// One is a JSON string that holds a JSON object.
    pub are_encoded_twice: bool,
}

impl Bodies {
    pub async fn sampled(session: &mut Session, table: &str, body: &str) -> Result<Self> {
        let sql = format!(
            r#"SELECT bool_and(CASE WHEN _start ~ '^[0-3]?[0-9]{{1,9}}$'
                                    THEN EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = _start::oid) ELSE false END) IS TRUE,
                      bool_or(starts_with(_start, '"{{\"')) IS TRUE
               FROM (SELECT left(({body})::text, 11) AS _start FROM {table} t LIMIT 20) t
               WHERE _start IS NOT NULL"#
        );
        let rows = session.script(&sql).await?;
        let mut fields = Fields::of_first(&rows)?;
        Ok(Self { are_large_objects: fields.take()?, are_encoded_twice: fields.take()? })
    }

    /// The expression that reads the object. One that is named by a text was written as text.
    pub fn large_object(column: &str, kind: &str) -> String {
        match kind {
            "oid" => format!("lo_get({column})"),
            _ => format!("convert_from(lo_get({column}::oid), 'UTF8')"),
        }
    }
}
