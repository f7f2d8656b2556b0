//! Runs a part of a test in a process of its own, since there is no way out of a jail.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rustix::process::{DumpableBehavior, Gid, Uid, geteuid, set_dumpable_behavior};
use tempfile::TempDir;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_protocol::monitor::jail::{Confinement, Jail};
use thawbox_vmm::jail::JailBuilder;

/// Root also runs the tests as this user.
const ORDINARY: u32 = 54321;

/// Whoever starts a monitor, with a scratch folder that holds `snapshot`, `share/file` and `share/other`.
pub struct User {
    pub id: u32,
    folder: TempDir,
}

impl User {
    /// Whoever runs the tests, and if that is root, an ordinary user too. Otherwise the cases for root run in
    /// [`the_cases_for_root_run_whoever_runs_the_tests`].
    pub fn all() -> Vec<Self> {
        let ids = [Some(geteuid().as_raw()), geteuid().is_root().then_some(ORDINARY)];
        ids.into_iter().flatten().map(Self::new).collect()
    }

    fn new(id: u32) -> Self {
        let user = Self { id, folder: tempfile::tempdir().unwrap() };
        fs::create_dir(user.path("share")).unwrap();
        for name in ["snapshot", "share/file", "share/other"] {
            fs::write(user.path(name), name).unwrap();
        }
        // Permissions alone would stop nothing.
        for name in ["", "snapshot", "share", "share/file", "share/other"] {
            fs::set_permissions(user.path(name), Permissions::from_mode(0o777)).unwrap();
            chown(user.path(name), Some(id), None).unwrap();
        }
        user
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    pub fn volume(&self, writable: bool) -> VolumeSpec {
        let name = "share".into();
        let folder = self.path("share").as_path().into();
        VolumeSpec {
            name,
            folder,
            file: None,
            writable,
            quota: None,
            hidden: Vec::new(),
            read_only: Vec::new(),
        }
    }

    /// Has `open` open something, and enters a strict jail. Returns that, and where the first volume now is.
    pub fn jail<T>(&self, volumes: &[VolumeSpec], open: impl FnOnce() -> T) -> (T, PathBuf) {
        let confinement = Confinement { jail: Jail::Strict, ..Confinement::default() };
        let builder = JailBuilder::new(&confinement).with_volumes(volumes, self.folder.path()).unwrap();
        let opened = open();
        let first = |volumes: &[VolumeSpec]| Ok(volumes.first().map(|volume| volume.folder.as_ref().into()));
        (opened, builder.close(first).unwrap().0.unwrap_or_default())
    }

    /// Fails the test if `op` panics. Returns the signal that killed it, if one did.
    #[track_caller]
    pub fn run(&self, op: impl FnOnce()) -> Option<i32> {
        let (mut reader, mut writer) = io::pipe().unwrap();
        // SAFETY: the child only takes locks that no test takes outside a child, and glibc's, which fork resets.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(|| (self.switch(), op())));
            if let Err(panic) = &outcome {
                let _ = writer
                    .write_all(panic.downcast_ref::<String>().map_or("it panicked", |text| text).as_bytes());
            }
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
        let mut status = 0;
        let mut message = String::new();
        // SAFETY: `status` is an int.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        let status = ExitStatus::from_raw(status);
        if status.code().is_some_and(|code| code != 0) {
            drop(writer);
            reader.read_to_string(&mut message).unwrap();
            panic!("as uid {}: {message}", self.id);
        }
        status.signal()
    }

    /// Fails the test unless `op` comes to its end.
    #[track_caller]
    pub fn check(&self, op: impl FnOnce()) {
        assert_eq!(self.run(op), None, "as uid {}", self.id);
    }

    fn switch(&self) {
        if self.id != geteuid().as_raw() {
            let uid = Uid::from_raw(self.id);
            let gid = Gid::from_raw(self.id);
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
            set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        }
    }
}

/// Anyone else runs all the tests again as the root of a user namespace, which takes `newuidmap` and a range in
/// `/etc/subuid`, as building an image does.
#[test]
fn the_cases_for_root_run_whoever_runs_the_tests() {
    if geteuid().is_root() {
        assert!(User::all().iter().map(|user| user.id).eq([0, ORDINARY]));
    } else {
        let mut command = Command::new("unshare");
        command.args(["--map-auto", "--map-root-user"]).arg(std::env::current_exe().unwrap());
        let output = command.output().expect("cannot run unshare");
        let text = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "as root of a user namespace: {}", String::from_utf8_lossy(&text));
    }
}
