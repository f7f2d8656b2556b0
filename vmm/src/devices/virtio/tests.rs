//! The transport and its queues, with a device that only echoes.

pub mod fuzz;

use std::io;
use std::task::Context;

use virtio_bindings::virtio_mmio::*;

use super::driver::*;
use super::{Device, DeviceInfo, Queue, QueueError};
use crate::error::Error;

const OWN_FEATURE: u64 = 1 << 5;
const ALL_FEATURES: u64 = VERSION_1 | EVENT_INDEX | INDIRECT | OWN_FEATURE;

/// Copies each request into its own writable buffers, and counts them in its configuration space.
struct Echo {
    id: u32,
    queues: usize,
    served: u32,
}

const ECHO: Echo = Echo { id: 77, queues: 2, served: 0 };

impl Device for Echo {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: self.id, features: OWN_FEATURE, queues: self.queues }
    }

    fn config(&self) -> Vec<u8> {
        self.served.to_le_bytes().to_vec()
    }

    fn serve(&mut self, queues: &mut [Queue], _: &Context) -> Result<(), QueueError> {
        for queue in queues {
            while let Some(request) = queue.take()? {
                let written =
                    io::copy(&mut request.reader()?, &mut request.writer()?).or(Err(QueueError::Buffers))?;
                queue.complete(request, written as usize)?;
                self.served += 1;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.served = 0;
    }

    fn save(&self) -> Vec<u8> {
        self.config()
    }

    fn restore(&mut self, state: &[u8]) -> Result<(), Error> {
        self.served = u32::from_le_bytes(state.try_into().or(Err(Error::BadState("echo")))?);
        Ok(())
    }
}

fn echoes(driver: &mut Driver) -> bool {
    driver.offer(0, &[b"he", b"llo"], &[3, 2]);
    driver
        .collect(0)
        .inspect(|used| assert_eq!((used.written, &used.bytes[..]), (5, &b"hello"[..])))
        .is_some()
}

#[test]
fn a_device_introduces_itself() {
    let driver = Driver::new(ECHO);
    let registers = [VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_VERSION, VIRTIO_MMIO_DEVICE_ID, VIRTIO_MMIO_STATUS];
    assert_eq!(registers.map(|register| driver.read(register)), [0x7472_6976, 2, 77, 0]);
    assert_eq!(driver.offered_features(), ALL_FEATURES);
    driver.write(VIRTIO_MMIO_DEVICE_FEATURES_SEL, u32::MAX);
    assert_eq!(driver.read(VIRTIO_MMIO_DEVICE_FEATURES), 0);
    assert_eq!(driver.config(0xe00), 0);
}

#[test]
fn every_feature_but_version_1_is_optional() {
    let mut driver = Driver::new(ECHO);
    for features in [0, EVENT_INDEX, INDIRECT, ALL_FEATURES] {
        driver.initialize(VERSION_1 | features);
        assert!(echoes(&mut driver) && echoes(&mut driver), "{features:#x}");
    }
}

#[test]
fn legacy_drivers_and_features_that_were_not_offered_are_refused() {
    for features in [0, ALL_FEATURES & !VERSION_1, VERSION_1 | 1, VERSION_1 | 1 << 34] {
        let mut driver = Driver::new(ECHO);
        assert!(!driver.negotiate(features), "{features:#x}");
        driver.set_up_queues();
        driver.write(VIRTIO_MMIO_STATUS, RUNNING);
        assert_eq!(driver.status(), FOUND);
        assert!(!echoes(&mut driver));
    }
}

#[test]
fn features_are_frozen_once_agreed() {
    let mut driver = Driver::new(ECHO);
    assert!(driver.negotiate(VERSION_1));
    driver.write(VIRTIO_MMIO_DRIVER_FEATURES, u32::MAX);
    driver.set_up_queues();
    driver.write(VIRTIO_MMIO_STATUS, RUNNING);
    assert!(echoes(&mut driver));
}

#[test]
fn requests_wait_for_driver_ok() {
    let mut driver = Driver::new(ECHO);
    assert!(driver.negotiate(ALL_FEATURES));
    driver.set_up_queues();
    assert!(!echoes(&mut driver));
    driver.write(VIRTIO_MMIO_STATUS, RUNNING);
    assert_eq!(driver.collect(0).unwrap().bytes, b"hello");
}

#[test]
fn queue_settings_are_frozen_after_driver_ok() {
    let mut driver = Driver::start(ECHO);
    driver.write(VIRTIO_MMIO_STATUS, FOUND); // an attempt to take DRIVER_OK back
    driver.write(VIRTIO_MMIO_QUEUE_SEL, 0);
    let before = driver.save();
    driver.write(VIRTIO_MMIO_QUEUE_NUM, 2);
    driver.write(VIRTIO_MMIO_QUEUE_READY, 0);
    for register in [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW] {
        driver.write_address(register, 0xdead_0000_beef_0000);
    }
    assert_eq!(driver.save(), before);
    assert!(echoes(&mut driver));
}

#[test]
fn a_ring_that_leaves_memory_is_refused() {
    let mut driver = Driver::new(ECHO);
    for register in [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW] {
        for address in [MEMORY_START + MEMORY_BYTES as u64 - 16, u64::MAX - 15] {
            assert!(driver.negotiate(ALL_FEATURES));
            driver.set_up_queues();
            driver.write(VIRTIO_MMIO_QUEUE_SEL, 1);
            driver.write_address(register, address);
            driver.write(VIRTIO_MMIO_STATUS, RUNNING);
            assert_eq!(driver.status(), RUNNING | NEEDS_RESET, "{register:#x} at {address:#x}");
            assert!(!echoes(&mut driver));
        }
    }
}

#[test]
fn a_corrupt_queue_stops_its_own_device_until_a_reset() {
    let mut driver = Driver::start(ECHO);
    let mut neighbour = Driver::start(ECHO);
    let corruptions: [fn(&Ring) -> u64; 3] = [
        |ring| ring.available + 2,   // more requests than the queue holds
        |ring| ring.available + 4,   // a head beyond the table
        |ring| ring.descriptors + 6, // a buffer beyond memory
    ];
    for place in corruptions {
        driver.offer(1, &[b"x"], &[1]);
        driver.poke(place(&driver.rings[1]), &1000_u16.to_le_bytes());
        assert!(driver.collect(1).is_none());
        driver.write(VIRTIO_MMIO_STATUS, RUNNING);
        assert_eq!(driver.status(), RUNNING | NEEDS_RESET);
        assert!(!echoes(&mut driver) && echoes(&mut neighbour));
        assert!(!echoes(&mut driver.fork(ECHO)));

        driver.initialize(VERSION_1);
        assert!(echoes(&mut driver));
    }
}

#[test]
fn the_guest_is_interrupted_only_when_it_has_asked() {
    let mut driver = Driver::start(ECHO);
    for expected in [1, 0] {
        driver.offer(0, &[b"x"], &[1]);
        driver.run();
        assert_eq!(driver.interrupts(), expected);
    }
    assert_eq!(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
    while driver.collect(0).is_some() {}
    assert!(echoes(&mut driver));
    assert_eq!(driver.interrupts(), 1);
}

#[test]
fn full_queues_are_served_in_order_while_the_indexes_wrap() {
    let mut driver = Driver::start(ECHO);
    for round in 0..=QUEUE_SIZE {
        let numbers = (0..QUEUE_SIZE).map(|number| (number + round).to_le_bytes());
        for number in numbers.clone() {
            driver.offer(0, &[&number], &[2]);
        }
        for number in numbers {
            assert_eq!(driver.collect(0).unwrap().bytes, number);
        }
        assert_eq!(driver.interrupts(), 1);
    }
}

#[test]
fn a_restored_device_serves_the_request_that_the_original_never_heard() {
    let mut original = Driver::start(ECHO);
    assert!(echoes(&mut original));
    original.offer(0, &[b"late"], &[4]);
    let mut copy = original.fork(ECHO);
    assert_eq!(copy.save(), original.save());
    for driver in [&mut copy, &mut original] {
        assert_eq!(driver.collect(0).unwrap().bytes, b"late");
        assert!(echoes(driver));
        assert_eq!((driver.status(), driver.config(0)), (RUNNING, 3));
    }
}

#[test]
fn invalid_saved_state_is_refused() {
    let saved = Driver::start(ECHO).save();
    let refuses = |device: Echo, memory_bytes, state: &[u8]| {
        matches!(Driver::attach(device, memory(memory_bytes), Some(state)), Err(Error::BadState(_)))
    };
    assert!(!refuses(ECHO, MEMORY_BYTES, &saved));
    assert!(refuses(Echo { id: 78, ..ECHO }, MEMORY_BYTES, &saved));
    assert!(refuses(Echo { queues: 1, ..ECHO }, MEMORY_BYTES, &saved));
    assert!(refuses(Echo { queues: 3, ..ECHO }, MEMORY_BYTES, &saved));
    assert!(refuses(ECHO, 4096, &saved), "the rings lie outside memory");
    // The device's own state comes last: a length, and four bytes.
    assert!(refuses(ECHO, MEMORY_BYTES, &[&saved[..saved.len() - 5], &[0]].concat()));

    // A queue's largest size, its two indexes, whether it has event indexes, and its size.
    let queue = |max_size: u16, size: u16| postcard::to_stdvec(&(max_size, 0, 0, true, size)).unwrap();
    let valid = queue(QUEUE_SIZE, QUEUE_SIZE);
    let start = saved.windows(valid.len()).position(|bytes| bytes == valid).unwrap();
    for (max_size, size) in [(256, 0), (256, 100), (256, 512), (512, 512)] {
        let state = [&saved[..start], &queue(max_size, size), &saved[start + valid.len()..]].concat();
        assert!(refuses(ECHO, MEMORY_BYTES, &state), "{size} of {max_size}");
    }
}
