//! A session on the table, with the statements built from its shape.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use sqlx::postgres::PgRow;

use super::{
    admin::migrate::check_schema,
    connection::{Address, Literal, Session, Statement, is_data_error, quoted},
    many::Watchers,
    mapping::{Care, Shape, Sql},
    source::PlainPages,
};
use crate::config::{Settings, SettingsError, Table};

const PLACE_IN_FILE: &str = "((ctid::text::point)[0]::int8 * 1000 + (ctid::text::point)[1]::int8)";

const SLOWEST_BYTES_A_SECOND: usize = 500_000;

/// The queries that can return enough to stall on a client that has stopped reading.
const BULKY: [&str; 10] =
    ["plain", "scan", "stamped", "refill", "body", "check", "sweep", "newest", "sample", "contents"];

/// Builds a statement; it runs once for each session.
pub type Builder = fn(&Sql<'_>) -> String;

pub struct Store {
    pub session: Session,
    pub settings: Arc<Settings>,
    pub shape: Arc<Shape>,
    pub(super) plain_pages: PlainPages,
    pub(super) watchers: Watchers,
    statements: HashMap<(&'static str, Care), Arc<Statement>>,
}

impl Shape {
    /// Checks the schema and the table, which may fail with a `SchemaError` or a `SettingsError`.
    pub async fn open(session: &mut Session, settings: &Settings) -> Result<Self> {
        if settings.acts_on_inbox || !settings.table.is_adopted {
            check_schema(session, settings).await?;
            let inbox = settings.acts_on_inbox.then(|| Table::inbox(&settings.database.schema));
            return Self::read(session, inbox.as_ref().unwrap_or(&settings.table)).await;
        }
        // What is wrong with an adopted table comes first, as `migrate` would stop at it too.
        let shape = Self::read(session, &settings.table).await?;
        shape.check_position(session).await?;
        check_schema(session, settings).await?;
        if let Some(old) = shape.former_position(session, settings).await? {
            let cure = "`outbox-relay migrate --alter-table` carries them over";
            bail!(SettingsError(vec![format!(
                "table.position: failed and discarded rows are recorded by {old}; {cure}"
            )]));
        }
        Ok(shape)
    }
}

impl Store {
    fn new(session: Session, settings: Arc<Settings>, shape: Arc<Shape>) -> Self {
        Self {
            session,
            settings,
            shape,
            plain_pages: PlainPages::default(),
            watchers: Watchers::default(),
            statements: HashMap::new(),
        }
    }

    /// On a connection of its own, which opens at first use.
    pub fn unconnected(address: &Address, settings: Arc<Settings>, shape: Arc<Shape>) -> Self {
        Self::new(Session::at(address.clone()), settings, shape)
    }

    pub async fn open(settings: Arc<Settings>) -> Result<Self> {
        let mut session = Session::new(&settings.database);
        let shape = Shape::open(&mut session, &settings).await?;
        Ok(Self::new(session, settings, Arc::new(shape)))
    }

    /// Like `open`, but an adopted table that has no position column yet is read in the order of
    /// its file, so that a mapping can be tried before anything is done to the table.
    pub async fn open_for_preview(settings: Arc<Settings>) -> Result<Self> {
        let mut session = Session::new(&settings.database);
        check_schema(&mut session, &settings).await?;
        let mut shape = Shape::read(&mut session, &settings.table).await?;
        if shape.position().is_none() {
            shape.table.position = PLACE_IN_FILE.into();
        }
        Ok(Self::new(session, settings, Arc::new(shape)))
    }

    /// The inbox as one queue's retention sees it: to that, no discarded row, and none of another queue, is done with.
    pub async fn of_queue(settings: Arc<Settings>, queue: &str) -> Result<Self> {
        let mut session = Session::new(&settings.database);
        let mut shape = Shape::open(&mut session, &Settings::clone(&settings).for_inbox(None)).await?;
        shape.table.pending += &format!(" OR discarded_at IS NOT NULL OR queue <> {}", quoted(queue));
        Ok(Self::new(session, settings, Arc::new(shape)))
    }

    /// Works on a borrowed connection.
    pub async fn on<T>(&mut self, session: &mut Session, work: impl AsyncFnOnce(&mut Self) -> T) -> T {
        std::mem::swap(&mut self.session, session);
        let result = work(self).await;
        std::mem::swap(&mut self.session, session);
        result
    }

    /// Fails, with a `SettingsError`, if rows may be missed or overtaken for want of a sound position.
    pub async fn check_position(&mut self) -> Result<()> {
        self.shape.check_position(&mut self.session).await?;
        match self.shape.disorder(&mut self.session).await? {
            Some((problem, cure)) => bail!(SettingsError(vec![format!("table.position: {problem}; {cure}")])),
            None => Ok(()),
        }
    }

    /// Extends the deadline for a statement that carries this much, until the caller sets it back.
    pub(super) fn allow_time_for(&mut self, bytes: usize) {
        self.session.set_deadline(
            self.settings.database.timeout + Duration::from_secs((bytes / SLOWEST_BYTES_A_SECOND) as u64),
        );
    }

    pub fn statement(&mut self, name: &'static str, care: Care, build: Builder) -> Arc<Statement> {
        let build = || {
            let mut statement = Statement::new(build(&Sql::new(&self.settings, &self.shape, care)));
            statement.is_bulky = BULKY.contains(&name);
            Arc::new(statement)
        };
        self.statements.entry((name, care)).or_insert_with(build).clone()
    }

    pub async fn run(&mut self, name: &'static str, build: Builder, arguments: &[Literal]) -> Result<Vec<PgRow>> {
        self.run_with("", name, build, arguments).await
    }

    /// Runs the statement, and again with care if one row made it fail.
    pub async fn run_with(
        &mut self,
        extra_settings: &str,
        name: &'static str,
        build: Builder,
        arguments: &[Literal],
    ) -> Result<Vec<PgRow>> {
        let fast = self.statement(name, Care::Fast, build);
        match self.session.run_with(extra_settings, &fast, arguments).await {
            Err(error) if is_data_error(&error) => {
                let careful = self.statement(name, Care::RowByRow, build);
                self.session.run_with(extra_settings, &careful, arguments).await
            }
            rows => rows,
        }
    }
}
