#![doc = include_str!("../../docs/library.md")]

mod client;
mod config;
mod control;
mod error;
pub mod files;
mod host;
#[doc(hidden)]
pub mod serving;
mod shelf;
mod state;
mod supervisor;

pub use client::{
    Command, Controls, Event, Exit, Output, Process, ProcessInfo, QuotaUse, Reason, Sandbox, Stats, Stdin,
};
pub use config::{
    Accel, Alerts, Allow, Audit, Config, Egress, Limits, Narrow, Network, OnExpiry, OrNone, Percent, Port,
    S3, S3Mount, Secret, Size, Time, Volume,
};
pub use error::Error;
pub use host::{AuditReader, AuditVerdict, Host, ImageInfo, SandboxInfo, SnapshotInfo, State};
#[doc(hidden)]
pub use host::{Check, Health};
pub use shelf::Moved;
#[doc(hidden)]
pub use supervisor::Start;
pub use thawbox_audit::Summary as AuditInfo;
#[doc(hidden)]
pub use thawbox_audit::defuse;
#[doc(hidden)]
pub use thawbox_kernel::Recipe as KernelRecipe;
pub use thawbox_patch::Summary as Patched;
pub use thawbox_protocol::agent::{Scope, Stream, TerminalSize};
pub use thawbox_protocol::jail::Jail;
#[doc(hidden)]
pub use thawbox_protocol::monitor::Counters;
pub use thawbox_protocol::monitor::MemoryBackend;
pub use thawbox_protocol::text::printable;
pub use thawbox_transfer::Summary as Copied;
