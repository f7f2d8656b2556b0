//! From what the host names to an absolute path, and what may be opened there.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

use crate::accounts::User;
use crate::failure::invalid;

/// The result is absolute, and has no `.`, `..` or trailing slash.
pub fn locate(path: &[u8], user: &User) -> io::Result<PathBuf> {
    if path.contains(&0) {
        return Err(invalid("the path contains a NUL byte"));
    }
    let located = match path {
        [b'~', rest @ ..] if matches!(rest, [] | [b'/', ..]) => [user.home.as_bytes(), rest].concat(),
        _ => user.locate(path),
    };
    let mut clean = PathBuf::from("/");
    for component in Path::new(OsStr::from_bytes(&located)).components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    Ok(clean)
}

/// Opens a regular file. A FIFO could block for ever, and a device may act on being opened at all.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<(File, Metadata)> {
    if let Ok(metadata) = fs::metadata(path) {
        check_regular(&metadata)?;
    }
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    check_regular(&metadata).map(|()| (file, metadata))
}

fn check_regular(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(invalid("it is not a regular file")),
    }
}

/// Whether `error` says that there is nothing at a path.
pub fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
