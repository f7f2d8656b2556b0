//! The files in `/dev` that programs count on, and the agent's own hold on them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use thawbox_protocol::lock;

use crate::failure::Context;

/// The character devices that are open to all, with their major and minor numbers.
const NODES: [(&str, u32, u32); 9] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
    ("/dev/ptmx", 5, 2),
    ("/dev/fuse", 10, 229),
    ("/dev/net/tun", 10, 200),
];
const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// The devices that commands start with. They stay usable whatever root deletes.
pub struct Devices {
    null: Mutex<Arc<OwnedFd>>,
    terminals: OwnedFd,
}

impl Devices {
    pub fn open() -> io::Result<Self> {
        let terminals = File::open("/dev/pts").cannot("open /dev/pts")?.into();
        Ok(Self { null: Mutex::new(Arc::new(open_null()?)), terminals })
    }

    /// `/dev/null`. If that was deleted, `/dev` is filled again first.
    pub fn null(&self) -> Arc<OwnedFd> {
        let mut null = lock(&self.null);
        if fs::fstat(&**null).is_ok_and(|status| status.st_nlink == 0) {
            // A redirection may have put a regular file in its place.
            let _ = fs::unlink("/dev/null");
            if let Ok(new) = populate().and_then(|()| open_null()) {
                *null = Arc::new(new);
            }
        }
        null.clone()
    }

    /// The master side of a new pseudoterminal.
    pub fn new_terminal(&self) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        fs::openat(&self.terminals, "ptmx", flags, Mode::empty())
    }
}

fn open_null() -> io::Result<OwnedFd> {
    fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).cannot("open /dev/null")
}

/// Creates the nodes and links that are missing, and opens the nodes to all users.
pub fn populate() -> io::Result<()> {
    let unless_present = |result| if result == Err(Errno::EXIST) { Ok(()) } else { result };
    unless_present(fs::mkdir("/dev/net", Mode::from_raw_mode(0o755))).cannot("create /dev/net")?;
    let mode = Mode::from_raw_mode(0o666);
    for (path, major, minor) in NODES {
        unless_present(fs::mknodat(CWD, path, FileType::CharacterDevice, mode, fs::makedev(major, minor)))
            .and_then(|()| fs::chmod(path, mode))
            .cannot(format_args!("create {path}"))?;
    }
    for (path, target) in LINKS {
        unless_present(fs::symlink(target, path)).cannot(format_args!("create {path}"))?;
    }
    Ok(())
}
