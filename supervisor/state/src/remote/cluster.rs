//! The files that a cluster keeps for a home folder. Its server has the keys to them, and serves them on a socket.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thawbox_api::Error;
use thawbox_chain::{PartialLayer, RemoteBlob, StoredLayer};
use thawbox_protocol::message;
use thawbox_snapshot::{Error as SnapshotError, Layer, Manifest};
use thawbox_store::{Blob, Blobs, Cache, Digest, IoContext, create_private, in_parallel};
use thawbox_vmm_client::Snapshot;
use tokio::net::UnixListener;

use super::object::download_image;
use crate::Home;
use crate::home::unless_missing;
use crate::sandbox_dir::{SOCKET, socket_in};

const FOLDER: &str = "cluster";

/// What a connection to the socket starts with.
#[derive(Debug, Serialize, Deserialize)]
pub enum StoreRequest {
    /// Gets the length of a layer or an image.
    Size(Digest),
    /// Gets some of its bytes, which follow the response.
    Read(Digest, Range<u64>),
    /// Has the audit log of the sandbox with this id put in the home folder, if the cluster has a newer one.
    AuditLog(String),
}

/// A number of bytes.
pub type StoreResponse = Result<u64, StoreFailure>;

/// Why a [`StoreRequest`] has failed.
#[derive(Debug, Serialize, Deserialize)]
pub enum StoreFailure {
    /// The file is missing from the store, or has been changed there.
    Damaged,
    /// The store cannot be used for now, for this reason.
    Unavailable(String),
}

/// The cluster's layers and images, which arrive as they are needed. Every call blocks.
#[derive(Clone)]
pub struct ClusterStore {
    home: Home,
    cache: Cache,
}

impl ClusterStore {
    /// Opens the socket, for the server.
    pub fn listen(home: &Home) -> Result<UnixListener, Error> {
        let folder = home.join(FOLDER);
        create_private(&folder)?;
        let path = folder.join(SOCKET);
        unless_missing(fs::remove_file(&path).io_context("remove", &path))?;
        Ok(File::open(&folder)
            .and_then(|folder| UnixListener::bind(socket_in(&folder)))
            .io_context("listen on", &path)?)
    }

    /// `None` unless `home` is that of a cluster's server.
    pub fn of(home: &Home, cache: &Cache) -> Option<Self> {
        home.join(FOLDER).exists().then(|| Self { home: home.clone(), cache: cache.clone() })
    }

    /// A snapshot that can start. Of the layers that this host lacks, it has only the indexes. Hold a [`crate::GcGuard`].
    pub fn open(&self, manifest: Manifest) -> Result<Snapshot, Error> {
        let image = Arc::new(self.image(&manifest.image)?);
        let mut memory = in_parallel(&layers_of(&manifest), |(digest, bytes)| self.layer(digest, *bytes))?;
        if memory.iter().any(StoredLayer::is_partial) {
            PartialLayer::trim(&self.partials());
        }
        let disk = memory.split_off(manifest.memory.len());
        Ok(Snapshot::of(manifest, image, memory, disk)?)
    }

    /// An image, which is downloaded into the home folder if this host lacks it. Hold a [`crate::GcGuard`].
    pub fn image(&self, digest: &Digest) -> Result<Blob, Error> {
        let find = || self.folders().iter().find_map(|blobs| blobs.open_for_mapping(digest).ok());
        if let Some(image) = find() {
            return Ok(image);
        }
        let _lock = self.cache.lock("image", digest, &|_| {})?;
        Ok(find()
            .map_or_else(|| download_image(&self.blob(digest), digest, &self.home.blobs(), &|_| {}), Ok)?)
    }

    /// Puts every file of `manifest` in `blobs`.
    pub fn download(&self, manifest: &Manifest, blobs: &Blobs) -> Result<(), Error> {
        blobs.adopt(&self.image(&manifest.image)?, Blob::check_content)?;
        for (digest, bytes) in layers_of(manifest) {
            match self.layer(&digest, bytes)? {
                StoredLayer::Whole(blob) => blobs.adopt(&blob, Layer::verify)?,
                StoredLayer::Partial(partial) => partial.fetch_all().and_then(|()| partial.finish(blobs))?,
            };
        }
        Ok(())
    }

    /// The length of a layer or an image.
    pub fn size(&self, digest: &Digest) -> Result<u64, Error> {
        Ok(self.blob(digest).size()?)
    }

    /// Brings the audit log of the sandbox `id` up to date, if the cluster has one.
    pub fn fetch_audit_log(&self, id: &str) -> Result<(), Error> {
        let what = format!("the audit log of sandbox {id}");
        ask(&self.home, &StoreRequest::AuditLog(id.into()), &what)?;
        Ok(())
    }

    fn layer(&self, digest: &Digest, bytes: u64) -> Result<StoredLayer, Error> {
        if let Some(blob) = self.folders().iter().find_map(|blobs| Layer::open_checked(blobs, digest).ok()) {
            return Ok(StoredLayer::Whole(blob.into()));
        }
        let partial = PartialLayer::open(&self.partials(), *digest, bytes, Box::new(self.blob(digest)))?;
        Ok(StoredLayer::Partial(partial.into()))
    }

    fn folders(&self) -> [Blobs; 2] {
        [self.home.blobs(), self.cache.blobs()]
    }

    fn partials(&self) -> PathBuf {
        self.cache.folder().join("cluster-layers")
    }

    fn blob(&self, digest: &Digest) -> ClusterBlob {
        ClusterBlob { home: self.home.clone(), digest: *digest }
    }
}

/// Those of the memory and then those of the disk, each with the size of what it is a layer of.
fn layers_of(Manifest { memory, disk, size, .. }: &Manifest) -> Vec<(Digest, u64)> {
    let memory = memory.iter().map(|digest| (*digest, size.memory));
    memory.chain(disk.iter().map(|digest| (*digest, size.disk))).collect()
}

/// Returns the number in the response, and the bytes that follow it.
fn ask(
    home: &Home,
    request: &StoreRequest,
    what: &dyn fmt::Display,
) -> Result<(u64, Vec<u8>), SnapshotError> {
    let exchange = || {
        let mut server = UnixStream::connect(socket_in(&File::open(home.join(FOLDER))?))?;
        message::send(&mut server, request)?;
        let response: StoreResponse = message::receive(&mut server)?;
        let length =
            if let (StoreRequest::Read(..), Ok(length)) = (request, &response) { *length } else { 0 };
        let mut bytes = vec![0; length as usize];
        server.read_exact(&mut bytes)?;
        io::Result::Ok(response.map(|number| (number, bytes)))
    };
    let failed = |cause: String| SnapshotError::Transfer {
        action: "download",
        what: what.to_string(),
        cause: cause.into(),
    };
    match exchange() {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(StoreFailure::Damaged)) => Err(SnapshotError::damaged(
            what,
            "it is missing from the cluster's store, or has been changed there",
        )),
        Ok(Err(StoreFailure::Unavailable(cause))) => Err(failed(cause)),
        Err(cause) => Err(failed(format!("the server does not answer: {cause}"))),
    }
}

struct ClusterBlob {
    home: Home,
    digest: Digest,
}

impl RemoteBlob for ClusterBlob {
    fn size(&self) -> Result<u64, SnapshotError> {
        Ok(ask(&self.home, &StoreRequest::Size(self.digest), self)?.0)
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, SnapshotError> {
        Ok(ask(&self.home, &StoreRequest::Read(self.digest, range), self)?.1)
    }

    fn is_kept(&self) -> bool {
        true
    }
}

impl fmt::Display for ClusterBlob {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the file {}", self.digest)
    }
}
