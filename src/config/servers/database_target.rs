//! What a connection string means, by libpq's rules.
//!
//! A parameter that asks for security is honoured or refused, and never ignored.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use super::{conninfo, tls::TlsFiles};

/// Each parameter that is acted on, its variable, and what other drivers call it. Names are compared
/// without case, blanks, `-` and `_`.
const PARAMETERS: [(&str, &str, &[&str]); 18] = [
    ("host", "PGHOST", &["server"]),
    ("hostaddr", "PGHOSTADDR", &[]),
    ("port", "PGPORT", &[]),
    ("dbname", "PGDATABASE", &["database"]),
    ("user", "PGUSER", &["username", "userid"]),
    ("password", "PGPASSWORD", &["pwd"]),
    ("applicationname", "PGAPPNAME", &[]),
    ("options", "", &[]),
    ("connecttimeout", "PGCONNECT_TIMEOUT", &[]),
    ("sslmode", "PGSSLMODE", &[]),
    ("ssl", "PGREQUIRESSL", &["requiressl", "usessl", "tls"]),
    ("sslaccept", "", &[]),
    ("trustservercertificate", "", &[]),
    ("sslrootcert", "PGSSLROOTCERT", &["sslca", "rootcertificate"]),
    ("sslcert", "PGSSLCERT", &["sslcertificate"]),
    ("sslkey", "PGSSLKEY", &[]),
    ("sslcertmode", "PGSSLCERTMODE", &[]),
    ("targetsessionattrs", "PGTARGETSESSIONATTRS", &["targetservertype", "targetsessionattributes"]),
];

const VERIFY_INSTEAD: &str = "remove it, and use sslmode=verify-full, which also keeps out a server in the middle";

/// What the driver cannot do: the parameter, its variable, the values that ask for nothing, and the cure.
const UNSUPPORTED: [(&str, &str, &[&str], &str); 17] = [
    ("channel_binding", "PGCHANNELBINDING", &["prefer", "disable"], VERIFY_INSTEAD),
    ("require_auth", "PGREQUIREAUTH", &[], VERIFY_INSTEAD),
    ("gssencmode", "PGGSSENCMODE", &["prefer", "disable"], VERIFY_INSTEAD),
    ("requirepeer", "PGREQUIREPEER", &[], "remove it, and keep others from writing to the socket's folder"),
    ("sslcrl", "PGSSLCRL", &[], "revocation is not checked; remove it, or connect through a proxy that checks"),
    ("sslcrldir", "PGSSLCRLDIR", &[], "revocation is not checked; remove it, or connect through a proxy that checks"),
    ("sslpassword", "", &[], "decrypt the key with `openssl pkey`, and name that file"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", &["tlsv1", "tlsv1.1", "tlsv1.2"], "set it on the server"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", &["tlsv1.3"], "set it on the server"),
    ("sslsni", "PGSSLSNI", &["1", "true"], "the host's name is always sent; remove it"),
    ("sslnegotiation", "PGSSLNEGOTIATION", &["postgres"], "remove it"),
    ("sslcompression", "", &["0", "1"], "remove it"),
    ("checkcertificaterevocation", "", &["false"], "revocation is not checked; remove it"),
    ("sslfactory", "", &["org.postgresql.ssl.nonvalidatingfactory"], "use sslmode and sslrootcert"),
    ("service", "PGSERVICE", &[], "copy the service's parameters into the string"),
    ("passfile", "", &[], "name the file with the variable PGPASSFILE"),
    ("ssl_renegotiation_limit", "", &["0"], "remove it"),
];
const SECURITY_WORDS: [&str; 12] =
    ["ssl", "tls", "cert", "crypt", "gss", "krb", "auth", "verif", "trust", "secur", "crl", "reject"];

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

pub struct DatabaseHost {
    /// A name, an address, or a socket's folder. Empty means the local default.
    pub name: String,
    pub address: Option<std::net::IpAddr>,
    pub port: u16,
}

pub struct DatabaseTarget {
    pub hosts: Vec<DatabaseHost>,
    pub dbname: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub application_name: Option<String>,
    pub options: Option<String>,
    pub connect_timeout: Option<Duration>,
    pub tls_mode: TlsMode,
    pub tls: TlsFiles,
    /// How many parameters are for another driver and have no bearing on security.
    pub ignored: usize,
}

type Values = BTreeMap<String, String>;

impl DatabaseTarget {
    /// `files` are those of the settings, which outrank the string's.
    pub fn parse(text: &str, files: &TlsFiles) -> Result<Self> {
        let (mut values, ignored) = gather(text)?;
        let mut take = |name: &str| values.remove(name);
        if let Some(wanted) = take("targetsessionattrs") {
            let takes_primary = !["readonly", "standby", "secondary", "slave"].contains(&plain(&wanted).as_str());
            ensure!(takes_primary, "target_session_attrs asks for a standby, and the relay needs the primary");
        }
        let seconds = take("connecttimeout").map(|seconds| seconds.trim().parse::<u32>());
        let seconds = seconds.transpose().ok().context("connect_timeout is not a number of seconds")?;
        let (hosts, dbname, user, password) =
            (hosts(take("host"), take("hostaddr"), take("port"))?, take("dbname"), take("user"), take("password"));
        let (application_name, options) = (take("applicationname"), take("options"));
        let (tls_mode, tls) = tls(&values, files)?;
        let connect_timeout = seconds.filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
        Ok(Self { hosts, dbname, user, password, application_name, options, connect_timeout, tls_mode, tls, ignored })
    }
}

fn plain(text: &str) -> String {
    text.to_lowercase().replace([' ', '-', '_'], "")
}

/// The variables, overlaid with the string. Also returns how many are ignored.
fn gather(text: &str) -> Result<(Values, usize)> {
    let variables =
        PARAMETERS.iter().map(|known| (known.0, known.1)).chain(UNSUPPORTED.iter().map(|known| (known.0, known.1)));
    let from_variables = variables.filter(|(_, variable)| !variable.is_empty());
    let from_variables =
        from_variables.filter_map(|(name, variable)| Some((name.to_owned(), std::env::var(variable).ok()?)));
    let from_variables = from_variables.filter(|(_, value)| !value.is_empty());
    let security_word = |text: &str| SECURITY_WORDS.into_iter().find(|word| plain(text).contains(word));
    let (mut values, mut ignored) = (Values::new(), 0);
    // No error has a name that is not known here, as it may be a piece of a password.
    for (name, value) in from_variables.chain(conninfo::parse(text)?) {
        let name = plain(&name);
        let known = PARAMETERS.iter().find(|(known, _, others)| *known == name || others.contains(&name.as_str()));
        let name = known.map_or(name, |known| known.0.to_owned());
        let is_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "[].".contains(letter));
        let mut swallowed = value.split(['?', ';', '&']).skip(1).filter_map(|pair| pair.split_once('='));
        ensure!(
            is_name && (name == "password" || !swallowed.any(|(name, _)| security_word(name).is_some())),
            "a parameter is malformed; a URL has ?name=value for the first, and &name=value for each other"
        );
        if !value.is_empty() {
            values.insert(name, value);
        } else if ["ssl", "sslmode"].contains(&name.as_str()) {
            bail!("{name} has no value; write sslmode=verify-full, or another mode");
        }
    }
    for (name, value) in values.iter().filter(|(name, _)| !PARAMETERS.iter().any(|known| known.0 == *name)) {
        match (UNSUPPORTED.iter().find(|known| plain(known.0) == *name), security_word(name)) {
            (Some((_, _, harmless, _)), _) if harmless.contains(&value.to_lowercase().as_str()) => {}
            (Some((name, _, _, cure)), _) => bail!("{name} is not supported with this value; {cure}"),
            (None, Some(word)) => {
                bail!(
                    "a parameter with {word:?} in its name is not supported; use sslmode, sslrootcert, sslcert and sslkey"
                )
            }
            (None, None) => ignored += 1,
        }
    }
    Ok((values, ignored))
}

fn hosts(names: Option<String>, addresses: Option<String>, ports: Option<String>) -> Result<Vec<DatabaseHost>> {
    let list = |text: Option<String>| -> Vec<String> {
        text.iter().flat_map(|text| text.split(',')).map(|item| item.trim().to_owned()).collect()
    };
    let (names, addresses, ports) = (list(names), list(addresses), list(ports));
    let count = names.len().max(addresses.len()).max(1);
    let fits = |list: &[String]| list.is_empty() || list.len() == count;
    ensure!(
        fits(&names) && fits(&addresses) && (fits(&ports) || ports.len() == 1),
        "the hosts and their ports differ in number"
    );
    let host = |place: usize| {
        let item = |list: &[String]| list.get(place).or(list.first()).filter(|item| !item.is_empty()).cloned();
        let address = item(&addresses)
            .map(|address| address.parse())
            .transpose()
            .ok()
            .context("hostaddr is not an IP address")?;
        let port = item(&ports).map_or(Ok(5432), |port| port.parse()).ok().context("a port is not a number")?;
        Ok(DatabaseHost { name: item(&names).or_else(|| item(&addresses)).unwrap_or_default(), address, port })
    };
    (0..count).map(host).collect()
}

fn tls(values: &Values, files: &TlsFiles) -> Result<(TlsMode, TlsFiles)> {
    let asked = |name: &str| {
        let Some(value) = values.get(name) else { return Ok(None) };
        Ok(Some(match plain(value).as_str() {
            "disable" | "disabled" | "false" | "0" => TlsMode::Disable,
            "allow" | "prefer" | "preferred" | "acceptinvalidcerts" => TlsMode::Prefer,
            "require" | "required" | "noverify" | "true" | "1" => TlsMode::Require,
            "verifyca" => TlsMode::VerifyCa,
            "verifyfull" | "verifyidentity" | "strict" => TlsMode::VerifyFull,
            _ => bail!("{name} must be one of disable, allow, prefer, require, verify-ca and verify-full"),
        }))
    };
    // PGREQUIRESSL=0 and ssl=false only decline to insist.
    let mode = asked("sslmode")?.max(asked("ssl")?.filter(|&mode| mode > TlsMode::Disable));
    let mode = mode.max(asked("sslaccept")?.filter(|&mode| mode > TlsMode::Prefer));

    let usual = |name: &str| Some(std::env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.exists());
    let file = |name: &str, usual_name: &str| values.get(name).map(PathBuf::from).or_else(|| usual(usual_name));
    let wants_system = values.get("sslrootcert").is_some_and(|root| root == "system");
    let mut ca = files.ca.clone().or_else(|| file("sslrootcert", "root.crt").filter(|_| !wants_system));
    let identity = match (values.get("sslcertmode").map(|mode| plain(mode)).as_deref(), &files.identity) {
        (Some("require"), _) => bail!("sslcertmode=require is not supported; have the server demand the certificate"),
        (Some("disable"), _) => None,
        (_, Some(identity)) => Some(identity.clone()),
        (_, None) => match (file("sslcert", "postgresql.crt"), file("sslkey", "postgresql.key")) {
            // To Prisma, sslcert is the authority.
            (Some(certificate), None) if values.contains_key("sslaccept") => {
                ca.get_or_insert(certificate);
                None
            }
            (Some(_), None) => bail!("sslcert needs sslkey; an authority's certificate belongs in sslrootcert"),
            (certificate, key) => certificate.zip(key),
        },
    };

    let must_verify = wants_system || files.are_set();
    let mode = match mode.unwrap_or(if must_verify { TlsMode::VerifyFull } else { TlsMode::Prefer }) {
        mode if wants_system && mode < TlsMode::VerifyFull => bail!("sslrootcert=system needs sslmode=verify-full"),
        TlsMode::Disable if files.are_set() => bail!("database.tls is set, so sslmode cannot be disable"),
        TlsMode::Require if values.get("trustservercertificate").is_some_and(|trusts| plain(trusts) != "true") => {
            TlsMode::VerifyFull
        }
        TlsMode::Require if ca.is_some() => TlsMode::VerifyCa,
        // Anyone can get some certificate from a public authority.
        TlsMode::VerifyCa if ca.is_none() => TlsMode::VerifyFull,
        mode => mode,
    };
    let verifies = mode > TlsMode::Disable && ca.is_some();
    ensure!(
        !(verifies && usual("root.crl").is_some()),
        "~/.postgresql/root.crl asks for a check of revocation, which is not supported"
    );
    Ok((mode, TlsFiles { ca: ca.filter(|_| verifies), identity }))
}
