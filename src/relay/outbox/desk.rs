//! Where an outbox's requests meet its database's connections. Each gets one attempt, and is reported on.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    config::Settings,
    outbox::{Call, Event, Read, ReplayStep, Sweep, Write, share::Report, streams::Step},
    postgres::{Address, Glance, Pool, Session, Shape, Store},
    rota::{OutboxId, Seen},
    telemetry::{Job, ReplicaReport, Reporter},
};

/// Short enough to try a fresh connection before the lease ends.
const CALL_DEADLINE: Duration = Duration::from_millis(1500);
const ROW_CONNECTIONS: usize = 4;
const SLOW: Duration = Duration::from_millis(500);

/// Leases and chores have a connection each, so they wait for no rows, and no row waits for them.
pub struct Pools {
    rows: Pool,
    leases: Pool,
    chores: Pool,
    /// For the requests that failed or were slow last time, which must keep no other outbox waiting.
    suspects: Pool,
}

impl Pools {
    pub fn new(address: &Address) -> Self {
        let usual = |size| Pool::new(address, size, address.database.timeout);
        Self {
            rows: usual(ROW_CONNECTIONS),
            leases: Pool::new(address, 1, CALL_DEADLINE),
            chores: usual(1),
            suspects: usual(1),
        }
    }

    pub fn close_idle(&self) {
        [&self.rows, &self.leases, &self.chores, &self.suspects].into_iter().for_each(Pool::close_idle);
    }
}

/// The outbox asks for one of each kind at a time.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Glance,
    Read,
    Write,
    Call,
    Replay,
    Numbers,
    Sweep,
    Chore,
}

pub enum Request {
    Read(Read),
    Sweep(Sweep),
    Write(Write),
    Call(Call, Box<Report>),
    Replay(ReplayStep),
    Numbers(Step),
}

pub struct Desk {
    id: OutboxId,
    pub settings: Arc<Settings>,
    pub reporter: Reporter,
    address: Address,
    pools: Rc<Pools>,
    /// `None` until the outbox has been opened.
    shape: RefCell<Option<Arc<Shape>>>,
    /// Those that are not in use, for the sake of their statements.
    stores: RefCell<Vec<(Kind, Store)>>,
    /// A bit for each kind.
    suspects: Cell<u8>,
    saved_refusals: RefCell<Option<Vec<String>>>,
}

impl Desk {
    pub fn new(id: OutboxId, settings: Arc<Settings>, reporter: Reporter, address: Address, pools: Rc<Pools>) -> Self {
        let (shape, stores, suspects, saved_refusals) = Default::default();
        Self { id, settings, reporter, address, pools, shape, stores, suspects, saved_refusals }
    }

    pub fn shape(&self) -> Arc<Shape> {
        self.shape.borrow().clone().expect("only a glance comes before the opening")
    }

    /// Frees what only an outbox that is awake has use for.
    pub fn clear(&self) {
        self.stores.take();
    }

    /// Opens the outbox first, unless the last glance worked.
    pub async fn glance(&self) -> Result<Glance> {
        if self.shape.borrow().is_none() || self.is_suspect(Kind::Glance) {
            let shape = self.lend(Kind::Glance, async |session| Shape::open(session, &self.settings).await).await?;
            self.shape.replace(Some(shape.into()));
            self.clear();
            let prepare = async |store: &mut Store| {
                store.check_position().await?;
                store.tidy_library_tables().await
            };
            self.ask(Kind::Glance, prepare).await?;
        }
        match self.settings.is_one_of_many {
            true => self.ask(Kind::Glance, async |store| store.glance().await).await,
            false => Ok(Glance { counters: None, seen: Seen::Work }),
        }
    }

    pub async fn answer(&self, request: Request) -> Event {
        let reporter = &self.reporter;
        match request {
            Request::Read(read) => {
                let reply = self.ask(Kind::Read, async |store| store.read(&read).await).await;
                // The smaller reads can work while rows cannot be read.
                let is_telling = reply.is_err() || matches!(read, Read::Rows { .. });
                Event::Read(if is_telling { reporter.report(Job::Reading, reply) } else { reply.ok() })
            }
            Request::Sweep(sweep) => Event::Swept(
                reporter.report(Job::Sweeping, self.ask(Kind::Sweep, async |store| store.sweep(sweep).await).await),
            ),
            Request::Write(write) => {
                let written =
                    reporter.report(Job::Marking, self.ask(Kind::Write, async |store| store.write(&write).await).await);
                written.iter().flat_map(|written| &written.refused).for_each(|(id, ..)| reporter.mark_refused(*id));
                Event::Written(written)
            }
            Request::Replay(step) => {
                let owed = self.ask(Kind::Replay, async |store| store.replay_step(&step).await).await;
                Event::Replayed(reporter.report(Job::Replaying, owed))
            }
            Request::Numbers(step) => {
                let answer = self.ask(Kind::Numbers, async |store| store.stream_step(&step).await).await;
                Event::Numbers(answer.inspect_err(|error| reporter.failing(Job::Streams, error)).ok())
            }
            // If this fails the lease runs out instead.
            Request::Call(Call::Leave { id }, _) => {
                // A short run may end before its housekeeping comes to this.
                self.save_refusals(Kind::Call).await;
                Event::Renewed(self.ask(Kind::Call, async |store| store.leave(id).await).await.ok().and(None))
            }
            Request::Call(Call::Renew { id, is_ready, wanted }, report) => {
                let renewal =
                    self.ask(Kind::Call, async |store| store.renew(id, is_ready, wanted, &report).await).await;
                Event::Renewed(renewal.inspect_err(|error| reporter.failing(Job::Database, error)).ok().inspect(
                    |renewal| {
                        let is_back = reporter.working(Job::Database) && reporter.name().is_none();
                        if is_back && reporter.telemetry.should_log("connected to the database") {
                            tracing::info!("connected to the database");
                        }
                        reporter.change(|board| board.replicas = ReplicaReport::of_all(&renewal.roster));
                        reporter.paused(&renewal.orders.pauses);
                        if renewal.orders.replays.is_empty() {
                            reporter.working(Job::Replaying);
                        }
                    },
                ))
            }
        }
    }

    /// For `doctor`, which cannot find out what a declaration would meet without making it.
    pub async fn save_refusals(&self, kind: Kind) {
        let refusals = self.reporter.refusals();
        if let Some(list) = refusals.as_ref().filter(|_| *self.saved_refusals.borrow() != refusals)
            && self.ask(kind, async |store| store.save_refusals(list).await).await.is_ok()
        {
            self.saved_refusals.replace(refusals);
        }
    }

    pub async fn ask<T>(&self, kind: Kind, work: impl AsyncFnOnce(&mut Store) -> Result<T>) -> Result<T> {
        let kept = self.stores.borrow_mut().extract_if(.., |(own, _)| *own == kind).next();
        let mut store = kept.map(|(_, store)| store).unwrap_or_else(|| {
            let shape = if kind == Kind::Replay { self.shape().of_published().into() } else { self.shape() };
            Store::unconnected(&self.address, self.settings.clone(), shape)
        });
        let result = self.lend(kind, async |session| store.on(session, work).await).await;
        // An outbox that rests keeps nothing.
        if !(self.settings.is_one_of_many && matches!(kind, Kind::Glance | Kind::Chore)) {
            self.stores.borrow_mut().push((kind, store));
        }
        result
    }

    async fn lend<T>(&self, kind: Kind, work: impl AsyncFnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let pool = match kind {
            _ if self.settings.is_one_of_many && self.is_suspect(kind) => &self.pools.suspects,
            Kind::Call => &self.pools.leases,
            Kind::Sweep | Kind::Chore => &self.pools.chores,
            _ => &self.pools.rows,
        };
        pool.lend((self.id, kind == Kind::Write), async |session| {
            let started = Instant::now();
            let result = work(session).await;
            self.set_suspect(kind, result.is_err() || (kind != Kind::Glance && started.elapsed() > SLOW));
            result
        })
        .await
    }

    fn is_suspect(&self, kind: Kind) -> bool {
        self.suspects.get() >> kind as u8 & 1 == 1
    }

    fn set_suspect(&self, kind: Kind, is_suspect: bool) {
        self.suspects.set(self.suspects.get() & !(1 << kind as u8) | u8::from(is_suspect) << kind as u8);
    }
}
