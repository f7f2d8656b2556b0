//! Creating, listing and removing sandboxes, and their leases.

use std::os::unix::fs::MetadataExt;

use crate::harness::{Host, MIB, eventually};

#[test]
fn a_sandbox_is_listed_until_it_is_removed() {
    let host = Host::new();
    host.assert_no_sandboxes();
    let vm = host.create("");
    assert!(vm.id.len() == 12 && vm.id.bytes().all(|digit| digit.is_ascii_hexdigit()), "{vm}");
    assert_eq!(host.state("").metadata().unwrap().mode() & 0o777, 0o700);
    assert!(host.call("ls").succeeds().contains(&vm.id));

    let row = vm.row().unwrap();
    assert!(row["state"] == "running" && row["image"] == "default" && row["cpus"] == 1, "{row}");
    assert!(row["memory"] == 2048 * MIB && row["disk"] == 10240 * MIB, "{row}");
    assert!((300.0..=600.0).contains(&row["lease_seconds"].as_f64().unwrap()), "{row}");
    assert_eq!(row["created"].as_str().unwrap().find('T'), Some(10), "{row}");

    let supervisor = vm.supervisor();
    assert_eq!(vm.call("rm ID").succeeds(), "");
    host.assert_no_sandboxes();
    eventually("the supervisor ends", || supervisor.has_ended());
    vm.exec("").sh("true").fails(&vm.id);
}

#[test]
fn a_name_serves_for_an_id_and_has_one_owner() {
    let host = Host::new();
    let vm = host.create("--name worker");
    assert_eq!(vm.row().unwrap()["name"], "worker");
    assert_eq!(host.call("exec worker -- uname -n").succeeds(), format!("{vm}\n"));
    host.call("cp worker:/etc/passwd .").succeeds();
    host.call("create --name worker").fails("worker");
    assert_eq!(host.sandboxes().len(), 1);

    host.call("rm worker").succeeds();
    assert_ne!(host.create("--name worker").id, vm.id);
}

#[test]
fn rm_ends_running_commands_and_goes_on_past_an_unknown_id() {
    let host = Host::new();
    let busy = host.create("");
    let idle = host.create("");
    let client = busy.exec("").sh("echo ready; sleep 1000").start();
    client.prints("ready");
    host.call(&format!("rm {busy} stranger {idle}")).fails("stranger");
    client.fails("");
    host.assert_no_sandboxes();
}

#[test]
fn the_sandbox_of_a_run_is_like_any_other() {
    let host = Host::new();
    let run = host.call("run --name job").sh("mkfifo gate; echo ready; cat gate").start();
    run.prints("ready");
    assert_eq!(host.sandboxes()[0]["name"], "job");
    // The run may end, and take the sandbox with it, before this command's status is sent.
    host.call("exec job").sh("echo from outside >gate").finish();
    assert_eq!(run.exits(0).text(), "ready\nfrom outside\n");
    host.assert_no_sandboxes();
}

#[test]
fn a_lease_runs_out_only_while_no_command_runs() {
    let host = Host::new();
    let endless = host.create("--lease none");
    let busy = host.create("--lease 5s");
    let pid = busy.detach("sleep 1000");
    let idle = host.create("--lease 6s");
    eventually("the idle sandbox expires", || idle.row().is_none());
    assert!(busy.command(pid)["exit_code"].is_null());

    busy.call(&format!("kill ID {pid}")).succeeds();
    eventually("the sandbox that was busy expires", || busy.row().is_none());
    assert!(endless.row().unwrap()["lease_seconds"].is_null());
}

#[test]
fn use_extends_a_lease_and_never_shortens_it() {
    let host = Host::new();
    host.write("generous.yaml", "lease: 5m\nlease_extend: 60m\n");
    for (options, expected) in [
        ("--config generous.yaml", 3000.0..=3600.0),
        ("--lease 120m", 6600.0..=7200.0),
        ("--lease 5m", 1.0..=300.0),
    ] {
        let vm = host.create(options);
        vm.sh("true");
        let left = vm.row().unwrap()["lease_seconds"].as_f64().unwrap();
        assert!(expected.contains(&left), "{options} left {left} s");
    }
}
