//! Divides the guest's resources between the agent and commands.
//!
//! The agent needs no `oom_score_adj`: the kernel never picks process 1 as a victim, and commands that
//! inherited an adjustment would each have to undo it.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Write};

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::failure::Context;

const MIB: u64 = 1 << 20;
/// About the least memory that a process takes, the kernel's share included.
const PROCESS_BYTES: u64 = 128 << 10;
const MAX_PROCESSES: u64 = 16384;

const SYSCTLS: [(&str, &str); 14] = [
    // These three scale with memory. The commands' cgroup should be what refuses, or the agent is refused too.
    ("kernel/threads-max", "65536"),
    ("fs/file-max", "1048576"),
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/protected_hardlinks", "1"),
    ("fs/protected_symlinks", "1"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("vm/max_map_count", "1048576"),
    // Runtimes reserve far more than they use. Memory then runs out in one way only, which is reported.
    ("vm/overcommit_memory", "1"),
    // A table of all processes on the console would take seconds.
    ("vm/oom_dump_tasks", "0"),
    // Each of these would wake an idle guest.
    ("vm/compaction_proactiveness", "0"),
    ("vm/stat_interval", "60"),
    ("kernel/watchdog", "0"),
];

/// What commands may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Bytes of memory, for all commands together.
    pub memory: u64,
    /// Processes and threads, for all commands together.
    pub processes: u64,
    /// The same for one command, so that a fork bomb leaves room for another command.
    pub processes_each: u64,
    /// Bytes of the agent's own memory for what finished commands wrote.
    pub history: usize,
}

impl Budget {
    /// The budget for the memory that is free now.
    pub fn measure() -> Self {
        let system = rustix::system::sysinfo();
        Self::of(system.freeram * u64::from(system.mem_unit))
    }

    fn of(free: u64) -> Self {
        let reserve = (free / 16).clamp(10 * MIB, 128 * MIB).min(free / 2);
        let memory = free - reserve;
        let processes = (memory / PROCESS_BYTES).min(MAX_PROCESSES);
        Self { memory, processes, processes_each: processes * 3 / 4, history: (reserve / 4) as usize }
    }
}

/// Sets the resource limits that the agent has and commands inherit.
pub fn set_rlimits() -> io::Result<()> {
    let files = Rlimit { current: Some(65536), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, files).cannot("raise the limit on open files")?;
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None }).cannot("lift the limit on processes")
}

/// Tunes the kernel, except for features that it was built without.
pub fn set_sysctls() -> io::Result<()> {
    for (name, value) in SYSCTLS {
        match OpenOptions::new().write(true).open(format!("/proc/sys/{name}")) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            file => file
                .and_then(|mut file| file.write_all(value.as_bytes()))
                .cannot(format_args!("set {name}"))?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_large_guests_leave_the_agent_a_reserve() {
        let small = Budget::of(40 * MIB);
        assert_eq!((small.memory, small.processes, small.processes_each), (30 * MIB, 240, 180));
        let large = Budget::of(8192 * MIB);
        assert_eq!((large.memory, large.processes), (8064 * MIB, MAX_PROCESSES));
        assert_eq!(Budget::of(8 * MIB).memory, 4 * MIB);
    }
}
