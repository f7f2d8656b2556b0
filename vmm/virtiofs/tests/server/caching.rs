//! Nothing that the guest caches leads it to the wrong file, or to old bytes.

use std::fs;
use std::time::Duration;

use rustix::io::Errno;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;
use thawbox_virtiofs::{Server, cache_timeout};

use crate::Guest;

/// For how long a lookup lets the guest cache the name, and the attributes.
fn timeouts(guest: &mut Guest, (folder, name): At) -> [Duration; 2] {
    let entry = guest.ask(LOOKUP, folder, &[], &[name]).unwrap();
    assert_eq!(word(&entry, 32), 0, "the nanoseconds of both");
    [16, 24].map(|offset| Duration::from_secs(word(&entry, offset)))
}

#[test]
fn a_restore_skips_past_every_timeout_that_the_guest_was_given() {
    let scratch = Scratch::with(&["share/file", "share/folder/"]);
    let skipped = cache_timeout(&Server::new(&[scratch.volume("share")]).unwrap().save());
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    for at in [(ROOT, "share"), (root, "file"), (root, "folder")] {
        assert!(timeouts(&mut guest, at).iter().all(|timeout| *timeout < skipped), "{at:?}");
    }
    assert_eq!(cache_timeout(&Server::new(&[]).unwrap().save()), Duration::ZERO);
}

#[test]
fn a_files_attributes_are_never_cached() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    assert_eq!(timeouts(&mut guest, (root, "file"))[1], Duration::ZERO);
    let file = guest.find("share/file");
    assert_eq!(guest.ask(GETATTR, file, &[0, 0], &[]).unwrap()[..12], [0; 12]);
}

#[test]
fn a_name_that_the_host_has_given_to_another_file_does_not_open_the_old_one() {
    for was_linked in [false, true] {
        let scratch = Scratch::with(&["share/log", "share/draft"]);
        let (mut guest, _) = Guest::mount(scratch.volume("share"));
        let log = guest.open_path("share/log", READ_ONLY);
        fs::hard_link(scratch.path("share/log"), scratch.path("share/old")).unwrap();
        if was_linked {
            assert_eq!(guest.find("share/old"), log.node);
        }
        scratch.rename("share/draft", "share/log");

        assert_eq!(guest.open(log.node, READ_ONLY), Err(Errno::STALE));
        let old = guest.open_path("share/old", READ_ONLY);
        assert_eq!(guest.open(log.node, READ_ONLY), Err(Errno::STALE));
        assert_eq!(guest.alter(log.node), [Some(Errno::STALE); 6]);
        let new = guest.open_path("share/log", READ_ONLY);
        let contents = [log, old, new].map(|file| guest.read(file).unwrap());
        assert_eq!(contents, ["share/log", "share/log", "share/draft"]);
    }
}
