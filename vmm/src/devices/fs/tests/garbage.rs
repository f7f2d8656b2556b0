//! Requests that make no sense.

use rustix::io::Errno;
use thawbox_shares::MAX_REQUEST;

use super::guest::*;
use super::scratch::Scratch;
use crate::devices::virtio::driver::NEEDS_RESET;

#[test]
fn a_request_that_is_cut_short_does_nothing() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.share("share"));
    let (before, file) = (scratch.survey(""), guest.open_path("share/file", BOTH));
    let mut write = message(WRITE, 1, file.node, &[file.handle, 0, 4, 0, 0], &["text"]);
    write.pop();
    for request in [
        write,
        message(UNLINK, 1, root, &[], &["file"]),
        message(RENAME, 1, root, &[root], &["file", "new"]),
        message(SYMLINK, 1, root, &[], &["new", "target"]),
        message(CREATE, 1, root, &[pair(BOTH, 0o644), 0], &["new"]),
        message(SETATTR, 1, file.node, &[8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], &[]),
    ] {
        for length in 1..request.len() {
            guest.driver.offer(REQUESTS, &[&request[..length]], &[256]);
            let used = guest.driver.collect(REQUESTS).unwrap();
            let refusal = pair(16, -Errno::INVAL.raw_os_error() as u32);
            assert!(if length < 40 { used.written == 0 } else { word(&used.bytes, 0) == refusal });
        }
    }
    assert_eq!(scratch.survey(""), before);
}

#[test]
fn an_oversized_request_stops_the_device_and_a_reset_closes_its_files() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, _) = Guest::mount(scratch.share("share"));
    let file = guest.open_path("share/file", BOTH);
    guest.driver.offer(REQUESTS, &[&vec![0; MAX_REQUEST + 1]], &[16]);
    assert!(guest.driver.collect(REQUESTS).is_none());
    assert_ne!(guest.driver.status() & NEEDS_RESET, 0);
    guest.driver.initialize(guest.driver.offered_features());
    assert_eq!((guest.read(file), scratch.descriptors()), (Err(Errno::STALE), 1));
    guest.find("share/file");
}
