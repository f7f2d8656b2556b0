//! Files that may be missing.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use thawbox_store::{Error, IoContext};

pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).io_context("read", path),
    }
}

/// Returns whether the file existed.
pub fn remove(path: &Path) -> Result<bool, Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true).io_context("remove", path),
    }
}
