//! A sandbox's monitor, wherever it runs.

use std::collections::BTreeSet;
use std::process::Command;

use rustix::process::Signal;

use super::{Host, Process, Sandbox, eventually, proc_field};

pub struct Monitor<'a> {
    host: &'a Host,
    pid: u64,
    is_native: bool,
}

impl<'a> Monitor<'a> {
    #[track_caller]
    pub fn of(sandbox: &Sandbox<'a>) -> Self {
        let pid = sandbox.call("stats --json ID").rows()[0]["monitor_pid"].as_u64().unwrap();
        let is_native = sandbox.supervisor().child("thawbox-vmm").is_some();
        Self { host: sandbox.host, pid, is_native }
    }

    /// Runs a script in its folder of `/proc`, and returns what that prints.
    #[track_caller]
    pub fn inspect(&self, script: &str) -> String {
        let script = format!("cd /proc/{} || exit 0; {script}", self.pid);
        if !self.is_native {
            return self.host.call("emulate --confined").sh(&script).succeeds();
        }
        String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap()
    }

    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.inspect(&format!("kill -{} {}", signal.as_raw(), self.pid));
    }

    #[track_caller]
    pub fn await_end(&self) {
        eventually("the monitor ends", || {
            if self.is_native {
                Process::new(self.pid).has_ended()
            } else {
                self.inspect("echo alive").is_empty()
            }
        });
    }

    /// Bytes of memory that are its alone.
    #[track_caller]
    pub fn private_memory(&self) -> u64 {
        proc_field(&self.inspect("cat status"), "RssAnon").expect("RssAnon")
    }

    /// The paths of the files that it has mapped, without its program.
    #[track_caller]
    pub fn mapped_files(&self) -> BTreeSet<String> {
        let paths = self.inspect(r#"grep -o ' /.*' maps | grep -vF "$(readlink exe)""#);
        paths.lines().map(|path| path.trim().to_owned()).collect()
    }

    /// Bytes of memory that it holds, apart from mapped files.
    #[track_caller]
    pub fn memory(&self) -> u64 {
        let status = self.inspect("cat status");
        ["RssAnon", "RssShmem"].iter().map(|field| proc_field(&status, field).expect(field)).sum()
    }
}
