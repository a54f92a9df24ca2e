//! Loads and validates the settings, and keeps secrets out of every message about them.

mod brokers;
mod outboxes;
pub mod presets;
mod servers;
mod source;
mod streams;
mod table;
pub mod topology;

use std::{collections::HashMap, fmt, net::SocketAddr, net::ToSocketAddrs, time::Duration};

use tracing::level_filters::LevelFilter;
use url::Url;

use self::source::Source;
pub use self::{
    brokers::{Broker, broker_of},
    outboxes::{MAX_NAMED, MAX_WITH_STREAMS, is_plain_name},
    servers::{
        broker_node::BrokerNode,
        database_target::{DatabaseHost, DatabaseTarget, TlsMode},
        endpoint::{ENCODING_HINT, Endpoint},
        tls::{TlsFiles, hidden_system_roots_as_pem, hide_system_roots, system_roots, system_roots_are_hidden},
    },
    source::duration,
    streams::Streams,
    table::{COLUMNS, Table},
};
use crate::message::{BrokerId, MAIN_BROKER};

const WEEK: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone)]
pub struct Settings {
    /// Under `[outboxes]`, with the schema if a pattern found it. Empty at the top level.
    pub name: String,
    pub is_one_of_many: bool,
    /// The schemas of its pattern that have sections of their own.
    pub named_schemas: Vec<String>,
    pub database: Database,
    /// `[broker]` is the first.
    pub brokers: Vec<Broker>,
    /// For the rows that name none.
    pub default_exchange: String,
    pub streams: Streams,
    pub inbox: Inbox,
    /// The command was given `--inbox`.
    pub acts_on_inbox: bool,
    /// And the name of a queue with it.
    pub only_queue: Option<String>,
    pub relay: Relay,
    pub retry: Retry,
    pub table: Table,
    /// How long published rows are kept. `None` is for ever.
    pub retention: Option<Duration>,
    pub http_listen: SocketAddr,
    pub log: Log,
    pub tracing: Option<Tracing>,
}

#[derive(Clone)]
pub struct Database {
    pub endpoint: Endpoint,
    pub schema: String,
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Inbox {
    pub queues: Vec<String>,
    /// How long processed rows are kept. `None` is for ever.
    pub keep: Option<Duration>,
    /// For each queue.
    pub max_backlog: u64,
}

#[derive(Clone)]
pub struct Relay {
    pub name: String,
    pub max_unconfirmed: usize,
    pub max_unconfirmed_bytes: usize,
    pub max_message_size: usize,
    pub partitions: u32,
    pub pipelined: bool,
    pub poll_interval: Duration,
    pub sweep_interval: Duration,
    pub shutdown_timeout: Duration,
}

#[derive(Clone)]
pub struct Retry {
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub max_attempts: u32,
}

#[derive(Clone)]
pub struct Log {
    /// `None` means JSON unless the output is a terminal.
    pub json: Option<bool>,
    pub level: LevelFilter,
}

#[derive(Clone)]
pub struct Tracing {
    /// For these two, `None` leaves it to the `OTEL_*` variables.
    pub otlp_endpoint: Option<Url>,
    pub service_name: Option<String>,
    pub timeout: Duration,
}

/// The servers that a command will talk to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    Nothing,
    Database,
    Both,
}

/// Every problem with the settings.
#[derive(Debug)]
pub struct SettingsError(pub Vec<String>);

impl fmt::Display for SettingsError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_slice() {
            [problem] => formatter.write_str(problem),
            problems => {
                write!(formatter, "{} problems with the settings:\n  {}", problems.len(), problems.join("\n  "))
            }
        }
    }
}

impl std::error::Error for SettingsError {}

impl Settings {
    pub fn main_broker(&self) -> &Broker {
        &self.brokers[MAIN_BROKER]
    }

    pub fn broker_of(&self, exchange: &str) -> BrokerId {
        broker_of(exchange, self.brokers.iter().map(|broker| &*broker.exchanges))
    }

    pub fn for_inbox(mut self, only_queue: Option<String>) -> Self {
        self.inbox.queues.retain(|queue| only_queue.as_ref().is_none_or(|only| only == queue));
        Self { acts_on_inbox: true, only_queue, ..self }
    }

    /// What logs and metrics call one of its inbox's queues.
    pub fn queue_label(&self, queue: &str) -> String {
        if self.is_one_of_many { format!("{}/{queue}", self.name) } else { queue.into() }
    }

    fn read(mut source: Source, environment: &HashMap<String, String>, needs: Needs) -> Result<Self, SettingsError> {
        let host_name = environment.get("HOSTNAME").cloned();
        let database = Database::load(&mut source, needs);
        let mut table = Table::load(&mut source, needs).unwrap_or_else(|| Table::built_in(&database.schema));
        let brokers = brokers::load(&mut source, needs);
        let streams = Streams::load(&mut source, &brokers, needs);
        let settings = Self {
            name: String::new(),
            is_one_of_many: false,
            named_schemas: Vec::new(),
            relay: Relay::load(&mut source, host_name, !streams.names.is_empty(), brokers.len()),
            inbox: Inbox::load(&mut source),
            acts_on_inbox: false,
            only_queue: None,
            streams,
            brokers,
            default_exchange: source.short_text("broker.exchange").unwrap_or_default(),
            retry: Retry::load(&mut source),
            retention: load_retention(&mut source, &mut table),
            http_listen: load_http_listen(&mut source),
            log: Log::load(&mut source),
            tracing: Tracing::load(&mut source, environment),
            database,
            table,
        };
        settings.check_pattern(&mut source);
        source.finish().map(|()| settings)
    }
}

impl Database {
    pub fn is_reached_like(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.timeout == other.timeout
    }

    pub fn target(&self) -> anyhow::Result<DatabaseTarget> {
        database_target(&self.endpoint)
    }

    fn load(source: &mut Source, needs: Needs) -> Self {
        let timeout = source.duration("database.timeout", Duration::from_secs(10));
        let endpoint = Endpoint::load(source, "database", timeout);
        if needs >= Needs::Database {
            check_url(source, &endpoint, database_target);
        }
        let schema = source.parsed("database.schema", |name| {
            let is_valid = is_plain_name(&name.replacen('*', "_", 1));
            is_valid
                .then(|| name.to_owned())
                .ok_or_else(|| "up to 63 letters, digits, _ and -, with at most one *".into())
        });
        Self { endpoint, schema: schema.unwrap_or_else(|| "outbox".into()), timeout }
    }
}

impl Inbox {
    fn load(source: &mut Source) -> Self {
        const MAX_QUEUES: usize = 64;
        let queues = source.names("inbox.queues");
        if queues.len() > MAX_QUEUES || queues.iter().any(|name| name.len() > 255) {
            source.problem("inbox.queues", format!("at most {MAX_QUEUES} names of up to 255 bytes"));
        }
        let keep = load_keep(source, "inbox.keep").unwrap_or(Some(WEEK));
        Self { queues, keep, max_backlog: source.number("inbox.max_backlog", 1_000_000, 1..=1_000_000_000).into() }
    }
}

impl Relay {
    fn load(source: &mut Source, host_name: Option<String>, has_streams: bool, brokers: usize) -> Self {
        let host_name = host_name.or_else(|| std::fs::read_to_string("/etc/hostname").ok());
        let default_name = format!("{}-{}", host_name.as_deref().map_or("relay", str::trim), std::process::id());
        // A stream takes four times the rows in the same time, and each broker has an equal part.
        let rows = (if has_streams { 4096 } else { 1024 } * brokers as u32).min(65_536);
        Self {
            name: source.text("relay.name").unwrap_or(default_name),
            max_unconfirmed: source.number("relay.max_unconfirmed", rows, brokers as u32..=65_536) as usize,
            max_unconfirmed_bytes: source.size("relay.max_unconfirmed_bytes", 16 << 20),
            max_message_size: source.size("relay.max_message_size", 128 << 20),
            partitions: source.number("relay.partitions", 1, 1..=64),
            pipelined: source.choice("relay.ordering", &[("strict", false), ("pipelined", true)]).unwrap_or(false),
            poll_interval: source.duration("relay.poll_interval", Duration::from_secs(1)),
            sweep_interval: source.duration("relay.sweep_interval", Duration::from_secs(30)),
            shutdown_timeout: source.duration("relay.shutdown_timeout", Duration::from_secs(10)),
        }
    }
}

impl Retry {
    fn load(source: &mut Source) -> Self {
        let initial_backoff = source.duration("retry.initial_backoff", Duration::from_secs(1));
        let max_backoff = source.duration("retry.max_backoff", initial_backoff.max(Duration::from_secs(60)));
        if max_backoff < initial_backoff {
            source.problem("retry.max_backoff", "must not be shorter than retry.initial_backoff");
        }
        Self { initial_backoff, max_backoff, max_attempts: source.number("retry.max_attempts", 100, 1..=1_000_000_000) }
    }
}

impl Log {
    fn load(source: &mut Source) -> Self {
        let levels = [
            ("error", LevelFilter::ERROR),
            ("warn", LevelFilter::WARN),
            ("info", LevelFilter::INFO),
            ("debug", LevelFilter::DEBUG),
            ("trace", LevelFilter::TRACE),
        ];
        Self {
            json: source.choice("log.format", &[("auto", None), ("text", Some(false)), ("json", Some(true))]).flatten(),
            level: source.choice("log.level", &levels).unwrap_or(LevelFilter::INFO),
        }
    }
}

impl Tracing {
    fn load(source: &mut Source, environment: &HashMap<String, String>) -> Option<Self> {
        let variable = |name: &str| environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let otlp = |name: &str| {
            variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let is = |name: &str, value: &str| variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value));
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
        let service_name = source.text("tracing.service_name").or_else(|| (!is_named).then(|| "outbox-relay".into()));
        let endpoint = source.text("tracing.otlp_endpoint");
        let otlp_endpoint = endpoint.as_deref().and_then(|text| Url::parse(text).ok());
        if endpoint.is_some() && !otlp_endpoint.as_ref().is_some_and(|url| ["http", "https"].contains(&url.scheme())) {
            source.problem("tracing.otlp_endpoint", "expected an OTLP/HTTP address such as http://localhost:4318");
        }
        // A sidecar often inherits its service's variables, and those for gRPC name a port that takes no HTTP.
        let is_asked_for = otlp("ENDPOINT").is_some() && otlp("PROTOCOL").is_none_or(|protocol| protocol != "grpc");
        let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
        let timeout = Duration::from_millis(otlp("TIMEOUT").and_then(|millis| millis.parse().ok()).unwrap_or(10_000));
        ((endpoint.is_some() || is_asked_for) && !is_off).then_some(Self { otlp_endpoint, service_name, timeout })
    }
}

fn database_target(endpoint: &Endpoint) -> anyhow::Result<DatabaseTarget> {
    let text = endpoint.text()?;
    anyhow::ensure!(
        text.matches("://").count() <= 1,
        "expected one URL; list the hosts in it, as in postgres://a,b/shop"
    );
    DatabaseTarget::parse(&text, &endpoint.tls)
}

fn check_url<T>(source: &mut Source, endpoint: &Endpoint, parse: fn(&Endpoint) -> anyhow::Result<T>) {
    let name = format!("{}.url", endpoint.section);
    if !endpoint.is_set() {
        source.problem(&name, format!("required: set it, {name}_file or the variable {}", source.variable_for(&name)));
    } else if let Err(problem) = parse(endpoint) {
        source.problem(&name, format!("{problem:#}"));
    }
}

fn load_http_listen(source: &mut Source) -> SocketAddr {
    let address = source.parsed("http.listen", |text| {
        let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        address.ok_or_else(|| r#"an address and a port, as in "0.0.0.0:9464""#.into())
    });
    address.unwrap_or(SocketAddr::from(([127, 0, 0, 1], 9464)))
}

/// The inner `None` is for ever.
fn load_keep(source: &mut Source, name: &str) -> Option<Option<Duration>> {
    const CENTURY: Duration = Duration::from_secs(36_500 * 86_400);
    source.parsed(name, |text| match duration(text) {
        Some(keep) => Ok(Some(keep.min(CENTURY))),
        None if text.eq_ignore_ascii_case("forever") => Ok(None),
        None => Err(r#"a duration such as "7d", "0s" or "forever""#.into()),
    })
}

/// Nothing is deleted from an adopted table unless the settings ask for it.
fn load_retention(source: &mut Source, table: &mut Table) -> Option<Duration> {
    let keep = load_keep(source, "retention.keep").unwrap_or((!table.is_adopted).then_some(WEEK))?;
    if keep.is_zero() {
        table.mark = None;
    } else if table.column("published_at").is_none() {
        source.problem("retention.keep", "needs table.columns.published_at, which says when a row was published");
    }
    table.column("published_at").map(|_| keep)
}
