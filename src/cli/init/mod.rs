//! Writes `[table]` settings for a table, and asks wherever they could be wrong.

mod guess;
mod questions;

use std::{fs::OpenOptions, io::Write, path::PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;

use self::guess::Draft;
use super::output::{print, printable};
use crate::{
    config::{
        Settings, SettingsError,
        presets::{PRESETS, Preset, UNANSWERED},
    },
    postgres::{Bodies, Column, Session, read_columns},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The table, as SQL would name it: app.outbox, or '"OutboxMessages"'
    #[arg(long, value_name = "NAME")]
    table: String,
    /// The file to create, or - for standard output
    #[arg(long, short, value_name = "PATH", default_value = "outbox-relay.toml")]
    output: PathBuf,
}

pub async fn execute(settings: &Settings, arguments: Arguments) -> Result<()> {
    let Arguments { table, output } = arguments;
    let mut session = Session::new(&settings.database);
    let columns = read_columns(&mut session, &table).await?;
    if columns.is_empty() {
        bail!(SettingsError(vec![format!(
            "--table: there is no table {table}; a name with capitals needs \"SQL quotes\""
        )]));
    }
    let is_described_by =
        |preset: &&Preset| preset.recognised_by.iter().all(|name| columns.iter().any(|column| column.name == *name));
    let mut draft = PRESETS.iter().find(is_described_by).map_or_else(|| Draft::guessed(&columns), Draft::from_preset);
    let is_encoded_twice = look_at_bodies(&mut session, &table, &columns, &mut draft).await?;

    let listed: Vec<_> =
        columns.iter().map(|column| format!("#   {} {}\n", printable(&column.sql), column.kind)).collect();
    let asked = questions::asked(&draft, &columns, is_encoded_twice);
    let mut text = format!(
        "# Every value is SQL over these columns, and all but the table's name are guesses:\n{}\n[table]\n{}{}",
        listed.concat(),
        line("name", &table, ""),
        draft.to_toml(),
    );
    if !asked.is_empty() {
        text += "\n# REQUIRED: the relay does not start until each \"?\" is replaced.\n[table.answers]\n";
    }
    for (name, question) in &asked {
        text += &format!("{}{}", commented(question), line(name, UNANSWERED, ""));
    }
    if output.as_os_str() == "-" {
        return print(text.trim_end());
    }
    let path = output.display();
    let file = OpenOptions::new().write(true).create_new(true).open(&output);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot create {path}; --output names another file"))?;
    let to_do = if text.contains("# REQUIRED") { " and answer what is marked REQUIRED" } else { "" };
    print(format!(
        "Wrote {path}. Read its guesses{to_do}, then:\n  export OUTBOX_CONFIG={path}\n  \
         outbox-relay migrate                 # the relay's own schema; your table is not touched\n  \
         outbox-relay run --dry-run           # the first messages, as they would be sent\n  \
         outbox-relay migrate --alter-table   # what the table lacks; --print shows it first"
    ))
}

/// Returns whether some are encoded twice.
async fn look_at_bodies(session: &mut Session, table: &str, columns: &[Column], draft: &mut Draft) -> Result<bool> {
    let body = draft.sql_of("columns.payload").and_then(|sql| columns.iter().find(|column| column.is_named_by(sql)));
    let Some(body) = body else { return Ok(false) };
    let bodies = Bodies::sampled(session, table, &body.sql).await?;
    // Hibernate's `@Lob` keeps the body elsewhere, and its number in the column.
    if body.kind == "oid" || bodies.are_large_objects {
        draft.set("columns.payload", &Bodies::large_object(&body.sql, &body.kind), "it holds a large object's number");
    }
    Ok(bodies.are_encoded_twice)
}

/// A JSON string is also a TOML string.
fn line(key: &str, sql: &str, why: &str) -> String {
    format!("{key} = {}{}\n", json!(sql), if why.is_empty() { String::new() } else { format!("  # {why}") })
}

fn commented(text: &str) -> String {
    text.lines().map(|line| format!("# {line}\n")).collect()
}
