//! Requests that make no sense.

use rustix::io::Errno;
use thawbox_protocol::monitor::Share;
use thawbox_shares::MAX_REQUEST;

use super::guest::*;
use super::scratch::{Scratch, paths};
use crate::devices::virtio::driver::{NEEDS_RESET, RUNNING};

const SEEDS: u64 = 40;
const REQUESTS_PER_SEED: u64 = 2500;
const NAMES: [&str; 12] =
    ["file", "folder", "new", "other", "link", "hidden", "kept", "above", "secret", "..", "../outside", ""];
const EDGES: [u64; 8] = [0, 0, 4096, 0o106755, 0o20666, u32::MAX as u64, i64::MAX as u64, u64::MAX];
/// How many words come before the names, so that many requests get past parsing.
const SHAPES: [(u32, u64); 10] = [
    (LOOKUP, 0),
    (SYMLINK, 0),
    (UNLINK, 0),
    (RMDIR, 0),
    (MKDIR, 1),
    (RENAME, 1),
    (LINK, 1),
    (MKNOD, 2),
    (CREATE, 2),
    (RENAME2, 2),
];

/// A linear congruential generator.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn request(&mut self, known: &[u64]) -> Vec<u8> {
        let opcode = self.below(54) as u32;
        let count = SHAPES.iter().find(|shape| shape.0 == opcode).map_or(11, |shape| shape.1);
        let mut value = |_| match self.below(5) {
            0 => self.pick(known),
            1 => self.pick(&EDGES),
            2 => self.below(512),
            _ => self.below(4),
        };
        let words: Vec<_> = (0..count).map(&mut value).collect();
        let mut bytes = message(opcode, 1, self.pick(known), &words, &[self.pick(&NAMES), self.pick(&NAMES)]);
        match self.below(8) {
            0 => bytes.truncate(1 + self.below(bytes.len() as u64) as usize),
            // With no slashes, so that not even a broken server would be sent to a real path.
            1 => bytes[40..]
                .fill_with(|| Some(self.below(256) as u8).filter(|byte| *byte != b'/').unwrap_or(0)),
            _ => {}
        }
        bytes
    }
}

/// Gives the guest some open files, and returns nodes that it knows.
fn acquaint(guest: &mut Guest) -> Vec<u64> {
    let (root, frozen) = (guest.find("share"), guest.find("frozen"));
    let mut known = vec![0, TOP, 2, root, root, root, frozen, guest.find("frozen/file")];
    known.extend(NAMES.iter().filter_map(|name| guest.lookup((root, name)).ok()));
    for &node in &known {
        let _ = guest.open(node, BOTH).or_else(|_| guest.open(node, READING));
    }
    known
}

#[test]
fn random_requests_change_nothing_that_they_may_not() {
    let mut successes = 0;
    for seed in 0..SEEDS {
        let files = [
            "share/file",
            "share/folder/file",
            "share/hidden",
            "share/kept/file",
            "share/above/secret",
            "frozen/file",
        ];
        let scratch = Scratch::with(&files);
        scratch.symlink("share/link", "outside");
        // The quota keeps a random length from filling the disk.
        let (hidden, read_only) = (paths(&["hidden", "above/secret"]), paths(&["kept"]));
        let shares = [
            Share { quota: Some(1 << 20), hidden, read_only, ..scratch.share("share") },
            Share { writable: false, ..scratch.share("frozen") },
        ];
        let protected = || {
            ["share", "share/above"].iter().for_each(|folder| scratch.chmod(folder, 0o755));
            ["outside", "frozen", "share/hidden", "share/kept", "share/above/secret"]
                .map(|path| scratch.survey(path))
        };
        let (before, mut dice, mut guest) = (protected(), Dice(seed), Guest::start(&shares));
        let mut known = acquaint(&mut guest);
        for number in 1..=REQUESTS_PER_SEED {
            guest.driver.recycle();
            guest.driver.offer(REQUESTS, &[&dice.request(&known)], &[dice.pick(&[1, 16, 200, 200, 4096])]);
            let used = guest.driver.collect(REQUESTS);
            assert_eq!(guest.driver.status(), RUNNING, "seed {seed}, request {number}");
            if let Some(used) = used.as_ref().filter(|used| used.written >= 16 && used.bytes[4..8] == [0; 4])
            {
                successes += 1;
                known.extend((used.written >= 144).then(|| word(&used.bytes, 16)));
            }
            // A request that waits would in time fill the queue.
            if used.is_none() || number % 100 == 0 {
                scratch.chmod("share", 0o755);
                guest = Guest::start(&shares);
                known = acquaint(&mut guest);
            } else if number % 100 == 70 {
                guest = guest.fork(&shares);
            }
        }
        assert_eq!(protected(), before, "seed {seed}");
    }
    assert!(successes > SEEDS * REQUESTS_PER_SEED / 20, "only {successes} requests made sense");
}

#[test]
fn a_request_that_is_cut_short_does_nothing() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, root) = Guest::mount(scratch.share("share"));
    let (before, file) = (scratch.survey(""), guest.open_path("share/file", BOTH));
    let mut write = message(WRITE, 1, file.node, &[file.handle, 0, 4, 0, 0], &["text"]);
    write.pop();
    for request in [
        write,
        message(UNLINK, 1, root, &[], &["file"]),
        message(RENAME, 1, root, &[root], &["file", "new"]),
        message(SYMLINK, 1, root, &[], &["new", "target"]),
        message(CREATE, 1, root, &[pair(BOTH, 0o644), 0], &["new"]),
        message(SETATTR, 1, file.node, &[8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], &[]),
    ] {
        for length in 1..request.len() {
            guest.driver.offer(REQUESTS, &[&request[..length]], &[256]);
            let used = guest.driver.collect(REQUESTS).unwrap();
            let refusal = pair(16, -Errno::INVAL.raw_os_error() as u32);
            assert!(if length < 40 { used.written == 0 } else { word(&used.bytes, 0) == refusal });
        }
    }
    assert_eq!(scratch.survey(""), before);
}

#[test]
fn an_oversized_request_stops_the_device_and_a_reset_closes_its_files() {
    let scratch = Scratch::with(&["share/file"]);
    let (mut guest, _) = Guest::mount(scratch.share("share"));
    let file = guest.open_path("share/file", BOTH);
    guest.driver.offer(REQUESTS, &[&vec![0; MAX_REQUEST + 1]], &[16]);
    assert!(guest.driver.collect(REQUESTS).is_none());
    assert_ne!(guest.driver.status() & NEEDS_RESET, 0);
    guest.driver.initialize(guest.driver.offered_features());
    assert_eq!((guest.read(file), scratch.descriptors()), (Err(Errno::STALE), 1));
    guest.find("share/file");
}
