//! Any request, against a model that has a byte for each page.

use std::fs::File;
use std::mem;
use std::ops::Range;

use thawbox_protocol::lock;
use thawbox_snapshot::PAGE;
use thawbox_test_support::{Input, reached, scratch_root};
use virtio_bindings::virtio_blk::*;

use super::{Disk, Overlay, SECTORS_PER_PAGE, filling, header, layer, segment};
use crate::devices::virtio::driver::UNTOUCHED;

/// More than a word of a bitmap, and than two batches.
const PAGES: u64 = 70;
const MAX_STEPS: usize = 48;

struct Model {
    disk: Disk,
    pages: Vec<u8>,
    /// As of the last save that was kept, and as of the last save.
    kept: Vec<u8>,
    saved: Vec<u8>,
}

/// Drives virtio-blk, and the copy-on-write disk under it.
pub fn block(data: &[u8]) {
    let mut input = Input::new(data);
    let folder = tempfile::tempdir_in(scratch_root()).unwrap();
    let mut pages = vec![0; PAGES as usize];
    let first = input.below(PAGES - 8);
    pages[first as usize..][..8].fill(0xba);
    let base = layer(&folder, &Vec::from_iter((first..first + 8).map(|number| (number, Some(0xba)))));
    let disk = Disk::over(Overlay::open(PAGES * PAGE as u64, &[base], folder.path()).unwrap());
    let mut model = Model { disk, kept: pages.clone(), saved: pages.clone(), pages };
    input.repeat(MAX_STEPS, |input| {
        model.disk.driver.recycle();
        match input.below(13) {
            0..3 => model.read(input),
            3..6 => model.write(input),
            6 | 7 => model.discard(input),
            8 => model.garble(input),
            9 => model.save(),
            10 => {
                lock(&model.disk.overlay).commit_save();
                model.kept = model.saved.clone();
            }
            11 => model.write_to_full_host(input),
            _ => model.disk.restore(),
        }
        let length = lock(&model.disk.overlay).scratch.0.metadata().unwrap().len();
        assert!(length <= PAGES * PAGE as u64, "the disk has grown past its size");
    });
    assert_eq!(model.disk.read(0..PAGES), model.pages);
    model.save();
}

/// A sector and a number of bytes, which mostly make whole pages.
fn extent(input: &mut Input) -> (u64, usize) {
    let sector = input.below(PAGES + 2) * SECTORS_PER_PAGE;
    let pages = if input.one_in(8) { input.below(PAGES + 2) } else { input.below(4) };
    let excess = if input.one_in(16) { input.pick(&[1, 512, 4095]) } else { 0 };
    (input.mostly(sector), pages as usize * PAGE + excess)
}

/// The pages that a request may touch, in arithmetic that cannot overflow.
fn allowed(sector: u64, bytes: u64) -> Option<Range<usize>> {
    let [start, end] = [0, bytes].map(|offset| u128::from(sector) * 512 + u128::from(offset));
    let is_allowed = (start | end) % PAGE as u128 == 0 && end <= u128::from(PAGES) * PAGE as u128;
    is_allowed.then_some(start as usize / PAGE..end as usize / PAGE)
}

impl Model {
    /// Cuts a request into buffers anywhere. Returns its status, and what is then in its `room` for data.
    fn exchange(&mut self, request: &[u8], room: usize, input: &mut Input) -> (u32, Vec<u8>) {
        let (head, tail) = request.split_at(input.below(request.len() as u64 + 1) as usize);
        let cut = input.below(room as u64 + 1) as usize;
        let mut used = self.disk.exchange(&[head, tail], &[cut, room + 1 - cut]);
        assert!((1..=room + 1).contains(&used.written));
        (used.bytes.pop().unwrap().into(), used.bytes)
    }

    fn read(&mut self, input: &mut Input) {
        let (sector, bytes) = extent(input);
        let (status, data) = self.exchange(&header(VIRTIO_BLK_T_IN, sector), bytes, input);
        let Some(pages) = allowed(sector, bytes as u64) else {
            assert!(status == VIRTIO_BLK_S_IOERR && data == vec![UNTOUCHED; bytes]);
            return reached("read off the disk");
        };
        assert_eq!(status, VIRTIO_BLK_S_OK);
        assert_eq!(Vec::from_iter(data.chunks(PAGE).map(filling)), self.pages[pages]);
    }

    fn write(&mut self, input: &mut Input) {
        let (sector, bytes) = extent(input);
        let first = input.any::<u8>();
        let fillings: Vec<_> =
            (0..bytes.div_ceil(PAGE)).map(|index| first.wrapping_add(index as u8)).collect();
        let mut request = header(VIRTIO_BLK_T_OUT, sector);
        let length = request.len() + bytes;
        for byte in &fillings {
            request.extend_from_slice(&[*byte; PAGE]);
        }
        let status = self.exchange(&request[..length], 0, input).0;
        let pages = allowed(sector, bytes as u64);
        assert_eq!(status == VIRTIO_BLK_S_OK, pages.is_some());
        if let Some(pages) = pages {
            self.pages[pages].copy_from_slice(&fillings);
            reached("write to the disk");
        }
    }

    /// The write waits, and may be restored meanwhile, until the host has room.
    fn write_to_full_host(&mut self, input: &mut Input) {
        let number = input.below(PAGES);
        let byte = input.any::<u8>();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let roomy = mem::replace(&mut lock(&self.disk.overlay).scratch.0, full);
        self.disk.driver.offer(
            0,
            &[&header(VIRTIO_BLK_T_OUT, number * SECTORS_PER_PAGE), &[byte; PAGE]],
            &[1],
        );
        assert!(self.disk.driver.collect(0).is_none(), "a write that the host refused is answered");
        lock(&self.disk.overlay).scratch.0 = roomy;
        if input.any() {
            self.disk.restore();
        }
        self.disk.driver.turn();
        assert_eq!(self.disk.driver.collect(0).unwrap().bytes, [VIRTIO_BLK_S_OK as u8]);
        self.pages[number as usize] = byte;
        reached("held write");
    }

    fn discard(&mut self, input: &mut Input) {
        let (sector, bytes) = extent(input);
        let sectors = input.mostly(bytes as u64 / 512) as u32;
        let flags = input.mostly(0) as u32;
        let request = [header(VIRTIO_BLK_T_DISCARD, input.mostly(0)), segment(sector, sectors, flags)];
        let pages = allowed(sector, u64::from(sectors) * 512).filter(|_| flags == 0);
        assert_eq!(self.exchange(&request.concat(), 0, input).0 == VIRTIO_BLK_S_OK, pages.is_some());
        if let Some(pages) = pages {
            self.pages[pages].fill(0);
            reached("discard");
        }
    }

    /// A request that is too short to change the disk, or of a kind that does not.
    fn garble(&mut self, input: &mut Input) {
        let kind = input.mostly_below(16) as u32;
        let mut request = [header(kind, input.mostly(0)), input.bytes(15)].concat();
        request.truncate(input.below(32) as usize);
        let status = self.exchange(&request, input.pick(&[0, 20, PAGE]), input).0;
        assert!(status != VIRTIO_BLK_S_OK || [VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT].contains(&kind));
    }

    fn save(&mut self) {
        let changes = self.disk.save();
        assert!(changes.is_sorted_by(|before, after| before.0 < after.0));
        self.saved = self.kept.clone();
        for (number, content) in changes {
            self.saved[number as usize] = content.unwrap_or(0);
            reached("saved page");
        }
        assert_eq!(self.saved, self.pages, "a save leaves out a change");
    }
}

#[test]
fn seeded() {
    let states = ["read off the disk", "write to the disk", "held write", "discard", "saved page"];
    thawbox_test_support::check_seeds(block, 500, &states);
}
