//! The rate of the time stamp counter, which QEMU passes through.
//!
//! The emulated kernel's own measurement fails when the real machine is busy, and it then falls back on a
//! clock that costs an I/O access for each reading.

#![allow(unsafe_code, reason = "the counter is read with an intrinsic")]

use std::thread;
use std::time::{Duration, Instant};

/// Long enough for an error of a few parts per million.
const SAMPLE_TIME: Duration = Duration::from_millis(50);

pub(crate) fn kilohertz() -> u128 {
    let (start, first) = reading();
    thread::sleep(SAMPLE_TIME);
    let (end, last) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// The time and the counter at one moment: the least disturbed of many attempts.
fn reading() -> (Instant, u64) {
    let attempt = |_| {
        let before = Instant::now();
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, count)
    };
    let (_, time, count) = (1..100).map(attempt).fold(attempt(0), Ord::min);
    (time, count)
}
