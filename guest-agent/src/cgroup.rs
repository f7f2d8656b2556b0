//! A cgroup for each command, under one parent that holds the limits and can be frozen.
//!
//! Root can delete any cgroup that is empty, so nothing here assumes that one still exists.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::path::Arg;
use rustix::process::{self, Pid, Signal};
use thawbox_protocol::lock;

use crate::failure::Context;
use crate::limits::Budget;
use crate::{sys, system};

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "commands";
/// How far down the cgroups that a command made inside its own are followed.
const MAX_DEPTH: usize = 16;

/// The parent of all commands' cgroups.
pub struct Cgroups {
    root: Arc<OwnedFd>,
    budget: Option<Budget>,
    next_name: AtomicU64,
    frozen: Mutex<bool>,
}

impl Cgroups {
    /// Without a budget, commands have no limits.
    pub fn open(budget: Option<Budget>) -> io::Result<Self> {
        let root = Arc::new(File::open(ROOT).cannot(format_args!("open {ROOT}"))?.into());
        let cgroups = Self { root, budget, next_name: AtomicU64::new(1), frozen: Mutex::new(false) };
        if budget.is_some() {
            cgroups.show_only_parent().cannot("give the commands a cgroup namespace")?;
        }
        cgroups.create_parent()?;
        Ok(cgroups)
    }

    /// Makes the parent the root of the hierarchy that commands see. The cgroups that a container engine creates at the
    /// top are then limited and frozen with the commands.
    fn show_only_parent(&self) -> io::Result<()> {
        write(&create_folder(&self.root, PARENT)?, "cgroup.procs", "0")?;
        sys::namespaces::unshare_cgroups()?;
        write(&self.root, "cgroup.procs", "0")?;
        // These are for containers, and a kernel of the user's may lack them.
        let _ = write(&self.root, "cgroup.subtree_control", "+cpuset +io");
        unmount(ROOT, UnmountFlags::DETACH)?;
        system::mount_cgroups()
    }

    fn create_parent(&self) -> io::Result<()> {
        let frozen = lock(&self.frozen);
        let parent = create_folder(&self.root, PARENT).cannot("create the commands' cgroup")?;
        if let Some(budget) = self.budget {
            for folder in [&*self.root, &parent] {
                write(folder, "cgroup.subtree_control", "+memory +pids")
                    .cannot("enable cgroup controllers")?;
                // Where the kernel has it, this gives a fork bomb no more of the CPU than any other command.
                let _ = write(folder, "cgroup.subtree_control", "+cpu");
            }
            write(&parent, "memory.max", &budget.memory.to_string()).cannot("limit the commands' memory")?;
            write(&parent, "pids.max", &budget.processes.to_string())
                .cannot("limit the commands' processes")?;
        }
        self.write_frozen(*frozen).cannot("set up the commands' freezer")
    }

    /// An empty cgroup for one command.
    pub fn create(&self) -> io::Result<Cgroup> {
        self.create_child().or_else(|_| {
            self.create_parent()?;
            self.create_child().cannot("create a cgroup for the command")
        })
    }

    fn create_child(&self) -> io::Result<Cgroup> {
        let path = format!("{PARENT}/{}", self.next_name.fetch_add(1, Ordering::Relaxed));
        let folder = create_folder(&self.root, &path)?;
        let mut cgroup = Cgroup { root: self.root.clone(), path, folder, memory_events: None };
        if let Some(budget) = self.budget {
            write(&cgroup.folder, "pids.max", &budget.processes_each.to_string())?;
            cgroup.memory_events = Some(open(&cgroup.folder, "memory.events", OFlags::RDONLY)?.into());
            // The first read allocates the kernel's buffer.
            cgroup.oom_kills();
        }
        Ok(cgroup)
    }

    /// Once frozen, no command returns to user mode, although it may still be finishing a system call.
    pub fn set_frozen(&self, wanted: bool) -> io::Result<()> {
        let mut frozen = lock(&self.frozen);
        if *frozen != wanted {
            self.write_frozen(wanted).cannot(if wanted {
                "freeze the commands"
            } else {
                "thaw the commands"
            })?;
            *frozen = wanted;
        }
        Ok(())
    }

    fn write_frozen(&self, frozen: bool) -> Result<(), Errno> {
        match write(&self.root, &format!("{PARENT}/cgroup.freeze"), if frozen { "1" } else { "0" }) {
            Err(Errno::NOENT) => Ok(()),
            written => written,
        }
    }
}

/// The processes of one command. Dropping it removes the cgroup, if that is empty.
pub struct Cgroup {
    root: Arc<OwnedFd>,
    path: String,
    folder: OwnedFd,
    memory_events: Option<File>,
}

impl Cgroup {
    /// Whether nobody has removed it.
    pub fn exists(&self) -> bool {
        fs::statat(&self.folder, "cgroup.procs", AtFlags::empty()).is_ok()
    }

    /// How many of its processes were killed for lack of memory.
    pub fn oom_kills(&self) -> u32 {
        self.memory_events.as_ref().and_then(|events| counter(events, "oom_kill")).unwrap_or(0)
    }

    /// Signals every process. Only SIGKILL is sure to reach one that is being forked.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        if signal == Signal::KILL {
            return match write(&self.folder, "cgroup.kill", "1") {
                Err(Errno::NOENT | Errno::NODEV) => Ok(()),
                killed => killed.cannot("kill the command"),
            };
        }
        signal_tree(&self.folder, signal, MAX_DEPTH);
        Ok(())
    }

    /// A watch on its processes, if it has any.
    pub fn watch_populated(&self) -> Option<PopulatedWatch> {
        Some(PopulatedWatch(open(&self.folder, "cgroup.events", OFlags::RDONLY).ok()?.into()))
            .filter(PopulatedWatch::is_populated)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove_tree(&self.root, &self.path, MAX_DEPTH);
    }
}

/// Polls as `POLLPRI` when a cgroup may have become empty.
pub struct PopulatedWatch(File);

impl PopulatedWatch {
    /// Whether the cgroup still has processes.
    pub fn is_populated(&self) -> bool {
        counter(&self.0, "populated") == Some(1)
    }
}

impl AsFd for PopulatedWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn signal_tree(folder: &OwnedFd, signal: Signal, depth: usize) {
    let mut pids = String::new();
    if let Ok(file) = open(folder, "cgroup.procs", OFlags::RDONLY) {
        let _ = File::from(file).read_to_string(&mut pids);
    }
    for pid in pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        // It may have ended since.
        let _ = process::kill_process(pid, signal);
    }
    for child in children(folder, depth).filter_map(|name| open(folder, name, OFlags::DIRECTORY).ok()) {
        signal_tree(&child, signal, depth - 1);
    }
}

fn remove_tree(parent: &OwnedFd, name: &str, depth: usize) {
    let remove = || fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
    if remove() == Err(Errno::BUSY)
        && let Ok(folder) = open(parent, name, OFlags::DIRECTORY)
    {
        for child in children(&folder, depth) {
            remove_tree(&folder, &child, depth - 1);
        }
        let _ = remove();
    }
}

/// The names of the cgroups inside `folder`, or none at a `depth` of zero.
fn children(folder: &OwnedFd, depth: usize) -> impl Iterator<Item = String> {
    let entries =
        Dir::read_from(folder).ok().filter(|_| depth > 0).into_iter().flatten().map_while(Result::ok);
    entries
        .filter(|entry| entry.file_type() == FileType::Directory)
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| name != "." && name != "..")
}

/// The number after `name` in a file of "name number" lines.
fn counter(file: &File, name: &str) -> Option<u32> {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).ok()?;
    let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn create_folder(parent: &OwnedFd, name: &str) -> Result<OwnedFd, Errno> {
    match fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => open(parent, name, OFlags::DIRECTORY),
        Err(errno) => Err(errno),
    }
}

fn open(folder: &OwnedFd, name: impl Arg, flags: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())
}

fn write(folder: &OwnedFd, name: &str, value: &str) -> Result<(), Errno> {
    rustix::io::write(open(folder, name, OFlags::WRONLY)?, value.as_bytes()).map(drop)
}
