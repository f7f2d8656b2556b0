//! `fork`, `pause` and `resume`.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use crate::harness::{Host, Sandbox, eventually, store};

fn is_paused(vm: &Sandbox) -> bool {
    vm.row().is_some_and(|row| row["state"] == "paused" && row["pid"].is_null())
}

#[test]
fn forks_share_a_past_and_nothing_after_it() {
    let host = Host::new();
    let original = host.create("--name original");
    original.start_counter();
    original.sh("echo shared | tee note /dev/shm/note");
    assert_eq!(original.count(), 1);

    let mut family: Vec<_> =
        original.call("fork ID -n 3").succeeds().lines().map(|id| host.sandbox(id)).collect();
    assert_eq!(family.len(), 3);
    family.push(original);
    let streams: HashSet<_> = family.iter().map(|vm| vm.check_identity()).collect();
    assert_eq!(streams.len(), 4);
    for vm in &family {
        assert_eq!(vm.count(), 2);
        vm.sh("uname -n | tee -a note /dev/shm/note; sync");
    }
    for vm in &family {
        assert_eq!(vm.sh("cat note /dev/shm/note"), format!("shared\n{vm}\n").repeat(2));
    }
    assert!(host.snapshots().is_empty());
}

#[test]
fn a_fork_outlives_its_ancestors_and_the_last_one_leaves_no_layers() {
    let host = Host::new();
    let parent = host.create("");
    let digest = parent.sh("head -c 1M /dev/urandom >/dev/shm/file; md5sum /dev/shm/file");
    let child = parent.fork("");
    parent.call("rm ID").succeeds();
    let grandchild = child.fork("");
    child.call("rm ID").succeeds();
    assert_eq!(grandchild.sh("md5sum /dev/shm/file"), digest);

    grandchild.call("rm ID").succeeds();
    assert_eq!(store::layers(&host.state("blobs")), [] as [PathBuf; 0]);
}

#[test]
fn a_client_of_the_original_stays_connected_across_a_fork() {
    let host = Host::new();
    let original = host.create("");
    let client = original.exec("").sh("mkfifo gate; echo before; cat gate").start();
    client.prints("before");
    let pid = original.latest_pid();
    let copy = original.fork("");

    copy.sh("echo copy >gate");
    original.sh("echo original >gate");
    assert_eq!(copy.attach(pid).succeeds(), "before\ncopy\n");
    assert_eq!(client.exits(0).text(), "before\noriginal\n");
}

#[test]
fn a_paused_sandbox_has_no_process_and_resumes_where_it_was() {
    let host = Host::new();
    let vm = host.create("--name sleeper");
    let counter = vm.start_counter();
    for round in 1..=2 {
        assert_eq!(vm.count(), round);
        vm.sh(&format!("echo {round} >>history"));
        let supervisor = vm.supervisor();
        host.call("pause sleeper").succeeds();
        assert!(is_paused(&vm));
        eventually("the supervisor ends", || supervisor.has_ended());

        vm.exec("").sh("true").fails("paused");
        host.call("create --name sleeper").fails("sleeper");

        host.call("resume sleeper").succeeds();
        assert_eq!(vm.row().unwrap()["state"], "running");
        vm.check_identity();
    }
    assert_eq!(vm.count(), 3);
    assert_eq!(vm.sh("cat history"), "1\n2\n");
    vm.attach(counter).start().prints("1\n2\n3\n");
}

#[test]
fn collecting_layers_spares_a_paused_sandbox_until_it_is_removed() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("echo kept >note");
    vm.save("passing");
    vm.call("pause ID").succeeds();
    host.call("snapshot rm passing").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "kept\n");

    vm.call("pause ID").succeeds();
    vm.call("rm ID").succeeds();
    host.assert_no_sandboxes();
    assert_eq!(store::layers(&host.state("blobs")), [] as [PathBuf; 0]);
}

#[test]
fn racing_resumes_start_one_machine() {
    let host = Host::new();
    let vm = host.create("");
    vm.start_counter();
    vm.call("pause ID").succeeds();
    let resumes = [(); 3].map(|()| vm.call("resume ID").start());
    assert!(resumes.map(|resume| resume.finish().code()).contains(&Some(0)));
    assert_eq!(host.sandboxes().len(), 1);
    assert_eq!([vm.count(), vm.count()], [1, 2]);
}

#[test]
fn a_lease_can_end_in_a_pause() {
    let host = Host::new();
    let vm = host.create("--lease 5s --on-expiry pause");
    vm.sh("echo kept >/dev/shm/note");
    eventually("the sandbox is paused", || is_paused(&vm));
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat /dev/shm/note"), "kept\n");
}

#[test]
fn an_upload_that_is_confirmed_during_a_pause_is_kept() {
    let host = Host::new();
    let vm = host.create("");
    host.write("note", "kept");
    let mut pause = vm.call("pause ID").start();
    let mut confirmed = Vec::new();
    for number in 0.. {
        if pause.has_exited() {
            break;
        } else if vm.call(&format!("cp note ID:note-{number}")).finish().code() == Some(0) {
            confirmed.push(format!("note-{number}"));
        }
    }
    pause.exits(0);
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh(&format!("cat /dev/null {}", confirmed.join(" "))), "kept".repeat(confirmed.len()));
}

#[test]
fn a_detached_run_still_ends_with_its_command_after_a_pause_that_loses_its_console() {
    let host = Host::new();
    let id = host.call("run -d --lease none").sh("until [ -e done ]; do sleep 0.1; done").succeeds();
    let vm = host.sandbox(id.trim_end());
    vm.call("pause ID").succeeds();
    fs::remove_file(host.path("console-1")).unwrap();
    fs::create_dir(host.path("console-1")).unwrap();
    vm.call("resume ID").exits(0).says("console");
    vm.sh("touch done");
    eventually("the sandbox is removed", || vm.row().is_none());
}
