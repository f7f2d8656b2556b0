//! The server's certificate.

use std::fmt::Display;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use thawbox_protocol::lock;

use crate::error::Error;
use crate::settings::Tls;

/// Its name in ALPN.
pub const HTTP2: &[u8] = b"h2";

pub struct Identity {
    files: Option<Tls>,
    acceptor: Mutex<Option<TlsAcceptor>>,
}

impl Identity {
    pub fn load(files: Option<Tls>) -> Result<Self, Error> {
        let identity = Self { files, acceptor: Mutex::default() };
        identity.reload().map(|()| identity)
    }

    /// If the files are not valid, what was read before stays.
    pub fn reload(&self) -> Result<(), Error> {
        let Some(Tls { certificate, key }) = &self.files else { return Ok(()) };
        let invalid = |what: &str, path: &Path, cause: &dyn Display| {
            Error::Invalid(format!("cannot use {path:?} as the TLS {what}: {cause}"))
        };
        let chain = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
            .map_err(|cause| invalid("certificate", certificate, &cause))?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| invalid("key", key, &cause))?;
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| invalid("key", key, &cause))?;
        config.alpn_protocols = vec![HTTP2.to_vec(), b"http/1.1".to_vec()];
        *lock(&self.acceptor) = Some(Arc::new(config).into());
        Ok(())
    }

    /// There is none if the server speaks plain HTTP.
    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        lock(&self.acceptor).clone()
    }
}
