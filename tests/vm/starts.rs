//! Warm starts.

use std::collections::HashSet;

use crate::harness::{Host, repetitions};

#[test]
fn python_answers_from_inside_a_vm_that_is_then_removed() {
    let host = Host::new();
    assert_eq!(host.call("run").python("print(6*7)").succeeds(), "42\n");
    host.assert_no_sandboxes();
    let release = host.call("run -- uname -r").succeeds();
    assert!(release.starts_with("6.12") && release.contains("-thawbox"), "{release}");
}

#[test]
fn warm_starts_succeed_in_a_row() {
    let host = Host::new();
    host.call("run -- true").succeeds();
    for number in 0..repetitions("THAWBOX_TEST_STARTS", 10) {
        assert_eq!(host.call(&format!("run --report r -- echo {number}")).succeeds(), format!("{number}\n"));
        assert_eq!(host.json("r")["start"], "warm", "start {number}");
    }
    host.assert_no_sandboxes();
}

#[test]
fn the_report_describes_the_start() {
    let host = Host::new();
    let outcome = host.call("run --report r").sh("exit 3").exits(3);
    let report = host.json("r");
    assert!(report["exit_code"] == 3 && report["reason"] == "exited", "{report}");
    let phases = report["phases_ms"].as_object().unwrap();
    assert!(!phases.is_empty() && phases.values().all(|time| time.is_number()), "{report}");
    assert_eq!(outcome.text(), "");
    let messages = String::from_utf8_lossy(&outcome.stderr);
    assert!(messages.lines().all(|line| line.starts_with("thawbox: ")), "{outcome}");
}

#[test]
fn the_emulated_host_is_announced_and_never_stands_in_for_a_requested_kvm() {
    let host = Host::new();
    let automatic = host.call("run --report r -- true").exits(0);
    let insisting = host.call("run --accel kvm --report k -- true");
    if host.json("r")["accel"] == "emulated" {
        automatic.says("emulat");
        insisting.fails("");
    } else {
        insisting.succeeds();
        assert!(host.json("r")["accel"] == "kvm" && host.json("k")["accel"] == "kvm");
    }
}

#[test]
fn a_memory_backend_that_is_asked_for_is_never_swapped() {
    let host = Host::new();
    host.call("run --report default -- true").succeeds();
    assert_eq!(host.call("run --memory-backend file --report file -- echo ok").succeeds(), "ok\n");
    assert_eq!(host.json("file")["memory_backend"], "file");

    let default = host.json("default");
    let paged = host.call("run --memory-backend uffd --report uffd -- true");
    // The emulated host always permits userfaultfd. A real one may not.
    if default["accel"] == "kvm" && default["memory_backend"] == "file" {
        paged.fails("userfaultfd");
    } else {
        paged.succeeds();
        assert_eq!(default["memory_backend"], "uffd");
        assert_eq!(host.json("uffd")["memory_backend"], "uffd");
    }
}

#[test]
fn each_clone_has_the_time_and_a_name_a_random_stream_and_files_of_its_own() {
    let host = Host::new();
    let clones = ["", "", "--memory-backend file"].map(|options| host.create(options));
    let streams: HashSet<_> = clones.iter().map(|clone| clone.check_identity()).collect();
    assert_eq!(streams.len(), clones.len());

    let [writer, siblings @ ..] = &clones;
    writer.exec("-u root").sh("echo x >/tmp/mine; echo x >/dev/shm/mine; rm /usr/bin/git; sync").succeeds();
    let untouched = "test ! -e /tmp/mine && test ! -e /dev/shm/mine && test -x /usr/bin/git";
    for sibling in siblings {
        sibling.sh(untouched);
    }
    host.call("run").sh(untouched).succeeds();
}

#[test]
fn runs_at_the_same_time_each_get_their_answer() {
    let host = Host::new();
    let runs: Vec<_> = (0..6).map(|number| host.call(&format!("run -- echo {number}")).start()).collect();
    for (number, run) in runs.into_iter().enumerate() {
        assert_eq!(run.exits(0).text(), format!("{number}\n"));
    }
    host.assert_no_sandboxes();
}
