//! Routing worked out from a broker's exported definitions, since AMQP cannot be asked without publishing.

use std::{collections::HashSet, path::Path};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Definitions {
    exchanges: Vec<Entry>,
    queues: Vec<Entry>,
    bindings: Vec<Entry>,
    #[serde(default)]
    policies: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// An export of one vhost leaves it out.
    vhost: Option<String>,
    name: String,
    r#type: String,
    arguments: Value,
    definition: Value,
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
}

impl Definitions {
    pub fn read(path: &Path, vhost: &str) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        // The parser's message could quote a password's hash.
        let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
        let mut all: Self = parsed.with_context(|| format!("{} is not an export of definitions", path.display()))?;
        for entries in [&mut all.exchanges, &mut all.queues, &mut all.bindings, &mut all.policies] {
            entries.retain(|entry| entry.vhost.as_ref().is_none_or(|own| own == vhost));
        }
        Ok(all)
    }

    pub fn has_alternate_exchange_policy(&self) -> bool {
        self.policies.iter().any(|policy| policy.definition["alternate-exchange"].is_string())
    }

    /// An exchange that routes by anything but the key counts as routing if it has a binding.
    pub fn routes(&self, exchange: &str, key: &str) -> bool {
        if exchange.is_empty() {
            return self.queues.iter().any(|queue| queue.name == key);
        }
        let (mut to_visit, mut visited) = (vec![exchange], HashSet::new());
        while let Some(name) = to_visit.pop() {
            if !visited.insert(name) {
                continue;
            }
            let declared = self.exchanges.iter().find(|exchange| exchange.name == name);
            let kind = declared.map_or(name.trim_start_matches("amq."), |exchange| &exchange.r#type);
            let before = to_visit.len();
            for binding in self.bindings.iter().filter(|binding| binding.source == name) {
                let matches = match kind {
                    "direct" => binding.routing_key == key,
                    "topic" => topic_matches(&binding.routing_key, key),
                    _ => true,
                };
                if matches && binding.destination_type == "queue" {
                    return true;
                }
                to_visit.extend(matches.then_some(binding.destination.as_str()));
            }
            if to_visit.len() == before {
                to_visit.extend(declared.and_then(|exchange| exchange.arguments["alternate-exchange"].as_str()));
            }
        }
        false
    }
}

fn topic_matches(pattern: &str, key: &str) -> bool {
    let words = |text| str::split(text, '.').filter(move |_| !str::is_empty(text));
    let key: Vec<&str> = words(key).collect();
    // For each count of the key's words, whether the pattern so far can have taken that many.
    let mut taken: Vec<bool> = (0..=key.len()).map(|count| count == 0).collect();
    for part in words(pattern) {
        let reaches = |count: usize| match part {
            "#" => taken[..=count].contains(&true),
            _ => count > 0 && taken[count - 1] && (part == "*" || part == key[count - 1]),
        };
        taken = (0..=key.len()).map(reaches).collect();
    }
    taken[key.len()]
}
