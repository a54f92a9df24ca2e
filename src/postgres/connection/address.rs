//! Finds the writable server among the hosts, and keeps the sessions of one relay on it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use sqlx::{AssertSqlSafe, Connection, PgConnection, postgres::PgConnectOptions};
use tokio::{sync::watch, time::timeout};

use super::{
    errors::{code_of, describe},
    fields::Fields,
    options::{attempts, target, with_cure},
};
use crate::{
    config::{self, DatabaseHost, DatabaseTarget},
    message::Server,
};

/// A promotion, a restore and a restart each give a new one, and any role can read it on any host.
pub const SERVER: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8";
pub const NOT_PRIMARY: &str = "the address leads to a read-only standby, and must lead to the primary";
const NO_ENTRY_IN_PG_HBA: &str = "28000";

/// Sessions that share an address stay on the same server: the one that the newest connection reached.
#[derive(Clone)]
pub struct Address {
    pub database: Arc<config::Database>,
    /// How long a statement waits for a lock, if not for as long as its deadline allows.
    pub lock_patience: Option<Duration>,
    server: watch::Sender<Server>,
    /// The host that worked last is tried first.
    host: Arc<AtomicUsize>,
}

pub struct Reached {
    pub connection: PgConnection,
    pub options: PgConnectOptions,
    pub server: Server,
    pub is_unix_socket: bool,
}

impl Address {
    pub fn new(database: &config::Database) -> Self {
        Self {
            database: database.clone().into(),
            lock_patience: None,
            server: watch::Sender::new(0),
            host: Arc::default(),
        }
    }

    pub fn with_lock_patience(self, lock_patience: Option<Duration>) -> Self {
        Self { lock_patience, ..self }
    }

    pub fn server(&self) -> Server {
        *self.server.borrow()
    }

    pub async fn moves_from(&self, server: Server) {
        let _ = self.server.subscribe().wait_for(|&known| known != server).await;
    }

    /// With `takes_standby`, a lone host need not be writable.
    pub async fn connect(&self, takes_standby: bool) -> Result<Reached> {
        let target = target(&self.database).await?;
        let (count, first) = (target.hosts.len(), self.host.load(Relaxed));
        let limit = target.connect_timeout.unwrap_or(self.database.timeout).min(self.database.timeout / count as u32);
        let mut errors = Vec::new();
        for place in (0..count).map(|step| (first + step) % count) {
            let host = &target.hosts[place];
            match timeout(limit, greet(&target, host, takes_standby && count == 1)).await {
                Ok(Ok(reached)) => {
                    self.host.store(place, Relaxed);
                    self.server.send_if_modified(|known| std::mem::replace(known, reached.server) != reached.server);
                    return Ok(reached);
                }
                failed => {
                    let error =
                        failed.ok().and_then(Result::err).unwrap_or_else(|| anyhow!("no answer within {limit:?}"));
                    errors.push(format!("{}:{}: {}", host.name, host.port, with_cure(error)));
                }
            }
        }
        Err(anyhow!("cannot connect to the database at {}", errors.join("; nor at ")))
    }
}

async fn greet(target: &DatabaseTarget, host: &DatabaseHost, takes_standby: bool) -> Result<Reached> {
    let (mut options, fallback) = attempts(target, host)?;
    let mut connected = PgConnection::connect_with(&options).await.map_err(describe);
    // Unlike libpq, a certificate that fails is no reason to go without TLS.
    if let (Err(error), Some(fallback)) = (&connected, fallback)
        && (code_of(error) == NO_ENTRY_IN_PG_HBA || error.to_string().contains("does not support TLS"))
    {
        let has_tls = !code_of(error).is_empty();
        match PgConnection::connect_with(&fallback).await.map_err(describe) {
            Err(_) if has_tls => {}
            second => (connected, options) = (second, fallback),
        }
    }
    let mut connection = connected?;
    let facts = format!("SELECT {SERVER}, current_setting('transaction_read_only') = 'on', inet_server_port()");
    let row = sqlx::raw_sql(AssertSqlSafe(facts)).fetch_one(&mut connection).await.map_err(describe)?;
    let mut fields = Fields::of(&row);
    let (server, is_read_only, port): (Server, bool, Option<i32>) = (fields.take()?, fields.take()?, fields.take()?);
    ensure!(takes_standby || !is_read_only, NOT_PRIMARY);
    Ok(Reached { connection, options, server, is_unix_socket: port.is_none() })
}
