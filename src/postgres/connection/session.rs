//! One connection, opened when needed and dropped at the first doubt, with a deadline on each use.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use rustc_hash::FxHashSet;
use sqlx::{AssertSqlSafe, Connection, PgConnection, postgres::PgRow};
use tokio::{sync::watch, time::timeout};

use super::{
    fields::Fields,
    options::connect_options,
    statement::{Literal, Statement},
};
use crate::{
    config::{self, ENCODING_HINT},
    message::Server,
};

/// A promotion, a restore and a restart each give a new one, and any role can read it on any host.
pub const SERVER: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8";
pub const NOT_PRIMARY: &str = "the address leads to a read-only standby, and must lead to the primary";

const UNKNOWN_STATEMENT: &str = "26000";
const DUPLICATE_STATEMENT: &str = "42P05";
pub const LOCK_TIMEOUT: &str = "55P03";

/// A serializable reader could fail a producer's commit. With row security off, a policy that
/// would hide rows raises an error instead. Times come as floats, and must not be rounded.
const SAFE_SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL row_security = off; \
    SET LOCAL jit = off; SET LOCAL extra_float_digits = 1;";
/// A queue's statistics are nearly always wrong, so plans must not depend on them.
const INDEX_PLANS: &str = "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off; \
    SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL max_parallel_workers_per_gather = 0;";

/// An error that the server sent. It leaves the connection usable.
#[derive(Debug)]
pub struct ServerError {
    code: String,
    message: String,
}

impl fmt::Display for ServerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cure = match self.code.as_str() {
            "25006" | "0A000" if self.message.contains("recovery") || self.message.contains("read-only") => {
                "; the address leads to a read-only server, and must lead to the primary"
            }
            "42501" if self.message.contains("row-level") => "; give the relay's role BYPASSRLS",
            "42501" => "; docs/deploying.md has the grants for relays and for operators",
            _ => "",
        };
        write!(formatter, "{}{cure}", self.message)
    }
}

impl std::error::Error for ServerError {}

/// The SQLSTATE, or nothing if the server did not answer.
pub fn code_of(error: &anyhow::Error) -> &str {
    error.downcast_ref::<ServerError>().map_or("", |error| &error.code)
}

/// Whether the error could be about the values in some row, and not about the server or the role.
pub fn is_data_error(error: &anyhow::Error) -> bool {
    const OTHERS: [&str; 10] = ["08", "25", "26", "28", "40", "42501", "53", "55", "57", "58"];
    !(code_of(error).is_empty() || OTHERS.iter().any(|class| code_of(error).starts_with(class)))
}

pub fn describe(error: sqlx::Error) -> anyhow::Error {
    let sqlx::Error::Database(error) = error else {
        return match error {
            sqlx::Error::Io(error) => anyhow!(error.to_string()),
            other => anyhow!(other.to_string()),
        };
    };
    let code = error.code().unwrap_or_default().into_owned();
    let message = match &code[..code.len().min(2)] {
        // What a data error puts in quotes comes from a row.
        "22" => error.message().split('"').next().unwrap_or_default().trim_end_matches([':', ' ']).to_owned(),
        "28" if code == "28P01" => format!("{}; {ENCODING_HINT}", error.message()),
        _ => error.message().to_owned(),
    };
    ServerError { code, message }.into()
}

/// Where the database is. Sessions that share one stay on the same server: the one that the newest
/// connection reached.
#[derive(Clone)]
pub struct Address {
    pub database: config::Database,
    server: watch::Sender<Server>,
}

impl Address {
    pub fn new(database: &config::Database) -> Self {
        Self { database: database.clone(), server: watch::Sender::new(0) }
    }

    pub fn leads_to(&self, server: Server) {
        self.server.send_if_modified(|known| std::mem::replace(known, server) != server);
    }

    pub async fn moves_from(&self, server: Server) {
        let _ = self.server.subscribe().wait_for(|&known| known != server).await;
    }
}

struct Open {
    connection: PgConnection,
    server: Server,
    /// A Unix socket has no timeout, so large results are sent after the commit has freed the locks.
    must_spool: bool,
    prepared: FxHashSet<String>,
}

pub struct Session {
    address: Address,
    deadline: Duration,
    open: Option<Open>,
    /// A prepared statement went missing or was already there, so a pooler is in between.
    is_pooled: bool,
    takes_standby: bool,
}

impl Session {
    pub fn new(database: &config::Database) -> Self {
        Self::at(Address::new(database))
    }

    pub fn at(address: Address) -> Self {
        Self { deadline: address.database.timeout, address, open: None, is_pooled: false, takes_standby: false }
    }

    /// For looking at a server, whatever it is.
    pub fn to_any_server(database: &config::Database) -> Self {
        Self { takes_standby: true, ..Self::new(database) }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    pub fn disconnect(&mut self) {
        self.open = None;
    }

    /// Gives back the memory that a large row made the connection take.
    pub fn shrink_buffers(&mut self) {
        self.open.iter_mut().for_each(|open| open.connection.shrink_buffers());
    }

    /// Runs a statement that is not worth preparing, as the planner sees fit.
    pub async fn query(&mut self, statement: &Statement, arguments: &[Literal]) -> Result<Vec<PgRow>> {
        self.script(&statement.inline(arguments)).await
    }

    /// Runs statements as one transaction.
    pub async fn script(&mut self, sql: &str) -> Result<Vec<PgRow>> {
        self.bare(format!("{}{sql}", self.settings())).await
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
        let open = self.open().await?;
        let (must_spool, is_prepared) = (open.must_spool, open.prepared.contains(&statement.name));
        if !(self.is_pooled || (statement.is_bulky && must_spool)) {
            if !is_prepared {
                self.prepare(statement).await?;
            }
            let settings = self.run_settings(statement);
            match self.bare(format!("{settings}{extra_settings}{}", statement.execute(arguments))).await {
                Err(error) if code_of(&error) == UNKNOWN_STATEMENT => self.is_pooled = true,
                rows => return rows,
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
        let (must_spool, sql) = (self.open().await?.must_spool, statement.inline(arguments));
        let settings = self.run_settings(statement) + extra_settings;
        if !(statement.is_bulky && must_spool) {
            return self.send(settings + &sql, take).await;
        }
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

    async fn prepare(&mut self, statement: &Statement) -> Result<()> {
        match self.script(&statement.prepare()).await {
            Err(error) if code_of(&error) != DUPLICATE_STATEMENT => return Err(error),
            _ => self.open.iter_mut().for_each(|open| _ = open.prepared.insert(statement.name.clone())),
        };
        Ok(())
    }

    fn settings(&self) -> String {
        // The server gives up a little before we do, so that its reason reaches us.
        format!("{SAFE_SETTINGS} SET LOCAL statement_timeout = {};", (self.deadline.as_millis() * 9 / 10).max(1))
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
            let mut rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch(&mut open.connection);
            while let Some(row) = rows.try_next().await.map_err(describe)? {
                take(row)?;
            }
            Ok(())
        };
        let result = timeout(self.deadline, fetching).await;
        let result = result.map_err(|_| anyhow!("the database did not answer within {:?}", self.deadline))?;
        // After any other error the address may lead somewhere better: a new primary, say.
        let is_harmless = |error: &anyhow::Error| {
            is_data_error(error) || ["26", "42", "55"].iter().any(|class| code_of(error).starts_with(class))
        };
        if result.as_ref().err().is_none_or(is_harmless) {
            self.open = Some(open);
        }
        result
    }

    async fn open(&mut self) -> Result<&mut Open> {
        let newest = *self.address.server.borrow();
        let open = match self.open.take().filter(|open| open.server == newest) {
            Some(open) => open,
            None => self.connect().await?,
        };
        Ok(self.open.insert(open))
    }

    async fn connect(&self) -> Result<Open> {
        let database = &self.address.database;
        let (options, limit) = (connect_options(database)?, database.timeout);
        let greeting = async {
            let mut connection = PgConnection::connect_with(&options).await.map_err(describe)?;
            let facts = format!("SELECT {SERVER}, pg_is_in_recovery(), inet_server_port()");
            let row = sqlx::raw_sql(AssertSqlSafe(facts)).fetch_one(&mut connection).await.map_err(describe)?;
            let mut fields = Fields::of(&row);
            let (server, is_standby): (Server, bool) = (fields.take()?, fields.take()?);
            ensure!(self.takes_standby || !is_standby, NOT_PRIMARY);
            let must_spool = fields.take::<Option<i32>>()?.is_none();
            Ok(Open { connection, server, must_spool, prepared: FxHashSet::default() })
        };
        let connected = timeout(limit, greeting).await.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}")));
        let connected = connected.map_err(|error| match error.to_string() {
            text if text.contains("certificate") => anyhow!("{text}; check the host name and database.tls"),
            text => anyhow!(text),
        });
        connected
            .inspect(|open| self.address.leads_to(open.server))
            .with_context(|| format!("cannot connect to the database at {}:{}", options.get_host(), options.get_port()))
    }
}

fn gather(rows: &mut Vec<PgRow>) -> impl FnMut(PgRow) -> Result<()> {
    |row| {
        rows.push(row);
        Ok(())
    }
}
