//! Where a server is and how to log in. Files are read at each use, so secrets can be rotated.
//!
//! Nothing here implements `Debug`, and no error repeats any part of a URL.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

use super::{
    password::{Password, read_secret},
    tls::TlsFiles,
};
use crate::config::source::Source;

pub const ENCODING_HINT: &str =
    "in a URL's user name or password, write / ? # @ % as %2F %3F %23 %40 %25, or use the password_file setting";

#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub section: String,
    url: Option<String>,
    url_file: Option<PathBuf>,
    password: Option<Password>,
    pub tls: TlsFiles,
}

impl Endpoint {
    pub(in crate::config) fn load(source: &mut Source, section: &str, timeout: Duration) -> Self {
        let mut file = |key: &str| {
            let name = format!("{section}.{key}");
            source.path(&name).inspect(|path| check_readable(source, &name, path))
        };
        let [url_file, password_file, ca, certificate, key] =
            ["url_file", "password_file", "tls.ca_file", "tls.cert_file", "tls.key_file"].map(&mut file);
        if certificate.is_some() != key.is_some() {
            source.problem(&format!("{section}.tls"), "set both cert_file and key_file, or neither");
        }
        let url = source.texts(&format!("{section}.url")).map(|urls| urls.join("\n"));
        if url.is_some() && url_file.is_some() {
            source.problem(&format!("{section}.url"), format!("set this or {section}.url_file, not both"));
        }
        let name = format!("{section}.password");
        let command = source.command(&format!("{name}_command"));
        let mut passwords = (source.text(&name).map(Password::Text).into_iter())
            .chain(password_file.map(Password::File))
            .chain(command.map(|words| Password::Command { words, deadline: timeout, last: Default::default() }));
        let password = passwords.next();
        if passwords.next().is_some() {
            source.problem(&name, format!("set this, {name}_file or {name}_command, not both"));
        }
        Self { section: section.into(), url, url_file, password, tls: TlsFiles { ca, identity: certificate.zip(key) } }
    }

    pub(in crate::config) fn is_set(&self) -> bool {
        self.url.is_some() || self.url_file.is_some()
    }

    pub(in crate::config) fn has_url_of(&self, other: &Self) -> bool {
        (&self.url, &self.url_file) == (&other.url, &other.url_file)
    }

    /// What `url` or `url_file` says.
    pub fn text(&self) -> Result<String> {
        let text = self.url_file.as_deref().map(read_secret).transpose()?.or_else(|| self.url.clone());
        let text = text.with_context(|| format!("{}.url is not set", self.section))?;
        ensure!(!text.trim().is_empty(), "the URL is empty");
        Ok(text.trim().to_owned())
    }

    /// A comma may be part of a password, so it separates only where another URL follows.
    pub(in crate::config) fn urls(&self, scheme: &str) -> Result<Vec<String>> {
        let text = [",", ", "]
            .iter()
            .fold(self.text()?, |text, comma| text.replace(&format!("{comma}{scheme}"), &format!("\n{scheme}")));
        Ok(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect())
    }

    /// It outranks the URL's.
    pub async fn password(&self) -> Result<Option<String>> {
        match &self.password {
            Some(password) => password.fetch(&self.section).await.map(Some),
            None => Ok(None),
        }
    }
}

pub fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn check_readable(source: &mut Source, name: &str, path: &Path) {
    if let Err(error) = std::fs::File::open(path) {
        source.problem(name, format!("cannot read the file: {error}"));
    }
}
