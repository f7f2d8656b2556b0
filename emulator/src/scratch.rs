//! The emulated host's scratch disk.

use std::fs::File;
use std::path::Path;

use thawbox_store::IoContext;

use crate::Error;
use crate::programs::MKE2FS;

/// Mounting takes longer the larger the disk is.
const MAX_BYTES: u64 = 512 << 30;
const MIN_BYTES: u64 = 1 << 30;

/// An empty ext4 file system in a sparse, nameless file, about as large as the disk that holds `folder`.
pub(crate) fn create(folder: &Path) -> Result<File, Error> {
    let disk = tempfile::tempfile_in(folder).io_context("create a scratch disk in", folder)?;
    let real = rustix::fs::fstatvfs(&disk).io_context("measure", folder)?;
    let bytes = real.f_blocks.saturating_mul(real.f_frsize).clamp(MIN_BYTES, MAX_BYTES);
    disk.set_len(bytes).io_context("size the scratch disk in", folder)?;
    let handle = disk.try_clone().map_err(Error::system("duplicate a descriptor"))?;
    MKE2FS.run("check that the cache folder's disk has room", |command| {
        // Nothing here outlives a crash, so it needs no journal, checksums or spare superblocks. When the
        // real disk is full, writes of metadata are lost, and carrying on could give two guests the same blocks.
        command
            .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-i", "131072", "-m", "0", "-e", "panic"])
            .args(["-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg,sparse_super2"])
            .args(["-E", "lazy_itable_init=1,num_backup_sb=0,nodiscard", "/proc/self/fd/0"])
            .stdin(handle)
    })?;
    Ok(disk)
}
