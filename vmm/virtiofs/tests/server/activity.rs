//! What the supervisor is told is what has happened.

use std::io::read_to_string;
use std::task::Poll;

use rustix::io::Errno;
use thawbox_protocol::message::receive;
use thawbox_protocol::monitor::{ACTIVITY_PORT, Activity, FsOp};

use thawbox_test_support::fuse::*;
use thawbox_test_support::{Scratch, Wire, now};
use thawbox_virtiofs::Server;

use crate::Guest;

#[test]
fn a_change_cannot_hide_behind_another_or_behind_a_failure() {
    let scratch = Scratch::with(&["share/file"]);
    let wire = Wire::default();
    let mut server = Server::new(&[scratch.volume("share")]).unwrap();
    server.report_to(wire.child.open(ACTIVITY_PORT).unwrap());
    let Poll::Ready(Some((_, reports))) = wire.parent.poll_accept(&now()) else { panic!("no channel") };
    let mut guest = Guest::of(server.into());
    let file = guest.find("share/file");

    // The mode, the length, and a time of access with more nanoseconds than a second has.
    let request = [1 | 8 | 16, 0, 5, 0, 0, 0, 0, pair(u32::MAX, 0), pair(0, 0o700), 0, 0];
    assert_eq!(guest.ask(SETATTR, file, &request, &[]), Err(Errno::INVAL));
    assert_eq!((&*scratch.read("share/file"), scratch.mode("share/file")), ("share", 0o700));

    drop(guest);
    for op in [FsOp::Truncate, FsOp::Chmod] {
        let told: Activity = receive(&mut &reports).unwrap();
        assert_eq!((told.op, &told.path[..], told.errno), (op, &b"file"[..], None));
    }
    assert_eq!(read_to_string(&reports).unwrap(), "");
}
