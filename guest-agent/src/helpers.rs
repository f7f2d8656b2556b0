//! The children that run this same program: the connection capture, and the server of S3 mounts.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, io};

use crate::reaper::Child;
use crate::sys::spawn::SpawnPlan;

/// A helper's name, and what it does until it is no longer needed.
pub type Helper = (&'static CStr, fn() -> io::Result<()>);

/// Starts one outside the commands' cgroup, with the console as its stderr.
pub fn start(name: &CStr, input: BorrowedFd, folder: CString) -> io::Result<()> {
    let program = [c"/proc/self/exe".into()];
    let plan = SpawnPlan {
        argv: &[name.into()],
        folders: &[folder],
        no_new_privileges: true,
        ..SpawnPlan::new(&program, input, rustix::stdio::stderr())
    };
    Child::spawn(&plan).map(drop).map_err(|(_, errno)| errno.into())
}

/// Runs a helper, if this process was started under its name and process 1 runs the same program.
pub fn run_if_called(helpers: &[Helper]) -> Option<io::Result<()>> {
    let called = env::args_os().next()?;
    let (name, work) = helpers.iter().find(|(name, _)| name.to_bytes() == called.as_bytes())?;
    is_process_1_the_same().then(|| {
        fs::write("/proc/self/oom_score_adj", "-1000")?;
        rustix::thread::set_name(name)?;
        work()
    })
}

/// Whether process 1 runs this same program, as it does only in a guest.
pub fn is_process_1_the_same() -> bool {
    let program =
        |pid: &str| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    program("1").is_some_and(|first| Some(first) == program("self"))
}
