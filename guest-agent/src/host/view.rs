//! Gives each command a mount of the real machine's files that nobody has used.
//!
//! Even uncached, 9p never looks a name up again while its file is in use, and keeps that file's mapped
//! pages. On a shared mount, a program rebuilt while the old one still runs would start as the old one.

#![allow(unsafe_code, reason = "unshare has no safe binding")]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use thawbox_protocol::agent::{Op, Request};
use thawbox_protocol::message;

use super::filesystems;
use super::relay::layout::IMMUTABLE_FOLDER;
use crate::agent::Agent;
use crate::threads;

/// How often a request that has partly arrived is looked at again.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// Has the agent serve `connection`, in a view of its own if it may start a program that can change.
pub fn serve(agent: &Arc<Agent>, connection: OwnedFd) {
    let agent = agent.clone();
    // The command inherits this thread's mounts.
    let work = move || match needs_view(&connection).then(enter) {
        Some(Err(error)) if error.kind() != io::ErrorKind::ResourceBusy => {
            eprintln!("thawbox-agent: {error}")
        }
        // When every view is taken, the first mount has to do.
        _ => agent.serve_here(connection),
    };
    if let Err(error) = threads::start(work) {
        eprintln!("thawbox-agent: {error}");
    }
}

/// Monitors must all have the first mount: locks and appends hold only among the users of one.
fn needs_view(connection: &OwnedFd) -> bool {
    let mut start = [0; 1024];
    let length = loop {
        let Ok((length, _)) = recv(connection, &mut start, RecvFlags::PEEK) else { return false };
        let has_ended = || poll(&mut [PollFd::new(connection, PollFlags::RDHUP)], Some(&RECHECK)) != Ok(0);
        if length == start.len() || message::is_whole(&start[..length]) || has_ended() {
            break length;
        }
    };
    match message::receive(&mut &start[..length]).map(|request: Request| request.op) {
        Ok(Op::Splice { program }) => !program.starts_with(IMMUTABLE_FOLDER.as_bytes()),
        Ok(op) => matches!(op, Op::Exec(_)),
        Err(_) => length > 0,
    }
}

/// The view ends, and its device is free again, with the last process or thread in it.
fn enter() -> io::Result<()> {
    // SAFETY: only the table of descriptors is unsafe to unshare, and it stays shared.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    filesystems::cover_root()
}
