//! Which paths a patch may touch.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::Base;
use crate::blob::Mode;

pub struct Policy<'a> {
    only: Option<&'a OsStr>,
    /// The parts of each protected path.
    protected: Vec<Vec<&'a OsStr>>,
}

impl<'a> Policy<'a> {
    pub fn new(base: &Base<'a>) -> Self {
        let protected = base.protected.iter().map(|path| {
            let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
            names.map(Component::as_os_str).collect()
        });
        Self { only: base.only, protected: protected.collect() }
    }

    /// Whether `path` belongs to the share at all. If not, the host does not even look at it.
    pub fn is_shared(&self, path: &Path) -> bool {
        self.only.is_none_or(|only| path.as_os_str() == only)
    }

    /// Whether a file or link at `path` may be made, changed, deleted or shown.
    pub fn allows(&self, path: &Path, mode: Mode) -> bool {
        // The shorter path ends the comparison, so this holds at, under and above a protected path.
        let meets = |parts: &Vec<&OsStr>| path.iter().zip(parts).all(|(a, b)| a.eq_ignore_ascii_case(b));
        self.is_shared(path) && !self.protected.iter().any(meets) && !git_refuses(path, mode)
    }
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
