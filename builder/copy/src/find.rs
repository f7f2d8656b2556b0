//! Finds the files that a source names, under a root that nothing leads out of.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};

use glob::Pattern;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::{cannot, invalid};

/// Whether a file is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// It is.
    Take,
    /// It is not, and neither is anything in it.
    Skip,
    /// It is a folder that is not, though something in it may be.
    LookInside,
}

/// Decides on a file, given its path from the root.
pub type Chooser<'a> = &'a (dyn Fn(&Path, &Metadata) -> Choice + Sync);

/// A file or a folder that a source names.
pub struct Match {
    /// The name of its copy, unless it is a folder.
    pub name: OsString,
    /// From the root, and without symbolic links.
    pub path: PathBuf,
}

/// Reads a pattern of `*`, `?` and `[...]` as Docker does.
pub fn wildcard(text: &str) -> io::Result<Pattern> {
    let mut translated = String::new();
    let mut characters = text.chars().peekable();
    while let Some(next) = characters.next() {
        match next {
            '\\' => translated += &Pattern::escape(&characters.next().unwrap_or(next).to_string()),
            '*' if characters.peek() == Some(&'*') => {}
            '[' if characters.next_if_eq(&'^').is_some() => translated += "[!",
            other => translated.push(other),
        }
    }
    Pattern::new(&translated)
        .map_err(|cause| invalid(format!("{text:?} is not a valid pattern: {}", cause.msg)))
}

/// What `source` names under `root`, which must be a path without symbolic links. Only a source with a wildcard
/// may name nothing. A symbolic link is followed as if `root` were `/`.
pub fn find(root: &Path, source: &str, choose: Chooser) -> io::Result<Vec<Match>> {
    let mut segments = Vec::new();
    for component in Path::new(source).components() {
        match component {
            Component::Normal(segment) => segments.push(segment.to_string_lossy()),
            Component::ParentDir if segments.pop().is_none() => {
                return Err(invalid(format!("{source:?} lies outside the build's context")));
            }
            _ => {}
        }
    }
    let folder = File::open(root).map_err(cannot("open", root))?;
    let resolve = |path: &Path| match locate(&folder, root, path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        located => located.map(Some).map_err(cannot("open", path)),
    };
    let is_wildcard = |segment: &str| segment.contains(['*', '?', '[']);
    let mut paths = vec![PathBuf::new()];
    for segment in &segments {
        let pattern = is_wildcard(segment).then(|| wildcard(segment)).transpose()?;
        for parent in std::mem::take(&mut paths) {
            let Some(pattern) = &pattern else {
                paths.push(parent.join(&**segment));
                continue;
            };
            let Some(real) = resolve(&parent)?.filter(|real| root.join(real).is_dir()) else { continue };
            let names = names_in(&root.join(real)).map_err(cannot("list", &parent))?.into_iter();
            paths.extend(
                names.filter(|name| pattern.matches(&name.to_string_lossy())).map(|name| parent.join(name)),
            );
        }
    }
    let mut matches = Vec::new();
    let mut is_left_out = false;
    for named in paths {
        let Some(path) = resolve(&named)? else { continue };
        let file = root.join(&path).metadata()?;
        if choose(&named, &file) == Choice::Skip || choose(&path, &file) == Choice::Skip {
            is_left_out = true;
        } else {
            matches.push(Match { name: named.file_name().unwrap_or_default().into(), path });
        }
    }
    if matches.is_empty() && !is_wildcard(source) {
        let (kind, cause) = if is_left_out {
            (io::ErrorKind::InvalidInput, "is left out, by .dockerignore or because it is a mount")
        } else {
            (io::ErrorKind::NotFound, "was not found")
        };
        return Err(io::Error::new(kind, format!("{source:?} {cause}")));
    }
    Ok(matches)
}

/// In order.
pub(crate) fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn locate(folder: &File, root: &Path, path: &Path) -> io::Result<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let found = loop {
        // Linux gives up on `..` if anything on the machine is renamed or mounted meanwhile.
        match openat2(folder, Path::new(".").join(path), flags, Mode::empty(), ResolveFlags::IN_ROOT) {
            Err(rustix::io::Errno::AGAIN) => {}
            found => break found?,
        }
    };
    let real = fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))?;
    real.strip_prefix(root).map(Path::to_owned).map_err(|_| io::ErrorKind::NotFound.into())
}
