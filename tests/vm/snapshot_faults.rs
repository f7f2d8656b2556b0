//! Saves that fail, and snapshots that are damaged.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use thawbox_snapshot::Manifest;

use crate::harness::store::{self, Damage, RECORD};
use crate::harness::{Host, MIB, Running, Sandbox, eventually};

/// Fills a file in the guest, so that its pages can be found in a layer.
const MARK: &str = "a-line-to-find-in-a-layer";

/// A sandbox with an `earlier` snapshot, and enough changes since then to make a save take a while.
fn dirty_sandbox(host: &Host) -> Sandbox<'_> {
    let vm = host.create("");
    vm.sh("echo earlier >note");
    vm.save("earlier");
    vm.sh("echo later >note; yes | head -c 32M >/dev/shm/bulk");
    vm
}

/// Returns once the save is writing its layers, or has already ended.
fn start_saving(vm: &Sandbox) -> Running {
    let supervisor = vm.supervisor();
    let before = supervisor.bytes_written();
    let mut save = vm.call("snapshot save ID later").start();
    eventually("the save is under way", || supervisor.bytes_written() > before + MIB || save.has_exited());
    save
}

/// Each snapshot that is listed holds a note with its own name.
fn assert_all_whole(host: &Host) {
    assert!(host.snapshot("earlier")["damage"].is_null());
    for row in host.snapshots() {
        let name = row["name"].as_str().unwrap();
        assert_eq!(host.call(&format!("run --from {name} -- cat note")).succeeds(), format!("{name}\n"));
    }
}

#[test]
fn a_save_whose_client_is_killed_leaves_the_sandbox_running() {
    let host = Host::new();
    let vm = dirty_sandbox(&host);
    drop(start_saving(&vm));
    assert_eq!(vm.sh("cat note"), "later\n");
    assert_all_whole(&host);

    vm.call("snapshot save --force ID later").succeeds();
    assert_eq!(host.call("run --from later").sh("cat note; tail -1 /dev/shm/bulk").succeeds(), "later\ny\n");
}

#[test]
fn a_save_whose_supervisor_is_killed_leaves_no_broken_snapshot() {
    let host = Host::new();
    let vm = dirty_sandbox(&host);
    let supervisor = vm.supervisor();
    let save = start_saving(&vm);
    supervisor.signal(Signal::KILL);
    save.finish();
    assert_all_whole(&host);
}

#[test]
fn a_save_that_meets_a_full_disk_fails_and_the_next_one_misses_nothing() {
    let host = Host::new();
    let vm = dirty_sandbox(&host);
    vm.supervisor().limit_files(Some(MIB));
    vm.call("snapshot save ID later").fails("");
    vm.call("snapshot save --force ID earlier").fails("");
    vm.call("pause ID").fails("");
    assert_eq!(vm.sh("cat note"), "later\n");
    assert_eq!(host.snapshots().len(), 1);

    vm.supervisor().limit_files(None);
    vm.save("later");
    assert_all_whole(&host);
    assert_eq!(host.call("run --from later -- tail -1 /dev/shm/bulk").succeeds(), "y\n");
}

#[test]
fn a_damaged_or_foreign_snapshot_is_refused_with_the_cause_and_can_be_removed() {
    let host = Host::new();
    host.create("").save("saved");
    let path = host.state("snapshots/saved");
    let whole = fs::read(&path).unwrap();

    let mut flipped = whole.clone();
    store::flip_a_bit(&mut flipped);
    // The version follows 8 bytes of magic, and a digest of the rest ends the file.
    let mut future = whole[..whole.len() - blake3::OUT_LEN].to_vec();
    future[8..12].copy_from_slice(&99_u32.to_le_bytes());
    future.extend(*blake3::hash(&future).as_bytes());

    for (content, cause) in [
        (flipped, "damaged"),
        (whole[..whole.len() / 2].to_vec(), "damaged"),
        (future, "version 99"),
        (b"Some other program's file.".repeat(9), "not a thawbox"),
    ] {
        store::damage(&path, Damage::Rot, |bytes| *bytes = content);
        assert_eq!(host.call("run --from saved -- echo ran").fails(cause).text(), "");
        assert!(host.snapshot("saved")["damage"].as_str().unwrap().contains(cause));
    }
    host.call("snapshot rm saved").succeeds();
    assert!(host.snapshots().is_empty());
}

/// Saves a sandbox in which `file` is full of [`MARK`]s, and returns the layers that hold them.
fn save_marked(host: &Host, file: &str) -> Vec<PathBuf> {
    let vm = host.create("");
    let script = format!("yes {MARK} | head -c 1M >{file}; sync; echo 3 >/proc/sys/vm/drop_caches");
    vm.exec("-u root").sh(&script).succeeds();
    vm.save("marked");
    vm.call("rm ID").succeeds();
    let mut layers = store::layers(&host.state("blobs"));
    layers.retain(|layer| !marked_pages(&fs::read(layer).unwrap()).is_empty());
    assert!(!layers.is_empty());
    layers
}

/// The offsets of the pages that hold nothing but marks. What else is damaged would stop a start too early.
fn marked_pages(layer: &[u8]) -> Vec<usize> {
    let lines = format!("{MARK}\n").repeat(200).into_bytes();
    let is_marked = |page: &[u8]| (0..=MARK.len()).any(|shift| lines[shift..].starts_with(page));
    let pages = layer.chunks_exact(4096).enumerate();
    pages.filter(|(_, page)| is_marked(page)).map(|(number, _)| number * 4096).collect()
}

fn damaged_pages_are_never_read(file: &str, how: Damage, options: &str) {
    let host = Host::new();
    for layer in save_marked(&host, file) {
        store::damage(&layer, how, |bytes| marked_pages(bytes).into_iter().for_each(|at| bytes[at] = b'!'));
    }
    let outcome = host.call(&format!("run --from marked {options} -- cat {file}")).fails("damaged");
    assert!(!outcome.stdout.contains(&b'!'), "{outcome}");
    host.assert_no_sandboxes();
    assert!(host.snapshot("marked")["damage"].as_str().unwrap().contains("damaged"));
}

#[test]
fn overwritten_memory_is_refused() {
    damaged_pages_are_never_read("/dev/shm/file", Damage::Overwrite, "");
}

#[test]
fn rotten_memory_never_reaches_the_guest() {
    damaged_pages_are_never_read("/dev/shm/file", Damage::Rot, "");
}

#[test]
fn rotten_memory_never_reaches_the_guest_through_a_mapped_file() {
    damaged_pages_are_never_read("/dev/shm/file", Damage::Rot, "--memory-backend file");
}

#[test]
fn a_rotten_disk_never_reaches_the_guest() {
    damaged_pages_are_never_read("/var/file", Damage::Rot, "");
}

#[test]
fn a_layer_that_is_cut_short_or_missing_is_refused() {
    let host = Host::new();
    let layer = save_marked(&host, "/dev/shm/file").remove(0);
    store::damage(&layer, Damage::Rot, |bytes| bytes.truncate(bytes.len() / 2));
    host.call("run --from marked -- true").fails("damaged");
    fs::remove_file(&layer).unwrap();
    host.call("run --from marked -- true").fails(&layer.file_name().unwrap().to_str().unwrap()[..12]);
}

/// The files of a snapshot's newest layers of memory and of disk.
fn newest_layers(host: &Host, name: &str) -> [PathBuf; 2] {
    let record = fs::read(host.state(&format!("snapshots/{name}"))).unwrap();
    let (manifest, _notes): (Vec<u8>, String) = RECORD.unwrap(&record, &name).unwrap();
    let Manifest { memory, disk, .. } = Manifest::decode(&manifest, &name).unwrap();
    [memory, disk].map(|layers| host.state(&format!("blobs/{}", layers.last().unwrap())))
}

#[test]
fn a_save_restores_the_files_of_its_parent_that_it_still_has_open() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("echo earlier >note; sync");
    vm.save("earlier");
    let [memory, disk] = newest_layers(&host, "earlier");
    store::damage(&memory, Damage::Rot, |bytes| bytes.truncate(bytes.len() / 2));
    fs::remove_file(disk).unwrap();
    vm.sh("echo later >note");
    vm.save("later");
    assert_all_whole(&host);
}

#[test]
fn no_save_builds_on_a_damaged_layer() {
    let host = Host::new();
    save_marked(&host, "/var/file");
    let [_, disk] = newest_layers(&host, "marked");
    store::damage(&disk, Damage::Rot, |bytes| {
        let pages = marked_pages(bytes);
        bytes[pages[pages.len() / 2]] = b'!';
    });
    let vm = host.create("--from marked");
    for words in ["snapshot save ID child", "fork ID", "pause ID"] {
        vm.call(words).fails("is damaged").says(disk.to_str().unwrap());
    }
    assert_eq!(vm.sh("echo alive"), "alive\n");
    let [marked] = &host.snapshots()[..] else { panic!("a child was saved") };
    assert!(marked["damage"].as_str().unwrap().contains("damaged"));
}
