//! Stdin, stdout and stderr.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::process::Stdio;

use crate::harness::{Host, MIB, Running, SMALL, Sandbox, assert_same, eventually, noise, proc_field};

/// Far more than the buffers between a command and its reader should hold.
const MOST_BUFFERED: u64 = 16 * MIB;

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn every_byte_passes_through_all_three_streams_before_the_exit() {
    let host = Host::new();
    let data = noise("streams", 4 * MIB + 1);
    host.write("input", &data);
    let vm = host.create("");
    let input = File::open(host.path("input")).unwrap();
    let outcome = vm.exec("-i").sh("tee copy; cat copy >&2; exit 4").stdin(input).exits(4);
    assert_same(&outcome.stdout, &data);
    assert_same(&outcome.stderr, &data);
}

#[test]
fn a_run_is_not_torn_down_before_its_output_is_complete() {
    let host = Host::new();
    assert_same(&host.call("run -- seq 300000").exits(0).stdout, numbers(300_000).as_bytes());
}

#[test]
fn input_and_output_flow_while_the_command_runs() {
    let host = Host::new();
    let mut run = host.call("run -i -- cat").stdin(Stdio::piped()).start();
    for word in ["no newline", ", then one\n"] {
        run.send(word);
        run.prints(word);
    }
    assert_eq!(run.exits(0).text(), "no newline, then one\n");
}

#[test]
fn input_that_is_unwanted_or_unread_holds_nothing_up() {
    let host = Host::new();
    let vm = host.create("");
    let endless = || File::open("/dev/zero").unwrap();
    assert_eq!(vm.call("exec ID -- cat").stdin(endless()).succeeds(), "");
    assert_eq!(vm.call("exec -i ID -- head -c 2").stdin(endless()).succeeds(), "\0\0");
    vm.call("exec -i --timeout 1s ID -- sleep 1000").stdin(endless()).exits(124);
    let (silent, _kept_open) = io::pipe().unwrap();
    vm.call("exec -i ID -- true").stdin(silent).succeeds();
}

/// Starts a command whose stdout nobody reads, and waits until it stops writing. Returns how much it wrote.
fn stall(vm: &Sandbox, command: &str) -> (Running, PipeReader, u64) {
    let (reader, writer) = io::pipe().unwrap();
    let client = vm.call(&format!("exec ID -- {command}")).stdout(writer).start();
    eventually("the command starts", || !vm.call("ps --json ID").rows().is_empty());
    let pid = vm.latest_pid();
    let mut written = 0;
    eventually("the command stalls", || {
        let now = proc_field(&vm.sh(&format!("cat /proc/{pid}/io")), "wchar").unwrap();
        std::mem::replace(&mut written, now) == now && now > 0
    });
    (client, reader, written)
}

#[test]
fn a_stalled_reader_holds_back_its_own_command_and_loses_nothing() {
    let host = Host::new();
    let vm = host.create("");
    let (client, reader, written) = stall(&vm, "seq 2500000");
    assert!(written < MOST_BUFFERED, "{written} bytes were accepted with nobody reading");
    assert_same(vm.sh("seq 100000").as_bytes(), numbers(100_000).as_bytes());
    assert_same(&client.heard_through(reader).exits(0).stdout, numbers(2_500_000).as_bytes());
}

#[test]
fn output_larger_than_memory_is_dropped_once_its_reader_has_vanished() {
    let host = Host::new();
    let vm = host.create(SMALL);
    let before = vm.supervisor().peak_memory();
    let (client, _reader, _) = stall(&vm, "head -c 80M /dev/zero");
    let pid = vm.call("ps --json ID").rows()[0]["pid"].as_u64().unwrap() as u32;
    drop(client);
    assert_eq!(vm.await_end(pid)["exit_code"], 0);
    assert!(vm.supervisor().peak_memory() < before + MOST_BUFFERED);
}

#[test]
fn a_late_reader_gets_the_end_of_the_output_and_is_told_of_the_gap() {
    let host = Host::new();
    let vm = host.create("");
    let pid = vm.detach("seq 300000");
    vm.await_end(pid);
    let outcome = vm.attach(pid).exits(0);
    outcome.says("dropped");
    assert!(outcome.stdout.len() >= 64 << 10 && numbers(300_000).ends_with(&outcome.text()), "{outcome}");
}

#[test]
fn a_closed_stdout_ends_the_client_quietly() {
    let host = Host::new();
    let hang_up = |words: &str| {
        let (mut reader, writer) = io::pipe().unwrap();
        let client = host.call(words).stdout(writer).start();
        let head = std::thread::spawn(move || reader.read_exact(&mut [0; 2]));
        let outcome = client.exits(141);
        head.join().unwrap().unwrap();
        outcome
    };
    hang_up("run -- yes");
    host.assert_no_sandboxes();
    let outcome = hang_up(&format!("exec {} -- seq 3000000", host.create("")));
    assert!(outcome.stderr.is_empty(), "{outcome}");
}
