//! Settings as people write them, and secrets that stay secret.

use std::{collections::HashMap, path::Path, time::Duration};

use outbox_relay::config::{BrokerNode, Needs, Settings};

use crate::support::{Proxy, World};

fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Settings, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let urls = [("DATABASE_URL", "postgres://db/app"), ("AMQP_URL", "amqp://mq")];
    let environment = urls.iter().chain(variables).map(|(name, value)| (name.to_string(), value.to_string()));
    Settings::load(Some(path.path()), environment.collect(), Needs::Both)
        .map(|mut all| all.remove(0))
        .map_err(|error| error.to_string())
}

fn node(variables: &[(&str, &str)]) -> BrokerNode {
    BrokerNode::all(&load("", variables).unwrap().main_broker().endpoint).unwrap().remove(0)
}

#[test]
fn the_example_file_loads_and_so_does_every_setting_that_it_comments_out() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/outbox-relay.toml");
    let settings = Settings::load(Some(&path), HashMap::new(), Needs::Nothing).unwrap().remove(0);
    assert_eq!((settings.relay.max_unconfirmed, settings.retry.max_attempts), (1024, 100));

    let text = std::fs::read_to_string(path).unwrap();
    let is_setting = |line: &&str| line.starts_with("#") && !line.starts_with("# ") && !line.contains("_file");
    let uncommented: Vec<_> = text.lines().map(|line| if is_setting(&line) { &line[1..] } else { line }).collect();
    assert_eq!(load(uncommented.join("\n"), &[]).unwrap().main_broker().topology.queues.len(), 1);
}

#[test]
fn each_layer_overrides_the_one_below() {
    let file = "[database]\nurl = 'postgres://file/app'\n[relay]\npartitions = 2\nmax_unconfirmed = 5";
    let host = |settings: &Settings| settings.database.target().unwrap().hosts.remove(0).name;
    let settings = load(file, &[("OUTBOX__RELAY__PARTITIONS", "3")]).unwrap();
    assert_eq!((&*host(&settings), settings.relay.partitions, settings.relay.max_unconfirmed), ("db", 3, 5));
    assert_eq!(host(&load(file, &[("OUTBOX__DATABASE__URL", "postgres://top/app")]).unwrap()), "top");
    assert_eq!(host(&load(file, &[("DATABASE_URL", "")]).unwrap()), "file");
}

#[test]
fn a_file_saved_on_windows_with_capitals_in_its_values_works() {
    let file = "\u{feff}[relay]\r\nordering = \"PIPELINED\"\r\nmax_unconfirmed_bytes = \"2 mib\"\r\n[retry]\r\nmax_backoff = \"5M\"\r\n";
    let Settings { relay, retry, .. } = load(file, &[]).unwrap();
    assert_eq!(
        (relay.pipelined, relay.max_unconfirmed_bytes, retry.max_backoff),
        (true, 2 << 20, Duration::from_secs(300))
    );
    assert!(load(b"\xff\xfe[\0r\0", &[]).err().unwrap().contains("UTF-8"));
}

#[test]
fn all_errors_come_together_and_a_mistyped_key_gets_the_nearest_name() {
    let file = "[relay]\nmax_unconfirmd = 5\npartitions = 0\n[retry]\ninitial_backoff = 5\n[log]\nformat = 'xml'";
    let error = load(file, &[("OUTBOX__RETAIN__KEEP", "1d"), ("AMQP_URL", "http://mq")]).err().unwrap();
    for part in [
        "6 problems",
        "did you mean relay.max_unconfirmed?",
        "from 1 to 64",
        "with its unit",
        "auto, text, json",
        "(from OUTBOX__RETAIN__KEEP): no such setting; did you mean retention.keep?",
        "amqp://",
    ] {
        assert!(error.contains(part), "no {part:?} in {error}");
    }
}

#[test]
fn variables_that_kubernetes_sets_are_not_settings() {
    assert!(load("", &[("OUTBOX_PORT", "tcp://10.0.0.1:9464"), ("OUTBOX_RELAY_SERVICE_HOST", "10.0.0.1")]).is_ok());
}

#[test]
fn a_broker_url_without_a_vhost_means_the_default_one() {
    for (ending, vhost) in [("", "/"), ("/", "/"), ("/%2f", "/"), ("/name", "name")] {
        assert_eq!(node(&[("AMQP_URL", &format!("amqp://mq{ending}"))]).vhost, vhost);
    }
}

#[test]
fn a_variable_with_an_underscore_too_few_is_refused_with_the_right_name() {
    for name in ["OUTBOX_RELAY__PARTITIONS", "OUTBOX_RELAY_PARTITIONS"] {
        assert!(load("", &[(name, "2")]).err().unwrap().contains("did you mean OUTBOX__RELAY__PARTITIONS?"));
    }
}

#[test]
fn the_nodes_of_a_broker_share_one_vhost() {
    assert!(load("", &[("AMQP_URL", "amqp://a/shop,amqp://b/other")]).err().unwrap().contains("different vhosts"));
    assert!(load("", &[("AMQP_URL", "amqp://a,amqp://b/%2f")]).is_ok());
}

#[tokio::test]
async fn passwords_are_taken_exactly() {
    for password in ["012345", "true", " a,b "] {
        let endpoint = load("", &[("OUTBOX__BROKER__PASSWORD", password)]).unwrap().brokers.remove(0).endpoint;
        assert_eq!(endpoint.password().await.unwrap().unwrap(), password);
    }
    assert_eq!(node(&[("AMQP_URL", "amqp://u:a%2F%3F%23%40%25,b@mq")]).password, "a/?#@%,b");
}

#[test]
fn an_error_about_a_password_gives_a_hint_and_no_part_of_it() {
    for password in ["hun/ter2", "hun?ter2", "hun#ter2", "123/ter2", "123?ter2", "h@un/ter2"] {
        for (variable, scheme) in [("DATABASE_URL", "postgres"), ("AMQP_URL", "amqp")] {
            let error = load("", &[(variable, &format!("{scheme}://user:{password}@host/x"))]).err().unwrap();
            assert!(
                error.contains("%2F") && !["hun", "ter2", "123"].iter().any(|part| error.contains(part)),
                "{error}"
            );
        }
    }
    for line in [
        "password = \"hunter2",
        "password = hunter2",
        "password = \"hun\\qter2\"",
        "pasword = 'hunter2'",
        "url = ['x', ['hunter2']]",
    ] {
        let error = load(format!("[broker]\n{line}\n"), &[("AMQP_URL", "")]).err().unwrap();
        assert!(!error.contains("hun") && !error.contains("ter2"), "{error}");
    }
}

#[tokio::test]
async fn a_rotated_secret_file_is_read_again_and_nothing_secret_reaches_any_output() {
    let mut world = World::new().await;
    let proxy = Proxy::to(&world.write_only_account(".*", "first-secret").await.replace(":first-secret", ""));
    let file = world.file("password", "first-secret\n");
    let database = world.database_url.replace("postgres@", "postgres:db-secret@") + "?password=db&tail-secret=x";
    world.set("AMQP_URL", &proxy.url).set("broker.password_file", file).set("DATABASE_URL", database);
    let relay = world.set("log.level", "trace").relay().active().await;

    world.write_only_account(".*", "second-secret").await;
    proxy.cut();
    relay.logs("Check the user and password").await;
    world.file("password", "second-secret\r\n");
    world
        .sql(
            r#"INSERT INTO outbox.messages (exchange, routing_key, ordering_key, headers, payload)
               SELECT 'events', k, k || '-secret', h::jsonb, '"body-secret"'
               FROM (VALUES ('ok', '{"h":"h-secret"}'), ('unbound', '{"h":"h-secret"}'), ('bad', '["h-secret"]')) v(k, h)"#,
        )
        .await;
    relay.metric_becomes("outbox_published_total", 1.0).await;
    relay.metric_becomes("outbox_messages{state=\"dead\"}", 1.0).await;
    let doctor = world.command(&["doctor"]).await;
    for output in
        [relay.log(), relay.get("/metrics").await.1, relay.get("/status.json").await.1, doctor.stdout, doctor.stderr]
    {
        assert!(!output.contains("-secret") && !output.contains("tailsecret"), "{output}");
    }
}

#[tokio::test]
async fn exit_codes_tell_bad_settings_from_failures() {
    let mut world = World::bare().await;
    world.command(&["run"]).await.failed_with(1, "run `outbox-relay migrate`");
    world.command(&["walk"]).await.failed_with(2, "Usage");
    world.command(&["run", "--config", "absent.toml"]).await.failed_with(2, "absent.toml");
    world.set("AMQP_URL", "").command(&["run"]).await.failed_with(2, "AMQP_URL");
}

#[test]
fn brokers_whose_patterns_overlap_are_refused_and_none_gets_the_main_ones_password() {
    let two = |first: &str, second: &str| {
        let section = |name, pattern| format!("[brokers.{name}]\nurl = 'amqp://{name}'\nexchanges = ['{pattern}']\n");
        load(section("one", first) + &section("two", second), &[("OUTBOX__BROKER__PASSWORD", "secret")])
    };
    for (first, second) in [("partner.*", "*.orders"), ("partner.*", "partner.eu"), ("same", "same")] {
        let error = two(first, second).err().unwrap();
        assert!(error.contains(&format!("{second:?} overlaps {first:?} of brokers.one")), "{error}");
    }
    assert!(two("partner.#", "other").err().unwrap().contains("# is no wildcard"));

    let settings = two("partner.*", "amq.default").unwrap();
    assert_eq!(["partner.eu", "", "partners"].map(|exchange| settings.broker_of(exchange)), [1, 2, 0]);
    let password = futures_util::FutureExt::now_or_never(settings.brokers[1].endpoint.password());
    assert_eq!(password.unwrap().unwrap(), None);
}

#[test]
fn outboxes_that_would_share_a_schema_a_table_or_a_queue_are_refused() {
    for (toml, problem) in [
        ("[outboxes.a]\n[outboxes.b]", "outboxes.b: it has a schema of outboxes.a"),
        ("[outboxes]\na.database.schema = 'o_*'\nb.database.schema = '*_eu'", "it has a schema of"),
        ("inbox.queues = ['q']\n[outboxes.a]\n[outboxes.b]\ndatabase.schema = 'b'", "it would share a queue"),
        ("inbox.queues = ['q']\ndatabase.schema = 'o_*'", "each schema of the pattern would take a part"),
        ("table.preset = 'debezium'\ndatabase.schema = 'o_*'", "needs a table of its own"),
        ("database.schema = 'o_*_*'", "at most one *"),
        ("[outboxes.a]\nhttp.listen = '127.0.0.1:1'", "outboxes.a.http: this is for the whole process"),
        ("[outboxes.a]\nrelay.partitons = 2", "under outboxes.a): no such setting; did you mean relay.partitions?"),
    ] {
        let error = load(toml, &[]).err().unwrap_or_default();
        assert!(error.contains(problem), "{toml}: {error}");
    }
    let settings =
        load("[outboxes.a]\ndatabase.schema = 'o_*'\n[outboxes.big]\ndatabase.schema = 'o_big'", &[]).unwrap();
    assert_eq!(["o_big", "o_x"].map(|schema| Some(settings.of_schema(schema)?.name)), [None, Some("a/o_x".into())]);
}

#[test]
fn the_manuals_settings_for_several_brokers_and_outboxes_mean_what_it_says() {
    let [brokers, named, pattern] = crate::support::snippets("many-outboxes", "toml").try_into().unwrap();
    assert_eq!(load(brokers, &[]).unwrap().broker_of("partner.orders"), 1);
    let eu = load(named, &[]).unwrap();
    assert_eq!((eu.label(), &*eu.database.target().unwrap().hosts[0].name), ("eu", "eu"));
    assert_eq!(load(pattern, &[]).unwrap().of_schema("outbox_acme").unwrap().label(), "outbox_acme");
}

#[test]
fn more_outboxes_with_streams_than_a_stream_remembers_are_refused() {
    let named = |count| (0..count).map(|n| format!("[outboxes.o{n}]\ndatabase.schema = 'o{n}'\n")).collect::<String>();
    assert!(load(named(100), &[("OUTBOX__STREAMS__NAMES", "events")]).is_ok());
    assert!(load(named(101), &[("OUTBOX__STREAMS__NAMES", "events")]).err().unwrap().contains("at most 100 outboxes"));
}
