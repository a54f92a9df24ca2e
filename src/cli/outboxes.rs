//! Runs a command on each outbox, and says each answer once, the worst first.

use std::{cmp::Reverse, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::output::{self, Format, NotFound, print, printable};
use crate::{
    config::{Settings, SettingsError},
    postgres::{Store, Tour},
};

const NAMES_SHOWN: usize = 5;

/// What was asked for: sections of the settings, each of which may be a pattern.
pub struct Outboxes(pub Vec<Arc<Settings>>);

pub struct Answer<T> {
    pub settings: Arc<Settings>,
    pub result: Result<T>,
}

impl Outboxes {
    /// `Some` if the command is to act, and answer, as if there were no others.
    pub fn only(&self) -> Option<&Arc<Settings>> {
        self.0.first().filter(|first| self.0.len() == 1 && !first.is_pattern())
    }

    pub fn just_one(&self, why: &str) -> Result<&Arc<Settings>> {
        Ok(self.only().ok_or_else(|| SettingsError(vec![format!("{why}; name one with --outbox")]))?)
    }

    /// A pattern whose schemas cannot be listed answers for them all.
    pub async fn ask<T>(
        &self,
        mut tour: Tour,
        mut work: impl AsyncFnMut(&mut Tour, &Arc<Settings>) -> Result<T>,
    ) -> Vec<Answer<T>> {
        let (mut all, mut answers) = (Vec::new(), Vec::new());
        for settings in Settings::by_database(&self.0).into_iter().flatten().map(|place| &self.0[place]) {
            match self.list(&mut tour, settings).await {
                Ok(found) => all.extend(found),
                Err(error) => answers.push(Answer { settings: settings.clone(), result: Err(error) }),
            }
        }
        let progress = output::progress(all.len() as u64);
        for settings in all {
            progress.set_message(printable(&settings.name));
            answers.push(Answer { result: work(&mut tour, &settings).await, settings });
            progress.inc(1);
        }
        progress.finish_and_clear();
        answers
    }

    pub async fn visit(&self, format: Format, work: impl AsyncFn(&mut Store) -> Result<()>) -> Result<()> {
        let tour = if self.only().is_some() { Tour::default() } else { Tour::impatient() };
        self.run(tour, format, async |tour, settings| tour.visit(settings, async |store| work(store).await).await).await
    }

    /// One that fails stops no other.
    pub async fn run(
        &self,
        mut tour: Tour,
        format: Format,
        work: impl AsyncFn(&mut Tour, &Arc<Settings>) -> Result<()>,
    ) -> Result<()> {
        if let Some(settings) = self.only() {
            return work(&mut tour, settings).await;
        }
        let mut texts = Vec::new();
        let captured = async |tour: &mut Tour, settings: &Arc<Settings>| {
            let (text, result) = output::captured(&settings.name, work(tour, settings)).await;
            texts.push(text);
            result
        };
        let answers = self.ask(tour, captured).await;
        let texts = std::iter::repeat_n(String::new(), answers.len() - texts.len()).chain(texts);
        let (missing, mut answers): (Vec<_>, Vec<_>) = answers
            .into_iter()
            .zip(texts)
            .partition(|(answer, _)| answer.result.as_ref().is_err_and(|error| error.is::<NotFound>()));
        if let (true, Some((answer, _))) = (answers.is_empty(), missing.into_iter().next()) {
            return answer.result.context("in no outbox");
        }
        // An answer is the longer the more it has to tell.
        answers.sort_by_key(|(answer, text)| Reverse((answer.result.is_err(), text.lines().count())));
        if format.json {
            let own = |(answer, text): &(Answer<()>, String)| {
                let result: Value = serde_json::Deserializer::from_str(text)
                    .into_iter()
                    .next()
                    .and_then(Result::ok)
                    .unwrap_or_default();
                json!({ "outbox": answer.name(), "result": result, "error": answer.error() })
            };
            output::print_json(&json!({ "outboxes": answers.iter().map(own).collect::<Vec<_>>() }))?;
        } else {
            print_alike_once(&answers)?;
        }
        all_succeeded(answers.iter().map(|(answer, _)| answer))
    }

    async fn list(&self, tour: &mut Tour, settings: &Arc<Settings>) -> Result<Vec<Arc<Settings>>> {
        if !settings.is_pattern() {
            return Ok(vec![settings.clone()]);
        }
        let schemas = async { tour.session(settings).await?.schemas(&[settings.schemas()]).await };
        let schemas = schemas.await.context("cannot list its schemas")?;
        let mut found: Vec<_> =
            schemas.iter().filter_map(|schema| settings.of_schema(&schema.name)).map(Arc::new).collect();
        found.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(found)
    }
}

impl<T> Answer<T> {
    pub fn name(&self) -> &str {
        if self.settings.name.is_empty() { &self.settings.database.schema } else { &self.settings.name }
    }

    pub fn error(&self) -> Option<String> {
        self.result.as_ref().err().map(|error| format!("{error:#}"))
    }
}

pub const NO_OUTBOX: &str = "No schema matches yet. `outbox-relay migrate --outbox SCHEMA` makes one.";

pub fn all_succeeded<'a, T: 'a>(answers: impl Iterator<Item = &'a Answer<T>>) -> Result<()> {
    let failed: Vec<_> = answers.filter(|answer| answer.result.is_err()).collect();
    let names = some_names(failed.iter().map(|answer| answer.name()));
    if failed.iter().any(|answer| answer.result.as_ref().is_err_and(|error| error.is::<SettingsError>())) {
        bail!(SettingsError(vec![format!("this failed for {names}")]));
    }
    ensure!(failed.is_empty(), "this failed for {names}");
    Ok(())
}

pub fn some_names<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(NAMES_SHOWN);
    let shown = printable(&names.take(NAMES_SHOWN).collect::<Vec<_>>().join(", "));
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

fn print_alike_once(answers: &[(Answer<()>, String)]) -> Result<()> {
    let mut groups: Vec<(String, String, Vec<&str>)> = Vec::new();
    for (answer, text) in answers {
        let text =
            text.clone() + &answer.error().map(|error| format!("error: {}\n", printable(&error))).unwrap_or_default();
        let alike = text.replace(&format!("the schema {} ", answer.settings.database.schema), "the schema ");
        match groups.iter_mut().find(|(known, ..)| *known == alike) {
            Some((_, shown, names)) => {
                *shown = alike;
                names.push(answer.name());
            }
            None => groups.push((alike, text, vec![answer.name()])),
        }
    }
    groups.sort_by_key(|(_, text, names)| (!text.contains("error: "), Reverse(text.lines().count()), names.len()));
    for (_, text, names) in groups.iter().filter(|(_, text, _)| !text.is_empty()) {
        print(format!("== {}\n{text}", some_names(names.iter().copied())))?;
    }
    if answers.is_empty() { print(NO_OUTBOX) } else { Ok(()) }
}
