//! `create --foreground` lives exactly as long as its sandbox, and its exit status says how that ended.

use std::fs::File;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Host, Minio, Monitor, Running, SMALL, Sandbox, eventually};

/// Returns once the sandbox is ready, with the line that says so.
fn start<'a>(host: &'a Host, options: &str) -> (Running, Sandbox<'a>, Value) {
    let out = File::create(host.path("ready")).unwrap();
    let mut running = host.call(&format!("create --foreground {SMALL} {options}")).stdout(out).start();
    eventually("it prints a line", || running.has_exited() || host.read("ready").ends_with('\n'));
    if host.read("ready").is_empty() {
        panic!("no line came from {}", running.finish());
    }
    let line = host.json("ready");
    (running, host.sandbox(line["id"].as_str().unwrap()), line)
}

#[test]
fn it_says_when_it_is_ready_and_exits_when_its_sandbox_is_removed() {
    let host = Host::new();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_nonblocking(true).unwrap();
    host.set_env("NOTIFY_SOCKET", path.to_str().unwrap());

    let (running, vm, line) = start(&host, "--name web -p 0:8000");
    let mut message = [0; 64];
    eventually("the manager is told", || manager.recv(&mut message).is_ok());
    assert!(message.starts_with(b"READY=1\n"));
    assert_eq!((&line["name"], &line["pid"]), (&"web".into(), &vm.row().unwrap()["pid"]));
    assert_eq!(vm.supervisor(), running.process());
    assert!(line["start"] == "warm" || line["start"] == "cold", "{line}");

    let greeter = "use IO::Socket; $s = IO::Socket::INET->new(LocalPort => 8000, Listen => 1);
        $| = 1; print 'listening'; print {$s->accept} 'hello'";
    let server = vm.exec("").args(["perl", "-e", greeter]).start();
    server.prints("listening");
    let port = &line["ports"][0];
    let mut greeting = String::new();
    let address = format!("{}:{}", port["address"].as_str().unwrap(), port["host"]);
    TcpStream::connect(address).unwrap().read_to_string(&mut greeting).unwrap();
    assert_eq!((greeting.as_str(), &port["guest"]), ("hello", &8000.into()));

    host.call("rm web").succeeds();
    running.exits(0).says("it was removed");
    assert_eq!(host.read("ready").lines().count(), 1);
    host.assert_no_sandboxes();
}

#[test]
fn a_signal_uploads_open_files_and_removes_the_sandbox() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let (running, vm, _) = start(&host, &minio.user("u"));
    let holder = "open F, '>/private/note'; syswrite F, 'kept'; syswrite STDOUT, 'written'; sleep";
    let client = vm.exec("").args(["perl", "-e", holder]).start();
    client.prints("written");
    let monitor = Monitor::of(&vm);

    running.process().signal(Signal::TERM);
    running.exits(0);
    assert_eq!(monitor.inspect("echo alive"), "");
    assert_eq!(minio.text("users/u/note"), "kept");
    client.fails("its supervisor was told to end");
    host.assert_no_sandboxes();
}

#[test]
fn unsent_writes_outlast_signals_and_a_failed_pause_and_a_pause_for_them_is_no_success() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let start_with_unsent = |name: &str| {
        minio.proxy.refuse_uploads();
        let (running, vm, _) = start(&host, &minio.user("u"));
        vm.exec("").sh(&format!("printf kept >/private/{name}; true")).exits(0).says("have not reached S3");
        (running, vm)
    };

    let (running, vm) = start_with_unsent("first");
    running.process().limit_files(Some(64 << 10));
    running.process().signal(Signal::TERM);
    eventually("the pause has failed", || {
        vm.audit()
            .iter()
            .any(|record| record["message"].as_str().is_some_and(|text| text.contains("still runs")))
    });
    minio.proxy.heal();
    running.process().signal(Signal::TERM);
    running.exits(0);
    assert_eq!(minio.text("users/u/first"), "kept");

    let (running, vm) = start_with_unsent("second");
    vm.call("rm ID").fails("/private/second");
    running.fails("is not removed");
}

#[test]
fn a_sandbox_that_is_to_be_kept_is_paused_by_a_signal_or_a_client() {
    let host = Host::new();
    let (running, vm, _) = start(&host, "--on-expiry pause");
    vm.sh("echo kept >note");
    running.process().signal(Signal::INT);
    running.exits(0).says("it was paused");
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "kept\n");

    let (running, vm, _) = start(&host, "");
    vm.call("pause ID").succeeds();
    running.exits(0).says("it was paused");
    assert_eq!(vm.row().unwrap()["state"], "paused");
}

#[test]
fn a_pause_that_fails_at_a_signal_destroys_nothing_and_is_tried_again() {
    let host = Host::new();
    let (running, vm, _) = start(&host, "--on-expiry pause");
    vm.sh("echo kept >note");
    running.process().limit_files(Some(64 << 10));
    running.process().signal(Signal::TERM);
    eventually("the pause fails", || vm.audit().iter().any(|record| record["alert"] == "pause_failed"));
    assert_eq!(vm.sh("cat note"), "kept\n");

    running.process().limit_files(None);
    running.exits(0).says("could not be paused").says("it was paused");
    vm.call("resume ID").succeeds();
    assert_eq!(vm.sh("cat note"), "kept\n");
}

#[test]
fn the_end_of_the_lease_is_a_success_but_a_crash_is_not() {
    let host = Host::new();
    start(&host, "--lease 1s").0.exits(0).says("its lease ran out");

    let (running, vm, _) = start(&host, "");
    Monitor::of(&vm).kill();
    running.fails("has stopped");

    assert_eq!(host.call("create --foreground --from missing").fails("no snapshot").text(), "");
    host.assert_no_sandboxes();
}
