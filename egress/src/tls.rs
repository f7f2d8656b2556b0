//! Ends the guest's TLS under the sandbox's own authority, and speaks TLS to the server in its place.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier, WantsVersions,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Error;
use crate::host::Host;

const PROTOCOL: &[u8] = b"http/1.1";

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// In PEM, as is the key.
    pub certificate: String,
    pub key: String,
}

/// What servers' certificates are checked against: this machine's roots, which are read at the first use, and more.
pub struct Trust {
    extra: RootCertStore,
    connector: OnceLock<TlsConnector>,
}

impl Authority {
    /// With the `key` of an earlier one, it issues certificates that hold for those who trust that.
    pub fn new(key: Option<&str>) -> Result<Self, Error> {
        let key = key.map_or_else(KeyPair::generate, KeyPair::from_pem)?;
        let mut subject = named("thawbox sandbox authority", CertificateParams::default());
        subject.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        subject.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = subject.self_signed(&key)?.pem();
        Ok(Self { certificate, key: key.serialize_pem(), issuer: Issuer::new(subject, key) })
    }

    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        guest: S,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<S>> {
        let (certificate, key) = self.issue(host).map_err(io::Error::other)?;
        let config = with_defaults(ServerConfig::builder_with_provider)
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key.into());
        let mut config = config.map_err(io::Error::other)?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![PROTOCOL.into()], 0);
        TlsAcceptor::from(Arc::new(config)).accept(guest).await.map(forgiving)
    }

    fn issue(
        &self,
        host: &Host,
    ) -> Result<(CertificateDer<'static>, PrivatePkcs8KeyDer<'static>), rcgen::Error> {
        let mut subject = named("thawbox inspection", CertificateParams::new([host.to_string()])?);
        subject.use_authority_key_identifier_extension = true;
        subject.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok((subject.signed_by(&key, &self.issuer)?.into(), key.serialize_der().into()))
    }
}

impl Trust {
    pub fn new(files: &[PathBuf]) -> Result<Self, Error> {
        let mut extra = RootCertStore::empty();
        for file in files {
            let refuse = |problem: &dyn ToString| Error::Roots(file.clone(), problem.to_string());
            let roots = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            if extra.add_parsable_certificates(roots.map_err(|error| refuse(&error))?).0 == 0 {
                return Err(refuse(&"it has none in PEM"));
            }
        }
        Ok(Self { extra, connector: OnceLock::new() })
    }

    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        server: S,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<S>> {
        let connector = self.connector.get_or_init(|| {
            let mut roots = self.extra.clone();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let mut config = with_defaults(ClientConfig::builder_with_provider)
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.alpn_protocols = vec![PROTOCOL.into()];
            Arc::new(config).into()
        });
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        connector.connect(name, server).await.map(forgiving)
    }
}

fn with_defaults<S: ConfigSide>(
    builder: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("AWS-LC has them all")
}

fn named(name: &str, mut subject: CertificateParams) -> CertificateParams {
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::CommonName, name);
    subject
}

/// Many peers hang up without TLS's farewell. HTTP's own framing tells whether anything is missing.
fn forgiving<S: AsyncRead + AsyncWrite>(stream: S) -> impl AsyncRead + AsyncWrite + Unpin {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(Forgiving(reader), writer)
}

struct Forgiving<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Forgiving<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.0).poll_read(context, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn an_authority_made_from_the_fixture_of_a_key_is_trusted_as_the_earlier_one() {
        let earlier = Authority::new(Some(include_str!("../fixtures/authority.key"))).unwrap();
        let later = Authority::new(Some(&earlier.key)).unwrap();
        let mut extra = RootCertStore::empty();
        extra.add(CertificateDer::from_pem_slice(earlier.certificate.as_bytes()).unwrap()).unwrap();
        let trust = Trust { extra, connector: OnceLock::new() };

        let (host, (near, far)) = (Host::parse("example.com").unwrap(), tokio::io::duplex(64 << 10));
        let (mut server, mut client) =
            tokio::try_join!(later.accept(&host, near), trust.connect(&host, far)).unwrap();
        client.write_u8(7).await.unwrap();
        client.flush().await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 7);
    }
}
