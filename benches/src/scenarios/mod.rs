//! The measurements.

mod memory;
pub mod native;
pub mod network;
mod operations;
pub mod pool;
pub mod s3;
mod shares;
mod starts;

use std::time::{Duration, Instant};

use tempfile::TempDir;
use thawbox_machine::Platform;
use thawbox_sandbox::{Accel, Command, Config, Event, Host, OrNone, Process, Sandbox, Time};
use thawbox_store::{IoContext, create_private};

use crate::firecracker::Peer;
use crate::{Error, Plan, Row, Scenario};

/// What the scenarios with a Linux guest share.
struct Bench<'a> {
    /// It has a home folder of its own.
    host: Host,
    platform: Platform,
    plan: &'a Plan,
    config: Config,
    peer: Option<Peer>,
    folder: TempDir,
}

/// Runs every scenario but `native`, `network`, `pool` and `s3`, on this machine's KVM.
pub async fn with_guests(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let platform = host.platform(Accel::Kvm)?;
    let folder = work_folder(&platform)?;
    host.blueprint(&plan.config).await?;
    let (users, host) = (host, host.clone().with_home(&folder.path().join("home"))?);
    host.copy_image(users, plan.config.image.as_deref())?;
    let mut config = plan.config.clone();
    // Sandboxes that an interrupted benchmark leaves behind still go in the end.
    config.lease = config.lease.or(Some(OrNone(Some(Time(Duration::from_secs(1800))))));
    host.start(&config).await?.remove().await?;
    let peer = match &plan.firecracker {
        Some(program) => {
            Some(Peer::prepare(program, &platform, host.blueprint(&config).await?, folder.path()).await?)
        }
        None => None,
    };
    let bench = Bench { host, platform, plan, config, peer, folder };
    let rows = bench.measure().await;
    bench.remove_all().await?;
    rows
}

/// A folder on the same file system as the cache.
fn work_folder(platform: &Platform) -> Result<TempDir, Error> {
    let cache = platform.cache.folder();
    create_private(cache)?;
    Ok(TempDir::with_prefix_in("bench-", cache).doing("create a folder in", cache)?)
}

impl Bench<'_> {
    async fn measure(&self) -> Result<Vec<Row>, Error> {
        let mut rows = self.starts().await?;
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
        self.plan.scenarios.contains(&scenario)
    }

    async fn remove_all(&self) -> Result<(), Error> {
        for sandbox in self.host.list().await? {
            self.host.remove(&sandbox.id).await?;
        }
        Ok(())
    }
}

/// Runs a command in a sandbox to its end, and returns when its first output came.
async fn run_in(sandbox: &Sandbox, argv: &[String]) -> Result<Instant, Error> {
    let mut process = sandbox.exec(&Command::new(argv)).await?;
    let first = first_output(&mut process).await?;
    finish(process, argv).await.map(|()| first)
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
