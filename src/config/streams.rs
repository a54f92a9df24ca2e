//! Which streams get their rows over the stream protocol, and where its port is.

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::{
    Broker, BrokerNode, ENCODING_HINT, Endpoint, Needs, Settings, TlsFiles, servers::endpoint::decoded, source::Source,
};
use crate::message::MAIN_BROKER;

const MAX_NAMES: usize = 256;

#[derive(Clone)]
pub struct Streams {
    pub names: Vec<String>,
    /// What this leaves open is as for the broker.
    endpoint: Endpoint,
}

impl Streams {
    pub(super) fn load(source: &mut Source, brokers: &[Broker], needs: Needs) -> Self {
        let Broker { endpoint: broker, timeout, .. } = &brokers[MAIN_BROKER];
        let names = source.names("streams.names");
        if names.len() > MAX_NAMES || names.iter().any(|name| name.len() > 255) {
            source.problem("streams.names", format!("at most {MAX_NAMES} names of up to 255 bytes"));
        }
        for Broker { name: other, exchanges, .. } in brokers {
            for name in names.iter().filter(|name| exchanges.iter().any(|own| own.matches(name) || own.matches(""))) {
                let problem = format!("streams are on [broker], and brokers.{other}.exchanges could take {name:?}");
                source.problem("streams.names", format!("{problem} away from it; narrow that"));
            }
        }
        let streams = Self { names, endpoint: Endpoint::load(source, "streams", *timeout) };
        if needs == Needs::Both
            && let Ok(brokers) = BrokerNode::all(broker)
            && let Err(problem) = streams.nodes(brokers)
        {
            source.problem("streams.url", format!("{problem:#}"));
        }
        streams
    }

    fn nodes(&self, brokers: Vec<BrokerNode>) -> Result<Vec<BrokerNode>> {
        let usual_port = |uses_tls| if uses_tls { 5551 } else { 5552 };
        if !self.endpoint.is_set() {
            return Ok(brokers
                .into_iter()
                .map(|node| BrokerNode { port: usual_port(node.uses_tls), ..node })
                .collect());
        }
        let node = |text: &str| {
            let url = Url::parse(text).map_err(|error| anyhow!("not a valid URL ({error}); {ENCODING_HINT}"))?;
            let uses_tls = match url.scheme() {
                "rabbitmq-stream" => false,
                "rabbitmq-stream+tls" => true,
                _ => bail!("the URL must start with rabbitmq-stream:// or rabbitmq-stream+tls://"),
            };
            let mut node = brokers[0].clone();
            let is_asked_for = node.uses_tls || self.endpoint.tls.are_set();
            ensure!(
                uses_tls || !is_asked_for,
                "the broker is reached with TLS, so the URL must start with rabbitmq-stream+tls://"
            );
            ensure!(
                url.fragment().or(url.query()).is_none() && !url.path().contains('@'),
                "the URL has a #, a ? or, after its host, an @; {ENCODING_HINT}"
            );
            let vhost = decoded(url.path().strip_prefix('/').unwrap_or_default());
            ensure!(vhost.is_empty() || vhost == node.vhost, "the URL names another vhost than broker.url");
            node.host = url.host_str().context("the URL names no host")?.trim_matches(['[', ']']).into();
            ensure!(!node.host.contains(','), "a URL can name only one host");
            (node.port, node.uses_tls) = (url.port().unwrap_or(usual_port(uses_tls)), uses_tls);
            if !url.username().is_empty() {
                (node.username, node.logs_in_by_certificate) = (decoded(url.username()), false);
            }
            node.password = url.password().map_or(node.password, decoded);
            Ok(node)
        };
        self.endpoint.urls("rabbitmq-stream")?.iter().map(|text| node(text)).collect()
    }
}

impl Settings {
    pub fn stream_nodes(&self) -> Result<Vec<BrokerNode>> {
        self.streams.nodes(BrokerNode::all(&self.main_broker().endpoint)?)
    }

    pub fn stream_tls(&self) -> &TlsFiles {
        if self.streams.endpoint.tls.are_set() { &self.streams.endpoint.tls } else { &self.main_broker().endpoint.tls }
    }

    /// It outranks the node's.
    pub async fn stream_password(&self) -> Result<Option<String>> {
        let url_has_login = self.streams.endpoint.text().is_ok_and(|urls| urls.contains('@'));
        match self.streams.endpoint.password().await? {
            None if !url_has_login => self.main_broker().endpoint.password().await,
            own => Ok(own),
        }
    }
}
