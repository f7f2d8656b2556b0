//! The boot id, which tells clones apart.

use std::collections::HashSet;

use crate::harness::{Host, Sandbox};

const READ: &str = "cat /proc/sys/kernel/random/boot_id";

fn boot_id(vm: &Sandbox) -> String {
    let id = vm.sh(READ);
    let groups: Vec<_> = id.strip_suffix('\n').unwrap().split('-').map(str::len).collect();
    assert_eq!(groups, [8, 4, 4, 4, 12], "{id}");
    id
}

#[test]
fn each_clone_has_a_boot_id_of_its_own_although_the_original_has_read_one() {
    let host = Host::new();
    let original = host.create("");
    let first = boot_id(&original);
    original.save("saved");
    let clones =
        [original.fork(""), host.create("--from saved"), host.create("--from saved"), host.create("")];

    let ids: HashSet<_> = clones.iter().chain([&original]).map(boot_id).collect();
    assert_eq!(ids.len(), clones.len() + 1, "{ids:?}");
    assert_eq!(boot_id(&original), first);
}

#[test]
fn a_resumed_sandbox_keeps_its_boot_id_whatever_root_has_called_it() {
    let host = Host::new();
    let vm = host.create("");
    let before = boot_id(&vm);
    vm.sh("sudo hostname other");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(boot_id(&vm), before);
}

#[test]
fn a_user_namespace_can_mount_a_proc_of_its_own_and_so_can_one_inside_that() {
    let nested = "unshare -Urpf --mount-proc unshare -Urpf --mount-proc readlink /proc/self";
    assert_eq!(Host::new().call("run").sh(nested).succeeds(), "1\n");
}
