//! Pauses and snapshots that leave out the memory.

use crate::harness::{Host, SMALL};

#[test]
fn the_disk_alone_keeps_what_was_not_synced_and_spoils_no_later_save() {
    let host = Host::new();
    let vm = host.create(SMALL);
    vm.sh("echo disk >note; echo memory >/dev/shm/note");
    vm.call("snapshot save --disk-only ID disk").succeeds();
    vm.save("whole");
    let read = "cat note /dev/shm/note 2>/dev/null; true";
    assert_eq!(host.call("run --from disk").sh(read).succeeds(), "disk\n");
    assert_eq!(host.call("run --from whole").sh(read).succeeds(), "disk\nmemory\n");

    vm.sh("echo more >>note");
    vm.call("pause --disk-only ID").succeeds();
    assert_eq!(vm.fork("").sh(read), "disk\nmore\n");
    vm.call("resume ID").succeeds();
    vm.sh("echo again >/dev/shm/note");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh(read), "disk\nmore\nagain\n");
}

#[test]
fn changes_to_a_cow_volume_are_not_dropped() {
    let host = Host::new();
    host.write("share/file", "shared");
    let vm = host.create(&format!("{SMALL} -v share:/share:cow"));
    vm.sh("echo mine >/share/file");
    vm.call("pause --disk-only ID").fails(":cow");
    assert_eq!(vm.sh("cat /share/file"), "mine\n");
}
