//! The supervisor's side of a monitor: it starts one, on a [`MonitorHost`], from a kernel or a
//! snapshot, and turns what the monitor sends back into snapshots. Nothing that a monitor says is trusted.

mod base_snapshot;
mod blank_disk;
mod boot;
mod console;
mod control;
mod disk_holds;
mod driver;
mod error;
mod fence;
mod holds;
mod launcher;
mod log;
mod monitor;
mod native;
mod page_server;
mod restore;
mod save;
mod snapshot;
mod tenant_image;
mod vm;
mod volume_events;
mod working_sets;

use std::sync::Arc;

pub use base_snapshot::{BaseSnapshot, WARMUP_COMMANDS, prune_cache, settle};
pub use boot::BootSpec;
pub use console::Console;
pub use error::Error;
pub use fence::Fence;
pub use holds::{Hold, Holds};
pub use launcher::{HostFuture, MonitorHost, MonitorLauncher, SpawnedMonitor};
pub use monitor::Monitor;
pub use native::{NativeHost, kvm_unavailable_reason};
pub use restore::Preload;
pub use save::{MAX_LAYERS, SaveKind};
pub use snapshot::{Origin, Snapshot};
pub use tenant_image::root as tenant_images_folder;
pub use vm::{InstanceConfig, Vm};
pub use volume_events::VolumeEvents;
pub use working_sets::FirstCommand;

/// Receives one line for a person about each step of a slow job.
pub type Reporter = Arc<dyn Fn(&str) + Send + Sync>;

/// Runs a job that blocks, without holding up other tasks.
pub async fn spawn_blocking<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    join(tokio::task::spawn_blocking(job)).await
}

/// Waits for a task, and passes on its panic.
async fn join<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
