//! The files in `/etc` that the agent provides.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::failure::Context;

const FOLDER: &str = "/run/thawbox";
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// `/etc/hostname`. It is a file in `/run`, mounted over the image's and kept open, so that renaming a clone walks no
/// path and writes nothing to the disk.
pub struct HostnameFile(File);

impl HostnameFile {
    pub fn mount() -> io::Result<Self> {
        let source = Path::new(FOLDER).join("hostname");
        let target = Path::new("/etc/hostname");
        fs::create_dir_all(FOLDER)?;
        let file = File::create_new(&source)?;
        if target.is_symlink() || !target.exists() {
            replace(target, b"")?;
        }
        rustix::mount::mount_bind(&source, target)?;
        Ok(Self(file))
    }

    pub fn write(&self, name: &str) -> io::Result<()> {
        let line = format!("{name}\n");
        self.0.write_all_at(line.as_bytes(), 0)?;
        self.0.set_len(line.len() as u64)
    }
}

/// Adds `localhost` to `/etc/hosts`, if it is not there. The guest's own name is left to its name server.
pub fn complete_hosts() -> io::Result<()> {
    update("/etc/hosts", with_localhost)
}

pub fn set_name_server(address: std::net::Ipv4Addr) -> io::Result<()> {
    update("/etc/resolv.conf", |_| format!("nameserver {address}\n").into())
}

/// Writes only if the content changes.
fn update(path: &str, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
    let old = fs::read(path).unwrap_or_default();
    let new = change(&old);
    if new == old { Ok(()) } else { replace(path.as_ref(), &new).cannot(format_args!("write {path}")) }
}

/// An image may have a link there, to a file that only a service of its own would make.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    fs::create_dir_all("/etc")?;
    fs::write(path, content)
}

fn with_localhost(hosts: &[u8]) -> Vec<u8> {
    let is_listed = hosts
        .split(|byte| *byte == b'\n')
        .flat_map(|line| line.split(u8::is_ascii_whitespace).take_while(|word| !word.starts_with(b"#")))
        .any(|word| word == b"localhost");
    if is_listed { hosts.into() } else { [LOCALHOST, hosts].concat() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn localhost_is_added_only_where_it_is_missing() {
        assert_eq!(with_localhost(b"127.0.0.1 localhost"), b"127.0.0.1 localhost");
        assert_eq!(with_localhost(b"# no localhost\n"), [LOCALHOST, b"# no localhost\n"].concat());
    }
}
