//! Requests for locks that the device sets aside and tries again.

use libc::{F_RDLCK, F_WRLCK};
use rustix::io::Errno;
use thawbox_protocol::virtiofs::{INTERRUPT_PREFIX, WAITING};
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::locks::{record, set, whole};
use thawbox_test_support::fuse::*;
use thawbox_virtiofs::MAX_WAITING;

use super::Guest;

fn open(scratch: &Scratch) -> (Guest, File) {
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", READ_WRITE);
    (guest, file)
}

#[test]
fn a_waiting_lock_blocks_nothing_and_still_waits_in_a_restored_copy() {
    for lock in [whole, record] {
        let scratch = Scratch::with(&["share/file"]);
        let (mut holder, held) = open(&scratch);
        let (mut waiter, file) = open(&scratch);
        set(&mut holder, held, lock(held, F_WRLCK)).unwrap();
        let request = waiter.send(SETLKW, file.node, &lock(file, F_RDLCK), &[]);
        assert_eq!(waiter.read(file).unwrap(), "share/file");
        let mut copy = waiter.fork(&[scratch.volume("share")]);
        assert_eq!([waiter.poll(request), copy.poll(request)], [None, None]);

        holder.release(held);
        assert_eq!([waiter.wait(request), copy.wait(request)], [Ok(vec![]), Ok(vec![])]);
        waiter.release(file);
        let held = holder.open(held.node, READ_WRITE).unwrap();
        assert_eq!(set(&mut holder, held, lock(held, F_WRLCK)), Err(Errno::AGAIN));
    }
}

#[test]
fn the_agent_hears_of_a_wait_and_can_interrupt_it() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut holder, held) = open(&scratch);
    let (mut guest, file) = open(&scratch);
    set(&mut holder, held, whole(held, F_WRLCK)).unwrap();
    let news = guest.find(WAITING);
    let question = guest.send(READLINK, news, &[], &[]);
    assert_eq!(guest.poll(question), None);
    let request = guest.send(SETLKW, file.node, &whole(file, F_WRLCK), &[]);
    assert_eq!(guest.wait(question).unwrap(), format!("{request}:{THREAD}").as_bytes());

    let bystander = guest.send(SETLKW, file.node, &whole(file, F_WRLCK), &[]);
    assert_eq!(guest.lookup((ROOT, &format!("{INTERRUPT_PREFIX}{request}"))), Err(Errno::NOENT));
    assert_eq!((guest.wait(request), guest.poll(bystander)), (Err(Errno::INTR), None));
}

#[test]
fn only_so_many_locks_wait_at_once() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut holder, held) = open(&scratch);
    let (mut guest, file) = open(&scratch);
    set(&mut holder, held, whole(held, F_WRLCK)).unwrap();
    let lock = whole(file, F_RDLCK);
    let requests: Vec<_> = (0..MAX_WAITING).map(|_| guest.send(SETLKW, file.node, &lock, &[])).collect();
    assert_eq!(guest.ask(SETLKW, file.node, &lock, &[]), Err(Errno::NOLCK));
    holder.release(held);
    assert!(requests.into_iter().all(|request| guest.wait(request).is_ok()));
}
