//! What a sandbox's monitor may take of the host.

use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::jail::Isolation;

use super::{Size, check_size};
use crate::Error;

/// The kernel's least quota is a millisecond in each period.
const MIN_CPU: f64 = 0.01;
const MAX_CPU: f64 = 1024.0;
const MIN_MEMORY: u64 = 16 << 20;
/// Beside one for each vCPU: the main thread, the stream, two pagers, the volumes' worker, and two of the kernel's own.
const OTHER_THREADS: u32 = 7;

/// Limits of the host's cgroup v2. By default there are none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// How many CPUs' worth of time, such as 0.5.
    pub cpu: Option<f64>,
    /// How much of the host's memory. A sandbox that needs more is killed.
    pub memory: Option<Size>,
    /// How many of the host's threads.
    pub tasks: Option<u32>,
}

impl Limits {
    pub(super) fn or(self, fallback: Self) -> Self {
        Self {
            cpu: self.cpu.or(fallback.cpu),
            memory: self.memory.or(fallback.memory),
            tasks: self.tasks.or(fallback.tasks),
        }
    }

    pub(super) fn check(&self, cpus: u8) -> Result<(), Error> {
        if let Some(cpu) = self.cpu.filter(|cpu| !(MIN_CPU..=MAX_CPU).contains(cpu)) {
            return Err(Error::Invalid(format!("limits.cpu must be from {MIN_CPU} to {MAX_CPU}, not {cpu}")));
        }
        let threads = u32::from(cpus) + OTHER_THREADS;
        if self.tasks.is_some_and(|tasks| !(threads..=1 << 20).contains(&tasks)) {
            return Err(Error::Invalid(format!(
                "limits.tasks must be from {threads}, for this many vCPUs, to 1048576"
            )));
        }
        check_size("limits.memory", self.memory, MIN_MEMORY..=1 << 40)
    }

    pub(crate) fn isolation(&self) -> Isolation {
        let millicpus = self.cpu.map(|cpu| (cpu * 1000.0).round() as u32);
        let memory = self.memory.map(|size| size.0);
        Isolation { millicpus, memory, tasks: self.tasks, ..Isolation::default() }
    }
}
