//! Renews an OAuth 2 token on the open connection, since the broker stops honouring one that expires.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::connection::describe;
use crate::config;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
struct Claims {
    exp: f64,
}

pub async fn keep_fresh(connection: Arc<lapin::Connection>, broker: config::Broker, mut token: String) {
    loop {
        let fresh = next_token(&broker, token.clone()).await;
        match timeout(broker.timeout, connection.update_secret(fresh.as_str().into(), "renewed".into())).await {
            Ok(Ok(())) => token = fresh,
            Ok(Err(error)) => warn(&describe(&error)),
            Err(_) => warn("the broker did not answer"),
        }
    }
}

/// Never returns if the password is not a token. It asks whenever half of the time left has passed, as
/// a command or a file may go on giving the old token for a while.
pub async fn next_token(broker: &config::Broker, old: String) -> String {
    let mut has_warned = false;
    while let Some(left) = time_left(&old) {
        sleep((left / 2).max(SHORTEST_PAUSE)).await;
        match broker.endpoint.password().await {
            Ok(Some(token)) if token != old => return token,
            Err(error) if !std::mem::replace(&mut has_warned, true) => warn(&format!("{error:#}")),
            _ => {}
        }
    }
    std::future::pending().await
}

fn warn(error: &str) {
    tracing::warn!(error, "cannot renew the broker's token; the relay keeps trying");
}

fn time_left(token: &str) -> Option<Duration> {
    let claims: Claims = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Duration::try_from_secs_f64(
        (claims.exp - jiff::Timestamp::now().as_millisecond() as f64 / 1e3).clamp(0.0, 86_400.0),
    )
    .ok()
}
