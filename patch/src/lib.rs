//! Turns the changes that a guest made to a copy-on-write share into a patch that `git apply` takes.
//!
//! The guest is hostile. Its whole stream is checked and spooled before the first byte of the patch is
//! written, so a bad stream never gives half a patch. The share is only read.

mod binary;
mod blob;
mod changes;
mod compare;
mod folder;
mod format;
mod policy;
mod text;

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use thawbox_protocol::text::printable;

/// The share to which the patch applies.
#[derive(Clone, Copy, Debug)]
pub struct Base<'a> {
    /// The folder on the host.
    pub folder: &'a Path,
    /// For a single shared file, its name in `folder`. Every other name is left out.
    pub only: Option<&'a OsStr>,
    /// The hidden and read-only paths, relative to `folder`. The patch neither changes nor shows them.
    pub protected: &'a [PathBuf],
}

/// What went into a patch, and what did not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many files and links the patch adds, changes or deletes.
    pub files: u64,
    /// How many changes it omits, because they are not allowed or `git apply` could not make them.
    pub left_out: u64,
    /// The paths of the first few of those, safe to print.
    pub left_out_examples: Vec<String>,
}

/// Why there is no patch. Text that came from the guest is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The stream of changes broke, ended early or could not be decoded.
    #[error("cannot read the sandbox's changes: {0}")]
    Stream(io::Error),
    /// The output broke.
    #[error("cannot write the patch: {0}")]
    Output(io::Error),
    /// The agent gave up.
    #[error("the sandbox cannot list its changes: {0}")]
    Guest(String),
    /// The guest sent what no file system could hold.
    #[error("the sandbox sent a bad change for {path}: {reason}")]
    Invalid {
        /// The change's path.
        path: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The changes exceed a cap.
    #[error("the changes exceed the limit of {limit} {unit}; remove build output in the sandbox first")]
    TooLarge {
        /// The cap.
        limit: u64,
        /// What it counts.
        unit: &'static str,
    },
    /// The share could not be read.
    #[error("cannot read {path} on the host: {cause}")]
    Base {
        /// The share, or a path in it.
        path: String,
        /// What went wrong.
        cause: io::Error,
    },
    /// The temporary file that holds the new contents failed.
    #[error("cannot keep the changes in a temporary file: {0}; set TMPDIR to a folder with room")]
    Spool(io::Error),
}

impl Error {
    fn base(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Base { path: shown(path), cause: cause.into() }
    }
}

/// Reads [`Change`](thawbox_protocol::agent::Change)s up to their end, and writes the patch that makes them in
/// `base`. If nothing differs, nothing is written. This blocks.
pub fn write_patch(changes: &mut impl Read, base: &Base, output: &mut impl Write) -> Result<Summary, Error> {
    let folder = folder::Folder::open(base.folder)?;
    let policy = policy::Policy::new(base);
    let changes = changes::Changes::receive(changes, &policy)?;
    compare::write(&changes, &folder, &policy, output)
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
