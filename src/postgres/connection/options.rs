//! The ways to try one of the database's hosts, from the settings as they are now.

use std::sync::Once;

use anyhow::{Context, Result, anyhow, ensure};
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};
use url::Url;

use crate::config::{self, DatabaseHost, DatabaseTarget, TlsMode, hidden_system_roots_as_pem, system_roots_are_hidden};

/// The cure for each way in which rustls is stricter than OpenSSL, or a certificate is wrong.
const CERTIFICATE_CURES: [(&str, &str); 5] = [
    (
        "UnsupportedCertVersion",
        "the certificate is X.509 version 1, which cannot be used here; issue it again with `-addext subjectAltName=DNS:HOST` and `-copy_extensions copy`",
    ),
    (
        "CaUsedAsEndEntity",
        "the server's certificate is marked as an authority, which cannot be verified here; make it again with `-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST`",
    ),
    (
        "not valid for any names",
        "the certificate has its host only as its CN, which is not read here; issue it again with `-addext subjectAltName=DNS:HOST`",
    ),
    (
        "UnknownIssuer",
        "the trusted authority did not sign it; name the right one in sslrootcert or database.tls.ca_file",
    ),
    ("certificate", "check the host name and database.tls"),
];

pub async fn target(database: &config::Database) -> Result<DatabaseTarget> {
    let mut target = database.target()?;
    // The string is often the service's own, with parameters for another driver.
    static WARNING: Once = Once::new();
    if target.ignored > 0 {
        WARNING.call_once(|| {
            tracing::warn!(count = target.ignored, "ignoring parameters of database.url that are for another driver")
        });
    }
    ensure!(
        target.tls.ca.is_none() || system_roots_are_hidden(),
        "database.url now names an authority; restart the relay"
    );
    target.password = database.endpoint.password().await?.or(target.password);
    Ok(target)
}

/// With `prefer`, the second is for a server that has no TLS, or will not let this role in with it.
pub fn attempts(target: &DatabaseTarget, host: &DatabaseHost) -> Result<(PgConnectOptions, Option<PgConnectOptions>)> {
    let port = host.port.to_string();
    let parts = [
        ("host", Some(&host.name)),
        ("port", Some(&port)),
        ("dbname", target.dbname.as_ref()),
        ("user", target.user.as_ref()),
    ];
    let parts = parts.into_iter().chain([("password", target.password.as_ref()), ("options", target.options.as_ref())]);
    // Only from a URL does the driver look in .pgpass.
    let url = Url::parse_with_params(
        "postgres://",
        parts.filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?))),
    )?;
    let options = PgConnectOptions::from_url(&url).map_err(|_| anyhow!("database.url is malformed"))?;
    // PgBouncer refuses extra_float_digits, and logged statements would hold text from rows.
    let mut options = options.extra_float_digits(None).disable_statement_logging();
    options = options.application_name(target.application_name.as_deref().unwrap_or("outbox-relay"));
    if let Some(address) = host.address {
        options = options.hostaddr(address);
    }
    let in_the_clear = options.clone().ssl_mode(PgSslMode::Disable);
    let mode = match target.tls_mode {
        // libpq uses no TLS on a Unix socket, whatever is asked.
        _ if host.address.is_none() && options.get_host().starts_with('/') || options.get_socket().is_some() => {
            PgSslMode::Disable
        }
        TlsMode::Disable => PgSslMode::Disable,
        TlsMode::Prefer | TlsMode::Require if target.tls.ca.is_none() => PgSslMode::Require,
        TlsMode::Prefer | TlsMode::Require | TlsMode::VerifyCa => PgSslMode::VerifyCa,
        TlsMode::VerifyFull => PgSslMode::VerifyFull,
    };
    let read = |path: &std::path::Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    // An empty one stands in for PGSSLROOTCERT, which the driver would read again.
    let of_system = || {
        if matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull) {
            hidden_system_roots_as_pem()
        } else {
            Vec::new()
        }
    };
    options = options
        .ssl_mode(mode)
        .ssl_root_cert_from_pem(target.tls.ca.as_deref().map(read).transpose()?.unwrap_or_else(of_system));
    if let Some((certificate, key)) = &target.tls.identity {
        options = options.ssl_client_cert_from_pem(read(certificate)?).ssl_client_key_from_pem(read(key)?);
    }
    let may_fall_back = target.tls_mode == TlsMode::Prefer && !matches!(mode, PgSslMode::Disable);
    Ok((options, may_fall_back.then_some(in_the_clear)))
}

pub fn with_cure(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    match CERTIFICATE_CURES.iter().find(|(sign, _)| text.contains(sign)) {
        Some((_, cure)) => anyhow!("{text}; {cure}"),
        None => anyhow!(text),
    }
}
