//! From the request for a sandbox to its command's first output.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use futures_util::future::try_join_all;
use rustix::fs::{Advice, fadvise};
use thawbox_sandbox::{Command, Config, Host, MemoryBackend, Process, Sandbox, Size};
use thawbox_store::IoContext;
use thawbox_vmm_client::{BaseSnapshot, Console, Snapshot};

use super::{Bench, counts_of, finish, first_output};
use crate::firecracker::Pages;
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Row, Scenario};

/// Ends the case of Firecracker's boot with the kernel config that it recommends.
pub const RECOMMENDED_KERNEL: &str = ", recommended kernel";
const SIZES: [Size; 2] = [Size(256 << 20), Size(4 << 30)];

impl Bench<'_> {
    pub(super) async fn starts(&self) -> Result<Vec<Row>, Error> {
        let commands = self.plan.commands();
        let variant = |change: &dyn Fn(&mut Config)| {
            let mut config = self.config.clone();
            change(&mut config);
            config
        };
        let uffd = variant(&|config| config.memory_backend = Some(MemoryBackend::Uffd));
        let file = variant(&|config| config.memory_backend = Some(MemoryBackend::File));
        let cold = variant(&|config| config.cold = Some(true));
        let sized = SIZES.map(|size| (size.to_string(), variant(&|config| config.memory = Some(size))));
        let argv = &commands[0];
        let count = self.plan.concurrency;
        let mut warm = Rounds::default();
        let mut boots = Rounds::default();
        let mut uncached = Rounds::default();
        let mut concurrent = Rounds::default();
        let mut sizes = Rounds::default();

        for argv in &commands {
            let case = &argv.join(" ");
            let ours = |scenario| (scenario, Subject::Thawbox, case.as_str());
            for (scenario, config) in [(Scenario::Warm, &uffd), (Scenario::File, &file)] {
                if self.wants(scenario) {
                    warm.add(ours(scenario), Unit::Milliseconds, move || self.start(config, argv, 1));
                }
            }
            if self.wants(Scenario::Cold) {
                boots.add(ours(Scenario::Cold), Unit::Milliseconds, || self.start(&cold, argv, 1));
            }
            if self.wants(Scenario::Uncached) {
                uncached.add(ours(Scenario::Uncached), Unit::Milliseconds, || async {
                    self.evict_base_snapshot().await?;
                    self.start(&self.config, argv, 1).await
                });
            }
            for &pages in &self.peer_pages {
                let theirs = |scenario| (scenario, pages.subject(), case.as_str());
                if let Some(peer) = self.peer.as_ref().filter(|_| self.wants(Scenario::Cold)) {
                    boots.add(theirs(Scenario::Cold), Unit::Milliseconds, move || {
                        peer.time_boot(None, pages, argv)
                    });
                    if let Some(kernel) = &self.plan.firecracker_kernel {
                        let row = (Scenario::Cold, pages.subject(), &*format!("{case}{RECOMMENDED_KERNEL}"));
                        boots.add(row, Unit::Milliseconds, move || peer.time_boot(Some(kernel), pages, argv));
                    }
                }
                let Some(snapshot) = &self.peer_snapshots.base else { continue };
                if self.wants(Scenario::Warm) || self.wants(Scenario::File) {
                    let scenario = if pages == Pages::Huge { Scenario::Warm } else { Scenario::File };
                    warm.add(theirs(scenario), Unit::Milliseconds, move || {
                        snapshot.time_restores(pages, argv, 1)
                    });
                }
                if self.wants(Scenario::Uncached) {
                    uncached.add(theirs(Scenario::Uncached), Unit::Milliseconds, move || async move {
                        for path in snapshot.release_files()? {
                            evict(&path)?;
                        }
                        snapshot.time_restores(pages, argv, 1).await
                    });
                }
            }
        }

        if self.wants(Scenario::Concurrent) {
            let case = format!("{count} at once");
            let row = |subject| (Scenario::Concurrent, subject, case.as_str());
            concurrent
                .add(row(Subject::Thawbox), Unit::Milliseconds, || self.start(&self.config, argv, count));
            if let Some(snapshot) = &self.peer_snapshots.base {
                concurrent.add(row(Subject::Firecracker), Unit::Milliseconds, || {
                    snapshot.time_restores(Pages::Ordinary, argv, count)
                });
            }
        }
        for (case, config) in sized.iter().filter(|_| self.wants(Scenario::Size)) {
            sizes.add((Scenario::Size, Subject::Thawbox, case), Unit::Milliseconds, || {
                self.start(config, argv, 1)
            });
        }

        let mut rows = Vec::new();
        for rounds in [warm, boots, uncached, concurrent, sizes] {
            rows.extend(rounds.run(self.plan.runs, &*self.launcher.progress).await?);
        }
        Ok(rows)
    }

    async fn start(&self, config: &Config, argv: &[String], count: usize) -> Result<Vec<Sample>, Error> {
        time_starts(&self.host, config, argv, count).await
    }

    /// Takes the base snapshot's shared copies, its layers and its image out of the host's memory.
    pub(super) async fn evict_base_snapshot(&self) -> Result<(), Error> {
        let boot_spec = crate::boot_spec(&self.host, &self.config).await?;
        let manifest =
            BaseSnapshot::provide(&self.launcher, &boot_spec, &Console::default()).await?.snapshot.manifest;
        Snapshot::evict(&manifest.memory, &self.launcher).await?;
        for digest in manifest.files() {
            evict(&self.launcher.cache.blobs().path(digest))?;
        }
        Ok(())
    }
}

/// Starts `count` sandboxes at once, and removes none until all have answered.
pub async fn time_starts(
    host: &Host,
    config: &Config,
    argv: &[String],
    count: usize,
) -> Result<Vec<Sample>, Error> {
    let command = Command::new(argv);
    let began = Instant::now();
    let started = try_join_all((0..count).map(|_| start_one(host, config, &command, began))).await?;
    let mut samples = Vec::new();
    for (sample, sandbox, process) in started {
        finish(process, argv).await?;
        samples.push(sample.with(counts_of(&sandbox).await?));
        sandbox.remove().await?;
    }
    Ok(samples)
}

async fn start_one(
    host: &Host,
    config: &Config,
    command: &Command,
    began: Instant,
) -> Result<(Sample, Sandbox, Process), Error> {
    let (sandbox, mut process) = host.run(config, command).await?;
    let total = first_output(&mut process).await? - began;
    let start = sandbox
        .as_ref()
        .supervisor()
        .map(|supervisor| &supervisor.start_report)
        .expect("this process supervises it");
    let guest = total.saturating_sub(start.prepare + start.machine);
    let sample =
        Sample::time(total, &[("prepare", start.prepare), ("machine", start.machine), ("guest", guest)]);
    Ok((sample, sandbox, process))
}

fn evict(path: &Path) -> Result<(), Error> {
    let file = File::open(path).io_context("open", path)?;
    file.sync_all().io_context("sync", path)?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed).io_context("evict", path)?)
}
