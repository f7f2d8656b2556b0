//! A host that has no room for the guest's writes.

use std::fs::File;
use std::io::Write;
use std::mem;
use std::task::Poll;

use thawbox_protocol::monitor::{DISK_HOLD_PORT, DiskHold, DiskWait};
use thawbox_protocol::{lock, message};
use thawbox_snapshot::PAGE;
use thawbox_test_support::now;
use virtio_bindings::virtio_blk::*;

use super::{Disk, PAGES, header};

#[test]
fn a_write_and_all_behind_it_wait_for_room_and_the_supervisor_is_told() {
    let mut disk = Disk::new(PAGES, &[]);
    disk.write(0, &[1]);
    let full = File::options().write(true).open("/dev/full").unwrap();
    let roomy = mem::replace(&mut lock(&disk.overlay).scratch.0, full);
    disk.driver.offer(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[2; PAGE]], &[1]);
    disk.driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[PAGE, 1]);
    assert!(disk.driver.collect(0).is_none());

    let Poll::Ready(Some((DISK_HOLD_PORT, channel))) = disk.wire.parent.poll_accept(&now()) else {
        panic!("the supervisor is not told");
    };
    let report = || -> DiskHold { message::receive(&mut &channel).unwrap() };
    let retry = || (&channel).write_all(&[0]).unwrap();
    assert_eq!(report(), Some(DiskWait::Room(libc::ENOSPC)));
    retry();
    assert!(disk.driver.collect(0).is_none());

    lock(&disk.overlay).scratch.0 = roomy;
    retry();
    assert_eq!(disk.driver.collect(0).unwrap().bytes, [VIRTIO_BLK_S_OK as u8]);
    assert_eq!(disk.driver.collect(0).unwrap().bytes[..PAGE], [2; PAGE]);
    assert_eq!(report(), None);
    assert_eq!(lock(&disk.overlay).io_bytes[1], 2 * PAGE as u64);
    assert_eq!(disk.save(), [(0, Some(2))]);
}
