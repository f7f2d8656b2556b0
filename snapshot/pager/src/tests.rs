#![allow(unsafe_code, reason = "writes to memory as a guest would")]

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use thawbox_snapshot::{
    BLOCK_PAGES, ChangeSink, LayerStack, LayerWriter, Manifest, PAGE, Page, Pages, VmSize, WorkingSet,
};
use thawbox_store::{Blobs, Digest};

use crate::{Coverage, Memory, SharedPageCache};

const BYTES: u64 = 4 * BLOCK_PAGES * PAGE as u64;

#[derive(Default)]
struct Changes {
    changed: Vec<(u64, u8)>,
    zeroed: Pages,
}

impl ChangeSink for Changes {
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()> {
        self.changed.push((number, content[0]));
        Ok(())
    }

    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()> {
        self.zeroed.add(pages);
        Ok(())
    }
}

fn save(memory: &Memory) -> Changes {
    let mut changes = Changes::default();
    memory.save(&mut changes).unwrap();
    changes
}

fn write(memory: &Memory, page: u64, fill: u8) {
    let (address, bytes) = memory.mapping().span(page..page + 1);
    // SAFETY: the page is mapped and writable, and nothing else uses it.
    unsafe { address.cast::<u8>().write_bytes(fill, bytes) };
}

fn read(memory: &Memory, page: u64) -> u8 {
    let mut content = [0; PAGE];
    memory.mapping().read(page, &mut content);
    content[0]
}

#[test]
fn a_save_holds_what_changed_since_the_last_one_that_was_committed() {
    let memory = Memory::blank(BYTES).unwrap();
    write(&memory, 3, 1);
    write(&memory, 4, 2);
    assert_eq!(save(&memory).changed, [(3, 1), (4, 2)]);
    assert_eq!(save(&memory).changed, [(3, 1), (4, 2)]);
    memory.commit_save();

    write(&memory, 3, 0);
    write(&memory, 4, 2);
    write(&memory, 900, 3);
    let second = save(&memory);
    assert_eq!(second.changed, [(900, 3)]);
    assert!(second.zeroed.contains(3) && !second.zeroed.contains(4));
    memory.commit_save();

    write(&memory, 3, 1);
    assert_eq!(save(&memory).changed, [(3, 1)]);
}

#[test]
fn clones_of_a_staged_snapshot_keep_their_writes_to_themselves() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = LayerWriter::new(&Blobs::new(folder.path().join("blobs")), BYTES).unwrap();
    writer.change(1, &[1; PAGE]).unwrap();
    writer.change(BLOCK_PAGES, &[2; PAGE]).unwrap();
    let layer = writer.finish().unwrap().unwrap();
    let manifest = Manifest {
        size: VmSize { cpus: 1, memory: BYTES, disk: 0 },
        image: Digest::of(b""),
        memory: vec![layer.digest],
        disk: vec![],
        vm_state: vec![],
        agent_version: 1,
        working_sets: vec![WorkingSet::default()],
    };
    let cache = SharedPageCache::new(folder.path().join("stage"));
    assert!(cache.open(&manifest, Coverage::Whole).is_none());
    cache.prepare(&manifest, Coverage::Whole, &mut LayerStack::open(&[layer.path]).unwrap()).unwrap();
    let staged = cache.open(&manifest, Coverage::Whole).unwrap();
    cache.remove(&manifest);
    let allocated = staged.file.metadata().unwrap().blocks() * 512;
    assert!(allocated >= 2 * BLOCK_PAGES * PAGE as u64, "a clone that reads zeros would need more room");
    let [first, second] = [(); 2].map(|()| Memory::restore(BYTES, &staged, None).unwrap());

    write(&first, 1, 9);
    first.discard(BLOCK_PAGES - 1..2 * BLOCK_PAGES + 1).unwrap();
    assert_eq!([read(&first, 1), read(&first, BLOCK_PAGES)], [9, 0]);
    assert_eq!([read(&second, 1), read(&second, BLOCK_PAGES)], [1, 2]);

    let changed = save(&first);
    let unchanged = save(&second);
    assert_eq!(changed.changed, [(1, 9)]);
    assert!(changed.zeroed.contains(BLOCK_PAGES));
    assert!(unchanged.changed.is_empty() && !unchanged.zeroed.contains(BLOCK_PAGES));
}
