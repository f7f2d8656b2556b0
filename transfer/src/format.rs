//! The stream: a [`VERSION`], then one tree, each part in a message of its own.
//!
//! ```text
//! tree = File Data* End | Folder (tree | Link | Skipped)* End
//! ```
//!
//! `Failed` can take the place of any record, and is then the last. Saved snapshots hold agents that speak
//! this format, so it only grows: add variants at the end of [`Record`], and change nothing else.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use crate::Error;

pub(crate) const VERSION: u16 = 1;
/// How deep folders may nest. Each level holds a descriptor open at both ends.
pub(crate) const MAX_DEPTH: usize = 256;
/// Linux's `NAME_MAX`.
const MAX_NAME: usize = 255;
/// Linux's `PATH_MAX`, less the terminator.
const MAX_TARGET: usize = 4095;

#[derive(Serialize, Deserialize)]
pub(crate) enum Record<'a> {
    File {
        name: &'a Bytes,
        attributes: Attributes,
    },
    /// At the top, an empty name stands for "the contents of".
    Folder {
        name: &'a Bytes,
        attributes: Attributes,
    },
    Link {
        name: &'a Bytes,
        attributes: Attributes,
        target: &'a Bytes,
    },
    /// A socket, device or FIFO.
    Skipped {
        name: &'a Bytes,
    },
    Data(&'a Bytes),
    End,
    Failed(&'a str),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub mode: u32,
    /// The modification time, since the Unix epoch.
    pub seconds: i64,
    pub nanoseconds: u32,
}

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
    fn the_fixtures_of_records_keep_their_bytes() {
        let (name, target) = (Bytes::new(b"n"), Bytes::new(b"t"));
        let attributes = Attributes { mode: 0o644, seconds: -2, nanoseconds: 6 };
        let records: [(_, &[u8]); 7] = [
            (Record::File { name, attributes }, b"\x00\x01n\xa4\x03\x03\x06"),
            (Record::Folder { name, attributes }, b"\x01\x01n\xa4\x03\x03\x06"),
            (Record::Link { name, attributes, target }, b"\x02\x01n\xa4\x03\x03\x06\x01t"),
            (Record::Skipped { name }, b"\x03\x01n"),
            (Record::Data(target), b"\x04\x01t"),
            (Record::End, b"\x05"),
            (Record::Failed("m"), b"\x06\x01m"),
        ];
        assert_eq!(VERSION, 1);
        for (record, stored) in records {
            assert_eq!(postcard::to_stdvec(&record).unwrap(), stored);
        }
    }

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
