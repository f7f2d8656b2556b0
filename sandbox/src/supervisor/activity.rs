//! Records what the monitor reports of the guest's doings on its volumes.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use thawbox_audit::Source;
use thawbox_protocol::monitor::{Act, Activity};

use super::Supervisor;

/// How often a log that cannot be written is tried again.
const RETRY: Duration = Duration::from_secs(1);

impl Supervisor {
    pub(super) async fn record_activity(&self) -> Infallible {
        if let Err(error) = self.machine.monitor.reports.follow(|activity| self.note_activity(activity)).await
        {
            self.crash(&error.to_string());
        }
        pending().await
    }

    /// Records what has arrived, so that it precedes the next record.
    pub(super) fn catch_up(&self) {
        self.machine.monitor.reports.catch_up(|activity| self.note_activity(activity));
    }

    /// `false` means that there is no such volume.
    fn note_activity(&self, Activity { share, act, path, to, errno }: Activity) -> bool {
        let mut volumes = self.share_names.iter().zip(&self.config.volumes);
        let Some((_, volume)) = volumes.find(|(name, _)| **name == share) else { return false };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let beneath = |folder: &Path, path: &[u8]| format!("{}/{}", folder.display(), text(path));
        let (folder, file) = volume.folder_and_file();
        let in_guest = |path: &[u8]| {
            if file.is_some() { volume.target.display().to_string() } else { beneath(&volume.target, path) }
        };
        let to = to.map(|to| if act == Act::Symlink { text(&to) } else { in_guest(&to) });
        let error = errno.map(|errno| io::Error::from_raw_os_error(errno).to_string());
        let (host_path, path) = (beneath(folder, &path), in_guest(&path));
        let details = json!({ "op": act, "path": path, "to": to, "host_path": host_path, "error": error });
        self.journal.record(Source::Monitor, "file", details);
        true
    }

    /// Has the monitor refuse what it would report, for as long as the log cannot be written.
    pub(super) async fn guard_log(&self) -> Infallible {
        loop {
            self.log_fails().await;
            let Err(error) = self.journal.admit() else { continue };
            self.machine.monitor.reports.allow(false);
            self.journal.alert(Source::Supervisor, "audit", &error.to_string());
            while self.journal.admit().is_err() {
                tokio::time::sleep(RETRY).await;
            }
            self.machine.monitor.reports.allow(true);
        }
    }

    pub(super) async fn log_fails(&self) {
        // The sender is this supervisor's own.
        let _ = self.journal.is_writable.subscribe().wait_for(|is_writable| !is_writable).await;
    }
}
