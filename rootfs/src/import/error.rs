//! Why a source is not an image that can be used.

use std::io;
use std::path::PathBuf;

use thawbox_protocol::text::printable;

use crate::budget::{MAX_DOCUMENT_BYTES, MAX_INDEXES, MAX_LAYERS};

/// What is wrong with the source of an import.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ImportError {
    #[error("cannot import {0:?}: there is no such file or folder, and it is not a registry reference")]
    NoSource(PathBuf),
    #[error("{0:?} has a Dockerfile and no usr, so it is no root file system: use `thawbox build`")]
    BuildContext(PathBuf),
    #[error(
        "{0:?} is not a registry reference, which is [HOST[:PORT]/]NAME[:TAG][@DIGEST] with NAME in lower case"
    )]
    BadReference(String),
    #[error("the source holds several images: choose one with PATH:TAG, from {}", list(.0))]
    SeveralImages(Vec<String>),
    #[error("the source has no image tagged {tag:?}; it has {}", list(known))]
    NoSuchTag { tag: String, known: Vec<String> },
    #[error("the image has the wrong architecture or system: sandboxes run linux/amd64, \
             and it offers {}", list(.0))]
    WrongPlatform(Vec<String>),
    #[error("the source lacks the file {}", printable(.0))]
    MissingFile(String),
    #[error("cannot read {what}: {}", printable(&cause.to_string()))]
    Unreadable { what: String, cause: io::Error },
    #[error("{what} was cut short after {bytes_read} of {expected} bytes{}", because(cause.as_ref()))]
    CutShort { what: String, bytes_read: u64, expected: u64, cause: Option<io::Error> },
    #[error("{what} is damaged: it is longer than the {expected} bytes that it should have")]
    TooLong { what: String, expected: u64 },
    #[error("{what} is damaged: its digest is {actual}, and should be {expected}")]
    WrongDigest { what: String, actual: String, expected: String },
    #[error("{what} is malformed: {}", printable(&cause.to_string()))]
    Malformed { what: &'static str, cause: serde_json::Error },
    #[error("{0} is larger than the limit of {limit} MiB", limit = MAX_DOCUMENT_BYTES >> 20)]
    DocumentTooLarge(&'static str),
    #[error("the image's indexes are nested more than {MAX_INDEXES} deep")]
    NestedTooDeep,
    #[error("the image has {0} layers, and the limit is {limit}", limit = MAX_LAYERS)]
    TooManyLayers(usize),
    #[error("the image is malformed: it has {layers} layers, and its configuration lists {listed}")]
    LayerCount { layers: usize, listed: usize },
    #[error("the manifest is not that of an OCI or Docker image; Docker's schema 1 is not supported")]
    UnknownManifest,
    #[error("the source is not an image that can run: it holds {}", printable(.0))]
    UnknownMediaType(String),
    #[error("{0} compression is not supported: use gzip, zstd or none")]
    UnknownCompression(&'static str),
}

fn because(cause: Option<&io::Error>) -> String {
    cause.map(|cause| format!(": {}", printable(&cause.to_string()))).unwrap_or_default()
}

fn list(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { printable(&names.join(", ")) }
}
