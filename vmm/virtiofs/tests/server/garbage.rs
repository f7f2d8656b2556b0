//! Requests that make no sense.

use rustix::io::Errno;

use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::*;

use crate::Guest;

#[test]
fn a_request_that_is_cut_short_does_nothing() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    let before = scratch.fingerprint("");
    let file = guest.open_path("share/file", READ_WRITE);
    let mut write = message(WRITE, 1, file.node, &[file.handle, 0, 4, 0, 0], &["text"]);
    write.pop();
    for request in [
        write,
        message(UNLINK, 1, root, &[], &["file"]),
        message(RENAME, 1, root, &[root], &["file", "new"]),
        message(SYMLINK, 1, root, &[], &["new", "target"]),
        message(CREATE, 1, root, &[pair(READ_WRITE, 0o644), 0], &["new"]),
        message(SETATTR, 1, file.node, &[8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], &[]),
    ] {
        for length in 1..request.len() {
            guest.connection.submit(&request[..length]);
            let header = guest.connection.next_reply().map(|reply| word(&reply, 0));
            let refusal = pair(16, -Errno::INVAL.raw_os_error() as u32);
            assert_eq!(header, (length >= 40).then_some(refusal));
        }
    }
    assert_eq!(scratch.fingerprint(""), before);
}
