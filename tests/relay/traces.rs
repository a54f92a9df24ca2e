//! Trace context and CloudEvents.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use serde_json::Value;

use crate::support::{Proxy, World, eventually};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

async fn insert_traced(world: &World, flags: &str) {
    let headers = format!(r#"{{"traceparent": "00-{TRACE}-{PARENT}-{flags}", "tracestate": "a=b"}}"#);
    world.sql(&format!("INSERT INTO outbox.messages (exchange, routing_key, headers, payload) VALUES ('events', 'ok', '{headers}', '1')")).await;
}

/// Answers one request with this status, and returns its head and its body.
fn collect(listener: &TcpListener, status: u16) -> (Vec<String>, Vec<u8>) {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let head: Vec<_> = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap()];
    stream.read_exact(&mut body).unwrap();
    write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
    (head, body)
}

#[tokio::test]
async fn trace_headers_arrive_untouched_and_a_sampled_trace_gets_a_publish_span() {
    let mut world = World::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    world.set("tracing.otlp_endpoint", format!("http://{}", listener.local_addr().unwrap()));
    let collector = std::thread::spawn(move || collect(&listener, 200));
    insert_traced(&world, "00").await;
    insert_traced(&world, "01").await;
    world.relay_all().await.succeeded();

    let headers = world.drain("inbox").await[1].properties.headers().clone().unwrap();
    let texts = ["traceparent", "tracestate"].map(|name| headers.inner()[name].as_long_string().unwrap().to_string());
    assert_eq!(texts, [format!("00-{TRACE}-{PARENT}-01"), "a=b".into()]);
    let (request, export) = collector.join().unwrap();
    let export: Value = serde_json::from_slice(&export).unwrap();
    assert_eq!(request[0], "POST /v1/traces HTTP/1.1");
    let [span] = &export["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap()[..] else {
        panic!("{export}")
    };
    assert_eq!([&span["traceId"], &span["parentSpanId"], &span["name"]], [TRACE, PARENT, "publish events"]);
}

#[tokio::test]
async fn the_standard_variables_turn_spans_on_and_a_busy_collector_is_asked_again() {
    let mut world = World::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    world.set("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    world.set("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf");
    world.set("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=key-secret").set("OTEL_SERVICE_NAME", "billing-relay");
    let collector = std::thread::spawn(move || [503, 200].map(|status| collect(&listener, status)));
    insert_traced(&world, "01").await;
    let relay = world.set("OTEL_BSP_SCHEDULE_DELAY", 50).set("log.level", "trace").relay();
    eventually("the collector is asked twice", async || collector.is_finished()).await;

    let [refused, (head, body)] = collector.join().unwrap();
    assert_eq!(refused.1, body);
    for line in ["x-api-key: key-secret", "content-type: application/x-protobuf"] {
        assert!(head.iter().any(|sent| sent == line), "{head:?}");
    }
    assert!(String::from_utf8_lossy(&body).contains("billing-relay"));
    assert!(!relay.log().contains("-secret"));
}

#[tokio::test]
async fn a_collector_that_hangs_delays_no_row() {
    let mut world = World::new().await;
    let silent = Proxy::to(&world.amqp_url);
    silent.freeze_all();
    let relay = world
        .set("OTEL_EXPORTER_OTLP_TIMEOUT", 1000)
        .set("tracing.otlp_endpoint", format!("http://127.0.0.1:{}", crate::support::port_of(&silent.url)))
        .relay();
    insert_traced(&world, "01").await;
    world.sql("INSERT INTO outbox.messages (exchange, routing_key, headers, payload) SELECT exchange, routing_key, headers, payload FROM outbox.messages, generate_series(1, 10000)").await;
    world.unpublished_becomes(0).await;
    relay.logs("cannot send spans").await;
    assert_eq!(relay.get("/readyz").await.0, 200);
}

#[tokio::test]
async fn cloudevents_attributes_are_added_only_when_asked_for() {
    let mut world = World::new().await;
    world.insert("ok", "", 1).await;
    world.relay_all().await.succeeded();
    world
        .sql(
            r#"INSERT INTO outbox.messages (routing_key, message_id, message_type, created_at, headers, payload)
                VALUES ('inbox', 'm', 'invoice.requested', '2027-01-01Z', '{"cloudEvents_subject": "s"}', '2')"#,
        )
        .await;
    world.set("cloudevents.source", "/shop").relay_all().await.succeeded();
    let attributes = |delivery: &lapin::message::Delivery| -> Vec<String> {
        let headers = delivery.properties.headers().clone().unwrap_or_default();
        let attribute = |(name, value): (&lapin::types::ShortString, &lapin::types::AMQPValue)| {
            Some(format!("{}={}", name.as_str().strip_prefix("cloudEvents_")?, value.as_long_string()?))
        };
        headers.inner().iter().filter_map(attribute).collect()
    };
    let deliveries = world.drain("inbox").await;
    assert!(attributes(&deliveries[0]).is_empty());
    assert_eq!(
        attributes(&deliveries[1]),
        ["id=m", "source=/shop", "specversion=1.0", "subject=s", "time=2027-01-01T00:00:00Z", "type=invoice.requested"]
    );
}
