//! Folders and files of the host that a sandbox is given.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::agent::{Mount, MountMode};
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_store::{Digest, IoContext};

use super::Size;
use super::file::expand_home;
use super::syntax::or_empty;
use crate::Error;

const MAX_VOLUMES: usize = 32;
const MAX_PROTECTED: usize = 256;

/// A folder or a file of the host, and where it appears in the guest. As text it is `HOST:GUEST[:ro|:cow]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Volume {
    /// What to share. It must exist.
    pub source: PathBuf,
    /// An absolute path in the guest.
    pub target: PathBuf,
    /// Whether writes fail.
    #[serde(default)]
    pub read_only: bool,
    /// Whether writes land on the sandbox's own disk, and leave the source as it is.
    #[serde(default)]
    pub cow: bool,
    /// The most that the source may hold, counting what it held before.
    pub quota: Option<Size>,
    /// Paths in the source that the guest can neither see nor create.
    #[serde(default, deserialize_with = "or_empty")]
    pub hide: Vec<PathBuf>,
    /// Paths in the source that the guest can read but not change.
    #[serde(default, deserialize_with = "or_empty")]
    pub read_only_paths: Vec<PathBuf>,
}

impl FromStr for Volume {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid =
            || Error::Invalid(format!("{text:?} is not HOST:/GUEST, with or without :ro or :cow after it"));
        let (source, rest) = text
            .rfind(":/")
            .filter(|at| *at > 0)
            .map(|at| (&text[..at], &text[at + 1..]))
            .ok_or_else(invalid)?;
        match rest.split_once(':').unwrap_or((rest, "rw")) {
            (target, mode @ ("rw" | "ro" | "cow")) => {
                Ok(Self { read_only: mode == "ro", cow: mode == "cow", ..Self::new(source, target) })
            }
            _ => Err(invalid()),
        }
    }
}

impl Volume {
    /// A volume that the guest may change at will.
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        let source = source.into();
        let target = target.into();
        Self {
            source,
            target,
            read_only: false,
            cow: false,
            quota: None,
            hide: Vec::new(),
            read_only_paths: Vec::new(),
        }
    }

    /// Valid copies with resolved paths, outer ones first.
    pub(super) fn check_all(volumes: &[Self]) -> Result<Vec<Self>, Error> {
        let mut volumes = volumes.iter().map(Self::checked).collect::<Result<Vec<_>, _>>()?;
        volumes.sort_by(|left, right| left.target.cmp(&right.target));
        if let Some(pair) = volumes.windows(2).find(|pair| pair[0].target == pair[1].target) {
            return Err(Error::Invalid(format!("two volumes have the target {:?}", pair[0].target)));
        }
        if volumes.len() > MAX_VOLUMES {
            return Err(Error::Invalid(format!("a sandbox can have at most {MAX_VOLUMES} volumes")));
        }
        Ok(volumes)
    }

    fn checked(&self) -> Result<Self, Error> {
        let invalid = |problem: &str| Error::Invalid(format!("cannot share {:?}: {problem}", self.source));
        if self.source.as_os_str().is_empty() {
            return Err(invalid("its source is empty"));
        }
        let source = expand_home(&self.source).canonicalize().io_context("share", &self.source)?;
        let target = guest_path(&self.target)
            .ok_or_else(|| invalid("its target must be an absolute path below /, with no `..`"))?;
        let protected = self.hide.len() + self.read_only_paths.len();
        let problems = [
            (!source.is_dir() && !source.is_file(), "it is neither a folder nor a regular file"),
            (source.to_str().is_none(), "its path is not UTF-8"),
            (self.read_only && self.cow, "it cannot be both read_only and cow"),
            (
                self.quota.is_some() && !self.is_writable(),
                "a quota needs a volume whose writes reach the host",
            ),
            (protected > 0 && source.is_file(), "hide and read_only_paths need a folder"),
            (protected > MAX_PROTECTED, "hide and read_only_paths can have at most 256 paths together"),
        ];
        if let Some((_, problem)) = problems.into_iter().find(|(applies, _)| *applies) {
            return Err(invalid(problem));
        }
        let protect = |paths: &[PathBuf]| {
            let mut all = Vec::new();
            for path in paths {
                let is_pattern = path.as_os_str().as_bytes().iter().any(|byte| b"*?".contains(byte));
                let wrong = || {
                    invalid(&format!(
                        "{path:?} must be a relative path inside it, with no `..` and no wildcard"
                    ))
                };
                let path = plain(path).filter(|_| !is_pattern).ok_or_else(wrong)?;
                // If it is a link, it is what that leads to which needs the protection.
                let real = source
                    .join(&path)
                    .canonicalize()
                    .ok()
                    .and_then(|real| plain(real.strip_prefix(&source).ok()?));
                all.extend(real.into_iter().chain([path]));
            }
            all.sort();
            all.dedup();
            Ok::<_, Error>(all)
        };
        let hide = protect(&self.hide)?;
        let read_only_paths = protect(&self.read_only_paths)?;
        Ok(Self { source, target, hide, read_only_paths, ..*self })
    }

    /// Whether writes reach the host.
    pub fn is_writable(&self) -> bool {
        !self.read_only && !self.cow
    }
}

/// An absolute path below `/`, with no `.` or `..`.
pub(super) fn guest_path(path: &Path) -> Option<PathBuf> {
    path.strip_prefix("/").ok().and_then(plain).map(|rest| Path::new("/").join(rest))
}

/// A relative path of one name or more, with no `.` or `..`.
fn plain(path: &Path) -> Option<PathBuf> {
    let names = path.components().filter(|part| *part != Component::CurDir);
    let path: Option<PathBuf> =
        names.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect();
    path.filter(|path| !path.as_os_str().is_empty() && !path.as_os_str().as_bytes().contains(&0))
}

/// The paths that the guest may not change.
pub fn protected(volume: &Volume) -> Vec<PathBuf> {
    [&volume.hide[..], &volume.read_only_paths].concat()
}

/// What the monitor calls it. A guest that is restored with a volume of the same name still has its files open.
pub fn volume_name(volume: &Volume) -> String {
    let parts =
        [volume.source.as_os_str().as_bytes(), volume.target.as_os_str().as_bytes(), &[volume.cow.into()]];
    Digest::of_parts(&parts).to_string()[..32].to_owned()
}

/// The folder that is served, and if the source is a file, its name in that.
pub fn folder_and_file(volume: &Volume) -> (&Path, Option<&std::ffi::OsStr>) {
    match volume.source.parent().filter(|_| volume.source.is_file()) {
        Some(folder) => (folder, volume.source.file_name()),
        None => (&volume.source, None),
    }
}

/// The volume as the monitor is told of it.
pub fn spec(volume: &Volume) -> VolumeSpec {
    let (folder, file) = folder_and_file(volume);
    let paths = |paths: &[PathBuf]| paths.iter().map(|path| path.as_path().into()).collect();
    VolumeSpec {
        name: volume_name(volume),
        folder: folder.into(),
        file: file.map(|name| name.as_bytes().to_vec().into()),
        writable: volume.is_writable(),
        quota: volume.quota.map(|size| size.0),
        hidden: paths(&volume.hide),
        read_only: paths(&volume.read_only_paths),
    }
}

/// The volume as the guest's agent is told of it.
pub fn mount(volume: &Volume) -> Mount {
    let mode = match (volume.cow, volume.read_only) {
        (true, _) => MountMode::CopyOnWrite,
        (_, true) => MountMode::ReadOnly,
        _ => MountMode::Writable,
    };
    let VolumeSpec { name, file, .. } = spec(volume);
    Mount { volume: name, file, target: volume.target.as_os_str().as_bytes().to_vec().into(), mode }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_form_allows_colons_in_the_hosts_path() {
        assert_eq!("a:b:/in".parse::<Volume>().unwrap(), Volume::new("a:b", "/in"));
        assert!(
            "/a:/in:ro".parse::<Volume>().unwrap().read_only && ".:/in:cow".parse::<Volume>().unwrap().cow
        );
        for text in ["a", "a:in", ":/in", "a:/in:readonly", "a:/in:ro,cow"] {
            assert!(text.parse::<Volume>().is_err(), "{text}");
        }
    }

    #[test]
    fn protected_paths_are_made_plain_and_follow_links_inside_the_source() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("secrets"), "").unwrap();
        std::os::unix::fs::symlink("secrets", folder.path().join(".env")).unwrap();
        let hiding =
            |path: &str| Volume { hide: vec![path.into()], ..Volume::new(folder.path(), "/a//b/") }.checked();
        let volume = hiding("./.env").unwrap();
        assert_eq!(volume.hide, [".env", "secrets"].map(PathBuf::from));
        assert_eq!(volume.target.as_os_str(), "/a/b");
        for path in ["", ".", "/etc", "a/../b", "*.key"] {
            assert!(hiding(path).is_err(), "{path}");
        }
    }
}
