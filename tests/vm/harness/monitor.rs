//! A sandbox's monitor, wherever it runs.

use rustix::process::Signal;

use super::{Host, Process, Sandbox, eventually, proc_field};

const LIST_MONITORS: &str = "find /proc/[0-9]*/fd -lname anon_inode:kvm-vm 2>/dev/null | cut -d/ -f3 | uniq";

pub enum Monitor<'a> {
    Native(Process),
    Emulated(&'a Host, String),
}

impl<'a> Monitor<'a> {
    /// Nothing on the emulated host tells whose a monitor is, so this must be an isolated host's only one.
    #[track_caller]
    pub fn of(sandbox: &Sandbox<'a>) -> Self {
        assert!(sandbox.host.cache().exists());
        if let Some(process) = sandbox.supervisor().child("thawbox-vmm") {
            return Self::Native(process);
        }
        let pids = emulated_monitors(sandbox.host);
        assert_eq!(pids.len(), 1, "the emulated host has the monitors {pids:?}");
        Self::Emulated(sandbox.host, pids[0].clone())
    }

    #[track_caller]
    pub fn kill(&self) {
        match self {
            Self::Native(process) => process.signal(Signal::KILL),
            Self::Emulated(host, pid) => drop(host.call("emulate").sh(&format!("kill -9 {pid}")).succeeds()),
        }
    }

    #[track_caller]
    pub fn await_end(&self) {
        eventually("the monitor ends", || match self {
            Self::Native(process) => process.has_ended(),
            Self::Emulated(host, _) => emulated_monitors(host).is_empty(),
        });
    }

    /// Bytes of memory that it holds, apart from mapped files.
    #[track_caller]
    pub fn memory(&self) -> u64 {
        let status = match self {
            Self::Native(process) => process.read("status"),
            Self::Emulated(host, pid) => host.call(&format!("emulate -- cat /proc/{pid}/status")).succeeds(),
        };
        ["RssAnon", "RssShmem"].iter().map(|field| proc_field(&status, field).expect(field)).sum()
    }
}

#[track_caller]
fn emulated_monitors(host: &Host) -> Vec<String> {
    host.call("emulate").sh(LIST_MONITORS).succeeds().lines().map(str::to_owned).collect()
}
