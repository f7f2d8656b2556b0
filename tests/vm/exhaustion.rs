//! The agent outlasts whatever its commands do to the guest, and the guest outlasts a host that has no room.

use std::process::Stdio;

use crate::harness::{Host, MIB, Monitor, Running, SMALL, Sandbox, eventually, noise};

/// Makes a script refuse to run anywhere but in this sandbox.
fn only_in(vm: &Sandbox, script: &str) -> String {
    format!("[ \"$(uname -n)\" = {vm} ] || exit 99; {script}")
}

#[test]
fn running_out_of_memory_is_reported_even_of_a_child() {
    let host = Host::new();
    let vm = host.create(SMALL);
    vm.exec("--report r")
        .sh("exec dd if=/dev/zero of=/dev/null bs=200M count=1")
        .exits(137)
        .says("out of memory");
    let report = host.json("r");
    assert!(report["exit_code"] == 137 && report["reason"] == "oom", "{report}");
    assert_eq!(vm.command(vm.latest_pid())["reason"], "oom");
    vm.exec("").sh("dd if=/dev/zero of=/dev/null bs=200M count=1; exit $?").exits(137).says("out of memory");
    assert_eq!(vm.sh("echo alive"), "alive\n");
}

#[test]
fn a_fork_bomb_can_be_killed() {
    let host = Host::new();
    let vm = host.create(SMALL);
    let script = only_in(&vm, "exec 2>/dev/null; bomb() { bomb | bomb & }; bomb; exec sleep 1000");
    let outcome = vm.exec("--timeout 4s").args(["--", "bash", "-c", &script]).finish();
    // If lack of memory ends the first process before the timeout does, the others go on.
    assert!(matches!(outcome.code(), Some(124 | 137)), "{outcome}");
    vm.call(&format!("kill ID {}", vm.latest_pid())).succeeds();
    eventually("the bomb is gone", || {
        vm.exec("").sh("! grep -qsx bash /proc/[0-9]*/comm").finish().code() == Some(0)
    });
    assert_eq!(vm.sh("echo alive"), "alive\n");
}

#[test]
fn a_full_disk_refuses_writes_until_room_is_made() {
    let host = Host::new();
    let vm = host.create(SMALL);
    vm.sh("echo old >file; fallocate -l 80M most");
    vm.exec("-u root").sh("cat /dev/zero >/home/user/rest").exits(1).says("No space left");

    host.write("new", noise("full", 4 * MIB));
    vm.call("cp new ID:file").fails("");
    assert_eq!(vm.sh("cat file"), "old\n");

    vm.sh("rm -f most rest && sync");
    vm.call("cp new ID:file").succeeds();
    assert_eq!(vm.sh("wc -c <file"), format!("{}\n", 4 * MIB));
}

/// Makes the monitor's writes fail past this offset in any file, as if the host's disk were full.
fn limit_files(monitor: &Monitor, bytes: &str) {
    assert_eq!(monitor.inspect(&format!("prlimit --pid ${{PWD##*/}} --fsize={bytes}: && echo set")), "set\n");
}

/// Starts to write and sync `file` on a host that has no room for it, and waits for the alert.
fn start_held_write(vm: &Sandbox, monitor: &Monitor) -> Running {
    let script = "echo ready; read _; echo writing; yes data | head -c 4M >file; sync";
    let mut writer = vm.exec("-i").sh(script).stdin(Stdio::piped()).start();
    writer.prints("ready");
    limit_files(monitor, "1");
    writer.send("\n");
    writer.prints("writing");
    eventually("the alert is raised", || vm.audit().iter().any(|record| record["alert"] == "host_disk"));
    writer
}

#[test]
fn a_write_that_the_host_has_no_room_for_waits_and_is_lost_to_no_copy() {
    const ALERT: &str = "alert: the sandbox's disk is held until the host has room";
    let assert_whole = |vm: &Sandbox| {
        let script = "echo 3 >/proc/sys/vm/drop_caches; yes data | head -c 4M | cmp - /home/user/file";
        vm.exec("-u root").sh(script).succeeds();
    };
    let host = Host::new();
    let vm = host.create(SMALL);
    let monitor = Monitor::of(&vm);
    let mut writer = start_held_write(&vm, &monitor);
    let pid = vm.latest_pid();
    vm.call("snapshot save ID held").exits(0).says(ALERT);
    assert!(!writer.has_exited());
    limit_files(&monitor, "unlimited");
    writer.exits(0).says(ALERT);
    assert_whole(&vm);

    let copy = host.create("--from held");
    copy.attach(pid).succeeds();
    assert_whole(&copy);

    let writer = start_held_write(&copy, &Monitor::of(&copy));
    copy.call("rm ID").succeeds();
    writer.fails("it was removed");
}

#[test]
fn root_cannot_kill_the_agent() {
    let host = Host::new();
    let vm = host.create("");
    let script = only_in(&vm, "for s in TERM INT STOP KILL; do kill -s $s 1; done; kill -s KILL -- -1; true");
    vm.exec("-u root").sh(&script).succeeds();
    assert_eq!(vm.sh("echo alive"), "alive\n");
}

#[test]
fn the_agent_works_after_root_removes_every_file() {
    let host = Host::new();
    let vm = host.create("");
    vm.exec("-u root").sh(&only_in(&vm, "exec rm -rf --no-preserve-root / 2>/dev/null")).exits(1);

    vm.call("exec ID -- sh").exits(127);
    assert_eq!(vm.command(vm.latest_pid())["exit_code"], 1);
    host.write("note", "still here");
    vm.call("cp note ID:/note").succeeds();
    vm.call("cp ID:/note back").succeeds();
    assert_eq!(host.read("back"), "still here");
    assert_eq!(host.call("run -- echo whole").succeeds(), "whole\n");
}
