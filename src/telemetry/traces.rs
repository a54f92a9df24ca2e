//! A publish span in the trace of each row that has a `traceparent`, sent as OTLP over HTTP.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};
use opentelemetry::{
    KeyValue,
    propagation::TextMapPropagator,
    trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};
use serde::Deserialize;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::Telemetry;
use crate::{
    config::{self, system_roots},
    message::{Failure, Row, clipped},
};

const FLUSH_DEADLINE: Duration = Duration::from_millis(900);

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

#[derive(Deserialize)]
struct TraceHeaders {
    traceparent: String,
    tracestate: Option<String>,
}

impl Traces {
    /// Whatever the settings leave open, the crates take from the `OTEL_*` variables.
    pub fn start(tracing: &config::Tracing, telemetry: Arc<Telemetry>) -> Result<Self> {
        let roots = system_roots().iter().map(|root| Certificate::from_der(root).to_owned());
        let tls = TlsConfig::builder().root_certs(RootCerts::from(roots));
        #[allow(deprecated, reason = "sqlx uses ring too")]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into()).build();
        let agent = ureq::config::Config::builder().timeout_global(Some(tracing.timeout)).http_status_as_error(false);
        let collector = Collector { agent: agent.max_redirects(0).tls_config(tls).build().into(), telemetry };
        let mut exporter = SpanExporter::builder().with_http().with_http_client(collector);
        if let Some(endpoint) = &tracing.otlp_endpoint {
            let base = endpoint.as_str().trim_end_matches('/').trim_end_matches("/v1/traces");
            exporter = exporter.with_endpoint(format!("{base}/v1/traces"));
        }
        // The crate's error can quote the endpoint, with a password in it.
        let exporter = exporter
            .build()
            .map_err(|_| anyhow!("an OTEL_EXPORTER_OTLP_* variable has a value that cannot be used"))?;
        let resource = tracing
            .service_name
            .iter()
            .fold(Resource::builder(), |resource, name| resource.with_service_name(name.clone()));
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
        Ok(Self { tracer: provider.tracer("outbox-relay"), provider })
    }

    /// The span is dropped if the collector is behind: tracing never slows delivery.
    pub fn record(&self, row: &Row, took: Duration, failure: Option<&Failure>) {
        let message = &row.message;
        let Some(headers) = message.headers.as_deref().and_then(|json| serde_json::from_str::<TraceHeaders>(json).ok())
        else {
            return;
        };
        let state = clipped(&headers.tracestate.unwrap_or_default(), 512);
        let carrier =
            HashMap::from([("traceparent".to_owned(), headers.traceparent), ("tracestate".to_owned(), state)]);
        let parent = TraceContextPropagator::new().extract(&carrier);
        if !parent.span().span_context().is_valid() {
            return;
        }
        let destination = if message.exchange.is_empty() { "amq.default" } else { &message.exchange };
        let attributes = [
            ("messaging.system", "rabbitmq"),
            ("messaging.operation.name", "publish"),
            ("messaging.operation.type", "send"),
            ("messaging.destination.name", destination),
            ("messaging.rabbitmq.destination.routing_key", &message.routing_key),
            ("messaging.message.id", &message.message_id),
        ];
        let mut span = (self.tracer.span_builder(format!("publish {}", clipped(destination, 255))))
            .with_kind(SpanKind::Producer)
            .with_start_time(SystemTime::now() - took)
            .with_attributes(attributes.map(|(key, value)| KeyValue::new(key, clipped(value, 255))))
            .start_with_context(&self.tracer, &parent);
        span.set_status(failure.map_or(Status::Unset, |failure| Status::error(failure.reason.name())));
    }

    pub async fn flush(self) {
        let _ = tokio::task::spawn_blocking(move || self.provider.shutdown_with_timeout(FLUSH_DEADLINE)).await;
    }
}

/// It blocks, on the exporter's own thread.
struct Collector {
    agent: ureq::Agent,
    telemetry: Arc<Telemetry>,
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Collector")
    }
}

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let sent = self.agent.run(request.map(|body| body.to_vec()));
        let problem = match &sent {
            Ok(response) => (!response.status().is_success()).then(|| format!("it answered {}", response.status())),
            Err(error) => Some(error.to_string()),
        };
        self.telemetry.traced(problem.map(|problem| format!("cannot send spans to the collector: {problem}")));
        Ok(sent?.map(|_| Bytes::new()))
    }
}
