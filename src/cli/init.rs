//! Guesses `[table]` settings from a table's columns.

use std::{fs::OpenOptions, io::Write, path::PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::output::{print, printable};
use crate::{
    config::{
        Settings, SettingsError,
        presets::{PRESETS, Preset},
    },
    postgres::{Column, Session, read_columns},
};

const PUBLISHED_TIMES: &[&str] = &["published", "processed", "sent", "dispatched", "delivered", "completed"];
const PUBLISHED_FLAGS: &[&str] = &["published", "processed", "sent", "dispatched", "delivered", "acked", "done"];
/// Each column of the built-in table, and the names that it commonly has, without `_` or capitals.
const USUAL_NAMES: [(&str, &[&str]); 9] = [
    ("message_id", &["messageid", "eventid", "uuid", "id"]),
    ("exchange", &["exchange", "exchangename"]),
    (
        "routing_key",
        &[
            "routingkey",
            "topic",
            "destination",
            "subject",
            "queue",
            "eventtype",
            "messagetype",
            "type",
            "eventname",
            "name",
        ],
    ),
    ("ordering_key", &["orderingkey", "partitionkey", "aggregateid", "entityid", "streamid", "messagekey", "key"]),
    ("payload", &["payload", "content", "body", "data", "eventdata", "message", "event"]),
    ("headers", &["headers", "metadata"]),
    ("message_type", &["messagetype", "eventtype", "type"]),
    ("correlation_id", &["correlationid"]),
    ("content_type", &["contenttype"]),
];
const USUAL_TIMES: [(&str, &[&str]); 2] = [
    ("available_at", &["available", "scheduled", "deliverat", "notbefore"]),
    ("created_at", &["created", "occurred", "inserted", "timestamp", "added"]),
];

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
    let columns = read_columns(&mut Session::new(&settings.database), &table).await?;
    if columns.is_empty() {
        bail!(SettingsError(vec![format!(
            "--table: there is no table {table}; a name with capitals needs \"SQL quotes\""
        )]));
    }
    let is_described_by =
        |preset: &&Preset| preset.recognised_by.iter().all(|name| columns.iter().any(|column| column.name == *name));
    let listed: Vec<_> =
        columns.iter().map(|column| format!("#   {} {}\n", printable(&column.sql), column.kind)).collect();
    let text = format!(
        "# Every value is SQL over these columns, and all but the table's name are guesses:\n{}\n[table]\n{}{}",
        listed.concat(),
        line("name", &table, ""),
        PRESETS.iter().find(is_described_by).map_or_else(|| guessed(&columns), from_preset),
    );
    if output.as_os_str() == "-" {
        return print(text.trim_end());
    }
    let path = output.display();
    let file = OpenOptions::new().write(true).create_new(true).open(&output);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot create {path}; --output names another file"))?;
    print(format!(
        "Wrote {path}. Read its guesses, then:\n  export OUTBOX_CONFIG={path}\n  \
         outbox-relay migrate                 # the relay's own schema; your table is not touched\n  \
         outbox-relay run --dry-run           # the first messages, as they would be sent\n  \
         outbox-relay migrate --alter-table   # what the table lacks; --print shows it first"
    ))
}

/// A JSON string is also a TOML string.
fn line(key: &str, sql: &str, why: &str) -> String {
    format!("{key} = {}{}\n", json!(sql), if why.is_empty() { String::new() } else { format!("  # {why}") })
}

fn from_preset(preset: &Preset) -> String {
    let (columns, general): (Vec<_>, Vec<_>) = preset.settings.iter().partition(|(key, _)| key.starts_with("columns."));
    let commented = |settings: Vec<&(&str, &str)>| -> String {
        let overridable = settings.into_iter().filter(|(key, _)| *key != "name");
        overridable.map(|(key, sql)| format!("# {}", line(key.trim_start_matches("columns."), sql, ""))).collect()
    };
    let chosen = line("preset", preset.name, "guessed from the columns; it sets what is commented out below");
    format!("{chosen}{}\n[table.columns]\n{}", commented(general), commented(columns))
}

fn guessed(columns: &[Column]) -> String {
    let plain = |column: &Column| column.name.to_lowercase().replace('_', "");
    let containing = |words: &[&str], fits: fn(&Column) -> bool| {
        words.iter().find_map(|word| columns.iter().find(|column| fits(column) && plain(column).contains(word)))
    };
    let mut text = match columns.iter().find(|column| column.is_integer() && column.sequence.is_some()) {
        Some(column) => line("position", &column.sql, "guessed: it is filled by a sequence"),
        None => line("position", "outbox_position", "no column gives an order; `migrate --alter-table` adds this one"),
    };

    let published_at = containing(PUBLISHED_TIMES, |column| column.is_time() && !column.is_required);
    let has_status = columns.iter().any(|column| ["status", "state"].iter().any(|word| plain(column).ends_with(word)));
    let marking = match (published_at, containing(PUBLISHED_FLAGS, |column| column.kind == "boolean")) {
        // Only its owners know what a status column's values mean, and it outranks the others.
        _ if has_status => None,
        (_, Some(Column { sql: flag, .. })) => {
            let also = |value| published_at.map(|time| format!(", {} = {value}", time.sql)).unwrap_or_default();
            Some([
                format!("{flag} IS NOT TRUE"),
                format!("{flag} = true{}", also("now()")),
                format!("{flag} = false{}", also("NULL")),
            ])
        }
        (Some(Column { sql: time, .. }), None) => {
            Some([format!("{time} IS NULL"), format!("{time} = now()"), format!("{time} = NULL")])
        }
        (None, None) => None,
    };
    text += &match marking {
        Some([pending, mark, unmark]) => {
            line("pending", &pending, "guessed from the name")
                + &line("mark", &mark, "")
                + &line("unmark", &unmark, "for `replay`")
        }
        // Deleting is never guessed: a status column may mean that most rows were sent long ago.
        None => "# REQUIRED: which rows are still to be sent cannot be guessed safely. Describe them:\n\
                 # pending = \"status = 'new'\"\n# mark = \"status = 'sent'\"\n\
                 # or, if every row in the table is still to be sent, have each deleted once it is confirmed:\n\
                 # mark = \"delete\"\n"
            .into(),
    };

    text += "\n[table.columns]\n";
    for (target, names) in USUAL_NAMES {
        let found = names.iter().find_map(|name| columns.iter().find(|column| plain(column) == *name));
        text += &match (found, target) {
            (Some(column), "payload") if column.kind == "bytea" => {
                line("payload_bytes", &column.sql, "guessed from the name")
            }
            (Some(column), _) => line(target, &column.sql, "guessed from the name"),
            (None, "routing_key" | "payload") => format!("# REQUIRED: no column looks like it\n# {target} = \"\"\n"),
            (None, "exchange") => "# exchange = \"'events'\"  # without it, the setting broker.exchange\n".into(),
            (None, "ordering_key") => "# ordering_key = \"\"  # without it, rows have no order\n".into(),
            (None, _) => String::new(),
        };
    }
    let times = USUAL_TIMES.map(|(target, words)| (target, containing(words, Column::is_time)));
    for (target, column) in times.into_iter().chain([("published_at", published_at)]) {
        text.extend(column.map(|column| line(target, &column.sql, "guessed from the name")));
    }
    text
}
