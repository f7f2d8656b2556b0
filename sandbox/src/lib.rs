#![doc = include_str!("../../docs/library.md")]

mod audit;
mod diff;
mod fetch;
mod host;
mod sandbox;
mod template;
mod transfer;

pub use audit::{AuditReader, AuditVerdict};
pub use diff::DiffOptions;
pub use fetch::FetchOptions;
pub use host::Host;
pub use sandbox::Sandbox;
pub use template::{BuildOptions, SaveOptions};
pub use thawbox_api::config::{
    Accel, Alerts, Allow, Audit, Config, CpuBaseline, Egress, Jail, Limits, MemoryBackend, Narrow, Network,
    OnExpiry, OrNone, Percent, Port, S3, S3Mount, Secret, Size, Time, Volume,
};
pub use thawbox_api::{Command, Error, Exit, ProcessInfo, QuotaUse, Reason, Rollback, Stats, Unsent};
pub use thawbox_audit::Summary as AuditInfo;
pub use thawbox_client::snapshots::SnapshotInfo;
pub use thawbox_client::{Controls, Event, Output, Process, SandboxInfo, State, Stdin, files};
pub use thawbox_guest_protocol::agent::{Scope, Stream, TerminalSize};
pub use thawbox_patch::{Fetched, FileChange, Summary as Patched};
pub use thawbox_protocol::text::printable;
pub use thawbox_state::Moved;
pub use thawbox_supervisor::images::ImageInfo;
pub use thawbox_transfer::Summary as Copied;
