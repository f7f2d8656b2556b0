//! Processes on the real machine that a test has started, directly or not.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};

use super::{proc_field, store};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(Pid);

impl Process {
    pub(super) fn new(pid: u64) -> Self {
        Self(Pid::from_raw(pid.try_into().unwrap()).expect("a pid is not zero"))
    }

    /// The QEMU that keeps its scratch disk in this cache folder.
    #[track_caller]
    pub fn emulator_of(cache: &Path) -> Self {
        let cache = cache.canonicalize().unwrap();
        let uses_cache = |process: &Self| {
            let mut files = store::entries(&process.path("fd")).into_iter().flat_map(fs::read_link);
            files.any(|file| file.starts_with(&cache))
        };
        let mut emulators = Self::all().filter(|process| process.read("comm").starts_with("qemu"));
        emulators.find(uses_cache).expect("the emulated host is running")
    }

    /// Its child that runs the program with this file name.
    pub(super) fn child(self, program: &str) -> Option<Self> {
        let pid = self.0.as_raw_nonzero().get() as u64;
        Self::all()
            .filter(|process| process.status("PPid") == Some(pid))
            .find(|child| fs::read_link(child.path("exe")).is_ok_and(|path| path.ends_with(program)))
    }

    fn all() -> impl Iterator<Item = Self> {
        let folders = store::entries(Path::new("/proc")).into_iter();
        folders.filter_map(|folder| folder.file_name()?.to_str()?.parse().ok()).map(Self::new)
    }

    #[track_caller]
    pub fn signal(self, signal: Signal) {
        kill_process(self.0, signal).unwrap();
    }

    /// A zombie has ended, once its last thread has.
    pub fn has_ended(self) -> bool {
        let status = self.read("status");
        status.is_empty() || status.contains("State:\tZ") && proc_field(&status, "Threads") == Some(1)
    }

    /// The most memory that it has ever had, or zero once it has ended.
    pub fn peak_memory(self) -> u64 {
        self.status("VmHWM").unwrap_or(0)
    }

    /// How many bytes it has written to files and pipes.
    pub fn bytes_written(self) -> u64 {
        proc_field(&self.read("io"), "wchar").unwrap_or(0)
    }

    /// Makes its writes fail past this offset in any file, as if the disk were full.
    pub fn limit_files(self, bytes: Option<u64>) {
        let Rlimit { current, maximum } = getrlimit(Resource::Fsize);
        prlimit(Some(self.0), Resource::Fsize, Rlimit { current: bytes.or(current), maximum }).unwrap();
    }

    fn status(self, field: &str) -> Option<u64> {
        proc_field(&self.read("status"), field)
    }

    fn read(self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0.as_raw_nonzero()).into()
    }
}
