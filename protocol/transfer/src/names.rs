//! Validates the names and link targets that a sender supplies.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Error;

/// Linux's `NAME_MAX`.
const MAX_NAME: usize = 255;
/// Linux's `PATH_MAX`, less the terminator.
const MAX_TARGET: usize = 4095;

/// The name under which `source` is copied, or `None` if it means a folder's contents.
pub(crate) fn top_name(source: &Path) -> Option<&OsStr> {
    // `Path::file_name` would look past a final `.`.
    let last = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|part| !part.is_empty())?;
    checked_name(last).ok()
}

/// The only way from a sender's bytes to a file's name.
pub(crate) fn checked_name(name: &[u8]) -> Result<&OsStr, Error> {
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        Err(Error::Malformed("a name is not a single path component"))
    } else if name.len() > MAX_NAME {
        Err(Error::Malformed("a name is too long"))
    } else {
        Ok(OsStr::from_bytes(name))
    }
}

/// A link may point anywhere, because the receiver never follows one.
pub(crate) fn checked_target(target: &[u8]) -> Result<&OsStr, Error> {
    if target.is_empty() || target.len() > MAX_TARGET || target.contains(&0) {
        return Err(Error::Malformed("a link's target is not a path"));
    }
    Ok(OsStr::from_bytes(target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_named_by_its_last_component() {
        for source in ["b", "/a/b", "a/b/", "./b//", "a/../b"] {
            assert_eq!(top_name(Path::new(source)), Some(OsStr::new("b")), "{source}");
        }
        for source in [".", "..", "/", "a/.", "a/./", "a/.."] {
            assert_eq!(top_name(Path::new(source)), None, "{source}");
        }
    }
}
