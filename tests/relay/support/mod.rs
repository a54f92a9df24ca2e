//! Real servers, real relay processes, and the means to break both. The benchmarks share this.

pub mod chaos;
mod process;
mod proxy;
mod scripted;
mod servers;
mod tenants;
pub mod wire;
mod world;

use std::time::{Duration, Instant};

pub use self::{
    process::{Finished, Process, cpu_seconds, http_get},
    proxy::Proxy,
    scripted::{Peer, Publish, ScriptedBroker},
    servers::{Server, cluster, free_port, variable},
    world::{Connects, World, numbers},
};

pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until the condition holds, and returns how long that took.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Duration {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250))).await;
    }
    started.elapsed()
}

/// The URL with another port.
pub fn at_port(url: &str, port: u16) -> String {
    let mut url = url::Url::parse(url).unwrap();
    url.set_port(Some(port)).unwrap();
    url.into()
}

pub fn port_of(url: &str) -> u16 {
    url::Url::parse(url).unwrap().port().unwrap()
}

/// For the rows of `World::insert_many(1, last, keys)`: all arrived, each key's in order.
#[track_caller]
pub fn assert_first_deliveries_in_order(received: &[i64], last: i64, keys: i64) {
    let mut seen = std::collections::HashSet::new();
    for &number in received {
        assert!(number <= keys || seen.contains(&(number - keys)), "{number} overtook {}", number - keys);
        seen.insert(number);
    }
    assert_eq!(seen.len() as i64, last);
}

/// The code blocks in this language on a page of docs/.
pub fn snippets(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}
