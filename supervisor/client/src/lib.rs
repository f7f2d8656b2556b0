//! Starts supervisors and talks to them, whether they run in this process or in another.
//!
//! The public library, the command line and the server are all built on this crate.

mod agent;
mod client;
mod emulated_host;
pub mod files;
pub mod fork;
mod listing;
mod local;
mod process;
pub mod removal;
pub mod snapshots;
pub mod spawn;
mod transport;

pub use agent::{Agent, Endpoint};
pub use client::Client;
pub use listing::{SandboxInfo, State, inspect, list};
pub use local::LocalSandbox;
pub use process::{Controls, Event, Output, Process, Stdin};
pub use thawbox_vmm_client::FirstCommand;
