//! How much a volume holds. A file counts with its length, holes included, and each name with one block.
//! A folder that is longer than its names cost counts with its length, since ext4 never shrinks one.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, Dir, FileType, Stat};
use rustix::io::Errno;

use crate::{Server, host};

/// What each name costs.
pub const BLOCK: u64 = 4096;
/// The host and other sandboxes change a volume too, so it is measured again: this often while it seems full,
/// ten times less often otherwise, and never for more than a tenth of the time.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
/// The most bytes of paths that a walk through a volume holds.
pub const MAX_PENDING_BYTES: usize = 64 << 20;

pub struct Quota {
    pub limit: Option<u64>,
    /// Of what has a name. It is measured at the first need, and follows the guest's changes from then on.
    named: Option<u64>,
    /// Of files that the guest has removed and still has open.
    pub orphaned: u64,
    /// When the last measurement ended, and how long to wait for the next.
    measured: Option<(Instant, Duration)>,
}

/// What a file of this length costs.
pub fn cost(length: u64) -> u64 {
    length.div_ceil(BLOCK).saturating_mul(BLOCK)
}

impl Quota {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, named: None, orphaned: 0, measured: None }
    }

    /// What is left. A volume that cannot be measured has nothing left.
    pub fn room(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.used().unwrap_or(u64::MAX)))
    }

    pub fn used(&self) -> Option<u64> {
        Some(self.named?.saturating_add(self.orphaned))
    }

    pub fn refund(&mut self, bytes: u64) {
        self.named = self.named.map(|named| named.saturating_sub(bytes));
    }

    /// Notes that `bytes` which were charged have no name, so that no measurement will find them.
    pub fn orphan(&mut self, bytes: u64) {
        self.refund(bytes);
        self.orphaned = self.orphaned.saturating_add(bytes);
    }
}

impl Server {
    /// Takes `bytes` from a volume's quota, before the change that needs them.
    pub(crate) fn charge(&mut self, index: usize, bytes: u64) -> Result<(), Errno> {
        let quota = &self.volumes[index].quota;
        if quota.limit.is_none() {
            return Ok(());
        }
        let factor = if bytes > quota.room() { 1 } else { 10 };
        if quota.measured.is_none_or(|(ended, interval)| ended.elapsed() >= factor * interval) {
            self.measure(index);
        }
        let quota = &mut self.volumes[index].quota;
        if bytes > quota.room() {
            return Err(Errno::DQUOT);
        }
        quota.named = quota.named.map(|named| named + bytes);
        Ok(())
    }

    fn measure(&mut self, index: usize) {
        let began = Instant::now();
        let volume = &mut self.volumes[index];
        let top = host::find(volume.root.as_fd(), volume.file.as_deref().unwrap_or_default());
        volume.quota.named = top.and_then(|top| disk_usage(top.as_fd())).ok().or(volume.quota.named);
        // Somebody else may have removed a file that the guest has open.
        for handle in self.handles.values() {
            if let Some(file) = handle.descriptor()
                && let Some(node) = self.nodes.all.get_mut(&handle.node)
                && node.volume == index
                && node.runtime.orphan.is_none()
                && let Some(stat) = volume.stat(file).ok().filter(|stat| stat.links == 0)
            {
                node.runtime.orphan = Some(Box::new(stat));
                volume.quota.orphaned = volume.quota.orphaned.saturating_add(cost(stat.size));
            }
        }
        volume.quota.measured = Some((Instant::now(), MEASURE_INTERVAL.max(9 * began.elapsed())));
    }
}

/// Measures a file or a tree, with one folder open at a time.
pub fn disk_usage(top: BorrowedFd) -> Result<u64, Errno> {
    let home = fs::fstat(top)?;
    let mut linked = BTreeSet::new();
    let mut content = |stat: &Stat| {
        let is_file = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
        let is_new = is_file && (stat.st_nlink == 1 || linked.insert((stat.st_dev, stat.st_ino)));
        if is_new { cost(stat.st_size as u64) } else { 0 }
    };
    let is_folder = |stat: &Stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
    let mut total = content(&home);
    let mut pending = Vec::from_iter(is_folder(&home).then(Vec::new));
    let mut room = MAX_PENDING_BYTES;
    while let Some(path) = pending.pop() {
        room += path.len();
        let folder = match host::find(top, &path).and_then(|folder| host::open_folder(folder.as_fd())) {
            Err(Errno::NOENT | Errno::NOTDIR) => continue,
            folder => folder?,
        };
        // Its own name has paid for one block.
        let length = cost(fs::fstat(&folder)?.st_size as u64).saturating_sub(BLOCK);
        let mut names = 0;
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let stat = match fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                _ if name == b"." || name == b".." => continue,
                stat => stat?,
            };
            names += BLOCK;
            total = total.saturating_add(content(&stat));
            // The guest cannot enter what is mounted inside a volume.
            if is_folder(&stat) && host::find(folder.as_fd(), name).is_ok() {
                let below = if path.is_empty() { name.into() } else { [&path, name].join(&b'/') };
                room = room.checked_sub(below.len()).ok_or(Errno::NOMEM)?;
                pending.push(below);
            }
        }
        total = total.saturating_add(length.max(names));
    }
    Ok(total)
}
