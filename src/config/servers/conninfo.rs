//! The ways of writing a Postgres connection string, each read into names and values.
//!
//! No error repeats any part of the string.

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::endpoint::{ENCODING_HINT, decoded};

pub type Parameters = Vec<(String, String)>;

/// Later parameters override earlier ones.
pub fn parse(text: &str) -> Result<Parameters> {
    let is_scheme =
        |scheme: &str| scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+:_".contains(letter));
    match text.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) {
        Some((scheme, rest)) => from_url(&scheme.to_lowercase(), rest),
        None if is_dotnet(text) => from_pairs(text, |letter| letter == ';'),
        None => from_pairs(text, char::is_whitespace),
    }
}

/// To libpq a `;` is part of a value, and blanks separate.
fn is_dotnet(text: &str) -> bool {
    let mut pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    text.contains(';') && pairs.any(|(name, value)| is_host(name) && !value.contains('='))
}

fn is_host(name: &str) -> bool {
    ["host", "server"].contains(&name.trim().to_lowercase().as_str())
}

fn from_url(scheme: &str, rest: &str) -> Result<Parameters> {
    // SQLAlchemy names its driver after a plus.
    let product = scheme.trim_start_matches("jdbc:").split('+').next().unwrap_or_default();
    ensure!(
        ["postgres", "postgresql", "postgis"].contains(&product),
        "the URL must start with postgres:// or postgresql://"
    );
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    // The hosts are taken apart below, as a URL can have neither a list of them nor a login without one.
    let url = Url::parse(&format!("postgres://{login}@host{tail}")).ok().context(ENCODING_HINT)?;
    // With a bare / ? or # in a password, its pieces parse as the host, the port and the path.
    let is_at_in_a_name = url.query().is_some_and(|query| {
        query.split('&').any(|pair| pair.split('=').next().is_some_and(|name| name.contains('@')))
    });
    if url.fragment().is_some() || url.path().contains('@') || is_at_in_a_name {
        bail!("the URL has a # or, after its host, an @; {ENCODING_HINT}");
    }

    let (names, ports) = split_hosts(hosts)?;
    let parts = [
        ("host", names),
        ("port", ports),
        ("user", decoded(url.username())),
        ("password", url.password().map(decoded).unwrap_or_default()),
        ("dbname", decoded(url.path().strip_prefix('/').unwrap_or_default())),
    ];
    let parts = parts.into_iter().filter(|(_, value)| !value.trim_matches(',').is_empty());
    let mut parameters: Parameters = parts.map(|(name, value)| (name.to_owned(), value)).collect();
    let mut query: Parameters = url.query_pairs().into_owned().collect();
    // SQLAlchemy lists hosts by repeating the parameter, each with its port.
    let hosts: Vec<String> = query.extract_if(.., |(name, _)| name == "host").map(|(_, host)| host).collect();
    if hosts.iter().any(|host| !host.starts_with('/') && host.matches(':').count() == 1) {
        let (names, ports) = split_hosts(&hosts.join(","))?;
        parameters.extend([("host".into(), names), ("port".into(), ports)]);
    } else if !hosts.is_empty() {
        parameters.push(("host".into(), hosts.join(",")));
    }
    // To JDBC this asks for verification too, unless an sslmode says otherwise.
    let has = |wanted: &str| query.iter().any(|(name, value)| name == wanted && value != "false");
    if scheme.starts_with("jdbc:") && has("ssl") && !has("sslmode") {
        query.push(("sslmode".into(), "verify-full".into()));
    }
    Ok([parameters, query].concat())
}

/// `a:1,[::1],b:2` gives `a,::1,b` and `1,,2`.
pub fn split_hosts(hosts: &str) -> Result<(String, String)> {
    let (mut names, mut ports) = (Vec::new(), Vec::new());
    for host in hosts.split(',') {
        let (name, port) = host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((host, ""));
        ensure!(
            port.is_empty() || port.parse::<u16>().is_ok(),
            "not a valid URL (a port is not a number); {ENCODING_HINT}"
        );
        names.push(decoded(name.trim().trim_matches(['[', ']'])));
        ports.push(port);
    }
    Ok((names.join(","), ports.join(",")))
}

/// `name=value` pairs. libpq quotes with `'` and escapes with `\`; .NET also quotes with `"`, and doubles.
fn from_pairs(text: &str, separates: fn(char) -> bool) -> Result<Parameters> {
    let (is_dotnet, mut rest, mut parameters) = (separates(';'), text.trim(), Parameters::new());
    while !rest.is_empty() {
        let pair = rest.split_once('=').filter(|(name, _)| is_dotnet || !name.trim().contains(char::is_whitespace));
        let (name, tail) =
            pair.context("expected a URL that starts with postgres://, or pairs such as host=db dbname=shop")?;
        let mut letters = tail.trim_start().chars().peekable();
        let quote = letters.next_if(|&letter| letter == '\'' || (is_dotnet && letter == '"'));
        let mut value = String::new();
        loop {
            match letters.next() {
                None if quote.is_some() => bail!("a quoted value is not closed"),
                Some('\\') if !is_dotnet => value.extend(letters.next()),
                Some(letter) if Some(letter) == quote && is_dotnet && letters.next_if_eq(&letter).is_some() => {
                    value.push(letter)
                }
                Some(letter) if quote.map_or(!separates(letter), |quote| letter != quote) => value.push(letter),
                _ => break,
            }
        }
        let left: usize = letters.map(char::len_utf8).sum();
        rest = rest[rest.len() - left..].trim_start_matches(|letter: char| separates(letter) || letter.is_whitespace());
        parameters.push((name.trim().to_owned(), if quote.is_some() { value } else { value.trim_end().to_owned() }));
    }
    if let Some((_, hosts)) = parameters.iter().find(|(name, hosts)| is_dotnet && is_host(name) && hosts.contains(':'))
    {
        let (names, ports) = split_hosts(hosts)?;
        parameters.extend([("host".into(), names), ("port".into(), ports)]);
    }
    Ok(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_the_same_parameters() {
        for text in [
            "postgresql+psycopg://me:it's%20%3Ba%40b@one:1,[::1]:2/shop",
            "jdbc:postgresql://one:1,[::1]:2/shop?user=me&password=it's%20;a@b",
            "postgres://me:it's%20;a@b@/shop?host=one:1&host=[::1]:2",
            r"host=one,::1 port = 1,2 user=me password='it\'s ;a@b' dbname=shop",
            "Host=one:1,[::1]:2;user=me; password='it''s ;a@b';dbname=shop;",
        ] {
            let parameters = parse(text).unwrap();
            let last = |wanted| parameters.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.as_str());
            let found = ["host", "port", "user", "password", "dbname"].map(|name| last(name).unwrap_or_default());
            assert_eq!(found, ["one,::1", "1,2", "me", "it's ;a@b", "shop"], "{text}");
        }
    }
}
