//! What wraps every stored structure: 8 bytes of magic, a `u32` version, a postcard body, and a digest of
//! all three. In a file that starts with pages, the envelope follows them, and its `u64` length ends the file.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use thawbox_store::{Digest, IoContext};

use crate::Error;

/// Enough for the index of a full 1 TiB layer.
const MAX_TRAILER: u64 = 4 << 30;

/// A kind of stored structure, at one version.
pub struct Envelope {
    /// What to call it in errors.
    pub name: &'static str,
    /// Its first bytes.
    pub magic: [u8; 8],
    /// The version that this release writes and reads.
    pub version: u32,
}

impl Envelope {
    /// Encodes `body`.
    pub fn wrap(&self, body: &impl Serialize) -> Vec<u8> {
        let header = [&self.magic[..], &self.version.to_le_bytes()].concat();
        let mut bytes = postcard::to_extend(body, header).expect("plain data always encodes");
        let digest = Digest::of(&bytes);
        bytes.extend(digest.0);
        bytes
    }

    /// Checks and decodes `bytes`, which errors call `what`.
    pub fn unwrap<T: DeserializeOwned>(&self, bytes: &[u8], what: &dyn Display) -> Result<T, Error> {
        let cut_short = || Error::damaged(what, "it is cut short");
        let (magic, rest) = bytes.split_first_chunk().ok_or_else(cut_short)?;
        if *magic != self.magic {
            return Err(Error::Foreign { what: what.to_string(), kind: self.name });
        }
        let (version, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let (body, digest) = rest.split_last_chunk().ok_or_else(cut_short)?;
        if Digest::of(&bytes[..bytes.len() - digest.len()]) != Digest(*digest) {
            return Err(Error::damaged(what, "it does not match its checksum"));
        }
        let found = u32::from_le_bytes(*version);
        if found != self.version {
            return Err(Error::Version { what: what.to_string(), found, known: self.version });
        }
        postcard::from_bytes(body).map_err(|_| Error::damaged(what, "it cannot be decoded"))
    }

    /// Encodes `body` for the end of a file, and returns the envelope's digest too.
    pub fn trailer(&self, body: &impl Serialize) -> (Vec<u8>, Digest) {
        let mut bytes = self.wrap(body);
        let digest = digest_in(&bytes);
        bytes.extend((bytes.len() as u64).to_le_bytes());
        (bytes, digest)
    }
}

/// Reads the envelope at the end of a file, unchecked, and tells how many bytes come before it.
pub fn read_trailer(file: &File, path: &Path) -> Result<(Vec<u8>, u64), Error> {
    let cut_short = || Error::damaged(path.display(), "it is cut short, or its end is overwritten");
    let mut length = [0; 8];
    // `File::metadata` would use statx, which takes paths too, so the jail forbids it.
    let size = rustix::fs::fstat(file).io_context("inspect", path)?.st_size as u64;
    let end = size.checked_sub(8).ok_or_else(cut_short)?;
    file.read_exact_at(&mut length, end).io_context("read", path)?;
    let length = u64::from_le_bytes(length);
    let start = end.checked_sub(length).filter(|_| length <= MAX_TRAILER).ok_or_else(cut_short)?;
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start).io_context("read", path)?;
    Ok((bytes, start))
}

pub(crate) fn digest_in(envelope: &[u8]) -> Digest {
    Digest(envelope.last_chunk().copied().unwrap_or_default())
}
