//! Downloads several layers at once into unnamed files, while they are read in order.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use thawbox_protocol::lock;
use thawbox_store::{IoContext, ProgressBar};

use super::Repository;
use crate::Error;
use crate::oci::OciDigest;

/// As many as Docker's.
const PARALLEL_LAYERS: usize = 3;
const CHUNK_BYTES: usize = 256 << 10;

type Layers<'a> = &'a mut dyn ExactSizeIterator<Item = Box<dyn Read>>;

/// One layer on its way. Its file is gone once it has been both downloaded and read.
#[derive(Default)]
struct Download {
    state: Mutex<DownloadState>,
    changed: Condvar,
}

#[derive(Default)]
struct DownloadState {
    file: Option<Arc<File>>,
    bytes: u64,
    /// How it has ended, if it has.
    end: Option<io::Result<()>>,
}

struct DownloadReader {
    download: Arc<Download>,
    offset: u64,
}

/// Has `read` read the `layers`, which are digests and sizes, as they arrive in `folder`. They are not verified yet.
pub fn prefetch<T>(
    repository: &Repository,
    layers: &[(OciDigest, u64)],
    folder: &Path,
    read: impl FnOnce(Layers) -> Result<T, Error>,
) -> Result<T, Error> {
    let downloads = Vec::from_iter(layers.iter().map(|_| Arc::<Download>::default()));
    let queue = Mutex::new(layers.iter().zip(downloads.clone()));
    let total = layers.iter().fold(0, |sum, (_, size)| size.saturating_add(sum));
    let bar = ProgressBar::new("downloading the layers", total, repository.progress);
    let is_over = AtomicBool::new(false);
    let next = || lock(&queue).next().filter(|_| !is_over.load(Ordering::Relaxed));
    let work = || {
        while let Some(((digest, size), download)) = next() {
            // One byte more shows that a layer is too long.
            let open = || Ok(repository.blob(digest).map_err(io::Error::other)?.take(size.saturating_add(1)));
            let end = open().and_then(|source| download.fill(source, folder, &bar, &is_over));
            download.update(|state| state.end = Some(end));
        }
    };
    thread::scope(|scope| {
        for _ in 0..PARALLEL_LAYERS {
            scope.spawn(work);
        }
        let outcome = read(
            &mut downloads.into_iter().map(|download| Box::new(DownloadReader { download, offset: 0 }) as _),
        );
        is_over.store(true, Ordering::Relaxed);
        outcome
    })
}

impl Download {
    fn fill(
        &self,
        mut source: impl Read,
        folder: &Path,
        bar: &ProgressBar,
        is_over: &AtomicBool,
    ) -> io::Result<()> {
        let file = Arc::new(
            tempfile::tempfile_in(folder).io_context("create a file in", folder).map_err(io::Error::other)?,
        );
        self.update(|state| state.file = Some(Arc::clone(&file)));
        let mut buffer = vec![0; CHUNK_BYTES];
        while !is_over.load(Ordering::Relaxed)
            && let count @ 1.. = source.read(&mut buffer)?
        {
            (&*file).write_all(&buffer[..count]).io_context("write to", folder).map_err(io::Error::other)?;
            bar.advance(count as u64);
            self.update(|state| state.bytes += count as u64);
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut DownloadState)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }
}

impl Read for DownloadReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Download { state, changed } = &*self.download;
        let state =
            changed.wait_while(lock(state), |state| state.bytes == self.offset && state.end.is_none());
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let length = (state.bytes - self.offset).min(buffer.len() as u64) as usize;
        let Some(file) = state.file.clone().filter(|_| state.bytes > self.offset) else {
            return state.end.replace(Ok(())).unwrap_or(Ok(())).map(|()| 0);
        };
        drop(state);
        file.read_exact_at(&mut buffer[..length], self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
