//! Verifies an image's layers and applies them in order.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use thawbox_store::{Blobs, Progress};

use super::builder::ImageBuilder;
use super::documents::{self, Configuration};
use super::verify::VerifyingReader;
use super::{ImageConfig, ImportError, Imported, compression};
use crate::archive::TarKind;
use crate::budget::{Budget, Limit, MAX_LAYERS};
use crate::oci::OciDigest;
use crate::{Error, Problem};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// A layer as it is stored, compressed or not.
pub struct Layer<'a> {
    pub stream: Box<dyn Read + 'a>,
    pub size: u64,
    /// `docker save` states only the digest of the uncompressed layer.
    pub digest: Option<OciDigest>,
}

/// Applies `layers`, lowest first. Each is opened only when the one before it has been read.
pub fn import<'a>(
    configuration: &[u8],
    layers: impl ExactSizeIterator<Item = Result<Layer<'a>, Error>>,
    budget: Budget,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Imported, Error> {
    let Configuration { platform, config, rootfs } =
        documents::parse("the image's configuration", configuration)?;
    let count = layers.len();
    if !platform.is_supported() {
        return Err(ImportError::WrongPlatform(vec![platform.to_string()]).into());
    } else if count > MAX_LAYERS {
        return Err(ImportError::TooManyLayers(count).into());
    } else if count != rootfs.diff_ids.len() {
        return Err(ImportError::LayerCount { layers: count, listed: rootfs.diff_ids.len() }.into());
    }

    let output = blobs.new_file()?;
    let mut builder = ImageBuilder::new(&output, budget);
    for (index, (layer, diff_id)) in layers.zip(&rootfs.diff_ids).enumerate() {
        apply(layer?, diff_id, &format!("layer {} of {count}", index + 1), &mut builder, progress)?;
    }
    let settings = ImageConfig::from(config);
    if let Some(path) = &settings.workdir {
        let made = builder.tree.make_folder(path.as_bytes());
        made.map_err(|problem| Error::Member { path: path.clone(), problem })?;
        builder.budget.check_tree(&builder.tree)?;
    }
    progress("writing the image");
    Ok(Imported { image: blobs.add(builder.finish(blobs)?.unwrap_or(output))?, settings })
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
    let label = format!("{name}, {:.1} MB", size as f64 / 1e6);
    progress(&label);
    let stream = ProgressReader { stream, label, size, bytes_read: 0, reported: Instant::now(), progress };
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

/// Reports the progress of a slow layer at intervals.
struct ProgressReader<'a, R> {
    stream: R,
    label: String,
    size: u64,
    bytes_read: u64,
    reported: Instant,
    progress: Progress<'a>,
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.bytes_read += count as u64;
        if self.reported.elapsed() >= REPORT_INTERVAL {
            self.reported = Instant::now();
            (self.progress)(&format!("{}: {}%", self.label, self.bytes_read * 100 / self.size.max(1)));
        }
        Ok(count)
    }
}
