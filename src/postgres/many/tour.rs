//! A command's visit to one outbox after another, on one connection.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};

use super::Watchers;
use crate::{
    config::Settings,
    postgres::{Address, Session, Shape, Store},
};

/// A server keeps the plans and the catalog entries of all that a connection has touched.
const VISITS_A_CONNECTION: usize = 100;
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Tour {
    /// Whether to pass soon over an outbox that is locked.
    is_impatient: bool,
    stop: Option<Stop>,
}

/// One database.
struct Stop {
    session: Session,
    watchers: Watchers,
    visits: usize,
    /// Each of its outboxes would wait for the same.
    refusal: Option<String>,
}

impl Tour {
    pub fn impatient() -> Self {
        Self { is_impatient: true, stop: None }
    }

    pub async fn session(&mut self, settings: &Settings) -> Result<&mut Session> {
        self.stop.take_if(|stop| !stop.session.address().database.is_reached_like(&settings.database));
        let stop = self.stop.get_or_insert_with(|| {
            let address =
                Address::new(&settings.database).with_lock_patience(self.is_impatient.then_some(LOCK_PATIENCE));
            Stop { session: Session::at(address), watchers: Watchers::default(), visits: 0, refusal: None }
        });
        stop.visits += 1;
        if stop.visits.is_multiple_of(VISITS_A_CONNECTION) {
            stop.session.disconnect();
        }
        if stop.refusal.is_none() && settings.is_one_of_many {
            stop.refusal = stop.session.options().await.err().map(|error| format!("{error:#}"));
        }
        match &stop.refusal {
            Some(refusal) => bail!(refusal.clone()),
            None => Ok(&mut stop.session),
        }
    }

    /// Fails as `Shape::open` does.
    pub async fn visit<T>(
        &mut self,
        settings: &Arc<Settings>,
        work: impl AsyncFnOnce(&mut Store) -> Result<T>,
    ) -> Result<T> {
        let shape = Shape::open(self.session(settings).await?, settings).await?;
        let stop = self.stop.as_mut().expect("it has just given a session");
        let mut store = Store::unconnected(stop.session.address(), settings.clone(), shape.into());
        store.watchers = stop.watchers.clone();
        store.on(&mut stop.session, work).await
    }
}
