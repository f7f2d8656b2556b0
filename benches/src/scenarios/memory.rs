//! What idle sandboxes take from the host's memory.
//!
//! It is read from the kernel's totals, so it includes KVM's own structures and the staged pages, and leaves
//! out caches that the kernel can drop. Other work on the machine disturbs it.

use std::fs;
use std::time::Duration;

use thawbox_store::IoContext;

use super::{Bench, run_in};
use crate::plan::{ECHO, owned};
use crate::report::{Sample, Subject, Unit};
use crate::{Error, Row, Scenario};

const COUNTS: [usize; 3] = [1, 10, 50];
/// Longer than the guest's timers for writeback and free-page reporting.
const IDLE_TIME: Duration = Duration::from_secs(6);
const PAGE_KIB: f64 = 4.0;

impl Bench<'_> {
    pub(super) async fn memory(&self) -> Result<Vec<Row>, Error> {
        (self.platform.progress)("measuring memory");
        self.evict_template().await?;
        let before = Usage::when_idle().await?;
        let (mut rows, mut started) = (Vec::new(), 0);
        for count in COUNTS {
            for _ in started..count {
                run_in(&self.host.create(&self.config).await?, &owned(ECHO)).await?;
            }
            started = count;
            let now = Usage::when_idle().await?;
            let each = |part: fn(&Usage) -> f64| (part(&now) - part(&before)) / 1024.0 / count as f64;
            let (value, private, staged) =
                (each(|usage| usage.all), each(|usage| usage.private), each(|usage| usage.shared));
            let parts = [("processes", private), ("staged", staged), ("kernel", value - private - staged)];
            let parts = parts.map(|(name, amount)| (name.to_owned(), amount)).into();
            let mut row =
                Row::new(Scenario::Memory, Subject::Thawbox, &format!("each of {count}"), Unit::Mebibytes);
            row.samples.push(Sample { value, parts, counters: None });
            rows.push(row);
        }
        Ok(rows)
    }
}

/// In KiB.
#[derive(Debug, PartialEq)]
struct Usage {
    all: f64,
    private: f64,
    shared: f64,
}

impl Usage {
    async fn when_idle() -> Result<Self, Error> {
        tokio::time::sleep(IDLE_TIME).await;
        let read = |path| fs::read_to_string(path).doing("read", path);
        Ok(Self::parse(&read("/proc/meminfo")?, &read("/proc/zoneinfo")?))
    }

    fn parse(memory: &str, zones: &str) -> Self {
        let field = |name| sum(memory, name);
        let droppable = field("Buffers:") + field("Cached:") - field("Shmem:") + field("SReclaimable:");
        // Free pages on the processors' own lists are missing from MemFree.
        let free = field("MemFree:") + sum(zones, "count:") * PAGE_KIB;
        Self {
            all: field("MemTotal:") - free - droppable,
            private: field("AnonPages:"),
            shared: field("Shmem:"),
        }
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
        assert_eq!(Usage::parse(memory, zones), Usage { all: 330.0, private: 90.0, shared: 50.0 });
    }
}
