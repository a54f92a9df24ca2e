//! One database's outboxes: tells the rota what happened, and does what it asks. It decides nothing.

pub mod catalogue;
pub mod listener;
mod watcher;

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use tokio::{sync::watch, task::JoinHandle};

use self::{
    catalogue::{Arrival, Catalogue, Section, hash_of},
    listener::Listener,
    watcher::{Brief, Sighting, Watcher},
};
use super::{
    Note, Shared, is_lasting,
    outbox::{desk::Pools, housekeeping::Housekeeping, served::Served, shift::Shift},
    random_seed,
};
use crate::{
    config::SettingsError,
    message::{Micros, Sender},
    outbox::{Ending, Event, LinkHealth, LinkState},
    postgres::{Address, Glance, Notice, Session},
    rota::{Action, Member, OutboxId, Rota, Seen},
    telemetry::{Duty, Job, LinkId},
};

/// One that waits longer for a lock would keep the others from a connection.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);
const LOOK_INTERVAL_WITHOUT_WAKEUPS: Duration = Duration::from_millis(200);
/// A fault that passes this fast is no reason to give an outbox to another replica.
const GRACE: Duration = Duration::from_secs(2);
const MOST_FAILING_TOLD: usize = 100;

pub enum News {
    Sighted(Sighting),
    Glanced(OutboxId, Result<Glance>),
    Counted(OutboxId, u64),
}

pub struct Database {
    catalogue: Catalogue,
    rota: Rota,
    shifts: BTreeMap<Sender, Shift>,
    brief: watch::Sender<Brief>,
    /// `None` for a lone outbox.
    watcher: Option<JoinHandle<()>>,
    is_listed: bool,
    wakeups_work: bool,
    is_stopping: bool,
    /// When to advance, unless it hears of something before.
    pub due_at: Micros,
}

impl Database {
    pub fn start(now: Micros, sections: Vec<Section>, shared: &mut Shared) -> Result<Self> {
        let (settings, until_empty) = (sections[0].settings.clone(), shared.options.until_empty);
        let (is_many, reporter) = (settings.is_one_of_many, shared.telemetry.add_database(settings.is_one_of_many));
        let address = Address::new(&settings.database).with_lock_patience(is_many.then_some(LOCK_PATIENCE));
        let table = (!is_many).then(|| settings.table.name.clone());
        let listener = Listener::new(address.clone(), table, reporter.clone(), shared.bell.clone());
        let me = Member { id: random_seed()? as i64, ..Member::default() };
        let brief =
            watch::Sender::new(Brief { me: me.clone(), pause: LOOK_INTERVAL_WITHOUT_WAKEUPS, ..Brief::default() });
        let (id, notes) = (reporter.id, shared.notes.clone());
        let watcher = is_many.then(|| {
            let patterns = sections.iter().map(|section| section.settings.schemas()).collect();
            let tell = move |sighting| drop(notes.send(Note::ForDatabase(id, News::Sighted(sighting))));
            let watcher = Watcher::new(
                Session::at(address.clone()),
                settings.relay.name.clone(),
                patterns,
                brief.subscribe(),
                tell,
            );
            tokio::task::spawn_local(watcher.run(reporter, until_empty))
        });
        let (pools, (entries, by_schema)) = (Pools::new(&address).into(), Default::default());
        let mut database = Self {
            catalogue: Catalogue { database: id, address, pools, listener, sections, entries, by_schema },
            rota: Rota::new(until_empty),
            shifts: BTreeMap::new(),
            brief,
            watcher,
            is_listed: !is_many,
            wakeups_work: false,
            is_stopping: false,
            due_at: now,
        };
        if !is_many || until_empty {
            database.rota.met(now, me, Vec::new());
        }
        database.catalogue.named().into_iter().for_each(|arrival| database.add(now, arrival, shared));
        Ok(database)
    }

    pub fn hear(&mut self, now: Micros, news: News, shared: &mut Shared) -> Result<()> {
        self.due_at = now;
        match news {
            News::Sighted(Sighting::Schemas(schemas)) => {
                let (gone, arrivals) = self.catalogue.changes(&schemas);
                gone.into_iter().for_each(|id| _ = self.remove(id));
                arrivals.into_iter().for_each(|arrival| self.add(now, arrival, shared));
                self.is_listed = true;
            }
            News::Sighted(Sighting::Members(me, others)) => self.rota.met(now, *me, others),
            News::Sighted(Sighting::Inserted(id)) => self.stir(now, id, Event::Inserted, false),
            News::Sighted(Sighting::Noted(id)) => self.stir(now, id, Event::Noted, false),
            News::Sighted(Sighting::Replaced(id)) => {
                self.remove(id).into_iter().for_each(|arrival| self.add(now, arrival, shared))
            }
            News::Glanced(id, glance) => return self.glanced(now, id, glance, shared),
            News::Counted(id, rows) => {
                self.shift_of(id).into_iter().for_each(|shift| shift.hear(now, Event::Counted(rows)))
            }
        }
        Ok(())
    }

    pub fn hear_for(&mut self, now: Micros, sender: Sender, event: Event) {
        self.due_at = now;
        if let Some(shift) = self.shifts.get_mut(&sender) {
            shift.hear(now, event);
        }
    }

    pub fn hear_of_link(&mut self, now: Micros, link: LinkId, state: LinkState, shared: &Shared) {
        self.due_at = now;
        self.shifts.values_mut().for_each(|shift| shift.hear_of_link(now, link, state));
        self.rota.set_links(shared.links.iter().map(|link| link.health.state() == LinkState::Up).collect());
    }

    pub fn take_notices(&mut self, now: Micros) {
        let notices = self.catalogue.listener.take_notices();
        if let Some(work) = notices.wakeups_work.filter(|&work| work != self.wakeups_work) {
            (self.wakeups_work, self.due_at) = (work, now);
            self.shifts.values_mut().for_each(|shift| shift.hear_of_wakeups(now, work));
        }
        for (channel, notices) in notices.by_channel {
            let Some(&id) = self.catalogue.by_schema.get(&channel) else { continue };
            for notice in notices {
                let event = match notice {
                    Notice::Inserted => Event::Inserted,
                    Notice::Noted => Event::Noted,
                    Notice::Changed => Event::Changed,
                };
                self.stir(now, id, event, true);
            }
        }
    }

    /// A second call ends the wait.
    pub fn stop(&mut self, now: Micros) {
        (self.is_stopping, self.due_at) = (true, now);
        self.brief.send_modify(|brief| brief.is_stopping = true);
        self.shifts.values_mut().for_each(|shift| shift.hear(now, Event::Stop));
    }

    pub fn advance(&mut self, now: Micros, shared: &mut Shared) -> Result<()> {
        let mut ended = Vec::new();
        for (&sender, shift) in self.shifts.iter_mut().filter(|(_, shift)| shift.due_at <= now) {
            let progress = shift.advance(now, shared);
            self.rota.observe(now, shift.served.id, shift.outbox.load(now), progress.has_settled);
            ended.extend(progress.ending.map(|ending| (sender, ending)));
        }
        ended.into_iter().try_for_each(|(sender, ending)| self.end_shift(now, sender, ending, shared))?;
        if !self.is_stopping {
            self.rota.advance(now);
            while let Some(action) = self.rota.next_action() {
                self.carry_out(now, action, shared)?;
            }
        }
        let of_rota = self.rota.next_deadline(now).filter(|_| !self.is_stopping);
        self.due_at = self.shifts.values().map(|shift| shift.due_at).chain(of_rota).min().unwrap_or(Micros::MAX);
        Ok(())
    }

    /// Once a second.
    pub fn tick(&mut self, now: Micros, shared: &Shared) -> Result<()> {
        self.due_at = now;
        self.catalogue.pools.close_idle();
        let Some(watcher) = &self.watcher else { return Ok(()) };
        ensure!(
            !watcher.is_finished() || self.is_stopping || shared.options.until_empty,
            "the watcher has ended early"
        );
        let Catalogue { sections, entries, .. } = &self.catalogue;
        let mut links: Vec<_> = sections.iter().flat_map(|section| section.links.clone()).collect();
        links.sort_unstable();
        links.dedup();
        let mut report = shared.telemetry.board().report(&links, &Default::default());
        report.reach = LinkHealth::reach(now, shared.links.iter().map(|link| &link.health));
        let all = || entries.values().map(|entry| &entry.served);
        let lacking = self.shifts.values().filter(|shift| shift.outbox.has_lost_a_stream(now));
        let failing = all().filter(|served| served.desk.reporter.has_failed_for(GRACE));
        let failing = lacking.map(|shift| &shift.served).chain(failing).take(MOST_FAILING_TOLD);
        let failing = failing.map(|served| hash_of(served.schema())).collect();
        let are_notified =
            self.wakeups_work && all().filter(|served| served.can_rest()).all(|served| served.can_be_notified());
        let pause = sections.iter().map(|section| section.settings.relay.poll_interval);
        let pause = pause.chain((!are_notified).then_some(LOOK_INTERVAL_WITHOUT_WAKEUPS)).min().unwrap_or_default();
        self.brief.send_modify(|brief| (brief.me.report, brief.me.failing, brief.pause) = (report, failing, pause));
        Ok(())
    }

    pub fn unconfirmed(&self) -> usize {
        self.shifts.values().map(|shift| shift.outbox.unconfirmed()).sum()
    }

    pub fn is_quiet(&self) -> bool {
        self.shifts.is_empty()
    }

    /// Whether a one-off run has nothing left to do here.
    pub fn is_finished(&self) -> bool {
        self.is_listed && self.catalogue.entries.is_empty()
    }

    /// Waits until the other replicas have been told.
    pub async fn close(mut self) {
        self.stop(0);
        if let Some(watcher) = self.watcher {
            let _ = watcher.await;
        }
    }

    fn add(&mut self, now: Micros, arrival: Arrival, shared: &mut Shared) {
        let (id, traits) = self.catalogue.add(arrival, shared);
        self.rota.found(now, id, traits);
    }

    fn remove(&mut self, id: OutboxId) -> Option<Arrival> {
        self.rota.gone(id);
        self.shifts.retain(|_, shift| shift.served.id != id);
        self.brief.send_modify(|brief| _ = brief.counters.remove(&id));
        self.catalogue.remove(id)
    }

    fn stir(&mut self, now: Micros, id: OutboxId, event: Event, is_certain: bool) {
        self.due_at = now;
        self.rota.stirred(now, id, is_certain);
        if let Some(shift) = self.shift_of(id) {
            shift.hear(now, event);
        }
    }

    fn shift_of(&mut self, id: OutboxId) -> Option<&mut Shift> {
        self.shifts.values_mut().find(|shift| shift.served.id == id)
    }

    fn glanced(&mut self, now: Micros, id: OutboxId, glance: Result<Glance>, shared: &mut Shared) -> Result<()> {
        let Some(entry) = self.catalogue.entries.get_mut(&id).filter(|_| self.rota.is_glancing(id)) else {
            return Ok(());
        };
        let (served, options) = (entry.served.clone(), shared.options);
        let (settings, reporter) = (&served.desk.settings, &served.desk.reporter);
        let glance = match glance {
            Ok(glance) => glance,
            Err(error) => {
                let is_lasting = is_lasting(&error) && !options.wait_for_schema;
                if is_lasting && !settings.is_one_of_many {
                    return Err(error);
                }
                reporter.failing(Job::Database, &error);
                self.rota.glanced(now, id, None);
                // The look at all outboxes that ends a one-off run names it.
                if is_lasting && options.until_empty {
                    self.remove(id);
                }
                return Ok(());
            }
        };
        shared.opened(now, settings)?;
        served.counters.set(glance.counters.filter(|_| settings.streams.names.is_empty() && !options.until_empty));
        self.brief.send_modify(|brief| match served.counters.get() {
            Some(counters) => _ = brief.counters.insert(id, counters),
            None => _ = brief.counters.remove(&id),
        });
        if settings.is_one_of_many {
            reporter.opened(glance.seen != Seen::Nothing);
        }
        self.rota.glanced(now, id, Some((glance.seen, served.can_rest())));
        Ok(())
    }

    fn carry_out(&mut self, now: Micros, action: Action, shared: &mut Shared) -> Result<()> {
        let (database, id) = (self.catalogue.database, action.outbox());
        let Some(entry) = self.catalogue.entries.get_mut(&id) else { return Ok(()) };
        let served = entry.served.clone();
        if matches!(action, Action::Wake(_) | Action::Count(_)) && entry.housekeeping.is_none() {
            let (notes, until_empty) = (shared.notes.clone(), shared.options.until_empty);
            let housekeeping =
                Housekeeping { desk: served.desk.clone(), charge: served.charge.subscribe(), until_empty };
            let running =
                housekeeping.run(move |rows| drop(notes.send(Note::ForDatabase(database, News::Counted(id, rows)))));
            entry.housekeeping = Some(shared.tasks.spawn_local(futures_util::FutureExt::map(running, |()| None)));
        }
        match action {
            Action::Glance(_) => {
                let refusal = entry.refusal.clone().map(|refusal| SettingsError(vec![refusal]).into());
                shared.tasks.spawn_local(async move {
                    let glance = match refusal {
                        Some(refusal) => Err(refusal),
                        None => served.desk.glance().await,
                    };
                    Some(Note::ForDatabase(database, News::Glanced(id, glance)))
                });
            }
            Action::Wake(_) => {
                served.set_duty(Duty::Awake);
                match self.shift_of(id) {
                    Some(shift) => (shift.is_wanted_again, shift.due_at) = (!shift.outbox.rouse(), now),
                    None => self.start_shift(now, served, shared)?,
                }
            }
            Action::Rest(_) => {
                served.set_duty(Duty::Resting);
                if let Some(shift) = self.shift_of(id) {
                    (shift.is_wanted_again, shift.due_at) = (false, now);
                    let due_at = shift.outbox.rest(now);
                    self.rota.rests_until(id, due_at);
                }
            }
            Action::Count(_) => served.count(),
            Action::Finish(_) => _ = self.remove(id),
            Action::Adopt(_) => served.set_duty(Duty::Resting),
            Action::Disown(_) => {
                served.set_duty(Duty::Elsewhere);
                self.brief.send_modify(|brief| _ = brief.counters.remove(&id));
            }
        }
        Ok(())
    }

    fn start_shift(&mut self, now: Micros, served: Rc<Served>, shared: &mut Shared) -> Result<()> {
        let sender = if served.desk.settings.is_one_of_many { shared.next_sender(self.catalogue.database) } else { 0 };
        self.shifts.insert(sender, Shift::start(now, sender, served, self.wakeups_work, shared)?);
        Ok(())
    }

    fn end_shift(&mut self, now: Micros, sender: Sender, ending: Ending, shared: &mut Shared) -> Result<()> {
        let Shift { served, outbox, is_wanted_again, .. } = self.shifts.remove(&sender).expect("it has just advanced");
        served.memory.set(outbox.into_memory());
        served.desk.clear();
        shared.ended(now, ending);
        match ending {
            _ if self.is_stopping => {}
            Ending::Stopped if is_wanted_again => self.start_shift(now, served, shared)?,
            Ending::Stopped => {}
            Ending::Emptied | Ending::GaveUp | Ending::Unsettled => _ = self.remove(served.id),
        }
        Ok(())
    }
}
