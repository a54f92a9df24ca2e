//! What an adopted table lacks, and how to add it without rewriting it or blocking its writers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

use super::{
    holes::{Care, Sql},
    shape::Shape,
};
use crate::{
    config::Settings,
    postgres::connection::{Fields, LOCK_TIMEOUT, Session, Statement, code_of, quoted},
};

/// Room below for the rows that are there already.
const FIRST_NEW_POSITION: i64 = 1_000_000_000;
const DEADLOCK: &str = "40P01";
const LOCK_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_STEP: Duration = Duration::from_secs(6 * 3600);

pub struct Step {
    pub purpose: &'static str,
    pub statements: Vec<String>,
    /// Otherwise each statement runs alone, as CONCURRENTLY needs.
    pub is_transaction: bool,
}

pub async fn missing_steps(session: &mut Session, settings: &Settings, shape: &Shape) -> Result<Vec<Step>> {
    let sql = Sql::new(settings, shape, Care::Fast);
    let (table, namespace, position, pending) =
        (&shape.full_name, &shape.namespace, &shape.table.position, &shape.table.pending);
    let mut steps = Vec::new();
    let transaction = |purpose, statements| Step { purpose, statements, is_transaction: true };
    let partitions = partitions(session, table).await?;
    let index =
        |purpose, name, definition: String| index_steps(shape, partitions.as_deref(), purpose, name, &definition);

    if shape.position().is_none() {
        let sequence = format!("{namespace}.outbox_position_{}", shape.tag);
        // A default given with ADD COLUMN would rewrite the table; one set afterwards does not.
        let statements = vec![
            format!("ALTER TABLE {table} ADD COLUMN {position} bigint"),
            format!("CREATE SEQUENCE {sequence} START {FIRST_NEW_POSITION}"),
            format!(
                "DO $$ BEGIN EXECUTE format('ALTER SEQUENCE %s OWNER TO %s', {}, (SELECT relowner::regrole FROM pg_class WHERE oid = {}::regclass)); END $$",
                quoted(&sequence),
                quoted(table)
            ),
            format!("ALTER SEQUENCE {sequence} OWNED BY {table}.{position}"),
            format!("GRANT USAGE ON SEQUENCE {sequence} TO PUBLIC"),
            format!("ALTER TABLE {table} ALTER COLUMN {position} SET DEFAULT nextval({})", quoted(&sequence)),
        ];
        steps.push(transaction("add the position column, which every role that inserts may fill", statements));
    }
    if shape.position().is_none() || shape.has_unnumbered_rows(session).await? {
        let given = shape.table.backfill_order.as_deref().or(shape.table.column("created_at"));
        let order = given.map(|order| format!("{order}, ")).unwrap_or_default();
        let numbering = format!(
            "UPDATE {table} t SET {position} = _numbered._position FROM (
    SELECT tableoid AS _table, ctid AS _tuple,
           (SELECT least(min({position}), {FIRST_NEW_POSITION}) FROM {table}) - count(*) OVER () - 1
               + row_number() OVER (ORDER BY {order}age(xmin) DESC, cmin::text::int8, ctid) AS _position
    FROM {table} t WHERE ({pending}) AND {position} IS NULL
) _numbered WHERE t.tableoid = _table AND t.ctid = _tuple"
        );
        steps.push(transaction("number the rows that are pending, ahead of all new ones", vec![numbering]));
    }

    let has_plain_index = shape.positions_are_indexed();
    if !(shape.has_index("pending") || pending == "true" && has_plain_index) {
        steps.extend(index("index the pending rows", "pending", format!("({position}) WHERE {pending}")));
    }
    if shape.key_is_indexable() && !shape.has_index("pending_by_key") {
        let (hash, key) = (sql.hole("key_hash"), sql.hole("ordering_key"));
        let definition = format!("({hash}, {position}) WHERE ({pending}) AND {key} IS NOT NULL");
        steps.extend(index("index the pending rows by key", "pending_by_key", definition));
    }
    if settings.retention.is_some() && !has_plain_index {
        steps.extend(index("index all rows, for retention", "position_order", format!("({position})")));
    }
    if let Some(old) = shape.former_position(session, settings).await? {
        let column = shape.columns.iter().find(|column| column.name == old);
        let column =
            column.with_context(|| format!("failure records go by the column {old}, which is gone; put it back"))?;
        // A column that this run adds is not in the shape yet.
        let name = shape.position().map_or_else(|| position.trim().to_lowercase(), |column| column.name.clone());
        let name = position.trim().strip_prefix('"').map_or(name, |rest| rest.trim_end_matches('"').to_owned());
        let holes = [
            ("old", &*column.sql),
            ("old_name", &quoted(&old)),
            ("position_name", &format!("{}::text", quoted(&name))),
        ];
        let statement = sql.render(include_str!("sql/move_records.sql"), &holes);
        steps.push(transaction("carry the failure records over to the new position", vec![statement]));
    }

    let lacks = |trigger: &str| !shape.triggers.iter().any(|name| name == trigger);
    let wake_relay = format!("EXECUTE FUNCTION {}.wake_relay()", sql.hole("schema"));
    if lacks("outbox_wake_relay") {
        // Only a row trigger sees an insert straight into a partition.
        let channel = quoted(&settings.database.schema);
        let level = if shape.is_partitioned { "ROW" } else { "STATEMENT" };
        let statements = vec![
            format!("DROP TRIGGER IF EXISTS outbox_wake_relay ON {table}"),
            format!(
                "CREATE TRIGGER outbox_wake_relay AFTER INSERT ON {table} FOR EACH {level}
    WHEN (pg_try_advisory_xact_lock_shared(hashtextextended({channel}, 2))) {wake_relay}"
            ),
        ];
        steps.push(transaction("add or renew the wake-up trigger", statements));
    }
    if let Some(time) = shape.mapped("available_at").filter(|_| lacks("outbox_note_change")) {
        let key = shape.table.column("ordering_key").filter(|_| shape.key_is_indexable());
        let key = key.map_or("NULL".into(), |key| format!("hashtextextended((OLD.{})::text, 0)", key.trim()));
        let statements = vec![format!(
            "CREATE OR REPLACE TRIGGER outbox_note_change AFTER UPDATE OF {time} OR DELETE ON {table} FOR EACH ROW
    WHEN (CASE WHEN OLD.{time} > {now} AND OLD.{position} IS NOT NULL THEN {schema}.note_change(OLD.{position}, {key}) END) {wake_relay}",
            now = if time.kind == "timestamp with time zone" { "now()" } else { "timezone('UTC', now())" },
            time = time.sql,
            schema = sql.hole("schema"),
        )];
        steps.push(transaction("add the trigger that tells of cancelled and rescheduled rows", statements));
    }
    Ok(steps)
}

pub(super) fn index_steps(
    shape: &Shape,
    partitions: Option<&[[String; 3]]>,
    purpose: &'static str,
    name: &str,
    definition: &str,
) -> Vec<Step> {
    let (table, name) = (&shape.full_name, shape.index_name(name));
    // A build that was interrupted leaves an invalid index of the same name.
    let build = |namespace: &str, table: &str, name: &str| {
        vec![
            format!("DROP INDEX CONCURRENTLY IF EXISTS {namespace}.{name}"),
            format!("CREATE INDEX CONCURRENTLY {name} ON {table} {definition}"),
        ]
    };
    let Some(partitions) = partitions else {
        return vec![Step { purpose, statements: build(&shape.namespace, table, &name), is_transaction: false }];
    };
    // Only a partition can be indexed concurrently. The parent's index then adopts theirs.
    let builds =
        partitions.iter().flat_map(|[namespace, table, oid]| build(namespace, table, &format!("{name}_{oid}")));
    let join = vec![format!("CREATE INDEX {name} ON {table} {definition}")];
    vec![
        Step { purpose, statements: builds.collect(), is_transaction: false },
        Step { purpose: "join the partitions' indexes", statements: join, is_transaction: true },
    ]
}

/// The namespace, name and oid of each partition that holds rows, if the table is partitioned.
pub(super) async fn partitions(session: &mut Session, table: &str) -> Result<Option<Vec<[String; 3]>>> {
    let tree = Statement::plain(
        "SELECT isleaf, relnamespace::regnamespace::text, format('%s.%I', relnamespace::regnamespace, relname), oid::text
         FROM pg_partition_tree($1::regclass) JOIN pg_class ON oid = relid WHERE level > 0 OR NOT isleaf",
    );
    let (rows, mut leaves) = (session.query(&tree, &[table.into()]).await?, Vec::new());
    for mut fields in rows.iter().map(Fields::of) {
        if fields.take()? {
            leaves.push([fields.take()?, fields.take()?, fields.take()?]);
        }
    }
    Ok((!rows.is_empty()).then_some(leaves))
}

pub async fn apply_step(session: &mut Session, step: &Step) -> Result<()> {
    session.set_deadline(LONGEST_STEP);
    if !step.is_transaction {
        for statement in &step.statements {
            session.bare(statement.clone()).await.with_context(|| format!("cannot {}", step.purpose))?;
        }
        return Ok(());
    }
    let script = format!("SET LOCAL lock_timeout = 50; {}", step.statements.join("; "));
    let applied = until_locks_are_free(async || session.script(&script).await).await;
    applied.map(drop).with_context(|| format!("cannot {}", step.purpose))
}

/// Writers queue behind a waiting ALTER, so it waits only a moment at a time, and is tried again.
pub async fn until_locks_are_free<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let give_up_at = Instant::now() + LOCK_PATIENCE;
    loop {
        match attempt().await {
            Err(error) if [LOCK_TIMEOUT, DEADLOCK].contains(&code_of(&error)) => {
                ensure!(
                    Instant::now() < give_up_at,
                    "another transaction keeps the table locked; try again when it ends"
                );
                sleep(Duration::from_millis(500)).await;
            }
            result => return result,
        }
    }
}
