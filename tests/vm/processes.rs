//! Commands that outlive their clients, and how they are stopped.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Host, eventually};

/// Three `sleep`s: a child, an orphan in a session of its own, and one in the foreground.
const TREE: &str = "sleep 1000 & (setsid sleep 1000 &); sleep 1000";

#[test]
fn a_background_child_neither_delays_its_command_nor_dies_with_it() {
    let host = Host::new();
    let vm = host.create("");
    assert_eq!(vm.sh("mkfifo in out; (read word <in; echo late; echo $word >out) & echo done"), "done\n");
    assert_eq!(vm.sh("echo alive >in; cat out"), "alive\n");
    assert_eq!(host.call("run").sh("sleep 1000 & echo done").succeeds(), "done\n");
}

#[test]
fn a_timeout_ends_the_whole_tree() {
    let host = Host::new();
    let vm = host.create("");
    vm.exec("--timeout 3s").sh(&format!("trap '' TERM; {TREE}")).exits(124);
    vm.await_processes("sleep", 0);
}

#[test]
fn kill_ends_the_whole_tree_and_no_other_command() {
    let host = Host::new();
    let vm = host.create("");
    let victim = vm.detach(TREE);
    let bystander = vm.detach("sleep 1000");
    vm.await_processes("sleep", 4);
    vm.call(&format!("kill ID {victim}")).succeeds();
    vm.attach(victim).exits(137);
    vm.await_processes("sleep", 1);
    assert_eq!(vm.command(victim)["reason"], "signal");
    assert!(vm.command(bystander)["exit_code"].is_null());

    vm.call("kill ID 31999").fails("31999");
    vm.attach(31999).fails("31999");
}

#[test]
fn kill_sends_the_signal_that_it_is_given() {
    let host = Host::new();
    let vm = host.create("");
    let pid = vm.detach("trap 'exit 9' USR1; echo ready; while :; do sleep 1000 & wait; done");
    let client = vm.attach(pid).start();
    client.prints("ready");
    vm.call(&format!("kill -s USR1 ID {pid}")).succeeds();
    client.exits(9);
}

#[test]
fn a_detached_command_is_listed_and_can_be_attached_to_before_and_after_its_end() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("mkfifo gate");
    let script = "echo before; echo aside >&2; read _ <gate; echo after; exit 5";
    let pid = vm.detach(script);
    let row = vm.command(pid);
    assert_eq!(row["argv"], json!(["sh", "-c", script]));
    assert!(row["user"] == "user" && row["seconds"].is_number() && row["exit_code"].is_null(), "{row}");
    assert!(vm.call("ps ID").succeeds().contains("echo before"));

    let clients = [vm.attach(pid).start(), vm.attach(pid).start()];
    for client in &clients {
        client.prints("before\n");
    }
    vm.sh("echo >gate");
    let [first, second] = clients.map(|client| client.exits(5));
    for outcome in [first, second, vm.attach(pid).exits(5)] {
        assert_eq!((&*outcome.text(), &*outcome.stderr), ("before\nafter\n", &b"aside\n"[..]));
    }
    let row = vm.command(pid);
    assert!(row["exit_code"] == 5 && row["reason"] == "exited", "{row}");
}

#[test]
fn a_command_survives_its_client_and_takes_input_from_the_next() {
    let host = Host::new();
    let vm = host.create("");
    let mut first = vm.exec("-i").sh("while read n; do echo got $n; done").stdin(Stdio::piped()).start();
    first.send("1\n");
    first.prints("got 1\n");
    drop(first);

    let mut second = vm.call(&format!("attach -i ID {}", vm.latest_pid())).stdin(Stdio::piped()).start();
    second.send("2\n");
    assert_eq!(second.exits(0).text(), "got 1\ngot 2\n");
}

#[test]
fn signals_to_exec_reach_the_command() {
    let host = Host::new();
    let vm = host.create("");
    for (signal, name) in
        [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP"), (Signal::QUIT, "QUIT")]
    {
        let script = format!("trap 'echo caught; exit 7' {name}; sleep 1000 & echo ready; wait");
        let client = vm.exec("").sh(&script).start();
        client.prints("ready");
        client.process().signal(signal);
        assert_eq!(client.exits(7).text(), "ready\ncaught\n", "{name}");
    }
}

#[test]
fn ctrl_c_ends_a_run_and_its_sandbox() {
    let host = Host::new();
    let run = host.call("run --report r").sh("echo ready; exec sleep 1000").start();
    run.prints("ready");
    run.process().signal(Signal::INT);
    run.exits(130);
    assert_eq!(host.json("r")["reason"], "signal");
    host.assert_no_sandboxes();
}

#[test]
fn a_detached_run_lasts_as_long_as_its_command() {
    let host = Host::new();
    let vm = host.sandbox(host.call("run -d -- sleep 1000").succeeds().trim_end());
    let pid = vm.latest_pid();
    assert_eq!(vm.sh("echo here"), "here\n");
    // The sandbox may be gone before the answer to this is sent.
    vm.call(&format!("kill ID {pid}")).finish();
    eventually("the sandbox is removed", || !host.state(&format!("sandboxes/{vm}")).exists());
    host.assert_no_sandboxes();
}
