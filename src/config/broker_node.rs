//! What one of the broker's URLs says.

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::endpoint::{Endpoint, decoded};

pub struct BrokerNode {
    pub host: String,
    pub port: u16,
    pub uses_tls: bool,
    pub vhost: String,
    pub username: String,
    pub password: String,
    pub heartbeat_seconds: u16,
    pub frame_max: Option<u32>,
    pub logs_in_by_certificate: bool,
}

impl BrokerNode {
    pub fn from_url(url: &Url, endpoint: &Endpoint) -> Result<Self> {
        let uses_tls = url.scheme() == "amqps";
        ensure!(uses_tls || !endpoint.tls.are_set(), "broker.tls is set, so the URL must start with amqps://");
        let or_default = |text: String, default: &str| if text.is_empty() { default.to_owned() } else { text };
        let mut node = Self {
            host: url.host_str().context("the URL names no host")?.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(if uses_tls { 5671 } else { 5672 }),
            uses_tls,
            vhost: or_default(decoded(url.path().strip_prefix('/').unwrap_or_default()), "/"),
            username: or_default(decoded(url.username()), "guest"),
            password: endpoint.password(url)?.unwrap_or_else(|| "guest".into()),
            heartbeat_seconds: 5,
            frame_max: None,
            logs_in_by_certificate: false,
        };
        ensure!(node.vhost.len() <= 255, "the vhost is longer than 255 bytes");
        for (name, value) in url.query_pairs() {
            match (&*name, value.to_lowercase().as_str()) {
                ("heartbeat", value) => node.heartbeat_seconds = value.parse().context("heartbeat is in seconds")?,
                ("frame_max", value) => node.frame_max = Some(value.parse().context("frame_max is in bytes")?),
                ("auth_mechanism", value @ ("plain" | "external")) => node.logs_in_by_certificate = value == "external",
                _ => bail!(
                    "the URL's parameter {name:?} is not supported; it takes heartbeat, frame_max and \
                     auth_mechanism=external, and the rest are settings such as broker.tls.ca_file and broker.timeout"
                ),
            }
        }
        Ok(node)
    }
}
