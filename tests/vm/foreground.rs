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
    let (host, folder) = (Host::new(), tempfile::tempdir().unwrap());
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
    let (port, mut greeting) = (&line["ports"][0], String::new());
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
    client.fails("it was removed");
    host.assert_no_sandboxes();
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
fn the_end_of_the_lease_is_a_success_but_a_crash_or_a_failed_pause_is_not() {
    let host = Host::new();
    start(&host, "--lease 1s").0.exits(0).says("its lease ran out");

    let (running, vm, _) = start(&host, "");
    Monitor::of(&vm).kill();
    running.fails("has stopped");

    let (running, ..) = start(&host, "--on-expiry pause");
    running.process().limit_files(Some(64 << 10));
    running.process().signal(Signal::TERM);
    running.fails("could not be paused");

    assert_eq!(host.call("create --foreground --from missing").fails("no snapshot").text(), "");
    host.assert_no_sandboxes();
}
