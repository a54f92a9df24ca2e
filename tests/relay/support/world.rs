//! A database and a vhost of one test's own.

use std::{collections::BTreeMap, process::Command, time::Duration};

use futures_util::StreamExt;
use lapin::{
    Channel, ConnectionProperties, ExchangeKind,
    message::Delivery,
    options::{BasicConsumeOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, postgres::PgRow};
use tempfile::TempDir;

use super::{Finished, PATIENCE, Process, eventually, http_get, variable};

pub(super) const UNPUBLISHED: &str = "SELECT count(*) FROM outbox.messages WHERE published_at IS NULL";

pub struct World {
    pub name: String,
    pub database_url: String,
    pub amqp_url: String,
    pub directory: TempDir,
    pub channel: Channel,
    connection: lapin::Connection,
    environment: BTreeMap<String, String>,
    database: tokio::sync::Mutex<PgConnection>,
}

#[derive(Debug, PartialEq)]
pub struct Connects {
    pub psql: bool,
    pub relay: bool,
}

impl World {
    /// Migrated, with the topic exchange `events` whose keys `ok.#` reach the quorum queue `inbox`.
    pub async fn new() -> Self {
        // Copying a database is cheaper than migrating one.
        static MIGRATED: tokio::sync::OnceCell<String> = tokio::sync::OnceCell::const_new();
        let migrate = async || {
            let world = Self::bare().await;
            world.command(&["migrate"]).await.succeeded();
            world.name
        };
        Self::copy_of(MIGRATED.get_or_init(migrate).await, &variable("DATABASE_URL"), None).await.with_queue().await
    }

    /// Also with the stream `stream`, which is listed.
    pub async fn with_stream() -> Self {
        let mut world = Self::new().await;
        world.queue("stream", "stream", &[]).await;
        world.list_stream();
        world
    }

    pub fn list_stream(&mut self) -> &mut Self {
        self.set("streams.names", "stream").set("streams.url", variable("STREAM_URL"))
    }

    pub async fn bare() -> Self {
        Self::on(&variable("DATABASE_URL"), None).await
    }

    /// On this Postgres, and in this vhost or else a new one on the shared broker.
    pub async fn on(postgres_url: &str, amqp_url: Option<&str>) -> Self {
        Self::copy_of("template1", postgres_url, amqp_url).await
    }

    async fn copy_of(template: &str, postgres_url: &str, amqp_url: Option<&str>) -> Self {
        let name = format!("test_{:x}", fastrand::u64(..));
        let mut admin = PgConnection::connect(postgres_url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name} TEMPLATE {template}")))
            .execute(&mut admin)
            .await
            .unwrap();
        let database_url = format!("{}/{name}", postgres_url.strip_suffix("/postgres").unwrap());
        if amqp_url.is_none() {
            manage(&format!("vhosts/{name}"), json!({})).await;
        }
        let amqp_url = amqp_url.map_or_else(|| variable("AMQP_URL").replace("%2f", &name), str::to_owned);
        let connection = connect(&amqp_url).await;
        let environment =
            [("DATABASE_URL", &*database_url), ("AMQP_URL", &amqp_url), ("OUTBOX__HTTP__LISTEN", "127.0.0.1:0")];
        Self {
            environment: environment.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
            database: PgConnection::connect(&database_url).await.unwrap().into(),
            channel: connection.create_channel().await.unwrap(),
            directory: TempDir::new().unwrap(),
            connection,
            name,
            database_url,
            amqp_url,
        }
    }

    pub async fn furnished(self) -> Self {
        self.command(&["migrate"]).await.succeeded();
        self.with_queue().await
    }

    async fn with_queue(self) -> Self {
        self.exchange("events", false, &[]).await;
        self.queue("inbox", "quorum", &[]).await;
        self.bind("inbox", "events", "ok.#").await;
        self
    }

    /// For the relays and commands started from now on. `name` is a setting or a variable.
    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        let as_setting = || format!("OUTBOX__{}", name.replace('.', "__").to_uppercase());
        self.environment.insert(if name.contains('.') { as_setting() } else { name.to_owned() }, value.to_string());
        self
    }

    pub fn retry_quickly(&mut self) -> &mut Self {
        self.set("retry.initial_backoff", "20ms").set("retry.max_backoff", "200ms").set("retry.max_attempts", 100_000)
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.directory.path().join(name);
        std::fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    pub fn configure(&mut self, toml: &str) -> &mut Self {
        let path = self.file("settings.toml", toml);
        self.set("OUTBOX_CONFIG", path)
    }

    /// Adopts the caller's table `events (id, topic, aggregate, body, sent_at)`.
    pub async fn adopt_events(&mut self, mark: &str) {
        self.configure(&format!(
            "[table]\nname = 'events'\nposition = 'seq'\npending = 'sent_at IS NULL'\nmark = '{mark}'\n[table.columns]\n\
             message_id = 'id'\nexchange = \"'events'\"\nrouting_key = 'topic'\nordering_key = 'aggregate'\npayload = 'body'"
        ));
        self.command(&["migrate", "--alter-table"]).await.succeeded();
    }

    pub fn prepare(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(&self.environment).current_dir(&self.directory);
        command
    }

    pub fn spawn_program(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.prepare(program, arguments))
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        self.spawn_program(env!("CARGO_BIN_EXE_outbox-relay"), arguments)
    }

    pub fn relay(&self) -> Process {
        self.spawn(&["run"])
    }

    pub async fn command(&self, arguments: &[&str]) -> Finished {
        self.spawn(arguments).finish().await
    }

    /// A command whose arguments have no spaces.
    pub async fn run(&self, line: &str) -> Finished {
        self.command(&line.split(' ').collect::<Vec<_>>()).await
    }

    /// The page's markup after its script has run.
    pub async fn page(&self, url: &str) -> String {
        let profile = tempfile::TempDir::new_in(&self.directory).unwrap();
        let mut chromium = std::process::Command::new("chromium");
        chromium.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
        ]);
        chromium.args([
            "--disable-component-update",
            "--disable-sync",
            "--no-proxy-server",
            "--virtual-time-budget=1500",
            "--dump-dom",
        ]);
        chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(url);
        Process::spawn(&mut chromium).finish().await.succeeded().stdout
    }

    /// Whether each gets in with the same string and variables.
    pub async fn connects(&self) -> Connects {
        let arguments = ["-Xwc", "SELECT FROM outbox.messages", &self.environment["DATABASE_URL"]];
        let psql = self.spawn_program(format!("{}/psql", variable("PG_BIN")), &arguments).finish().await;
        Connects { psql: psql.code == Some(0), relay: self.command(&["status"]).await.code == Some(0) }
    }

    pub async fn relay_all(&self) -> Finished {
        self.command(&["run", "--until-empty"]).await
    }

    pub async fn sql(&self, sql: &str) -> Vec<PgRow> {
        let mut database = self.database.lock().await;
        if database.ping().await.is_err() {
            *database = PgConnection::connect(&self.database_url).await.unwrap();
        }
        sqlx::raw_sql(AssertSqlSafe(sql))
            .fetch_all(&mut *database)
            .await
            .unwrap_or_else(|error| panic!("{error}: {sql}"))
    }

    /// For when `database_url` has changed and the old server is still up.
    pub async fn reconnect_database(&self) {
        *self.database.lock().await = PgConnection::connect(&self.database_url).await.unwrap();
    }

    /// Another connection, after running this SQL on it.
    pub async fn session(&self, sql: &str) -> PgConnection {
        let mut session = PgConnection::connect(&self.database_url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut session).await.unwrap();
        session
    }

    pub async fn texts(&self, sql: &str) -> Vec<String> {
        self.sql(sql).await.iter().map(|row| row.get_unchecked::<Option<String>, _>(0).unwrap_or_default()).collect()
    }

    pub async fn number(&self, sql: &str) -> i64 {
        self.texts(sql).await[0].parse().unwrap()
    }

    pub async fn number_becomes(&self, sql: &str, expected: i64) -> Duration {
        eventually(&format!("`{sql}` gives {expected}"), async || self.number(sql).await == expected).await
    }

    /// One row for `events` whose payload is this number.
    pub fn insertion(routing_key: &str, key: &str, number: i64) -> String {
        format!(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
             VALUES ('events', '{routing_key}', nullif('{key}', ''), '{number}')"
        )
    }

    pub async fn insert(&self, routing_key: &str, key: &str, number: i64) {
        self.sql(&Self::insertion(routing_key, key, number)).await;
    }

    /// Routable rows with the payloads `first..=last`, in `keys` keys by remainder.
    pub async fn insert_many(&self, first: i64, last: i64, keys: i64) {
        self.sql(&format!(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
             SELECT 'events', 'ok', n % nullif({keys}, 0), to_json(n) FROM generate_series({first}, {last}) n"
        ))
        .await;
    }

    /// Like `insert_many`, with this SQL over `n` as the routing key, and keys of their own.
    pub async fn insert_routed(&self, routing_key: &str, first: i64, last: i64, keys: i64) {
        self.sql(&format!(
            "INSERT INTO outbox.messages (exchange, routing_key, ordering_key, payload)
             SELECT 'events', {routing_key}, 'routed ' || n % nullif({keys}, 0), to_json(n) FROM generate_series({first}, {last}) n"
        ))
        .await;
    }

    /// Like `insert_many`, for `stream`.
    pub async fn stream_many(&self, first: i64, last: i64, keys: i64) {
        self.sql(&format!(
            "INSERT INTO outbox.messages (routing_key, ordering_key, payload)
             SELECT 'stream', n % nullif({keys}, 0), to_json(n) FROM generate_series({first}, {last}) n"
        ))
        .await;
    }

    pub async fn attempts(&self) -> i64 {
        self.number("SELECT coalesce(sum(attempts), 0) FROM outbox.failures").await
    }

    /// Waits on the database's clock, for a promise that is stated in seconds.
    pub async fn let_pass(&self, seconds: f64) {
        self.sql(&format!("SELECT pg_sleep({seconds})")).await;
    }

    /// Makes roles of this test's own for those that the SQL names, runs it, and returns their URLs.
    pub async fn roles(&self, grants: &str) -> [String; 3] {
        let (mut grants, mut urls) = (grants.to_owned(), Vec::new());
        for role in ["my_service", "outbox_relay", "outbox_operator"] {
            let own = format!("{}_{role}", self.name);
            self.sql(&format!("CREATE ROLE {own} LOGIN")).await;
            grants = grants.replace(role, &own);
            urls.push(self.database_url.replace("postgres@", &format!("{own}@")));
        }
        self.sql(&grants).await;
        urls.try_into().unwrap()
    }

    pub async fn status(&self) -> Value {
        self.command(&["status", "--json"]).await.succeeded().json()
    }

    pub async fn unpublished(&self) -> i64 {
        self.number(UNPUBLISHED).await
    }

    pub async fn unpublished_becomes(&self, expected: i64) -> Duration {
        self.number_becomes(UNPUBLISHED, expected).await
    }

    pub async fn states(&self) -> Vec<String> {
        self.texts("SELECT state FROM outbox.unpublished ORDER BY id").await
    }

    pub async fn reconnect(&mut self, amqp_url: &str) {
        self.connection = connect(amqp_url).await;
        self.channel = self.connection.create_channel().await.unwrap();
    }

    pub async fn exchange(&self, name: &str, internal: bool, arguments: &[(&str, AMQPValue)]) {
        let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
        self.channel.exchange_declare(name.into(), ExchangeKind::Topic, options, table(arguments)).await.unwrap();
    }

    pub async fn queue(&self, name: &str, kind: &str, arguments: &[(&str, AMQPValue)]) {
        let mut arguments = table(arguments);
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        self.channel.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.channel
            .queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table(&[]))
            .await
            .unwrap();
    }

    pub async fn unbind(&self, queue: &str, exchange: &str, key: &str) {
        self.channel.queue_unbind(queue.into(), exchange.into(), key.into(), table(&[])).await.unwrap();
    }

    /// A classic queue that refuses messages once it has this many, bound to this key of `events`.
    pub async fn limited_queue(&self, name: &str, length: i32, key: &str) {
        let limits = [
            ("x-max-length", AMQPValue::LongInt(length)),
            ("x-overflow", AMQPValue::LongString("reject-publish".into())),
        ];
        self.queue(name, "classic", &limits).await;
        self.bind(name, "events", key).await;
    }

    /// A silent quorum queue on the shared broker confirms nothing, like one that has lost its majority.
    pub async fn set_silent(&self, queue: &str, is_silent: bool) {
        let vhost = self.amqp_url.rsplit('/').next().unwrap().replace("%2f", "%2F");
        let call = format!("sys:{}('{vhost}_{queue}').", if is_silent { "suspend" } else { "resume" });
        super::servers::rabbitmqctl(&std::path::Path::new(&variable("DEV_STATE")).join("rabbitmq"), &["eval", &call])
            .await;
    }

    /// Takes messages as they come, until it has seen this many different payloads.
    pub async fn consume(&self, queue: &str, count: usize) -> Vec<i64> {
        let (channel, no_ack) = (
            self.connection.create_channel().await.unwrap(),
            BasicConsumeOptions { no_ack: true, ..Default::default() },
        );
        let mut consumer = channel.basic_consume(queue.into(), "".into(), no_ack, table(&[])).await.unwrap();
        let (mut received, mut seen) = (Vec::new(), std::collections::HashSet::new());
        while seen.len() < count {
            received.extend(numbers(&[tokio::time::timeout(PATIENCE, consumer.next())
                .await
                .unwrap()
                .unwrap()
                .unwrap()]));
            seen.extend(received.last().copied());
        }
        received
    }

    /// The messages that are ready, so not those that a consumer has.
    pub async fn depth(&self, queue: &str) -> usize {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        self.channel.queue_declare(queue.into(), passive, table(&[])).await.unwrap().message_count() as usize
    }

    /// Everything in the queue now, in order. A message sent after it shows where that ends.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        self.drain_each(queue, |delivery| deliveries.push(delivery)).await;
        deliveries
    }

    pub async fn drain_each(&self, queue: &str, mut take: impl FnMut(Delivery)) {
        // A stream keeps the ends of earlier looks.
        const END: &str = "the end of the queue";
        let end = format!("{END} {}", fastrand::u64(..)).into_bytes();
        let channel = self.connection.create_channel().await.unwrap();
        channel.basic_qos(1000, Default::default()).await.unwrap();
        let from_the_start = [("x-stream-offset", AMQPValue::LongString("first".into()))];
        let arguments = table(if queue == "stream" || queue.starts_with("orders-") { &from_the_start } else { &[] });
        let mut consumer =
            channel.basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), arguments).await.unwrap();
        channel.basic_publish("".into(), queue.into(), Default::default(), &end, Default::default()).await.unwrap();
        loop {
            let delivery = tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap().unwrap();
            if delivery.data == end || delivery.delivery_tag % 200 == 0 {
                delivery.ack(lapin::options::BasicAckOptions { multiple: true }).await.unwrap();
            }
            if delivery.data == end {
                return channel.close(200, "".into()).await.unwrap();
            }
            if !delivery.data.starts_with(END.as_bytes()) {
                take(delivery);
            }
        }
    }

    /// The payloads in `inbox`, which are numbers.
    pub async fn received(&self) -> Vec<i64> {
        numbers(&self.drain("inbox").await)
    }

    pub async fn streamed(&self) -> Vec<i64> {
        numbers(&self.drain("stream").await)
    }

    /// How many channels the vhost has, as far as the broker's statistics have caught up.
    pub async fn open_channels(&self) -> usize {
        let (_, list) = http_get(management_url(&format!("vhosts/{}/channels", self.name))).await.unwrap();
        serde_json::from_str::<Vec<Value>>(&list).unwrap().len()
    }

    pub async fn definitions(&self) -> String {
        http_get(management_url("definitions")).await.unwrap().1
    }

    /// The URL of a new account that may do nothing but write to these exchanges.
    pub async fn write_only_account(&self, exchanges: &str, password: &str) -> String {
        manage(&format!("users/{}", self.name), json!({ "password": password, "tags": "" })).await;
        manage(
            &format!("permissions/{0}/{0}", self.name),
            json!({ "configure": "^$", "read": "^$", "write": exchanges }),
        )
        .await;
        self.amqp_url.replace("guest:guest", &format!("{}:{password}", self.name))
    }
}

pub fn numbers(deliveries: &[Delivery]) -> Vec<i64> {
    deliveries.iter().map(|delivery| String::from_utf8_lossy(&delivery.data).parse().unwrap()).collect()
}

fn table(arguments: &[(&str, AMQPValue)]) -> FieldTable {
    arguments.iter().map(|(name, value)| ((*name).into(), value.clone())).collect::<BTreeMap<_, _>>().into()
}

async fn connect(url: &str) -> lapin::Connection {
    lapin::Connection::connect(url, ConnectionProperties::default()).await.unwrap()
}

fn management_url(path: &str) -> String {
    format!("{}/api/{path}", variable("DEV_MANAGEMENT_URL").replace("://", "://guest:guest@"))
}

async fn manage(path: &str, body: Value) {
    let url = management_url(path);
    let put = move || ureq::put(url).config().proxy(None).build().send_json(body).map(drop);
    tokio::task::spawn_blocking(put).await.unwrap().unwrap();
}
