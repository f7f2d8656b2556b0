//! What a supervisor is asked to start.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use thawbox_api::config::OnExpiry;
use thawbox_api::{ClientSecrets, SandboxSpec, Secrets};
use thawbox_state::SnapshotRecord;

/// All that a supervisor needs to start its sandbox, in this process or in another.
#[derive(Serialize, Deserialize)]
pub struct StartRequest {
    /// The sandbox's id, which its caller chooses.
    pub id: String,
    /// What it starts from.
    pub source: StartSource,
    /// The values of its secrets, and its S3 credentials.
    pub secrets: Secrets,
    /// What a server adds.
    pub options: StartOptions,
}

/// What a sandbox starts from.
#[derive(Serialize, Deserialize)]
pub enum StartSource {
    /// An image or a saved snapshot, as the settings say.
    New(Box<SandboxSpec>),
    /// A save of another sandbox, with the fork's settings in it. Its caller holds a `GcGuard`.
    Fork(Box<SnapshotRecord>),
    /// The paused sandbox with the request's id, with other settings if there are any.
    Resume(Option<Box<SandboxSpec>>),
}

/// What holds for a sandbox from its first moment, so that a caller that dies cannot leave it half set up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StartOptions {
    /// What its server keeps in its folder.
    pub server_record: Option<Vec<u8>>,
    /// What its server's client has added to its requests.
    pub client_secrets: ClientSecrets,
    /// A fixed time to live, in the place of its lease.
    pub timeout: Option<Duration>,
    /// What SIGTERM to its supervisor does. By default a resumed sandbox is paused, and for any other it is as
    /// when its lease runs out.
    pub on_terminate: Option<OnExpiry>,
    /// Whether a guest that boots is readied for being saved and cloned, as for a base snapshot.
    pub becomes_template: bool,
}
