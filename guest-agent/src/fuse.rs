//! What the FUSE servers of copy-on-write volumes and of S3 mounts have in common.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use fuser::{Config, Filesystem, ReplyEmpty, Session, SessionACL};
use rustix::io::Errno;

use crate::mounts::new_file_system;

pub const MAX_WRITE: u32 = 1 << 20;

pub type Result<T> = std::result::Result<T, Errno>;

/// Replies with the error, or else as the closure says.
macro_rules! answer {
    ($reply:ident, $outcome:expr, |$value:pat_param| $success:expr) => {
        match $outcome {
            Ok($value) => $success,
            Err(errno) => $reply.error(fuser::Errno::from_i32(rustix::io::Errno::raw_os_error(errno))),
        }
    };
}
pub(crate) use answer;

pub fn answer_empty(reply: ReplyEmpty, outcome: Result<()>) {
    answer!(reply, outcome, |()| reply.ok());
}

pub fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Makes a file system of the type `fuse.SUBTYPE`, which is not attached anywhere yet. Returns the `/dev/fuse`
/// descriptor that serves it, and its root.
pub fn create(subtype: &str) -> io::Result<(OwnedFd, OwnedFd)> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let number = device.as_raw_fd().to_string();
    let options = [
        ("source", subtype),
        ("subtype", subtype),
        ("fd", &number),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", "0"),
        ("allow_other", ""),
        ("default_permissions", ""),
    ];
    Ok((device.into(), new_file_system("fuse", &options)?))
}

/// Answers the kernel's `FUSE_INIT`. Once it is run, the session serves all users on `threads` threads.
pub fn handshake<F: Filesystem>(server: F, device: OwnedFd, threads: usize) -> io::Result<Session<F>> {
    let mut config = Config::default();
    config.n_threads = Some(threads);
    Session::from_fd(server, device, SessionACL::All, config)
}
