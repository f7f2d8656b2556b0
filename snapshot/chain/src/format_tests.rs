//! The stored format, written here and read by `thawbox-snapshot`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use thawbox_snapshot::{
    Envelope, Error, Index, Layer, LayerStack, Manifest, PAGE, Pages, VmSize, WorkingSet, Workload,
};
use thawbox_store::{Blobs, Digest, Durability};

use crate::LayerWriter;

const PAGES: u64 = 64;

/// Writes a layer in which each listed page is filled with a byte. Zero discards it.
fn layer(blobs: &Blobs, pages: impl IntoIterator<Item = (u64, u8)>) -> PathBuf {
    let mut writer = LayerWriter::new(blobs, PAGES * PAGE as u64, Durability::Synced).unwrap();
    for (number, fill) in pages {
        match fill {
            0 => writer.discard(number..number + 1).unwrap(),
            _ => writer.change(number, &[fill; PAGE]).unwrap(),
        }
    }
    writer.finish().unwrap().unwrap().path
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<u8>, Error> {
    let mut stack = LayerStack::open(paths)?;
    let mut page = [0xee; PAGE];
    let fill_of = |number| {
        stack.read(number, &mut page)?;
        assert_eq!(page, [page[0]; PAGE]);
        Ok(page[0])
    };
    (0..PAGES).map(fill_of).collect()
}

#[test]
fn a_deep_stack_reads_as_its_changes_applied_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = Blobs::new(folder.path().to_owned());
    let mut model = vec![0; PAGES as usize];
    let mut paths = Vec::new();
    for generation in 0..50_u8 {
        let dice = [Digest::of(&[generation, 0]).0, Digest::of(&[generation, 1]).0].concat();
        let changes = (0..PAGES).zip(dice).filter(|(_, die)| die % 3 != 0);
        let changes: Vec<_> = changes.map(|(page, die)| (page, if die % 5 == 0 { 0 } else { die })).collect();
        for (page, fill) in &changes {
            model[*page as usize] = *fill;
        }
        paths.push(layer(&blobs, changes));
        assert_eq!(read_all(&paths).unwrap(), model);
    }
}

#[test]
fn damage_anywhere_in_a_layer_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = Blobs::new(folder.path().to_owned());
    let paths = [layer(&blobs, (0..6).map(|page| (page * 2, 7)))];
    let digest = Digest::parse(paths[0].file_name().unwrap().to_str().unwrap()).unwrap();
    let whole = fs::read(&paths[0]).unwrap();
    fs::set_permissions(&paths[0], Permissions::from_mode(0o600)).unwrap();

    let flipped = (0..6 * PAGE).step_by(1021).chain(6 * PAGE..whole.len()).map(|offset| {
        let mut bytes = whole.clone();
        bytes[offset] ^= 1;
        bytes
    });
    let another = fs::read(layer(&blobs, [(1, 1)])).unwrap();
    let resized = [vec![], whole[..whole.len() - 1].to_vec(), whole[PAGE..].to_vec(), another];
    for bytes in flipped.chain(resized) {
        fs::write(&paths[0], bytes).unwrap();
        assert!(read_all(&paths).unwrap_err().is_bad_snapshot());
        assert!(Layer::open_checked(&blobs, &digest).unwrap_err().is_bad_snapshot());
    }
}

#[test]
fn a_chunk_that_matches_its_digest_must_still_have_all_its_pages() {
    let digests = Digest::of(&[1; PAGE]).0.to_vec();
    let index = Index { changed: Pages::from_iter(Some(0..2)), discarded: Pages::default(), digests };
    let error = index.check(0, &[1; PAGE], &"it").unwrap_err();
    assert!(error.to_string().ends_with("its size does not match its index"), "{error}");
}

#[test]
fn a_writer_refuses_pages_out_of_order_or_range() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer =
        LayerWriter::new(&Blobs::new(folder.path().to_owned()), PAGES * PAGE as u64, Durability::Synced)
            .unwrap();
    writer.change(5, &[1; PAGE]).unwrap();
    for number in [5, 4, PAGES, u64::MAX] {
        assert!(matches!(writer.change(number, &[1; PAGE]), Err(Error::OutOfOrder)));
    }
    drop(writer);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn workload(program: &str, with_mounts: bool) -> Workload {
    Workload { program: program.into(), with_mounts }
}

fn manifest() -> Manifest {
    let set = |program| WorkingSet { workload: workload(program, false), ..WorkingSet::default() };
    Manifest {
        size: VmSize { cpus: 2, memory: 1 << 30, disk: 1 << 32 },
        image: Digest::of(b"image"),
        memory: vec![Digest::of(b"memory")],
        disk: vec![Digest::of(b"disk")],
        vm_state: b"state".to_vec(),
        agent_version: 1,
        working_sets: vec![
            WorkingSet { read: [1..4, 9..10].into_iter().collect(), ..set("") },
            set("python"),
        ],
    }
}

#[test]
fn the_fixtures_of_a_manifest_and_its_layers_are_read_and_written_again() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = Blobs::new(folder.path().join("blobs"));
    let stored = include_bytes!("../../fixtures/manifest-1");
    let read = Manifest::decode(stored, &"it").unwrap();
    let mut expected = Manifest { memory: read.memory.clone(), disk: read.disk.clone(), ..manifest() };
    expected.working_sets[0].written.add(2..3);
    expected.working_sets[0].image.add(7..8);
    assert_eq!(read, expected);
    assert_eq!(read.encode(), stored);

    let memory = [(1, b'a'), (2, b'b'), (3, b'c'), (4, 0), (5, 0), (9, b'd'), (10, b'e')];
    let layers = [
        (read.memory[0], &include_bytes!("../../fixtures/memory-1.layer")[..], &memory[..]),
        (read.disk[0], &include_bytes!("../../fixtures/disk-1.layer")[..], &[(0, 0), (1, 0), (63, b'z')][..]),
    ];
    let below = layer(&blobs, (0..PAGES).map(|page| (page, 1)));
    for (digest, stored, pages) in layers {
        let path = folder.path().join(digest.to_string());
        let mut expected = vec![1; PAGES as usize];
        fs::write(&path, stored).unwrap();
        for (page, fill) in pages {
            expected[*page as usize] = *fill;
        }
        assert_eq!(read_all(&[below.clone(), path]).unwrap(), expected);
        assert!(fs::read(layer(&blobs, pages.iter().copied())).unwrap() == stored);
    }
}

#[test]
fn the_fixture_of_a_disk_alone_opens_and_is_written_the_same() {
    let stored = include_bytes!("../../fixtures/manifest-1-disk-only");
    let manifest = Manifest::decode(stored, &"the fixture").unwrap();
    assert!(manifest.is_disk_only() && manifest.memory.is_empty());
    assert_eq!((manifest.disk.len(), manifest.size.disk), (3, 128 << 20));
    assert_eq!(manifest.encode(), stored);
}

#[test]
fn a_bad_manifest_is_refused_with_the_cause() {
    let cause = |bytes: &[u8]| Manifest::decode(bytes, &"it").unwrap_err().to_string();
    let mut bytes = manifest().encode();
    assert_eq!(Manifest::decode(&bytes, &"it").unwrap(), manifest());
    assert!(cause(&bytes[..20]).contains("cut short"));
    bytes[30] ^= 1;
    assert!(cause(&bytes).contains("checksum"));
    assert!(cause(b"some other program's file").contains("not a thawbox snapshot"));
    let future = Envelope { name: "snapshot", magic: *b"THAWSNAP", version: 2 };
    assert!(cause(&future.wrap(&"anything")).contains("format version 2"));
}

#[test]
fn a_program_gets_its_own_working_set_or_the_general_one() {
    let mut manifest = manifest();
    manifest.working_sets.push(WorkingSet { workload: workload("", true), ..WorkingSet::default() });
    for (wanted, expected) in [
        (workload("python3.11", false), workload("python", false)),
        (workload("node", false), workload("", false)),
        (workload("/bin/node", false), workload("", false)),
        (workload("python3.11", true), workload("", true)),
    ] {
        assert_eq!(manifest.working_set_for(&wanted).unwrap().workload, expected, "{wanted:?}");
    }
}

#[test]
fn a_workload_with_mounts_is_stored_with_a_leading_slash() {
    let stored = b"\x07/python";
    assert_eq!(postcard::from_bytes::<Workload>(stored).unwrap(), workload("python", true));
    assert_eq!(postcard::to_stdvec(&workload("python", true)).unwrap(), stored);
}

#[test]
fn a_size_outside_the_limits_is_refused() {
    let size = manifest().size;
    assert_eq!(size.check(), Ok(()));
    assert_eq!(VmSize { cpus: 33, ..size }.check(), Err("that many vCPUs"));
    assert_eq!(VmSize { memory: size.memory + PAGE as u64, ..size }.check(), Err("that size of memory"));
    assert_eq!(VmSize { disk: 2 * VmSize::MAX_DISK, ..size }.check(), Err("that size of disk"));
}
