//! The tasks that wait on the database for the main loop. Each has a connection of its own, makes one
//! attempt at each request, and reports how it went.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::{
    sync::{Mutex, Notify, mpsc, watch},
    task::JoinSet,
    time::timeout,
};

use super::{housekeeping::Housekeeping, listener::Listener};
use crate::{
    config::Settings,
    outbox::{
        Call, Event, Read, ReplayStep, Sweep, Write,
        share::{Report, Slots},
        streams::Step,
    },
    postgres::Store,
    telemetry::{Job, ReplicaReport, Reporter},
};

/// A replica that stands by gives its spare connections back.
const IDLE_CONNECTION: Duration = Duration::from_secs(60);
/// Short enough to try a fresh connection before the lease ends.
const CALL_DEADLINE: Duration = Duration::from_millis(1500);

pub struct Workers {
    reads: mpsc::Sender<Read>,
    sweeps: mpsc::Sender<Sweep>,
    writes: mpsc::Sender<Write>,
    calls: mpsc::Sender<(Call, Report)>,
    replay_steps: mpsc::Sender<ReplayStep>,
    stream_steps: mpsc::Sender<Step>,
    slots: watch::Sender<Slots>,
    events: mpsc::Receiver<Event>,
    inserted: Arc<Notify>,
    hush: Arc<Notify>,
    tasks: JoinSet<()>,
}

impl Workers {
    pub fn start(
        mut store: Store,
        settings: Arc<Settings>,
        telemetry: Reporter,
        database: crate::telemetry::DatabaseReporter,
        until_empty: bool,
    ) -> Result<Self> {
        let (sender, events) = mpsc::channel(16);
        let (slots, inserted, mut tasks) = (watch::Sender::new(0), Arc::new(Notify::new()), JoinSet::new());
        let (sweeps, sweep_queue) = mpsc::channel(1);
        let housekeeping = Housekeeping {
            store: Mutex::new(store.another()),
            settings: settings.clone(),
            telemetry: telemetry.clone(),
            slots: slots.subscribe(),
            events: sender.clone(),
            until_empty,
        };
        tasks.spawn_local(housekeeping.run(sweep_queue));
        let hush = Arc::new(Notify::new());
        let address = store.session().address().clone();
        let (events_out, slots_in) = (sender.clone(), slots.subscribe());
        Listener {
            settings,
            address,
            telemetry: database,
            slots: slots_in,
            events: events_out,
            inserted: inserted.clone(),
            hush: hush.clone(),
        }
        .spawn()?;

        let (reader, writer) = (store.another(), store.another());
        store.session().set_deadline(CALL_DEADLINE);
        Ok(Self {
            reads: serve(&mut tasks, reader, &sender, &telemetry, read),
            writes: serve(&mut tasks, writer, &sender, &telemetry, write),
            replay_steps: serve(&mut tasks, store.of_published(), &sender, &telemetry, replay),
            stream_steps: serve(&mut tasks, store.another(), &sender, &telemetry, number),
            calls: serve(&mut tasks, store, &sender, &telemetry, call),
            sweeps,
            slots,
            events,
            inserted,
            hush,
            tasks,
        })
    }

    // The outbox asks for one of each kind at a time, so there is always room.

    pub fn read(&self, read: Read) {
        let _ = self.reads.try_send(read);
    }

    pub fn sweep(&self, sweep: Sweep) {
        let _ = self.sweeps.try_send(sweep);
    }

    pub fn write(&self, write: Write) {
        let _ = self.writes.try_send(write);
    }

    pub fn call(&self, call: Call, report: Report) {
        let _ = self.calls.try_send((call, report));
    }

    pub fn replay(&self, step: ReplayStep) {
        let _ = self.replay_steps.try_send(step);
    }

    pub fn number(&self, step: Step) {
        let _ = self.stream_steps.try_send(step);
    }

    pub fn hush(&self) {
        self.hush.notify_one();
    }

    pub fn serve(&self, slots: Slots) {
        self.slots.send_replace(slots);
    }

    pub async fn next_event(&mut self) -> Result<Event> {
        tokio::select! {
            Some(event) = self.events.recv() => Ok(event),
            () = self.inserted.notified() => Ok(Event::Inserted),
            Some(ended) = self.tasks.join_next() => bail!("a task ended early: {ended:?}"),
        }
    }
}

fn serve<Request: 'static>(
    tasks: &mut JoinSet<()>,
    mut store: Store,
    events: &mpsc::Sender<Event>,
    telemetry: &Reporter,
    answer: impl AsyncFn(&mut Store, &Reporter, Request) -> Event + 'static,
) -> mpsc::Sender<Request> {
    let ((sender, mut requests), events, telemetry) = (mpsc::channel(1), events.clone(), telemetry.clone());
    tasks.spawn_local(async move {
        loop {
            match timeout(IDLE_CONNECTION, requests.recv()).await {
                Ok(Some(request)) => drop(events.send(answer(&mut store, &telemetry, request).await).await),
                Ok(None) => return,
                Err(_) => store.session().disconnect(),
            }
        }
    });
    sender
}

async fn read(store: &mut Store, telemetry: &Reporter, read: Read) -> Event {
    let reply = store.read(&read).await;
    // The smaller reads can work while rows cannot be read.
    let is_telling = reply.is_err() || matches!(read, Read::Rows { .. });
    Event::Read(if is_telling { telemetry.report(Job::Reading, reply) } else { reply.ok() })
}

async fn write(store: &mut Store, telemetry: &Reporter, write: Write) -> Event {
    let written = telemetry.report(Job::Marking, store.write(&write).await);
    for (id, ..) in written.iter().flat_map(|written| &written.refused) {
        telemetry.mark_refused(*id);
    }
    Event::Written(written)
}

async fn replay(store: &mut Store, telemetry: &Reporter, step: ReplayStep) -> Event {
    Event::Replayed(telemetry.report(Job::Replaying, store.replay_step(&step).await))
}

async fn number(store: &mut Store, telemetry: &Reporter, step: Step) -> Event {
    Event::Numbers(store.stream_step(&step).await.inspect_err(|error| telemetry.failing(Job::Streams, error)).ok())
}

async fn call(store: &mut Store, telemetry: &Reporter, (call, report): (Call, Report)) -> Event {
    if let Some(refusals) = telemetry.refusals()
        && store.refusals().await.is_ok_and(|saved| saved != refusals)
    {
        let _ = store.save_refusals(&refusals).await;
    }
    let (id, is_ready, wanted) = match call {
        Call::Renew { id, is_ready, wanted } => (id, is_ready, wanted),
        // If this fails the lease runs out instead.
        Call::Leave { id } => return Event::Renewed(store.leave(id).await.ok().and(None)),
    };
    let was_down = telemetry.change(|board| board.errors.contains_key(&Job::Database)) == Some(true);
    let renewal = telemetry.report(Job::Database, store.renew(id, is_ready, wanted, &report).await);
    if let Some(renewal) = &renewal {
        telemetry.change(|board| board.replicas = ReplicaReport::of_all(&renewal.roster));
        telemetry.paused(&renewal.orders.pauses);
        if renewal.orders.replays.is_empty() {
            telemetry.working(Job::Replaying);
        }
        if was_down && telemetry.telemetry.should_log("connected to the database") {
            tracing::info!("connected to the database");
        }
    }
    Event::Renewed(renewal)
}
