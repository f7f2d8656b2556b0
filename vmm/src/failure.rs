//! How the monitor ends. Any thread may end it, and none outlives a failure in another.
#![allow(unsafe_code, reason = "exits without running destructors")]

use std::io::{self, Write};
use std::sync::OnceLock;

use thawbox_protocol::message;
use thawbox_protocol::monitor::{FAILURE_PORT, Failure};
use thawbox_protocol::mux::Mux;

use crate::error::Error;

static SUPERVISOR: OnceLock<Mux> = OnceLock::new();

/// Sends later failures, and panics, to the other end of `mux`.
pub fn report_to(mux: Mux) {
    SUPERVISOR.get_or_init(|| mux);
    std::panic::set_hook(Box::new(|panic| fail(Error::Bug(panic.to_string()))));
}

/// Reports `error` and exits.
pub fn fail(error: impl Into<Error>) -> ! {
    let error = error.into();
    let failure = Failure { kind: error.kind(), message: error.to_string() };
    let channel = SUPERVISOR.get().and_then(|mux| mux.open(FAILURE_PORT).ok());
    if channel.is_none_or(|channel| message::send(&mut &channel, &failure).is_err()) {
        // In the jail stderr takes no text, which would make `eprintln` panic.
        let _ = writeln!(io::stderr(), "thawbox-vmm: {error}");
    }
    exit(1)
}

/// Exits at once, so that the guest never runs on while the pager's descriptor is being closed.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
