//! `rclone mount` on this machine, with its defaults: no cache on disk, and a close that waits for the upload.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use thawbox_sandbox::{S3, printable};
use thawbox_store::IoContext;
use tokio::process::{Child, Command};

use crate::Error;

const CA_BUNDLE_VARIABLE: &str = "AWS_CA_BUNDLE";
const POLL: Duration = Duration::from_millis(20);

pub struct Rclone {
    process: Child,
    /// It is only ever removed while empty, so that nothing is deleted through the mount.
    mount_point: PathBuf,
    log_folder: TempDir,
}

impl Rclone {
    /// It signs with the credentials in the environment.
    pub async fn mount(program: &Path, store: &S3, prefix: &str) -> Result<Self, Error> {
        let folder = || TempDir::with_prefix("rclone-").map_err(Error::system("create a folder"));
        let mount_point = folder()?.keep();
        let log_folder = folder()?;
        let source = format!(":s3:{}/{prefix}", store.bucket.as_deref().unwrap_or_default());
        let provider = if store.endpoint.is_some() { "Other" } else { "AWS" };
        let mut command = Command::new(program);
        command.args(["mount", &source]).arg(&mount_point).args(["--config", "", "--s3-provider", provider]);
        command.args(["--s3-env-auth", "--s3-no-check-bucket", "--dump", "headers", "--log-file"]);
        command.arg(log_folder.path().join("log")).env("AWS_EC2_METADATA_DISABLED", "true");
        command.args(store.endpoint.iter().map(|endpoint| format!("--s3-endpoint={endpoint}")));
        command.args(store.region.iter().map(|region| format!("--s3-region={region}")));
        // rclone 1.60 fails if this variable is set.
        if let Some(bundle) = env::var_os(CA_BUNDLE_VARIABLE) {
            command.env_remove(CA_BUNDLE_VARIABLE).arg("--ca-cert").arg(bundle);
        }
        let process = command.stdin(Stdio::null()).spawn().io_context("run", program)?;
        let mut rclone = Self { process, mount_point, log_folder };
        let device = |path: &Path| fs::metadata(path).ok().map(|folder| folder.dev());
        while device(rclone.path()) == device(rclone.log_folder.path()) {
            if rclone.process.try_wait().map_err(Error::system("wait for rclone"))?.is_some() {
                return Err(Error::Rclone(printable(rclone.log().lines().last().unwrap_or_default())));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(rclone)
    }

    pub fn path(&self) -> &Path {
        &self.mount_point
    }

    /// Unmounts it, and returns how many requests it has made.
    pub async fn end(mut self) -> Result<u64, Error> {
        self.stop();
        self.process.wait().await.map_err(Error::system("wait for rclone"))?;
        Ok(self.log().matches("HTTP REQUEST").count() as u64)
    }

    fn stop(&self) {
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            // It may have ended by itself.
            let _ = kill_process(pid, Signal::TERM);
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log_folder.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Rclone {
    fn drop(&mut self) {
        self.stop();
        let _ = fs::remove_dir(&self.mount_point);
    }
}
