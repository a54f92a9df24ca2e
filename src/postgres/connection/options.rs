//! Connection options from the settings, read anew for each connection.

use std::sync::Once;

use anyhow::{Result, anyhow};
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};

use crate::config;

const UNDERSTOOD: [&str; 12] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

pub fn connect_options(database: &config::Database) -> Result<PgConnectOptions> {
    let endpoint = &database.endpoint;
    let mut url = endpoint.urls()?.swap_remove(0);

    // The URL is often the service's own, with parameters for another driver.
    let (kept, ignored): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().partition(|(name, _)| UNDERSTOOD.contains(&name.as_str()));
    static WARNING: Once = Once::new();
    if !ignored.is_empty() {
        let names: Vec<_> = ignored.iter().map(|(name, _)| name).collect();
        WARNING.call_once(|| tracing::warn!(?names, "ignoring parameters of database.url"));
    }
    url.query_pairs_mut().clear().extend_pairs(&kept);
    let is_given = |parameter: &str| kept.iter().any(|(name, _)| name == parameter);

    let options = PgConnectOptions::from_url(&url);
    let mut options = options.map_err(|_| anyhow!("database.url has a bad sslmode, port or hostaddr"))?;
    if let Some(password) = endpoint.password(&url)? {
        options = options.password(&password);
    }
    if !is_given("application_name") {
        options = options.application_name("outbox-relay");
    }
    if endpoint.tls.are_set() && !is_given("sslmode") {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    if let Some(ca) = &endpoint.tls.ca {
        options = options.ssl_root_cert(ca);
    }
    if let Some((certificate, key)) = &endpoint.tls.identity {
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    }
    // PgBouncer refuses extra_float_digits, and logged statements would hold text from rows.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}
