//! The relay's own schema, with a history of its own that cannot collide with the service's.

use std::fmt;

use anyhow::{Result, bail, ensure};

use crate::{
    config::{Settings, is_plain_name},
    postgres::{
        connection::{Fields, Literal, Session, Statement, fill, quoted},
        mapping::until_locks_are_free,
    },
};

/// Migration number n is at index n - 1. A released one is never edited.
const MIGRATIONS: [&str; 6] = [
    include_str!("../../../migrations/0001_outbox.sql"),
    include_str!("../../../migrations/0002_tickets.sql"),
    include_str!("../../../migrations/0003_day_two.sql"),
    include_str!("../../../migrations/0004_streams.sql"),
    include_str!("../../../migrations/0005_inbox.sql"),
    include_str!("../../../migrations/0006_many.sql"),
];

/// The schema is missing, old, or set up for another table.
#[derive(Debug)]
pub struct SchemaError(String);

impl fmt::Display for SchemaError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for SchemaError {}

struct Installed {
    has_schema: bool,
    version: usize,
    adopted: Option<String>,
    /// What its functions call it, if it has been renamed.
    former_name: Option<String>,
}

/// A newer schema passes, so that old and new relays can overlap in a deploy.
pub async fn check_schema(session: &mut Session, settings: &Settings) -> Result<()> {
    let installed = installed(session, settings).await?;
    let schema = &settings.database.schema;
    let problem = match installed.version {
        0 if settings.is_one_of_many && !installed.has_schema => format!(
            "there is no schema {schema}; check the name, or make it with `outbox-relay migrate --outbox {}`",
            settings.name
        ),
        0 => format!("the schema {schema} is not set up; run `outbox-relay migrate`"),
        _ if installed.former_name.is_some() => format!(
            "the schema {schema} was renamed, and its functions still use {}; run `outbox-relay migrate`",
            installed.former_name.unwrap_or_default()
        ),
        version if version < MIGRATIONS.len() => {
            format!("the schema {schema} is at version {version} of {}; run `outbox-relay migrate`", MIGRATIONS.len())
        }
        _ if installed.adopted.is_some() && !settings.table.is_adopted => needs_its_settings(schema, &installed),
        _ if installed.adopted != adopted(session, settings).await? => format!(
            "the schema {schema} is set up to relay {}; give each table a database.schema of its own, \
             or switch this one with `outbox-relay migrate`",
            installed.adopted.unwrap_or_else(|| format!("{schema}.messages"))
        ),
        _ => return Ok(()),
    };
    Err(SchemaError(problem).into())
}

fn needs_its_settings(schema: &str, installed: &Installed) -> String {
    let table = installed.adopted.as_deref().unwrap_or_default();
    format!("the schema {schema} is set up to relay {table}; name that table's settings with --config or OUTBOX_CONFIG")
}

/// `None` if the schema needs nothing more for this table.
pub async fn installed_version(session: &mut Session, settings: &Settings) -> Result<Option<usize>> {
    match check_schema(session, settings).await {
        Ok(()) => Ok(None),
        Err(_) => Ok(Some(installed(session, settings).await?.version)),
    }
}

/// The SQL that takes a database from this version, or from nothing at 0, to the current schema.
pub fn migration_script(settings: &Settings, from: usize) -> String {
    let mut script = String::new();
    if from == 0 {
        script += &format!("CREATE SCHEMA IF NOT EXISTS \"{}\";\n\n", settings.database.schema);
    }
    script += &steps_after(from, settings);
    if settings.table.is_adopted {
        script += &format!("\n{};\n", adopt(settings));
    }
    script
}

/// The SQL that a schema needs after it was renamed. `old` is a plain name.
pub fn renaming_script(settings: &Settings, old: &str) -> String {
    let mentions = MIGRATIONS.iter().flat_map(|migration| migration.split("CREATE FUNCTION {schema}.").skip(1));
    let functions = Literal::words(mentions.filter_map(|rest| rest.split('(').next())).0;
    let holes = [("old", old), ("new", &settings.database.schema), ("functions", &functions)];
    fill(include_str!("sql/rename.sql"), |hole| holes.iter().find(|(name, _)| *name == hole).map(|(_, sql)| *sql))
}

pub struct Migrated {
    pub before: usize,
    pub after: usize,
    pub was_renamed: bool,
}

pub async fn migrate(session: &mut Session, settings: &Settings) -> Result<Migrated> {
    until_locks_are_free(async || try_migrate(session, settings).await).await
}

async fn try_migrate(session: &mut Session, settings: &Settings) -> Result<Migrated> {
    let schema = &settings.database.schema;
    // Other migrations are waited for. A producer's lock is not: inserts would queue behind us.
    let begin = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtextextended({}, 0));
         SET LOCAL lock_timeout = 50; SET LOCAL idle_in_transaction_session_timeout = 30000",
        quoted(&format!("outbox-relay migrate {schema}"))
    );
    session.bare(begin).await?;
    let migrated = migrate_locked(session, settings).await;
    if migrated.is_ok() {
        session.bare("COMMIT".into()).await?;
    } else {
        session.disconnect();
    }
    migrated
}

async fn migrate_locked(session: &mut Session, settings: &Settings) -> Result<Migrated> {
    let schema = &settings.database.schema;
    let before = installed(session, settings).await?;
    // Even with IF NOT EXISTS this needs a privilege that the owner of a ready-made schema may lack.
    if !before.has_schema {
        session.script(&format!("CREATE SCHEMA \"{schema}\"")).await?;
    }
    if let Some(old) = &before.former_name {
        session.script(&renaming_script(settings, old)).await?;
    }
    if before.version == 0 {
        ensure_name_is_free(session, schema).await?;
    }
    if before.version < MIGRATIONS.len() {
        session.script(&steps_after(before.version, settings)).await?;
    }
    if before.adopted != adopted(session, settings).await? {
        ensure!(settings.table.is_adopted, needs_its_settings(schema, &before));
        let in_use = format!(
            "SELECT FROM \"{schema}\".replicas WHERE expires_at > now()
             UNION ALL SELECT FROM \"{schema}\".messages WHERE published_at IS NULL UNION ALL SELECT FROM \"{schema}\".failures LIMIT 1"
        );
        ensure!(
            session.script(&in_use).await?.is_empty(),
            "the schema {schema} has running relays or unpublished rows for {}; give this table a database.schema of its own",
            before.adopted.as_deref().unwrap_or("its built-in table")
        );
        session.script(&adopt(settings)).await?;
    }
    Ok(Migrated {
        before: before.version,
        after: before.version.max(MIGRATIONS.len()),
        was_renamed: before.former_name.is_some(),
    })
}

/// The functions of a schema that once had this name would act on the new one's rows.
async fn ensure_name_is_free(session: &mut Session, schema: &str) -> Result<()> {
    const USERS: &str = "SELECT pronamespace::regnamespace::text FROM pg_proc WHERE proname = 'heartbeat' AND strpos(prosrc, $1::text) > 0";
    let users = session.query(&Statement::plain(USERS), &[format!("\"{schema}\".replicas").as_str().into()]).await?;
    let Some(row) = users.first() else { return Ok(()) };
    let other: &str = Fields::of(row).take()?;
    bail!(
        "the schema {other} once had the name {schema}, and its functions still use it; run `outbox-relay migrate` on that one first"
    )
}

fn steps_after(version: usize, settings: &Settings) -> String {
    let schema = format!("\"{}\"", settings.database.schema);
    let channel = format!("'{}'", settings.database.schema);
    let mut script = String::new();
    if version == 0 {
        script += &format!(
            "CREATE TABLE {schema}.schema_migrations (\n    version    integer PRIMARY KEY,\n    \
             applied_at timestamptz NOT NULL DEFAULT now()\n);\n"
        );
    }
    for (index, migration) in MIGRATIONS.iter().enumerate().skip(version) {
        let sql = fill(migration, |hole| Some(if hole == "schema" { &schema } else { &channel }));
        script += &format!("\n{sql}\nINSERT INTO {schema}.schema_migrations (version) VALUES ({});\n", index + 1);
    }
    script
}

/// The table's name in the one spelling that every role and search path agree on.
fn adopted_name(settings: &Settings) -> String {
    let name = Literal::from(settings.table.is_adopted.then_some(settings.table.name.as_str()));
    format!(
        "(SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = to_regclass({}))",
        name.0
    )
}

fn adopt(settings: &Settings) -> String {
    format!("UPDATE \"{}\".control SET adopted = {}", settings.database.schema, adopted_name(settings))
}

async fn adopted(session: &mut Session, settings: &Settings) -> Result<Option<String>> {
    Fields::of_first(&session.script(&format!("SELECT {}", adopted_name(settings))).await?)?.take()
}

async fn installed(session: &mut Session, settings: &Settings) -> Result<Installed> {
    let schema = &settings.database.schema;
    let problem = format!("the schema {schema:?} cannot be served; rename it to have only letters, digits, _ and -");
    ensure!(is_plain_name(schema), SchemaError(problem));
    // The catalogs are read directly, since a name looked up earlier in a transaction stays cached.
    let look = Statement::plain(
        "SELECT count(*) > 0, bool_or(c.relname = 'schema_migrations') IS TRUE, count(c.oid) = 3,
                (SELECT min(substring(prosrc FROM '\"([A-Za-z0-9_-]+)\"[.]replicas')) FROM pg_proc WHERE proname = 'heartbeat' AND pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1::text))
         FROM pg_namespace n
         LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname IN ('schema_migrations', 'control', 'replicas')
         WHERE n.nspname = $1::text",
    );
    let rows = session.query(&look, &[schema.as_str().into()]).await?;
    let mut fields = Fields::of_first(&rows)?;
    let mut installed = Installed { has_schema: fields.take()?, version: 0, adopted: None, former_name: None };
    if fields.take()? {
        let is_ours: bool = fields.take()?;
        let problem = format!(
            "the schema {schema} has another tool's schema_migrations; set database.schema to one that is the relay's alone"
        );
        ensure!(is_ours, SchemaError(problem));
        installed.former_name = fields.take::<Option<String>>()?.filter(|name| name != schema);
        let sql = format!(
            "SELECT (SELECT max(version) FROM \"{schema}\".schema_migrations), adopted FROM \"{schema}\".control"
        );
        let rows = session.script(&sql).await?;
        let mut fields = Fields::of_first(&rows)?;
        (installed.version, installed.adopted) = (fields.take::<i32>()? as usize, fields.take()?);
    }
    Ok(installed)
}
