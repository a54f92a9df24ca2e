//! One connection, opened when needed and dropped at the first doubt, with a deadline on each use.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, anyhow};
use rustc_hash::FxHashSet;
use sqlx::{AssertSqlSafe, Connection, Decode, PgConnection, Postgres, Row, ValueRef, postgres::PgRow};
use tokio::time::timeout;

use super::{
    options::connect_options,
    statement::{Literal, Statement},
};
use crate::{
    config::{self, ENCODING_HINT},
    message::Micros,
};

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

/// Whether the error is about the values in some row.
pub fn is_data_error(error: &anyhow::Error) -> bool {
    ["21", "22", "23", "54", "P0"].iter().any(|class| code_of(error).starts_with(class))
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

pub struct Session {
    database: config::Database,
    deadline: Duration,
    connection: Option<PgConnection>,
    prepared: FxHashSet<String>,
    /// A prepared statement went missing or was already there, so a pooler is in between.
    is_pooled: bool,
}

impl Session {
    pub fn new(database: &config::Database) -> Self {
        Self {
            database: database.clone(),
            deadline: database.timeout,
            connection: None,
            prepared: FxHashSet::default(),
            is_pooled: false,
        }
    }

    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    pub fn disconnect(&mut self) {
        self.connection = None;
    }

    /// Gives back the memory that a large row made the connection take.
    pub fn shrink_buffers(&mut self) {
        self.connection.iter_mut().for_each(PgConnection::shrink_buffers);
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
        let settings = format!("{}{INDEX_PLANS}{extra_settings}", self.settings());
        if self.connection.is_none() {
            self.prepared.clear();
        }
        if !self.is_pooled {
            if !self.prepared.contains(&statement.name) {
                self.prepare(statement).await?;
            }
            match self.bare(format!("{settings}{}", statement.execute(arguments))).await {
                Err(error) if code_of(&error) == UNKNOWN_STATEMENT => self.is_pooled = true,
                rows => return rows,
            }
        }
        self.bare(format!("{settings}{}", statement.inline(arguments))).await
    }

    async fn prepare(&mut self, statement: &Statement) -> Result<()> {
        match self.script(&statement.prepare()).await {
            Err(error) if code_of(&error) != DUPLICATE_STATEMENT => return Err(error),
            _ => self.prepared.insert(statement.name.clone()),
        };
        Ok(())
    }

    fn settings(&self) -> String {
        // The server gives up a little before we do, so that its reason reaches us.
        format!("{SAFE_SETTINGS} SET LOCAL statement_timeout = {};", (self.deadline.as_millis() * 9 / 10).max(1))
    }

    /// Runs SQL with nothing before it, as statements that refuse a transaction need.
    pub async fn bare(&mut self, sql: String) -> Result<Vec<PgRow>> {
        // The connection is out of the session while in use, so a cancelled call drops it.
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let fetching = timeout(self.deadline, sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection));
        match fetching.await.map_err(|_| anyhow!("the database did not answer within {:?}", self.deadline))? {
            Ok(rows) => {
                self.connection = Some(connection);
                Ok(rows)
            }
            Err(error) => {
                let error = describe(error);
                // After any other error the address may lead somewhere better: a new primary, say.
                if is_data_error(&error) || ["26", "42", "55"].iter().any(|class| code_of(&error).starts_with(class)) {
                    self.connection = Some(connection);
                }
                Err(error)
            }
        }
    }

    async fn connect(&mut self) -> Result<PgConnection> {
        self.prepared.clear();
        let options = connect_options(&self.database)?;
        let limit = self.database.timeout;
        let connected = match timeout(limit, PgConnection::connect_with(&options)).await {
            Ok(connected) => connected.map_err(describe),
            Err(_) => Err(anyhow!("no answer within {limit:?}")),
        };
        let connected = connected.map_err(|error| match error.to_string() {
            text if text.contains("certificate") => anyhow!("{text}; check the host name and database.tls"),
            text => anyhow!(text),
        });
        connected
            .with_context(|| format!("cannot connect to the database at {}:{}", options.get_host(), options.get_port()))
    }
}

/// Reads a row's columns from left to right.
pub struct Fields<'row> {
    row: &'row PgRow,
    index: usize,
}

impl<'row> Fields<'row> {
    pub fn of(row: &'row PgRow) -> Self {
        Self { row, index: 0 }
    }

    pub fn of_first(rows: &'row [PgRow]) -> Result<Self> {
        rows.first().map(Self::of).context("the database returned no row")
    }

    pub fn take<T: Decode<'row, Postgres>>(&mut self) -> Result<T> {
        self.index += 1;
        Ok(self.row.try_get_unchecked(self.index - 1)?)
    }

    /// A text column's bytes, without the cost of checking them.
    pub fn take_bytes(&mut self) -> Result<Option<&'row [u8]>> {
        self.index += 1;
        let value = self.row.try_get_raw(self.index - 1)?;
        Ok(if value.is_null() { None } else { value.as_bytes().ok() })
    }

    /// A column of seconds, such as `date_part('epoch', ...)` gives. Infinity saturates.
    pub fn take_micros(&mut self) -> Result<Option<Micros>> {
        Ok(self.take::<Option<f64>>()?.map(|seconds| (seconds * 1e6).round() as Micros))
    }
}
