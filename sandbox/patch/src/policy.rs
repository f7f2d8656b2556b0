//! Which paths a patch may touch.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::Base;
use crate::blob::Mode;

/// Which of the guest's changes are wanted. Paths are relative to the volume, and cover all that is under them.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only these, unless there are none.
    pub paths: Vec<PathBuf>,
    /// Not these.
    pub exclude: Vec<PathBuf>,
    /// Whether to include the files that the repository ignores.
    pub include_ignored: bool,
}

impl Filter {
    pub(crate) fn includes(&self, path: &Path) -> bool {
        let covers = |roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));
        (self.paths.is_empty() || covers(&self.paths)) && !covers(&self.exclude)
    }
}

pub struct Policy<'a> {
    only: Option<&'a OsStr>,
    protected: Vec<PathBuf>,
}

impl<'a> Policy<'a> {
    pub fn new(base: &Base<'a>) -> Self {
        let protected = base
            .protected
            .iter()
            .map(|path| path.components().filter(|part| matches!(part, Component::Normal(_))).collect());
        Self { only: base.only, protected: protected.collect() }
    }

    /// Whether `path` belongs to the volume at all. If not, the host does not even look at it.
    pub fn is_in_volume(&self, path: &Path) -> bool {
        self.only.is_none_or(|only| path.as_os_str() == only)
    }

    /// Whether a file or link at `path` may be made, changed, deleted or shown.
    pub fn allows(&self, path: &Path, mode: Mode) -> bool {
        let is_protected = self.protected.iter().any(|protected| overlap(protected, path));
        self.is_in_volume(path) && !is_protected && !git_refuses(path, mode)
    }
}

/// Whether one path is at or under the other. ASCII case is ignored.
pub fn overlap(first: &Path, second: &Path) -> bool {
    first.iter().zip(second).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// One such path makes git reject a whole patch. On every platform, it counts the spellings that NTFS would take
/// for `.git`, and for `.gitmodules` in the path of a link.
fn git_refuses(path: &Path, mode: Mode) -> bool {
    let path = path.as_os_str().as_bytes().to_ascii_lowercase();
    path.split(|byte| matches!(byte, b'/' | b'\\')).any(|part| {
        let mut name = part.split(|&byte| byte == b':').next().unwrap_or(part);
        while let [rest @ .., b' ' | b'.'] = name {
            name = rest;
        }
        matches!(name, b".git" | b"git~1") || (mode == Mode::Link && is_gitmodules(name))
    })
}

fn is_gitmodules(name: &[u8]) -> bool {
    const SHORT_NAME_LENGTH: usize = 8;
    let is_short_name = |tilde| match name.split_at(tilde) {
        (b"gitmod", [b'~', b'1'..=b'4']) => true,
        (stem, [b'~', b'1'..=b'9', rest @ ..]) => {
            b"gi7eba".starts_with(stem) && rest.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    };
    name == b".gitmodules" || (name.len() == SHORT_NAME_LENGTH && (0..SHORT_NAME_LENGTH).any(is_short_name))
}
