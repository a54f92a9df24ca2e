//! The options that choose rows by what they say.

use crate::{
    message::{DEFAULT_EXCHANGE_NAME, RowId},
    postgres::RowFilter,
};

pub const MATCHES: [&str; 4] = ["key", "key_prefix", "exchange", "routing_key"];

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Which rows")]
pub struct Matches {
    /// Rows with this ordering key
    #[arg(long)]
    key: Option<String>,
    /// Rows whose ordering key starts with this
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_prefix: Option<String>,
    /// Rows for this exchange; the default one is amq.default
    #[arg(long, value_name = "NAME", value_parser = exchange_name)]
    exchange: Option<String>,
    /// Rows with this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
}

impl Matches {
    pub fn filter(&self) -> RowFilter {
        RowFilter {
            key: self.key.clone(),
            key_prefix: self.key_prefix.clone(),
            exchange: self.exchange.clone(),
            routing_key: self.routing_key.clone(),
            ..RowFilter::default()
        }
    }
}

/// At least one of these, for the commands that take rows in any state.
#[derive(Clone, clap::Args)]
#[command(
    next_help_heading = "Which rows",
    group = clap::ArgGroup::new("choice").required(true).multiple(true).args(["ids", "message_id"]).args(MATCHES)
)]
pub struct Rows {
    /// Row ids
    #[arg(value_name = "ID")]
    ids: Vec<RowId>,
    /// Rows with this message id
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    #[command(flatten)]
    matches: Matches,
}

impl Rows {
    pub fn has_ids(&self) -> bool {
        !self.ids.is_empty()
    }

    pub fn filter(&self) -> RowFilter {
        let ids = Some(self.ids.clone()).filter(|ids| !ids.is_empty());
        RowFilter { ids, message_id: self.message_id.clone(), ..self.matches.filter() }
    }
}

pub fn exchange_name(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(if text == DEFAULT_EXCHANGE_NAME { "" } else { text }.into())
}

pub fn short_text(text: &str) -> Result<String, &'static str> {
    (1..=255).contains(&text.len()).then(|| text.to_owned()).ok_or("expected from 1 to 255 bytes")
}
