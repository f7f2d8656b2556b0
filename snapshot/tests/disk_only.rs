//! The stored form of a manifest that has no memory.

use thawbox_snapshot::Manifest;

#[test]
fn the_fixture_of_a_disk_alone_opens_and_is_written_the_same() {
    let stored = include_bytes!("../fixtures/manifest-1-disk-only");
    let manifest = Manifest::decode(stored, &"the fixture").unwrap();
    assert!(manifest.is_disk_only() && manifest.memory.is_empty());
    assert_eq!((manifest.disk.len(), manifest.size.disk), (3, 128 << 20));
    assert_eq!(manifest.encode(), stored);
}
