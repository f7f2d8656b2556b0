//! What is kept in the home folder, and snapshots in S3.
//!
//! | Path | Holds |
//! |---|---|
//! | `sandboxes/ID/` | one sandbox: a [`SandboxDir`], which its supervisor locks |
//! | `names/NAME` | a symbolic link to the id of the sandbox with that name |
//! | `snapshots/NAME` | the [`SnapshotRecord`] of a saved snapshot |
//! | `images/NAME` | the [`ImageRecord`] of an imported image |
//! | `blobs/DIGEST` | the layers and images that records name |
//! | `audit/ID.jsonl`, `logs/ID.log` | a sandbox's audit log and diagnostic log, which outlive it |
//! | `fence`, `cluster/` | on a server of a cluster: until when guests may act, and the socket of its [`ClusterStore`] |
//! | `garbage` | nothing: it marks that some blobs may no longer be needed |

mod build_cache;
mod bundle;
mod cache_lock;
#[cfg(test)]
mod fixtures;
mod gc;
mod holdings;
mod home;
mod images;
mod labels;
mod locked_dir;
mod record;
mod remote;
mod sandbox_dir;
mod sandbox_dirs;
mod server_network;
mod snapshots;

pub use build_cache::{BuildCache, CachedFile, PinnedRecord};
pub use bundle::SandboxBundle;
pub use cache_lock::CacheLock;
pub use gc::{GarbageCollector, GcGuard};
pub use holdings::{Holding, HoldingKind, holdings};
pub use home::{Home, now};
pub use images::{ImageMeta, ImageRecord, ImageStore};
pub use labels::Labels;
pub use locked_dir::{LockedSandboxDir, Status};
pub use record::{PauseMeta, SnapshotMeta, SnapshotRecord};
pub use remote::{ClusterStore, Moved, RemoteSnapshot, StoreFailure, StoreRequest, StoreResponse};
pub use sandbox_dir::{SandboxDir, SandboxMeta};
pub use sandbox_dirs::SandboxDirs;
pub use server_network::ServerNetwork;
pub use snapshots::{DEFAULT_TAG, SnapshotStore};
