//! The FUSE server that shows host folders to a guest. It takes requests as bytes, and knows no transport.
//!
//! The guest is hostile. Every name is checked in one place, `abi::Name`. Every file is found from its volume's
//! root by `host::find`, which follows no link and cannot leave the volume, and is then used by descriptor.

mod abi;
mod activity;
mod attributes;
mod content;
mod entries;
mod files;
mod host;
mod listing;
mod locks;
mod lookup;
mod nodes;
mod overrides;
mod ownership;
mod quota;
mod requests;
mod root;
mod state;
mod syncs;
mod volume;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use abi::{Body, InHeader, OutHeader};
use activity::AuditHook;
use files::Handle;
use locks::Locks;
use nodes::Nodes;
use overrides::{Overrides, Owner};
pub use quota::{BLOCK, cost, disk_usage};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
pub use state::cache_timeout;
pub use syncs::SyncJob;
use syncs::Syncs;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_protocol::mux::Channel;
use volume::Volume;
pub use volume::open_root;
use zerocopy::{Immutable, IntoBytes};

/// The most data in one read or write.
const MAX_TRANSFER: usize = 1 << 20;
/// The longest request.
pub const MAX_REQUEST: usize = MAX_TRANSFER + 4096;
/// The most requests that can wait at once, which is as many as a queue holds.
pub const MAX_PENDING: usize = 256;
/// The most of them that can be for locks.
pub const MAX_WAITING: usize = 96;
const MAX_OPEN_FILES: usize = 16384;
/// Descriptors that are left for the rest of the monitor.
const SPARE_DESCRIPTORS: usize = 256;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// Why a server could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A volume's folder could not be opened.
    #[error("cannot share {}: {}", .0.display(), .1)]
    OpenVolume(PathBuf, io::Error),
    /// The thread could not give up a capability.
    #[error("cannot drop CAP_FSETID: {0}")]
    Capability(io::Error),
    /// The saved state is not valid.
    #[error("the saved state of the volumes is not valid")]
    BadState,
}

/// What has become of a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The reply is ready.
    Reply,
    /// It needs no reply.
    NoReply,
    /// It cannot be answered yet. Make this short request in its place: after other requests, after each of
    /// [`Server::take_syncs`], and often while [`Server::waits_for_lock`].
    Wait(Vec<u8>),
}

impl Outcome {
    fn wait(header: &InHeader, body: &[u8]) -> Self {
        Self::Wait([header.as_bytes(), body].concat())
    }
}

/// The volumes of one guest, and what it knows and has open in them.
pub struct Server {
    volumes: Vec<Volume>,
    nodes: Nodes,
    handles: BTreeMap<u64, Handle>,
    next_handle: u64,
    locks: Locks,
    syncs: Syncs,
    features: u64,
    /// The guest's default user, who owns every file that the guest has given no other owner.
    owner: Owner,
    overrides: Overrides,
    /// The earliest time for the next garbage collection of `overrides`.
    next_collection: Option<Instant>,
    max_descriptors: usize,
    audit_hook: Option<AuditHook>,
    /// Bytes read and written.
    io_bytes: [u64; 2],
}

impl Server {
    /// Opens the volumes. If there are any, it also clears the process's umask, raises its limit on descriptors,
    /// and takes `CAP_FSETID` from the calling thread, which must be the one that serves requests.
    pub fn new(specs: &[VolumeSpec]) -> Result<Self, Error> {
        if !specs.is_empty() {
            prepare_thread().map_err(|cause| Error::Capability(cause.into()))?;
        }
        let open = |spec| {
            Volume::open(spec).map_err(|cause| Error::OpenVolume(spec.folder.as_ref().into(), cause.into()))
        };
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        Ok(Self {
            volumes: specs.iter().map(open).collect::<Result<_, _>>()?,
            nodes: Nodes::new(BTreeMap::new(), nodes::FIRST),
            handles: BTreeMap::new(),
            next_handle: 1,
            locks: Locks::default(),
            syncs: Syncs::default(),
            features: 0,
            owner: (0, 0),
            overrides: Overrides::default(),
            next_collection: None,
            audit_hook: None,
            io_bytes: [0; 2],
            max_descriptors: descriptors.saturating_sub(SPARE_DESCRIPTORS).min(MAX_OPEN_FILES),
        })
    }

    /// Reports what the guest does on `channel`, as [`thawbox_protocol::monitor::ACTIVITY_PORT`] describes.
    pub fn report_to(&mut self, channel: Channel) {
        self.audit_hook = Some(AuditHook::new(channel));
    }

    /// Whether it has any volumes.
    pub fn has_volumes(&self) -> bool {
        !self.volumes.is_empty()
    }

    /// How many bytes the guest has read, and how many it has written.
    pub fn io_bytes(&self) -> [u64; 2] {
        self.io_bytes
    }

    /// What each volume holds whose quota has been measured, by name.
    pub fn quotas(&self) -> Vec<(String, u64)> {
        self.volumes.iter().filter_map(|volume| Some((volume.name.clone(), volume.quota.used()?))).collect()
    }

    /// Closes everything that the guest has open.
    pub fn reset(&mut self) {
        for handle in Vec::from_iter(self.handles.keys().copied()) {
            self.release(handle);
        }
        self.nodes = Nodes::new(BTreeMap::new(), self.nodes.next);
        self.locks = Locks::default();
        self.syncs.forget_finished();
    }

    /// The syncs that requests have begun to wait for.
    pub fn take_syncs(&mut self) -> Vec<SyncJob> {
        std::mem::take(&mut self.syncs.jobs)
    }

    /// Whether a request waits for a lock, which the host may release at any time.
    pub fn waits_for_lock(&self) -> bool {
        !self.locks.waiting.is_empty()
    }

    /// Carries out `request`, and replaces the content of `reply`.
    pub fn serve(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Outcome {
        let mut body = Body(request);
        let Ok(header) = body.take::<InHeader>() else { return Outcome::NoReply };
        reply.clear();
        put(reply, OutHeader::default());
        let error = match self.dispatch_audited(&header, body, reply) {
            Ok(Outcome::Reply) => 0,
            Ok(other) => return other,
            Err(errno) => {
                reply.truncate(size_of::<OutHeader>());
                -errno.raw_os_error()
            }
        };
        let header = OutHeader { length: reply.len() as u32, error, unique: header.unique };
        reply[..size_of::<OutHeader>()].copy_from_slice(header.as_bytes());
        Outcome::Reply
    }
}

fn prepare_thread() -> Result<()> {
    // The guest has applied its own umask.
    umask(Mode::empty());
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the guest can only have fewer files open.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // With this capability, root's writes would leave a file setuid.
    let mut own = capabilities(None)?;
    own.effective.remove(CapabilitySet::FSETID);
    set_capabilities(None, own)
}

fn put(output: &mut Vec<u8>, message: impl IntoBytes + Immutable) {
    output.extend_from_slice(message.as_bytes());
}
