//! What is kept in the home folder.
//!
//! | Path | Holds |
//! |---|---|
//! | `sandboxes/ID/` | one sandbox; its supervisor holds a lock on the folder |
//! | `snapshots/NAME` | the [`Record`] of a saved snapshot |
//! | `blobs/DIGEST` | the layers and images that records name |

mod entry;
mod library;
mod record;
mod registry;

pub use entry::{Entry, Folder, Label};
pub use library::Library;
pub use record::{Notes, Record};
pub use registry::{Registry, is_id, new_id};

/// The time, as RFC 3339 writes it.
pub fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
