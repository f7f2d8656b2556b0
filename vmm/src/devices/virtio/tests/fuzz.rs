//! Any access to the registers, over rings that hold anything.

use std::sync::LazyLock;

use thawbox_test_support::{Input, pattern, reached};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{ALL_FEATURES, ECHO, echoes};
use crate::devices::virtio::driver::*;
use crate::devices::virtio::{read_register, write_register};

/// Small enough to compare whole, and to let wild addresses hit the rings.
const BYTES: usize = 192 << 10;
const MAX_STEPS: usize = 80;
/// Each takes new rings.
const MAX_STARTS: usize = 4;
const QUEUE_SETTINGS: [u32; 8] = [
    VIRTIO_MMIO_QUEUE_NUM,
    VIRTIO_MMIO_QUEUE_READY,
    VIRTIO_MMIO_QUEUE_DESC_LOW,
    VIRTIO_MMIO_QUEUE_DESC_HIGH,
    VIRTIO_MMIO_QUEUE_AVAIL_LOW,
    VIRTIO_MMIO_QUEUE_AVAIL_HIGH,
    VIRTIO_MMIO_QUEUE_USED_LOW,
    VIRTIO_MMIO_QUEUE_USED_HIGH,
];

/// Only one test uses it.
static MEMORY: LazyLock<&GuestMemoryMmap> = LazyLock::new(|| memory(BYTES));

/// Drives the MMIO transport and its queues.
pub fn transport(data: &[u8]) {
    let mut input = Input::new(data);
    let mut driver = Driver::attach(ECHO, *MEMORY, None).unwrap();
    driver.poke(MEMORY_START, &vec![0; BYTES]);
    start(&mut driver, &mut input);
    let mut starts = 1;
    input.repeat(MAX_STEPS, |input| match input.below(12) {
        0..3 => {
            let length = input.below(64) as usize;
            let (head, tail) = pattern(0, length).split_at(length / 2);
            let room = if input.one_in(16) { 1 } else { length };
            driver.offer(input.below(2) as usize, &[head, tail], &[room]);
        }
        3..6 => take_turn(&driver),
        6 | 7 => access_register(&driver, input),
        8 | 9 => tamper(&driver, input),
        10 if starts < MAX_STARTS => {
            starts += 1;
            start(&mut driver, input);
        }
        _ => {
            let saved = driver.save();
            let copy = Driver::attach(ECHO, *MEMORY, Some(&saved)).expect("what was saved can be restored");
            assert_eq!(copy.save(), saved);
        }
    });
    driver.initialize(ALL_FEATURES);
    assert!(echoes(&mut driver), "a reset cures everything");
}

/// Brings the device up, now and then with a wrong step.
fn start(driver: &mut Driver, input: &mut Input) {
    let usual = input.pick(&[ALL_FEATURES, VERSION_1, VERSION_1 | INDIRECT, VERSION_1 | EVENT_INDEX]);
    let features = input.mostly(usual);
    assert_eq!(driver.negotiate(features), features & VERSION_1 != 0 && features & !ALL_FEATURES == 0);
    driver.set_up_queues();
    while input.one_in(4) {
        driver.write(VIRTIO_MMIO_QUEUE_SEL, input.below(2) as u32);
        driver.write(input.pick(&QUEUE_SETTINGS), value(input));
    }
    driver.write(VIRTIO_MMIO_STATUS, RUNNING);
}

fn value(input: &mut Input) -> u32 {
    match input.below(3) {
        0 => input.mostly_below(17) as u32,
        1 => 16 * input.below(BYTES as u64 / 16 + 1) as u32,
        _ => input.edge() as u32,
    }
}

fn access_register(driver: &Driver, input: &mut Input) {
    let offset = if input.one_in(8) { input.below(4096) } else { 4 * input.below(0x44) };
    let bytes = u64::from(value(input)).to_le_bytes();
    let bytes = &bytes[..input.pick(&[4, 4, 4, 4, 4, 1, 2, 8])];
    let status = driver.status();
    let saved = driver.save();
    read_register(&driver.transport, offset, &mut vec![0; bytes.len()]);
    assert_eq!(driver.save(), saved, "a read changes nothing");
    write_register(&driver.transport, offset, bytes);
    let is_reset = offset == u64::from(VIRTIO_MMIO_STATUS) && bytes == [0; 4];
    assert!(is_reset || driver.status() & status == status, "only a reset takes a status back");
    if status & DRIVER_OK != 0 && QUEUE_SETTINGS.contains(&(offset as u32)) {
        assert_eq!(driver.save(), saved, "the settings of a live queue are frozen");
        reached("frozen setting");
    }
}

fn tamper(driver: &Driver, input: &mut Input) {
    let ring = &driver.rings[input.below(2) as usize];
    let descriptor = ring.descriptors + 16 * input.below(8);
    let (address, number, bytes) = match input.below(6) {
        0 => (descriptor, MEMORY_START.wrapping_add(input.mostly_below(BYTES as u64)), 8),
        1 => (descriptor + 8, input.mostly_below(256), 4),
        2 => (descriptor + 12, input.below(8) | input.mostly_below(8) << 16, 4),
        3 => (ring.available + 2 * input.below(10), input.mostly_below(300), 2),
        // The tables of indirect descriptors follow the last ring.
        4 => (driver.rings[1].used + 4096 + 2 * input.below(256), input.mostly_below(8), 2),
        _ => (MEMORY_START + input.below(BYTES as u64 - 8), input.any(), 8),
    };
    driver.poke(address, &number.to_le_bytes()[..bytes]);
}

fn take_turn(driver: &Driver) {
    let content = || {
        let mut bytes = vec![0; BYTES];
        MEMORY.read_slice(&mut bytes, GuestAddress(MEMORY_START)).unwrap();
        bytes
    };
    let is_live = || driver.status() & (FEATURES_OK | DRIVER_OK | NEEDS_RESET) == FEATURES_OK | DRIVER_OK;
    let served = driver.config(0);
    let before = (!is_live()).then(content);
    driver.turn();
    let interrupts = driver.interrupts();
    if let Some(before) = before {
        assert!(content() == before && interrupts == 0, "a device that is not running does nothing");
        reached("turn while stopped");
    } else if !is_live() {
        reached("corrupt queue");
    } else if driver.config(0) != served {
        assert!(
            driver.config(0) - served <= 2 * u32::from(QUEUE_SIZE) && interrupts <= 1,
            "a turn is bounded"
        );
        reached("echo");
    }
}

#[test]
fn seeded() {
    let states = ["frozen setting", "turn while stopped", "corrupt queue", "echo"];
    thawbox_test_support::check_seeds(transport, 1500, &states);
}
