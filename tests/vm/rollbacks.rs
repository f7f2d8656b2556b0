//! A sandbox keeps its last pause through any crash, and nothing that races with a pause is left half done.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Host, Monitor, SMALL, Sandbox, eventually};

/// A sandbox that has been paused and resumed, and has changed its file `note` since.
fn resumed<'a>(host: &'a Host, options: &str) -> Sandbox<'a> {
    let vm = host.create(&format!("{SMALL} {options}"));
    vm.sh("echo paused >note");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    vm.sh("echo later >note");
    vm
}

#[test]
fn a_crash_goes_back_to_the_last_pause_and_everybody_is_told() {
    let host = Host::new();
    let vm = resumed(&host, "--name phoenix");
    let kill_supervisor = || vm.supervisor().signal(Signal::KILL);
    let kill_monitor = || Monitor::of(&vm).kill();
    for crash in [&kill_supervisor as &dyn Fn(), &kill_monitor] {
        let client = vm.exec("").sh("echo later >note; echo ready; sleep 1000").start();
        client.prints("ready");
        crash();
        let told = client.fails("has gone back to its pause of");

        let row = vm.row().unwrap();
        let paused_at = row["rollback"]["paused_at"].as_str().unwrap();
        assert_eq!(row["state"], "paused");
        told.says(paused_at);
        host.call("ls").exits(0).says(paused_at);
        vm.exec("").sh("true").fails(paused_at);
        vm.record(json!({ "event": "rollback", "paused_at": paused_at }));
        vm.call("audit ID --verify").succeeds();

        host.call("resume phoenix").exits(0).says(paused_at);
        assert_eq!(vm.sh("cat note"), "paused\n");
    }
    assert!(host.read(host.state(&format!("logs/{vm}.log")).to_str().unwrap()).contains("has crashed"));

    vm.call("pause ID").succeeds();
    assert!(vm.row().unwrap()["rollback"].is_null());
    vm.call("rm ID").succeeds();
    assert_eq!(std::fs::read_dir(host.state("blobs")).unwrap().count(), 0);
}

#[test]
fn a_rollback_does_not_bring_back_a_rule_that_was_withdrawn() {
    let host = Host::new();
    let vm = resumed(&host, "--allow allowed.example:443");
    vm.call("policy ID --none").succeeds();
    let supervisor = vm.supervisor();
    supervisor.signal(Signal::KILL);
    eventually("the supervisor ends", || supervisor.has_ended());

    vm.call("resume ID").succeeds();
    assert!(!vm.call("policy ID").succeeds().contains("allowed.example"));
}

#[test]
fn sigterm_pauses_a_resumed_sandbox_and_its_clients_hear_that_it_is_paused() {
    let host = Host::new();
    let vm = resumed(&host, "");
    let client = vm.exec("").sh("echo ready; sleep 1000").start();
    client.prints("ready");
    vm.supervisor().signal(Signal::TERM);
    client.fails("is paused: run `thawbox resume");

    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "later\n");
}

#[test]
fn rm_during_a_pause_or_a_resume_leaves_nothing() {
    let host = Host::new();
    for round in 0..6 {
        let vm = host.create(SMALL);
        let rival = if round % 2 == 0 {
            vm.call("pause ID").start()
        } else {
            vm.call("pause ID").succeeds();
            vm.call("resume ID").start()
        };
        vm.call("rm ID").succeeds();
        assert!(vm.row().is_none(), "round {round}");
        rival.finish();
        host.assert_no_sandboxes();
    }
}

#[test]
fn a_supervisor_is_given_no_secret_but_its_own() {
    let host = Host::new();
    host.set_env("OWN_KEY", "own-secret-value");
    host.set_env("OTHER_KEY", "other-secret-value");
    let vm = host.create(&format!("{SMALL} --secret OWN_KEY@api.example"));
    let environment = std::fs::read(format!("/proc/{}/environ", vm.row().unwrap()["pid"])).unwrap();
    let environment = String::from_utf8_lossy(&environment);
    assert!(environment.contains("PATH=") && !environment.contains("secret-value"), "{environment}");
}
