//! The probe guest under Firecracker.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use serde_json::json;
use thawbox_vmm_client::BootSpec;
use tokio::io::AsyncReadExt;

use super::process::{Process, ProcessDir};
use crate::Error;
use crate::report::Sample;

/// A snapshot of the probe, with no device but the serial port.
pub struct ProbePeer {
    program: PathBuf,
    parent: PathBuf,
    original: ProcessDir,
}

impl ProbePeer {
    pub async fn prepare(program: &Path, boot_spec: &BootSpec, parent: &Path) -> Result<Self, Error> {
        let mut process = boot(program, boot_spec, parent, false).await?;
        // A full pipe would keep the vCPU from pausing.
        if let Some(mut serial) = process.child.stdout.take() {
            tokio::spawn(async move { tokio::io::copy(&mut serial, &mut tokio::io::sink()).await });
        }
        process.save("Full").await?;
        process.end().await?;
        Ok(Self { program: program.into(), parent: parent.into(), original: process.dir })
    }

    pub async fn time_restore(&self) -> Result<[Sample; 1], Error> {
        let dir = ProcessDir::new(&self.parent)?;
        let began = Instant::now();
        let mut process = dir.spawn(&self.program, Stdio::piped())?;
        process.send_load(&self.original.path(""), false).await?;
        let mut serial = process.child.stdout.take().expect("it is piped");
        let spoken = tokio::select! {
            biased;
            byte = serial.read_u8() => byte,
            answer = process.confirm() => answer.map(|()| serial.read_u8())?.await,
        };
        let sample = Sample::time(began.elapsed(), &[]);
        process.explain(spoken)?;
        process.end().await.map(|()| [sample])
    }

    pub async fn time_diff(&self, boot_spec: &BootSpec) -> Result<[Sample; 1], Error> {
        let mut process = boot(&self.program, boot_spec, &self.parent, true).await?;
        let sample = process.time_diff().await?;
        process.end().await.map(|()| [sample])
    }
}

/// Returns once the guest has written to its console.
async fn boot(program: &Path, boot_spec: &BootSpec, parent: &Path, track: bool) -> Result<Process, Error> {
    let dir = ProcessDir::new(parent)?;
    dir.configure(&json!({
        "boot-source": { "kernel_image_path": boot_spec.kernel.path },
        "machine-config": { "vcpu_count": 1, "mem_size_mib": boot_spec.size.memory >> 20, "track_dirty_pages": track },
        "drives": [],
    }))?;
    let mut process = dir.spawn(program, Stdio::piped())?;
    let byte = process.child.stdout.as_mut().expect("it is piped").read_u8().await;
    process.explain(byte).map(|_| process)
}
