//! Hands a connection to a program, which is how monitors are started.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, Access};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, pidfd_send_signal};
use thawbox_agent::{Child, Context, Credentials, SpawnPlan};
use thawbox_guest_protocol::agent::Reply;
use thawbox_protocol::message;

/// The reply has to precede the program's output, so this finds beforehand what errors it can.
pub fn check_program(program: &[u8]) -> io::Result<()> {
    fs::access(program, Access::EXEC_OK).cannot(format_args!("run {}", String::from_utf8_lossy(program)))
}

/// Starts `program` with the socket as its stdin and stdout, and the console as its stderr. Returns when the
/// program ends, or kills it when the client has gone: a monitor that is stuck or taken over would stay.
pub fn run(mut socket: UnixStream, program: &[u8], credentials: Option<&Credentials>) -> io::Result<()> {
    let program = [CString::new(program)?];
    message::send(&mut socket, &Reply::Done)?;
    let child =
        Child::spawn(&SpawnPlan { credentials, ..SpawnPlan::new(&program, socket.as_fd(), socket.as_fd()) })
            .map_err(|(_, errno)| errno)
            .cannot(format_args!("run {:?}", program[0]))?;
    // A hang-up is reported without being asked for.
    let mut ends = [PollFd::new(&child, PollFlags::IN), PollFd::new(&socket, PollFlags::empty())];
    let waited = retry_on_intr(|| poll(&mut ends, None));
    // It fails if the program has ended by itself.
    let _ = pidfd_send_signal(&child, Signal::KILL);
    waited.map(drop).cannot("wait for a spliced program")
}
