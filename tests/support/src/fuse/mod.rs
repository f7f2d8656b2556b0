//! A guest's side of FUSE, for the tests of the file server and of the device in front of it.
//!
//! Messages are laid out here from Linux's `fuse.h`, as 64-bit words and then texts, so that a mistake in the
//! server's own definitions cannot cancel out.
#![allow(missing_docs, reason = "most names are those of fuse.h")]

mod client;
pub mod locks;
mod operations;

pub use client::{Client, Connection};
use rustix::io::Errno;

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const SETXATTR: u32 = 21;
pub const REMOVEXATTR: u32 = 24;
pub const FLUSH: u32 = 25;
pub const INIT: u32 = 26;
pub const READDIR: u32 = 28;
pub const GETLK: u32 = 31;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
pub const CREATE: u32 = 35;
pub const FALLOCATE: u32 = 43;
pub const READDIRPLUS: u32 = 44;
pub const RENAME2: u32 = 45;
pub const COPY_FILE_RANGE: u32 = 47;
pub const SYNCFS: u32 = 50;
pub const TMPFILE: u32 = 51;

/// The node that holds the volumes.
pub const ROOT: u64 = 1;
/// The thread that makes every request.
pub const THREAD: u32 = 77;

pub const READ_ONLY: u32 = 0;
pub const WRITE_ONLY: u32 = 1;
pub const READ_WRITE: u32 = 2;
pub const EXCHANGE: u32 = 2;
pub const WHITEOUT: u32 = 4;

pub type Reply<T = Vec<u8>> = Result<T, Errno>;
/// A folder's node, and a name in it.
pub type At<'a> = (u64, &'a str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct File {
    pub node: u64,
    pub handle: u64,
}

/// Two 32-bit fields.
pub fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

pub fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(bytes[offset..][..8].try_into().unwrap())
}

pub fn message(opcode: u32, unique: u64, node: u64, words: &[u64], texts: &[&str]) -> Vec<u8> {
    let length = 40 + 8 * words.len() + texts.iter().map(|text| text.len() + 1).sum::<usize>();
    let header = [pair(length as u32, opcode), unique, node, 0, THREAD.into()];
    let words = header.iter().chain(words).flat_map(|word| word.to_le_bytes());
    words.chain(texts.iter().flat_map(|text| text.bytes().chain([0]))).collect()
}
