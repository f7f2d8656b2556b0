//! virtio-blk (section 5.2 of the virtio 1.2 specification), over a copy-on-write disk.
//!
//! It offers no flush: the disk only ever outlives the VM in a snapshot, together with the guest's memory.
//!
//! A write that the host has no room for, or a read of what has yet to be downloaded, stays at the head of the queue
//! until it succeeds. The guest runs meanwhile, and a snapshot holds the request as one that is still to be done.

mod bitmap;
mod hold;
mod overlay;
mod scratch;
#[cfg(any(test, fuzzing))]
pub mod tests;

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use hold::HoldReporter;
pub use overlay::Overlay;
use thawbox_protocol::lock;
use thawbox_protocol::monitor::{DiskHold, DiskWait, Usage};
use thawbox_protocol::mux::Mux;
use thawbox_snapshot::{PAGE, Page};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};

use super::virtio::{Device, DeviceInfo, Queue, QueueError};
use crate::arch::layout::PAGE_BYTES;
use crate::error::Error;
use crate::failure::fail;
use crate::log;

const SECTOR_BYTES: u64 = 512;
/// A request has a header and a status besides its segments, and must fit in a queue.
const MAX_SEGMENTS: u32 = 254;
/// The longest read or write. Linux keeps well below it.
const MAX_TRANSFER: usize = 64 << 20;
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
/// Data moves through a buffer of this many pages.
const BATCH_PAGES: usize = 32;

pub struct Block {
    disk: Arc<Mutex<Overlay>>,
    hold: HoldReporter,
}

impl Block {
    pub fn new(disk: Arc<Mutex<Overlay>>, mux: Mux) -> Self {
        Self { disk, hold: HoldReporter::new(mux) }
    }

    /// Carries out requests, until there are no more or one has to be held.
    fn serve_queue(&self, queue: &mut Queue) -> Result<DiskHold, QueueError> {
        while let Some(request) = queue.take()? {
            let mut input = request.reader()?;
            let mut output = request.writer()?;
            let mut status =
                output.split_at(output.available_bytes().checked_sub(1).ok_or(QueueError::Buffers)?)?;
            let code = match execute(&mut lock(&self.disk), &mut input, &mut output) {
                Ok(()) => VIRTIO_BLK_S_OK,
                Err(NotDone::Held(wait)) => {
                    queue.put_back(request);
                    return Ok(Some(wait));
                }
                Err(NotDone::Failed(error)) if error.kind() == io::ErrorKind::Unsupported => {
                    VIRTIO_BLK_S_UNSUPP
                }
                Err(NotDone::Failed(error)) => {
                    log::warn(format_args!("a disk request has failed: {error}"));
                    VIRTIO_BLK_S_IOERR
                }
            };
            status.write_all(&[code as u8]).or(Err(QueueError::Buffers))?;
            queue.complete(request, output.bytes_written() + 1)?;
        }
        Ok(None)
    }

    fn report(&mut self, hold: DiskHold, context: &Context) {
        self.hold.report(hold, context).unwrap_or_else(|error| fail(error));
    }
}

enum NotDone {
    Held(DiskWait),
    Failed(io::Error),
}

impl<E: Into<io::Error>> From<E> for NotDone {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

fn execute(disk: &mut Overlay, input: &mut Reader, output: &mut Writer) -> Result<(), NotDone> {
    let [kind, _reserved] = input.read_obj::<[u32; 2]>()?.map(u32::from_le);
    let sector = u64::from_le(input.read_obj()?);
    let size = disk.pages();
    match kind {
        VIRTIO_BLK_T_IN => {
            in_batches(sector, output.available_bytes(), size, |first, batch| {
                disk.read(first, batch).map_err(NotDone::Held)?;
                Ok(output.write_all(batch.as_flattened())?)
            })?;
            disk.io_bytes[0] += output.bytes_written() as u64;
            Ok(())
        }
        VIRTIO_BLK_T_OUT => {
            let bytes = input.available_bytes();
            in_batches(sector, bytes, size, |first, batch| {
                input.read_exact(batch.as_flattened_mut())?;
                disk.write(first, batch).map_err(NotDone::Held)
            })?;
            disk.io_bytes[1] += bytes as u64;
            Ok(())
        }
        VIRTIO_BLK_T_DISCARD => {
            let sector = u64::from_le(input.read_obj()?);
            let [sectors, flags] = input.read_obj::<[u32; 2]>()?.map(u32::from_le);
            if flags != 0 || sectors > MAX_DISCARD_SECTORS || input.available_bytes() != 0 {
                return Err(io::ErrorKind::Unsupported.into());
            }
            disk.discard(whole_pages(sector, u64::from(sectors) * SECTOR_BYTES, size)?);
            Ok(())
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

fn in_batches(
    sector: u64,
    bytes: usize,
    disk_pages: u64,
    mut transfer: impl FnMut(u64, &mut [Page]) -> Result<(), NotDone>,
) -> Result<(), NotDone> {
    if bytes > MAX_TRANSFER {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let pages = whole_pages(sector, bytes as u64, disk_pages)?;
    let mut buffer = vec![[0; PAGE]; BATCH_PAGES.min(bytes / PAGE)];
    pages.clone().step_by(BATCH_PAGES).try_for_each(|first| {
        buffer.truncate((pages.end - first) as usize);
        transfer(first, &mut buffer)
    })
}

/// The pages of a request, which must be whole and on the disk.
fn whole_pages(sector: u64, bytes: u64, disk_pages: u64) -> io::Result<Range<u64>> {
    let page = |offset: u64| offset.is_multiple_of(PAGE_BYTES).then_some(offset / PAGE_BYTES);
    let checked = || {
        let start = sector.checked_mul(SECTOR_BYTES)?;
        Some(page(start)?..page(start.checked_add(bytes)?)?).filter(|pages| pages.end <= disk_pages)
    };
    checked().ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

impl Device for Block {
    fn info(&self) -> DeviceInfo {
        let features = 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_DISCARD;
        DeviceInfo { id: VIRTIO_ID_BLOCK, features, queues: 1 }
    }

    fn config(&self) -> Vec<u8> {
        let page_sectors = PAGE_BYTES / SECTOR_BYTES;
        let capacity = lock(&self.disk).pages() * page_sectors;
        // size_max, seg_max, geometry, blk_size, topology twice, writeback and queues, and discard's limits.
        let fields = [0, MAX_SEGMENTS, 0, PAGE as u32, 0, 0, 0, MAX_DISCARD_SECTORS, 1, page_sectors as u32];
        [&capacity.to_le_bytes(), fields.map(u32::to_le_bytes).as_flattened()].concat()
    }

    fn serve(&mut self, queues: &mut [Queue], context: &Context) -> Result<(), QueueError> {
        let [queue] = queues else { return Err(QueueError::Layout) };
        let hold = self.serve_queue(queue)?;
        self.report(hold, context);
        Ok(())
    }

    fn measure(&mut self, usage: &mut Usage) {
        let mut disk = lock(&self.disk);
        disk.check_writeback();
        usage.disk = disk.used();
        usage.own_disk = disk.written_bytes();
        usage.disk_io = disk.io_bytes;
    }

    fn reset(&mut self) {
        self.report(None, &Context::from_waker(Waker::noop()));
    }

    fn save(&self) -> Vec<u8> {
        let Self { disk: _, hold: _ } = self; // the disk is saved as pages, and a held write with its queue
        Vec::new()
    }

    fn restore(&mut self, _: &[u8]) -> Result<(), Error> {
        Ok(())
    }
}
