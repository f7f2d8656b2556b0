//! Follows indexes to the manifest of the image for this platform.

use std::io::Read;

use thawbox_store::{Blobs, Progress};

use super::documents::{self, Descriptor, Manifest};
use super::layers::{ImagePlan, Layer};
use super::verify::verify;
use super::{ImportError, Imported};
use crate::Error;
use crate::budget::{Budget, Limit, MAX_INDEXES};
use crate::oci::OciDigest;
use crate::registry::{Repository, prefetch};

type LayerReader<'a> = Box<
    dyn for<'b> FnOnce(
            &mut dyn ExactSizeIterator<Item = Result<Box<dyn Read + 'b>, Error>>,
        ) -> Result<Imported, Error>
        + 'a,
>;

/// Where content is looked up by digest. What it hands out is not verified yet.
pub trait ContentSource {
    fn open_manifest(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error>;

    fn open_blob(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error>;

    /// Has `read` read these layers, which are digests and sizes. It may keep them in `blobs`' folder meanwhile.
    fn read_layers(
        &self,
        layers: &[(OciDigest, u64)],
        _: &Blobs,
        read: LayerReader,
    ) -> Result<Imported, Error> {
        read(&mut layers.iter().map(|(digest, _)| self.open_blob(digest)))
    }

    /// The size against which the unpacked size is judged, given that of the layers.
    fn packed_bytes(&self, layer_bytes: u64) -> u64 {
        layer_bytes
    }
}

impl ContentSource for Repository<'_> {
    fn open_manifest(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error> {
        Ok(Box::new(self.manifest(&digest.to_string())?))
    }

    fn open_blob(&self, digest: &OciDigest) -> Result<Box<dyn Read + '_>, Error> {
        Ok(Box::new(self.blob(digest)?))
    }

    fn read_layers(
        &self,
        layers: &[(OciDigest, u64)],
        blobs: &Blobs,
        read: LayerReader,
    ) -> Result<Imported, Error> {
        prefetch(self, layers, blobs.folder(), |streams| read(&mut streams.map(Ok)))
    }
}

/// Fails before it reads a layer if they have more than `max_bytes` as they are stored.
pub fn import(
    source: &impl ContentSource,
    top: Manifest,
    max_bytes: u64,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Imported, Error> {
    let Manifest { config, layers, manifests: _ } = resolve_manifest(source, top)?;
    let config = config.ok_or(ImportError::UnknownManifest)?;
    if !documents::is_configuration(&config.media_type) {
        return Err(ImportError::UnknownMediaType(config.media_type).into());
    }
    if let Some(layer) = layers.iter().find(|layer| !is_layer(&layer.media_type)) {
        return Err(ImportError::UnknownMediaType(layer.media_type.clone()).into());
    }
    let what = "the image's configuration";
    let configuration = documents::read(what, source.open_blob(&config.digest)?)?;
    verify(&config.digest, what, &configuration)?;

    let layer_bytes = layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
    let budget = Budget::new(source.packed_bytes(layer_bytes));
    if layer_bytes > Budget::MAX_BYTES {
        return Err(Limit::Bytes.into());
    } else if layer_bytes > max_bytes {
        return Err(Limit::Download(max_bytes).into());
    }
    let plan = ImagePlan::new(&configuration, layers.len())?;
    let layers = Vec::from_iter(layers.into_iter().map(|layer| (layer.digest, layer.size)));
    // It creates the folder.
    let output = blobs.new_file()?;
    let read: LayerReader = Box::new(|streams| {
        let described = streams.zip(&layers).map(|(stream, (digest, size))| {
            Ok(Layer { stream: stream?, size: *size, digest: Some(digest.clone()) })
        });
        plan.apply(described, budget, output, blobs, progress)
    });
    source.read_layers(&layers, blobs, read)
}

fn resolve_manifest(source: &impl ContentSource, mut manifest: Manifest) -> Result<Manifest, Error> {
    let mut indexes = 0;
    while let Some(entries) = &manifest.manifests {
        indexes += 1;
        if indexes > MAX_INDEXES {
            return Err(ImportError::NestedTooDeep.into());
        }
        let digest = &choose(entries)?.digest;
        let bytes = documents::read("the manifest", source.open_manifest(digest)?)?;
        verify(digest, "the manifest", &bytes)?;
        manifest = documents::parse("the manifest", &bytes)?;
    }
    Ok(manifest)
}

/// Prefers the entry for our platform that asks least of the CPU, and then one that names no platform.
fn choose(entries: &[Descriptor]) -> Result<&Descriptor, ImportError> {
    let images = || entries.iter().filter(|entry| !entry.is_attachment());
    let platforms = || images().filter_map(|entry| Some((entry, entry.platform.as_ref()?)));
    let ours = platforms()
        .filter(|(_, platform)| platform.is_supported())
        .min_by_key(|(_, platform)| &platform.variant);
    let chosen = ours.map(|(entry, _)| entry).or_else(|| images().find(|entry| entry.platform.is_none()));
    chosen.ok_or_else(|| {
        ImportError::WrongPlatform(platforms().map(|(_, platform)| platform.to_string()).collect())
    })
}

fn is_layer(media_type: &str) -> bool {
    ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."]
        .iter()
        .any(|start| media_type.starts_with(start))
        && !media_type.ends_with("+encrypted")
}
