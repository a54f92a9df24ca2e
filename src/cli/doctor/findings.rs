//! What `doctor` has found, and how it is told.

use std::cmp::Reverse;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::cli::{
    outboxes::some_names,
    output::{self, Format, print, printable},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    level: Level,
    pub finding: String,
    cure: Option<String>,
    /// Those that it is true of, if there are many.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    outboxes: Vec<String>,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, check: &'static str, finding: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Ok, finding: finding.into(), cure: None, outboxes: Vec::new() });
    }

    pub fn add(&mut self, level: Level, check: &'static str, finding: impl Into<String>, cure: impl Into<String>) {
        self.0.push(Finding { check, level, finding: finding.into(), cure: Some(cure.into()), outboxes: Vec::new() });
    }

    /// Records an error as a fault.
    pub fn passed<T>(&mut self, check: &'static str, result: Result<T>, cure: &str) -> Option<T> {
        result.map_err(|error| self.add(Level::Fault, check, format!("{error:#}"), cure)).ok()
    }

    pub fn faults(&self) -> usize {
        self.0.iter().filter(|finding| finding.level == Level::Fault).count()
    }

    /// Takes in those of one outbox among many. What several have in common is told once.
    pub fn merge(&mut self, outbox: &str, Self(own): Self) {
        for mut new in own {
            let is_alike = |known: &&mut Finding| {
                (known.check, known.level) == (new.check, new.level)
                    && !known.outboxes.is_empty()
                    && (new.level == Level::Ok || (&known.finding, &known.cure) == (&new.finding, &new.cure))
            };
            match self.0.iter_mut().find(is_alike) {
                Some(known) => {
                    known
                        .outboxes
                        .extend((known.outboxes.last().is_none_or(|last| last != outbox)).then(|| outbox.into()));
                    if known.finding != new.finding {
                        known.finding = "sound".into();
                    }
                }
                None => {
                    new.outboxes.push(outbox.into());
                    self.0.push(new);
                }
            }
        }
    }

    /// If there are several servers, this says whose the findings of `check` are.
    pub async fn of_server(&mut self, name: Option<String>, check: impl AsyncFnOnce(&mut Self)) {
        let before = self.0.len();
        check(self).await;
        if let Some(name) = name {
            self.0[before..].iter_mut().for_each(|new| new.finding = format!("{name}: {}", new.finding));
        }
    }

    pub fn put_worst_first(&mut self) {
        self.0.sort_by_key(|finding| Reverse(finding.level));
    }

    pub fn print(&self, format: Format) -> Result<()> {
        let faults = self.faults();
        if format.json {
            return output::print_json(&json!({ "ok": faults == 0, "checks": self.0 }));
        }
        for Finding { check, level, finding, cure, outboxes } in &self.0 {
            let of = match (level, outboxes.len()) {
                (_, 0) => String::new(),
                (Level::Ok, count @ 2..) => format!("{count} outboxes: "),
                _ => format!("{}: ", some_names(outboxes.iter().map(String::as_str))),
            };
            let level = ["ok", "warn", "FAULT"][*level as usize];
            print(format!("{level:<6}{check:<14}{of}{}", printable(finding)))?;
            cure.iter().try_for_each(|cure| print(format!("{:20}cure: {}", "", printable(cure))))?;
        }
        print(if faults == 0 { "\nNo fault found.".into() } else { format!("\nFaults found: {faults}.") })
    }
}
