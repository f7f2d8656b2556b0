//! The supervisor of one sandbox. It owns the VM, the folder and the lease, and every use goes through it.
//!
//! | Module | Job |
//! |---|---|
//! | `node`, `boot`, `images` | this machine: its folders and programs, and the kernel and image for a start |
//! | `start` | from a [`StartRequest`] to a running [`Supervisor`] |
//! | `lifecycle` | the state machine that orders saves, pauses, removals and crashes |
//! | `instance` | the running VM, with the parts that serve it: `agent`, `network`, `s3`, `audit`, `metrics` |
//! | `calls`, `relay` | the control socket, and the connections that it passes on to the guest's agent |
//! | `lease`, `expiry` | when the sandbox ends by itself |
//! | `process`, `diagnostics` | a supervisor as a process of its own, and its log |

mod agent;
mod audit;
pub mod boot;
mod calls;
mod clock;
mod defaults;
pub mod diagnostics;
mod expiry;
mod holds;
pub mod images;
mod instance;
mod lease;
mod lifecycle;
mod login_shell;
mod metrics;
mod network;
mod node;
pub mod process;
mod relay;
mod s3;
mod start;
mod supervisor;

pub use audit::Notices;
pub use node::Node;
pub use relay::{MAX_REPLY, receive_within};
pub use start::{StartOptions, StartReport, StartRequest, StartSource};
pub use supervisor::{OwnedSupervisor, Supervisor};
