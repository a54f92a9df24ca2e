//! The alerts and the dashboard, against a real Prometheus.

use std::{collections::BTreeSet, path::Path, process::Command};

use serde_json::Value;

use crate::support::{Process, Server, World, eventually, free_port, http_get, port_of, variable};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ALERTS: &str = include_str!("../../deploy/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../deploy/grafana/dashboard.json");

#[tokio::test]
async fn the_alerts_pass_their_unit_tests_and_each_has_a_runbook_entry() {
    let mut promtool = Command::new("promtool");
    Process::spawn(promtool.args(["test", "rules", "deploy/prometheus/alerts_test.yml"])).finish().await.succeeded();

    let headings = include_str!("../../docs/runbook.md").lines().filter_map(|line| line.strip_prefix("## "));
    let anchors: Vec<_> = headings.map(|heading| heading.to_lowercase().replace(' ', "-")).collect();
    let links: Vec<_> = ALERTS.lines().filter_map(|line| line.split_once("docs/runbook.md#")).collect();
    assert_eq!(links.len(), ALERTS.matches("- alert:").count());
    assert!(links.iter().all(|(_, anchor)| anchors.iter().any(|known| known == anchor)), "{links:?}");
}

/// The words that look like metrics, in the rules, the dashboard and the docs.
fn named_metrics() -> BTreeSet<String> {
    const NOT_METRICS: [&str; 11] = [
        "outbox_acme",
        "outbox_",
        "outbox_relay",
        "outbox_inbox",
        "outbox_operator",
        "outbox_messages",
        "outbox_position",
        "outbox_wake_relay",
        "outbox_note_change",
        "rabbitmq_prometheus",
        "rabbitmq_stream",
    ];
    let docs = std::fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.chain([Path::new(ROOT).join("README.md")]).filter(|path| path.extension().unwrap() == "md");
    let text = docs.map(|path| std::fs::read_to_string(path).unwrap()).collect::<String>() + ALERTS + DASHBOARD;
    let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let is_metric =
        |word: &&str| (word.starts_with("outbox_") || word.starts_with("rabbitmq_")) && !NOT_METRICS.contains(word);
    words.filter(is_metric).map(str::to_owned).collect()
}

#[tokio::test]
async fn prometheus_scrapes_every_metric_that_is_named_and_each_panel_has_data() {
    let (broker_port, port) = (free_port(), free_port());
    let settings = format!(
        "prometheus.tcp.ip = 127.0.0.1\nprometheus.tcp.port = {broker_port}\ncollect_statistics_interval = 500\n"
    );
    let broker = Server::started("rabbitmq", &settings).await;
    let mut world = World::on(&variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    let _consumer =
        world.channel.basic_consume("inbox".into(), "".into(), Default::default(), Default::default()).await;
    world.command(&["pause", "--exchange", "idle"]).await.succeeded();
    world.queue("taken", "quorum", &[]).await;
    let relay = world.set("inbox.queues", "taken").relay();
    world.add_tenants(0..1).await;
    world.set("inbox.queues", "").set("database.schema", "outbox_*");
    let of_many = world.set("brokers.other.url", broker.url()).set("brokers.other.exchanges", "other").relay();
    let [lone, many] = [relay.http_url().await, of_many.http_url().await].map(|url| port_of(&url));
    let scraping = include_str!("../../deploy/prometheus/prometheus.yml")
        .replace("relay:9464", &format!("127.0.0.1:{lone}\", \"127.0.0.1:{many}"))
        .replace("rabbitmq:15692", &format!("127.0.0.1:{broker_port}"))
        .replace("15s", "1s");
    world.file("alerts.yml", ALERTS);
    let _prometheus = Process::spawn(Command::new("prometheus").current_dir(&world.directory).args([
        format!("--config.file={}", world.file("prometheus.yml", scraping)),
        format!("--web.listen-address=127.0.0.1:{port}"),
        "--storage.tsdb.path=data".into(),
    ]));

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let expression = |target: &Value| {
        target["expr"].as_str().unwrap().replace("$__rate_interval", "1m").replace("$job", ".*").replace("$queue", ".*")
    };
    for query in targets.map(expression).chain(named_metrics()) {
        let url =
            url::Url::parse_with_params(&format!("http://127.0.0.1:{port}/api/v1/query"), [("query", &query)]).unwrap();
        eventually(&format!("{query} has a value"), async || {
            world.insert("ok", "", 1).await;
            http_get(url.to_string())
                .await
                .is_some_and(|(_, answer)| answer.contains("\"value\":[") && !answer.contains("NaN"))
        })
        .await;
    }
}
