//! The server's sandboxes. Each has a supervisor process of its own, which outlives the server.
//!
//! The supervisor and the sandbox's folder own its state, and the command line can change that too. The server
//! follows it, and adds only what a supervisor does not know: the tenant, the tokens and the client's request.
//!
//! | Module | Job |
//! |---|---|
//! | `record`, `pause`, `commands`, `sessions` | what is stored |
//! | `managed`, `running` | one sandbox, and one run of it |
//! | `registry`, `capacity` | finding sandboxes, and counting them against the ceilings |
//! | `coordinator`, `listing` | what the server agrees on with others, if it has any |
//! | `tracker` | follows each sandbox's state, whoever changes it |
//! | `delivery` | gives supervisors their clients' secrets |
//! | `launcher`, `pool` | creates, forks and resumes |
//! | `manager`, `saves`, `bindings` | what requests can do to a sandbox, a session or an idempotency key |
//! | `adoption`, `review`, `tokens`, `shutdown` | what the server does unasked: at its start, each second, at SIGHUP and at its end |

pub mod adoption;
mod bindings;
pub mod capacity;
pub mod commands;
pub mod coordinator;
pub mod delivery;
mod launcher;
mod listing;
mod managed;
mod manager;
mod pause;
mod pool;
pub mod record;
mod registry;
pub mod review;
pub mod running;
pub mod saves;
pub mod sessions;
pub mod shutdown;
pub mod tokens;
mod tracker;

pub use bindings::{FAILURE_MEMORY, KeyBindings, Progress};
pub use listing::Listing;
pub use managed::{ManagedSandbox, Permits, SandboxState};
pub use manager::{Resume, SandboxManager};
pub use record::ServerRecord;
pub use running::RunningSandbox;
