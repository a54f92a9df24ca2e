//! Servers of a test's own, for faults that would disturb the shared ones.

use std::{
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
};

use nix::sys::signal::Signal;
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use super::{Finished, Process, World, eventually, port_of};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/server");

pub fn variable(name: &str) -> String {
    assert!(std::env::var("DEV_STATE").is_ok(), "this needs throwaway servers: run it through scripts/dev");
    std::env::var(name).unwrap_or_else(|_| panic!("scripts/dev did not set {name}"))
}

/// Below the kernel's own range, so that no outgoing connection takes it before it is used.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + (std::process::id() % 12) as u16 * 1000;
    let mut ports = std::iter::repeat_with(|| first + TAKEN.fetch_add(1, Ordering::Relaxed) % 1000);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub struct Server {
    pub port: u16,
    pub process: Option<Process>,
    kind: &'static str,
    other_port: u16,
    /// Of a cluster's node.
    stream_port: u16,
    directory: TempDir,
}

impl Server {
    /// `kind` is one that scripts/server knows. Nothing runs until `start`.
    pub fn new(kind: &'static str, settings: &str) -> Self {
        let directory = TempDir::new_in(variable("DEV_STATE")).unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
        let server = Self {
            port: free_port(),
            process: None,
            kind,
            other_port: free_port(),
            stream_port: free_port(),
            directory,
        };
        server.write("extra.conf", settings);
        server
    }

    pub async fn started(kind: &'static str, settings: &str) -> Self {
        let mut server = Self::new(kind, settings);
        server.start().await;
        server
    }

    /// A standby or a PgBouncer for the Postgres at this URL.
    pub async fn in_front_of(kind: &'static str, url: &str) -> Self {
        let mut server = Self::new(kind, "");
        server.other_port = port_of(url);
        server.start().await;
        server
    }

    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.path().join(name);
        std::fs::write(&path, contents).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        path
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn url(&self) -> String {
        match self.kind {
            "rabbitmq" => format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port),
            _ => format!("postgres://postgres@127.0.0.1:{}/postgres", self.port),
        }
    }

    pub fn stream_url(&self) -> String {
        format!("rabbitmq-stream://127.0.0.1:{}", self.stream_port)
    }

    pub fn spawn(&mut self) {
        let ports = [self.port, self.other_port].map(|port| port.to_string());
        self.process = Some(Process::spawn(Command::new(SCRIPT).arg(self.kind).arg(self.path()).args(ports)));
    }

    pub async fn start(&mut self) {
        self.spawn();
        self.ready().await;
    }

    pub async fn ready(&mut self) {
        eventually(&format!("{} is ready", self.kind), async || {
            // A crashed Postgres cannot start again until its old backends have noticed.
            if !self.process.as_mut().unwrap().is_running() {
                let ended = self.process.as_mut().unwrap().finish().await;
                assert!(self.kind == "postgres" && ended.stderr.contains("still in use"), "{ended:#?}");
                self.spawn();
            }
            match self.kind {
                "rabbitmq" | "pgbouncer" => TcpStream::connect(("127.0.0.1", self.port)).is_ok(),
                _ => PgConnection::connect(&self.url()).await.is_ok(),
            }
        })
        .await;
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// SIGKILL.
    pub fn crash(&mut self) {
        self.process = None;
    }

    pub async fn stop(&mut self) {
        self.process.take().unwrap().stop().await;
    }

    pub async fn control(&self, arguments: &[&str]) -> Finished {
        rabbitmqctl(self.path(), arguments).await
    }

    /// Cuts a standby off from its primary, once it has all that was written so far.
    pub async fn fall_behind(&self, primary: &World) {
        primary
            .number_becomes("SELECT count(*) FROM pg_stat_replication WHERE replay_lsn = pg_current_wal_lsn()", 1)
            .await;
        for sql in ["ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()"] {
            self.sql(sql).await;
        }
        primary.number_becomes("SELECT count(*) FROM pg_stat_replication", 0).await;
    }

    pub async fn promote(&mut self) {
        self.sql("SELECT pg_promote()").await;
        self.kind = "postgres";
    }

    async fn sql(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&mut PgConnection::connect(&self.url()).await.unwrap()).await.unwrap();
    }
}

pub(super) async fn rabbitmqctl(directory: &Path, arguments: &[&str]) -> Finished {
    Process::spawn(Command::new(SCRIPT).arg("rabbitmqctl").arg(directory).args(arguments)).finish().await.succeeded()
}

impl Drop for Server {
    fn drop(&mut self) {
        // Unlike SIGKILL, this lets Postgres take its backends and shared memory with it.
        if let Some(process) = self.process.as_mut().filter(|_| matches!(self.kind, "postgres" | "standby")) {
            if process.is_running() {
                process.signal(Signal::SIGQUIT);
            }
            while process.is_running() {
                std::thread::yield_now();
            }
        }
    }
}

pub async fn cluster() -> Vec<Server> {
    let mut nodes: Vec<_> = (0..3).map(|_| Server::new("rabbitmq", "")).collect();
    let settings = format!(
        "cluster_formation.peer_discovery_backend = classic_config\n\
         cluster_formation.classic_config.nodes.1 = rabbit{}@localhost\n",
        nodes[0].port
    );
    let streams = |node: &Server| {
        format!("stream.listeners.tcp.1 = 127.0.0.1:{}\nstream.advertised_host = 127.0.0.1\n", node.stream_port)
    };
    nodes[0].write("extra.conf", &streams(&nodes[0]));
    nodes[0].start().await;
    for node in &mut nodes[1..] {
        let itself = format!("cluster_formation.classic_config.nodes.2 = rabbit{}@localhost\n", node.port);
        node.write("extra.conf", &(streams(node) + &settings + &itself));
        node.start().await;
    }
    let status = nodes[0].control(&["cluster_status", "--formatter", "json"]).await.json();
    assert_eq!(status["running_nodes"].as_array().unwrap().len(), 3, "{status}");
    nodes
}
