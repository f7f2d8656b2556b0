//! Tells the supervisor what the guest asks of its volumes, for the audit log.

use std::task::{Context, Poll, Waker};

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde_bytes::ByteBuf;
use thawbox_protocol::message;
use thawbox_protocol::monitor::{Activity, FsOp, MAX_REPORTED_PATH};
use thawbox_protocol::mux::Channel;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{self, Body, InHeader, change, opcode};
use crate::nodes::Node;
use crate::{Outcome, Result, Server, files};

/// Stands for the beginning of a path that is too long.
const ELLIPSIS: &[u8] = b"[...]";
/// Stands for the path of a file that has lost its names.
const NAMELESS: &[u8] = b"?";

/// Reports operations to the supervisor.
pub struct AuditHook {
    channel: Channel,
    /// Whether the supervisor can write to the audit log at present.
    can_record: bool,
}

impl AuditHook {
    pub fn new(channel: Channel) -> Self {
        Self { channel, can_record: true }
    }

    fn can_record(&mut self) -> bool {
        let mut updates = [0; 16];
        loop {
            match self.channel.poll_receive(&Context::from_waker(Waker::noop()), &mut updates) {
                Poll::Pending => return self.can_record,
                Poll::Ready(Ok(length @ 1..)) => self.can_record = updates[length - 1] == 1,
                Poll::Ready(_) => return false,
            }
        }
    }
}

impl Server {
    /// As [`Self::dispatch`]. An operation that cannot be recorded is refused.
    pub(crate) fn dispatch_audited(
        &mut self,
        header: &InHeader,
        body: Body,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        let (opcode::SETATTR, Ok(mut rest)) = (header.opcode, Body(body.0).take::<abi::SetattrIn>()) else {
            return self.dispatch_and_report(header, body, output);
        };
        // Each change gets a record of its own. Otherwise one could hide behind another, or behind another's failure.
        for field in [change::SIZE, change::MODE] {
            if rest.valid & field != 0 && rest.valid & !field & (change::MODE | change::TIMES) != 0 {
                let part = abi::SetattrIn { valid: rest.valid & (field | change::HANDLE), ..rest };
                self.dispatch_and_report(header, Body(part.as_bytes()), &mut Vec::new())?;
                rest.valid &= !field;
            }
        }
        self.dispatch_and_report(header, Body(rest.as_bytes()), output)
    }

    /// For a request that is at most one [`FsOp`].
    fn dispatch_and_report(
        &mut self,
        header: &InHeader,
        body: Body,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        let activity = self.audit_hook.is_some().then(|| self.activity(header, Body(body.0))).flatten();
        let Some(activity) = activity else { return self.dispatch(header, body, output) };
        if !self.audit_hook.as_mut().is_some_and(AuditHook::can_record) {
            return Err(Errno::IO);
        }
        let outcome = self.dispatch(header, body, output);
        // On ESTALE the guest looks the file up afresh, and asks again.
        if let Some(audit_hook) = self.audit_hook.as_ref().filter(|_| outcome != Err(Errno::STALE)) {
            let errno = outcome.as_ref().err().map(|errno| errno.raw_os_error());
            // It waits for room, so a flood slows the guest and loses nothing. A failure ends the monitor anyway.
            let _ = message::send(&mut &audit_hook.channel, &Activity { errno, ..activity });
        }
        outcome
    }

    /// `None` if the request is of no interest, or cannot succeed.
    fn activity(&mut self, header: &InHeader, mut body: Body) -> Option<Activity> {
        let node = header.node;
        let (op, path, to) = match header.opcode {
            opcode::OPEN => {
                let access = files::access(body.take::<abi::OpenIn>().ok()?.flags).ok()?;
                (if access == OFlags::RDONLY { FsOp::Read } else { FsOp::Write }, self.path_of(node), None)
            }
            opcode::SETATTR => {
                let valid = body.take::<abi::SetattrIn>().ok()?.valid;
                let changes = [(change::SIZE, FsOp::Truncate), (change::MODE, FsOp::Chmod)];
                (changes.into_iter().find(|(field, _)| valid & field != 0)?.1, self.path_of(node), None)
            }
            opcode::CREATE => (FsOp::Create, self.path_after::<abi::CreateIn>(node, &mut body)?, None),
            opcode::MKNOD => (FsOp::Create, self.path_after::<abi::MknodIn>(node, &mut body)?, None),
            opcode::MKDIR => (FsOp::Mkdir, self.path_after::<abi::MkdirIn>(node, &mut body)?, None),
            opcode::UNLINK | opcode::RMDIR => (FsOp::Delete, self.path_in(node, &mut body)?, None),
            opcode::SYMLINK => {
                (FsOp::Symlink, self.path_in(node, &mut body)?, Some(shorten(body.text().ok()?)))
            }
            opcode::LINK => (FsOp::Link, self.path_of(body.take().ok()?), self.path_in(node, &mut body)),
            opcode::RENAME | opcode::RENAME2 => {
                let folder = match header.opcode {
                    opcode::RENAME => body.take().ok()?,
                    _ => body.take::<abi::Rename2In>().ok()?.folder,
                };
                (FsOp::Rename, self.path_in(node, &mut body)?, self.path_in(folder, &mut body))
            }
            _ => return None,
        };
        let volume = self.volumes[self.nodes.all.get(&node)?.volume].name.clone();
        Some(Activity { volume, op, path, to, errno: None })
    }

    /// The path by which the node `id` is found.
    fn path_of(&mut self, id: u64) -> ByteBuf {
        let path = match self.nodes.all.get(&id).map(Node::names) {
            // With one name there is no choice, and no need to ask the host.
            Some([(parent, name)]) => self.nodes.path(*parent, name),
            _ => self.locate(id).ok().map(|found| found.path),
        };
        shorten(path.as_deref().unwrap_or(NAMELESS))
    }

    /// The path in `folder` of the name that comes next in `body`.
    fn path_in(&self, folder: u64, body: &mut Body) -> Option<ByteBuf> {
        Some(shorten(self.nodes.path(folder, body.name().ok()?.bytes()).as_deref().unwrap_or(NAMELESS)))
    }

    /// As [`Self::path_in`], for a name that follows a `T`.
    fn path_after<T: FromBytes>(&self, folder: u64, body: &mut Body) -> Option<ByteBuf> {
        body.take::<T>().ok()?;
        self.path_in(folder, body)
    }
}

fn shorten(path: &[u8]) -> ByteBuf {
    match path.len().checked_sub(MAX_REPORTED_PATH) {
        Some(excess @ 1..) => [ELLIPSIS, &path[excess + ELLIPSIS.len()..]].concat().into(),
        _ => ByteBuf::from(path),
    }
}
