//! Where a server is and how to log in. Files are read at each use, so secrets can be rotated.
//!
//! Nothing here implements `Debug`, and no error repeats any part of a URL.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use url::Url;

use super::{source::Source, tls::TlsFiles};

pub const ENCODING_HINT: &str =
    "in a URL's user name or password, write / ? # @ % as %2F %3F %23 %40 %25, or use the password_file setting";

#[derive(Clone)]
enum Secret {
    Text(String),
    File(PathBuf),
}

impl Secret {
    fn read(&self) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => {
                let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
                Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
            }
        }
    }
}

#[derive(Clone)]
pub struct Endpoint {
    section: &'static str,
    schemes: [&'static str; 2],
    urls: Option<Secret>,
    password: Option<Secret>,
    pub tls: TlsFiles,
}

impl Endpoint {
    pub(super) fn load(source: &mut Source, section: &'static str, schemes: [&'static str; 2]) -> Self {
        let urls = source.texts(&format!("{section}.url")).map(|urls| urls.join("\n"));
        let urls = secret(source, &format!("{section}.url"), urls);
        let password = source.text(&format!("{section}.password"));
        let password = secret(source, &format!("{section}.password"), password);
        let [ca, certificate, key] = ["ca_file", "cert_file", "key_file"].map(|key| {
            let name = format!("{section}.tls.{key}");
            source.path(&name).inspect(|path| check_readable(source, &name, path))
        });
        if certificate.is_some() != key.is_some() {
            source.problem(&format!("{section}.tls"), "set both cert_file and key_file, or neither");
        }
        Self { section, schemes, urls, password, tls: TlsFiles { ca, identity: certificate.zip(key) } }
    }

    pub(super) fn is_set(&self) -> bool {
        self.urls.is_some()
    }

    pub fn urls(&self) -> Result<Vec<Url>> {
        let text = self.urls.as_ref().with_context(|| format!("{}.url is not set", self.section))?.read()?;
        // A comma may be part of a password, so it separates only where another URL follows.
        let text = text.replace(&format!(",{}", self.schemes[0]), &format!("\n{}", self.schemes[0]));
        let text = text.replace(&format!(", {}", self.schemes[0]), &format!("\n{}", self.schemes[0]));
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let urls = lines.map(|line| self.parse(line)).collect::<Result<Vec<_>>>()?;
        ensure!(!urls.is_empty(), "the URL is empty");
        Ok(urls)
    }

    /// The password setting if there is one, else the URL's.
    pub fn password(&self, url: &Url) -> Result<Option<String>> {
        match &self.password {
            Some(secret) => secret.read().map(Some),
            None => Ok(url.password().map(decoded)),
        }
    }

    fn parse(&self, text: &str) -> Result<Url> {
        let [scheme, other] = self.schemes;
        let url = Url::parse(text).map_err(|error| anyhow!("not a valid URL ({error}); {ENCODING_HINT}"))?;
        if !self.schemes.contains(&url.scheme()) || url.cannot_be_a_base() {
            bail!("the URL must start with {scheme}:// or {other}://");
        }
        // With a bare / ? or # in a password, its pieces parse as the host, the port and the path.
        if url.fragment().is_some() || url[url::Position::BeforePath..].contains('@') {
            bail!("the URL has a # or, after its host, an @; {ENCODING_HINT}");
        }
        ensure!(!url.host_str().is_some_and(|host| host.contains(',')), "a URL can name only one host");
        Ok(url)
    }
}

pub fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn secret(source: &mut Source, name: &str, text: Option<String>) -> Option<Secret> {
    let file_name = format!("{name}_file");
    let file = source.path(&file_name).inspect(|path| check_readable(source, &file_name, path));
    if text.is_some() && file.is_some() {
        source.problem(name, format!("set this or {file_name}, not both"));
    }
    text.map(Secret::Text).or(file.map(Secret::File))
}

fn check_readable(source: &mut Source, name: &str, path: &Path) {
    if let Err(error) = std::fs::File::open(path) {
        source.problem(name, format!("cannot read the file: {error}"));
    }
}
