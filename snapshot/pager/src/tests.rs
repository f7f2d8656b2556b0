#![allow(unsafe_code, reason = "reads and writes memory as a guest would")]

use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

use tempfile::TempDir;
use thawbox_chain::{BlockSource, LayerWriter, Sharing, StoredLayer};
use thawbox_protocol::message;
use thawbox_protocol::monitor::{PageRequest, PageResponse, Tracing};
use thawbox_snapshot::{BLOCK_PAGES, ChangeSink, PAGE, Page, block_pages};
use thawbox_store::{Blobs, Durability};

use crate::{Filler, Loader, Memory, Pager, SharedCopies, pagemap};

const PAGES: u64 = 4 * BLOCK_PAGES;
const BYTES: u64 = PAGES * PAGE as u64;

/// Each page that a save has sent, with the byte that it is full of.
#[derive(Default)]
struct Changes(Vec<(u64, u8)>);

impl ChangeSink for Changes {
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()> {
        self.0.push((number, content[0]));
        Ok(())
    }

    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()> {
        self.0.extend(pages.map(|page| (page, 0)));
        Ok(())
    }
}

fn save(memory: &Memory) -> Vec<(u64, u8)> {
    let mut changes = Changes::default();
    // SAFETY: only this thread writes to it.
    unsafe { memory.save(&mut changes) }.unwrap();
    assert!(changes.0.is_sorted_by(|left, right| left.0 < right.0), "a layer's pages must rise");
    changes.0
}

fn write(memory: &Memory, pages: Range<u64>, fill: u8) {
    let (address, bytes) = memory.mapping().span(pages);
    // SAFETY: the pages are mapped and writable, and nothing else uses them.
    unsafe { address.cast::<u8>().write_bytes(fill, bytes) };
}

fn read(memory: &Memory, page: u64) -> u8 {
    // SAFETY: as above.
    unsafe { memory.mapping().span(page..page + 1).0.cast::<u8>().read_volatile() }
}

/// No pager, as on a host that refuses userfaultfd. Then, where this user may have one: one that cannot protect pages,
/// as on Linux 6.1, and this kernel's own. The tests on VMs always have the last.
fn pagers() -> Vec<Option<Pager>> {
    let old = Pager::new().ok().map(|mut pager| {
        pager.can_protect = false;
        pager
    });
    vec![None, old, Pager::new().ok()]
}

#[test]
fn the_saves_of_a_guest_add_up_to_its_memory_whichever_of_them_fail() {
    for (seed, pager) in (0..20).flat_map(|seed| pagers().into_iter().map(move |pager| (seed, pager))) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let memory = Memory::blank(BYTES, pager).unwrap();
        memory.mapping().use_huge_pages(0..PAGES, rng.bool());
        let mut stored = vec![0; PAGES as usize];
        let mut actual = stored.clone();
        let mut pending = None;
        for _ in 0..60 {
            let start = rng.u64(..PAGES);
            let pages = start..PAGES.min(start + rng.choice([1, 3, 40, 700]).unwrap());
            let (pages, fill) = match rng.u8(..8) {
                0 => {
                    let block = block_pages(start / BLOCK_PAGES);
                    memory.discard(block.clone()).unwrap();
                    (block, 0)
                }
                1 | 2 => {
                    let mut child = stored.clone();
                    for (page, fill) in save(&memory) {
                        child[page as usize] = fill;
                    }
                    assert!(child == actual, "seed {seed}");
                    pending = Some(child);
                    continue;
                }
                3 => {
                    if let Some(child) = pending.take() {
                        memory.commit_save();
                        stored = child;
                    }
                    continue;
                }
                _ => {
                    let fill = rng.u8(..3);
                    write(&memory, pages.clone(), fill);
                    (pages, fill)
                }
            };
            actual[pages.start as usize..pages.end as usize].fill(fill);
        }
    }
}

#[test]
fn a_save_leaves_out_what_has_not_changed_and_reads_no_protected_page() {
    for pager in pagers() {
        let can_protect = pager.as_ref().is_some_and(|pager| pager.can_protect);
        let memory = Memory::blank(BYTES, pager).unwrap();
        write(&memory, 0..2 * BLOCK_PAGES, 1);
        assert_eq!(save(&memory).len() as u64, 2 * BLOCK_PAGES);
        memory.commit_save();
        write(&memory, 600..601, 2);
        let examined = memory.mapping().touched().unwrap();
        assert_eq!(examined, memory.mapping().read_entries(pagemap().unwrap()).unwrap());
        assert_eq!(examined.private.count(), if can_protect { 1 } else { 2 * BLOCK_PAGES });
        assert_eq!(save(&memory), [(600, 2)]);
        memory.commit_save();
        assert_eq!(save(&memory), []);
    }
}

/// A shared layer with a page in each of two blocks and two in a third, under a layer that patches the third.
fn snapshot() -> (TempDir, Arc<BlockSource>) {
    // Where shared copies really are. None is made on a nearly full disk.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let layer = |pages: &[(u64, u8)]| {
        let blobs = Blobs::new(folder.path().join("blobs"));
        let mut writer = LayerWriter::new(&blobs, BYTES, Durability::Unsynced).unwrap();
        for &(page, fill) in pages {
            let written =
                if fill == 0 { writer.discard(page..page + 1) } else { writer.change(page, &[fill; PAGE]) };
            written.unwrap();
        }
        StoredLayer::Whole(Arc::new(writer.finish().unwrap().unwrap()))
    };
    let layers = [layer(&[(1, 1), (512, 2), (1024, 3), (1025, 4)]), layer(&[(1025, 0), (1026, 5)])];
    let source = BlockSource::new(&layers, BYTES, Sharing { layers: 1, ..Sharing::default() }).unwrap();
    (folder, Arc::new(source))
}

/// Answers requests for pages on a thread, as a supervisor would.
fn serve(source: &Arc<BlockSource>, copies: &Path) -> UnixStream {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let source = Arc::clone(source);
    let copies = copies.to_owned();
    thread::spawn(move || {
        while let Ok(request) = message::receive(&mut theirs) {
            match request {
                PageRequest::Share(blocks) => {
                    let plan = source.plan().clone();
                    let source = serve(&source, &copies);
                    Filler { copies: SharedCopies::new(copies.clone()), plan, source }.fill(&blocks).unwrap();
                    message::send(&mut theirs, &()).unwrap();
                }
                PageRequest::Send(parts) => {
                    for (block, part) in parts {
                        let (changes, content) = source.read(block, part).unwrap();
                        message::send(&mut theirs, &PageResponse::Ok(changes)).unwrap();
                        theirs.write_all(&content).unwrap();
                    }
                }
            }
        }
    });
    ours
}

/// `meanwhile` runs once the copies are open, and before any block is loaded.
fn restore(
    source: &Arc<BlockSource>,
    folder: &Path,
    pager: Option<Pager>,
    meanwhile: impl FnOnce(),
) -> Memory {
    let copies = SharedCopies::new(folder.into());
    let opened =
        source.plan().copies.iter().map(|name| copies.create(name).ok().and_then(|()| copies.open(name)));
    let opened = opened.collect();
    meanwhile();
    let memory = Memory::blank(BYTES, pager).unwrap();
    let loader =
        Loader::new(memory.clone(), &source.plan().blocks, opened, serve(source, folder), Tracing::Off);
    loader.unwrap().finish(|| {}, |error| panic!("{error}")).unwrap();
    memory
}

fn read_snapshot(memory: &Memory) -> [u8; 7] {
    [0, 1, 512, 1024, 1025, 1026, 1536].map(|page| read(memory, page))
}

const SNAPSHOT: [u8; 7] = [0, 1, 2, 3, 0, 5, 0];

#[test]
fn clones_share_a_snapshots_pages_and_keep_their_writes_to_themselves() {
    for pager in pagers() {
        let (folder, source) = snapshot();
        let copies = folder.path().join("copies");
        let first = restore(&source, &copies, pager.clone(), || {});
        write(&first, 1..2, 9);
        first.discard(BLOCK_PAGES - 1..2 * BLOCK_PAGES + 1).unwrap();
        assert_eq!(read_snapshot(&first), [0, 9, 0, 3, 0, 5, 0]);
        let changes = save(&first);
        assert_eq!(Vec::from_iter(changes.iter().filter(|change| change.1 != 0)), [&(1, 9)]);
        assert!(changes.contains(&(BLOCK_PAGES, 0)));

        let second = restore(&source, &copies, pager.and_then(|_| Pager::new().ok()), || {});
        assert_eq!(read_snapshot(&second), SNAPSHOT);
        let touched = second.mapping().touched().unwrap();
        assert!([1, 512, 1024].iter().all(|page| touched.shared.contains(*page)), "{touched:?}");
        assert!(save(&second).iter().all(|(page, _)| *page >= 3 * BLOCK_PAGES), "it has changed nothing");
    }
}

#[test]
fn a_guest_whose_copy_is_evicted_gets_its_blocks_privately() {
    for pager in pagers() {
        let (folder, source) = snapshot();
        let path = folder.path().join("copies");
        let memory = restore(&source, &path, pager, || {
            let copies = SharedCopies::new(path.clone());
            copies.evict(&source.plan().copies, true);
            assert_eq!(fs::read_dir(&path).unwrap().count(), 1, "a copy that is in use has gone");
            copies.evict(&source.plan().copies, false);
        });
        assert_eq!(read_snapshot(&memory), SNAPSHOT);
        assert_eq!(memory.mapping().touched().unwrap().shared.count(), 0);
    }
}
