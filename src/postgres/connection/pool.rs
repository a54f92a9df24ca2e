//! Connections that take turns at the requests of many outboxes.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;
use tokio::sync::Semaphore;

use super::{Address, Session};

/// A server keeps the plans and the catalog entries of all that a connection has touched, until it ends.
const MAX_USERS: usize = 256;
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// Names one outbox.
pub type User = u64;

struct Spare {
    session: Session,
    users: FxHashSet<User>,
    since: Instant,
}

pub struct Pool {
    address: Address,
    deadline: Duration,
    turns: Semaphore,
    spare: RefCell<Vec<Spare>>,
}

impl Pool {
    pub fn new(address: &Address, size: usize, deadline: Duration) -> Self {
        Self { address: address.clone(), deadline, turns: Semaphore::new(size), spare: RefCell::default() }
    }

    /// Requests are served in the order of their coming, on a connection that knows the user if one is free.
    pub async fn lend<T>(&self, user: User, work: impl AsyncFnOnce(&mut Session) -> T) -> T {
        let _turn = self.turns.acquire().await;
        let Spare { mut session, mut users, .. } = self.take(user);
        users.insert(user);
        session.set_deadline(self.deadline);
        let result = work(&mut session).await;
        let mut spare = self.spare.borrow_mut();
        // The others would each have to wait out their deadline too.
        if session.take_loss() {
            spare.clear();
        }
        if session.is_connected() && users.len() < MAX_USERS {
            spare.push(Spare { session, users, since: Instant::now() });
        }
        result
    }

    pub fn close_idle(&self) {
        self.spare.borrow_mut().retain(|spare| spare.since.elapsed() < IDLE_LIMIT);
    }

    fn take(&self, user: User) -> Spare {
        let mut spare = self.spare.borrow_mut();
        match spare.iter().rposition(|spare| spare.users.contains(&user)).or(spare.len().checked_sub(1)) {
            Some(place) => spare.remove(place),
            None => {
                Spare { session: Session::at(self.address.clone()), users: Default::default(), since: Instant::now() }
            }
        }
    }
}
