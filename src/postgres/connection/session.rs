//! One connection, opened when needed and dropped at the first doubt, with a deadline on each use.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::TryStreamExt;
use rustc_hash::FxHashSet;
use sqlx::{
    AssertSqlSafe, Connection,
    postgres::{PgConnectOptions, PgRow},
};
use tokio::time::timeout;

use super::{
    address::{Address, Reached},
    errors::{code_of, describe, is_about_the_statement},
    statement::{Literal, Statement},
};
use crate::config;

const UNKNOWN_STATEMENT: &str = "26000";
const DUPLICATE_STATEMENT: &str = "42P05";

/// A serializable reader could fail a producer's commit. With row security off, a policy that
/// would hide rows raises an error instead. Times come as floats, and must not be rounded.
const SAFE_SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL row_security = off; \
    SET LOCAL jit = off; SET LOCAL extra_float_digits = 1;";
/// A queue's statistics are nearly always wrong, so plans must not depend on them.
const INDEX_PLANS: &str = "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off; \
    SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL max_parallel_workers_per_gather = 0;";

struct Open {
    reached: Reached,
    prepared: FxHashSet<String>,
}

pub struct Session {
    address: Address,
    deadline: Duration,
    open: Option<Open>,
    /// A prepared statement went missing, so a pooler is in between.
    is_pooled: bool,
    takes_standby: bool,
    /// The last statement got no answer, or the server is going down.
    has_lost: bool,
}

impl Session {
    pub fn new(database: &config::Database) -> Self {
        Self::at(Address::new(database))
    }

    pub fn at(address: Address) -> Self {
        Self {
            deadline: address.database.timeout,
            address,
            open: None,
            is_pooled: false,
            takes_standby: false,
            has_lost: false,
        }
    }

    /// For looking at a server, whatever it is.
    pub fn to_any_server(database: &config::Database) -> Self {
        Self { takes_standby: true, ..Self::new(database) }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The way in that worked, for a connection that is not a session.
    pub async fn options(&mut self) -> Result<PgConnectOptions> {
        Ok(self.open().await?.reached.options.clone())
    }

    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    pub fn is_connected(&self) -> bool {
        self.open.is_some()
    }

    pub fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_lost)
    }

    pub fn disconnect(&mut self) {
        self.open = None;
    }

    /// Gives back the memory that a large row made the connection take.
    pub fn shrink_buffers(&mut self) {
        self.open.iter_mut().for_each(|open| open.reached.connection.shrink_buffers());
    }

    /// Runs a statement that is not worth preparing, as the planner sees fit.
    pub async fn query(&mut self, statement: &Statement, arguments: &[Literal]) -> Result<Vec<PgRow>> {
        self.script(&statement.inline(arguments)).await
    }

    /// Like `query`, on plans that stay on the indexes. It may be several statements.
    pub async fn query_on_indexes(&mut self, statement: &Statement, arguments: &[Literal]) -> Result<Vec<PgRow>> {
        self.script(&format!("{INDEX_PLANS}{}", statement.inline(arguments))).await
    }

    /// Runs statements as one transaction.
    pub async fn script(&mut self, sql: &str) -> Result<Vec<PgRow>> {
        self.bare(format!("{}{sql}", self.settings())).await
    }

    /// Like `script`, for long work: if the client goes away meanwhile, nothing is committed.
    pub async fn transaction(&mut self, sql: &str) -> Result<Vec<PgRow>> {
        let begin = format!("BEGIN; {} SET LOCAL idle_in_transaction_session_timeout = 10000;", self.settings());
        let rows = self.bare(begin + sql).await.inspect_err(|_| self.disconnect())?;
        self.bare("COMMIT".into()).await.map(|_| rows)
    }

    /// Runs a prepared statement on a plan that stays on the indexes.
    pub async fn run(&mut self, statement: &Statement, arguments: &[Literal]) -> Result<Vec<PgRow>> {
        self.run_with("", statement, arguments).await
    }

    pub async fn run_with(
        &mut self,
        extra_settings: &str,
        statement: &Statement,
        arguments: &[Literal],
    ) -> Result<Vec<PgRow>> {
        let must_spool = self.open().await?.reached.is_unix_socket && statement.is_bulky;
        while !(self.is_pooled || must_spool) {
            let is_prepared = self.open().await?.prepared.contains(&statement.name);
            let prepare = if is_prepared { String::new() } else { statement.prepare() };
            let settings = self.run_settings(statement);
            let rows = self.bare(format!("{settings}{extra_settings}{prepare}{}", statement.execute(arguments))).await;
            // A statement stays prepared even if its first run fails.
            let code = rows.as_ref().err().map(code_of);
            if !is_prepared && code.is_none_or(|code| code == DUPLICATE_STATEMENT) {
                self.open.iter_mut().for_each(|open| _ = open.prepared.insert(statement.name.clone()));
            }
            match code {
                Some(UNKNOWN_STATEMENT) => self.is_pooled = true,
                Some(DUPLICATE_STATEMENT) if !is_prepared => {}
                _ => return rows,
            }
        }
        let mut rows = Vec::new();
        self.stream(extra_settings, statement, arguments, gather(&mut rows)).await?;
        Ok(rows)
    }

    /// Like `run_with`, but unprepared, which spares the server from gathering the result first.
    pub async fn stream(
        &mut self,
        extra_settings: &str,
        statement: &Statement,
        arguments: &[Literal],
        take: impl FnMut(PgRow) -> Result<()>,
    ) -> Result<()> {
        let (must_spool, sql) = (self.open().await?.reached.is_unix_socket, statement.inline(arguments));
        let settings = self.run_settings(statement) + extra_settings;
        if !(statement.is_bulky && must_spool) {
            return self.send(settings + &sql, take).await;
        }
        // A Unix socket has no timeout, so large results are sent after the commit has freed the locks.
        let spooled = format!(
            "BEGIN; {settings} DECLARE spool NO SCROLL CURSOR WITH HOLD FOR {sql}; COMMIT; FETCH ALL spool; CLOSE spool"
        );
        // An error leaves the transaction open.
        self.send(spooled, take).await.inspect_err(|_| self.disconnect())
    }

    /// Runs SQL with nothing before it, as statements that refuse a transaction need.
    pub async fn bare(&mut self, sql: String) -> Result<Vec<PgRow>> {
        let mut rows = Vec::new();
        self.send(sql, gather(&mut rows)).await?;
        Ok(rows)
    }

    fn settings(&self) -> String {
        // The server gives up a little before we do, so that its reason reaches us.
        let settings =
            format!("{SAFE_SETTINGS} SET LOCAL statement_timeout = {};", (self.deadline.as_millis() * 9 / 10).max(1));
        match self.address.lock_patience {
            Some(patience) => format!("{settings} SET LOCAL lock_timeout = {};", patience.as_millis()),
            None => settings,
        }
    }

    /// A client that stops taking rows must not keep the table locked, and no statement or transaction
    /// timeout interrupts a blocked send. TCP's own does.
    fn run_settings(&self, statement: &Statement) -> String {
        let guard = format!("SET LOCAL tcp_user_timeout = {};", self.address.database.timeout.as_millis() / 2 + 1);
        format!("{}{INDEX_PLANS}{}", self.settings(), if statement.is_bulky { &guard } else { "" })
    }

    async fn send(&mut self, sql: String, mut take: impl FnMut(PgRow) -> Result<()>) -> Result<()> {
        self.open().await?;
        // The connection is out of the session while in use, so a cancelled call drops it.
        let mut open = self.open.take().expect("it has just been opened");
        let fetching = async {
            let mut rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch(&mut open.reached.connection);
            while let Some(row) = rows.try_next().await.map_err(describe)? {
                take(row)?;
            }
            Ok(())
        };
        self.has_lost = true;
        let result = timeout(self.deadline, fetching).await;
        let result = result.map_err(|_| anyhow!("the database did not answer within {:?}", self.deadline))?;
        self.has_lost =
            result.as_ref().is_err_and(|error| code_of(error).is_empty() || code_of(error).starts_with("57P"));
        if result.as_ref().err().is_none_or(is_about_the_statement) {
            self.open = Some(open);
        }
        result
    }

    async fn open(&mut self) -> Result<&mut Open> {
        let open = match self.open.take().filter(|open| open.reached.server == self.address.server()) {
            Some(open) => open,
            None => Open { reached: self.address.connect(self.takes_standby).await?, prepared: FxHashSet::default() },
        };
        Ok(self.open.insert(open))
    }
}

fn gather(rows: &mut Vec<PgRow>) -> impl FnMut(PgRow) -> Result<()> {
    |row| {
        rows.push(row);
        Ok(())
    }
}
