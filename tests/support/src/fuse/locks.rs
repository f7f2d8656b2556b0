//! Requests for locks.

use super::{Client, Connection, File, Reply, SETLK};

pub const OWNER: u64 = 5;

/// A `fuse_lk_in`.
pub type Lock = [u64; 6];

pub fn whole(file: File, kind: i32) -> Lock {
    [file.handle, OWNER, 0, i64::MAX as u64, kind as u64, 1]
}

pub fn record(file: File, kind: i32) -> Lock {
    range(file, OWNER, kind, [0, 9])
}

pub fn range(file: File, owner: u64, kind: i32, [start, end]: [u64; 2]) -> Lock {
    [file.handle, owner, start, end, kind as u64, 0]
}

pub fn set(guest: &mut Client<impl Connection>, file: File, lock: Lock) -> Reply<()> {
    guest.ask(SETLK, file.node, &lock, &[]).map(drop)
}
