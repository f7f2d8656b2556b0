//! Has the guest's programs trust the sandbox's certificate authority.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use thawbox_guest_protocol::network::{BUNDLE, PYTHON_FOLDER};

use crate::failure::Context;

/// `update-ca-certificates` takes it from here whenever it writes the bundle again.
const CA_FILE: &str = "/usr/local/share/ca-certificates/thawbox.crt";
/// Where distributions keep their roots.
const BUNDLES: [&str; 4] =
    [BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

/// Has the overlay copy the bundle and the folder of [`CA_FILE`] to the disk, so that no restored guest
/// has to. Neither changes. If this fails, [`install`] is only slower.
pub fn prepare() {
    let _ = open_bundle();
    if let Some(folder) = Path::new(CA_FILE).parent() {
        let _ = fs::metadata(folder).and_then(|old| fs::set_permissions(folder, old.permissions()));
    }
}

/// Replaces the certificate of any earlier sandbox that this guest has been.
pub fn install(certificate: &str) -> io::Result<()> {
    write(&Path::new(PYTHON_FOLDER).join("sitecustomize.py"), include_bytes!("sitecustomize.py"))?;
    let old = fs::read_to_string(CA_FILE).unwrap_or_default();
    match old.is_empty().then(open_bundle) {
        Some(Ok(bundle)) => append(bundle, certificate).cannot(format_args!("write {BUNDLE}"))?,
        _ => rewrite(&old, certificate)?,
    }
    if old == certificate { Ok(()) } else { write(CA_FILE.as_ref(), certificate.as_bytes()) }
}

fn open_bundle() -> io::Result<File> {
    File::options().read(true).append(true).open(BUNDLE)
}

fn append(mut bundle: File, certificate: &str) -> io::Result<()> {
    let mut last = [b'\n'];
    bundle.read_at(&mut last, bundle.metadata()?.len().saturating_sub(1))?;
    bundle.write_all([if last == [b'\n'] { "" } else { "\n" }, certificate].concat().as_bytes())
}

fn rewrite(old: &str, certificate: &str) -> io::Result<()> {
    let found = BUNDLES.into_iter().find_map(|path| Some((path, fs::read(path).ok()?)));
    let (path, mut bundle) = found.unwrap_or_default();
    // A fork or a resumed sandbox has it already, and programs that may be reading the bundle.
    if path == BUNDLE && old == certificate && bundle.ends_with(certificate.as_bytes()) {
        return Ok(());
    }
    if !old.is_empty() {
        bundle = String::from_utf8_lossy(&bundle).replace(old, "").into_bytes();
    }
    bundle.extend(bundle.last().filter(|last| **last != b'\n').map(|_| b'\n'));
    bundle.extend(certificate.bytes());
    write(BUNDLE.as_ref(), &bundle)
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let written = fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(path, content));
    written.cannot(format_args!("write {}", path.display()))
}
