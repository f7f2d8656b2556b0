//! Keeps the cached pages of volumes from outliving a snapshot.
//!
//! A `read` checks the cache against the file's length and modification time, but a mapping checks nothing.
//! Opening a file does both things that are needed: `close` writes its dirty pages to the host, and the first
//! `open` after a restore discards its pages, mapped ones too, because the host does not ask to keep them.
//!
//! Errors are ignored: a process can exit meanwhile, and a file that is gone from the host cannot be opened.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::mounts::{Device, device_of};
use crate::procfs::{descriptors, processes, stat_on};

/// Writes to the host the dirty pages of every file on `mount` that has a shared mapping.
pub fn write_back(mount: BorrowedFd) {
    let Ok(device) = device_of(mount) else { return };
    reopen(device, processes().flat_map(|process| mapped_files(&process, device, true)));
}

/// Discards the pages of every file on `mount` that is open or mapped. The others lose theirs when next opened.
pub fn discard(mount: BorrowedFd) {
    let Ok(device) = device_of(mount) else { return };
    let mapped = processes().flat_map(|process| mapped_files(&process, device, false));
    reopen(device, descriptors().chain(mapped));
}

/// Opens and closes each of the regular files on `device` that `links` lead to.
fn reopen(device: Device, links: impl Iterator<Item = PathBuf>) {
    let mut done = BTreeSet::new();
    for link in links {
        if let Some(stat) = stat_on(device, &link)
            && FileType::from_raw_mode(stat.stx_mode.into()).is_file()
            && !done.contains(&stat.stx_ino)
            && File::open(link).is_ok()
        {
            done.insert(stat.stx_ino);
        }
    }
}

/// The links in `/proc` to the files on `device` that a process has mapped.
fn mapped_files(process: &Path, device: Device, only_shared: bool) -> Vec<PathBuf> {
    let maps = fs::read(process.join("maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let wanted = |mapping: &Mapping| mapping.device == device && (mapping.is_shared || !only_shared);
    // Unlike the lines of `maps`, these names have no leading zeros.
    let link = |Mapping { start, end, .. }| process.join(format!("map_files/{start:x}-{end:x}"));
    maps.lines().filter_map(Mapping::parse).filter(wanted).map(link).collect()
}

/// A line of `/proc/PID/maps`.
#[derive(Debug, PartialEq)]
struct Mapping {
    start: u64,
    end: u64,
    is_shared: bool,
    device: Device,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let is_shared = fields.next()?.ends_with('s');
        let (major, minor) = fields.nth(1)?.split_once(':')?;
        Some(Self {
            start: u64::from_str_radix(start, 16).ok()?,
            end: u64::from_str_radix(end, 16).ok()?,
            is_shared,
            device: (u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
        })
    }
}
