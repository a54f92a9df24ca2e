//! The probes, the metrics and the status page, all from memory and on a thread of their own.

mod problems;
mod status;

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http_body_util::{Empty, Full};
use hyper::{Method, Request, Response, StatusCode, Uri, body::Bytes, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::telemetry::Telemetry;

/// Past this the oldest connection is dropped, so idle clients cannot lock a probe out.
const MAX_CONNECTIONS: usize = 128;
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";
const CONTENT_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";

/// Returns the address that it listens on.
pub fn serve(address: SocketAddr, name: String, telemetry: Arc<Telemetry>) -> Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; set http.listen to a free address"))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(accept(listener, name.into(), telemetry)))?;
    Ok(address)
}

pub async fn probe(address: SocketAddr, path: &str) -> Result<StatusCode> {
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let request = Request::get(path).header("host", address.to_string()).body(Empty::<Bytes>::new())?;
    Ok(sender.send_request(request).await?.status())
}

async fn accept(listener: TcpListener, name: Arc<str>, telemetry: Arc<Telemetry>) {
    let mut connections: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        let (name, telemetry) = (name.clone(), telemetry.clone());
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(respond(request.method(), request.uri(), &name, &telemetry)))
        });
        let serving = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(32 << 10)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(REQUEST_DEADLINE, serving)));
    }
}

fn respond(method: &Method, uri: &Uri, name: &str, telemetry: &Telemetry) -> Response<Full<Bytes>> {
    let verdict = |is_well, problem: &'static str| match is_well {
        true => (StatusCode::OK, TEXT, Bytes::from("ok\n")),
        false => (StatusCode::SERVICE_UNAVAILABLE, TEXT, problem.into()),
    };
    let (status, content_type, body) = match uri.path() {
        _ if method != Method::GET && method != Method::HEAD => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into())
        }
        "/healthz" => verdict(telemetry.is_alive(), "the main loop is stuck\n"),
        "/readyz" => verdict(telemetry.board().is_ready(), "rows cannot be published; see /\n"),
        "/metrics" => (StatusCode::OK, prometheus::TEXT_FORMAT, telemetry.metrics_text().into()),
        "/" => (StatusCode::OK, "text/html; charset=utf-8", include_str!("page.html").into()),
        "/page.css" => (StatusCode::OK, "text/css", include_str!("page.css").into()),
        "/page.js" => (StatusCode::OK, "text/javascript; charset=utf-8", include_str!("page.js").into()),
        "/status.json" => {
            let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            let outbox = query.find(|(name, _)| name == "outbox").unwrap_or_default().1;
            match status::report(name, telemetry, &outbox) {
                Some(report) => (StatusCode::OK, "application/json", report.to_string().into()),
                None => (StatusCode::NOT_FOUND, TEXT, "no such outbox\n".into()),
            }
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "not found\n".into()),
    };
    Response::builder()
        .status(status)
        .header("content-type", content_type)
        .header("cache-control", "no-store")
        .header("content-security-policy", CONTENT_POLICY)
        .header("x-content-type-options", "nosniff")
        .body(Full::new(body))
        .expect("the headers are valid")
}
