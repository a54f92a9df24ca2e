use std::{
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::time::timeout;

use super::output::{self, Format};
use crate::{config::Settings, http};

const DEADLINE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// Ask whether both links are up (/readyz), not only whether the relay is alive (/healthz)
    #[arg(long)]
    ready: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn execute(settings: &Settings, arguments: Arguments) -> Result<()> {
    let mut address = settings.http_listen;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let path = if arguments.ready { "/readyz" } else { "/healthz" };
    let probe = async {
        let status = timeout(DEADLINE, http::probe(address, path)).await??;
        ensure!(status.is_success(), "{status}");
        Ok(())
    };
    let result = probe.await.with_context(|| format!("http://{address}{path}"));
    if arguments.format.json {
        output::print_json(&json!({ "ok": result.is_ok() }))?;
    } else if result.is_ok() {
        output::print("ok")?;
    }
    result
}
