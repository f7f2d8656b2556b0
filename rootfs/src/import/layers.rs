//! Verifies an image's layers and lays them over each other.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use thawbox_store::{Blobs, Progress};

use super::assembly::Assembly;
use super::checksum::Checked;
use super::documents::{self, Configuration};
use super::{Checksum, ImportError, Imported, Settings, compression};
use crate::archive::Kind;
use crate::budget::{Budget, Limit};
use crate::{Error, Problem};

pub const MAX_LAYERS: usize = 256;
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// A layer as it is stored, compressed or not.
pub struct Layer<'a> {
    pub stream: Box<dyn Read + 'a>,
    pub size: u64,
    /// `docker save` states only the digest of the uncompressed layer.
    pub digest: Option<Checksum>,
}

/// Takes each of `layers`, lowest first, only when it has done with the one before.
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
    if !platform.is_ours() {
        return Err(ImportError::WrongPlatform(vec![platform.to_string()]).into());
    } else if count > MAX_LAYERS {
        return Err(ImportError::TooManyLayers(count).into());
    } else if count != rootfs.diff_ids.len() {
        return Err(ImportError::LayerCount { layers: count, listed: rootfs.diff_ids.len() }.into());
    }

    let draft = blobs.draft()?;
    let mut assembly = Assembly::new(&draft, budget);
    for (index, (layer, diff_id)) in layers.zip(&rootfs.diff_ids).enumerate() {
        apply(layer?, diff_id, &format!("layer {} of {count}", index + 1), &mut assembly, progress)?;
    }
    let settings = Settings::from(config);
    if let Some(path) = &settings.workdir {
        let made = assembly.tree.make_folder(path.as_bytes());
        made.map_err(|problem| Error::Member { path: path.clone(), problem })?;
        assembly.budget.check_tree(&assembly.tree)?;
    }
    progress("writing the image");
    Ok(Imported { image: blobs.add(assembly.finish(blobs)?.unwrap_or(draft))?, settings })
}

fn apply(
    layer: Layer,
    diff_id: &Checksum,
    name: &str,
    assembly: &mut Assembly,
    progress: Progress,
) -> Result<(), Error> {
    let Layer { stream, size, digest } = layer;
    if size > Budget::MAX_BYTES {
        return Err(Limit::Bytes.into());
    }
    let label = format!("{name}, {:.1} MB", size as f64 / 1e6);
    progress(&label);
    let stream = Reporting { stream, label, size, got: 0, reported: Instant::now(), progress };
    let mut stored = Checked::new(stream, name.to_owned(), digest.as_ref(), Some(size));
    let unpacked = compression::decode(&mut stored).and_then(|tar| {
        let mut tar = Checked::new(tar, format!("the content of {name}"), Some(diff_id), None);
        assembly.unpack(&mut tar, Kind::Layer)?;
        Ok(tar.finish())
    });
    // A damaged or cut download shows first as a bad archive, so its own check has the first word.
    if matches!(unpacked, Ok(_) | Err(Error::Archive(_) | Error::Member { problem: Problem::CutShort, .. })) {
        stored.finish()?;
    }
    Ok(unpacked??)
}

/// Says now and then how far a slow layer has come.
struct Reporting<'a, R> {
    stream: R,
    label: String,
    size: u64,
    got: u64,
    reported: Instant,
    progress: Progress<'a>,
}

impl<R: Read> Read for Reporting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.got += count as u64;
        if self.reported.elapsed() >= REPORT_INTERVAL {
            self.reported = Instant::now();
            (self.progress)(&format!("{}: {}%", self.label, self.got * 100 / self.size.max(1)));
        }
        Ok(count)
    }
}
