//! Whichever process is killed, no VM is left, and the next command clears the files.

use rustix::process::Signal;

use crate::harness::{Fault, Host, Minio, Monitor, Process, Running, SMALL, Sandbox, eventually};

const WAIT: &str = "echo ready; sleep 1000";

fn start_waiting(vm: &Sandbox) -> Running {
    let client = vm.exec("").sh(WAIT).start();
    client.prints("ready");
    client
}

#[test]
fn a_killed_supervisor_frees_its_name_and_its_clients() {
    let host = Host::new();
    let vm = host.create("--name phoenix");
    let client = start_waiting(&vm);
    let supervisor = vm.supervisor();
    supervisor.signal(Signal::KILL);
    client.fails("");
    eventually("the supervisor ends", || supervisor.has_ended());

    host.create("--name phoenix").sh("true");
    assert!(!host.state(&format!("sandboxes/{vm}")).exists());
}

#[test]
fn no_vm_outlives_any_of_its_processes() {
    let host = Host::new();

    let run = host.call(&format!("run {SMALL}")).sh(WAIT).start();
    run.prints("ready");
    let monitor = Monitor::of(&host.sandbox(host.sandboxes()[0]["id"].as_str().unwrap()));
    drop(run);
    monitor.await_end();
    host.assert_no_sandboxes();

    let vm = host.create(SMALL);
    let monitor = Monitor::of(&vm);
    let supervisor = vm.supervisor();
    supervisor.signal(Signal::KILL);
    monitor.await_end();
    eventually("the killed supervisor ends", || supervisor.has_ended());
    host.assert_no_sandboxes();

    let vm = host.create(SMALL);
    let client = start_waiting(&vm);
    let supervisor = vm.supervisor();
    Monitor::of(&vm).kill();
    client.fails("");
    eventually("the supervisor follows its monitor", || supervisor.has_ended());
    host.assert_no_sandboxes();
}

#[test]
fn a_stuck_monitor_does_not_outlive_its_sandbox() {
    let host = Host::new();
    let start_stuck = || {
        let vm = host.create(SMALL);
        let monitor = Monitor::of(&vm);
        let supervisor = vm.supervisor();
        monitor.signal(Signal::STOP);
        eventually("the monitor stops", || monitor.inspect("cat status").contains("State:\tT"));
        (vm, monitor, supervisor)
    };

    let (vm, monitor, supervisor) = start_stuck();
    vm.call("rm ID").succeeds();
    monitor.await_end();
    eventually("the supervisor ends", || supervisor.has_ended());

    let (_vm, monitor, supervisor) = start_stuck();
    supervisor.signal(Signal::KILL);
    monitor.await_end();
    eventually("the killed supervisor ends", || supervisor.has_ended());
    host.assert_no_sandboxes();
}

#[test]
fn when_the_emulated_host_dies_callers_get_an_error_and_the_next_starts_another() {
    let host = Host::isolated();
    let is_running = || host.call("emulate --status").finish().code() == Some(0);
    assert!(!is_running());
    let run = host.call(&format!("run --accel emulated --cold {SMALL}")).sh(WAIT).start();
    let command = host.call("emulate --confined").sh(WAIT).start();
    run.prints("ready");
    command.prints("ready");

    Process::emulator_of(&host.cache()).signal(Signal::KILL);
    run.fails("");
    command.fails("");
    host.assert_no_sandboxes();

    assert_eq!(host.call("emulate --confined -- echo again").succeeds(), "again\n");
    let qemu = Process::emulator_of(&host.cache());
    assert!(is_running());
    let unconfined = host.call("emulate").sh(WAIT).start();
    unconfined.prints("ready");

    let minio = Minio::start(&host);
    let vm = host.create(&format!("--accel emulated --cold {SMALL} {}", minio.user("u")));
    let holder = "open F, '>/private/note'; syswrite F, 'kept'; syswrite STDOUT, 'written'; sleep";
    let writer = vm.exec("").args(["perl", "-e", holder]).start();
    writer.prints("written");
    minio.proxy.inject(|_| Fault::Refuse(403, "AccessDenied"));
    host.call("emulate --stop").fails("/private/note");
    assert!(!qemu.has_ended());
    minio.proxy.heal();

    host.call("emulate --stop").succeeds();
    assert_eq!(minio.text("users/u/note"), "kept");
    unconfined.fails("");
    assert!(qemu.has_ended() && !is_running());
}
