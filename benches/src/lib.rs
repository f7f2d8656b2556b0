//! `thawbox bench`: times starts, saves, transfers and mounts, beside Firecracker, QEMU and rclone if given.
//!
//! Everything runs where monitors run. So under emulation the benchmark moves itself into the emulated host,
//! except for the probe that times a monitor's own work on this machine's `/dev/kvm`, and for S3, the network
//! and the server's pool.

mod emulated;
mod firecracker;
mod plan;
mod qemu;
mod rclone;
mod report;
mod rounds;
mod scenarios;

use std::io;

pub use emulated::run_inside;
pub use plan::{Plan, QemuPrograms, Scenario};
pub use report::Report;
use report::{Machine, Row};
use thawbox_sandbox::{Accel, Host};

/// Why a benchmark could not be finished.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] thawbox_sandbox::Error),
    /// A monitor failed.
    #[error(transparent)]
    Machine(#[from] thawbox_machine::Error),
    /// A file could not be used.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// A disk could not be made.
    #[error(transparent)]
    Rootfs(#[from] thawbox_rootfs::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    /// Firecracker failed.
    #[error("Firecracker failed: {0}")]
    Firecracker(String),
    /// QEMU, virtiofsd or their guest failed.
    #[error("QEMU with virtiofsd failed: {0}")]
    Qemu(String),
    /// rclone ended before it had mounted anything.
    #[error("rclone failed: {0}")]
    Rclone(String),
    /// The server has failed, with this to say.
    #[error("the server failed: {0}")]
    Server(String),
    /// A request to it has failed.
    #[error("a request to the server failed: {0}")]
    Request(#[from] ureq::Error),
    /// A command that was being timed failed, so its time would mean nothing.
    #[error("the command {0:?} failed with status {1}")]
    Command(String, u8),
    /// The plan has a setting that a benchmark cannot keep to.
    #[error("a benchmark starts many sandboxes in its own ways, so it takes no {0}")]
    Setting(&'static str),
    /// The part that ran on the emulated host has reported its own failure.
    #[error("the benchmark failed on the emulated host")]
    Inside,
}

impl Error {
    fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(action, cause.into())
    }
}

/// Runs a benchmark. Its sandboxes and snapshots are kept apart from the user's.
pub async fn run(host: &Host, mut plan: Plan) -> Result<Report, Error> {
    plan.check()?;
    let accel = host.choose_accel(plan.config.accel)?;
    plan.config.accel = Some(accel);
    let mut rows = Vec::new();
    if plan.scenarios.iter().any(|scenario| {
        ![Scenario::Native, Scenario::Network, Scenario::Pool, Scenario::S3].contains(scenario)
    }) {
        let mut plan = plan.clone();
        (plan.config.s3, plan.config.secrets) = Default::default();
        plan.config.network.ports.clear();
        rows = match accel {
            Accel::Emulated => emulated::run_there(host, &plan).await?,
            _ => scenarios::with_guests(host, &plan).await?,
        };
    }
    let mut omissions = Vec::new();
    if plan.scenarios.contains(&Scenario::Pool) {
        rows.extend(scenarios::pool::measure(host, &plan).await?);
    }
    if plan.scenarios.contains(&Scenario::Network) {
        rows.extend(scenarios::network::measure(host, &plan).await?);
    }
    if plan.scenarios.contains(&Scenario::S3) {
        match plan.config.s3.bucket {
            Some(_) => rows.extend(scenarios::s3::measure(host, &plan).await?),
            None => omissions.push("s3: no bucket is given".into()),
        }
    }
    if plan.scenarios.contains(&Scenario::Native) {
        match scenarios::native::refusal(host).await {
            None => rows.extend(scenarios::native::measure(host, &plan).await?),
            Some(cause) => omissions.push(format!("native: {cause}")),
        }
    }
    Ok(Report::new(Machine::describe(accel == Accel::Emulated), &plan, rows, omissions))
}
