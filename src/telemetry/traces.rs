//! A publish span in the trace of each row that has a sampled `traceparent`, sent as OTLP/HTTP JSON.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use http_body_util::Full;
use hyper::{Request, body::Bytes};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};

use super::{Job, Telemetry};
use crate::{
    config::{self, TlsFiles},
    message::{Failure, Row, clipped},
};

const QUEUED_SPANS: usize = 4096;
const BATCH_SPANS: usize = 512;
const BATCH_PAUSE: Duration = Duration::from_millis(100);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const KIND_PRODUCER: u8 = 4;
const STATUS_ERROR: u8 = 2;

pub struct Traces {
    spans: mpsc::Sender<String>,
    exporter: JoinHandle<()>,
}

#[derive(Deserialize)]
struct TraceContext {
    traceparent: String,
    tracestate: Option<String>,
}

impl Traces {
    pub fn start(tracing: &config::Tracing, telemetry: Arc<Telemetry>) -> Result<Self> {
        let tls = TlsFiles::default().client_config()?;
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
        let client = Client::builder(TokioExecutor::new()).build(connector);
        let base = tracing.otlp_endpoint.as_str().trim_end_matches('/').trim_end_matches("/v1/traces");
        let url = format!("{base}/v1/traces");
        let resource = json!({ "attributes": [attribute("service.name", &tracing.service_name)] });

        let (spans, mut queue) = mpsc::channel::<String>(QUEUED_SPANS);
        let exporter = tokio::spawn(async move {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, BATCH_SPANS).await > 0 {
                let scope = format!(r#"{{"scope":{{"name":"outbox-relay"}},"spans":[{}]}}"#, batch.join(","));
                let body = format!(r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{scope}]}}]}}"#);
                let export = async {
                    let request = Request::post(&url).header("content-type", "application/json");
                    let sending = client.request(request.body(Full::new(Bytes::from(body)))?);
                    let status = timeout(EXPORT_TIMEOUT, sending).await??.status();
                    ensure!(status.is_success(), "it answered {status}");
                    Ok(())
                };
                match export.await.context("cannot send spans to tracing.otlp_endpoint") {
                    Ok(()) => telemetry.working(Job::Tracing),
                    Err(error) => telemetry.failing(Job::Tracing, &error),
                }
                if batch.len() < BATCH_SPANS {
                    tokio::time::sleep(BATCH_PAUSE).await;
                }
                batch.clear();
            }
        });
        Ok(Self { spans, exporter })
    }

    /// Drops the span if the collector is behind: tracing never slows delivery.
    pub fn record(&self, row: &Row, took: Duration, failure: Option<&Failure>) {
        if let Ok(permit) = self.spans.try_reserve()
            && let Some(span) = span(row, took, failure)
        {
            permit.send(span.to_string());
        }
    }

    pub async fn flush(self) {
        drop(self.spans);
        let _ = self.exporter.await;
    }
}

fn span(row: &Row, took: Duration, failure: Option<&Failure>) -> Option<Value> {
    let message = &row.message;
    let context: TraceContext = serde_json::from_str(message.headers.as_deref()?).ok()?;
    let [_version, trace_id, parent_id, flags] = context.traceparent.split('-').take(4).collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_id = |text: &str, digits| text.len() == digits && u128::from_str_radix(text, 16).is_ok_and(|id| id != 0);
    if !is_id(trace_id, 32) || !is_id(parent_id, 16) || u8::from_str_radix(flags, 16).ok()? & 1 == 0 {
        return None;
    }
    let end = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
    let destination = if message.exchange.is_empty() { "amq.default".into() } else { clipped(&message.exchange, 255) };
    Some(json!({
        "traceId": trace_id,
        "parentSpanId": parent_id,
        "spanId": format!("{:016x}", fastrand::u64(1..)),
        "traceState": clipped(&context.tracestate.unwrap_or_default(), 512),
        "name": format!("publish {destination}"),
        "kind": KIND_PRODUCER,
        "startTimeUnixNano": end.saturating_sub(took).as_nanos().to_string(),
        "endTimeUnixNano": end.as_nanos().to_string(),
        "attributes": [
            attribute("messaging.system", "rabbitmq"),
            attribute("messaging.operation.name", "publish"),
            attribute("messaging.operation.type", "send"),
            attribute("messaging.destination.name", &destination),
            attribute("messaging.rabbitmq.destination.routing_key", &message.routing_key),
            attribute("messaging.message.id", &message.message_id),
        ],
        "status": failure.map_or(json!({}), |failure| json!({ "code": STATUS_ERROR, "message": failure.reason.name() })),
    }))
}

fn attribute(key: &str, value: &str) -> Value {
    json!({ "key": key, "value": { "stringValue": clipped(value, 255) } })
}
