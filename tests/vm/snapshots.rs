//! Saving sandboxes, and starting from what was saved.

use std::path::PathBuf;

use serde_json::json;

use crate::harness::{Host, MIB, TWO_CPUS, assert_same, repetitions, store};

/// Leaves the disk as the only place that files can be read from.
const FORGET_FILES: &str = "sync; echo 3 >/proc/sys/vm/drop_caches";

fn size(host: &Host, name: &str) -> u64 {
    host.snapshot(name)["size"].as_u64().unwrap()
}

#[test]
fn a_snapshot_holds_memory_processes_and_the_disk_and_the_original_goes_on() {
    let host = Host::new();
    let original = host.create("");
    let counter = original.start_counter();
    assert_eq!(original.count(), 1);
    original.sh("echo disk >synced; sync; echo dirty >unsynced; echo memory >/dev/shm/file");
    original.save("saved");
    assert_eq!([original.count(), original.count()], [2, 3]);
    original.sh("echo later | tee synced unsynced /dev/shm/file; sync");

    let mut streams = vec![original.check_identity()];
    for backend in ["", "--memory-backend file"] {
        let copy = host.create(&format!("--from saved {backend}"));
        let stream = copy.check_identity();
        assert!(!streams.contains(&stream));
        streams.push(stream);
        copy.exec("-u root").sh(FORGET_FILES).succeeds();
        assert_eq!(copy.sh("cat synced unsynced /dev/shm/file"), "disk\ndirty\nmemory\n");
        assert_eq!(copy.count(), 2);
        copy.attach(counter).start().prints("1\n2\n");
    }
}

#[test]
fn snapshots_are_listed_replaced_only_by_force_and_removed_with_their_layers() {
    let host = Host::new();
    assert!(host.snapshots().is_empty());
    let vm = host.create("");
    vm.save("saved");
    let row = host.snapshot("saved");
    assert!(row["image"] == "default" && row["cpus"] == 1 && row["damage"].is_null(), "{row}");
    assert!(row["memory"] == 2048 * MIB && row["disk"] == 10240 * MIB && row["created"].is_string(), "{row}");
    vm.record(json!({ "event": "save", "source": "supervisor", "bytes": row["size"].as_u64().unwrap() }));
    assert!(host.call("snapshot ls").succeeds().contains("saved"));

    vm.sh("touch newer");
    vm.call("snapshot save ID saved").fails("saved");
    vm.call("snapshot save ID ../escape").exits(125);
    host.call("run --from saved -- test -e newer").exits(1);
    vm.call("snapshot save --force ID saved").succeeds();
    host.call("run --from saved -- test -e newer").succeeds();

    vm.call("rm ID").succeeds();
    host.call("snapshot rm saved").succeeds();
    assert!(host.snapshots().is_empty());
    assert_eq!(store::layers(&host.state("blobs")), [] as [PathBuf; 0]);
    host.call("snapshot rm saved").fails("saved");
    host.call("run --from saved -- true").fails("saved");
}

#[test]
fn a_save_stores_only_what_changed_and_no_zeros() {
    let host = Host::new();
    let parent = host.create("");
    parent.sh("head -c 24M /dev/urandom >/dev/shm/noise; head -c 48M /dev/zero >/dev/shm/zeros");
    parent.save("parent");
    parent.save("again");
    let child = host.create("--from parent");
    child.sh("md5sum /dev/shm/noise; head -c 2M /dev/urandom >/dev/shm/more");
    child.save("child");

    let sizes = ["parent", "again", "child"].map(|name| size(&host, name) / MIB);
    assert!(matches!(sizes, [24..48, 0..12, 2..20]), "the saves took {sizes:?} MiB");
}

#[test]
fn pages_that_were_never_touched_or_were_zeroed_are_saved_faithfully() {
    let host = Host::new();
    let first = host.create("");
    first.sh(
        "for file in kept wiped /dev/shm/kept /dev/shm/wiped; do head -c 1M /dev/urandom >$file; done; sync",
    );
    let kept = first.sh("md5sum kept /dev/shm/kept");
    first.save("first");

    let second = host.create("--from first");
    second
        .sh("for file in wiped /dev/shm/wiped; do dd if=/dev/zero of=$file bs=1M count=1 conv=notrunc; done");
    second.exec("-u root").sh(FORGET_FILES).succeeds();
    second.save("second");

    let third = host.create("--from second");
    assert_eq!(third.sh("md5sum kept /dev/shm/kept"), kept);
    assert_same(third.sh("cat wiped /dev/shm/wiped").as_bytes(), &vec![0; 2 * MIB as usize]);
}

#[test]
fn the_last_of_many_generations_survives_the_removal_of_its_ancestors() {
    let host = Host::new();
    let generations = repetitions("THAWBOX_TEST_GENERATIONS", 4);
    let mut vm = host.create("");
    vm.start_counter();
    for generation in 1..=generations {
        assert_eq!(vm.count(), generation);
        vm.sh(&format!("echo {generation} >>history; sync"));
        vm.save(&format!("g{generation}"));
        vm.call("rm ID").succeeds();
        vm = host.create(&format!("--from g{generation}"));
    }
    vm.call("rm ID").succeeds();
    for ancestor in 1..generations {
        host.call(&format!("snapshot rm g{ancestor}")).succeeds();
    }

    let last = host.create(&format!("--from g{generations}"));
    assert_eq!(last.count(), generations + 1);
    last.exec("-u root").sh(FORGET_FILES).succeeds();
    assert_eq!(last.sh("cat history"), last.sh(&format!("seq {generations}")));
}

#[test]
fn a_running_sandbox_outlives_the_snapshot_that_it_came_from() {
    let host = Host::new();
    let first = host.create("");
    let digest = first.sh("head -c 1M /dev/urandom >/dev/shm/file; md5sum /dev/shm/file");
    first.save("parent");
    first.call("rm ID").succeeds();

    let second = host.create("--from parent");
    host.call("snapshot rm parent").succeeds();
    second.save("orphan");
    assert_eq!(second.sh("md5sum /dev/shm/file"), digest);
    second.call("rm ID").succeeds();
    assert_eq!(host.call("run --from orphan -- md5sum /dev/shm/file").succeeds(), digest);
}

#[test]
fn a_save_under_load_disturbs_neither_the_original_nor_the_copy() {
    let host = Host::new();
    let original = host.create(TWO_CPUS);
    let writer = original.detach(
        "until [ -e stop ]; do
             head -c 256K /dev/urandom >/dev/shm/expected
             dd if=/dev/shm/expected of=file bs=64K oflag=direct status=none
             dd if=file bs=64K iflag=direct status=none | cmp - /dev/shm/expected || exit
             echo verified
         done",
    );
    original.attach(writer).start().prints("verified");
    let client = original.exec("").sh("n=1000000; until [ -e stop ]; do echo $((n += 1)); done").start();
    client.prints("1000100\n");
    let talker = original.latest_pid();
    original.save("busy");

    original.sh("touch stop");
    original.attach(writer).succeeds();
    let heard = client.exits(0).text();
    assert!(heard.starts_with("1000001\n"));
    assert_consecutive(&heard);

    let copy = host.create("--from busy");
    copy.sh("touch stop");
    copy.attach(writer).succeeds();
    copy.await_end(talker);
    assert_consecutive(&copy.attach(talker).succeeds());
}

/// The first line is left out, since its beginning may have been dropped.
#[track_caller]
fn assert_consecutive(text: &str) {
    let numbers: Vec<u64> = text.lines().skip(1).map(|line| line.parse().expect(line)).collect();
    assert!(numbers.len() > 1);
    assert_eq!(numbers.windows(2).find(|pair| pair[1] != pair[0] + 1), None);
}
