//! Runs `thawbox` as a user would, and cleans up afterwards.

mod call;
mod host;
mod lane;
mod monitor;
mod process;
mod proxy;
pub mod s3;
mod sandbox;
pub mod servers;
pub mod store;

use std::time::{Duration, Instant};
use std::{env, thread};

pub use call::{Call, Running};
pub use host::Host;
pub use monitor::Monitor;
pub use process::Process;
pub use proxy::{Fault, Proxy};
pub use s3::Minio;
pub use sandbox::Sandbox;
pub use servers::Servers;

pub const MIB: u64 = 1 << 20;

/// Each machine shape costs a base snapshot, so tests that start warm keep to the default one and these two.
pub const SMALL: &str = "--memory 64m --disk 128m";
pub const TWO_CPUS: &str = "--cpus 2";

/// Enough to wait for another test's base snapshot on a busy emulated host.
const TIMEOUT: Duration = Duration::from_secs(240);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Polls until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "gave up waiting until {what}");
}

fn comes_true(condition: impl FnMut() -> bool) -> bool {
    comes_true_within(TIMEOUT, condition)
}

fn comes_true_within(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > timeout {
            return false;
        }
        thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), LONGEST_PAUSE));
    }
    true
}

/// A number of repetitions that the environment may override.
pub fn repetitions(variable: &str, default: u32) -> u32 {
    env::var(variable).map_or(default, |text| text.parse().expect("the variable holds a whole number"))
}

/// Bytes that look random, and are the same for the same `seed`.
pub fn noise(seed: &str, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    let common = || actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let got = actual.len();
    let wanted = expected.len();
    assert!(actual == expected, "got {got} bytes and expected {wanted}; they differ from byte {}", common());
}

/// The value of a line such as `VmRSS:  12 kB` from `/proc`, in bytes.
#[track_caller]
pub fn proc_field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.trim();
    Some(match value.strip_suffix(" kB") {
        Some(kibibytes) => kibibytes.parse::<u64>().unwrap() << 10,
        None => value.parse().unwrap(),
    })
}
