//! What each role needs, and no more. No role is granted to another, which a schema's owner may not do.

use std::str::FromStr;

use crate::{config::Settings, postgres::Shape};

type Privileges = (&'static str, &'static [&'static str]);

const OF_A_RELAY: [Privileges; 15] = [
    ("failures", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("replicas", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("members", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("stream_writers", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("stream_batches", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("inbox", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("inbox_queues", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
    ("inbox_turns", &["SELECT", "INSERT"]),
    ("control", &["SELECT"]),
    ("schema_migrations", &["SELECT"]),
    ("pauses", &["SELECT"]),
    ("refusals", &["SELECT", "INSERT", "DELETE"]),
    ("corrections", &["SELECT", "DELETE"]),
    ("replays", &["SELECT", "UPDATE", "DELETE"]),
    ("replay_rows", &["SELECT", "UPDATE", "DELETE"]),
];
const OF_AN_OPERATOR: [Privileges; 8] = [
    ("control", &["UPDATE"]),
    ("discarded", &["SELECT", "INSERT", "DELETE"]),
    ("unpublished", &["SELECT"]),
    ("pauses", &["INSERT", "DELETE"]),
    ("corrections", &["INSERT", "UPDATE"]),
    ("replays", &["INSERT"]),
    ("replay_rows", &["INSERT"]),
    ("replay_numbers", &["USAGE"]),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Duty {
    Producer,
    Relay,
    Operator,
    Worker,
}

impl Duty {
    /// On the tables of the relay's schema, but for `messages`.
    pub fn on_own_tables(self) -> impl Iterator<Item = Privileges> {
        let of_relay = OF_A_RELAY.into_iter().filter(move |_| matches!(self, Self::Relay | Self::Operator));
        of_relay.chain(OF_AN_OPERATOR.into_iter().filter(move |_| self == Self::Operator))
    }
}

/// `relay=NAME` and the like.
#[derive(Clone)]
pub struct Grantee {
    duty: Duty,
    role: String,
}

impl FromStr for Grantee {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected producer=NAME, relay=NAME, operator=NAME or worker=NAME";
        let (duty, role) = text.split_once('=').filter(|(_, role)| !role.is_empty()).ok_or(EXPECTED)?;
        let duty = match duty.to_lowercase().as_str() {
            "producer" => Duty::Producer,
            "relay" => Duty::Relay,
            "operator" => Duty::Operator,
            "worker" => Duty::Worker,
            _ => return Err(EXPECTED),
        };
        Ok(Self { duty, role: role.to_owned() })
    }
}

impl Grantee {
    /// `adopted` is the shape of the table, unless it is the built-in one.
    pub fn statements(&self, settings: &Settings, adopted: Option<&Shape>) -> String {
        let schema = format!("\"{}\"", settings.database.schema);
        let mut grants = vec![format!("USAGE ON SCHEMA {schema}")];
        let functions: &[&str] = match self.duty {
            Duty::Producer => &[],
            Duty::Relay | Duty::Operator => &["inbox_floor"],
            Duty::Worker => &["inbox_claim", "inbox_done", "inbox_fail"],
        };
        grants.extend(functions.iter().map(|function| format!("EXECUTE ON FUNCTION {schema}.{function}")));
        grants.extend(match adopted {
            _ if self.duty == Duty::Worker => Vec::new(),
            Some(shape) => self.on_adopted(settings, shape),
            None => self.on_built_in(&schema),
        });
        let own = self.duty.on_own_tables();
        grants.extend(own.map(|(table, privileges)| format!("{} ON {schema}.{table}", privileges.join(", "))));
        let role = self.role.replace('"', "\"\"");
        grants.iter().map(|grant| format!("GRANT {grant} TO \"{role}\";\n")).collect()
    }

    fn on_built_in(&self, schema: &str) -> Vec<String> {
        let privileges = match self.duty {
            // An ORM reads back what the server filled in.
            Duty::Producer => "INSERT, SELECT (id, message_id, created_at)",
            Duty::Relay => "SELECT, UPDATE (published_at), DELETE",
            _ => "SELECT, UPDATE (published_at, exchange, routing_key), DELETE",
        };
        let functions = format!("EXECUTE ON FUNCTION {schema}.cancel, {schema}.reschedule");
        [format!("{privileges} ON {schema}.messages")]
            .into_iter()
            .chain((self.duty != Duty::Relay).then_some(functions))
            .collect()
    }

    fn on_adopted(&self, settings: &Settings, shape: &Shape) -> Vec<String> {
        let deletes = shape.table.mark.is_none() || settings.retention.is_some();
        let (privileges, on_sequence) = match self.duty {
            Duty::Producer => ("INSERT", "USAGE"),
            _ if deletes || self.duty == Duty::Operator => ("SELECT, UPDATE, DELETE", "SELECT"),
            _ => ("SELECT, UPDATE", "SELECT"),
        };
        let sequence = shape.position().and_then(|column| column.sequence.as_deref());
        [format!("USAGE ON SCHEMA {}", shape.namespace), format!("{privileges} ON {}", shape.full_name)]
            .into_iter()
            .chain(sequence.map(|sequence| format!("{on_sequence} ON SEQUENCE {sequence}")))
            .collect()
    }
}
