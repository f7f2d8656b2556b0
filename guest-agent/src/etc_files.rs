//! `/etc/hostname` and `/etc/hosts`.
//!
//! Both are files in `/run`, mounted over the image's and kept open, so that renaming a clone walks no path
//! and writes nothing to the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::failure::Context;

const FOLDER: &str = "/run/thawbox";
/// Ends the one line of `/etc/hosts` that belongs to the agent.
const MARK: &[u8] = b"\t# set by thawbox\n";
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// A larger `/etc/hosts` is left as it is.
const MAX_HOSTS_BYTES: u64 = 1 << 20;

/// The files that hold the guest's name.
pub struct HostnameFiles {
    hostname: File,
    hosts: File,
}

impl HostnameFiles {
    pub fn mount() -> io::Result<Self> {
        let hosts = with_localhost(fs::read("/etc/hosts").unwrap_or_default());
        Ok(Self {
            hostname: bind_over_etc("hostname", b"").cannot("set up /etc/hostname")?,
            hosts: bind_over_etc("hosts", &hosts).cannot("set up /etc/hosts")?,
        })
    }

    pub fn rename(&self, name: &str) -> io::Result<()> {
        overwrite(&self.hostname, &[name.as_bytes(), b"\n"].concat())?;
        let length = self.hosts.metadata()?.len();
        if length > MAX_HOSTS_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut hosts = vec![0; length as usize];
        self.hosts.read_exact_at(&mut hosts, 0)?;
        overwrite(&self.hosts, &with_name(&hosts, name))
    }
}

/// Mounts a new file over the one in `/etc` that has this name.
pub fn bind_over_etc(name: &str, contents: &[u8]) -> io::Result<File> {
    let source = Path::new(FOLDER).join(name);
    let target = Path::new("/etc").join(name);
    fs::create_dir_all(FOLDER)?;
    let file = File::create_new(&source)?;
    overwrite(&file, contents)?;
    if target.is_symlink() {
        fs::remove_file(&target)?;
    }
    if !target.exists() {
        fs::create_dir_all("/etc")?;
        File::create(&target)?;
    }
    rustix::mount::mount_bind(&source, &target)?;
    Ok(file)
}

fn overwrite(file: &File, contents: &[u8]) -> io::Result<()> {
    file.write_all_at(contents, 0)?;
    file.set_len(contents.len() as u64)
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

fn with_localhost(hosts: Vec<u8>) -> Vec<u8> {
    let listed = lines(&hosts)
        .flat_map(|line| line.split(u8::is_ascii_whitespace).take_while(|word| !word.starts_with(b"#")))
        .any(|word| word == b"localhost");
    if listed { hosts } else { [LOCALHOST, &hosts].concat() }
}

fn with_name(hosts: &[u8], name: &str) -> Vec<u8> {
    let mut renamed: Vec<u8> = lines(hosts).filter(|line| !line.ends_with(MARK)).flatten().copied().collect();
    if renamed.last().is_some_and(|last| *last != b'\n') {
        renamed.push(b'\n');
    }
    [&renamed, b"127.0.1.1\t".as_slice(), name.as_bytes(), MARK].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_users_lines() {
        let mut hosts = with_name(b"127.0.0.1 localhost\n", "first");
        hosts.extend(b"10.0.0.1 mine");
        let expected = "127.0.0.1 localhost\n10.0.0.1 mine\n127.0.1.1\tsecond\t# set by thawbox\n";
        assert_eq!(String::from_utf8(with_name(&hosts, "second")).unwrap(), expected);
    }

    #[test]
    fn localhost_is_added_only_where_it_is_missing() {
        assert_eq!(with_localhost(b"127.0.0.1 localhost".into()), b"127.0.0.1 localhost");
        assert_eq!(with_localhost(b"# no localhost\n".into()), [LOCALHOST, b"# no localhost\n"].concat());
    }
}
