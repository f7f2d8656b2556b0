//! Turns what a monitor sends of its guest into layers.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use thawbox_chain::{Chain, LayerWriter, StoredLayer};
use thawbox_protocol::monitor::{Answer, Command, Space};
use thawbox_protocol::mux::WINDOW;
use thawbox_protocol::{lock, message};
use thawbox_snapshot::{BLOCK_PAGES, Manifest, PAGE, Page, VmSize};
use thawbox_store::{Blob, Blobs, Durability};
use tokio::sync::oneshot;

use crate::control::TimedChannel;
use crate::snapshot::SnapshotKind;
use crate::{Error, Monitor, Origin, Snapshot};

/// A longer chain is merged, since each layer costs a descriptor and a little time.
pub const MAX_LAYERS: usize = 64;
/// The most that a monitor copies so that its guest can run again, which is 512 MiB.
const BUFFER_PAGES: u64 = 256 * BLOCK_PAGES;

/// What a save is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveKind {
    /// It is durable. The guest runs again as soon as its changes have been copied.
    Snapshot,
    /// The same, but with no sync. A later save that builds on it makes up for that.
    Fork,
    /// As `Snapshot`, and layers that it has mostly replaced are merged.
    Checkpoint,
    /// The same, but the guest waits for [`Monitor::resume`].
    Pause,
    /// As `Snapshot`, without the memory. The guest must have written its dirty data to the disk.
    Disk,
    /// As `Pause`, without the memory.
    DiskPause,
}

impl SaveKind {
    /// Whether the guest waits for [`Monitor::resume`] afterwards.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::Pause | Self::DiskPause)
    }

    /// Whether the memory and the devices' state are saved.
    pub fn has_memory(self) -> bool {
        !matches!(self, Self::Disk | Self::DiskPause)
    }
}

/// One save of a VM.
pub(crate) struct Save {
    pub blobs: Blobs,
    pub kind: SaveKind,
    pub has_memory_limit: bool,
    pub captured: Option<oneshot::Sender<()>>,
    pub bytes_copied: Arc<AtomicU64>,
}

/// The new layers of memory and disk, or why they cannot be written.
struct Writers(Result<[LayerWriter; 2], Error>);

/// Gives `blobs` a verified copy of each file of `parent`. A save does so too, but its caller waits for that.
pub(crate) fn adopt_parent(parent: &Snapshot, blobs: &Blobs) -> Result<(), Error> {
    blobs.adopt(&parent.image, Blob::check_content)?;
    thawbox_store::in_parallel(&[&parent.memory[..], &parent.disk].concat(), |layer| layer.adopt(blobs))?;
    Ok(())
}

impl Save {
    /// Saves a child of `parent`, which then takes its place, even if the caller has stopped waiting.
    pub async fn run(mut self, monitor: &Monitor, parent: Arc<Mutex<Snapshot>>) -> Result<Snapshot, Error> {
        let mux = monitor.mux.clone();
        let exchange = move |control: &TimedChannel| {
            let current = lock(&parent).clone();
            // After a broken save, nothing more that this monitor sends could be understood.
            let saved = self.save_child(control, &current).inspect_err(|_| mux.close())?;
            Ok(saved.inspect(|child| *lock(&parent) = child.clone()))
        };
        monitor.with_stop_reason(monitor.control.run_blocking(exchange).await?).await?
    }

    /// The outer error is the channel's. After the inner one, the guest is unharmed.
    fn save_child(
        &mut self,
        mut control: &TimedChannel,
        parent: &Snapshot,
    ) -> io::Result<Result<Snapshot, Error>> {
        let resumes = !self.kind.is_pause();
        let with_memory = self.kind.has_memory();
        let buffer_pages = if resumes && !self.has_memory_limit { BUFFER_PAGES } else { BLOCK_PAGES };
        message::send(&mut control, &Command::Save { resumes, buffer_pages, with_memory })?;
        let size = parent.manifest.size;
        let writer = |bytes| LayerWriter::new(&self.blobs, bytes, self.durability());
        let writers = writer(size.memory).and_then(|memory| Ok([memory, writer(size.disk)?]));
        let mut writers = Writers(writers.map_err(Error::from));
        let vm_state = self.receive_changes(control, size, &mut writers)?;
        let child = writers.0.and_then(|writers| self.finish(parent, writers, vm_state));
        if child.is_ok() {
            message::send(&mut control, &Command::CommitSave { with_memory })?;
        }
        Ok(child)
    }

    /// Reads a save to its end, even if `writers` fails, and returns the VM's state.
    fn receive_changes(
        &mut self,
        control: &TimedChannel,
        size: VmSize,
        writers: &mut Writers,
    ) -> io::Result<Vec<u8>> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "the monitor sent a malformed save");
        let mut input = BufReader::with_capacity(WINDOW, control);
        let mut pages_left = (size.memory + size.disk) / PAGE as u64;
        let mut vm_state = None;
        loop {
            let answer = message::receive(&mut input)?;
            if let Answer::Pages(_, pages) | Answer::Zeros(_, pages) = &answer {
                let count = pages.end.checked_sub(pages.start).filter(|count| *count > 0);
                pages_left = count.and_then(|count| pages_left.checked_sub(count)).ok_or_else(malformed)?;
            }
            match answer {
                Answer::Pages(space, pages) => {
                    self.bytes_copied.fetch_add((pages.end - pages.start) * PAGE as u64, Ordering::Relaxed);
                    writers.receive_pages(space, pages, &mut input)?;
                }
                Answer::Zeros(space, pages) => writers.write(space, |writer| writer.discard(pages)),
                Answer::State(state) if vm_state.is_none() => {
                    vm_state = Some(state.into_vec());
                    self.captured = None;
                }
                Answer::Done => return vm_state.ok_or_else(malformed),
                _ => return Err(malformed()),
            }
        }
    }

    fn finish(
        &self,
        parent: &Snapshot,
        [memory, disk]: [LayerWriter; 2],
        vm_state: Vec<u8>,
    ) -> Result<Snapshot, Error> {
        let size = parent.manifest.size;
        let mut origin = parent.origin;
        let Origin { memory: shared_memory, disk: shared_disk } = &mut origin;
        let is_synced = parent.kind != SnapshotKind::Fork;
        // Memory and disk each wait for several syncs, so they are finished in parallel.
        let (memory, rest) = thread::scope(|scope| {
            let rest = scope.spawn(|| {
                let image = Arc::new(self.blobs.adopt(&parent.image, Blob::check_content)?);
                Ok::<_, Error>((image, self.extend(&parent.disk, is_synced, disk, size.disk, shared_disk)?))
            });
            let extend_memory = || {
                if !self.kind.has_memory() {
                    return Ok(parent.memory.clone());
                }
                self.extend(&parent.memory, is_synced, memory, size.memory, shared_memory)
            };
            (extend_memory(), rest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let memory = memory?;
        let (image, disk) = rest?;
        let manifest = Manifest {
            memory: memory.iter().map(StoredLayer::digest).collect(),
            disk: disk.iter().map(StoredLayer::digest).collect(),
            vm_state: if self.kind.has_memory() { vm_state } else { Vec::new() },
            ..parent.manifest.clone()
        };
        let new = manifest.files().filter(|digest| !parent.manifest.files().any(|old| old == *digest));
        let added_bytes =
            new.filter_map(|digest| self.blobs.path(digest).metadata().ok()).map(|file| file.len()).sum();
        let has_unsynced = self.kind == SaveKind::Fork || (!is_synced && !self.kind.has_memory());
        let kind = if has_unsynced { SnapshotKind::Fork } else { SnapshotKind::Stored };
        Ok(Snapshot { manifest, added_bytes, origin, kind, image, memory, disk })
    }

    /// The parent's `layers` and a new one, all of them in the store. The first `shared` are its origin's, which
    /// is lowered if they are merged. The others may not have been synced.
    fn extend(
        &self,
        layers: &[StoredLayer],
        is_synced: bool,
        top: LayerWriter,
        bytes: u64,
        shared: &mut usize,
    ) -> Result<Vec<StoredLayer>, Error> {
        let mut chain = layers.iter().map(|layer| layer.adopt(&self.blobs)).collect::<Result<Vec<_>, _>>()?;
        if !is_synced && self.durability() == Durability::Synced {
            for layer in &chain[*shared..] {
                if let StoredLayer::Whole(blob) = layer {
                    blob.sync()?;
                }
            }
        }
        let whole = |blob: Blob| StoredLayer::Whole(blob.into());
        chain.extend(top.finish()?.map(whole));
        let is_too_long = chain.len() > MAX_LAYERS;
        if !is_too_long && !self.kind.is_pause() && self.kind != SaveKind::Checkpoint {
            return Ok(chain);
        }
        let indexed = Chain::open(&chain, bytes)?;
        // A merge would have to download the layers that have not arrived.
        let first_local = chain.iter().rposition(StoredLayer::is_partial).map_or(0, |last| last + 1);
        let own = first_local.max(*shared);
        // If the layers below leave little room, the next merge would come too soon.
        let forced = [own, *shared].into_iter().find(|start| *start <= MAX_LAYERS / 2).unwrap_or(0);
        let worthwhile = || indexed.merge_start(own).filter(|start| *start >= first_local);
        if let Some(start) = is_too_long.then_some(forced).or_else(worthwhile) {
            match indexed.merge(start, &self.blobs, self.durability()) {
                Ok(merged) => {
                    chain.splice(start.., merged.map(whole));
                    *shared = start.min(*shared);
                }
                Err(error) if is_too_long || error.is_bad_snapshot() => return Err(error.into()),
                Err(error) => tracing::warn!(%error, "the layers stay unmerged until the next pause"),
            }
        }
        Ok(chain)
    }

    fn durability(&self) -> Durability {
        if self.kind == SaveKind::Fork { Durability::Unsynced } else { Durability::Synced }
    }
}

impl Writers {
    fn write(
        &mut self,
        space: Space,
        step: impl FnOnce(&mut LayerWriter) -> Result<(), thawbox_snapshot::Error>,
    ) {
        if let Ok(writers) = &mut self.0
            && let Err(error) = step(&mut writers[space as usize])
        {
            self.0 = Err(error.into());
        }
    }

    fn receive_pages(
        &mut self,
        space: Space,
        pages: Range<u64>,
        input: &mut BufReader<impl Read>,
    ) -> io::Result<()> {
        let mut split: Page = [0; PAGE];
        for number in pages {
            if let Some(page) = input.fill_buf()?.first_chunk() {
                self.write(space, |writer| writer.change(number, page));
                input.consume(PAGE);
            } else {
                input.read_exact(&mut split)?;
                self.write(space, |writer| writer.change(number, &split));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use thawbox_snapshot::LayerStack;

    use super::*;

    #[test]
    fn checkpoints_that_replace_each_other_do_not_pile_up() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(folder.path().into());
        let save = Save {
            blobs: blobs.clone(),
            kind: SaveKind::Checkpoint,
            has_memory_limit: false,
            captured: None,
            bytes_copied: Arc::default(),
        };
        let bytes = 16 * BLOCK_PAGES * PAGE as u64;
        let mut chain = Vec::new();
        for generation in 1..=8 {
            let mut top = LayerWriter::new(&blobs, bytes, Durability::Unsynced).unwrap();
            (0..8 * BLOCK_PAGES).for_each(|number| top.change(number, &[generation; PAGE]).unwrap());
            chain = save.extend(&chain, true, top, bytes, &mut 0).unwrap();
            assert!(chain.len() <= 2, "{generation}");
        }
    }

    #[test]
    fn a_long_chain_is_merged_above_its_origin_and_reads_the_same() {
        const PAGES: u64 = 2 * MAX_LAYERS as u64;
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(folder.path().into());
        let save = Save {
            blobs: blobs.clone(),
            kind: SaveKind::Fork,
            has_memory_limit: false,
            captured: None,
            bytes_copied: Arc::default(),
        };
        let bytes = PAGES * PAGE as u64;
        let mut chain = Vec::new();
        // Each generation discards one page that an earlier one wrote, and writes one of its own.
        for generation in 1..=MAX_LAYERS as u64 + 2 {
            let mut top = LayerWriter::new(&blobs, bytes, Durability::Unsynced).unwrap();
            top.discard(generation / 2..generation / 2 + 1).unwrap();
            top.change(generation, &[generation as u8; PAGE]).unwrap();
            chain = save.extend(&chain, false, top, bytes, &mut chain.len().min(3)).unwrap();
        }
        assert_eq!(chain.len(), 3 + 2);
        let mut stack =
            LayerStack::open(&Vec::from_iter(chain.iter().map(|layer| blobs.path(&layer.digest())))).unwrap();
        for number in 0..PAGES {
            let mut page = [0; PAGE];
            stack.read(number, &mut page).unwrap();
            assert_eq!(
                page,
                [if (34..=66).contains(&number) { number as u8 } else { 0 }; PAGE],
                "page {number}"
            );
        }
    }
}
