//! What a supervisor and its clients share.
//!
//! | Module | Holds |
//! |---|---|
//! | [`config`] | settings as users write them |
//! | [`spec`] | the same settings once they are checked, with their defaults filled in |
//! | [`control`] | the messages on a supervisor's control socket |
//! | [`error`] | the one error type, which keeps its variant when it crosses that socket |

mod client_secrets;
mod command;
pub mod config;
pub mod control;
mod end;
pub mod error;
pub mod exec_limits;
mod exit;
pub mod id;
mod secrets;
pub mod spec;
mod stats;

pub use client_secrets::{ClientSecrets, VariableSecret};
pub use command::{Command, SHELL, start_request};
pub use config::Config;
pub use end::{Cause, EndReason, Rollback};
pub use error::{Error, Unsent};
pub use exit::{Exit, ProcessInfo, Reason};
pub use secrets::Secrets;
pub use spec::{MachineSpec, SandboxSpec};
pub use stats::{Costs, QuotaUse, Sample, Stats, Totals};
