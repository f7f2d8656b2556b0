//! File trees on a byte stream, for `thawbox cp`. Host and guest agent both use this crate.
//!
//! | Source | Destination | Result |
//! |---|---|---|
//! | file or folder | existing folder | it lands inside, under its own name |
//! | `folder/.` | existing folder | its contents land inside |
//! | file or folder | missing | it is created under that name, with any missing parents |
//! | file | missing, ending in `/` | that folder is created, and the file lands inside |
//! | file | existing file | that is replaced |
//! | folder | existing file | an error |
//!
//! Modes (never setuid or setgid), modification times and symbolic links are kept. Owners, extended
//! attributes, hard links and holes are not. A folder that exists already keeps its mode.
//!
//! Each file appears whole or not at all, and memory use does not depend on the size of the tree. The
//! receiver follows no link below the destination, so a sender cannot make it write anywhere else.

mod attributes;
mod destination;
mod error;
mod folder;
mod format;
mod incoming;
mod names;
mod receive;
mod send;
mod summary;

pub use error::Error;
pub use receive::{receive, receive_from};
pub use send::send;
pub use summary::Summary;
