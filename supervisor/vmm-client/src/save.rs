//! Turns what a paused monitor sends into layers.

use std::io::{self, BufReader, Read};
use std::sync::{Arc, Mutex};
use std::thread;

use thawbox_protocol::lock;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::monitor::{Answer, Command, Space};

use thawbox_snapshot::{Layer, LayerStack, LayerWriter, Manifest, PAGE, VmSize};
use thawbox_store::{Blob, Blobs, in_parallel};

use crate::control::TimedChannel;
use crate::{Error, MemoryLayer, Monitor, Snapshot};

/// A longer chain is merged into one layer, since each layer costs a descriptor and a little time.
pub const MAX_LAYERS: usize = 64;

/// What a guest does once it has been saved, or has failed to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterSave {
    /// It runs again, as soon as its pages have been sent.
    Resume,
    /// It waits for [`Monitor::resume`].
    StayPaused,
}

/// Gives `blobs` a verified copy of each file of `parent`. A save does so too, but with its guest frozen.
pub(crate) fn adopt_parent(parent: &Snapshot, blobs: &Blobs) -> Result<(), Error> {
    let memory = parent.memory.iter().map(|layer| layer.whole(blobs)).collect::<Result<Vec<_>, _>>()?;
    blobs.adopt(&parent.image, Blob::check_content)?;
    in_parallel(&[&memory[..], &parent.disk].concat(), |layer| blobs.adopt(layer, Layer::verify))?;
    Ok(())
}

/// Saves a child of `parent`, which then takes its place, even if the caller has stopped waiting.
pub(crate) async fn save(
    monitor: &Monitor,
    parent: Arc<Mutex<Snapshot>>,
    blobs: Blobs,
    after: AfterSave,
) -> Result<Snapshot, Error> {
    let mux = monitor.mux.clone();
    let exchange = move |control: &TimedChannel| {
        let current = lock(&parent).clone();
        // After a broken save, nothing more that this monitor sends could be understood.
        let saved = save_child(control, &current, &blobs, after).inspect_err(|_| mux.close())?;
        Ok(saved.inspect(|child| *lock(&parent) = child.clone()))
    };
    monitor.with_stop_reason(monitor.control.run_blocking(exchange).await?).await?
}

/// The outer error is the channel's. After the inner one, the guest is unharmed.
fn save_child(
    mut control: &TimedChannel,
    parent: &Snapshot,
    blobs: &Blobs,
    after: AfterSave,
) -> io::Result<Result<Snapshot, Error>> {
    message::send(&mut control, &Command::Pause)?;
    message::send(&mut control, &Command::Save)?;
    if after == AfterSave::Resume {
        message::send(&mut control, &Command::Resume)?;
    }
    let mut writers = Writers::new(blobs, parent.manifest.size);
    let vm_state = receive_changes(control, parent.manifest.size, &mut writers)?;
    let child = writers.and_then(|writers| writers.finish(parent, vm_state, blobs));
    if child.is_ok() {
        message::send(&mut control, &Command::CommitSave)?;
    }
    Ok(child)
}

/// Reads a save to its end, even if `writers` fails, and returns the VM's state.
fn receive_changes(
    control: &TimedChannel,
    size: VmSize,
    writers: &mut Result<Writers, Error>,
) -> io::Result<Vec<u8>> {
    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "the monitor sent a malformed save");
    let mut input = BufReader::with_capacity(2 * CHUNK, control);
    let mut page = [0; PAGE];
    let mut pages_left = (size.memory + size.disk) / PAGE as u64;
    let mut write = |space, step: &dyn Fn(&mut LayerWriter) -> Result<(), thawbox_snapshot::Error>| {
        if let Ok(open) = writers
            && let Err(error) = step(if space == Space::Memory { &mut open.memory } else { &mut open.disk })
        {
            *writers = Err(error.into());
        }
    };
    loop {
        let answer = message::receive(&mut input)?;
        if let Answer::Pages(_, pages) | Answer::Zeros(_, pages) = &answer {
            let count = pages.end.checked_sub(pages.start).filter(|count| *count > 0);
            pages_left = count.and_then(|count| pages_left.checked_sub(count)).ok_or_else(malformed)?;
        }
        match answer {
            Answer::Pages(space, pages) => {
                for number in pages {
                    input.read_exact(&mut page)?;
                    write(space, &|writer| writer.change(number, &page));
                }
            }
            Answer::Zeros(space, pages) => write(space, &|writer| writer.discard(pages.clone())),
            Answer::State(vm_state) => return Ok(vm_state.into_vec()),
            _ => return Err(malformed()),
        }
    }
}

struct Writers {
    memory: LayerWriter,
    disk: LayerWriter,
}

impl Writers {
    fn new(blobs: &Blobs, size: VmSize) -> Result<Self, Error> {
        Ok(Self { memory: LayerWriter::new(blobs, size.memory)?, disk: LayerWriter::new(blobs, size.disk)? })
    }

    fn finish(self, parent: &Snapshot, vm_state: Vec<u8>, blobs: &Blobs) -> Result<Snapshot, Error> {
        let size = parent.manifest.size;
        // Memory and disk each wait for several syncs, so they are finished in parallel.
        let (memory, rest) = thread::scope(|scope| {
            let rest = scope.spawn(|| {
                let image = Arc::new(blobs.adopt(&parent.image, Blob::check_content)?);
                Ok::<_, Error>((image, extend(&parent.disk, self.disk, size.disk, blobs)?))
            });
            let below = parent.memory.iter().map(|layer| layer.whole(blobs)).collect::<Result<Vec<_>, _>>();
            let memory = below.and_then(|below| extend(&below, self.memory, size.memory, blobs));
            (memory, rest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let memory = memory?;
        let (image, disk) = rest?;
        let digests = |layers: &[Arc<Blob>]| layers.iter().map(|layer| layer.digest).collect();
        let manifest =
            Manifest { memory: digests(&memory), disk: digests(&disk), vm_state, ..parent.manifest.clone() };
        let is_new = |layer: &&Arc<Blob>| !parent.manifest.files().any(|digest| *digest == layer.digest);
        let sizes = memory.iter().chain(&disk).filter(is_new).filter_map(|layer| layer.file.metadata().ok());
        let added_bytes = sizes.map(|file| file.len()).sum();
        let memory = memory.into_iter().map(MemoryLayer::Whole).collect();
        Ok(Snapshot { manifest, added_bytes, image, memory, disk })
    }
}

/// The parent's layers and a new one, all of them in `blobs`.
fn extend(
    layers: &[Arc<Blob>],
    top: LayerWriter,
    bytes: u64,
    blobs: &Blobs,
) -> Result<Vec<Arc<Blob>>, Error> {
    let mut chain = Vec::new();
    for layer in layers {
        chain.push(Arc::new(blobs.adopt(layer, Layer::verify)?));
    }
    chain.extend(top.finish()?.map(Arc::new));
    if chain.len() <= MAX_LAYERS {
        return Ok(chain);
    }
    let mut stack = LayerStack::open(&chain.iter().map(|layer| &layer.path).collect::<Vec<_>>())?;
    let mut merged = LayerWriter::new(blobs, bytes)?;
    let mut page = [0; PAGE];
    for number in stack.stored()?.runs().flatten() {
        stack.read(number, &mut page)?;
        merged.change(number, &page)?;
    }
    Ok(merged.finish()?.into_iter().map(Arc::new).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_chain_is_merged_and_reads_the_same() {
        const PAGES: u64 = 2 * MAX_LAYERS as u64;
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(folder.path().into());
        let bytes = PAGES * PAGE as u64;
        let mut chain = Vec::new();
        // Each generation discards one page that an earlier one wrote, and writes one of its own.
        for generation in 1..=MAX_LAYERS as u64 + 2 {
            let mut top = LayerWriter::new(&blobs, bytes).unwrap();
            top.discard(generation / 2..generation / 2 + 1).unwrap();
            top.change(generation, &[generation as u8; PAGE]).unwrap();
            chain = extend(&chain, top, bytes, &blobs).unwrap();
        }
        assert_eq!(chain.len(), 2);
        let mut stack = LayerStack::open(&[&chain[0].path, &chain[1].path]).unwrap();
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
