//! A password from a setting, a file or a command. No error repeats any of a command's output.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{io::AsyncReadExt, sync::Mutex, time::timeout};

use super::tls::original_trust_variables;

const MAX_OUTPUT_BYTES: u64 = 64 << 10;
/// The relay's connections open together, and share one run of the command.
const SHARED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Password {
    Text(String),
    File(PathBuf),
    Command { words: Vec<String>, deadline: Duration, last: Arc<Mutex<Option<(Instant, String)>>> },
}

impl PartialEq for Password {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(one), Self::Text(other)) => one == other,
            (Self::File(one), Self::File(other)) => one == other,
            (Self::Command { words: one, .. }, Self::Command { words: other, .. }) => one == other,
            _ => false,
        }
    }
}

impl Password {
    pub async fn fetch(&self, section: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => read_secret(path),
            Self::Command { words, deadline, last } => {
                let fetching = async {
                    let mut last = last.lock().await;
                    match &*last {
                        Some((at, password)) if at.elapsed() < SHARED_FOR => Ok(password.clone()),
                        _ => run(words).await.inspect(|password| *last = Some((Instant::now(), password.clone()))),
                    }
                };
                let fetched = timeout(*deadline, fetching).await;
                let fetched =
                    fetched.unwrap_or_else(|_| Err(anyhow!("it did not end within {section}.timeout, {deadline:?}")));
                fetched.with_context(|| format!("{section}.password_command failed"))
            }
        }
    }
}

pub fn read_secret(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(trimmed(&text))
}

fn trimmed(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()
}

async fn run(words: &[String]) -> Result<String> {
    let mut command = tokio::process::Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    for (name, value) in original_trust_variables() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let mut child = command.spawn().with_context(|| format!("cannot start {}", words[0]))?;
    let mut output = String::new();
    let mut stdout = child.stdout.take().expect("it is piped").take(MAX_OUTPUT_BYTES + 1);
    stdout.read_to_string(&mut output).await.context("its output is not text")?;
    ensure!(output.len() as u64 <= MAX_OUTPUT_BYTES, "it printed more than {MAX_OUTPUT_BYTES} bytes");
    let status = child.wait().await?;
    ensure!(status.success(), "it ended with {status}; run it by hand to see why, as its output is never logged");
    let password = trimmed(&output);
    ensure!(!password.is_empty() && !password.contains('\n'), "it must print one line, with only the password");
    Ok(password)
}
