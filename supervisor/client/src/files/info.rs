//! What the guest says about a file, once it has been checked.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use thawbox_api::Error;
use thawbox_guest_protocol::files::{self as wire, Kind, MAX_LABELS};

use super::exchange::bad_reply;

/// The end of the year 9999. Most ways to write a date stop there, and some panic.
const LAST_SECOND: i64 = 253_402_300_799;
/// About what a label takes of memory, apart from its text.
const LABEL_OVERHEAD: usize = 128;

/// What is at a path in the guest. Its text is the guest's: see `printable`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The last part of `path`, or `/`. Bytes that are not UTF-8 become U+FFFD.
    pub name: String,
    /// Absolute, without `.` and `..`. Links in it are not resolved.
    pub path: PathBuf,
    /// For a link, that of its target.
    pub kind: Kind,
    /// Its length in bytes.
    pub size: u64,
    /// The permission bits, with setuid, setgid and sticky. For a link, those of its target.
    pub mode: u32,
    /// Whether it is a symbolic link.
    pub is_link: bool,
    /// The owner's name, or else id.
    pub owner: String,
    /// The group's name, or else id.
    pub group: String,
    /// When its content last changed, brought within the years 1970 to 9999.
    pub modified: SystemTime,
    /// Where a link leads: fully resolved, or as it is written if it dangles.
    pub link_target: Option<PathBuf>,
    /// The extended attributes `user.e2b.KEY`, by key.
    pub labels: BTreeMap<String, String>,
}

impl Info {
    pub(super) fn checked(info: wire::Info) -> Result<Self, Error> {
        let wire::Info { path, kind, size, mode, owner, group, modified, link_target, labels } = info;
        let is_sound = path.strip_prefix(b"/").is_some_and(|rest| rest.is_empty() || leads_down(rest));
        if !is_sound || labels.len() > MAX_LABELS {
            return Err(bad_reply());
        }
        let (path, (seconds, nanoseconds)) = (path_from(path.into_vec()), modified);
        let age = Duration::new(seconds.clamp(0, LAST_SECOND) as u64, nanoseconds.min(999_999_999));
        Ok(Self {
            name: path.file_name().map_or("/".into(), |name| name.to_string_lossy().into_owned()),
            path,
            kind,
            size,
            mode: mode & 0o7777,
            is_link: link_target.is_some(),
            owner,
            group,
            modified: UNIX_EPOCH + age,
            link_target: link_target.map(|target| path_from(target.into_vec())),
            labels: labels.into_iter().collect(),
        })
    }

    /// About how much memory it points to.
    pub(super) fn weight(&self) -> usize {
        let paths = self.link_target.iter().chain([&self.path]).map(|path| path.as_os_str().len());
        let labels = self.labels.iter().map(|(key, value)| LABEL_OVERHEAD + key.len() + value.len());
        paths.chain(labels).chain([self.name.len(), self.owner.len(), self.group.len()]).sum()
    }
}

/// Whether `path` is relative, and consists of plain names.
pub(super) fn leads_down(path: &[u8]) -> bool {
    !path.contains(&0) && path.split(|byte| *byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
}

pub(super) fn path_from(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(path: &str, modified: (i64, u32)) -> Result<Info, Error> {
        Info::checked(wire::Info {
            path: path.as_bytes().to_vec().into(),
            kind: Kind::File,
            size: 0,
            mode: u32::MAX,
            owner: String::new(),
            group: String::new(),
            modified,
            link_target: None,
            labels: Vec::new(),
        })
    }

    #[test]
    fn a_path_must_be_absolute_and_clean() {
        assert_eq!(["/", "/a/..b"].map(|path| check(path, (0, 0)).unwrap().name), ["/", "..b"]);
        for path in ["", "a", "//a", "/a/", "/a/../b", "/./a", "/a\0"] {
            assert!(check(path, (0, 0)).is_err(), "{path:?}");
        }
    }

    #[test]
    fn any_time_can_be_written_as_a_date() {
        let date = |time| humantime::format_rfc3339_seconds(check("/a", time).unwrap().modified).to_string();
        assert_eq!(date((i64::MIN, 0)), "1970-01-01T00:00:00Z");
        assert_eq!(date((i64::MAX, u32::MAX)), "9999-12-31T23:59:59Z");
    }
}
