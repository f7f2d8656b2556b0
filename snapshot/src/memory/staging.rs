//! The pages that clones share, verified once and kept in a file in shared memory.
//!
//! The file is a sparse picture of the guest's memory, followed by a trailer that says which blocks it holds.
//! A block is staged whole, so a hole in it really is zeros: a monitor that fills the hole by reading it
//! changes nothing for the others. The file can be removed at any time, and is then staged again.

use std::fs::{self, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_store::{Digest, Draft, IoContext};

use super::{BLOCK_PAGES, blocks_around};
use crate::format::envelope::read_trailer;
use crate::{Error, Kind, Manifest, PAGE, Pages, Stack, pieces};

const KIND: Kind = Kind { name: "staged snapshot", magic: *b"THAWSTAG", version: 1 };
/// Older files are evicted to keep the folder under this size, and under half of its file system.
const BUDGET: u64 = 1 << 30;

/// How much of a snapshot is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The blocks that its working sets touch. A pager serves the others.
    WorkingSets,
    /// Everything, for hosts without userfaultfd.
    Whole,
}

/// An open staged file.
pub struct Staged {
    pub(super) file: File,
    pub(super) plan: Plan,
}

/// Whole blocks. Those in neither set hold only zeros.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub staged: Pages,
    pub paged: Pages,
}

/// A folder of staged files.
pub struct Stage(PathBuf);

impl Stage {
    /// The stage in `folder`, which should be in shared memory.
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Opens what was staged for a snapshot, read-only, unless it is missing or unusable.
    pub fn open(&self, manifest: &Manifest, extent: Extent) -> Option<Staged> {
        let path = self.path(manifest, extent);
        let file = File::open(&path).ok()?;
        let (envelope, bytes) = read_trailer(&file, &path).ok()?;
        let plan: Plan = KIND.unwrap(&envelope, &path.display()).ok()?;
        let fits =
            bytes == manifest.shape.memory && plan.staged.end().max(plan.paged.end()) <= bytes / PAGE as u64;
        let untouched = file.metadata().is_ok_and(|metadata| metadata.mtime() == 0);
        (fits && untouched).then_some(Staged { file, plan })
    }

    /// Stages a snapshot whose memory is `stack`, unless another process has.
    pub fn prepare(&self, manifest: &Manifest, extent: Extent, stack: &mut Stack) -> Result<(), Error> {
        if self.open(manifest, extent).is_some() {
            return Ok(());
        }
        let stored = stack.stored()?;
        if stored.end() > manifest.shape.memory / PAGE as u64 {
            return Err(Error::damaged("the snapshot", "its layers hold pages outside its memory"));
        }
        let plan = Plan::new(manifest, extent, &stored);
        let pages = stored.runs().flatten().filter(|page| plan.staged.contains(*page));
        let pages: Pages = pages.map(|page| page..page + 1).collect();
        // Before the lock, so that a slow download holds up no other snapshot.
        stack.expect(&pages)?;

        thawbox_store::create_private(&self.0)?;
        let turn = File::open(&self.0).doing("open", &self.0)?;
        turn.lock().doing("lock", &self.0)?;
        if self.open(manifest, extent).is_some() {
            return Ok(());
        }
        self.make_room(pages.count() * PAGE as u64)?;

        let path = self.path(manifest, extent);
        let draft = Draft::new(&self.0)?;
        let mut buffer = vec![[0; PAGE]; BLOCK_PAGES as usize];
        for run in pages.runs() {
            for Range { start, end } in pieces(run, BLOCK_PAGES) {
                let piece = &mut buffer[..(end - start) as usize];
                (start..end).zip(&mut *piece).try_for_each(|(number, page)| stack.read(number, page))?;
                draft.file().write_all_at(piece.as_flattened(), start * PAGE as u64).doing("write", &path)?;
            }
        }
        draft.file().write_all_at(&KIND.trailer(&plan).0, manifest.shape.memory).doing("write", &path)?;
        draft.file().set_permissions(Permissions::from_mode(0o400)).doing("protect", &path)?;
        // Any later write moves this time, and the file is then staged again.
        draft.file().set_modified(std::time::UNIX_EPOCH).doing("seal", &path)?;
        draft.publish(&path)?;
        Ok(())
    }

    /// Removes what was staged for a snapshot. Its running clones keep their pages.
    pub fn remove(&self, manifest: &Manifest) {
        for extent in [Extent::WorkingSets, Extent::Whole] {
            let _ = fs::remove_file(self.path(manifest, extent));
        }
    }

    fn path(&self, manifest: &Manifest, extent: Extent) -> PathBuf {
        self.0.join(format!("{}.{}", Digest::of(&manifest.encode()), extent as u8))
    }

    fn make_room(&self, needed: u64) -> Result<(), Error> {
        let space = |folder: &Path| {
            let space = rustix::fs::statvfs(folder).doing("inspect", folder);
            space.map(|space| (space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize))
        };
        let entries = fs::read_dir(&self.0).doing("list", &self.0)?.flatten();
        let mut files: Vec<_> =
            entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
        files.sort_by_key(|(metadata, _)| (metadata.ctime(), metadata.ctime_nsec()));
        let mut used: u64 = files.iter().map(|(metadata, _)| metadata.blocks() * 512).sum();
        for (metadata, path) in files {
            let (total, free) = space(&self.0)?;
            if used + needed <= BUDGET.min(total / 2) && needed < free {
                break;
            }
            let _ = fs::remove_file(path);
            used -= metadata.blocks() * 512;
        }
        if needed >= space(&self.0)?.1 {
            return Err(Error::NoRoom { folder: self.0.clone(), needed_mib: needed.div_ceil(1 << 20) });
        }
        Ok(())
    }
}

impl Plan {
    fn new(manifest: &Manifest, extent: Extent, stored: &Pages) -> Self {
        let hot = manifest.working_sets.iter().flat_map(|set| set.read.runs().chain(set.written.runs()));
        let also = stored.runs().filter(|_| extent == Extent::Whole);
        let staged: Pages = hot.chain(also).map(blocks_around).collect();
        let occupied: Pages = stored.runs().map(blocks_around).collect();
        let blocks = occupied.runs().flat_map(|run| pieces(run, BLOCK_PAGES));
        Self { paged: blocks.filter(|block| !staged.contains(block.start)).collect(), staged }
    }
}
