//! TLS inspection: terminates the guest's TLS with the sandbox's own CA, and opens a second TLS connection to the
//! server.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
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
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::Error;
use crate::host::Host;

const ALPN_HTTP1: &[u8] = b"http/1.1";
pub const ALPN_HTTP2: &[u8] = b"h2";

pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// In PEM, as is the key.
    pub certificate: String,
    pub key: String,
}

/// The roots that servers' certificates are checked against: the configured ones, and this machine's, which are
/// loaded on first use.
pub struct TrustStore {
    extra: RootCertStore,
    connector: OnceLock<TlsConnector>,
}

impl CertificateAuthority {
    /// Given the `key` of an earlier CA, it issues certificates that are valid for clients that trust that CA.
    pub fn new(key: Option<&str>) -> Result<Self, Error> {
        let key = key.map_or_else(KeyPair::generate, KeyPair::from_pem)?;
        let mut subject = named("thawbox sandbox authority", CertificateParams::default());
        subject.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        subject.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = subject.self_signed(&key)?.pem();
        Ok(Self { certificate, key: key.serialize_pem(), issuer: Issuer::new(subject, key) })
    }

    /// `protocol` is what the server has chosen by ALPN.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        protocol: Option<&[u8]>,
        guest: S,
    ) -> io::Result<TlsStream<S>> {
        let (certificate, key) = self.issue(host).map_err(io::Error::other)?;
        let config = with_defaults(ServerConfig::builder_with_provider)
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key.into());
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![protocol.unwrap_or(ALPN_HTTP1).into()];
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(guest).await.map(TlsStream::from)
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

impl TrustStore {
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

    /// The server is offered the versions of HTTP among the guest's `protocols`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        protocols: &[Vec<u8>],
        server: S,
    ) -> io::Result<TlsStream<S>> {
        let connector = self.connector.get_or_init(|| {
            let mut roots = self.extra.clone();
            let native = rustls_native_certs::load_native_certs();
            for error in &native.errors {
                tracing::debug!(%error, "cannot load some of this machine's root certificates");
            }
            roots.add_parsable_certificates(native.certs);
            let config = with_defaults(ClientConfig::builder_with_provider)
                .with_root_certificates(roots)
                .with_no_client_auth();
            Arc::new(config).into()
        });
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        let is_offered =
            |known: &Vec<u8>| protocols.contains(known) || protocols.is_empty() && known == ALPN_HTTP1;
        let offer = [ALPN_HTTP2, ALPN_HTTP1].map(Vec::from).into_iter().filter(is_offered);
        connector.with_alpn(offer.collect()).connect(name, server).await.map(TlsStream::from)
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

/// One of the two TLS streams of an inspected connection.
///
/// Many peers hang up without `close_notify`, and only the receiver knows whether its protocol needs one. So such an
/// end reads as an ordinary one, and the other stream then ends in the same way.
pub struct Mirrored<S> {
    stream: TlsStream<S>,
    is_truncated: Arc<AtomicBool>,
    is_other_truncated: Arc<AtomicBool>,
}

pub fn mirror<A, B>(first: TlsStream<A>, second: TlsStream<B>) -> (Mirrored<A>, Mirrored<B>) {
    let [of_first, of_second] = <[Arc<AtomicBool>; 2]>::default();
    (
        Mirrored { stream: first, is_truncated: of_first.clone(), is_other_truncated: of_second.clone() },
        Mirrored { stream: second, is_truncated: of_second, is_other_truncated: of_first },
    )
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Mirrored<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.is_truncated.fetch_or(read.is_err(), Ordering::Relaxed);
        match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Mirrored<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if !self.is_other_truncated.load(Ordering::Relaxed) {
            return Pin::new(&mut self.stream).poll_shutdown(context);
        }
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        Pin::new(self.stream.get_mut().0).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn an_authority_made_from_the_fixture_of_a_key_is_trusted_as_the_earlier_one() {
        let earlier = CertificateAuthority::new(Some(include_str!("../fixtures/authority.key"))).unwrap();
        let later = CertificateAuthority::new(Some(&earlier.key)).unwrap();
        let mut extra = RootCertStore::empty();
        extra.add(CertificateDer::from_pem_slice(earlier.certificate.as_bytes()).unwrap()).unwrap();
        let trust = TrustStore { extra, connector: OnceLock::new() };

        let host = Host::parse("example.com").unwrap();
        let (near, far) = tokio::io::duplex(64 << 10);
        let (mut server, mut client) =
            tokio::try_join!(later.accept(&host, None, near), trust.connect(&host, &[], far)).unwrap();
        client.write_u8(7).await.unwrap();
        client.flush().await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 7);
    }
}
