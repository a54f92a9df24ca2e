//! `[broker]` and `[brokers.NAME]`, and which of them takes an exchange's rows.

use std::time::Duration;

use super::{BrokerNode, Endpoint, Needs, check_url, source::Source, topology::Topology};
use crate::{
    message::{BrokerId, DEFAULT_EXCHANGE_NAME, MAIN_BROKER, MAX_BROKERS},
    pattern::Pattern,
};

/// What `[broker]` is called where the others have their names.
pub const MAIN_NAME: &str = "default";

#[derive(Clone)]
pub struct Broker {
    pub name: String,
    pub endpoint: Endpoint,
    /// Empty for `[broker]`, which takes all that the others do not.
    pub exchanges: Vec<Pattern>,
    pub timeout: Duration,
    pub confirm_timeout: Duration,
    pub non_mandatory_exchanges: Vec<String>,
    /// Empty for none.
    pub key_header: String,
    pub topology: Topology,
    pub cloudevents: Option<CloudEvents>,
}

#[derive(Clone)]
pub struct CloudEvents {
    pub source: String,
    pub prefix: String,
}

pub fn broker_of<'a>(exchange: &str, patterns: impl IntoIterator<Item = &'a [Pattern]>) -> BrokerId {
    let takes_it = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(exchange));
    patterns.into_iter().position(takes_it).unwrap_or(MAIN_BROKER)
}

/// `[broker]` comes first. The others take nothing from it, least of all its password.
pub(super) fn load(source: &mut Source, needs: Needs) -> Vec<Broker> {
    let mut brokers = vec![Broker::load(source, MAIN_NAME, "broker", needs)];
    for name in source.sections_in("brokers") {
        let section = format!("brokers.{name}");
        let exchanges = load_patterns(source, &format!("{section}.exchanges"), &brokers);
        if name == MAIN_NAME {
            source.problem(&section, "that is what [broker] is called; choose another name");
        }
        if source.text(&format!("{section}.exchange")).is_some() {
            source.problem(&format!("{section}.exchange"), "only [broker] has this; did you mean exchanges?");
        }
        brokers.push(Broker { exchanges, ..Broker::load(source, &name, &section, needs) });
    }
    if brokers.len() > MAX_BROKERS {
        source.problem("brokers", format!("at most {} beside [broker]", MAX_BROKERS - 1));
    }
    let topology = Topology::load(source);
    let broker_of = |exchange: &str| broker_of(exchange, brokers.iter().map(|broker| &*broker.exchanges));
    let parts: Vec<_> = (0..brokers.len()).map(|broker| topology.part_for(broker, broker_of)).collect();
    brokers.into_iter().zip(parts).map(|(broker, topology)| Broker { topology, ..broker }).collect()
}

fn load_patterns(source: &mut Source, setting: &str, earlier: &[Broker]) -> Vec<Pattern> {
    let pattern = |name: String| Pattern(if name == DEFAULT_EXCHANGE_NAME { String::new() } else { name });
    let patterns: Vec<_> = source.names(setting).into_iter().map(pattern).collect();
    if patterns.is_empty() {
        source.problem(setting, r#"required: the exchanges whose rows go there, as in ["partner.*"]"#);
    }
    for pattern in &patterns {
        if pattern.0.contains('#') {
            source.problem(setting, format!("{:?}: # is no wildcard here; * stands for any text", pattern.0));
        }
        for Broker { name, exchanges, .. } in earlier {
            for other in exchanges.iter().filter(|other| other.overlaps(pattern)) {
                let problem = format!("{:?} overlaps {:?} of brokers.{name}", pattern.0, other.0);
                source.problem(setting, format!("{problem}; narrow one, so that each exchange has one broker"));
            }
        }
    }
    patterns
}

impl Broker {
    /// An endpoint names its section, so two brokers of one outbox are never alike.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.timeout == other.timeout
    }

    fn load(source: &mut Source, name: &str, section: &str, needs: Needs) -> Self {
        let key = |key: &str| format!("{section}.{key}");
        let timeout = source.duration(&key("timeout"), Duration::from_secs(10));
        let endpoint = Endpoint::load(source, section, timeout);
        if needs == Needs::Both {
            check_url(source, &endpoint, BrokerNode::all);
        }
        let prefix = source.text("cloudevents.prefix").unwrap_or_else(|| "cloudEvents_".into());
        Self {
            name: name.into(),
            endpoint,
            exchanges: Vec::new(),
            timeout,
            confirm_timeout: source.duration(&key("confirm_timeout"), Duration::from_secs(30)),
            non_mandatory_exchanges: source.names(&key("non_mandatory_exchanges")),
            key_header: source.short_text(&key("key_header")).unwrap_or_else(|| "x-ordering-key".into()),
            topology: Topology::default(),
            cloudevents: source.text("cloudevents.source").map(|source| CloudEvents { source, prefix }),
        }
    }
}
