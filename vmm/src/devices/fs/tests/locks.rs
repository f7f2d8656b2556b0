//! Locks hold between guests, and against the host.

use std::fs;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use thawbox_protocol::shares::{INTERRUPT_PREFIX, WAITING};
use thawbox_shares::MAX_WAITING;

use super::guest::*;
use super::scratch::Scratch;

const OWNER: u64 = 5;

/// A `fuse_lk_in`.
pub type Lock = [u64; 6];

pub fn whole(file: File, kind: i32) -> Lock {
    [file.handle, OWNER, 0, i64::MAX as u64, kind as u64, 1]
}

pub fn record(file: File, kind: i32) -> Lock {
    range(file, OWNER, kind, [0, 9])
}

fn range(file: File, owner: u64, kind: i32, [start, end]: [u64; 2]) -> Lock {
    [file.handle, owner, start, end, kind as u64, 0]
}

pub fn set(guest: &mut Guest, file: File, lock: Lock) -> Reply<()> {
    guest.ask(SETLK, file.node, &lock, &[]).map(drop)
}

fn open(scratch: &Scratch) -> (Guest, File) {
    let (mut guest, _) = Guest::mount(scratch.share("share"));
    let file = guest.open_path("share/file", BOTH);
    (guest, file)
}

#[test]
fn locks_hold_between_guests_until_they_are_undone_or_closed() {
    for lock in [whole, record] {
        let scratch = Scratch::with(&["share/file"]);
        let ((mut one, first), (mut two, second)) = (open(&scratch), open(&scratch));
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
    let other = guest.open(file.node, BOTH).unwrap();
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

/// Only a monitor that is not root could fail this.
#[test]
fn a_file_that_was_created_read_only_can_be_locked_by_its_writer() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.share("share"));
    let file = guest.create((root, "new"), 0o444).unwrap();
    assert_eq!(set(&mut guest, file, record(file, F_WRLCK)), Ok(()));
}

#[test]
fn a_waiting_lock_blocks_nothing_and_still_waits_in_a_restored_copy() {
    for lock in [whole, record] {
        let scratch = Scratch::with(&["share/file"]);
        let ((mut holder, held), (mut waiter, file)) = (open(&scratch), open(&scratch));
        set(&mut holder, held, lock(held, F_WRLCK)).unwrap();
        let request = waiter.send(SETLKW, file.node, &lock(file, F_RDLCK), &[]);
        assert_eq!(waiter.read(file).unwrap(), "share/file");
        let mut copy = waiter.fork(&[scratch.share("share")]);
        assert_eq!([waiter.poll(request), copy.poll(request)], [None, None]);

        holder.release(held);
        assert_eq!([waiter.wait(request), copy.wait(request)], [Ok(vec![]), Ok(vec![])]);
        waiter.release(file);
        let held = holder.open(held.node, BOTH).unwrap();
        assert_eq!(set(&mut holder, held, lock(held, F_WRLCK)), Err(Errno::AGAIN));
    }
}

#[test]
fn the_agent_hears_of_a_wait_and_can_interrupt_it() {
    let scratch = Scratch::with(&["share/file"]);
    let ((mut holder, held), (mut guest, file)) = (open(&scratch), open(&scratch));
    set(&mut holder, held, whole(held, F_WRLCK)).unwrap();
    let news = guest.find(WAITING);
    let question = guest.send(READLINK, news, &[], &[]);
    assert_eq!(guest.poll(question), None);
    let request = guest.send(SETLKW, file.node, &whole(file, F_WRLCK), &[]);
    assert_eq!(guest.wait(question).unwrap(), format!("{request}:{THREAD}").as_bytes());

    let bystander = guest.send(SETLKW, file.node, &whole(file, F_WRLCK), &[]);
    assert_eq!(guest.lookup((TOP, &format!("{INTERRUPT_PREFIX}{request}"))), Err(Errno::NOENT));
    assert_eq!((guest.wait(request), guest.poll(bystander)), (Err(Errno::INTR), None));
}

#[test]
fn only_so_many_locks_wait_at_once() {
    let scratch = Scratch::with(&["share/file"]);
    let ((mut holder, held), (mut guest, file)) = (open(&scratch), open(&scratch));
    set(&mut holder, held, whole(held, F_WRLCK)).unwrap();
    let lock = whole(file, F_RDLCK);
    let requests: Vec<_> = (0..MAX_WAITING).map(|_| guest.send(SETLKW, file.node, &lock, &[])).collect();
    assert_eq!(guest.ask(SETLKW, file.node, &lock, &[]), Err(Errno::NOLCK));
    holder.release(held);
    assert!(requests.into_iter().all(|request| guest.wait(request).is_ok()));
}
