//! Nothing waits for ever on a guest that has stopped answering.

use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Call, Host, Running, SMALL, eventually};

/// The guest's root freezes the agent, which hangs the guest and burns no CPU. It says `hung` on the console.
const HANG: &str = "cd /sys/fs/cgroup; mkdir stuck; echo 1 >stuck/cgroup.procs; echo ready; read go; \
    echo 1 >stuck/cgroup.freeze; until grep -q 'frozen 1' stuck/cgroup.events; do sleep 0.1; done; \
    echo '<0>hung' >/dev/kmsg; sleep 1000";

/// Runs [`HANG`] as `call`, and returns once the guest has hung.
fn hang(host: &Host, call: Call) -> Running {
    let mut client = call.stdin(Stdio::piped()).sh(HANG).start();
    client.prints("ready");
    client.send("go\n");
    eventually("the guest hangs", || host.console().contains("hung"));
    client
}

#[test]
fn every_request_to_a_hung_guest_ends_and_its_pause_does_not_replace_a_good_one() {
    let host = Host::new();
    let vm = host.create(SMALL);
    vm.sh("echo kept >note");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    let attached = hang(&host, vm.exec("-i -u root"));

    let requests = ["ps ID", "kill ID 2", "cp ID:/etc/passwd .", "exec ID -- true", "snapshot save ID never"];
    for client in requests.map(|words| vm.call(words).start()) {
        client.fails("the guest did not answer");
    }
    attached.fails("the guest did not answer");

    vm.call("pause ID").succeeds();
    vm.call("resume ID").fails("has gone back to its pause of");
    vm.call("audit ID --verify").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "kept\n");
}

#[test]
fn sigterm_ends_a_run_whose_guest_has_hung() {
    let host = Host::new();
    let run = hang(&host, host.call(&format!("run -i -u root {SMALL}")));
    run.process().signal(Signal::TERM);
    run.exits(143).says("cannot pass on the signal");
    host.assert_no_sandboxes();
}

#[test]
fn a_first_pause_whose_commands_were_not_frozen_is_not_forked() {
    let host = Host::new();
    let vm = host.create(SMALL);
    let _attached = hang(&host, vm.exec("-i -u root"));
    vm.call("pause ID").succeeds();
    vm.call("fork ID").fails("its guest had hung when it was paused");
}
