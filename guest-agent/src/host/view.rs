//! Gives each command a mount of the real machine's files that nobody has used.
//!
//! Even uncached, 9p never looks a name up again while its file is in use, and keeps that file's mapped
//! pages. On a shared mount, a program rebuilt while the old one still runs would start as the old one.

#![allow(unsafe_code, reason = "unshare has no safe binding")]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::{RecvFlags, recv};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use thawbox_protocol::agent::{Op, Request};
use thawbox_protocol::message;

use super::filesystems;
use super::relay::layout::IMMUTABLE_FOLDER;
use crate::agent::Agent;
use crate::threads;

/// Has the agent serve `connection`, in a view of its own if it may start a program that can change.
pub fn serve(agent: &Arc<Agent>, connection: OwnedFd) {
    if !needs_view(&connection) {
        return agent.serve(connection);
    }
    let agent = agent.clone();
    // The command inherits this thread's mounts.
    let work = move || match enter() {
        Err(error) if error.kind() != io::ErrorKind::ResourceBusy => eprintln!("thawbox-agent: {error}"),
        // When every view is taken, the first mount has to do.
        _ => agent.serve_here(connection),
    };
    if let Err(error) = threads::start(work) {
        eprintln!("thawbox-agent: {error}");
    }
}

/// The broker opens a connection with its first bytes, so a short request is there to be looked at.
fn needs_view(connection: &OwnedFd) -> bool {
    let mut start = [0; 1024];
    let Ok((length, _)) = recv(connection, &mut start, RecvFlags::PEEK | RecvFlags::DONTWAIT) else {
        return true;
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
