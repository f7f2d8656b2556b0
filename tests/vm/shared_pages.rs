//! What clones share of a snapshot, what they learn of it, and what pauses leave in the store.

use std::collections::BTreeSet;
use std::fs;

use crate::harness::{Host, MIB, Monitor, SMALL, Sandbox, store};

const BULK: u64 = 24 * MIB;
const READ_BULK: &str = "cksum </dev/shm/bulk";

/// Returns what [`READ_BULK`] prints.
fn fill(vm: &Sandbox) -> String {
    vm.sh(&format!("head -c {BULK} /dev/urandom >/dev/shm/bulk; {READ_BULK}"))
}

/// Fails unless reading the bulk leaves most of it shared.
#[track_caller]
fn assert_shares_bulk(vm: &Sandbox, checksum: &str) {
    let monitor = Monitor::of(vm);
    let before = monitor.private_memory();
    assert_eq!(vm.sh(READ_BULK), checksum);
    let after = monitor.private_memory();
    assert!(
        after < before + BULK / 2 && after < BULK,
        "it had {before} bytes of its own, and now has {after}"
    );
}

fn shared_copies(vm: &Sandbox) -> BTreeSet<String> {
    Monitor::of(vm).mapped_files().into_iter().filter(|path| path.contains("/copies/")).collect()
}

#[test]
fn clones_and_forks_share_all_that_they_only_read_and_free_it_at_the_end() {
    let host = Host::new();
    let original = host.create("");
    let checksum = fill(&original);
    original.save("saved");
    let forks = [(); 2].map(|()| original.fork(""));
    let clones = [(); 2].map(|()| host.create("--from saved"));
    // The original can no longer change what they see.
    original.sh("dd if=/dev/zero of=/dev/shm/bulk bs=1M count=24 conv=notrunc");
    for vm in forks.iter().chain(&clones) {
        assert_shares_bulk(vm, &checksum);
    }
    clones[0].sh("echo mine 1<>/dev/shm/bulk");
    assert_eq!(clones[1].sh(READ_BULK), checksum);

    let own = &(&shared_copies(&forks[0]) | &shared_copies(&clones[0])) - &shared_copies(&original);
    assert!(!own.is_empty());
    for fork in &forks {
        fork.call("rm ID").succeeds();
    }
    host.call("snapshot rm saved").succeeds();
    let left =
        Monitor::of(&original).inspect(&format!("ls {} 2>/dev/null; true", Vec::from_iter(own).join(" ")));
    assert_eq!(left, "");
    assert_eq!(clones[1].sh(READ_BULK), checksum);
}

#[test]
fn tenants_map_no_file_in_common() {
    let host = Host::new();
    let files = |options: &str| {
        let vm = host.create(&format!("{SMALL} {options}"));
        assert_eq!(vm.sh("echo ready"), "ready\n");
        Monitor::of(&vm).mapped_files()
    };
    let [one, again, other, none] = ["--tenant acme", "--tenant acme", "--tenant other", ""].map(files);
    assert_eq!(one, again);
    assert_eq!(one.len(), 2, "the image and the base snapshot's memory: {one:?}");
    assert!(one.is_disjoint(&other) && one.is_disjoint(&none), "{one:?}, {other:?}, {none:?}");
}

#[test]
fn a_snapshot_learns_what_its_starts_write_and_keeps_that_out_of_its_record() {
    let host = Host::new();
    let original = host.create("");
    fill(&original);
    original.save("saved");
    let record = fs::read(host.state("snapshots/saved")).unwrap();
    let sandboxes = || host.create("--from saved");
    let written_at_start = |vm: &Sandbox| Monitor::of(vm).private_memory();

    let first = sandboxes();
    let unlearned = written_at_start(&first);
    for vm in [first, sandboxes(), sandboxes()] {
        // Every other page, so that no block of them is written whole.
        vm.exec("").python("f = open('/dev/shm/bulk', 'r+b', 0)\nfor page in range(0, 2048, 2): f.seek(page << 12); f.write(b'x')").succeeds();
        vm.call("rm ID").succeeds();
    }
    let learned = written_at_start(&sandboxes());
    assert!(learned > unlearned + 3 * MIB, "a start copied {unlearned} bytes, and now copies {learned}");
    assert!(fs::read(host.state("snapshots/saved")).unwrap() == record);
}

#[test]
fn pauses_keep_the_store_within_twice_the_sandbox_and_lose_nothing() {
    let host = Host::new();
    let vm = host.create(SMALL);
    let stored = || -> u64 {
        store::layers(&host.state("blobs")).iter().map(|layer| fs::metadata(layer).unwrap().len()).sum()
    };
    let mut sizes = Vec::new();
    for turn in 0..6 {
        let read = "cksum file /dev/shm/turn-*";
        let write = "dd if=/dev/urandom of=file bs=1M count=16 conv=notrunc,fsync status=none";
        let before = vm.sh(&format!("{write}; echo {turn} >/dev/shm/turn-{turn}; {read}"));
        vm.call("pause ID").succeeds();
        sizes.push(stored());
        vm.call("resume ID").succeeds();
        assert_eq!(
            vm.exec("-u root").sh(&format!("echo 1 >/proc/sys/vm/drop_caches; cd ~user; {read}")).succeeds(),
            before
        );
    }
    assert!(sizes.iter().all(|size| *size < 2 * sizes[0]), "{sizes:?}");
}
