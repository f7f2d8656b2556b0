//! What a destination path means, by the rules of `docker cp`.
//!
//! The path comes from the caller and not from the sender, so links in it are followed.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Error;
use crate::error::IoContext;
use crate::folder::Folder;
use crate::names::top_name;

/// Where the top of a tree goes.
pub(crate) enum Target {
    /// Its entries go into this folder, which is otherwise left as it is.
    Contents(Folder),
    /// It goes into this folder under this name.
    Entry(Folder, OsString),
}

impl Target {
    /// Finds the place for a file or folder called `name`, and creates the folders that lead to it.
    pub fn find(destination: &Path, name: Option<&OsStr>, is_folder: bool) -> Result<Self, Error> {
        match fs::metadata(destination) {
            Ok(metadata) if metadata.is_dir() => Self::inside(destination, name),
            Ok(_) => Self::at(&fs::canonicalize(destination).io_context("locate", destination)?),
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(cause).io_context("copy to", destination)
            }
            Err(_) if destination.is_symlink() => Err(Error::Clash {
                sent: if is_folder { "folder" } else { "file" },
                found: "link to nothing",
                path: destination.to_owned(),
            }),
            Err(_) if !is_folder && names_a_folder(destination) => Self::inside(destination, name),
            Err(_) => Self::at(destination),
        }
    }

    fn inside(folder: &Path, name: Option<&OsStr>) -> Result<Self, Error> {
        let folder = Folder::create_all(folder)?;
        Ok(match name {
            Some(name) => Self::Entry(folder, name.to_owned()),
            None => Self::Contents(folder),
        })
    }

    fn at(path: &Path) -> Result<Self, Error> {
        match (path.parent(), path.file_name()) {
            (Some(parent), name @ Some(_)) if parent.as_os_str().is_empty() => {
                Self::inside(".".as_ref(), name)
            }
            (Some(parent), name @ Some(_)) => Self::inside(parent, name),
            _ => Self::inside(path, None),
        }
    }
}

fn names_a_folder(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/") || top_name(path).is_none()
}
