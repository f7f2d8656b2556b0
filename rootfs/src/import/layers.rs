//! Verifies an image's layers and applies them in order.

use std::io::Read;

use thawbox_store::{AtomicFile, Blobs, Progress};

use super::builder::ImageBuilder;
use super::documents::{self, Configuration};
use super::verify::VerifyingReader;
use super::{ImageConfig, ImportError, Imported, compression};
use crate::archive::TarKind;
use crate::budget::{Budget, Limit, MAX_LAYERS};
use crate::oci::OciDigest;
use crate::{Error, Problem};

/// A layer as it is stored, compressed or not.
pub struct Layer<'a> {
    pub stream: Box<dyn Read + 'a>,
    pub size: u64,
    /// `docker save` states only the digest of the uncompressed layer.
    pub digest: Option<OciDigest>,
}

/// What an image's configuration says, once that is known to suit its layers.
pub struct ImagePlan {
    settings: ImageConfig,
    diff_ids: Vec<OciDigest>,
}

impl ImagePlan {
    /// For an image of `count` layers.
    pub fn new(configuration: &[u8], count: usize) -> Result<Self, Error> {
        let Configuration { platform, config, rootfs } =
            documents::parse("the image's configuration", configuration)?;
        if !platform.is_supported() {
            return Err(ImportError::WrongPlatform(vec![platform.to_string()]).into());
        } else if count > MAX_LAYERS {
            return Err(ImportError::TooManyLayers(count).into());
        } else if count != rootfs.diff_ids.len() {
            return Err(ImportError::LayerCount { layers: count, listed: rootfs.diff_ids.len() }.into());
        }
        Ok(Self { settings: config.into(), diff_ids: rootfs.diff_ids })
    }

    /// Applies `layers` to `output`, lowest first. Each is taken only when the one before it has been read.
    pub fn apply<'a>(
        self,
        layers: impl Iterator<Item = Result<Layer<'a>, Error>>,
        budget: Budget,
        output: AtomicFile,
        blobs: &Blobs,
        progress: Progress,
    ) -> Result<Imported, Error> {
        let Self { settings, diff_ids } = self;
        let mut builder = ImageBuilder::new(&output, budget);
        for (index, (layer, diff_id)) in layers.zip(&diff_ids).enumerate() {
            apply(
                layer?,
                diff_id,
                &format!("layer {} of {}", index + 1, diff_ids.len()),
                &mut builder,
                progress,
            )?;
        }
        if let Some(path) = &settings.workdir {
            let made = builder.tree.make_folder(path.as_bytes());
            made.map_err(|problem| Error::Member { path: path.clone(), problem })?;
            builder.budget.check_tree(&builder.tree)?;
        }
        progress("writing the image");
        Ok(Imported { image: blobs.add(builder.finish(blobs)?.unwrap_or(output))?, settings })
    }
}

fn apply(
    layer: Layer,
    diff_id: &OciDigest,
    name: &str,
    builder: &mut ImageBuilder,
    progress: Progress,
) -> Result<(), Error> {
    let Layer { stream, size, digest } = layer;
    if size > Budget::MAX_BYTES {
        return Err(Limit::Bytes.into());
    }
    progress(&format!("unpacking {name}, {:.1} MB", size as f64 / 1e6));
    let mut stored = VerifyingReader::new(stream, name.to_owned(), digest.as_ref(), Some(size));
    let unpacked = compression::decode(&mut stored).and_then(|tar| {
        let mut tar = VerifyingReader::new(tar, format!("the content of {name}"), Some(diff_id), None);
        builder.unpack(&mut tar, TarKind::Layer)?;
        Ok(tar.finish())
    });
    // A damaged or truncated download shows first as a bad archive, so report its digest or size if that is wrong.
    if matches!(unpacked, Ok(_) | Err(Error::Archive(_) | Error::Member { problem: Problem::CutShort, .. })) {
        stored.finish()?;
    }
    Ok(unpacked??)
}
