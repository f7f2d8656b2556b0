//! `thawbox bench`: times starts, saves, transfers and mounts, beside Firecracker, QEMU and rclone if given.
//!
//! Everything runs where monitors run. So under emulation the benchmark moves itself into the emulated host,
//! except for the probe that times a monitor's own work on this machine's `/dev/kvm`, and for S3, the network,
//! the server's pool, the stored sandboxes, and what compares a saved snapshot with thawbox's own default start.

mod emulated;
mod firecracker;
mod plan;
mod qemu;
mod rclone;
mod report;
mod rounds;
mod scenarios;
mod server;
mod workload;

use std::io;

pub use emulated::run_inside;
pub use plan::{Plan, QemuPrograms, Scenario};
pub use report::Report;
use report::{Machine, Row, Subject};
pub use scenarios::native::elf;
use thawbox_sandbox::{Accel, Config, Host, Size};
use thawbox_supervisor::boot::resolve_boot_inputs;
use thawbox_vmm_client::BootSpec;

/// Why a benchmark could not be finished.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] thawbox_sandbox::Error),
    /// A monitor failed.
    #[error(transparent)]
    Monitor(#[from] thawbox_vmm_client::Error),
    /// A file could not be used.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// A disk could not be made.
    #[error(transparent)]
    Rootfs(#[from] thawbox_rootfs::Error),
    /// A system call failed.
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
    /// The server failed.
    #[error("the server failed: {0}")]
    Server(String),
    /// A request to the server failed.
    #[error("a request to the server failed: {0}")]
    Request(#[from] ureq::Error),
    /// A command that was being timed failed, so its time would mean nothing.
    #[error("the command {0:?} failed with status {1}")]
    Command(String, u8),
    /// The built-in workload ended before it was ready.
    #[error(
        "the server that was to hold {0} ended with status {1}: give it more --memory, or a smaller --heap or --resident"
    )]
    Workload(Size, u8),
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

/// What a VM with these settings boots from. It is built if need be.
async fn boot_spec(host: &Host, config: &Config) -> Result<BootSpec, Error> {
    Ok(resolve_boot_inputs(host.as_ref(), &host.as_ref().resolve(config)?.machine).await?.0)
}

/// Runs a benchmark. Its sandboxes and snapshots are kept apart from the user's.
pub async fn run(host: &Host, mut plan: Plan) -> Result<Report, Error> {
    plan.check()?;
    let accel = host.as_ref().choose_accel(plan.config.accel.unwrap_or(Accel::Auto))?;
    plan.config.accel = Some(accel);
    let mut rows = Vec::new();
    if plan.scenarios.iter().any(|scenario| scenario.runs_beside_monitors()) {
        let plan = Plan { config: plan.local_config(), ..plan.clone() };
        rows = match accel {
            Accel::Emulated => emulated::run_on_emulated_host(host, &plan).await?,
            _ => scenarios::measure_on_kvm(host, &plan).await?,
        };
    }
    let mut omissions = Vec::new();
    let has_rows_of = |subject| rows.iter().any(|row| row.subject == subject);
    if has_rows_of(Subject::Firecracker)
        && !has_rows_of(Subject::FirecrackerHugePages)
        && plan.wants_any(&Scenario::WITH_HUGE_PAGES)
    {
        omissions
            .push("Firecracker with huge pages: the host has too few reserved for a guest's memory".into());
    }
    rows.extend(scenarios::saved::measure(host, &plan).await?);
    if plan.wants(Scenario::Pool) {
        rows.extend(scenarios::pool::measure(host, &plan).await?);
    }
    if plan.wants(Scenario::Stored) {
        rows.extend(scenarios::stored::measure(host, &plan).await?);
    }
    if plan.wants(Scenario::Network) {
        rows.extend(scenarios::network::measure(host, &plan).await?);
    }
    if plan.wants(Scenario::S3) {
        match plan.config.s3.bucket {
            Some(_) => rows.extend(scenarios::s3::measure(host, &plan).await?),
            None => omissions.push("s3: no bucket is given".into()),
        }
    }
    if plan.wants(Scenario::Native) {
        match scenarios::native::kvm_unavailable_reason(host).await {
            None => rows.extend(scenarios::native::measure(host, &plan).await?),
            Some(cause) => omissions.push(format!("native: {cause}")),
        }
    }
    Ok(Report::new(Machine::describe(accel == Accel::Emulated), &plan, rows, omissions))
}
