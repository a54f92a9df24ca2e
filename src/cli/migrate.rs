use anyhow::Result;

use super::output::print;
use crate::{
    config::{Needs, Settings},
    postgres::{Session, Shape, Step, apply_step, check_schema, migrate, migration_script, missing_steps},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the SQL, for Flyway, Alembic and the like, and change nothing
    #[arg(long)]
    print: bool,
    /// Also add what an adopted table lacks: the position column, the indexes, the wake-up trigger
    #[arg(long, conflicts_with = "print")]
    alter_table: bool,
}

impl Arguments {
    pub fn needs(&self) -> Needs {
        if self.print { Needs::Nothing } else { Needs::Database }
    }
}

pub async fn execute(settings: &Settings, arguments: Arguments) -> Result<()> {
    let mut session = Session::new(&settings.database);
    let mut steps = Vec::new();
    if settings.table.is_adopted {
        let shape = Shape::read(&mut session, &settings.table).await?;
        steps = missing_steps(&mut session, settings, &shape).await?;
    }
    if arguments.print {
        if !settings.table.is_adopted || check_schema(&mut session, settings).await.is_err() {
            print(migration_script(settings))?;
        }
        return steps.iter().try_for_each(print_step);
    }

    let schema = &settings.database.schema;
    match migrate(&mut session, settings).await? {
        (before, after) if before == after => print(format!("the schema {schema} is up to date, at version {after}"))?,
        (_, after) => print(format!("the schema {schema} is now at version {after}"))?,
    }
    for step in &steps {
        if arguments.alter_table {
            apply_step(&mut session, step).await?;
        }
        print(format!("{}: {}", if arguments.alter_table { "done" } else { "not done" }, step.purpose))?;
    }
    if !steps.is_empty() && !arguments.alter_table {
        print(format!(
            "{} was left as it is: `migrate --print` shows these steps, and `migrate --alter-table` takes them",
            settings.table.name
        ))?;
    }
    Ok(())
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
