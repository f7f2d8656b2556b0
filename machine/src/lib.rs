//! The supervisor's side of a monitor: it starts one, natively or on the emulated host, from a kernel or a
//! snapshot, and turns what the monitor sends back into snapshots. Nothing that a monitor says is trusted.

mod blank_disk;
mod blueprint;
mod console;
mod error;
mod machine;
mod monitor;
mod platform;
mod reports;
mod save;
mod snapshot;
mod supply;
mod template;

use std::sync::Arc;

pub use blueprint::Blueprint;
pub use console::Console;
pub use error::Error;
pub use machine::{Identity, Machine};
pub use monitor::Monitor;
pub use platform::{Platform, hardware_refusal};
pub use reports::Reports;
pub use save::{After, MAX_LAYERS};
pub use snapshot::{MemoryLayer, Snapshot};
pub use template::{REHEARSALS, Template, prune_cache};

/// Receives one line for a person about each step of a slow job.
pub type Reporter = Arc<dyn Fn(&str) + Send + Sync>;

/// Runs a job that blocks, without holding up other tasks.
pub async fn unblock<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(job).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
