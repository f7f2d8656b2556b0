//! Imports images from OCI layouts, `docker save` archives, plain archives and folders, and registries.

mod builder;
mod bundle;
mod compression;
mod documents;
mod error;
mod folder;
mod layers;
mod manifests;
mod verify;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use thawbox_protocol::text::printable_path;
use thawbox_store::{Blob, Blobs, IoContext, Progress};

use crate::Error;
use crate::archive::TarKind;
use crate::budget::Budget;
use crate::oci::{Reference, is_reference};
use crate::registry::{IsCancelled, Login, Repository, mirrors_of};
use builder::ImageBuilder;
use bundle::Bundle;
pub use compression::decode as decompress;
pub use error::ImportError;
use verify::verify;

/// These are valid in a reference, but a mistyped file name should not be sent to a registry.
const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tgz", ".tar.gz", ".tar.zst"];

/// How an image wants its commands to be run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    /// Variables, each as `K=V`.
    pub env: Vec<String>,
    /// An absolute path, which is a folder in the image.
    pub workdir: Option<String>,
    /// `USER` or `USER:GROUP`, each a name or a number.
    pub user: Option<String>,
    /// The start of the command that runs when none is given.
    pub entrypoint: Vec<String>,
    /// The rest of that command.
    pub cmd: Vec<String>,
    /// For a template: what was started before it was saved. A template that is built on it starts that again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<StartCommand>,
}

/// What a template has running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StartCommand {
    /// It runs in the background, unless it is empty.
    pub argv: Vec<String>,
    /// It is repeated until it succeeds, unless it is empty.
    pub ready: Vec<String>,
    /// Who runs both.
    pub user: Option<String>,
    /// Where.
    pub workdir: Option<String>,
}

/// An image that has been stored.
#[derive(Debug)]
pub struct Imported {
    /// Its files, as erofs.
    pub image: Blob,
    /// All empty if the source was a plain archive or folder.
    pub settings: ImageConfig,
}

/// Imports an existing `PATH` or `PATH:TAG`, or else pulls a reference. A failure leaves nothing in `blobs`.
pub fn import(source: &OsStr, blobs: &Blobs, progress: Progress) -> Result<Imported, Error> {
    if let Some((path, tag)) = split_path(source) {
        progress(&format!("reading {}", printable_path(path)));
        let import = if path.is_dir() { import_folder } else { import_archive };
        return import(path, tag, blobs, progress);
    }
    let names_archive =
        |text: &str| text.split(':').any(|part| ARCHIVE_ENDINGS.iter().any(|end| part.ends_with(end)));
    match source.to_str().filter(|text| is_reference(text) && !names_archive(text)) {
        Some(reference) => pull(reference, &Login::Stored, u64::MAX, &|| false, blobs, progress),
        None => Err(ImportError::NoSource(source.into()).into()),
    }
}

/// Imports from a registry, or from one of its mirrors. It refuses layers that have more than `max_bytes` as they are
/// stored there. A failure leaves nothing in `blobs`.
pub fn pull(
    reference: &str,
    login: &Login,
    max_bytes: u64,
    is_cancelled: IsCancelled,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Imported, Error> {
    let reference = Reference::parse(reference).ok_or_else(|| ImportError::BadReference(reference.into()))?;
    let pull_from = |reference: &Reference, login: &Login| {
        progress(&format!("pulling {reference}"));
        let repository = Repository::new(reference, login, is_cancelled, progress);
        let top = documents::read("the manifest", repository.manifest(&reference.version())?)?;
        if let Some(digest) = &reference.digest {
            verify(digest, "the manifest", &top)?;
        }
        manifests::import(&repository, documents::parse("the manifest", &top)?, max_bytes, blobs, progress)
    };
    // A password is for the registry alone.
    let at_mirror = if let Login::Stored = login { Login::Stored } else { Login::Anonymous };
    for mirror in mirrors_of(&reference)? {
        match pull_from(&mirror, &at_mirror) {
            Err(error @ (Error::Registry(_) | Error::Import(_))) => {
                progress(&format!("the mirror has failed: {error}"))
            }
            outcome => return outcome,
        }
    }
    pull_from(&reference, login)
}

fn split_path(source: &OsStr) -> Option<(&Path, Option<&str>)> {
    if Path::new(source).exists() {
        return Some((Path::new(source), None));
    }
    let bytes = source.as_bytes();
    (0..bytes.len()).filter(|&index| bytes[index] == b':').find_map(|colon| {
        let path = Path::new(OsStr::from_bytes(&bytes[..colon]));
        let tag = str::from_utf8(&bytes[colon + 1..]).ok()?;
        // A project's folder named `node` must not get in the way of `node:22`.
        let may_have_tags = if path.is_dir() { Bundle::Folder(path).is_layout() } else { path.exists() };
        may_have_tags.then_some((path, Some(tag)))
    })
}

fn import_folder(
    path: &Path,
    tag: Option<&str>,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Imported, Error> {
    if let Some(imported) = Bundle::Folder(path).import(tag, blobs, progress)? {
        return Ok(imported);
    }
    if path.join("Dockerfile").is_file() && !path.join("usr").exists() {
        return Err(ImportError::BuildContext(path.into()).into());
    }
    let output = blobs.new_file()?;
    let mut builder = ImageBuilder::new(&output, Budget::largest());
    folder::add(path, blobs.folder(), &mut builder)?;
    let image = blobs.add(builder.finish(blobs)?.unwrap_or(output))?;
    Ok(Imported { image, settings: ImageConfig::default() })
}

/// Only its members tell what an archive is, so it is unpacked first, as if it were the image itself.
fn import_archive(
    path: &Path,
    tag: Option<&str>,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Imported, Error> {
    let file = File::open(path).io_context("open", path)?;
    let metadata = file.metadata().io_context("inspect", path)?;
    let packed_bytes = if metadata.is_file() { metadata.len() } else { u64::MAX };
    let output = blobs.new_file()?;
    let mut builder = ImageBuilder::new(&output, Budget::new(packed_bytes));
    builder.unpack(compression::decode(file)?, TarKind::Plain)?;
    if let Some(imported) =
        (Bundle::Archive { files: &builder, packed_bytes }).import(tag, blobs, progress)?
    {
        return Ok(imported);
    }
    let image = blobs.add(builder.finish(blobs)?.unwrap_or(output))?;
    Ok(Imported { image, settings: ImageConfig::default() })
}
