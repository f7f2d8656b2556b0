//! Copy-on-write mounts: a FUSE file system that lays a folder of the guest's disk over a volume.
//!
//! overlayfs cannot serve here. It requires that its lower layer never changes, and it does not keep the version of
//! a file that a change started from, which a patch needs.

mod changes;
mod files;
mod git;
mod layers;
mod nodes;
mod originals;
mod requests;
mod server;
#[cfg(test)]
mod tests;
mod tree;

use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use fuser::{INodeNo, Notifier};
use layers::Layers;
use requests::Requests;
use rustix::fs::{major, minor};
use server::Server;
use thawbox_protocol::lock;
use tree::Tree;

use crate::accounts::Credentials;
use crate::{fuse, mounts, threads};

/// Other requests go on while one thread reads from the host.
const THREADS: usize = 2;
/// Mount tables give the file system's type as `fuse.` and this.
const SUBTYPE: &str = "cow";

/// It lasts as long as the guest, so a volume that is taken away and given again has its writes back.
pub struct Overlay {
    pub root: OwnedFd,
    shared: Arc<Shared>,
}

/// What the threads that serve a mount have in common.
struct Shared {
    server: Mutex<Server>,
    kernel: OnceLock<Notifier>,
}

impl Overlay {
    /// Mounts it in `disk_folder`, a folder of the disk, which also takes the writes.
    pub fn mount(
        disk_folder: BorrowedFd,
        volume: OwnedFd,
        is_one_file: bool,
        owner: &Credentials,
    ) -> io::Result<Self> {
        let layers = Layers::open(disk_folder, volume, SystemTime::now())?;
        rustix::fs::fchown(&layers.upper, Some(owner.uid), Some(owner.gid))?;
        let server = Mutex::new(Server::new(layers, is_one_file));
        let shared = Arc::new(Shared { server, kernel: OnceLock::new() });

        let (device, root) = fuse::create(SUBTYPE)?;
        mounts::attach_in(&root, disk_folder, "merged")?;
        let session = fuse::handshake(Requests::new(shared.clone()), device, THREADS)?;
        shared.kernel.get_or_init(|| session.notifier());
        let report = |error| eprintln!("thawbox-agent: cannot serve a copy-on-write mount: {error}");
        threads::start(move || session.run().unwrap_or_else(report))?;
        Ok(Self { root, shared })
    }

    /// Takes the volume again, after the guest has run without it.
    pub fn reconnect(&self, volume: OwnedFd) {
        lock(&self.shared.server).layers.lower = Tree(volume);
    }

    /// Makes a restored kernel drop the pages that it has cached of the volume. Names and attributes have timed out.
    pub fn invalidate(&self) {
        // The kernel waits for reads that are under way, so the server must not be locked meanwhile.
        let open = lock(&self.shared.server).nodes.invalidate_pages();
        let Some(kernel) = self.shared.kernel.get() else { return };
        for id in open {
            // It fails if the kernel has just dropped the file.
            let _ = kernel.inval_inode(INodeNo(id), 0, 0);
        }
    }

    /// Lists what the guest has changed, and sends the files that the host then asks for.
    pub fn send_changes(&self, host: &mut (impl Read + Write)) -> io::Result<()> {
        changes::serve(&self.shared.server, host)
    }
}

/// Whether `path` is on a copy-on-write mount.
pub fn is_copy_on_write(path: &Path) -> bool {
    let Ok(stat) = rustix::fs::stat(path) else { return false };
    let device = format!("{}:{}", major(stat.st_dev), minor(stat.st_dev));
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let kind = format!(" - fuse.{SUBTYPE} ");
    String::from_utf8_lossy(&mounts)
        .lines()
        .any(|line| line.split(' ').nth(2) == Some(&device) && line.contains(&kind))
}
