//! The layers of settings, flattened to dotted names, and every problem found in reading them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Display,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use config::{Environment, File, FileFormat, Source as _, Value, ValueKind};
use serde::de::DeserializeOwned;

use super::SettingsError;

const URL_VARIABLES: [(&str, &str); 2] = [("DATABASE_URL", "database.url"), ("AMQP_URL", "broker.url")];

/// The settings under one name of a section, with that prefix taken off.
#[derive(Default)]
pub struct Overlay(Vec<(String, (Value, String))>);

impl Overlay {
    /// A setting, or any of a section.
    pub fn has(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|(own, _)| own.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
    }
}

#[derive(Clone)]
pub struct Source {
    /// Each value, and where it came from.
    values: BTreeMap<String, (Value, String)>,
    known: Vec<String>,
    problems: Vec<String>,
    /// Variables that start like ours, but with one underscore.
    near_misses: Vec<String>,
    outbox: Option<String>,
}

impl Source {
    pub fn load(file: Option<&Path>, environment: HashMap<String, String>) -> Result<Self, SettingsError> {
        let is_near_miss = |name: &&String| name.starts_with("OUTBOX_") && !name.starts_with("OUTBOX__");
        let near_misses = environment.keys().filter(is_near_miss).cloned().collect();
        let mut source =
            Self { values: BTreeMap::new(), known: Vec::new(), problems: Vec::new(), near_misses, outbox: None };
        if let Some(path) = file {
            let origin = path.display().to_string();
            let table = read_file(path).map_err(|problem| SettingsError(vec![format!("{origin}: {problem}")]))?;
            source.add_layer(table, |_| origin.clone());
        }
        for (variable, name) in URL_VARIABLES {
            if let Some(url) = environment.get(variable).filter(|url| !url.is_empty()) {
                source.add_layer([(name.to_owned(), Value::from(url.as_str()))], |_| variable.to_owned());
            }
        }
        let variables = Environment::with_prefix("OUTBOX").separator("__").source(Some(environment)).collect();
        let variables = variables.map_err(|error| SettingsError(vec![error.to_string()]))?;
        source.add_layer(variables, variable_for);
        Ok(source)
    }

    fn add_layer(&mut self, table: impl IntoIterator<Item = (String, Value)>, origin: impl Fn(&str) -> String) {
        let mut layer = Vec::new();
        flatten("", table, &mut layer);
        self.lay(layer.into_iter().map(|(name, value)| (name.clone(), (value, origin(&name)))).collect());
    }

    fn lay(&mut self, layer: Vec<(String, (Value, String))>) {
        // A secret in a higher layer replaces its other forms in a lower one.
        for (name, _) in &layer {
            let secret = name.trim_end_matches("_file").trim_end_matches("_command");
            for form in ["", "_file", "_command"] {
                self.values.remove(&format!("{secret}{form}"));
            }
        }
        self.values.extend(layer);
    }

    pub fn take_sections(&mut self, section: &str) -> BTreeMap<String, Overlay> {
        let mut overlays = BTreeMap::<String, Overlay>::new();
        for (name, value) in self.names_in(section).iter().filter_map(|name| self.values.remove_entry(name)) {
            let rest = &name[section.len() + 1..];
            let (own, setting) = rest.split_once('.').unwrap_or((rest, ""));
            let overlay = overlays.entry(own.into()).or_default();
            if !matches!(value.0.kind, ValueKind::Nil) {
                overlay.0.push((if setting.is_empty() { &name } else { setting }.into(), value));
            }
        }
        overlays
    }

    /// These settings with an outbox's laid over them.
    pub fn under(&self, outbox: &str, Overlay(layer): Overlay) -> Self {
        let mut source = Self { outbox: Some(outbox.into()), ..self.clone() };
        let marked =
            |(name, (value, origin)): (_, (_, String))| (name, (value, format!("{origin}, under outboxes.{outbox}")));
        source.lay(layer.into_iter().map(marked).collect());
        source
    }

    pub fn problem(&mut self, name: &str, problem: impl Display) {
        let origin = self.values.get(name).map(|(_, origin)| format!(" (from {origin})"));
        let origin = origin.or_else(|| Some(format!(" (for outboxes.{})", self.outbox.as_ref()?))).unwrap_or_default();
        self.problems.push(format!("{name}{origin}: {problem}"));
    }

    pub fn has_section(&self, section: &str) -> bool {
        !self.names_in(section).is_empty()
    }

    pub fn names_in(&self, section: &str) -> Vec<String> {
        let is_in = |name: &&String| name.strip_prefix(section).is_some_and(|rest| rest.starts_with('.'));
        self.values.keys().filter(is_in).cloned().collect()
    }

    /// The names of the tables in this one.
    pub fn sections_in(&self, section: &str) -> BTreeSet<String> {
        let first_word = |name: &String| name[section.len() + 1..].split('.').next().map(str::to_owned);
        self.names_in(section).iter().filter_map(first_word).collect()
    }

    pub fn variable_for(&self, name: &str) -> String {
        let usual = URL_VARIABLES.iter().find(|(_, setting)| *setting == name);
        usual.map_or_else(|| variable_for(name), |(variable, _)| (*variable).into())
    }

    fn value(&mut self, name: &str) -> Option<Value> {
        self.known.push(name.to_owned());
        self.values.get(name).map(|(value, _)| value.clone())
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        let text = self.value(name)?.into_string();
        text.map_err(|_| self.problem(name, "expected one value, not a list")).ok()
    }

    /// As AMQP takes for a name.
    pub fn short_text(&mut self, name: &str) -> Option<String> {
        self.parsed(name, |text| (text.len() <= 255).then(|| text.to_owned()).ok_or_else(|| "at most 255 bytes".into()))
    }

    pub fn path(&mut self, name: &str) -> Option<PathBuf> {
        self.text(name).map(PathBuf::from)
    }

    /// A TOML list, or one text that the caller splits.
    pub fn texts(&mut self, name: &str) -> Option<Vec<String>> {
        let value = self.value(name)?;
        let values = value.clone().into_array().unwrap_or_else(|_| vec![value]);
        let texts: Result<_, _> = values.into_iter().map(Value::into_string).collect();
        texts.map_err(|_| self.problem(name, "expected a list of texts")).ok()
    }

    /// A list, or one text with commas. An empty variable must not name the default exchange.
    pub fn names(&mut self, name: &str) -> Vec<String> {
        let texts = self.texts(name).unwrap_or_default();
        let names = texts.iter().flat_map(|names| names.split(',')).map(str::trim).filter(|name| !name.is_empty());
        BTreeSet::from_iter(names).into_iter().map(str::to_owned).collect()
    }

    /// A list is a program and its arguments. One text is for the shell.
    pub fn command(&mut self, name: &str) -> Option<Vec<String>> {
        let is_list = self.values.get(name).is_some_and(|(value, _)| matches!(value.kind, ValueKind::Array(_)));
        let words = self.texts(name)?;
        if words.first().is_none_or(|first| first.trim().is_empty()) {
            self.problem(name, "expected a command");
            return None;
        }
        Some(if is_list { words } else { ["/bin/sh".into(), "-c".into()].into_iter().chain(words).collect() })
    }

    pub fn parsed<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.text(name)?;
        let parsed = parse(text.trim());
        parsed.map_err(|expected| self.problem(name, format!("expected {expected}, found {text:?}"))).ok()
    }

    pub fn number(&mut self, name: &str, default: u32, range: RangeInclusive<u32>) -> u32 {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        let parse = |text: &str| text.parse().ok().filter(|number| range.contains(number)).ok_or(expected);
        self.parsed(name, parse).unwrap_or(default)
    }

    pub fn duration(&mut self, name: &str, default: Duration) -> Duration {
        let range = Duration::from_millis(1)..=Duration::from_secs(7 * 86_400);
        let expected = r#"a duration from "1ms" to "7d", with its unit"#.to_owned();
        let parse = |text: &str| duration(text).filter(|duration| range.contains(duration)).ok_or(expected);
        self.parsed(name, parse).unwrap_or(default)
    }

    pub fn size(&mut self, name: &str, default: usize) -> usize {
        let expected = r#"a size from "1KiB" to "512MiB""#.to_owned();
        let parse = |text: &str| {
            let bytes = text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64() as usize);
            bytes.filter(|bytes| (1 << 10..=512 << 20).contains(bytes)).ok_or(expected)
        };
        self.parsed(name, parse).unwrap_or(default)
    }

    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Option<T> {
        self.parsed(name, |text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            chosen.map(|(_, choice)| *choice).ok_or_else(|| format!("one of {}", words.join(", ")))
        })
    }

    /// A list of TOML tables.
    pub fn tables<T: DeserializeOwned>(&mut self, name: &str) -> Vec<T> {
        let tables = self.value(name).map(Value::try_deserialize).transpose();
        tables.map_err(|error| self.problem(name, error)).ok().flatten().unwrap_or_default()
    }

    pub fn finish(mut self) -> Result<(), SettingsError> {
        let unknown: Vec<_> = self.values.keys().filter(|name| !self.known.contains(name)).cloned().collect();
        for name in unknown {
            // A key in the wrong section is nearer to its real name than any misspelling is.
            let key = name.rsplit('.').next();
            let distance =
                |known: &&String| (known.rsplit('.').next() != key, strsim::damerau_levenshtein(known, &name));
            let nearest = self.known.iter().min_by_key(distance).cloned().unwrap_or_default();
            self.problem(&name, format!("no such setting; did you mean {nearest}?"));
        }
        // Kubernetes makes variables such as OUTBOX_RELAY_PORT, so only those that spell a setting count.
        // OUTBOX_DATABASE_URL may well be the service's own.
        let letters = |name: &str| name.replace('_', "");
        for variable in &self.near_misses {
            let meant =
                self.known.iter().map(|name| variable_for(name)).find(|meant| letters(meant) == letters(variable));
            if let Some(meant) = meant.filter(|meant| variable.contains("__") || !meant.ends_with("_URL")) {
                self.problems.push(format!("{variable}: no such variable; did you mean {meant}?"));
            }
        }
        if self.problems.is_empty() { Ok(()) } else { Err(SettingsError(self.problems)) }
    }
}

fn variable_for(name: &str) -> String {
    format!("OUTBOX__{}", name.replace('.', "__").to_uppercase())
}

pub fn duration(text: &str) -> Option<Duration> {
    // To humantime a capital M means months, and nobody who writes "5M" here does.
    humantime::parse_duration(&text.to_lowercase()).ok()
}

fn read_file(path: &Path) -> Result<config::Map<String, Value>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| format!("cannot be read as UTF-8 text: {error}"))?;
    File::from_str(&text, FileFormat::Toml).collect().map_err(|error| {
        // The parser quotes the faulty line between its first and last, and it may hold a password.
        let report = error.to_string();
        let mut lines = report.trim_end().lines();
        format!("{}: {}", lines.next().unwrap_or_default(), lines.next_back().unwrap_or_default())
    })
}

fn flatten(prefix: &str, table: impl IntoIterator<Item = (String, Value)>, flat: &mut Vec<(String, Value)>) {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.to_lowercase());
        match value.kind {
            // A table with nothing in it still names an outbox.
            ValueKind::Table(table) if table.is_empty() && prefix == "outboxes." => flat.push((name, Value::default())),
            ValueKind::Table(table) => flatten(&format!("{name}."), table, flat),
            _ => flat.push((name, value)),
        }
    }
}
