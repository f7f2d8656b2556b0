//! The devices' fuzz harnesses. Each lies with its device's tests, except for that of saved state.

use std::sync::{Arc, Mutex};

use thawbox_test_support::{Input, Wire, reached, scratch_root};

use super::block::{Block, Overlay};
use super::pmem::Pmem;
use super::serial::Serial;
use super::virtio::Device;
use super::virtio::driver::{Driver, RUNNING};
use super::vsock::Vsock;
#[cfg(fuzzing)]
pub use super::{
    block::tests::fuzz::block,
    fs::tests::fuzz::{restored_fs, virtio_fs},
    virtio::tests::fuzz::transport,
    vsock::tests::fuzz::vsock,
};

/// Restores a device from a damaged state, and goes on using it.
pub fn restored_devices(data: &[u8]) {
    let mut input = Input::new(data);
    let wire = Wire::default();
    match input.below(4) {
        0 => {
            let _open = [52, 53].map(|port| wire.parent.open(port));
            restore(|| Vsock::new(wire.child.clone()), &mut input);
        }
        1 => {
            let disk = Arc::new(Mutex::new(Overlay::open(1 << 20, &[""; 0], scratch_root()).unwrap()));
            restore(|| Block::new(Arc::clone(&disk), wire.child.clone()), &mut input);
        }
        2 => restore(|| Pmem { image: 0..2 << 20 }, &mut input),
        _ => restore_serial(&wire, &mut input),
    }
}

fn restore<D: Device + 'static>(device: impl Fn() -> D, input: &mut Input) {
    let offer = |driver: &mut Driver, input: &mut Input| {
        let queue = input.below(driver.rings.len() as u64) as usize;
        driver.offer(queue, &[&input.bytes(48)], &[input.pick(&[4097, 64, 1])]);
        driver.turn();
    };
    let mut original = Driver::start(device());
    input.repeat(4, |input| offer(&mut original, input));
    let mut state = original.save();
    input.damage(&mut state);
    let Ok(mut copy) = original.fork_from(device(), &state) else { return reached("refused device state") };
    input.repeat(8, |input| offer(&mut copy, input));
    if copy.status() == RUNNING {
        reached("restored device");
    }
    let saved = copy.save();
    assert_eq!(copy.fork(device()).save(), saved, "what was saved restores to the same");
    // It checks that the device comes up.
    copy.initialize(copy.offered_features());
}

fn restore_serial(wire: &Wire, input: &mut Input) {
    let new = |saved| Serial::new(wire.child.clone(), Box::new(|| {}), Option::as_ref(&saved));
    let access = |serial: &mut Serial, input: &mut Input| match (input.below(8) as u8, input.any()) {
        (register, Some(value)) => serial.write(register, value),
        (register, None) => _ = serial.read(register),
    };
    let mut original = new(None).unwrap();
    input.repeat(16, |input| access(&mut original, input));
    let mut state = postcard::to_stdvec(&original.save()).unwrap();
    input.damage(&mut state);
    let Some(mut copy) = postcard::from_bytes(&state).ok().and_then(|state| new(Some(state)).ok()) else {
        return;
    };
    input.repeat(256, |input| access(&mut copy, input));
    assert!(new(Some(copy.save())).is_ok(), "what was saved can be restored");
    reached("restored serial port");
}

#[test]
fn seeded() {
    let states = ["refused device state", "restored device", "restored serial port"];
    thawbox_test_support::check_seeds(restored_devices, 4000, &states);
}
