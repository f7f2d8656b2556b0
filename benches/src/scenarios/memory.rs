//! What idle sandboxes take from the host's memory.
//!
//! It is read from the kernel's totals, so it includes KVM's own structures and the shared copies, and leaves
//! out caches that the kernel can drop. Other work on the machine disturbs it.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use thawbox_sandbox::Host;
use thawbox_store::IoContext;
use thawbox_vmm_client::spawn_blocking;

use super::{Bench, remove_all, run_in};
use crate::plan::{ECHO, owned};
use crate::report::{Sample, Subject, Unit};
use crate::server::Server;
use crate::{Error, Row, Scenario};

/// The numbers of sandboxes that are measured on the way to the plan's.
const SMALL_COUNTS: [usize; 2] = [1, 10];
/// Longer than the guest's timers for writeback and free-page reporting.
pub const IDLE_TIME: Duration = Duration::from_secs(6);
pub const TOTALS: [&str; 2] = ["/proc/meminfo", "/proc/zoneinfo"];
const PAGE_KIB: f64 = 4.0;

impl Bench<'_> {
    pub(super) async fn memory(&self) -> Result<Vec<Row>, Error> {
        (self.launcher.progress)("measuring memory");
        let mut rows = self.memory_without_server().await?;
        rows.push(self.memory_in_server().await?);
        Ok(rows)
    }

    async fn memory_without_server(&self) -> Result<Vec<Row>, Error> {
        self.evict_base_snapshot().await?;
        let before = Usage::when_idle(&self.host).await?;
        let mut rows = Vec::new();
        for count in 1..=self.plan.idle {
            run_in(&self.host.create(&self.config).await?, &owned(ECHO)).await?;
            if SMALL_COUNTS.contains(&count) || count == self.plan.idle {
                let now = Usage::when_idle(&self.host).await?;
                rows.push(now.rise_per_sandbox(
                    &before,
                    count,
                    Scenario::Memory,
                    &format!("each of {count}"),
                ));
            }
        }
        remove_all(&self.host).await?;
        Ok(rows)
    }

    /// What the server takes with no sandbox is not counted.
    async fn memory_in_server(&self) -> Result<Row, Error> {
        let count = self.plan.idle;
        let limit = format!("--max-sandboxes={count}");
        let (_server, client) = Server::start(self.folder.path(), &self.config, &limit).await?;
        self.evict_base_snapshot().await?;
        let before = Usage::when_idle(&self.host).await?;
        for _ in 0..count {
            let client = client.clone();
            spawn_blocking(move || client.run(&client.create()?, &owned(ECHO))).await?;
        }
        let now = Usage::when_idle(&self.host).await?;
        Ok(now.rise_per_sandbox(&before, count, Scenario::Memory, &format!("each of {count} in a server")))
    }
}

/// In KiB.
#[derive(Debug, PartialEq)]
pub struct Usage {
    all: f64,
    private: f64,
    shared: f64,
    /// The part of `private` that the sandboxes' supervisors have.
    supervisors: f64,
}

impl Usage {
    async fn when_idle(host: &Host) -> Result<Self, Error> {
        let pids: BTreeSet<_> = host.list().await?.iter().filter_map(|sandbox| sandbox.pid).collect();
        tokio::time::sleep(IDLE_TIME).await;
        Self::read(&Vec::from_iter(pids.iter().map(|pid| format!("/proc/{pid}/status"))))
    }

    /// Of this machine, with the supervisors whose statuses are in these files.
    pub fn read(supervisor_statuses: &[String]) -> Result<Self, Error> {
        let read = |path: &str| fs::read_to_string(path).io_context("read", path);
        let totals: Result<String, _> = TOTALS.into_iter().map(read).collect();
        let statuses: Result<String, _> = supervisor_statuses.iter().map(|path| read(path)).collect();
        Ok(Self::parse(&totals?, &statuses?))
    }

    /// `totals` is the text of [`TOTALS`].
    pub fn parse(totals: &str, supervisor_statuses: &str) -> Self {
        let field = |name| sum(totals, name);
        let droppable = field("Buffers:") + field("Cached:") - field("Shmem:") + field("SReclaimable:");
        // Free pages on the processors' own lists are missing from MemFree.
        let free = field("MemFree:") + field("count:") * PAGE_KIB;
        Self {
            all: field("MemTotal:") - free - droppable,
            private: field("AnonPages:"),
            shared: field("Shmem:"),
            supervisors: sum(supervisor_statuses, "RssAnon:"),
        }
    }

    pub fn rise_per_sandbox(&self, before: &Self, count: usize, scenario: Scenario, case: &str) -> Row {
        let each = |part: fn(&Self) -> f64| (part(self) - part(before)) / 1024.0 / count as f64;
        let parts = [
            ("supervisor", each(|usage| usage.supervisors)),
            ("other processes", each(|usage| usage.private - usage.supervisors)),
            ("shared", each(|usage| usage.shared)),
            ("kernel", each(|usage| usage.all - usage.private - usage.shared)),
        ];
        let parts = parts.map(|(name, amount)| (name.to_owned(), amount)).into();
        let mut row = Row::new(scenario, Subject::Thawbox, case, Unit::Mebibytes);
        row.samples.push(Sample { value: each(|usage| usage.all), parts, counters: None });
        row
    }
}

/// The sum of the numbers that follow `label` at the start of a line.
fn sum(text: &str, label: &str) -> f64 {
    let number =
        |line: &str| line.trim_start().strip_prefix(label)?.split_whitespace().next()?.parse::<f64>().ok();
    text.lines().filter_map(number).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_counts_and_other_caches_do_not() {
        let memory = "MemTotal: 1000 kB\nMemFree: 500 kB\nCached: 200 kB\nSwapCached: 7 kB\nShmem: 50 kB\nAnonPages: 90 kB";
        let zones = "    cpu: 0\n      count: 3\n    cpu: 1\n      count: 2\n";
        let statuses = "VmRSS:\t40 kB\nRssAnon:\t8 kB\nVmRSS:\t40 kB\nRssAnon:\t12 kB\n";
        assert_eq!(
            Usage::parse(&format!("{memory}\n{zones}"), statuses),
            Usage { all: 330.0, private: 90.0, shared: 50.0, supervisors: 20.0 }
        );
    }
}
