//! Records what the monitor reports of the guest's use of its volumes.

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use thawbox_api::config::volume::{Volume, folder_and_file, volume_name};
use thawbox_audit::Source;
use thawbox_protocol::monitor::{Activity, FsOp};

use super::AuditSink;
use crate::agent::Agent;

/// How often a log that cannot be written is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub struct VolumeAudit {
    agent: Arc<Agent>,
    audit: Arc<AuditSink>,
    /// Each with the name that the monitor calls it by.
    volumes: Vec<(String, Volume)>,
}

impl VolumeAudit {
    pub fn new(volumes: &[Volume], agent: Arc<Agent>, audit: Arc<AuditSink>) -> Self {
        Self {
            agent,
            audit,
            volumes: volumes.iter().map(|volume| (volume_name(volume), volume.clone())).collect(),
        }
    }

    /// Records the monitor's reports until it has gone. It fails if one of them makes no sense.
    pub async fn follow(&self) -> Result<(), thawbox_vmm_client::Error> {
        self.agent.vm.monitor.volume_events.follow(|activity| self.record(activity)).await
    }

    /// Records what has arrived, so that it precedes the next record.
    pub fn catch_up(&self) {
        self.agent.vm.monitor.volume_events.catch_up(|activity| self.record(activity));
    }

    /// `false` means that there is no such volume.
    fn record(&self, Activity { volume, op, path, to, errno }: Activity) -> bool {
        let Some((_, volume)) = self.volumes.iter().find(|(name, _)| *name == volume) else { return false };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let beneath = |folder: &Path, path: &[u8]| format!("{}/{}", folder.display(), text(path));
        let (folder, file) = folder_and_file(volume);
        let in_guest = |path: &[u8]| {
            if file.is_some() { volume.target.display().to_string() } else { beneath(&volume.target, path) }
        };
        let details = json!({
            "op": op,
            "path": in_guest(&path),
            "to": to.map(|to| if op == FsOp::Symlink { text(&to) } else { in_guest(&to) }),
            "host_path": beneath(folder, &path),
            "error": errno.map(|errno| io::Error::from_raw_os_error(errno).to_string()),
        });
        self.audit.record(Source::Monitor, "file", details);
        true
    }

    /// Has the monitor refuse what it would report, for as long as the log cannot be written.
    pub async fn block_while_unaudited(&self) -> Infallible {
        // The delay keeps the cost of reserving out of a start.
        let _ = tokio::time::timeout(RETRY, self.audit.failed()).await;
        self.audit.log().reserve_space();
        loop {
            if let Err(error) = self.audit.ensure_writable() {
                self.agent.vm.monitor.volume_events.allow(false);
                tracing::error!(%error);
                self.audit.alert(Source::Supervisor, "audit", &error.to_string());
                while self.audit.ensure_writable().is_err() {
                    tokio::time::sleep(RETRY).await;
                }
                self.agent.vm.monitor.volume_events.allow(true);
            }
            self.audit.failed().await;
        }
    }
}
