//! The pages that clones share, verified once and kept in a file in shared memory.
//!
//! The file is a sparse image of the guest's memory, followed by a trailer that says which blocks it holds.
//! A block is staged whole, and all its pages are allocated, zeros included. A guest that touched a hole would
//! need a new page of shared memory, and would crash if that were full. The file can be removed at any time, and is
//! then staged again.

use std::fs::{self, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use thawbox_snapshot::{BLOCK_PAGES, Envelope, LayerStack, Manifest, PAGE, Pages, pieces, read_trailer};
use thawbox_store::{AtomicFile, Digest, IoContext};

use crate::Error;

const ENVELOPE: Envelope = Envelope { name: "staged snapshot", magic: *b"THAWSTAG", version: 2 };
/// Older files are evicted to keep the folder under this size, and under half of its file system.
const MAX_BYTES: u64 = 1 << 30;

/// How much of a snapshot is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// The blocks that its working sets touch. A pager serves the others.
    WorkingSets,
    /// Everything, for hosts without userfaultfd.
    Whole,
}

/// An open staged file.
pub struct StagedFile {
    pub(crate) file: File,
    pub(crate) plan: Plan,
}

/// Whole blocks. Those in neither set hold only zeros.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub staged: Pages,
    pub paged: Pages,
}

/// A folder of staged files.
pub struct SharedPageCache(PathBuf);

impl SharedPageCache {
    /// The cache in `folder`, which should be in shared memory.
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Opens what was staged for a snapshot, read-only, unless it is missing or unusable.
    pub fn open(&self, manifest: &Manifest, coverage: Coverage) -> Option<StagedFile> {
        let path = self.path(manifest, coverage);
        let file = File::open(&path).ok()?;
        let (envelope, bytes) = read_trailer(&file, &path).ok()?;
        let plan: Plan = ENVELOPE.unwrap(&envelope, &path.display()).ok()?;
        let fits =
            bytes == manifest.size.memory && plan.staged.end().max(plan.paged.end()) <= bytes / PAGE as u64;
        let untouched = file.metadata().is_ok_and(|metadata| metadata.mtime() == 0);
        (fits && untouched).then_some(StagedFile { file, plan })
    }

    /// Stages a snapshot whose memory is `stack`, unless another process has.
    pub fn prepare(
        &self,
        manifest: &Manifest,
        coverage: Coverage,
        stack: &mut LayerStack,
    ) -> Result<(), Error> {
        if self.open(manifest, coverage).is_some() {
            return Ok(());
        }
        let stored = stack.stored()?;
        if stored.end() > manifest.size.memory / PAGE as u64 {
            return Err(thawbox_snapshot::Error::damaged(
                "the snapshot",
                "its layers hold pages outside its memory",
            )
            .into());
        }
        let plan = Plan::new(manifest, coverage, &stored);
        let pages = stored.runs().flatten().filter(|page| plan.staged.contains(*page));
        let pages: Pages = pages.map(|page| page..page + 1).collect();
        // Before the lock, so that a slow download holds up no other snapshot.
        stack.prefetch(&pages)?;

        thawbox_store::create_private(&self.0)?;
        let lock = File::open(&self.0).io_context("open", &self.0)?;
        lock.lock().io_context("lock", &self.0)?;
        if self.open(manifest, coverage).is_some() {
            return Ok(());
        }
        self.make_room(plan.staged.count() * PAGE as u64)?;

        let path = self.path(manifest, coverage);
        let file = AtomicFile::new(&self.0)?;
        for Range { start, end } in plan.staged.runs() {
            let [offset, length] = [start, end - start].map(|pages| pages * PAGE as u64);
            fallocate(file.file(), FallocateFlags::empty(), offset, length).io_context("write", &path)?;
        }
        let mut buffer = vec![[0; PAGE]; BLOCK_PAGES as usize];
        for run in pages.runs() {
            for Range { start, end } in pieces(run, BLOCK_PAGES) {
                let piece = &mut buffer[..(end - start) as usize];
                (start..end).zip(&mut *piece).try_for_each(|(number, page)| stack.read(number, page))?;
                file.file()
                    .write_all_at(piece.as_flattened(), start * PAGE as u64)
                    .io_context("write", &path)?;
            }
        }
        file.file()
            .write_all_at(&ENVELOPE.trailer(&plan).0, manifest.size.memory)
            .io_context("write", &path)?;
        file.file().set_permissions(Permissions::from_mode(0o400)).io_context("protect", &path)?;
        // Any later write moves this time, and the file is then staged again.
        file.file().set_modified(std::time::UNIX_EPOCH).io_context("seal", &path)?;
        file.publish(&path)?;
        Ok(())
    }

    /// Removes what was staged for a snapshot. Its running clones keep their pages.
    pub fn remove(&self, manifest: &Manifest) {
        for coverage in [Coverage::WorkingSets, Coverage::Whole] {
            let _ = fs::remove_file(self.path(manifest, coverage));
        }
    }

    fn path(&self, manifest: &Manifest, coverage: Coverage) -> PathBuf {
        self.0.join(format!("{}.{}", Digest::of(&manifest.encode()), coverage as u8))
    }

    fn make_room(&self, needed: u64) -> Result<(), Error> {
        let space = |folder: &Path| {
            let space = rustix::fs::statvfs(folder).io_context("inspect", folder);
            space.map(|space| (space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize))
        };
        let entries = fs::read_dir(&self.0).io_context("list", &self.0)?.flatten();
        let mut files: Vec<_> =
            entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
        files.sort_by_key(|(metadata, _)| (metadata.ctime(), metadata.ctime_nsec()));
        let mut used: u64 = files.iter().map(|(metadata, _)| metadata.blocks() * 512).sum();
        for (metadata, path) in files {
            let (total, free) = space(&self.0)?;
            if used + needed <= MAX_BYTES.min(total / 2) && needed < free {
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
    fn new(manifest: &Manifest, coverage: Coverage, stored: &Pages) -> Self {
        let hot = manifest.working_sets.iter().flat_map(|set| set.read.runs().chain(set.written.runs()));
        let also = stored.runs().filter(|_| coverage == Coverage::Whole);
        let staged: Pages = hot.chain(also).map(blocks_around).collect();
        let occupied: Pages = stored.runs().map(blocks_around).collect();
        let blocks = occupied.runs().flat_map(|run| pieces(run, BLOCK_PAGES));
        Self { paged: blocks.filter(|block| !staged.contains(block.start)).collect(), staged }
    }
}

fn blocks_around(pages: Range<u64>) -> Range<u64> {
    pages.start - pages.start % BLOCK_PAGES..pages.end.next_multiple_of(BLOCK_PAGES)
}
