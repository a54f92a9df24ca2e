//! The main loop: brings each database what is for it, and advances those that are due.

use std::{future::poll_fn, task::Poll};

use anyhow::{Result, bail};
use futures_util::future::join_all;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};

use super::{Note, Shared, Signals, TICK, database::Database, link::Heard};
use crate::{
    message::{Micros, micros},
    outbox::{Ending, ONE_SHOT_PATIENCE},
};

pub struct Driver {
    pub databases: Vec<Database>,
    pub shared: Shared,
    pub notes: mpsc::UnboundedReceiver<Note>,
}

impl Driver {
    /// Returns whether it was told to stop.
    pub async fn run(&mut self, signals: &mut Signals) -> Result<bool> {
        let (clock, bell) = (self.shared.clock, self.shared.bell.clone());
        let mut alarm = std::pin::pin!(sleep_until(Instant::now()));
        let (mut heard, mut tick_at, mut peak_unconfirmed, mut is_stopping) = (Vec::new(), 0, 0, false);
        loop {
            let now = clock.now();
            heard.drain(..).for_each(|heard| self.pass_on(now, heard));
            if now >= tick_at {
                self.databases.iter_mut().try_for_each(|database| database.tick(now, &self.shared))?;
                self.shared.telemetry.tick(std::mem::take(&mut peak_unconfirmed));
                tick_at = now + micros(TICK);
            }
            let mut due = self.databases.iter_mut().filter(|database| database.due_at <= now);
            due.try_for_each(|database| database.advance(now, &mut self.shared))?;
            let unconfirmed = self.databases.iter().map(Database::unconfirmed).sum();
            self.shared.telemetry.metrics.unconfirmed.set(unconfirmed as i64);
            peak_unconfirmed = peak_unconfirmed.max(unconfirmed);
            if self.has_ended(now, is_stopping) {
                return Ok(is_stopping);
            }

            let Shared { links, tasks, inbox, .. } = &mut self.shared;
            let of_links = links.iter().filter_map(|link| link.publisher.next_deadline());
            let deadlines = self.databases.iter().map(|database| database.due_at).chain(of_links);
            alarm.as_mut().reset(clock.instant(deadlines.fold(tick_at, Micros::min)));
            let hearing = poll_fn(|context| {
                links.iter_mut().for_each(|link| link.poll(clock.now(), context, &mut heard));
                if heard.is_empty() { Poll::Pending } else { Poll::Ready(()) }
            });
            tokio::select! {
                () = hearing => {}
                Some(ended) = tasks.join_next() => match ended {
                    Ok(note) => note.into_iter().try_for_each(|note| self.deliver(note))?,
                    Err(error) if error.is_panic() => bail!("a task has failed: {error}"),
                    Err(_) => {}
                },
                Some(note) = self.notes.recv() => self.deliver(note)?,
                () = bell.notified() => self.databases.iter_mut().for_each(|database| database.take_notices(clock.now())),
                Err(error) = inbox.ended(), if !is_stopping && inbox.is_running() => return Err(error),
                () = &mut alarm => {}
                () = signals.next() => {
                    tracing::info!(unconfirmed, "stopping");
                    is_stopping = true;
                    inbox.stop();
                    self.databases.iter_mut().for_each(|database| database.stop(clock.now()));
                }
            }
        }
    }

    pub async fn close(&mut self) {
        let links = join_all(self.shared.links.drain(..).map(|link| link.publisher.close()));
        let databases = join_all(self.databases.drain(..).map(Database::close));
        let traces = join_all(self.shared.traces.take().map(|traces| traces.flush()));
        let _ = timeout(TICK, async { tokio::join!(links, databases, traces) }).await;
    }

    fn has_ended(&mut self, now: Micros, is_stopping: bool) -> bool {
        let is_over = is_stopping || self.shared.options.until_empty;
        if !(is_over && self.databases.iter().all(Database::is_quiet)) {
            return false;
        }
        let is_finished = is_stopping || self.databases.iter().all(Database::is_finished);
        let gives_up = !is_finished && now > self.shared.worked_at + ONE_SHOT_PATIENCE;
        if gives_up {
            self.shared.ended(now, Ending::GaveUp);
        }
        is_finished || gives_up
    }

    fn pass_on(&mut self, now: Micros, heard: Heard) {
        match heard {
            Heard::ByOne(sender, event) => self.databases[Shared::database_of(sender)].hear_for(now, sender, event),
            Heard::ByAll(link, state) => {
                self.databases.iter_mut().for_each(|database| database.hear_of_link(now, link, state, &self.shared));
            }
        }
    }

    fn deliver(&mut self, note: Note) -> Result<()> {
        let now = self.shared.clock.now();
        match note {
            Note::ForShift(sender, event) => self.pass_on(now, Heard::ByOne(sender, event)),
            Note::ForDatabase(database, news) => self.databases[database].hear(now, news, &mut self.shared)?,
        }
        Ok(())
    }
}
