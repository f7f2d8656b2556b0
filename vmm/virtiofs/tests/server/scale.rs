//! Large trees.

use std::path::Path;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;

use crate::Guest;

const FILES: usize = 100_000;

#[test]
fn a_hundred_thousand_files_are_listed_and_known_with_one_descriptor() {
    let has_room = rustix::fs::statvfs("/dev/shm").is_ok_and(|space| space.f_favail > 2 * FILES as u64);
    let scratch = if has_room { Scratch::within(Path::new("/dev/shm"), &[]) } else { Scratch::with(&[]) };
    let names: Vec<_> = (0..FILES).map(|number| format!("{number:06}")).collect();
    for name in &names {
        scratch.write(&format!("share/{name}"), "");
    }
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    for opcode in [READDIR, READDIRPLUS] {
        assert!(guest.list(opcode, root).unwrap() == names);
    }
    let nodes: Vec<_> = names.iter().map(|name| guest.lookup((root, name)).unwrap()).collect();
    assert_eq!(scratch.descriptors(), 1);

    let first = guest.open(nodes[0], READ_WRITE).unwrap();
    assert!(nodes.iter().all(|node| guest.size(*node) == Ok(0)));
    assert!(guest.connection.server.save().len() < 2 << 20);
    guest.fork(&[scratch.volume("share")]).write(first, 0, "still open").unwrap();
    assert_eq!(scratch.read("share/000000"), "still open");
}

#[test]
fn a_path_may_be_longer_than_the_host_takes_in_one_call() {
    let scratch = Scratch::with(&[]);
    let name = "n".repeat(255);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let deepest = (0..40).fold(root, |folder, _| guest.mkdir((folder, &name)).unwrap());
    guest.create((deepest, "file"), 0o644).unwrap();
    assert_eq!(guest.list(READDIR, deepest).unwrap(), ["file"]);
}
