//! The boot id, by which programs tell one machine's run from another's.
//!
//! The kernel makes its own once and cannot be told to forget it, so a file is mounted over that.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::sync::Mutex;

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_protocol::lock;

use crate::system::{NOSUID_NODEV_NOEXEC, mount};

const TARGET: &str = "/proc/sys/kernel/random/boot_id";
/// Only root may enter it.
const FOLDER: &str = "/run/thawbox/boot";
const SOURCE: &str = "/run/thawbox/boot/id";
/// A user namespace may mount a `/proc` of its own only while some other has nothing mounted over its files.
const UNCOVERED_PROC: &str = "/run/thawbox/boot/proc";

/// The file that programs read as the boot id.
pub struct BootId {
    file: File,
    /// The sandbox whose id the file holds.
    sandbox: Mutex<String>,
}

impl BootId {
    /// The file is empty until the first [`Self::assign`].
    pub fn mount() -> io::Result<Self> {
        DirBuilder::new().mode(0o700).create(FOLDER)?;
        mount("proc", UNCOVERED_PROC, "proc", NOSUID_NODEV_NOEXEC, "")?;
        let file = File::options().write(true).create_new(true).mode(0o444).open(SOURCE)?;
        rustix::mount::mount_bind(SOURCE, TARGET)?;
        Ok(Self { file, sandbox: Mutex::default() })
    }

    /// Makes a new id, unless the guest was already this sandbox. The kernel must have been reseeded first.
    pub fn assign(&self, sandbox: &str) -> io::Result<()> {
        let mut current = lock(&self.sandbox);
        if *current != sandbox {
            let mut random = [0; 16];
            getrandom(&mut random, GetRandomFlags::empty())?;
            self.file.write_all_at(&uuid_line(random), 0)?;
            sandbox.clone_into(&mut current);
        }
        Ok(())
    }
}

/// A UUID of version 4, as the kernel prints one.
fn uuid_line(mut bytes: [u8; 16]) -> Vec<u8> {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    let digits = format!("{:032x}\n", u128::from_be_bytes(bytes));
    [0..8, 8..12, 12..16, 16..20, 20..33].map(|group| &digits[group]).join("-").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_the_version_and_variant_of_a_random_uuid() {
        assert_eq!(uuid_line([0; 16]), b"00000000-0000-4000-8000-000000000000\n");
        assert_eq!(uuid_line([0xff; 16]), b"ffffffff-ffff-4fff-bfff-ffffffffffff\n");
    }
}
