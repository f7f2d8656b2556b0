//! One sandbox with everything on at once.

use std::io::Read;
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{Host, Minio, Sandbox, Servers, eventually};

/// Tells each visitor how many there have been, which only its memory holds.
const SERVER: &str = "
import itertools, socket
server = socket.create_server(('127.0.0.1', 3000))
for count in itertools.count(1):
    with server.accept()[0] as client:
        client.sendall(b'%d' % count)
";

/// The answer on the sandbox's forwarded port, which is empty until the server listens.
fn visit(vm: &Sandbox) -> String {
    let mut answer = String::new();
    let _ = TcpStream::connect(vm.address()).unwrap().read_to_string(&mut answer);
    answer
}

#[test]
fn a_users_sandbox_outlasts_a_wrecked_fork_and_a_pause_and_its_log_tells_the_story() {
    let host = Host::new();
    let minio = Minio::start(&host);
    let Servers { http, .. } = &Servers::start(&host);
    host.write("site/rows", "north,3\n");
    host.write("share/head", "region,sales\n");
    let vm = host.create(&format!(
        "{} {} --allow api.test:{http} -v share:/share -p 0:3000",
        minio.user("alice"),
        Servers::HOSTS
    ));
    let build = format!(
        "set -e; curl -fsS -o rows http://api.test:{http}/rows; cat /share/head rows >/private/sales.csv"
    );
    vm.sh(&build);
    vm.exec("-d").python(SERVER).succeeds();
    eventually("the server answers", || visit(&vm) == "1");

    let fork = vm.fork("");
    // Removing every file of the image is slow, so this leaves out all of /usr but its programs.
    let wreck = "rm -rf /private /share /home /usr/bin";
    fork.exec("-u root").sh(wreck).exits(1).says("/private/sales.csv").says("/share/head");
    fork.call("exec ID -- ls").exits(127);
    fork.call("rm ID").succeeds();

    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(visit(&vm), "2");
    let sheet = "region,sales\nnorth,3\n";
    assert_eq!(vm.sh("cat /share/head rows /private/sales.csv"), sheet.repeat(2));
    assert_eq!(minio.text("users/alice/sales.csv"), sheet);
    assert_eq!(host.read("share/head"), "region,sales\n");
    vm.exec("").sh(&format!("curl -s http://other.test:{http}/rows")).exits(6).says("blocked other.test");
    vm.call("rm ID").succeeds();

    vm.call("audit --verify ID").succeeds();
    let records = vm.audit();
    for (event, key, value) in [
        ("request", "path", "/rows"),
        ("file", "path", "/share/head"),
        ("s3", "key", "users/alice/sales.csv"),
        ("lookup", "host", "other.test"),
    ] {
        vm.record(json!({ "event": event, key: value }));
    }
    let mut life: Vec<_> = records.iter().map(|record| record["event"].as_str().unwrap()).collect();
    life.retain(|event| ["create", "start", "save", "pause", "end"].contains(event));
    assert_eq!(life, ["create", "start", "save", "pause", "start", "end"]);
    fork.record(json!({ "event": "start", "saved_by": vm.id }));
    fork.record(json!({ "argv": ["sh", "-c", wreck] }));
}
