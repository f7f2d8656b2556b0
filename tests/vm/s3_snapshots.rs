//! Snapshots that travel through S3.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};
use thawbox_snapshot::Manifest;

use crate::harness::s3::BUCKET;
use crate::harness::store::RECORD;
use crate::harness::{Fault, Host, MIB, Minio, SMALL, Sandbox, eventually};

const RECORDS: &str = "saved/.thawbox-snapshots/records";
const BULK: u64 = 20 * MIB;
const READ_BULK: &str = "cksum </dev/shm/bulk";

fn url(name: &str) -> String {
    format!("s3://{BUCKET}/saved/{name}")
}

fn push(host: &Host, minio: &Minio, name: &str) {
    host.call(&format!("snapshot push {name} {} {}", url(name), minio.endpoint())).succeeds();
}

fn from(minio: &Minio, name: &str) -> String {
    format!("--from {} {}", url(name), minio.endpoint())
}

/// Fills much of the guest's memory with what no other snapshot holds, and returns the output of [`READ_BULK`].
fn fill(vm: &Sandbox) -> String {
    vm.sh(&format!("head -c {BULK} /dev/urandom >/dev/shm/bulk; {READ_BULK}"))
}

/// How many bytes of a blob have been downloaded since the last look.
fn downloaded(minio: &Minio, digest: &str) -> u64 {
    let exchanges = minio.proxy.take().into_iter().filter(|exchange| exchange.line.ends_with(digest));
    exchanges.map(|exchange| exchange.answer_bytes as u64).sum()
}

/// A record's manifest and notes.
struct Record(Manifest, Value);

impl Record {
    fn get(minio: &Minio, name: &str) -> Self {
        let bytes = minio.get(&format!("{RECORDS}/{name}")).unwrap();
        let (manifest, notes): (Vec<u8>, String) = RECORD.unwrap(&bytes, &name).unwrap();
        Self(Manifest::decode(&manifest, &name).unwrap(), notes.parse().unwrap())
    }

    /// Stores a changed copy of the record `original`, with valid checksums.
    fn forge(minio: &Minio, original: &str, name: &str, change: impl FnOnce(&mut Manifest, &mut Value)) {
        let Self(mut manifest, mut notes) = Self::get(minio, original);
        change(&mut manifest, &mut notes);
        minio.put(&format!("{RECORDS}/{name}"), RECORD.wrap(&(manifest.encode(), notes.to_string())));
    }
}

#[test]
fn push_and_pull_move_only_what_is_missing_and_trust_nothing() {
    let here = Host::new();
    let there = Host::new();
    let minio = Minio::start(&here);
    minio.admit(&there);
    let vm = here.create(SMALL);
    for name in ["parent", "child"] {
        vm.sh(&format!("echo {name} >>note; sync"));
        vm.save(name);
    }
    vm.call("rm ID").succeeds();

    minio.proxy.refuse_uploads();
    here.call(&format!("snapshot push parent {} {}", url("parent"), minio.endpoint())).fails("AccessDenied");
    assert!(minio.proxy.take_lines("PUT").iter().all(|line| !line.contains(RECORDS)));
    minio.proxy.heal();
    push(&here, &minio, "parent");
    minio.proxy.take();
    push(&here, &minio, "child");
    let (Record(child, _), puts) = (Record::get(&minio, "child"), minio.proxy.take_lines("PUT"));
    let added = [child.memory.last(), child.disk.last()].map(|digest| digest.unwrap().to_string());
    let is_added =
        |line: &String| added.iter().any(|digest| line.contains(digest)) || line.ends_with("/child");
    assert!(puts.iter().all(is_added) && puts.last().unwrap().ends_with("/child"), "{puts:?}");

    // With an empty cache, it has neither the image nor the base snapshot.
    let pull = |name: &str, rest: &str| {
        let words = format!("snapshot pull {} {rest} {}", url(name), minio.endpoint());
        there.call(&words).env("XDG_CACHE_HOME", there.path("empty"))
    };
    minio
        .proxy
        .inject(|line| if line.contains("/blobs/") { Fault::Rewrite(flip_last_byte) } else { Fault::None });
    pull("parent", "copy").fails("is damaged");
    assert_eq!(there.snapshots(), [] as [Value; 0]);
    minio.proxy.heal();
    pull("parent", "copy").succeeds();
    pull("child", "copy").fails("already a snapshot");
    minio.proxy.take();
    pull("child", "copy --force").exits(0).says("downloaded 2 of");
    let gets = minio.proxy.take_lines("GET");
    assert!(gets.iter().all(is_added), "{gets:?}");
    assert_eq!(there.call("run --from copy -- cat note").succeeds(), "parent\nchild\n");

    there.write("private/secret", "the host's");
    Record::forge(&minio, "child", "greedy", |_, notes| {
        let volume = json!({ "source": there.path("private"), "target": "/loot" });
        notes["config"] =
            json!({ "volumes": [volume], "name": "forged", "console": there.path("private/secret") });
    });
    pull("greedy", "greedy").succeeds();
    for source in [from(&minio, "greedy"), "--from greedy".into()] {
        let vm = there.create(&source);
        assert_eq!(vm.sh("cat note; test ! -e /loot/secret"), "parent\nchild\n");
        assert!(vm.row().unwrap()["name"].is_null());
    }

    Record::forge(&minio, "child", "theirs", |_, notes| notes["s3_user"] = "alice".into());
    Record::forge(&minio, "child", "huge", |manifest, _| manifest.size.memory = 1 << 60);
    Record::forge(&minio, "child", "alien", |manifest, _| change_vendor(&mut manifest.vm_state));
    let stranger = Host::new();
    minio.admit(&stranger);
    minio.proxy.take();
    for (name, cause) in [
        ("theirs", "belongs to another S3 user"),
        ("huge", "memory must be from"),
        ("alien", "lacks a CPU from the same vendor, Fake"),
        ("absent", "there is no snapshot"),
    ] {
        stranger.call(&format!("run {} -- true", from(&minio, name))).fails(cause);
    }
    assert!(minio.proxy.take_lines("").iter().all(|line| line.contains(RECORDS)));
    stranger.assert_no_sandboxes();
}

/// Spoils the body of an answer that has one.
#[expect(clippy::ptr_arg, reason = "it is for `Fault::Rewrite`")]
fn flip_last_byte(answer: &mut Vec<u8>) {
    if answer.starts_with(b"HTTP/1.1 206") {
        *answer.last_mut().unwrap() ^= 1;
    }
}

/// Replaces the first four letters of the CPU's vendor in a machine's state, and mends its checksum.
fn change_vendor(state: &mut [u8]) {
    let (body, digest) = state.split_last_chunk_mut::<32>().unwrap();
    let place = body.windows(4).position(|word| word == b"Auth" || word == b"Genu").unwrap();
    body[place..place + 4].copy_from_slice(b"Fake");
    *digest = blake3::hash(body).into();
}

#[test]
fn a_push_to_where_sandboxes_mount_is_refused_before_any_request() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let settings =
        json!({ "s3": { "bucket": BUCKET, "mounts": [{ "prefix": "teams/{org}", "target": "/team" }] } });
    host.write("settings.json", settings.to_string());
    let push =
        |path| host.call(&format!("snapshot push any {path} --config settings.json {}", minio.endpoint()));
    for folder in ["users/alice", "orgs/acme/deep", "public", "teams/acme"] {
        push(format!("s3://{BUCKET}/{folder}/work")).fails("sandboxes can mount the prefix");
    }
    push(format!("s3://{BUCKET}")).fails("not a snapshot's URL");
    push(url("work")).fails("there is no snapshot");
    assert_eq!(minio.proxy.take_lines(""), [] as [String; 0]);
}

#[test]
fn work_goes_on_at_another_host_before_its_memory_has_arrived() {
    let here = Host::new();
    let there = Host::isolated();
    let minio = Minio::start(&here);
    minio.admit(&there);
    let original = here.create(SMALL);
    original.start_counter();
    assert_eq!(original.count(), 1);
    let checksum = fill(&original);
    original.save("work");
    original.call("rm ID").succeeds();
    push(&here, &minio, "work");
    let Record(manifest, _) = Record::get(&minio, "work");
    fs::remove_file(there.cache().join(format!("blobs/{}", manifest.image))).unwrap();
    let top = manifest.memory.last().unwrap().to_string();
    let size = fs::metadata(here.state(&format!("blobs/{top}"))).unwrap().len();

    minio.proxy.take();
    let vm = there.create(&from(&minio, "work"));
    assert_eq!(vm.count(), 2);
    let early = downloaded(&minio, &top);
    assert!(early + BULK / 2 < size, "{early} of {size} bytes were downloaded");
    assert_eq!(vm.sh(READ_BULK), checksum);

    // What has arrived is cached.
    minio.proxy.take();
    assert_eq!(there.call(&format!("run {}", from(&minio, "work"))).sh(READ_BULK).succeeds(), checksum);
    let again: usize = minio.proxy.take().iter().map(|exchange| exchange.answer_bytes).sum();
    assert!((again as u64) < BULK / 8, "{again} bytes were downloaded again");

    let fork = vm.fork("");
    drop(minio);
    fs::remove_dir_all(there.cache().join("partial")).unwrap();
    assert_eq!((vm.count(), fork.count()), (3, 3));
}

#[test]
fn a_process_that_waits_for_its_memory_sleeps_while_others_run() {
    // Once it is told to, it reads its heap in user mode, where KVM can report a page that is on its way. Its child
    // tells it, and then reports when it is in an uninterruptible sleep. The rehearsal loads all else that the two need.
    const PROGRAM: &str = "
import os, sys, time
ask, tell = os.pipe()
if os.fork():
    heap = os.urandom(64 << 20)
    open('ready', 'w')
    while order := os.read(ask, 1):
        heap.count(b'x', 0, len(heap) if order == b'g' else 1)
for order in sys.stdin:
    os.write(tell, order[0].encode())
    while order == 'go\\n' and ') D ' not in open(f'/proc/{os.getppid()}/stat').read():
        time.sleep(0.01)
    print('saw', order.strip(), flush=True)
";
    let here = Host::new();
    let there = Host::new();
    let minio = Minio::start(&here);
    minio.admit(&there);
    let original = here.create("");
    original.sh("mkfifo orders");
    let pid =
        original.exec("-d").args(["--", "sh", "-c", "exec python3 -c \"$0\" <>orders", PROGRAM]).succeeds();
    original.sh("until test -e ready; do sleep 0.1; done");
    original.save("work");
    original.call("rm ID").succeeds();
    push(&here, &minio, "work");

    let vm = there.create(&from(&minio, "work"));
    let output = vm.attach(pid.trim().parse().unwrap()).start();
    vm.sh("echo rehearsal >orders");
    output.prints("saw rehearsal");
    minio.proxy.inject(|_| {
        std::thread::sleep(std::time::Duration::from_secs(1));
        Fault::None
    });
    vm.sh("echo go >orders");
    output.prints("saw go");
}

#[test]
fn a_store_that_fails_holds_the_sandbox_and_one_that_lies_stops_it() {
    let here = Host::new();
    let there = Host::new();
    let minio = Minio::start(&here);
    minio.admit(&there);
    let original = here.create(SMALL);
    let checksum = fill(&original);
    original.save("work");
    original.call("rm ID").succeeds();
    push(&here, &minio, "work");

    let start_reading = |fault: Fault| {
        let vm = there.create(&from(&minio, "work"));
        let mut reader =
            vm.exec("-i").stdin(Stdio::piped()).sh(&format!("echo ready; read _; {READ_BULK}")).start();
        reader.prints("ready");
        minio.proxy.inject(move |_| fault);
        reader.send("\n");
        (vm, reader)
    };
    let (_, reader) = start_reading(Fault::Rewrite(flip_last_byte));
    assert_eq!(reader.fails("does not match its checksum").says("/blobs/").text(), "ready\n");
    there.assert_no_sandboxes();

    minio.proxy.heal();
    let (vm, reader) = start_reading(Fault::Refuse(403, "AccessDenied"));
    eventually("the alert is raised", || vm.audit().iter().any(|record| record["alert"] == "snapshot_store"));
    minio.proxy.heal();
    let outcome = reader.exits(0);
    assert_eq!(outcome.says("AccessDenied").says("/blobs/").text(), format!("ready\n{checksum}"));
    vm.call("rm ID").succeeds();

    // Nothing false was cached. A pause needs the rest of the memory, and after it the store is not needed.
    let vm = there.create(&from(&minio, "work"));
    vm.call("pause ID").succeeds();
    drop(minio);
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh(READ_BULK), checksum);
}
