//! How much a share holds. A file counts with its length, holes included, and each name with one block.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, Dir, FileType, Stat};
use rustix::io::Errno;

use crate::host;

pub const BLOCK: u64 = 4096;
/// A share that seems full is measured again, in case the host has made room, but not more often than this,
/// nor for more than a tenth of the time.
const REST: Duration = Duration::from_secs(1);

pub struct Quota {
    pub limit: Option<u64>,
    /// Of what has a name. It is measured at the first need, and follows the guest's changes from then on.
    named: Option<u64>,
    /// Of files that the guest has removed and still has open.
    pub orphaned: u64,
    next_survey: Instant,
}

/// What a file of this length costs.
pub fn cost(length: u64) -> u64 {
    length.div_ceil(BLOCK).saturating_mul(BLOCK)
}

impl Quota {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, named: None, orphaned: 0, next_survey: Instant::now() }
    }

    /// What is left. A share that cannot be measured has nothing left.
    pub fn room(&self) -> u64 {
        let used = self.named.unwrap_or(u64::MAX).saturating_add(self.orphaned);
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(used))
    }

    /// Takes `bytes`, before the change that needs them. `top` finds what is shared.
    pub fn charge(&mut self, bytes: u64, top: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<(), Errno> {
        if self.limit.is_none() {
            return Ok(());
        }
        let now = Instant::now();
        if (self.named.is_none() || bytes > self.room()) && now >= self.next_survey {
            self.named = top().and_then(|top| survey(top.as_fd())).ok().or(self.named);
            self.next_survey = Instant::now() + REST.max(9 * now.elapsed());
        }
        if bytes > self.room() {
            return Err(Errno::DQUOT);
        }
        self.named = self.named.map(|named| named + bytes);
        Ok(())
    }

    pub fn refund(&mut self, bytes: u64) {
        self.named = self.named.map(|named| named.saturating_sub(bytes));
    }

    /// Notes that `bytes` which were charged have no name, so that no survey will find them.
    pub fn orphan(&mut self, bytes: u64) {
        self.refund(bytes);
        self.orphaned = self.orphaned.saturating_add(bytes);
    }
}

/// Measures a file or a tree, with one folder open at a time.
fn survey(top: BorrowedFd) -> Result<u64, Errno> {
    let (home, mut linked) = (fs::fstat(top)?, BTreeSet::new());
    let mut content = |stat: &Stat| {
        let is_file = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
        let is_new = is_file && (stat.st_nlink == 1 || linked.insert((stat.st_dev, stat.st_ino)));
        if is_new { cost(stat.st_size as u64) } else { 0 }
    };
    let is_folder = |stat: &Stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
    let (mut total, mut ahead) = (content(&home), Vec::from_iter(is_folder(&home).then(Vec::new)));
    while let Some(path) = ahead.pop() {
        let folder = host::open_folder(host::find(top, &path)?.as_fd())?;
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let stat = match fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                _ if name == b"." || name == b".." => continue,
                stat => stat?,
            };
            total = total.saturating_add(BLOCK).saturating_add(content(&stat));
            // The guest cannot enter what is mounted inside a share.
            if is_folder(&stat) && host::find(folder.as_fd(), name).is_ok() {
                ahead.push(if path.is_empty() { name.into() } else { [&path, name].join(&b'/') });
            }
        }
    }
    Ok(total)
}
