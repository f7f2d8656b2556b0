//! Has the guest's programs trust the sandbox's certificate authority.

use std::path::Path;
use std::{fs, io};

use thawbox_protocol::network::{BUNDLE, PYTHON_FOLDER};

use crate::failure::Context;

/// `update-ca-certificates` takes it from here whenever it writes the bundle again.
const OWN_COPY: &str = "/usr/local/share/ca-certificates/thawbox.crt";
/// Where distributions keep their roots.
const BUNDLES: [&str; 4] =
    [BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

/// It takes the place of any earlier sandbox's.
pub fn install(certificate: &str) -> io::Result<()> {
    let old = fs::read_to_string(OWN_COPY).unwrap_or_default();
    let mut bundle = BUNDLES.into_iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    if !old.is_empty() {
        bundle = String::from_utf8_lossy(&bundle).replace(&old, "").into_bytes();
    }
    bundle.extend(bundle.last().filter(|last| **last != b'\n').map(|_| b'\n'));
    bundle.extend(certificate.bytes());
    write(&Path::new(PYTHON_FOLDER).join("sitecustomize.py"), include_bytes!("sitecustomize.py"))?;
    write(BUNDLE.as_ref(), &bundle)?;
    write(OWN_COPY.as_ref(), certificate.as_bytes())
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, content));
    written.cannot(format_args!("write {}", path.display()))
}
