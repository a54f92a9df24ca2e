//! One connection that looks after all outboxes of a database: which there are, which other replicas
//! serve them, and whose counters have moved.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    message::Server,
    pattern::Pattern,
    postgres::{Oid, Schema, Session, is_about_the_statement},
    rota::{Member, OutboxId},
    telemetry::{DatabaseReporter, Job},
};

const LISTING_INTERVAL: Duration = Duration::from_secs(2);
const MEETING_INTERVAL: Duration = Duration::from_millis(900);
/// With two, replicas still meet while one of the schemas is dropped or locked.
const MEETING_PLACES: usize = 2;
const MEETING_TRIES: usize = 4;
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub enum Sighting {
    Schemas(Vec<Schema>),
    Members(Box<Member>, Vec<Member>),
    Inserted(OutboxId),
    Noted(OutboxId),
    /// Its table is gone, or is another by now.
    Replaced(OutboxId),
}

/// What the main loop keeps up to date.
#[derive(Default)]
pub struct Brief {
    pub me: Member,
    /// Each outbox's sequences: that of its positions, and that of its news.
    pub counters: HashMap<OutboxId, [Oid; 2]>,
    pub pause: Duration,
    pub is_stopping: bool,
}

pub struct Watcher<Tell> {
    session: Session,
    name: String,
    patterns: Vec<Pattern>,
    brief: watch::Receiver<Brief>,
    tell: Tell,
    /// The oldest first, each with when it last failed.
    places: Vec<(String, Option<Instant>)>,
    met_in: Vec<String>,
    /// Each counter as it last stood with no writer open.
    seen: HashMap<Oid, i64>,
    server: Server,
}

impl<Tell: Fn(Sighting)> Watcher<Tell> {
    pub fn new(
        session: Session,
        name: String,
        patterns: Vec<Pattern>,
        brief: watch::Receiver<Brief>,
        tell: Tell,
    ) -> Self {
        let (places, met_in, seen) = Default::default();
        Self { session, name, patterns, brief, tell, places, met_in, seen, server: 0 }
    }

    /// A one-off run only lists the schemas, once.
    pub async fn run(mut self, reporter: DatabaseReporter, until_empty: bool) {
        let (mut list_at, mut meet_at, mut brief) = (Instant::now(), Instant::now(), self.brief.clone());
        loop {
            let round = async {
                if Instant::now() >= list_at {
                    self.list().await?;
                    list_at = Instant::now() + LISTING_INTERVAL;
                }
                if !until_empty && Instant::now() >= meet_at {
                    meet_at = Instant::now() + MEETING_INTERVAL;
                    self.meet().await?;
                }
                self.look().await
            };
            let has_worked = reporter.report(Job::Watching, round.await).is_some();
            if has_worked && until_empty {
                return;
            }
            let pause = brief.borrow().pause.min(MEETING_INTERVAL);
            tokio::select! {
                () = sleep(pause) => {}
                _ = brief.wait_for(|brief| brief.is_stopping) => break,
            }
        }
        let id = brief.borrow().me.id;
        for schema in &self.met_in {
            let _ = self.session.part(schema, id).await;
        }
    }

    async fn list(&mut self) -> Result<()> {
        let schemas = self.session.schemas(&self.patterns).await?;
        let failed: HashMap<_, _> = self.places.drain(..).filter(|(_, failed_at)| failed_at.is_some()).collect();
        let places = schemas.iter().filter(|schema| schema.can_be_met_in);
        self.places = places.map(|schema| (schema.name.clone(), failed.get(&schema.name).copied().flatten())).collect();
        (self.tell)(Sighting::Schemas(schemas));
        Ok(())
    }

    /// With no place to meet in, each replica takes all, and the leases decide.
    async fn meet(&mut self) -> Result<()> {
        let (me, mut others) = (self.brief.borrow().me.clone(), Vec::new());
        self.met_in.clear();
        let open =
            self.places.iter_mut().filter(|(_, failed_at)| failed_at.is_none_or(|at| at.elapsed() > SHUNNED_FOR));
        for (schema, failed_at) in open.take(MEETING_TRIES) {
            match self.session.meet(schema, &self.name, &self.patterns, &me).await {
                Ok(members) => {
                    others.extend(members);
                    self.met_in.push(schema.clone());
                }
                Err(error) if is_about_the_statement(&error) => *failed_at = Some(Instant::now()),
                Err(error) => return Err(error),
            }
            if self.met_in.len() == MEETING_PLACES {
                break;
            }
        }
        others.sort_by_key(|member| member.id);
        others.dedup_by_key(|member| member.id);
        (self.tell)(Sighting::Members(me.into(), others));
        Ok(())
    }

    /// A number is drawn before its row is committed, so a counter has moved until its writers have ended.
    async fn look(&mut self) -> Result<()> {
        let sightings =
            |(&id, &[positions, news]): (&OutboxId, &[Oid; 2])| [(positions, (id, false)), (news, (id, true))];
        let owners: HashMap<Oid, (OutboxId, bool)> = self.brief.borrow().counters.iter().flat_map(sightings).collect();
        let mut moved = self.session.counters(&Vec::from_iter(owners.keys().copied())).await?;
        let is_same_server = std::mem::replace(&mut self.server, self.session.address().server()) == self.server;
        self.seen.retain(|sequence, _| is_same_server && owners.contains_key(sequence));
        moved.retain(|(sequence, value)| value.is_none() || self.seen.get(sequence) != value.as_ref());
        let being_written = if moved.is_empty() { Vec::new() } else { self.session.being_written().await? };
        for (sequence, value) in moved {
            self.seen.extend(value.filter(|_| !being_written.contains(&sequence)).map(|value| (sequence, value)));
            (self.tell)(match (owners[&sequence], value) {
                ((id, _), None) => Sighting::Replaced(id),
                ((id, false), _) => Sighting::Inserted(id),
                ((id, true), _) => Sighting::Noted(id),
            });
        }
        Ok(())
    }
}
