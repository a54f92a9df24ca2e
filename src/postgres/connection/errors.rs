//! The server's errors, with their cures and without the data that they quote.

use std::fmt;

use anyhow::anyhow;

use crate::config::ENCODING_HINT;

pub const LOCK_TIMEOUT: &str = "55P03";

/// An error that the server sent. It leaves the connection usable.
#[derive(Debug)]
pub struct ServerError {
    code: String,
    message: String,
}

impl fmt::Display for ServerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cure = match self.code.as_str() {
            "25006" | "0A000" if self.message.contains("recovery") || self.message.contains("read-only") => {
                "; the address leads to a read-only server, and must lead to the primary"
            }
            "42501" if self.message.contains("row-level") => "; give the relay's role BYPASSRLS",
            "42501" => "; `outbox-relay migrate --grants` gives a role its grants",
            _ => "",
        };
        write!(formatter, "{}{cure}", self.message)
    }
}

impl std::error::Error for ServerError {}

/// The SQLSTATE, or nothing if the server did not answer.
pub fn code_of(error: &anyhow::Error) -> &str {
    error.downcast_ref::<ServerError>().map_or("", |error| &error.code)
}

/// Whether the error could be about the values in some row, and not about the server or the role.
pub fn is_data_error(error: &anyhow::Error) -> bool {
    const OTHERS: [&str; 10] = ["08", "25", "26", "28", "40", "42501", "53", "55", "57", "58"];
    !(code_of(error).is_empty() || OTHERS.iter().any(|class| code_of(error).starts_with(class)))
}

/// After any other error the address may lead somewhere better: a new primary, say.
pub fn is_about_the_statement(error: &anyhow::Error) -> bool {
    is_data_error(error) || ["26", "42", "55"].iter().any(|class| code_of(error).starts_with(class))
}

pub fn describe(error: sqlx::Error) -> anyhow::Error {
    let sqlx::Error::Database(error) = error else {
        return match error {
            sqlx::Error::Io(error) => anyhow!(error.to_string()),
            other => anyhow!(other.to_string()),
        };
    };
    let code = error.code().unwrap_or_default().into_owned();
    let message = match &code[..code.len().min(2)] {
        // What a data error puts in quotes comes from a row.
        "22" => error.message().split('"').next().unwrap_or_default().trim_end_matches([':', ' ']).to_owned(),
        "28" if code == "28P01" => format!("{}; {ENCODING_HINT}", error.message()),
        _ => error.message().to_owned(),
    };
    ServerError { code, message }.into()
}
