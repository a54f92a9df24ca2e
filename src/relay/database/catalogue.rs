//! The outboxes that one database has now: those that are named, and those that its patterns find.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use tokio::{sync::watch, task::AbortHandle};
use xxhash_rust::xxh3::xxh3_64;

use super::listener::Listener;
use crate::{
    config::Settings,
    message::micros,
    postgres::{Address, Oid, Schema},
    relay::{
        Shared,
        outbox::{
            desk::{Desk, Pools},
            housekeeping::RARER,
            served::Served,
        },
    },
    rota::{OutboxId, Terms, Traits},
    telemetry::{DatabaseId, LinkId},
};

/// Longer than it takes to notice that a schema was dropped, or to migrate a new one.
const QUIET_FAILING: Duration = Duration::from_secs(4);

/// One section of the settings, which may have a pattern as its schema.
pub struct Section {
    pub settings: Arc<Settings>,
    pub links: Vec<LinkId>,
    /// How many outboxes it may have.
    pub room: usize,
}

pub struct Entry {
    pub served: Rc<Served>,
    /// Why it is not to be opened.
    pub refusal: Option<String>,
    pub housekeeping: Option<AbortHandle>,
    section: usize,
    /// Of the schema, if a pattern found it.
    oid: Option<Oid>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.housekeeping.iter().for_each(AbortHandle::abort);
    }
}

pub struct Catalogue {
    pub database: DatabaseId,
    pub address: Address,
    pub pools: Rc<Pools>,
    pub listener: Listener,
    pub sections: Vec<Section>,
    pub entries: BTreeMap<OutboxId, Entry>,
    pub by_schema: BTreeMap<String, OutboxId>,
}

/// What it takes to add an outbox.
pub struct Arrival {
    section: usize,
    schema: String,
    oid: Option<Oid>,
    is_one_too_many: bool,
}

impl Catalogue {
    pub fn named(&self) -> Vec<Arrival> {
        let named = self.sections.iter().enumerate().filter(|(_, section)| !section.settings.is_pattern());
        let arrival = |(section, Section { settings, .. }): (_, &Section)| Arrival {
            section,
            schema: settings.database.schema.clone(),
            oid: None,
            is_one_too_many: false,
        };
        named.map(arrival).collect()
    }

    /// Returns those that have gone and those that have come. A schema that was made anew is both.
    pub fn changes(&self, schemas: &[Schema]) -> (Vec<OutboxId>, Vec<Arrival>) {
        let mut gone: BTreeMap<Oid, OutboxId> =
            self.entries.iter().filter_map(|(&id, entry)| Some((entry.oid?, id))).collect();
        let patterns: Vec<_> =
            self.sections.iter().enumerate().filter(|(_, section)| section.settings.is_pattern()).collect();
        let (mut arrivals, mut counts) = (Vec::new(), vec![0; self.sections.len()]);
        for Schema { oid, name, .. } in schemas {
            let known = self.by_schema.get(name).map(|id| &self.entries[id]);
            let Some(&(section, Section { room, .. })) =
                patterns.iter().find(|(_, section)| section.settings.serves(name))
            else {
                continue;
            };
            counts[section] += 1;
            let is_one_too_many = counts[section] > *room;
            if known.is_some_and(|entry| entry.oid == Some(*oid) && entry.refusal.is_some() == is_one_too_many) {
                gone.remove(oid);
            } else {
                arrivals.push(Arrival { section, schema: name.clone(), oid: Some(*oid), is_one_too_many });
            }
        }
        (gone.into_values().collect(), arrivals)
    }

    pub fn add(
        &mut self,
        Arrival { section, schema, oid, is_one_too_many }: Arrival,
        shared: &mut Shared,
    ) -> (OutboxId, Traits) {
        let (id, Section { settings, links, room }) = (shared.next_number(), &self.sections[section]);
        let refusal = is_one_too_many.then(|| {
            format!("at most {room} outboxes of this pattern can have streams, and this is a newer one; see docs/many-outboxes.md")
        });
        let settings = Arc::new(settings.of_schema(&schema).expect("its section matches it"));
        let patience = if oid.is_some() && !shared.options.until_empty { QUIET_FAILING } else { Duration::ZERO };
        let reporter = shared.telemetry.add_outbox(settings.label(), self.database, links, patience);
        let terms =
            Terms { hash: hash_of(&schema), links: links.clone(), partitions: settings.relay.partitions as usize };
        let traits = Traits { terms, glance_interval: micros(settings.relay.sweep_interval * RARER) };
        let served = Served {
            id,
            desk: Desk::new(id, settings, reporter, self.address.clone(), self.pools.clone()).into(),
            links: links.clone(),
            listener: self.listener.clone(),
            counters: Default::default(),
            memory: Default::default(),
            charge: watch::Sender::default(),
        };
        self.by_schema.insert(schema, id);
        self.entries.insert(id, Entry { served: served.into(), refusal, housekeeping: None, section, oid });
        (id, traits)
    }

    /// Returns what it would take to add it again.
    pub fn remove(&mut self, id: OutboxId) -> Option<Arrival> {
        let entry = self.entries.remove(&id)?;
        let schema = entry.served.schema().to_owned();
        self.by_schema.remove(&schema);
        self.listener.set(&schema, false);
        entry.served.desk.reporter.remove();
        Some(Arrival { section: entry.section, schema, oid: entry.oid, is_one_too_many: entry.refusal.is_some() })
    }
}

pub fn hash_of(schema: &str) -> u64 {
    xxh3_64(schema.as_bytes())
}
