//! A child process that is ended when it is dropped, and what a relay tells over HTTP.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::NamedTempFile;

use super::eventually;

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn failed_with(self, code: i32, text: &str) -> Self {
        assert!(
            self.code == Some(code) && (self.stderr.contains(text) || self.stdout.contains(text)),
            "no {text:?} in {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_logging_to(command, None)
    }

    pub fn spawn_logging_to(command: &mut Command, log: Option<Stdio>) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(log.unwrap_or_else(|| stderr.reopen().unwrap().into()));
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn finish(&mut self) -> Finished {
        eventually("the process ends", async || !self.is_running()).await;
        Finished { code: self.child.wait().unwrap().code(), stdout: self.stdout(), stderr: self.log() }
    }

    pub async fn stop(&mut self) -> Finished {
        self.signal(Signal::SIGTERM);
        self.finish().await
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), async || self.log().contains(text)).await;
    }

    pub async fn http_url(&self) -> String {
        self.logs("\"http\":\"").await;
        self.log().split("\"http\":\"").nth(1).unwrap().split('"').next().unwrap().to_owned()
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(format!("{}{path}", self.http_url().await)).await.expect("the relay answers")
    }

    /// NaN if there is no such series.
    pub async fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.get("/metrics").await;
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()).unwrap_or(f64::NAN)
    }

    pub async fn failures(&self, reason: &str) -> f64 {
        self.metric(&format!("outbox_publish_failures_total{{reason=\"{reason}\"}}")).await
    }

    pub async fn metric_becomes(&self, series: &str, value: f64) -> Duration {
        eventually(&format!("{series} is {value}"), async || self.metric(series).await == value).await
    }

    pub async fn metric_reaches(&self, series: &str, value: f64) -> Duration {
        eventually(&format!("{series} reaches {value}"), async || self.metric(series).await >= value).await
    }

    /// Returns once the relay has both links and a partition.
    pub async fn active(self) -> Self {
        self.metric_reaches("outbox_partitions_owned", 1.0).await;
        self.metric_becomes("outbox_broker_up", 1.0).await;
        self
    }

    /// Polls follow any activity at doubling intervals. After this, the next is over a second away.
    pub async fn polls_die_down(&self) {
        let uptime = async || {
            let status: serde_json::Value = serde_json::from_str(&self.get("/status.json").await.1).unwrap();
            status["history"]
                .as_array()
                .unwrap()
                .last()
                .map_or(0.0, |sample| sample["uptime_seconds"].as_f64().unwrap())
        };
        let since = uptime().await;
        eventually("it has been idle for five seconds", async || uptime().await > since + 5.5).await;
    }

    /// A figure from /proc/PID/status, such as `Threads` or `VmHWM`.
    pub fn status(&self, name: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)?[1..].split_whitespace().next()?.parse().ok()).unwrap()
    }

    pub fn peak_megabytes(&self) -> f64 {
        self.status("VmHWM") / 1024.0
    }

    pub fn open_files(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the end of the log of process {}:\n{}",
                self.pid(),
                &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]
            );
        }
    }
}

/// The time that a process's live threads have run, or 0 if it is gone.
pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let statistics = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    statistics.filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9
}

pub async fn http_get(url: String) -> Option<(u16, String)> {
    let get = move || {
        let mut response = ureq::get(url).config().proxy(None).http_status_as_error(false).build().call().ok()?;
        Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
    };
    tokio::task::spawn_blocking(get).await.unwrap()
}
