//! What a guest's files and processes must not be able to do to its agent.

use crate::harness::Host;

#[test]
fn the_deepest_tree_is_diffed_and_a_deeper_one_refused() {
    let host = Host::new();
    host.write("repo/file", "");
    let vm = host.create("-v repo:/repo:cow");
    let deep = "d/".repeat(255);
    vm.sh(&format!("mkdir -p /repo/{deep}; echo bottom >/repo/{deep}f"));
    assert!(vm.call("diff ID").succeeds().ends_with("+bottom\n"));
    vm.sh(&format!("mkdir /repo/{deep}d"));
    vm.call("diff ID").fails("nested 256 deep");
}
