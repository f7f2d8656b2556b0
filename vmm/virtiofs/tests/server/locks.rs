//! Locks hold between guests, and against the host.

use std::fs;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::locks::*;
use thawbox_test_support::fuse::*;

use crate::Guest;

fn open(scratch: &Scratch) -> (Guest, File) {
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", READ_WRITE);
    (guest, file)
}

#[test]
fn locks_hold_between_guests_until_they_are_undone_or_closed() {
    for lock in [whole, record] {
        let scratch = Scratch::with(&["share/file"]);
        let (mut one, first) = open(&scratch);
        let (mut two, second) = open(&scratch);
        set(&mut one, first, lock(first, F_RDLCK)).unwrap();
        set(&mut two, second, lock(second, F_RDLCK)).unwrap();
        assert_eq!(set(&mut two, second, lock(second, F_WRLCK)), Err(Errno::AGAIN));
        set(&mut one, first, lock(first, F_UNLCK)).unwrap();
        set(&mut two, second, lock(second, F_WRLCK)).unwrap();
        assert_eq!(set(&mut one, first, lock(first, F_RDLCK)), Err(Errno::AGAIN));
        two.release(second);
        set(&mut one, first, lock(first, F_WRLCK)).unwrap();
    }
}

#[test]
fn locks_hold_against_the_host_in_both_directions() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, file) = open(&scratch);
    let host = fs::File::options().read(true).write(true).open(scratch.path("share/file")).unwrap();
    set(&mut guest, file, whole(file, F_WRLCK)).unwrap();
    set(&mut guest, file, record(file, F_WRLCK)).unwrap();
    assert_eq!(flock(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    assert_eq!(fcntl_lock(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    for lock in [whole, record] {
        set(&mut guest, file, lock(file, F_UNLCK)).unwrap();
    }
    flock(&host, FlockOperation::NonBlockingLockShared).unwrap();
    fcntl_lock(&host, FlockOperation::NonBlockingLockShared).unwrap();
    for lock in [whole, record] {
        assert_eq!(set(&mut guest, file, lock(file, F_WRLCK)), Err(Errno::AGAIN));
    }
}

#[test]
fn a_record_lock_belongs_to_its_owner_and_ends_when_that_closes_any_descriptor() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, file) = open(&scratch);
    let other = guest.open(file.node, READ_WRITE).unwrap();
    set(&mut guest, file, range(file, 1, F_WRLCK, [10, 19])).unwrap();
    set(&mut guest, other, range(other, 1, F_WRLCK, [15, 29])).unwrap();
    set(&mut guest, file, range(file, 2, F_WRLCK, [30, 39])).unwrap();
    assert_eq!(set(&mut guest, file, range(file, 2, F_RDLCK, [29, 29])), Err(Errno::AGAIN));
    let mut obstacle = |owner| {
        let found = guest.ask(GETLK, file.node, &range(file, owner, F_WRLCK, [0, 20]), &[]).unwrap();
        [0, 8, 16].map(|offset| word(&found, offset))
    };
    assert_eq!((obstacle(2), obstacle(1)[2]), ([10, 29, F_WRLCK as u64], F_UNLCK as u64));

    guest.ask(FLUSH, file.node, &[file.handle, 0, 1], &[]).unwrap();
    set(&mut guest, file, range(file, 3, F_WRLCK, [0, 29])).unwrap();
    assert_eq!(set(&mut guest, file, range(file, 3, F_WRLCK, [30, 30])), Err(Errno::AGAIN));
}

#[test]
fn a_file_that_was_created_read_only_can_be_locked_by_its_writer_and_by_no_second_owner() {
    // Root could open the file again, which a jailed monitor cannot. This affects only the test's thread.
    let mut own = capabilities(None).unwrap();
    own.effective.remove(CapabilitySet::DAC_OVERRIDE);
    set_capabilities(None, own).unwrap();
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let file = guest.create((root, "new"), 0o444).unwrap();
    assert_eq!(set(&mut guest, file, record(file, F_WRLCK)), Ok(()));
    assert_eq!(set(&mut guest, file, range(file, OWNER + 1, F_WRLCK, [0, 9])), Err(Errno::NOLCK));
}
