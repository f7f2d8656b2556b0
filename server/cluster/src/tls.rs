//! Mutual TLS between the servers. All derive the same certificate from the cluster's key, and trust only that one.

use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::MasterKey;

/// The name in the certificate.
pub const SERVER_NAME: &str = "server.thawbox.internal";
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8, as in section 10.3 of RFC 8410.
const PKCS8_HEADER: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// The settings with which a server connects to the others, and those with which it accepts them.
pub fn configs(key: &MasterKey) -> (ClientConfig, ServerConfig) {
    let make = || {
        let secret = PrivatePkcs8KeyDer::from([&PKCS8_HEADER[..], &key.derive(&["tls"])].concat());
        let pair = KeyPair::from_pkcs8_der_and_sign_algo(&secret, &PKCS_ED25519)?;
        let chain = vec![CertificateParams::new([SERVER_NAME.into()])?.self_signed(&pair)?.der().clone()];
        let secret = PrivateKeyDer::from(secret);
        let mut roots = RootCertStore::empty();
        roots.add(chain[0].clone())?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), secret.clone_key())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, secret)?;
        Ok::<_, Box<dyn std::error::Error>>((client, server))
    };
    make().expect("any 32 bytes are a key")
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    async fn accepts(server: ServerConfig, client: ClientConfig) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connecting = TlsConnector::from(Arc::new(client)).connect(SERVER_NAME.try_into().unwrap(), near);
        tokio::join!(TlsAcceptor::from(Arc::new(server)).accept(far), connecting).0.is_ok()
    }

    #[tokio::test]
    async fn only_servers_with_the_same_key_connect() {
        let own = || configs(&MasterKey::new(&"a".repeat(32), "a").unwrap());
        let other = configs(&MasterKey::new(&"b".repeat(32), "a").unwrap());
        assert!(accepts(own().1, own().0).await);
        assert!(!accepts(other.1, own().0).await);
        let mut impostor = own().0;
        impostor.client_auth_cert_resolver = other.0.client_auth_cert_resolver;
        assert!(!accepts(own().1, impostor).await);
    }
}
