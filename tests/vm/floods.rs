//! A guest that floods the host leaves its memory and its disk bounded, and its neighbour in working order.

use std::fs;

use crate::harness::{Host, MIB, Monitor, SMALL, eventually};

/// As root, it keeps 1,500 vsock connections to the host's services open and stuffed, again and again.
const CONNECTIONS: &str = r#"
import itertools, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
held = []
for port in itertools.islice(itertools.cycle([1025, 1026, 1027, 9999, 0xfffffff2, 0xfffffff4]), 1500):
    try:
        held.append(socket.socket(socket.AF_VSOCK))
        held[-1].connect((socket.VMADDR_CID_HOST, port))
        held[-1].send(b'\xff\xff\x3f\x00' + bytes(500), socket.MSG_DONTWAIT)
    except OSError:
        pass
print('flooded', flush=True)
input()
"#;

#[test]
fn floods_of_console_output_connections_and_events_stay_bounded() {
    let host = Host::new();
    host.write("share/file", "");
    host.write("box.yaml", "audit: { max_size: 64KiB }\n");
    let neighbour = host.create(SMALL);
    let vm = host.create("--config box.yaml -v share:/share");
    let supervisor = vm.supervisor();
    let monitor = Monitor::of(&vm);
    let before = (supervisor.peak_memory(), monitor.memory());

    let noise =
        vm.exec("-u root -d").sh("while :; do echo '<0>noise noise noise noise' >/dev/kmsg; done").succeeds();
    eventually("the console is flooded", || host.console().len() > 16 << 10);
    assert_eq!(neighbour.sh("echo alive"), "alive\n");
    vm.call(&format!("kill ID {noise}")).succeeds();

    let connections = vm.exec("-u root -i").python(CONNECTIONS).stdin(std::process::Stdio::piped()).start();
    connections.prints("flooded");
    assert_eq!(neighbour.sh("echo alive"), "alive\n");
    connections.finish();

    let events = "while true </share/file; do :; done; getent hosts denied.test; echo stopped";
    vm.exec("").sh(events).exits(0).says("audit.max_size");
    assert_eq!(neighbour.sh("echo alive"), "alive\n");
    vm.call("exec ID -- true").fails("audit.max_size");

    let growth = (supervisor.peak_memory() - before.0, monitor.memory().saturating_sub(before.1));
    assert!(growth.0 < 32 * MIB && growth.1 < 128 * MIB, "the supervisor and the monitor grew by {growth:?}");
    assert_eq!(vm.fork("").sh("cat /share/file; echo anew"), "anew\n");
    vm.call("rm ID").succeeds();
    vm.call("audit --verify ID").succeeds();
    assert!(fs::metadata(vm.log_path()).unwrap().len() < MIB);
}
