//! The device's own part: queues, requests that wait, and saved state. `vmm/virtiofs/tests` has the file server's.

pub mod fuzz;
mod waiting;

use std::time::Duration;

use rustix::io::Errno;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::Scratch;
use thawbox_test_support::fuse::{Client, Connection, FORGET, READ_WRITE, message};
use thawbox_virtiofs::MAX_REQUEST;

use super::{Fs, FsState};
use crate::devices::virtio::Device;
use crate::devices::virtio::driver::{Driver, NEEDS_RESET, RUNNING, Used};

/// The queue for ordinary requests.
const REQUESTS: usize = 1;

type Guest = Client<Driver>;

impl Connection for Driver {
    fn open(volumes: &[VolumeSpec]) -> Self {
        Self::start(Fs::new(volumes).unwrap())
    }

    fn fork(&self, volumes: &[VolumeSpec]) -> Self {
        self.fork_from(Fs::new(volumes).unwrap(), &self.save()).unwrap()
    }

    /// As Linux does, it puts the headers of the request and of the reply in buffers of their own.
    fn submit(&mut self, request: &[u8]) {
        let (header, body) = request.split_at(40);
        self.recycle();
        self.offer(REQUESTS, &[header, body], &[16, 8192]);
    }

    fn next_reply(&mut self) -> Option<Vec<u8>> {
        let used = self.collect(REQUESTS);
        assert_eq!(self.status(), RUNNING);
        used.map(|Used { written, bytes }| bytes[..written].to_vec())
    }
}

#[test]
fn an_oversized_request_stops_the_device_and_a_reset_closes_its_files() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, _) = Guest::mount(scratch.volume("share"));
    let file = guest.open_path("share/file", READ_WRITE);
    guest.connection.offer(REQUESTS, &[&vec![0; MAX_REQUEST + 1]], &[16]);
    assert!(guest.connection.collect(REQUESTS).is_none());
    assert_ne!(guest.connection.status() & NEEDS_RESET, 0);
    guest.connection.initialize(guest.connection.offered_features());
    assert_eq!((guest.read(file), scratch.descriptors()), (Err(Errno::STALE), 1));
    guest.find("share/file");
}

#[test]
fn a_request_that_has_no_reply_is_returned_empty_on_either_queue() {
    let scratch = Scratch::with(&[]);
    let (mut guest, root) = Guest::mount(scratch.volume("share"));
    for queue in [0, REQUESTS] {
        guest.connection.offer(queue, &[&message(FORGET, 0, root, &[1], &[])], &[]);
        assert_eq!(guest.connection.collect(queue).unwrap().written, 0);
    }
}

#[test]
fn only_a_device_with_shares_makes_a_restore_skip_time() {
    let scratch = Scratch::with(&[]);
    let skipped = |volumes: &[VolumeSpec]| Fs::cache_timeout(&Fs::new(volumes).unwrap().save());
    assert!(skipped(&[scratch.volume("share")]) > Duration::ZERO);
    assert_eq!(skipped(&[]), Duration::ZERO);
}

#[test]
fn a_saved_state_that_is_cut_short_is_refused() {
    let scratch = Scratch::with(&[]);
    let device = || Fs::new(&[scratch.volume("share")]).unwrap();
    let state = device().save();
    assert!((0..state.len()).all(|length| device().restore(&state[..length]).is_err()));
    device().restore(&state).unwrap();
}

#[test]
fn the_fixture_of_its_state_is_read() {
    let FsState { server, waiting } = postcard::from_bytes(b"\x01s\x01\x07\x00\x01r").unwrap();
    assert_eq!((&server[..], waiting.len(), &waiting[0].1[..]), (&b"s"[..], 1, &b"r"[..]));
}
