//! Images in files: OCI layouts, and what `docker save` writes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use thawbox_store::{Blobs, IoContext, Progress};

use super::builder::ImageBuilder;
use super::documents::{self, Descriptor, DockerSaveEntry, Manifest};
use super::layers::{ImagePlan, Layer};
use super::manifests::{self, ContentSource};
use super::verify::verify;
use super::{ImportError, Imported};
use crate::Error;
use crate::budget::Budget;
use crate::oci::{OciDigest, Reference};
use crate::tree::Content;

/// Files that may describe images.
pub enum Bundle<'a> {
    Folder(&'a Path),
    Archive { files: &'a ImageBuilder<'a>, packed_bytes: u64 },
}

impl Bundle<'_> {
    pub fn is_layout(&self) -> bool {
        self.open("oci-layout").is_ok()
    }

    /// Imports the chosen image, or nothing if these are just files.
    pub fn import(
        &self,
        tag: Option<&str>,
        blobs: &Blobs,
        progress: Progress,
    ) -> Result<Option<Imported>, Error> {
        let mut entries = Vec::new();
        if self.is_layout() {
            let index: Manifest = documents::parse("index.json", &self.read("index.json", "index.json")?)?;
            entries.extend(index.manifests.into_iter().flatten().filter(|entry| !entry.is_attachment()));
        }
        // Since version 25, Docker writes both forms.
        if entries.is_empty()
            && let Some(saved) = self.saved_images()
        {
            let chosen = select(saved, tag, |image| image.repo_tags.clone(), |image| image.config.clone())?;
            return chosen.first().map(|image| self.import_saved(image, blobs, progress)).transpose();
        }
        // Entries that differ in platform are one image.
        let identity = |entry: &Descriptor| match entry.platform {
            Some(_) => entry.names().pop().unwrap_or_default(),
            None => entry.digest.to_string(),
        };
        let manifests = Some(select(entries, tag, Descriptor::names, identity)?);
        let index = Manifest { manifests, ..Manifest::default() };
        self.is_layout().then(|| manifests::import(self, index, u64::MAX, blobs, progress)).transpose()
    }

    /// Only in an archive, where the paths that it lists cannot lead to the host's files.
    fn saved_images(&self) -> Option<Vec<DockerSaveEntry>> {
        let Self::Archive { .. } = self else { return None };
        let saved: Vec<DockerSaveEntry> =
            serde_json::from_slice(&self.read("manifest.json", "manifest.json").ok()?).ok()?;
        (!saved.is_empty()).then_some(saved)
    }

    fn import_saved(
        &self,
        image: &DockerSaveEntry,
        blobs: &Blobs,
        progress: Progress,
    ) -> Result<Imported, Error> {
        let what = "the image's configuration";
        let configuration = self.read(what, &image.config)?;
        let file_name = image.config.rsplit(['/', ':']).next().unwrap_or_default();
        if let Some(digest) = OciDigest::parse(&format!("sha256:{}", file_name.trim_end_matches(".json"))) {
            verify(&digest, what, &configuration)?;
        }
        let layers = image.layers.iter().map(|path| {
            let (stream, size) = self.open(path)?;
            Ok(Layer { stream, size, digest: None })
        });
        let budget = Budget::new(self.packed_bytes(u64::MAX));
        ImagePlan::new(&configuration, layers.len())?.apply(
            layers,
            budget,
            blobs.new_file()?,
            blobs,
            progress,
        )
    }

    fn read(&self, what: &'static str, name: &str) -> Result<Vec<u8>, Error> {
        Ok(documents::read(what, self.open(name)?.0)?)
    }

    /// A regular file and its size.
    fn open(&self, name: &str) -> Result<(Box<dyn Read + '_>, u64), Error> {
        let missing = || ImportError::MissingFile(name.to_owned());
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                let metadata =
                    path.metadata().ok().filter(|metadata| metadata.is_file()).ok_or_else(missing)?;
                Ok((Box::new(File::open(&path).io_context("open", &path)?), metadata.len()))
            }
            Self::Archive { files, .. } => match files.tree.find(name.as_bytes()).map(|node| &node.content) {
                Some(&Content::File { first_block, bytes }) => {
                    Ok((Box::new(files.writer.read_data(first_block, bytes)?), bytes))
                }
                _ => Err(missing().into()),
            },
        }
    }
}

impl ContentSource for Bundle<'_> {
    fn open_manifest(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error> {
        self.open_blob(digest)
    }

    fn open_blob(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error> {
        Ok(self.open(&format!("blobs/{}", digest.to_string().replace(':', "/")))?.0)
    }

    /// The smaller size counts, so that compressing the archive too does not raise the limit on unpacking.
    fn packed_bytes(&self, layer_bytes: u64) -> u64 {
        match *self {
            Self::Folder(_) => layer_bytes,
            Self::Archive { packed_bytes, .. } => packed_bytes.min(layer_bytes),
        }
    }
}

/// The entries that `tag` names, or all. They must have one `identity`, which serves as a tag too.
fn select<T>(
    mut entries: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    identity: impl Fn(&T) -> String,
) -> Result<Vec<T>, ImportError> {
    let labels = |entries: &[T]| -> Vec<String> {
        entries.iter().map(|entry| names(entry).pop().unwrap_or_else(|| identity(entry))).collect()
    };
    if let Some(tag) = tag {
        let known = labels(&entries);
        entries.retain(|entry| identity(entry) == tag || names(entry).iter().any(|name| is_named(name, tag)));
        if entries.is_empty() {
            return Err(ImportError::NoSuchTag { tag: tag.to_owned(), known });
        }
    }
    if entries.windows(2).any(|pair| identity(&pair[0]) != identity(&pair[1])) {
        return Err(ImportError::SeveralImages(labels(&entries)));
    }
    Ok(entries)
}

/// `docker.io/library/app:v1` answers to that, to `app:v1` and to `v1`.
fn is_named(name: &str, wanted: &str) -> bool {
    let same_reference = || Reference::parse(name).is_some_and(|name| Reference::parse(wanted) == Some(name));
    name == wanted || name.rsplit_once(':').is_some_and(|(_, tag)| tag == wanted || same_reference())
}
