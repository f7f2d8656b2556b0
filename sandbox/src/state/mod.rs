//! What is kept in the home folder.
//!
//! | Path | Holds |
//! |---|---|
//! | `sandboxes/ID/` | one sandbox; its supervisor holds a lock on the folder |
//! | `audit/ID.jsonl` | the audit log of a sandbox, which outlives it |
//! | `snapshots/NAME` | the [`Record`] of a saved snapshot |
//! | `images/NAME` | the [`ImageRecord`] of an imported image |
//! | `blobs/DIGEST` | the layers and images that records name |

mod entry;
#[cfg(test)]
mod fixtures;
mod images;
mod library;
mod record;
mod registry;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub use entry::{Entry, Folder, Label};
pub use images::{ImageNotes, ImageRecord, Images};
pub use library::Library;
pub use record::{Notes, Record};
pub use registry::{Registry, is_id, new_id, random_hex};
use thawbox_store::IoContext;

use crate::Error;

/// The time, as RFC 3339 writes it.
pub fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

/// What a folder holds, which need not exist, in order.
fn file_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    match fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>).doing("list", folder) {
        Err(error) if error.is_not_found() => Ok(BTreeSet::new()),
        entries => {
            Ok(entries?.into_iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
        }
    }
}

/// Removes the record of a snapshot or an image, and leaves its files for [`Library::collect`].
fn remove_record(path: &Path, what: &'static str, name: &str) -> Result<(), Error> {
    match fs::remove_file(path).doing("remove", path) {
        Err(error) if error.is_not_found() => Err(Error::NotFound(what, name.into())),
        removed => Ok(removed?),
    }
}
