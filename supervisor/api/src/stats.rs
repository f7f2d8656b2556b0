//! What a sandbox takes of its host.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// What a sandbox has cost since its latest start or resume. Unlike times, the counts carry over to other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs {
    /// Times that the guest left guest mode.
    pub exits: u64,
    /// Those of them that were page faults.
    pub page_faults: u64,
    /// Faults that were served through userfaultfd.
    pub pager_faults: u64,
    /// Bytes that were copied ahead for its start, read from its snapshot's memory, or saved.
    pub bytes_copied: u64,
    /// How long its latest save or fork kept its commands still.
    pub last_save_held: Duration,
}

/// What a sandbox takes of its host, as the host measures it. Totals count from its latest start or resume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Its id.
    pub id: String,
    /// Its name.
    pub name: Option<String>,
    /// The process id of its monitor, which under emulation is one of the emulated host's.
    pub monitor_pid: u32,
    /// How busy it has just been. At 100 it takes all its vCPUs, or all that its limit allows.
    pub cpu_percent: f64,
    /// Processor time in all, of the guest and its monitor.
    pub cpu_seconds: f64,
    /// Bytes of memory that it shares with nobody, the guest's own caches included.
    pub memory: u64,
    /// The most that it can have.
    pub memory_limit: u64,
    /// Bytes of its disk that hold data.
    pub disk: u64,
    /// Those of them that it has written, and that no snapshot shares.
    pub own_disk: u64,
    /// The disk's size.
    pub disk_limit: u64,
    /// Bytes read from its disk, volumes and S3 mounts.
    pub read: u64,
    /// Bytes written to them.
    pub written: u64,
    /// Bytes from the network.
    pub received: u64,
    /// Bytes to it.
    pub sent: u64,
    /// Its open connections to the network.
    pub connections: usize,
    /// Its volumes and S3 mounts that have a quota, from the first write to each.
    pub quotas: Vec<QuotaUse>,
}

/// How full a volume or an S3 mount is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QuotaUse {
    /// Its path in the guest.
    pub target: String,
    /// The bytes that count against its quota.
    pub used: u64,
    /// The quota.
    pub limit: u64,
}

/// What a sandbox took of its host at one time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// When.
    pub time: SystemTime,
    /// As [`Stats::cpu_percent`].
    pub cpu_percent: f64,
    /// As [`Stats::memory`].
    pub memory: u64,
    /// As [`Stats::disk`].
    pub disk: u64,
}

/// What a server adds up over its sandboxes. Counts are since the latest start or resume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The latest [`Sample::memory`].
    pub memory: u64,
    /// The latest [`Sample::disk`].
    pub disk: u64,
    /// Bytes from the network, and to it.
    pub network_bytes: [u64; 2],
    /// Look-ups, connections and requests that the network rules have blocked.
    pub denials: u64,
    /// Operations on S3 mounts that have succeeded, and that have not.
    pub s3_operations: [u64; 2],
    /// Bytes read from S3 mounts, and written to them.
    pub s3_bytes: [u64; 2],
    /// How many alerts there have been of each kind.
    pub alerts: BTreeMap<String, u64>,
}

impl QuotaUse {
    /// From its fields, in their order.
    pub fn new(target: String, used: u64, limit: u64) -> Self {
        Self { target, used, limit }
    }
}
