//! What a confined harness can reach. Like the jail's tests, it fails on a kernel without Landlock.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};

use thawbox_test_support::confined;

#[test]
fn landlock_keeps_a_harness_from_writing_elsewhere_or_using_tcp_and_binds_no_other_thread() {
    let elsewhere = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let attempts = || {
        let write = std::fs::write(elsewhere.path().join("file"), "text");
        let connect = TcpStream::connect(listener.local_addr().unwrap()).map(drop);
        [write, connect].map(|outcome| outcome.map_err(|error| error.kind()))
    };
    confined(&[], |scratch| {
        scratch.write("share/file", "text");
        assert_eq!(attempts(), [Err(ErrorKind::PermissionDenied); 2], "it needs the Landlock of Linux 6.7");
    });
    assert_eq!(attempts(), [Ok(()); 2]);
}
