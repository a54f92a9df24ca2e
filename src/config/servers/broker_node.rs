//! What the broker's URLs say.

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::endpoint::{ENCODING_HINT, Endpoint, decoded};

#[derive(Clone)]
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
    pub fn all(endpoint: &Endpoint) -> Result<Vec<Self>> {
        let nodes: Vec<Self> =
            endpoint.urls("amqp")?.iter().map(|url| Self::from_url(url, endpoint)).collect::<Result<_>>()?;
        let is_one_vhost = nodes.iter().all(|node| node.vhost == nodes[0].vhost);
        ensure!(
            is_one_vhost,
            "the URLs name different vhosts; list only the nodes of one cluster, each with the same vhost"
        );
        Ok(nodes)
    }

    /// Each value of `turn` picks the next, with the password as it is now.
    pub async fn in_turn(endpoint: &Endpoint, turn: usize) -> Result<Self> {
        let mut nodes = Self::all(endpoint)?;
        let node = nodes.swap_remove(turn % nodes.len());
        Ok(Self { password: endpoint.password().await?.unwrap_or(node.password), ..node })
    }

    /// The SASL mechanism and its answer.
    pub fn login(&self) -> (&'static str, String) {
        match self.logs_in_by_certificate {
            true => ("EXTERNAL", String::new()),
            false => ("PLAIN", format!("\0{}\0{}", self.username, self.password)),
        }
    }

    fn from_url(text: &str, endpoint: &Endpoint) -> Result<Self> {
        let url = Url::parse(text).map_err(|error| anyhow!("not a valid URL ({error}); {ENCODING_HINT}"))?;
        if !["amqp", "amqps"].contains(&url.scheme()) || url.cannot_be_a_base() {
            bail!("the URL must start with amqp:// or amqps://");
        }
        // With a bare / ? or # in a password, its pieces parse as the host, the port and the path.
        if url.fragment().is_some() || url[url::Position::BeforePath..].contains('@') {
            bail!("the URL has a # or, after its host, an @; {ENCODING_HINT}");
        }
        ensure!(!url.host_str().is_some_and(|host| host.contains(',')), "a URL can name only one host");
        let uses_tls = url.scheme() == "amqps";
        ensure!(
            uses_tls || !endpoint.tls.are_set(),
            "{}.tls is set, so the URL must start with amqps://",
            endpoint.section
        );
        let or_default = |text: String, default: &str| if text.is_empty() { default.to_owned() } else { text };
        let mut node = Self {
            host: url.host_str().context("the URL names no host")?.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(if uses_tls { 5671 } else { 5672 }),
            uses_tls,
            vhost: or_default(decoded(url.path().strip_prefix('/').unwrap_or_default()), "/"),
            username: or_default(decoded(url.username()), "guest"),
            password: url.password().map_or_else(|| "guest".into(), decoded),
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
