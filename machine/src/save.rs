//! Turns what a paused monitor sends into layers.

use std::io::{self, BufReader, Read};
use std::sync::Arc;
use std::thread;

use thawbox_protocol::link::Channel;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::monitor::{Answer, Command, Space};
use thawbox_snapshot::{Layer, LayerWriter, Manifest, PAGE, Shape, Stack};
use thawbox_store::{Blob, Blobs};

use crate::{Error, MemoryLayer, Monitor, Snapshot, unblock};

/// A longer chain is merged into one layer, since each layer costs a descriptor and a little time.
pub const MAX_LAYERS: usize = 64;

/// What a guest does once it has been saved, or has failed to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum After {
    /// It runs again, as soon as its pages have been sent.
    Resume,
    /// It waits for [`Monitor::resume`].
    Stay,
}

pub(crate) async fn save(
    monitor: &Monitor,
    parent: &Snapshot,
    blobs: &Blobs,
    after: After,
) -> Result<Snapshot, Error> {
    let (control, parent, blobs) = (monitor.control().await, parent.clone(), blobs.clone());
    match unblock(move || save_child(&control, &parent, &blobs, after)).await {
        Ok(saved) => saved,
        Err(broken) => {
            // Nothing more that this monitor says could be understood.
            monitor.kill();
            monitor.explain(Err(broken)).await
        }
    }
}

/// The outer error is the channel's. After the inner one, the guest is unharmed.
fn save_child(
    mut control: &Channel,
    parent: &Snapshot,
    blobs: &Blobs,
    after: After,
) -> io::Result<Result<Snapshot, Error>> {
    for command in
        [Command::Pause, Command::Save].into_iter().chain((after == After::Resume).then_some(Command::Resume))
    {
        message::send(&mut control, &command)?;
    }
    let mut writers = Writers::new(blobs, parent.manifest.shape);
    let machine = receive_changes(control, parent.manifest.shape, &mut writers)?;
    let child = writers.and_then(|writers| writers.finish(parent, machine, blobs));
    if child.is_ok() {
        message::send(&mut control, &Command::Keep)?;
    }
    Ok(child)
}

/// Reads a save to its end, even if `writers` fails, and returns the machine's state.
fn receive_changes(
    control: &Channel,
    shape: Shape,
    writers: &mut Result<Writers, Error>,
) -> io::Result<Vec<u8>> {
    let nonsense = || io::Error::new(io::ErrorKind::InvalidData, "the monitor sent a malformed save");
    let mut input = BufReader::with_capacity(2 * CHUNK, control);
    let mut page = [0; PAGE];
    let mut allowance = (shape.memory + shape.disk) / PAGE as u64;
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
            allowance = count.and_then(|count| allowance.checked_sub(count)).ok_or_else(nonsense)?;
        }
        match answer {
            Answer::Pages(space, pages) => {
                for number in pages {
                    input.read_exact(&mut page)?;
                    write(space, &|writer| writer.change(number, &page));
                }
            }
            Answer::Zeros(space, pages) => write(space, &|writer| writer.discard(pages.clone())),
            Answer::State(state) => return Ok(state.into_vec()),
            _ => return Err(nonsense()),
        }
    }
}

struct Writers {
    memory: LayerWriter,
    disk: LayerWriter,
}

impl Writers {
    fn new(blobs: &Blobs, shape: Shape) -> Result<Self, Error> {
        Ok(Self {
            memory: LayerWriter::new(blobs, shape.memory)?,
            disk: LayerWriter::new(blobs, shape.disk)?,
        })
    }

    fn finish(self, parent: &Snapshot, machine: Vec<u8>, blobs: &Blobs) -> Result<Snapshot, Error> {
        let shape = parent.manifest.shape;
        // Each waits for the disk several times, so they wait together.
        let (memory, rest) = thread::scope(|scope| {
            let rest = scope.spawn(|| {
                blobs.adopt(&parent.image)?;
                let image = Arc::new(blobs.open(&parent.image.digest)?);
                Ok::<_, Error>((image, extend(&parent.disk, self.disk, shape.disk, blobs)?))
            });
            let below = parent.memory.iter().map(|layer| layer.whole(blobs)).collect::<Result<Vec<_>, _>>();
            let memory = below.and_then(|below| extend(&below, self.memory, shape.memory, blobs));
            (memory, rest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (memory, (image, disk)) = (memory?, rest?);
        let digests = |layers: &[Arc<Blob>]| layers.iter().map(|layer| layer.digest).collect();
        let manifest =
            Manifest { memory: digests(&memory), disk: digests(&disk), machine, ..parent.manifest.clone() };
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
        blobs.adopt(layer)?;
        chain.push(Arc::new(Layer::open_checked(blobs, &layer.digest)?));
    }
    chain.extend(top.finish()?.map(Arc::new));
    if chain.len() <= MAX_LAYERS {
        return Ok(chain);
    }
    let mut stack = Stack::open(&chain.iter().map(|layer| &layer.path).collect::<Vec<_>>())?;
    let (mut merged, mut page) = (LayerWriter::new(blobs, bytes)?, [0; PAGE]);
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
        let (blobs, bytes) = (Blobs::new(folder.path().into()), PAGES * PAGE as u64);
        let mut chain = Vec::new();
        // Each generation discards one page that an earlier one wrote, and writes one of its own.
        for generation in 1..=MAX_LAYERS as u64 + 2 {
            let mut top = LayerWriter::new(&blobs, bytes).unwrap();
            top.discard(generation / 2..generation / 2 + 1).unwrap();
            top.change(generation, &[generation as u8; PAGE]).unwrap();
            chain = extend(&chain, top, bytes, &blobs).unwrap();
        }
        assert_eq!(chain.len(), 2);
        let mut stack = Stack::open(&[&chain[0].path, &chain[1].path]).unwrap();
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
