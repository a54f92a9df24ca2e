//! Connections that take turns at the requests of many outboxes.
//!
//! A server plans each statement anew on each connection, which costs as much as running it several times.
//! So a request waits a little for a connection that has had its like before.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use futures_util::future::select_all;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Mutex, MutexGuard},
    time::timeout,
};

use super::{Address, Session};

/// A server keeps the plans and the catalog entries of all that a connection has touched, until it ends.
const MAX_USERS: usize = 256;
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// A user that has waited this long in all for one connection is busy enough to be worth another.
const PATIENCE: Duration = Duration::from_millis(30);

/// One outbox, and whether it writes.
pub type User = (u64, bool);

struct Seat {
    session: Mutex<Session>,
    /// How long each has waited for it.
    users: RefCell<FxHashMap<User, Duration>>,
    used_at: Cell<Instant>,
}

pub struct Pool {
    deadline: Duration,
    seats: Vec<Seat>,
    /// When a connection last went without an answer.
    lost_at: Cell<Option<Instant>>,
}

impl Pool {
    pub fn new(address: &Address, size: usize, deadline: Duration) -> Self {
        let seat = |_| Seat {
            session: Session::at(address.clone()).into(),
            users: RefCell::default(),
            used_at: Instant::now().into(),
        };
        Self { deadline, seats: (0..size).map(seat).collect(), lost_at: Cell::default() }
    }

    /// Each connection serves its requests in the order of their coming.
    pub async fn lend<T>(&self, user: User, work: impl AsyncFnOnce(&mut Session) -> T) -> T {
        let (seat, mut session) = self.take(user).await;
        if self.is_doubted(seat) || seat.users.borrow().len() >= MAX_USERS {
            session.disconnect();
        }
        if !session.is_connected() {
            seat.users.take();
        }
        seat.users.borrow_mut().entry(user).or_default();
        session.set_deadline(self.deadline);
        let result = work(&mut session).await;
        if session.take_loss() {
            self.lost_at.set(Some(Instant::now()));
        }
        seat.used_at.set(Instant::now());
        result
    }

    pub fn close_idle(&self) {
        for seat in self.seats.iter().filter(|seat| seat.used_at.get().elapsed() >= IDLE_LIMIT || self.is_doubted(seat))
        {
            seat.session.try_lock().iter_mut().for_each(|session| session.disconnect());
        }
    }

    /// Each that was last used before a loss would have to wait out its deadline too.
    fn is_doubted(&self, seat: &Seat) -> bool {
        self.lost_at.get() >= Some(seat.used_at.get())
    }

    async fn take(&self, user: User) -> (&Seat, MutexGuard<'_, Session>) {
        let known = || self.seats.iter().filter_map(|seat| Some((seat, *seat.users.borrow().get(&user)?)));
        if let Some(free) = known().find_map(|(seat, _)| Some((seat, seat.session.try_lock().ok()?))) {
            return free;
        }
        if let Some((seat, waited)) = known().find(|&(_, waited)| waited < PATIENCE && self.seats.len() > 1) {
            let started = Instant::now();
            let session = timeout(PATIENCE - waited, seat.session.lock()).await;
            seat.users.borrow_mut().entry(user).and_modify(|waited| *waited += started.elapsed());
            if let Ok(session) = session {
                return (seat, session);
            }
        }
        let (session, place, _) = select_all(self.seats.iter().map(|seat| Box::pin(seat.session.lock()))).await;
        (&self.seats[place], session)
    }
}
