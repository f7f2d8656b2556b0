//! A fuzz harness: any request from a guest, to a gateway whose store is in memory.

mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use store::Store;
use store::version;
use thawbox_guest_protocol::s3::{Attributes, Op, RESERVED, Reply, Request};
use thawbox_protocol::message;
use thawbox_test_support::{Input, pattern, reached};

use crate::{Gateway, Grant, Scope, Service, lock};

const WRITABLE: &str = "users/al/";
const READ_ONLY: &str = "public/";
const KEYS: [&str; 6] = [
    "users/al/a",
    "users/al/b/a",
    "users/al/b/b",
    "users/al/.thawbox-snapshots/a",
    "users/alice/a",
    "public/a",
];
const NAMES: [&str; 5] = ["a", "b", "a", "b", "c d+%2F?#é"];
const BAD_NAMES: [&str; 8] =
    ["", ".", "..", "../alice", "\0", "\r\n", ".thawbox-snapshots", ".thawbox-attributes"];
/// Each key counts with 1 KiB besides its bytes.
const QUOTA: u64 = 16 << 10;
const MAX_REQUESTS: usize = 32;

/// Sends requests, which must keep to their mount's prefix, access and quota.
pub fn objects(data: &[u8]) {
    let mut input = Input::new(data);
    let mut service = Service::new(Default::default(), crate::CredentialSource::from_env());
    service.fake_store = Some(Store(BTreeMap::from(KEYS.map(|key| (key.into(), key.into()))).into()));
    let grant = |name: &str, prefix: &str, writable| {
        let scope = Scope { bucket: "bucket".into(), prefix: prefix.into(), writable };
        Grant { name: name.into(), scope, quota: Some(QUOTA), executable: false }
    };
    let service = Arc::new(service);
    let grants = vec![grant("rw", WRITABLE, true), grant("ro", READ_ONLY, false)];
    let refresh = input.pick(&[Duration::from_secs(3600), Duration::ZERO]);
    let gateway = Gateway::new(&service, None, grants, refresh, Arc::new(|_| {}));
    let objects = &service.fake_store.as_ref().unwrap().0;
    input.repeat(MAX_REQUESTS, |input| {
        let (mount, prefix) =
            input.pick(&[("rw", WRITABLE), ("rw", WRITABLE), ("rw", WRITABLE), ("ro", READ_ONLY)]);
        let path = path(input);
        let key = format!("{prefix}{path}");
        let old = lock(objects).get(&key).cloned();
        let (op, body) = operation(old.as_deref(), input);
        let request = Request { mount: mount.into(), path, op };
        let sent = input.message(&request);
        let mut output = Vec::new();
        gateway.serve(&[&sent, body].concat()[..], &mut output, &AllowAll).expect_err("the stream has ended");
        let objects = lock(objects);
        let counts = |key: &String| key.starts_with(WRITABLE) && !key.contains(RESERVED);
        let stored: usize =
            objects.iter().filter(|(key, _)| counts(key)).map(|(_, content)| content.len()).sum();
        assert!(stored as u64 <= QUOTA, "the mount holds {stored} bytes");
        if sent == message::encode(&request).unwrap() {
            check(request.op, body, objects.get(&key), &output);
        }
    });
}

/// `object` is what the request's path has afterwards.
fn check(op: Op, body: &[u8], object: Option<&Vec<u8>>, mut output: &[u8]) {
    match (op, message::receive(&mut output).expect("every request has a reply")) {
        (Op::Read { offset, length, .. }, Reply::Done) => {
            assert_eq!(output, &object.unwrap()[offset as usize..][..length as usize]);
            reached("read object");
        }
        (Op::Write { size, .. }, Reply::Stored(stored)) => {
            assert_eq!((&object.unwrap()[..], stored), (&body[..size as usize], version(object.unwrap())));
            reached("stored object");
        }
        (_, Reply::Page { entries, .. }) => {
            assert!(entries.iter().all(|(name, _)| !name.contains('/') && !name.starts_with(RESERVED)));
            reached("listed folder");
        }
        (_, Reply::Renamed(_)) => reached("moved object"),
        (_, Reply::Failed { errno, .. }) if errno == rustix::io::Errno::DQUOT.raw_os_error() => {
            reached("full mount")
        }
        _ => {}
    }
}

fn path(input: &mut Input) -> String {
    let name = |input: &mut Input| match input.below(32) {
        29 => "x".repeat(input.pick(&[245, 255, 256])),
        30 | 31 => input.pick(&BAD_NAMES).into(),
        _ => input.pick(&NAMES).into(),
    };
    Vec::from_iter((0..input.pick(&[1, 1, 1, 2, 2, 0, 4])).map(|_| name(input))).join("/")
}

/// An operation on a path that has `old`, and the bytes that follow it.
fn operation(old: Option<&[u8]>, input: &mut Input) -> (Op, &'static [u8]) {
    let base = if input.one_in(16) { Some(input.nasty_text()) } else { old.map(version) };
    let version = base.clone().unwrap_or_default();
    let modified = input.one_in(4).then(|| Duration::new(input.edge(), 999_999_999));
    let attributes = Attributes { executable: input.one_in(4), link: input.one_in(4), modified };
    let op = match input.below(16) {
        0..4 => {
            let body = pattern(input.below(251) as usize, input.pick(&[0, 10, 10, 7000]));
            return (Op::Write { base, size: input.mostly(body.len() as u64), attributes }, body);
        }
        4 | 5 => Op::Read { version, offset: input.mostly_below(4), length: input.mostly_below(8) as u32 },
        6 => Op::Find,
        7 => Op::Refresh,
        8 => Op::List { after: if input.any() { path(input) } else { String::new() } },
        9 => Op::Describe { version, attributes },
        10 => Op::MakeFolder,
        11 => Op::Remove,
        12 => Op::RemoveFolder,
        _ => Op::Rename(path(input)),
    };
    (op, &[])
}

#[test]
fn seeded() {
    let states = ["read object", "stored object", "listed folder", "moved object", "full mount"];
    thawbox_test_support::check_seeds(objects, 1000, &states);
}

/// Lets every request through.
struct AllowAll;

impl crate::AuditHook for AllowAll {
    fn begin(&self, access: crate::Access) -> Option<u64> {
        assert!(access.key.len() < 8 << 10, "a record would have no bound");
        Some(0)
    }

    fn finish(&self, _: u64, _: Option<String>) {}
}
