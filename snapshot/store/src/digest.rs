//! BLAKE3 digests.

use std::fmt;
use std::fs::Metadata;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// A BLAKE3 digest. It prints as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The digest of a list, which differs from that of any other way to cut the same bytes.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The digest of all that `reader` yields.
    pub fn of_reader(reader: impl Read) -> io::Result<Self> {
        Ok(Self(blake3::Hasher::new().update_reader(reader)?.finalize().into()))
    }

    /// Names one state of one file, without reading it. Nobody can set back the change time that it includes.
    pub(crate) fn of_inode(file: &Metadata) -> Self {
        let times = [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()].map(i64::to_le_bytes);
        let place = [file.dev(), file.ino(), file.len()].map(u64::to_le_bytes);
        Self::of_parts(&[times.as_flattened(), place.as_flattened()])
    }

    /// Reads the printed form.
    pub fn parse(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().map(|hash| Self(hash.into()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(formatter)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
