//! Any FUSE request, against shares with every kind of rule.

mod requests;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use requests::Known;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_test_support::{Input, confined, paths, reached};

use super::{Guest, REQUESTS};
use crate::devices::fs::Fs;
use crate::devices::virtio::driver::{RUNNING, Used};

/// Each can have a `..`, and all together must not lead out of the folders around the scratch folder.
const MAX_REQUESTS: usize = 64;
const QUOTA: u64 = 256 << 10;
const FILES: [&str; 8] = [
    "share/file",
    "share/folder/file",
    "share/hidden",
    "share/kept/file",
    "share/above/secret",
    "frozen/file",
    "single/file",
    "single/secret",
];
/// Each holds its own path.
const SECRETS: [&str; 4] = ["outside/secret", "share/hidden", "share/above/secret", "single/secret"];
const PROTECTED: [&str; 6] =
    ["outside", "frozen", "share/hidden", "share/kept", "share/above/secret", "single/secret"];

/// A device's id, registers and queues.
type SavedTransport = (u32, [u64; 5], Vec<[u64; 9]>);

struct Session<'a> {
    volumes: &'a [VolumeSpec],
    guest: Guest,
    known: Known,
}

/// Drives virtio-fs, and the file server behind it.
pub fn virtio_fs(data: &[u8]) {
    guard(|mut session| {
        Input::new(data).repeat(MAX_REQUESTS, |input| {
            if input.one_in(48) {
                session.guest = session.guest.fork(session.volumes);
                reached("fork with open files");
            }
            session.step(input);
        });
    });
}

/// Restores virtio-fs from a damaged state, which must grant nothing, and goes on using it.
pub fn restored_fs(data: &[u8]) {
    guard(|mut session| {
        let mut input = Input::new(data);
        let steps = input.below(MAX_REQUESTS as u64 / 4) as usize;
        input.repeat(steps, |input| session.step(input));
        // Each part is damaged inside its wrapping, or nearly every edit would only upset a length.
        let (transport, device): (SavedTransport, Vec<u8>) =
            postcard::from_bytes(&session.guest.connection.save()).unwrap();
        let (mut server, waiting) = postcard::take_from_bytes::<Vec<u8>>(&device).unwrap();
        let mut waiting = waiting.to_vec();
        let keeps_pending = !input.one_in(8);
        input.damage_names(if keeps_pending { &mut server } else { &mut waiting });
        let device = [postcard::to_stdvec(&server).unwrap(), waiting].concat();
        let state = postcard::to_stdvec(&(transport, device)).unwrap();
        let Ok(copy) = session.guest.connection.fork_from(Fs::new(session.volumes).unwrap(), &state) else {
            return;
        };
        session.guest.connection = copy;
        // A damaged pending request leads to a reply that the driver could make no sense of.
        if keeps_pending {
            input.repeat(MAX_REQUESTS / 2, |input| session.step(input));
            reached("restored shares");
        }
        session.guest.connection.turn();
        session.guest.connection.save();
    });
}

/// Checks that `body` changes nothing that it may not.
fn guard(body: impl FnOnce(Session) + Send) {
    confined(&FILES, |scratch| {
        scratch.symlink("share/link", "outside");
        let hidden = paths(&["hidden", "above/secret"]);
        let read_only = paths(&["kept"]);
        let volumes = [
            VolumeSpec { quota: Some(QUOTA), hidden, read_only, ..scratch.volume("share") },
            VolumeSpec { writable: false, ..scratch.volume("frozen") },
            VolumeSpec {
                quota: Some(QUOTA),
                file: Some(b"file".to_vec().into()),
                ..scratch.volume("single")
            },
        ];
        let protected = || {
            for folder in ["share", "share/above", "single"] {
                scratch.chmod(folder, 0o755);
            }
            let names = |folder| fs::read_dir(scratch.path(folder)).unwrap().count();
            (PROTECTED.map(|path| scratch.fingerprint(path)), ["", "single"].map(names))
        };
        let before = protected();
        let mut guest = Guest::start(&volumes);
        let known = Known::look_up_all(&mut guest);
        body(Session { volumes: &volumes, guest, known });
        assert_eq!(protected(), before);
        assert_eq!(scratch.descriptors(), 0);
        for volume in ["share", "single"] {
            let bytes = inspect(scratch.path(volume));
            assert!(bytes <= QUOTA, "{volume} holds {bytes} bytes");
        }
    });
}

/// Checks that no file in a tree grants anything, and returns their total length.
fn inspect(top: PathBuf) -> u64 {
    let mut ahead = vec![top];
    let mut lengths = BTreeMap::new();
    while let Some(path) = ahead.pop() {
        // Only root can look into a folder that the guest has closed.
        let Ok(stat) = path.symlink_metadata() else { continue };
        assert!(!stat.file_type().is_char_device() && !stat.file_type().is_block_device(), "{path:?}");
        assert_eq!(stat.uid(), rustix::process::geteuid().as_raw(), "{path:?} has another owner");
        if stat.is_dir() {
            ahead.extend(fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        } else if stat.is_file() {
            assert_eq!(stat.mode() & 0o6000, 0, "{path:?} is setuid or setgid");
            lengths.insert(stat.ino(), stat.len());
        }
    }
    lengths.values().sum()
}

impl Session<'_> {
    fn step(&mut self, input: &mut Input) {
        let (opcode, request) = self.known.request(input);
        let driver = &mut self.guest.connection;
        driver.recycle();
        driver.offer(REQUESTS, &[&request], &[input.pick(&[4096, 4096, 4096, 200, 16, 1])]);
        let replies = Vec::from_iter(std::iter::from_fn(|| driver.collect(REQUESTS)));
        assert_eq!(driver.status(), RUNNING, "a bad request only gets an error");
        if replies.is_empty() {
            reached("wait for a lock");
        }
        for Used { written, bytes } in replies {
            let reply = &bytes[..written];
            let text = String::from_utf8_lossy(reply);
            assert!(!SECRETS.iter().any(|secret| text.contains(secret)), "{text:?}");
            if written >= 16 && reply[4..8] == [0; 4] {
                self.known.learn(opcode, &reply[16..]);
            }
        }
    }
}

#[test]
fn seeded() {
    let states = ["fork with open files", "wait for a lock", "new entry", "moved entry", "written file"];
    thawbox_test_support::check_seeds(virtio_fs, 800, &states);
}

#[test]
fn seeded_restores() {
    thawbox_test_support::check_seeds(restored_fs, 200, &["restored shares"]);
}
