//! The facts about the server, the role and the table that `doctor` judges.

use anyhow::Result;

use super::grants::Duty;
use crate::{
    config::Settings,
    postgres::{
        Store,
        connection::{Fields, Session, Statement},
        mapping::read_columns,
    },
};

pub struct Health {
    pub version: i32,
    pub version_name: String,
    pub is_standby: bool,
    pub uses_tls: bool,
    pub role: String,
    pub hides_rows: bool,
    pub oldest_transaction_seconds: Option<f64>,
    pub live_rows: i64,
    pub dead_tuples: i64,
    pub deleted_rows: i64,
    pub updated_rows: i64,
    /// The GRANT statements that the relay's role lacks.
    pub missing_grants: Vec<String>,
}

pub async fn health(session: &mut Session, settings: &Settings) -> Result<Health> {
    let missing = missing_privileges(session, settings).await?;
    // Without USAGE on its schema, even looking the table up is an error.
    let table = Some(settings.table.name.as_str()).filter(|_| !missing.iter().any(|grant| grant.starts_with("USAGE")));
    let columns = if let Some(table) = table { read_columns(session, table).await? } else { Vec::new() };
    let table = table.filter(|_| !columns.is_empty());
    let rows = session.query(&Statement::plain(include_str!("sql/health.sql")), &[table.into()]).await?;
    let mut fields = Fields::of_first(&rows)?;
    let mut health = Health {
        version: fields.take()?,
        version_name: fields.take()?,
        is_standby: fields.take()?,
        uses_tls: fields.take()?,
        role: fields.take()?,
        hides_rows: fields.take()?,
        oldest_transaction_seconds: fields.take()?,
        live_rows: fields.take()?,
        dead_tuples: fields.take()?,
        deleted_rows: fields.take()?,
        updated_rows: fields.take()?,
        missing_grants: Vec::new(),
    };
    health.missing_grants = missing.iter().map(|privilege| format!("GRANT {privilege} TO {};", health.role)).collect();
    Ok(health)
}

impl Store {
    pub async fn save_refusals(&mut self, refusals: &[String]) -> Result<()> {
        const SAVE: &str = "WITH old AS (DELETE FROM {schema}.refusals) INSERT INTO {schema}.refusals SELECT json_array_elements_text($1::json)";
        self.run("save_refusals", |sql| sql.render(SAVE, &[]), &[serde_json::to_string(refusals)?.as_str().into()])
            .await
            .map(drop)
    }

    pub async fn refusals(&mut self) -> Result<Vec<String>> {
        let rows =
            self.run("refusals", |sql| sql.render("SELECT DISTINCT refusal FROM {schema}.refusals", &[]), &[]).await?;
        rows.iter().map(|row| Fields::of(row).take()).collect()
    }
}

/// Objects that do not exist are left to the schema check.
async fn missing_privileges(session: &mut Session, settings: &Settings) -> Result<Vec<String>> {
    let schema = &settings.database.schema;
    let usage = Statement::plain(
        "SELECT FROM pg_namespace WHERE nspname = $1::text AND NOT has_schema_privilege(oid, 'USAGE')",
    );
    if !session.query(&usage, &[schema.as_str().into()]).await?.is_empty() {
        return Ok(vec![format!("USAGE ON SCHEMA \"{schema}\"")]);
    }
    let table = &settings.table;
    let mut on_table = vec!["SELECT", "UPDATE"];
    if table.mark.is_none() || settings.retention.is_some() {
        on_table.push("DELETE");
    }
    let ours =
        Duty::Relay.on_own_tables().map(|(name, privileges)| (format!("\"{schema}\".{name}"), privileges.to_vec()));
    let needed = [(table.name.clone(), on_table)].into_iter().chain(ours);
    let lacks = Statement::plain(
        "SELECT WHERE NOT CASE WHEN $2::text = 'UPDATE' THEN has_any_column_privilege(to_regclass($1::text), 'UPDATE')
                               ELSE has_table_privilege(to_regclass($1::text), $2::text) END",
    );
    let mut missing = Vec::new();
    for (object, privileges) in needed {
        let mut lacking = Vec::new();
        for privilege in privileges {
            if !session.query(&lacks, &[object.as_str().into(), privilege.into()]).await?.is_empty() {
                lacking.push(privilege);
            }
        }
        if !lacking.is_empty() {
            missing.push(format!("{} ON {object}", lacking.join(", ")));
        }
    }
    Ok(missing)
}
