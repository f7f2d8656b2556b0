//! What process 1 asks of a mount's server. Each request has a socket of its own, so none waits for another.

use std::fmt::Write;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use thawbox_protocol::message;

use super::fd_passing;
use crate::mounts::Device;

/// The most files that one message lists.
pub const MAX_LISTED: usize = 20;

/// The first message on a mount's control socket.
#[derive(Serialize, Deserialize)]
pub struct MountArgs {
    pub name: String,
    /// The user and the group who own its files by default.
    pub owner: (u32, u32),
    pub device_number: Device,
    pub is_writable: bool,
}

/// Each is answered with an [`UploadReport`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ControlRequest {
    /// Upload all unsent writes.
    Flush,
    /// A command that started at this time has ended: say which writes since then have not reached the store.
    Check(Timestamp),
    /// The guest has been restored: trust nothing that is cached.
    Restored {
        is_writable: bool,
        /// Whether it is now another sandbox: a fork, or one from a snapshot.
        is_clone: bool,
    },
}

/// An [`Instant`] that can be sent to another process. A conversion can make it slightly earlier, and never later.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timestamp(Duration);

impl From<Instant> for Timestamp {
    fn from(instant: Instant) -> Self {
        Self(monotonic_time().saturating_sub(instant.elapsed()))
    }
}

impl From<Timestamp> for Instant {
    fn from(Timestamp(time): Timestamp) -> Self {
        Self::now() - monotonic_time().saturating_sub(time)
    }
}

fn monotonic_time() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The files that are not in the store under their own names.
#[derive(Default, Serialize, Deserialize)]
pub struct UploadReport {
    /// Up to [`MAX_LISTED`] paths, each with its upload's error number.
    pub unsent: Vec<(String, i32)>,
    /// How many more there are.
    pub unlisted: usize,
    /// The paths that another writer got to first, each with the path at which this sandbox's bytes are.
    pub conflicts: Vec<(String, String)>,
}

impl ControlRequest {
    /// Returns the socket on which the report arrives.
    pub fn send(self, control: &UnixStream) -> io::Result<UnixStream> {
        let (mut ours, theirs) = UnixStream::pair()?;
        message::send(&mut ours, &self)?;
        fd_passing::send(control, &[theirs.as_fd()])?;
        Ok(ours)
    }
}

impl UploadReport {
    pub fn add_unsent(&mut self, path: String, errno: i32) {
        if self.unsent.len() < MAX_LISTED {
            self.unsent.push((path, errno));
        } else {
            self.unlisted += 1;
        }
    }

    /// Adds the report of the mount at `target`.
    pub fn include(&mut self, target: &Path, other: Self) {
        let absolute = |path: String| target.join(path).to_string_lossy().into_owned();
        for (path, errno) in other.unsent {
            self.add_unsent(absolute(path), errno);
        }
        self.unlisted += other.unlisted;
        self.conflicts
            .extend(other.conflicts.into_iter().map(|(path, copy)| (absolute(path), absolute(copy))));
    }

    /// The unsent files with their errors, if there are any.
    pub fn list_unsent(&self) -> Option<String> {
        let describe = |(path, errno): &(String, i32)| {
            let error = io::Error::from_raw_os_error(*errno).to_string();
            format!("{path:?} ({})", error.split(" (").next().unwrap_or_default())
        };
        let mut list = Vec::from_iter(self.unsent.iter().map(describe)).join(", ");
        if self.unlisted > 0 {
            let _ = write!(list, " and {} more", self.unlisted);
        }
        (!self.unsent.is_empty()).then_some(list)
    }

    /// What the user of a command is told at its end, if anything.
    pub fn warning(&self) -> Option<String> {
        let unsent = self
            .list_unsent()
            .map(|list| format!("these files have not reached S3, and are kept and tried again: {list}"));
        let conflicts = self.conflicts.iter().map(|(path, copy)| {
            format!("another writer stored {path:?} first, so this sandbox's version is {copy:?}")
        });
        let sentences = Vec::from_iter(unsent.into_iter().chain(conflicts));
        (!sentences.is_empty()).then(|| sentences.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_names_twenty_files_of_all_mounts_and_counts_the_rest() {
        let mut all = UploadReport::default();
        assert_eq!(all.warning(), None);
        for (target, count) in [("/a", 1), ("/b", 25)] {
            let mut report = UploadReport::default();
            for number in 0..count {
                report.add_unsent(format!("x\n{number}"), libc::ENOENT);
            }
            all.include(Path::new(target), report);
        }
        let list = all.list_unsent().unwrap();
        assert!(list.starts_with(r#""/a/x\n0" (No such file or directory), "/b/x\n0""#), "{list}");
        assert!(list.ends_with(r#""/b/x\n18" (No such file or directory) and 6 more"#), "{list}");
    }
}
