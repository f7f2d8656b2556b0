//! A sync reaches the host. No test can cut the power, so these make the host's calls fail, and look for that.

use std::collections::BTreeMap;

use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;

use crate::Guest;

/// Makes a system call fail from now on, in the test's thread only.
fn fail(call: i64, errno: Errno) {
    let action = SeccompAction::Errno(errno.raw_os_error() as u32);
    let calls = BTreeMap::from([(call, Vec::new())]);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, action, TargetArch::x86_64).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[test]
fn a_synchronous_write_waits_for_the_disk() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", WRITE_ONLY);
    fail(libc::SYS_fdatasync, Errno::NOSPC);
    fail(libc::SYS_fsync, Errno::IO);
    let write = |flags| guest.ask(WRITE, file.node, &[file.handle, 0, 1, 0, flags as u64], &["x"]).err();
    assert_eq!([0, libc::O_DSYNC, libc::O_SYNC].map(write), [None, Some(Errno::NOSPC), Some(Errno::IO)]);
}

#[test]
fn a_sync_reaches_the_shares_that_have_changed_even_before_a_save() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    fail(libc::SYS_syncfs, Errno::IO);
    let sync = |guest: &mut Guest| guest.ask(SYNCFS, ROOT, &[0], &[]).err();
    let file = guest.open_path("share/file", READ_ONLY);
    guest.read(file).unwrap();
    assert_eq!(sync(&mut guest), None);
    guest.mkdir((root, "new")).unwrap();
    assert_eq!([sync(&mut guest), sync(&mut guest)], [Some(Errno::IO); 2]);
    assert_eq!(sync(&mut guest.fork(&[scratch.volume("share")])), Some(Errno::IO));
}
