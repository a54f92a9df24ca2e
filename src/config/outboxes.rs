//! `[outboxes.NAME]` and schema patterns: from the settings as they are written to those of each outbox.

use std::{collections::HashMap, path::Path, sync::Arc};

use super::{Needs, Settings, SettingsError, Table, source::Source};
use crate::pattern::Pattern;

pub const MAX_NAMED: usize = 2000;
/// A stream remembers the last 255 writers, and each outbox has one before a restart and another after it.
pub const MAX_WITH_STREAMS: usize = 100;
const OF_THE_PROCESS: [&str; 4] = ["http", "log", "tracing", "relay.name"];

impl Settings {
    /// One for each of `[outboxes]`, or else the top level's. Each may have a pattern as its schema.
    pub fn load(
        file: Option<&Path>,
        environment: HashMap<String, String>,
        needs: Needs,
    ) -> Result<Vec<Self>, SettingsError> {
        let mut top = Source::load(file, environment.clone())?;
        let overlays = top.take_sections("outboxes");
        let (mut all, mut problems) = (Vec::new(), Vec::new());
        if overlays.is_empty() {
            all.push(Self::read(top.clone(), &environment, needs)?);
        }
        for (name, overlay) in overlays {
            if !is_plain_name(&name) {
                problems.push(format!("outboxes.{name}: a name has up to 63 letters, digits, _ and -"));
            }
            for setting in OF_THE_PROCESS.into_iter().filter(|setting| overlay.has(setting)) {
                problems
                    .push(format!("outboxes.{name}.{setting}: this is for the whole process; set it at the top level"));
            }
            match Self::read(top.under(&name, overlay), &environment, needs) {
                Ok(settings) => all.push(Self { name, ..settings }),
                Err(SettingsError(own)) => problems.extend(own),
            }
        }
        if let [lone] = &mut all[..] {
            lone.is_one_of_many = lone.is_pattern();
        } else {
            all.iter_mut().for_each(|settings| settings.is_one_of_many = true);
        }
        for place in (0..all.len()).filter(|&place| all[place].is_pattern()).collect::<Vec<_>>() {
            let named = all.iter().filter(|other| {
                !other.is_pattern() && other.database.endpoint.has_url_of(&all[place].database.endpoint)
            });
            all[place].named_schemas = named.map(|other| other.database.schema.clone()).collect();
        }
        problems.extend(clashes(&all));
        // A fault at the top level is met once for each outbox.
        let mut seen = std::collections::HashSet::new();
        problems.retain(|problem| seen.insert(problem.clone()));
        if problems.is_empty() { Ok(all) } else { Err(SettingsError(problems)) }
    }

    pub fn is_pattern(&self) -> bool {
        self.database.schema.contains('*')
    }

    pub fn schemas(&self) -> Pattern {
        Pattern(self.database.schema.clone())
    }

    /// What logs, metrics and commands call it. A lone outbox needs no name.
    pub fn label(&self) -> &str {
        if self.is_one_of_many { &self.name } else { "" }
    }

    pub fn serves(&self, schema: &str) -> bool {
        self.schemas().matches(schema) && !self.named_schemas.iter().any(|named| named == schema)
    }

    /// The settings of the outbox in this schema, if these are for it.
    pub fn of_schema(&self, schema: &str) -> Option<Self> {
        if !self.is_pattern() {
            return (self.database.schema == schema).then(|| self.clone());
        }
        let star = self.schemas().star_in(schema).filter(|_| self.serves(schema))?;
        let mut settings = Self { named_schemas: Vec::new(), ..self.clone() };
        settings.name = if self.name.is_empty() { schema.into() } else { format!("{}/{schema}", self.name) };
        settings.database.schema = schema.into();
        settings.table.name = match self.table.is_adopted {
            true => self.table.name.replace('*', star),
            false => Table::built_in(schema).name,
        };
        Some(settings)
    }

    /// Those that `--outbox` names: whole sections, or single schemas of a pattern, which need not exist yet.
    pub fn choose(all: Vec<Self>, names: &[String]) -> Result<Vec<Self>, SettingsError> {
        let choose = |name: &String| {
            let (section, schema) = name.split_once('/').unwrap_or(("", name));
            let mut of_pattern = all.iter().filter(|settings| settings.name == section && settings.is_pattern());
            let is_named = |settings: &&Self| {
                settings.name.eq_ignore_ascii_case(name)
                    || (all.len() == 1 && settings.database.schema == *name)
                    || (settings.name == section && settings.database.schema == schema)
            };
            let of_schema =
                || of_pattern.find_map(|settings| settings.of_schema(schema)).filter(|_| is_plain_name(schema));
            all.iter().find(is_named).cloned().or_else(of_schema).ok_or_else(|| {
                let known: Vec<_> = all.iter().take(20).map(Self::name_with_pattern).collect();
                SettingsError(vec![format!(
                    "--outbox: the settings have no outbox {name:?}, only {}",
                    known.join(", ")
                )])
            })
        };
        let names = std::collections::BTreeSet::from_iter(names);
        if names.is_empty() { Ok(all) } else { names.into_iter().map(choose).collect() }
    }

    fn name_with_pattern(&self) -> String {
        match (self.name.as_str(), self.is_pattern()) {
            ("", true) => format!("those like {}", self.database.schema),
            ("", false) => self.database.schema.clone(),
            (name, true) => format!("{name}/{}", self.database.schema),
            (name, false) => name.into(),
        }
    }

    /// The places of those that share a database, and so its connections.
    pub fn by_database(all: &[Arc<Self>]) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for (place, settings) in all.iter().enumerate() {
            match groups.iter_mut().find(|group| all[group[0]].database.is_reached_like(&settings.database)) {
                Some(group) => group.push(place),
                None => groups.push(vec![place]),
            }
        }
        groups
    }

    pub(super) fn check_pattern(&self, source: &mut Source) {
        match (self.is_pattern(), self.table.is_adopted && self.table.name.contains('*')) {
            (true, false) if self.table.is_adopted => {
                let cure = "put a * where their names differ, as in database.schema";
                source.problem("table.name", format!("each schema of the pattern needs a table of its own; {cure}"));
            }
            (false, true) if !self.table.name.contains('"') => {
                source.problem("table.name", "its * needs one in database.schema, as in \"outbox_*\"");
            }
            _ => {}
        }
        if self.is_pattern() && !self.inbox.queues.is_empty() {
            let cure = "give the inbox a schema of its own, under [outboxes.NAME]";
            source.problem("inbox.queues", format!("each schema of the pattern would take a part of these; {cure}"));
        }
    }
}

/// Such a name is safe in SQL, and as a channel.
pub fn is_plain_name(name: &str) -> bool {
    (1..=63).contains(&name.len()) && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter))
}

fn clashes(all: &[Settings]) -> Vec<String> {
    if all.len() > MAX_NAMED {
        return vec![format!("outboxes: at most {MAX_NAMED}; a pattern in database.schema serves more")];
    }
    let mut problems = Vec::new();
    if all.iter().filter(|settings| !settings.streams.names.is_empty()).count() > MAX_WITH_STREAMS {
        problems.push(format!("streams.names: at most {MAX_WITH_STREAMS} outboxes can have streams"));
    }
    for (place, one) in all.iter().enumerate() {
        let is_same = |other: &&Settings| {
            one.is_pattern() == other.is_pattern()
                && one.schemas().overlaps(&other.schemas())
                && one.database.endpoint.is_set()
                && one.database.endpoint.has_url_of(&other.database.endpoint)
        };
        if let Some(other) = all[..place].iter().find(is_same) {
            let cure = "give each its own database.schema or database.url";
            problems.push(format!("outboxes.{}: it has a schema of outboxes.{}; {cure}", one.name, other.name));
        }
        let shares_a_queue = |other: &&Settings| {
            one.inbox.queues.iter().any(|queue| other.inbox.queues.contains(queue))
                && one.main_broker().endpoint.has_url_of(&other.main_broker().endpoint)
        };
        if let Some(other) = all[..place].iter().find(shares_a_queue) {
            let cure = "list each queue under one outbox, and none at the top level";
            problems.push(format!(
                "outboxes.{}: it would share a queue's messages with outboxes.{}; {cure}",
                one.name, other.name
            ));
        }
    }
    problems
}
