//! `thawbox-vmm` with no supervisor.

use std::fs::File;
use std::process::{Command, Stdio};

/// In the jail an abort is a forbidden system call, which the host's kernel would log as a breach.
#[test]
fn a_failure_that_can_be_told_to_nobody_is_an_ordinary_exit() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let mut monitor = Command::new(env!("CARGO_BIN_EXE_thawbox-vmm"));
    let status = monitor.stdin(Stdio::null()).stdout(Stdio::null()).stderr(full).status().unwrap();
    assert_eq!(status.code(), Some(1), "{status}");
}
