use std::sync::Arc;

use anyhow::{Context, Result};

use super::{
    outboxes::Outboxes,
    output::{self, Format, print},
};
use crate::{
    config::{Needs, Settings, is_plain_name},
    postgres::{
        Grantee, Migrated, OptionalIndex, Session, Shape, Step, Store, Tour, apply_step, installed_version, migrate,
        migration_script, missing_steps, renaming_script,
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the SQL, for Flyway, Alembic and the like, and change nothing
    #[arg(long)]
    print: bool,
    /// Print only the steps after this schema version, and make no connection
    #[arg(long, value_name = "VERSION", requires = "print")]
    from: Option<usize>,
    /// Print only what a schema needs after it was renamed, and make no connection
    #[arg(long, value_name = "SCHEMA", requires = "print", value_parser = schema_name,
          conflicts_with_all = ["from", "grants", "index", "drop_index"])]
    renamed_from: Option<String>,
    /// Also add what an adopted table lacks: the position column, the indexes, the wake-up trigger
    #[arg(long, conflicts_with = "print")]
    alter_table: bool,
    /// Also give each role what it needs, as in `producer=shop relay=relay operator=oncall`
    #[arg(long, value_name = "DUTY=ROLE", num_args = 1.., conflicts_with = "from")]
    grants: Vec<Grantee>,
    /// Also index all rows by `key`, `message-id` or `position`, which speeds up searches and slows down writes
    #[arg(long, value_name = "BY", num_args = 1.., conflicts_with = "from")]
    index: Vec<OptionalIndex>,
    /// Drop such an index again
    #[arg(long, value_name = "BY", num_args = 1.., conflicts_with = "from")]
    drop_index: Vec<OptionalIndex>,
}

impl Arguments {
    pub fn needs(&self) -> Needs {
        if self.print { Needs::Nothing } else { Needs::Database }
    }
}

fn schema_name(text: &str) -> Result<String, &'static str> {
    is_plain_name(text).then(|| text.to_owned()).ok_or("expected up to 63 letters, digits, _ and -")
}

pub async fn execute(outboxes: &Outboxes, arguments: Arguments) -> Result<()> {
    if let Some(old) = &arguments.renamed_from {
        return print(renaming_script(outboxes.just_one("--renamed-from is for one schema")?, old));
    }
    if !arguments.print || outboxes.only().is_some() {
        let take_steps = async |tour: &mut Tour, settings: &Arc<Settings>| match arguments.print {
            true => one(&mut Session::new(&settings.database), settings, &arguments).await,
            false => one(tour.session(settings).await?, settings, &arguments).await,
        };
        return outboxes.run(Tour::default(), Format::default(), take_steps).await;
    }
    let print_steps = async |_: &mut Tour, settings: &Arc<Settings>| {
        print(format!("-- The outbox {}.", output::printable(&settings.name)))?;
        one(&mut Session::new(&settings.database), settings, &arguments).await
    };
    outboxes.ask(Tour::default(), print_steps).await.into_iter().try_for_each(|answer| answer.result)
}

async fn one(session: &mut Session, shared: &Arc<Settings>, arguments: &Arguments) -> Result<()> {
    let settings = &**shared;
    if arguments.print && !arguments.grants.is_empty() {
        return print(grants(session, settings, &arguments.grants).await?.trim_end());
    }
    if arguments.print && arguments.index.len() + arguments.drop_index.len() > 0 {
        return index_steps(session, settings, arguments).await?.iter().try_for_each(print_step);
    }
    if let Some(from) = arguments.from.or((arguments.print && !settings.table.is_adopted).then_some(0)) {
        return print(migration_script(settings, from));
    }
    let mut steps = Vec::new();
    if settings.table.is_adopted {
        let shape = Shape::read(session, &settings.table).await?;
        steps = missing_steps(session, settings, &shape).await?;
    }
    if arguments.print {
        if let Some(from) = installed_version(session, settings).await? {
            print(migration_script(settings, from))?;
        }
        return steps.iter().try_for_each(print_step);
    }

    let schema = &settings.database.schema;
    let Migrated { before, after, was_renamed } = migrate(session, settings).await?;
    if was_renamed {
        print("done: the functions use the schema's new name")?;
    }
    print(format!(
        "the schema {schema} is {} version {after}",
        if before == after { "up to date, at" } else { "now at" }
    ))?;
    // Records of version 1 depend on the mapping, which may be the next thing to change.
    if before == 1
        && let Ok(mut store) = Store::open(shared.clone()).await
    {
        store.tidy_all_records().await?;
    }
    for step in &steps {
        if arguments.alter_table {
            apply_step(session, step).await?;
        }
        print(format!("{}: {}", if arguments.alter_table { "done" } else { "not done" }, step.purpose))?;
    }
    if !steps.is_empty() && !arguments.alter_table {
        print(format!(
            "{} was left as it is: `migrate --print` shows these steps, and `migrate --alter-table` takes them",
            settings.table.name
        ))?;
    }
    for step in index_steps(session, settings, arguments).await? {
        output::while_busy(step.purpose, apply_step(session, &step)).await?;
        print(format!("done: {}", step.purpose))?;
    }
    if !arguments.grants.is_empty() {
        let statements = grants(session, settings, &arguments.grants).await?;
        let granted = session.script(&statements).await;
        granted.context("nothing was granted; each role must exist, and the tables' owner must run this")?;
        print("done: the grants")?;
    }
    Ok(())
}

async fn index_steps(session: &mut Session, settings: &Settings, arguments: &Arguments) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if arguments.index.len() + arguments.drop_index.len() > 0 {
        let shape = Shape::read(session, &settings.table).await?;
        steps.extend(arguments.drop_index.iter().map(|index| index.removal(&shape)));
        for index in &arguments.index {
            steps.extend(index.steps(session, settings, &shape).await?);
        }
    }
    Ok(steps)
}

async fn grants(session: &mut Session, settings: &Settings, grantees: &[Grantee]) -> Result<String> {
    let adopted = match settings.table.is_adopted {
        true => Some(Shape::read(session, &settings.table).await?),
        false => None,
    };
    Ok(grantees.iter().map(|grantee| grantee.statements(settings, adopted.as_ref())).collect())
}

fn print_step(step: &Step) -> Result<()> {
    let statements = step.statements.join(";\n");
    print(match step.is_transaction {
        true => format!(
            "-- To {}. If the lock times out, run it again.\nBEGIN;\nSET LOCAL lock_timeout = 50;\n{statements};\nCOMMIT;\n",
            step.purpose
        ),
        false => format!("-- To {}. This cannot run in a transaction.\n{statements};\n", step.purpose),
    })
}
