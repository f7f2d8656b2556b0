//! The children that run this same program: the connection capture, and the server of S3 mounts.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, io};

use crate::reaper::Child;
use crate::sys::spawn::Plan;
use crate::{network, objects};

/// What a helper does, until it is no longer needed.
type Work = fn() -> io::Result<()>;

const ALL: [(&CStr, Work); 2] =
    [(network::capture::NAME, network::capture::run), (objects::server::NAME, objects::server::run)];

/// Starts one outside the commands' cgroup, with the console as its stderr.
pub fn start(name: &CStr, input: BorrowedFd, output: BorrowedFd, folder: CString) -> io::Result<()> {
    let plan = Plan {
        programs: &[c"/proc/self/exe".into()],
        argv: &[name.into()],
        env: &[],
        folders: &[folder],
        stdio: [input, output, rustix::stdio::stderr()],
        terminal: false,
        credentials: None,
        no_new_privileges: true,
        cgroup: None,
    };
    Child::spawn(&plan).map(drop).map_err(|(_, errno)| errno.into())
}

/// Does a helper's work, if this process was started as one where process 1 runs the same program.
pub fn run() -> Option<io::Result<()>> {
    let called = env::args_os().next()?;
    let (name, work) = ALL.into_iter().find(|(name, _)| name.to_bytes() == called.as_bytes())?;
    let program =
        |pid: &str| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    (program("1")? == program("self")?).then(|| {
        fs::write("/proc/self/oom_score_adj", "-1000")?;
        rustix::thread::set_name(name)?;
        work()
    })
}
