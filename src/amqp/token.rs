//! Renews an OAuth 2 token on the open connection, since the broker stops honouring one that expires.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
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

/// Ends at once if the password is not a token. It asks whenever half of the time left has passed, as
/// a command or a file may go on giving the old token for a while.
pub async fn keep_fresh(connection: Arc<lapin::Connection>, broker: config::Broker, mut token: String) {
    let mut has_warned = false;
    while let Some(left) = time_left(&token) {
        sleep((left / 2).max(SHORTEST_PAUSE)).await;
        match renew(&connection, &broker, &token).await {
            Ok(Some(fresh)) => (token, has_warned) = (fresh, false),
            Ok(None) => {}
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(error = format!("{error:#}"), "cannot renew the broker's token; the relay keeps trying");
            }
            Err(_) => {}
        }
    }
}

async fn renew(connection: &lapin::Connection, broker: &config::Broker, old: &str) -> Result<Option<String>> {
    let Some(token) = broker.endpoint.password().await?.filter(|token| token != old) else { return Ok(None) };
    let updated = timeout(broker.timeout, connection.update_secret(token.as_str().into(), "renewed".into())).await;
    updated.map_err(|_| anyhow!("the broker did not answer"))?.map_err(|error| anyhow!(describe(&error)))?;
    Ok(Some(token))
}

fn time_left(token: &str) -> Option<Duration> {
    let claims: Claims = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Duration::try_from_secs_f64(
        (claims.exp - jiff::Timestamp::now().as_millisecond() as f64 / 1e3).clamp(0.0, 86_400.0),
    )
    .ok()
}
