//! A restored guest has the files that it had, or ESTALE, and only the rights that it is given anew.

use libc::{F_UNLCK, F_WRLCK};
use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::fuse::locks::{record, set, whole};
use thawbox_test_support::fuse::*;
use thawbox_test_support::{Scratch, paths};

use crate::Guest;

#[test]
fn an_open_file_goes_on_through_renames_and_generations() {
    let scratch = Scratch::with(&["share/folder/file", "other/"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/folder/file", READ_WRITE);
    guest.rename((root, "folder"), (root, "moved")).unwrap();
    let mut copy =
        guest.fork(&[scratch.volume("share")]).fork(&[scratch.volume("other"), scratch.volume("share")]);
    copy.append(file, ", continued").unwrap();
    assert_eq!(scratch.read("share/moved/file"), "share/folder/file, continued");
    assert_eq!(copy.find("share/moved/file"), file.node);
    let new = copy.create((root, "new"), 0o644).unwrap();
    assert!(new.node != file.node && new.handle != file.handle);
}

#[test]
fn a_restored_file_stays_open_when_the_guest_removes_it_before_using_it() {
    let scratch = Scratch::with(&["share/removed", "share/replaced", "share/new"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let files = ["share/removed", "share/replaced"].map(|path| guest.open_path(path, READ_ONLY));
    let mut copy = guest.fork(&[scratch.volume("share")]);
    copy.unlink((root, "removed")).unwrap();
    copy.rename((root, "new"), (root, "replaced")).unwrap();
    assert_eq!(files.map(|file| copy.read(file)), [Ok("share/removed".into()), Ok("share/replaced".into())]);
}

#[test]
fn a_file_that_was_replaced_or_removed_is_stale() {
    let scratch = Scratch::with(&["share/replaced", "share/removed", "share/linked", "share/impostor"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let files =
        ["share/replaced", "share/removed", "share/linked"].map(|path| guest.open_path(path, READ_WRITE));
    guest.unlink((root, "removed")).unwrap();
    scratch.write("share/removed", "a namesake");
    scratch.rename("share/impostor", "share/replaced");
    scratch.rename("share/linked", "outside/linked");
    scratch.symlink("share/linked", "outside/linked");
    let before = scratch.fingerprint("");
    let mut copy = guest.fork(&[scratch.volume("share")]);
    for file in files {
        assert_eq!(copy.read(file), Err(Errno::STALE));
        assert_eq!([copy.write(file, 0, "x"), copy.ftruncate(file, 0)], [Err(Errno::STALE); 2]);
        copy.release(file);
    }
    assert_eq!(scratch.fingerprint(""), before);
}

#[test]
fn a_file_that_held_a_lock_is_stale_in_the_copy_and_one_that_let_go_is_not() {
    for lock in [whole, record] {
        let scratch = Scratch::with(&["share/held", "share/let-go"]);
        let (mut guest, _) = Guest::mount(scratch.volume("share"));
        let [held, let_go] = ["share/held", "share/let-go"].map(|path| guest.open_path(path, READ_WRITE));
        for (file, kind) in [(held, F_WRLCK), (let_go, F_WRLCK), (let_go, F_UNLCK)] {
            set(&mut guest, file, lock(file, kind)).unwrap();
        }
        let mut copy = guest.fork(&[scratch.volume("share")]);
        assert_eq!([held, let_go].map(|file| copy.write(file, 0, "x")), [Err(Errno::STALE), Ok(())]);
        guest.write(held, 0, "the original goes on").unwrap();
        let again = copy.open_path("share/held", READ_WRITE);
        assert_eq!(set(&mut copy, again, lock(again, F_WRLCK)), Err(Errno::AGAIN));
    }
}

#[test]
fn a_copy_gets_nothing_of_a_share_that_it_is_not_given() {
    let scratch = Scratch::with(&["share/file", "other/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", READ_WRITE);
    for volumes in [&[][..], &[scratch.volume("other")]] {
        let mut copy = guest.fork(volumes);
        assert_eq!(copy.read(file), Err(Errno::STALE));
        assert_eq!(copy.list(READDIR, root), Err(Errno::STALE));
        assert_eq!(copy.lookup((ROOT, "share")), Err(Errno::NOENT));
    }
}

#[test]
fn a_copys_own_rules_apply_to_files_that_were_open() {
    let scratch = Scratch::with(&["share/folder/file"]);
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("");
    let file = guest.open_path("share/folder/file", READ_WRITE);
    let volume = || scratch.volume("share");
    for volume in
        [VolumeSpec { writable: false, ..volume() }, VolumeSpec { read_only: paths(&["folder"]), ..volume() }]
    {
        let mut copy = guest.fork(&[volume]);
        let changes = [copy.write(file, 0, "x"), copy.ftruncate(file, 0), copy.fallocate(file, 99, 0)];
        assert_eq!(changes, [Err(Errno::ROFS); 3]);
        assert_eq!(copy.read(file).unwrap(), "share/folder/file");
    }
    assert_eq!(
        guest.fork(&[VolumeSpec { hidden: paths(&["folder"]), ..volume() }]).read(file),
        Err(Errno::STALE)
    );
    assert_eq!(
        guest.fork(&[VolumeSpec { quota: Some(1), ..volume() }]).ftruncate(file, 9999),
        Err(Errno::DQUOT)
    );
    assert_eq!(scratch.fingerprint(""), before);
}
