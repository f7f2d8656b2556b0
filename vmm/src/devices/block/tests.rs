//! The disk as a guest and a snapshot see it. Each page is filled with one byte, which stands for it.

#[cfg(test)]
mod full;
pub mod fuzz;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use thawbox_chain::LayerWriter;
use thawbox_snapshot::{ChangeSink, PAGE, Page};
use thawbox_store::{Blobs, Durability};
use thawbox_test_support::Wire;
use virtio_bindings::virtio_blk::*;

use super::{Block, MAX_DISCARD_SECTORS, MAX_TRANSFER, Overlay};
use crate::devices::lock;
use crate::devices::virtio::driver::{Driver, NEEDS_RESET, RUNNING, UNTOUCHED, Used};

/// Over 2^32 sectors. It is sparse, and the tests touch little of it.
const HUGE_PAGES: u64 = (1 << 29) + 1;
const PAGES: u64 = 1 << 19;
const SECTORS_PER_PAGE: u64 = 8;

struct Disk {
    driver: Driver,
    overlay: Arc<Mutex<Overlay>>,
    wire: Wire,
}

/// Pages in the order reported, each with its content, or `None` if it is zeroed.
#[derive(Default)]
struct Changes(Vec<(u64, Option<u8>)>);

impl ChangeSink for Changes {
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()> {
        self.0.push((number, Some(filling(content))));
        Ok(())
    }

    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()> {
        self.0.extend(pages.map(|number| (number, None)));
        Ok(())
    }
}

fn filling(page: &[u8]) -> u8 {
    assert!(page == [page[0]; PAGE], "a page is torn");
    page[0]
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}

fn segment(sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    [sector.to_le_bytes().as_slice(), &sectors.to_le_bytes(), &flags.to_le_bytes()].concat()
}

fn layer(folder: &TempDir, changes: &[(u64, Option<u8>)]) -> PathBuf {
    let mut writer =
        LayerWriter::new(&Blobs::new(folder.path().into()), PAGES * PAGE as u64, Durability::Unsynced)
            .unwrap();
    for &(number, content) in changes {
        match content {
            Some(byte) => writer.change(number, &[byte; PAGE]).unwrap(),
            None => writer.discard(number..number + 1).unwrap(),
        }
    }
    writer.finish().unwrap().unwrap().path
}

impl Disk {
    fn new(pages: u64, layers: &[PathBuf]) -> Self {
        Self::over(Overlay::open(pages * PAGE as u64, layers, &std::env::temp_dir()).unwrap())
    }

    fn over(overlay: Overlay) -> Self {
        let overlay = Arc::new(Mutex::new(overlay));
        let wire = Wire::default();
        Self { driver: Driver::start(Block::new(Arc::clone(&overlay), wire.child.clone())), overlay, wire }
    }

    /// Replaces the device with one that is restored from its saved state.
    fn restore(&mut self) {
        self.driver = self.driver.fork(Block::new(Arc::clone(&self.overlay), self.wire.child.clone()));
    }

    fn exchange(&mut self, readable: &[&[u8]], writable: &[usize]) -> Used {
        self.driver.offer(0, readable, writable);
        self.driver.collect(0).expect("an answer")
    }

    /// The status of a request that returns no data.
    fn status(&mut self, kind: u32, sector: u64, data: &[u8]) -> u32 {
        let used = self.exchange(&[&header(kind, sector), data], &[1]);
        assert_eq!(used.written, 1);
        used.bytes[0].into()
    }

    fn read(&mut self, pages: Range<u64>) -> Vec<u8> {
        let bytes = (pages.end - pages.start) as usize * PAGE;
        let used = self.exchange(&[&header(VIRTIO_BLK_T_IN, pages.start * SECTORS_PER_PAGE)], &[bytes, 1]);
        assert_eq!((used.written, used.bytes[bytes].into()), (bytes + 1, VIRTIO_BLK_S_OK));
        used.bytes.chunks_exact(PAGE).map(filling).collect()
    }

    fn write(&mut self, first: u64, pages: &[u8]) {
        let data: Vec<u8> = pages.iter().flat_map(|&byte| [byte; PAGE]).collect();
        assert_eq!(self.status(VIRTIO_BLK_T_OUT, first * SECTORS_PER_PAGE, &data), VIRTIO_BLK_S_OK);
    }

    fn discard(&mut self, pages: Range<u64>) {
        let sectors = (pages.end - pages.start) * SECTORS_PER_PAGE;
        let segment = segment(pages.start * SECTORS_PER_PAGE, sectors as u32, 0);
        assert_eq!(self.status(VIRTIO_BLK_T_DISCARD, 0, &segment), VIRTIO_BLK_S_OK);
    }

    fn save(&self) -> Vec<(u64, Option<u8>)> {
        let mut changes = Changes::default();
        lock(&self.overlay).save(&mut changes).unwrap();
        changes.0
    }
}

#[test]
fn the_configuration_is_laid_out_as_in_the_specification() {
    let Disk { driver, .. } = Disk::new(HUGE_PAGES, &[]);
    let capacity = u64::from(driver.config(0)) | u64::from(driver.config(4)) << 32;
    assert_eq!(capacity, HUGE_PAGES * SECTORS_PER_PAGE);
    // seg_max, blk_size, max_discard_sectors, max_discard_seg and discard_sector_alignment.
    assert_eq!(
        [12, 20, 36, 40, 44].map(|offset| driver.config(offset)),
        [254, 4096, MAX_DISCARD_SECTORS, 1, 8]
    );
    // SEG_MAX, BLK_SIZE and DISCARD.
    assert_eq!(driver.offered_features() & 0xff_ffff, 1 << 2 | 1 << 6 | 1 << 13);
}

#[test]
fn what_is_written_is_read_back_and_the_rest_is_zero() {
    let mut disk = Disk::new(PAGES, &[]);
    let several_batches: Vec<u8> = (1..=75).collect();
    disk.write(60, &several_batches);
    assert_eq!(disk.read(60..135), several_batches);
    assert_eq!(disk.read(59..136), [&[0], &several_batches[..], &[0]].concat());
    disk.write(PAGES - 1, &[9]);
    assert_eq!(disk.read(PAGES - 2..PAGES), [0, 9]);
}

#[test]
fn a_request_may_be_cut_into_buffers_anywhere() {
    let mut disk = Disk::new(PAGES, &[]);
    let data: Vec<u8> = (0..2 * PAGE).map(|index| (index % 251) as u8).collect();
    let write = [header(VIRTIO_BLK_T_OUT, 8), data.clone()].concat();
    assert_eq!(disk.exchange(&[&write[..5], &write[5..1000], &write[1000..]], &[1]).bytes, [0]);
    let read = disk.exchange(&[&header(VIRTIO_BLK_T_IN, 8)], &[7, 2 * PAGE - 7 + 1]);
    assert_eq!(read.bytes, [data, vec![0]].concat());
}

#[test]
fn discarded_pages_are_zero_until_they_are_written_again() {
    let mut disk = Disk::new(PAGES, &[]);
    disk.write(0, &[1, 2, 3, 4]);
    disk.discard(1..3);
    assert_eq!(disk.read(0..4), [1, 0, 0, 4]);
    disk.write(2, &[5]);
    assert_eq!(disk.read(0..4), [1, 0, 5, 4]);
}

#[test]
fn changes_hide_a_snapshots_layers_and_leave_them_intact() {
    let folder = TempDir::new().unwrap();
    let older = layer(&folder, &[(0, Some(1)), (1, Some(1)), (2, Some(1)), (3, Some(1)), (4, Some(1))]);
    let layers = [older, layer(&folder, &[(1, Some(2)), (2, None)])];
    let mut disk = Disk::new(PAGES, &layers);
    assert_eq!(disk.read(0..6), [1, 2, 0, 1, 1, 0]);
    disk.write(1, &[7, 8]);
    disk.discard(3..4);
    assert_eq!(disk.read(0..6), [1, 7, 8, 0, 1, 0]);
    assert_eq!(Disk::new(PAGES, &layers).read(0..6), [1, 2, 0, 1, 1, 0]);

    let saved = [&layers[..], &[layer(&folder, &disk.save())]].concat();
    assert_eq!(Disk::new(PAGES, &saved).read(0..6), [1, 7, 8, 0, 1, 0]);
}

#[test]
fn sectors_that_are_off_the_disk_or_not_whole_pages_fail_and_change_nothing() {
    let mut disk = Disk::new(PAGES, &[]);
    let end = PAGES * SECTORS_PER_PAGE;
    let past_the_end = [(end, 8), (end - 8, 16)];
    let overflowing = [(1 << 55, 8), ((1 << 55) - 8, 16), (u64::MAX - 7, 8)];
    for (sector, sectors) in past_the_end.into_iter().chain(overflowing).chain([(1, 8), (0, 9)]) {
        let bytes = sectors as usize * 512;
        let read = disk.exchange(&[&header(VIRTIO_BLK_T_IN, sector)], &[bytes, 1]);
        assert_eq!(read.bytes[..bytes], vec![UNTOUCHED; bytes]);
        let write = disk.status(VIRTIO_BLK_T_OUT, sector, &vec![1; bytes]);
        let discard = disk.status(VIRTIO_BLK_T_DISCARD, 0, &segment(sector, sectors, 0));
        assert_eq!(
            [read.bytes[bytes].into(), write, discard],
            [VIRTIO_BLK_S_IOERR; 3],
            "{sectors} at {sector}"
        );
    }
    assert_eq!(disk.status(VIRTIO_BLK_T_OUT, 0, &vec![1; MAX_TRANSFER + PAGE]), VIRTIO_BLK_S_IOERR);
    assert_eq!(disk.save(), []);
}

#[test]
fn unknown_requests_are_unsupported() {
    let mut disk = Disk::new(PAGES, &[]);
    disk.write(0, &[1]);
    for kind in [VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_WRITE_ZEROES, u32::MAX] {
        assert_eq!(disk.status(kind, 0, &segment(0, 8, 0)), VIRTIO_BLK_S_UNSUPP);
    }
    for segments in [segment(0, 8, 1), segment(0, 8, 0).repeat(2), segment(0, MAX_DISCARD_SECTORS + 8, 0)] {
        assert_eq!(disk.status(VIRTIO_BLK_T_DISCARD, 0, &segments), VIRTIO_BLK_S_UNSUPP);
    }
    assert_eq!(disk.read(0..1), [1]);
}

#[test]
fn a_short_header_fails_but_a_request_with_no_status_byte_stops_the_device() {
    let mut disk = Disk::new(PAGES, &[]);
    disk.write(0, &[1]);
    assert_eq!(disk.exchange(&[&[0; 15]], &[1]).bytes, [VIRTIO_BLK_S_IOERR as u8]);
    disk.driver.offer(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[2; PAGE]], &[]);
    assert!(disk.driver.collect(0).is_none());
    assert_eq!(disk.driver.status(), RUNNING | NEEDS_RESET);
    disk.driver.initialize(disk.driver.offered_features());
    assert_eq!(disk.read(0..1), [1]);
}

#[test]
fn a_save_reports_every_change_since_the_last_one_that_was_kept() {
    let mut disk = Disk::new(PAGES, &[]);
    disk.write(200, &[1]);
    disk.write(63, &[2, 0]);
    assert_eq!(disk.save(), [(63, Some(2)), (64, None), (200, Some(1))]);

    // That save was abandoned, so the next must repeat it.
    disk.discard(200..201);
    assert_eq!(disk.save(), [(63, Some(2)), (64, None), (200, None)]);

    // The guest runs on while a save is being stored.
    disk.write(63, &[3]);
    lock(&disk.overlay).commit_save();
    assert_eq!(disk.save(), [(63, Some(3))]);
    lock(&disk.overlay).commit_save();
    assert_eq!(disk.save(), []);
    assert_eq!(disk.read(63..65), [3, 0]);
}
