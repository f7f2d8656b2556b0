//! The empty ext4 file system that takes a sandbox's writes.

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use thawbox_store::IoContext;

use crate::{Error, programs};

/// The sizes that a disk may have.
pub const DISK_BYTES: RangeInclusive<u64> = 16 << 20..=1 << 40;

const UUID: &str = "74686177-626f-4878-8064-69736b000001";
const CREATION_TIME: &str = "1754697600";
/// `uninit_bg` leaves unused groups' bitmaps and inode tables unwritten. `sparse_super2` allows no backups.
const FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,\
                        large_file,sparse_super,sparse_super2,uninit_bg";
/// `discard` tells mke2fs that the file holds zeros. The option that says so outright takes version 1.47.
const EXTENDED_OPTIONS: &str = "num_backup_sb=0,lazy_itable_init=1,discard,root_owner=0:0";

/// Makes `path`, which must be missing or empty, a sparse file of `bytes` bytes that holds an empty ext4.
///
/// The content depends only on the size and on the version of e2fsprogs. A failure leaves the file empty.
pub fn format_disk(path: &Path, bytes: u64) -> Result<(), Error> {
    if !DISK_BYTES.contains(&bytes) {
        return Err(Error::DiskSize(bytes));
    }
    programs::require(programs::missing_for_disk())?;
    let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    let file = file.io_context("create", path)?;
    let metadata = file.metadata().io_context("inspect", path)?;
    if !metadata.is_file() || metadata.len() > 0 {
        return Err(Error::DiskExists(path.to_owned()));
    }
    file.set_len(bytes).io_context("extend", path)?;
    run_mke2fs(&file, path).inspect_err(|_| {
        if let Err(error) = file.set_len(0) {
            tracing::debug!(%error, ?path, "cannot empty a disk that failed to be formatted");
        }
    })
}

fn run_mke2fs(file: &File, path: &Path) -> Result<(), Error> {
    let output = programs::command("mke2fs")
        .env("MKE2FS_CONFIG", "/dev/null")
        .env("E2FSPROGS_FAKE_TIME", CREATION_TIME)
        .args(["-q", "-F", "-T", "default", "-b", "4096", "-m", "0", "-U", UUID, "-O", FEATURES])
        // An inode for every two blocks, with room in it for overlayfs's attributes.
        .args(["-i", "8192", "-I", "256"])
        // The groups of the largest disk keep their tables together, so no other group needs a bitmap yet.
        .args(["-G", "8192"])
        .args(["-E", &format!("{EXTENDED_OPTIONS},hash_seed={UUID}")])
        // e2fsprogs reads options out of a path that holds a question mark, so it does not get the real one.
        .arg("/proc/self/fd/0")
        .stdin(file.try_clone().io_context("open", path)?)
        .output()
        .io_context("run", "mke2fs")?;
    if output.status.success() {
        return Ok(());
    }
    let output = format!("{}({})", String::from_utf8_lossy(&output.stderr), output.status);
    Err(Error::Program { action: "format a disk", program: "mke2fs", output })
}
