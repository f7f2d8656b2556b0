//! The measurements.

mod memory;
pub mod native;
pub mod network;
mod operations;
pub mod pool;
pub mod s3;
pub mod saved;
mod shares;
mod starts;
pub mod stored;
mod workload;

use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
pub use starts::RECOMMENDED_KERNEL;
use tempfile::TempDir;
use thawbox_api::Costs;
use thawbox_api::config::DEFAULT_IMAGE;
use thawbox_sandbox::{Accel, Command, Config, Event, Host, OrNone, Process, Sandbox, Time};
use thawbox_store::{IoContext, create_private};
use thawbox_supervisor::Node;
use thawbox_vmm_client::MonitorLauncher;

use crate::firecracker::{Pages, Peer, PeerSnapshots};
use crate::report::{Counts, Sample};
use crate::workload::Workload;
use crate::{Error, Plan, Row, Scenario};

const LEASE: Duration = Duration::from_secs(1800);

/// What the scenarios with a Linux guest share.
struct Bench<'a> {
    /// It has a home folder of its own.
    host: Host,
    launcher: MonitorLauncher,
    plan: &'a Plan,
    config: Config,
    peer: Option<Peer>,
    peer_snapshots: PeerSnapshots,
    /// The kinds of pages that Firecracker can have on this host.
    peer_pages: Vec<Pages>,
    folder: TempDir,
}

/// Runs the scenarios that run beside the monitors, on this machine's KVM.
pub async fn measure_on_kvm(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let launcher = host.as_ref().launcher(Accel::Kvm)?;
    let (folder, host) = scratch_host(host, &plan.config).await?;
    let config = with_lease(&plan.config);
    host.start(&config).await?.remove().await?;
    let boot_spec = crate::boot_spec(&host, &config).await?;
    let peer_pages = Pages::available(boot_spec.size.memory);
    let peer =
        plan.firecracker.as_ref().map(|program| Peer::new(program, &launcher, boot_spec, folder.path()));
    let peer = peer.transpose()?;
    let peer_snapshots = PeerSnapshots::default();
    let mut bench = Bench { host, launcher, plan, config, peer, peer_snapshots, peer_pages, folder };
    let rows = bench.measure().await;
    remove_all(&bench.host).await?;
    remove_snapshots(&bench.host).await?;
    rows
}

/// Makes a scratch folder, and a host whose home is `home` in it. Builds whatever `config` boots from.
async fn scratch_host(users: &Host, config: &Config) -> Result<(TempDir, Host), Error> {
    let folder = scratch_folder(users)?;
    crate::boot_spec(users, config).await?;
    let host = users.clone().with_home(&folder.path().join("home"))?;
    copy_image(config.image.as_deref(), users, &host)?;
    Ok((folder, host))
}

/// Adds a lease if there is none, so that the sandboxes of an interrupted benchmark expire.
fn with_lease(config: &Config) -> Config {
    let mut config = config.clone();
    config.lease.get_or_insert(OrNone(Some(Time(LEASE))));
    config
}

async fn remove_all(host: &Host) -> Result<(), Error> {
    for sandbox in host.list().await? {
        host.remove(&sandbox.id).await?;
    }
    Ok(())
}

/// Also frees their pages in the host's memory, which removing the home folder would leave.
async fn remove_snapshots(host: &Host) -> Result<(), Error> {
    for name in host.as_ref().snapshots().names()? {
        host.remove_snapshot(&name).await?;
    }
    Ok(())
}

/// Gives a host an imported image that another has.
fn copy_image(name: Option<&str>, from: &Host, to: &Host) -> Result<(), thawbox_sandbox::Error> {
    let Some(name) = name.filter(|name| *name != DEFAULT_IMAGE) else { return Ok(()) };
    let from: &Node = from.as_ref();
    let to: &Node = to.as_ref();
    let record =
        from.images().load(name)?.ok_or_else(|| thawbox_sandbox::Error::NotFound("image", name.into()))?;
    to.home.blobs().adopt(&from.home.blobs().open(&record.digest)?, thawbox_store::Blob::check_content)?;
    to.images().store(name, &record)
}

/// A folder on the same file system as the cache.
fn scratch_folder(host: &Host) -> Result<TempDir, Error> {
    let cache = host.as_ref().cache.folder();
    create_private(cache)?;
    Ok(TempDir::with_prefix_in("bench-", cache).io_context("create a folder in", cache)?)
}

impl Bench<'_> {
    async fn measure(&mut self) -> Result<Vec<Row>, Error> {
        // Ours is saved while their guest ages.
        let ours =
            self.wants(Scenario::Workload).then(|| Workload::build(&self.host, &self.config, self.plan));
        let theirs = self.peer.as_ref().map(|peer| peer.prepare(self.plan, &*self.launcher.progress));
        let (ours, theirs) = tokio::join!(OptionFuture::from(ours), OptionFuture::from(theirs));
        self.peer_snapshots = theirs.transpose()?.unwrap_or_default();

        let mut rows = Vec::new();
        if let Some(workload) = ours.transpose()? {
            rows = self.workload_starts(&workload).await?;
            remove_snapshots(&self.host).await?;
        }
        rows.extend(self.starts().await?);
        rows.extend(self.operations().await?);
        if self.wants(Scenario::Memory) {
            rows.extend(self.memory().await?);
        }
        if self.wants(Scenario::Shares) {
            rows.extend(self.shares().await?);
        }
        Ok(rows)
    }

    fn wants(&self, scenario: Scenario) -> bool {
        self.plan.wants(scenario)
    }
}

/// Runs a command in a sandbox to its end, and returns when its first output came.
pub async fn run_in(sandbox: &Sandbox, argv: &[String]) -> Result<Instant, Error> {
    let mut process = sandbox.exec(&Command::new(argv)).await?;
    let first = first_output(&mut process).await?;
    finish(process, argv).await.map(|()| first)
}

/// Times a command in a running sandbox, until its first output.
async fn time_command(sandbox: &Sandbox, argv: &[String]) -> Result<[Sample; 1], Error> {
    let before = counts_of(sandbox).await?;
    let began = Instant::now();
    let time = run_in(sandbox, argv).await? - began;
    Ok([Sample::time(time, &[]).with(counts_of(sandbox).await? - before)])
}

/// Times a save, until it is durable.
async fn time_save(host: &Host, sandbox: &Sandbox, name: &str) -> Result<[Sample; 1], Error> {
    let before = counts_of(sandbox).await?;
    let began = Instant::now();
    host.save(sandbox, name, false).await?;
    let time = began.elapsed();
    let counts = counts_of(sandbox).await? - before;
    Ok([Sample::time(time, &[("held", last_hold(sandbox).await?)]).with(counts)])
}

async fn counts_of(sandbox: &Sandbox) -> Result<Counts, Error> {
    let Costs { exits, page_faults, pager_faults, bytes_copied, .. } = sandbox.as_ref().costs().await?;
    Ok(Counts { exits, page_faults, pager_faults, bytes_copied })
}

/// How long the latest save or fork has kept the guest's commands still.
async fn last_hold(sandbox: &Sandbox) -> Result<Duration, Error> {
    Ok(sandbox.as_ref().costs().await?.last_save_held)
}

/// When a command wrote something, or else ended.
async fn first_output(process: &mut Process) -> Result<Instant, Error> {
    Ok(process.next().await.map(|_| Instant::now())?)
}

async fn finish(mut process: Process, argv: &[String]) -> Result<(), Error> {
    loop {
        match process.next().await? {
            Event::Exited(exit) if exit.code == 0 => return Ok(()),
            Event::Exited(exit) => return Err(Error::Command(argv.join(" "), exit.code)),
            _ => {}
        }
    }
}
