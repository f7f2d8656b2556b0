//! A certificate for the server's domain, from an authority that can sign for nothing else.

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use thawbox_state::Home;
use thawbox_store::AtomicFile;
use time::{Duration, OffsetDateTime};

use crate::error::Error;
use crate::settings::Tls;

/// Apple's systems refuse a certificate that lasts longer.
const SERVER_DAYS: i64 = 820;
const AUTHORITY_DAYS: i64 = 20 * 365;
const PEM_LINE_BYTES: usize = 48;

/// Issues a new certificate for `host` and the names below it. The authority is made once for each host.
/// Also returns a file with the authority and this machine's roots, for clients.
pub fn issue(home: &Home, host: &str) -> Result<(Tls, PathBuf), Error> {
    let folder = home.path().join("tls").join(host);
    let failed =
        |cause: rcgen::Error| Error::Invalid(format!("cannot make a certificate for {host:?}: {cause}"));
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        AtomicFile::write_whole(&path, text.as_bytes()).map(|()| path).map_err(thawbox_api::Error::from)
    };
    let mut authority =
        parameters(Vec::new(), &format!("thawbox for {host}"), AUTHORITY_DAYS).map_err(failed)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
    authority.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(host.into())],
        excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
    });
    let stored = ["authority.key", "authority.pem"].map(|name| fs::read_to_string(folder.join(name)));
    let (key, root) = match stored {
        [Ok(key), Ok(root)] => (KeyPair::from_pem(&key).map_err(failed)?, root),
        _ => {
            let key = KeyPair::generate().map_err(failed)?;
            let root = authority.self_signed(&key).map_err(failed)?.pem();
            write("authority.key", &key.serialize_pem())?;
            write("authority.pem", &root)?;
            (key, root)
        }
    };

    let mut own =
        parameters(vec![host.into(), format!("*.{host}")], "thawbox server", SERVER_DAYS).map_err(failed)?;
    own.use_authority_key_identifier_extension = true;
    own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let own_key = KeyPair::generate().map_err(failed)?;
    let certificate = own.signed_by(&own_key, &Issuer::new(authority, key)).map_err(failed)?;
    let files = Tls {
        certificate: write("server.pem", &certificate.pem())?,
        key: write("server.key", &own_key.serialize_pem())?,
    };

    let mut bundle = root;
    for other in rustls_native_certs::load_native_certs().certs {
        let lines = Vec::from_iter(other.chunks(PEM_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line)));
        bundle += &format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"));
    }
    Ok((files, write("bundle.pem", &bundle)?))
}

fn parameters(names: Vec<String>, common_name: &str, days: i64) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(days);
    Ok(parameters)
}
