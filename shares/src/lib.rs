//! The FUSE server that shows host folders to a guest. It takes requests as bytes, and knows no transport.
//!
//! The guest is hostile. Every name is checked in one place, `abi::Name`. Every file is found from its share's
//! root by `host::find`, which follows no link and cannot leave the share, and is then used by descriptor.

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
mod quota;
mod requests;
mod state;
mod top;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use abi::{Body, InHeader, OutHeader};
use activity::Witness;
use files::Handle;
use locks::Locks;
use nodes::Nodes;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use thawbox_protocol::link::Channel;
use thawbox_protocol::monitor::Share;
use volume::Volume;
pub use volume::open_root;
use zerocopy::{Immutable, IntoBytes};

/// The most data in one read or write.
const MAX_TRANSFER: usize = 1 << 20;
/// The longest request.
pub const MAX_REQUEST: usize = MAX_TRANSFER + 4096;
/// The most requests for locks that can wait at once. One more request may wait to hear of them.
pub const MAX_WAITING: usize = 96;
const MAX_OPEN_FILES: usize = 16384;
/// Descriptors that are left for the rest of the monitor.
const SPARE_DESCRIPTORS: usize = 256;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// Why a server could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A share's folder could not be opened.
    #[error("cannot share {}: {}", .0.display(), .1)]
    Share(PathBuf, io::Error),
    /// The saved state is not valid.
    #[error("the saved state of the shares is not valid")]
    BadState,
}

/// What has become of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The reply is ready.
    Reply,
    /// It has none.
    Silence,
    /// It cannot be answered yet. Make it again after other requests, and often while [`Server::is_waiting`].
    Wait,
}

/// The shares of one guest, and what it knows and has open in them.
pub struct Server {
    volumes: Vec<Volume>,
    nodes: Nodes,
    handles: BTreeMap<u64, Handle>,
    next_handle: u64,
    locks: Locks,
    features: u64,
    /// The user and the group to whom all files seem to belong.
    owner: (u32, u32),
    /// Threads and nodes whose last open was refused so that it would be repeated.
    bounced: BTreeSet<(u32, u64)>,
    max_descriptors: usize,
    witness: Option<Witness>,
    /// Bytes read and written.
    moved: [u64; 2],
}

impl Server {
    /// Opens the shares. The modes of new files are as the guest asks only if this process's umask is zero.
    pub fn new(shares: &[Share]) -> Result<Self, Error> {
        let open = |share| {
            Volume::open(share).map_err(|cause| Error::Share(share.folder.as_ref().into(), cause.into()))
        };
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        Ok(Self {
            volumes: shares.iter().map(open).collect::<Result<_, _>>()?,
            nodes: Nodes::new(BTreeMap::new(), nodes::FIRST),
            handles: BTreeMap::new(),
            next_handle: 1,
            locks: Locks::default(),
            features: 0,
            owner: (0, 0),
            bounced: BTreeSet::new(),
            witness: None,
            moved: [0; 2],
            max_descriptors: descriptors.saturating_sub(SPARE_DESCRIPTORS).min(MAX_OPEN_FILES),
        })
    }

    /// Reports what the guest does on `channel`, as [`thawbox_protocol::monitor::ACTIVITY_PORT`] describes.
    pub fn report_to(&mut self, channel: Channel) {
        self.witness = Some(Witness::new(channel));
    }

    /// Whether it has any shares.
    pub fn has_shares(&self) -> bool {
        !self.volumes.is_empty()
    }

    /// How many bytes the guest has read, and how many it has written.
    pub fn moved(&self) -> [u64; 2] {
        self.moved
    }

    /// What each share holds whose quota has been measured, by name.
    pub fn quotas(&self) -> Vec<(String, u64)> {
        self.volumes.iter().filter_map(|volume| Some((volume.name.clone(), volume.quota.used()?))).collect()
    }

    /// Closes everything that the guest has open.
    pub fn reset(&mut self) {
        Vec::from_iter(self.handles.keys().copied()).into_iter().for_each(|handle| self.release(handle));
        (self.nodes, self.locks) = (Nodes::new(BTreeMap::new(), self.nodes.next), Locks::default());
    }

    /// Whether a request waits for something that only the host can end.
    pub fn is_waiting(&self) -> bool {
        !self.locks.waiting.is_empty()
    }

    /// Carries out `request`, and replaces the content of `reply`.
    pub fn serve(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Outcome {
        let mut body = Body(request);
        let Ok(header) = body.take::<InHeader>() else { return Outcome::Silence };
        reply.clear();
        put(reply, OutHeader::default());
        let error = match self.dispatch_in_view(&header, body, reply) {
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

fn put(output: &mut Vec<u8>, message: impl IntoBytes + Immutable) {
    output.extend_from_slice(message.as_bytes());
}
