//! Certificate files, and the TLS client that they describe.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

#[derive(Clone, Default, PartialEq)]
pub struct TlsFiles {
    /// Trusted in place of the system's authorities.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsFiles {
    pub fn are_set(&self) -> bool {
        self.ca.is_some() || self.identity.is_some()
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates(path)?,
            None => system_roots().to_vec(),
        });
        #[allow(deprecated, reason = "it picks ring, which sqlx uses too")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let Some((certificate, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_file(key).map_err(|_| anyhow!("no PEM key in {}", key.display()))?;
        Ok(builder.with_client_auth_cert(certificates(certificate)?, key)?)
    }
}

type Variables = Vec<(&'static str, Option<OsString>)>;
static ORIGINAL_TRUST: OnceLock<Variables> = OnceLock::new();

pub fn system_roots() -> &'static [CertificateDer<'static>] {
    static ROOTS: OnceLock<Vec<CertificateDer<'static>>> = OnceLock::new();
    ROOTS.get_or_init(|| rustls_native_certs::load_native_certs().certs)
}

/// For a database with no authority of its own, while those of the system are hidden for another's sake.
pub fn hidden_system_roots_as_pem() -> Vec<u8> {
    let roots = system_roots().iter().filter(|_| system_roots_are_hidden()).map(|root| STANDARD.encode(root));
    roots
        .flat_map(|root| format!("-----BEGIN CERTIFICATE-----\n{root}\n-----END CERTIFICATE-----\n").into_bytes())
        .collect()
}

/// sqlx adds a named authority to the system's, where it must replace them, and it has no setting for
/// that. It finds the system's through two variables, so those are pointed at nothing.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn hide_system_roots() {
    system_roots();
    ORIGINAL_TRUST.get_or_init(|| ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(|name| (name, std::env::var_os(name))).into());
    unsafe {
        std::env::set_var("SSL_CERT_FILE", "/dev/null");
        std::env::remove_var("SSL_CERT_DIR");
    }
}

pub fn system_roots_are_hidden() -> bool {
    ORIGINAL_TRUST.get().is_some()
}

/// What a child process must have put back.
pub fn original_trust_variables() -> Variables {
    ORIGINAL_TRUST.get().cloned().unwrap_or_default()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let certificates = read.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!certificates.is_empty(), "no PEM certificate in {}", path.display());
    Ok(certificates)
}
