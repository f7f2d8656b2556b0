//! What a hostile monitor or guest can send. S3 and network requests have harnesses in their own crates.

mod agent;
mod changes;
mod files;
mod frames;
mod monitor;
mod mux;
mod transfer;

pub use agent::agent;
pub use changes::changes;
pub use files::files;
pub use frames::stream_frames;
pub use monitor::monitor;
pub use mux::mux;
pub use transfer::transfer;

/// Runs a supervisor's side, and fails if it is still waiting long after its peer has gone.
fn block_on(future: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let limited = async { tokio::time::timeout(std::time::Duration::from_secs(60), future).await };
    runtime.block_on(limited).expect("the supervisor hangs");
}
