//! Real clients in a guest, with no proxy settings, and servers in it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::harness::{Host, MIB, Servers, assert_same, eventually, noise};

#[test]
fn pip_and_curl_reach_what_is_allowed_and_each_request_is_logged() {
    let host = Host::new();
    let Servers { http, https, .. } = &Servers::start(&host);
    host.write("site/large", noise("large", 3 * MIB));
    let vm = host
        .create(&format!("{} --allow API.test.:{http} --allow *.test:{https} -v site:/site", Servers::HOSTS));
    let wheel = "
import os, zipfile
os.makedirs('/site/simple/tiny')
with zipfile.ZipFile('/site/simple/tiny/tiny-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('tiny.py', 'print(42)')
    wheel.writestr('tiny-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n')
    wheel.writestr('tiny-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
    wheel.writestr('tiny-1.dist-info/RECORD', '')
";
    vm.exec("").python(wheel).succeeds();
    let pip = format!(
        "pip install -q --disable-pip-version-check --cert /site/root.pem -i https://api.test:{https}/simple"
    );
    assert_eq!(vm.sh(&format!("{pip} tiny && python3 -m tiny")), "42\n");

    let script = format!(
        "set -e; curl -fsS -o copy 'http://api.test:{http}/large?token=x'; cmp copy /site/large
        test $(curl -fsS --data-binary @copy http://api.test:{http}/digest) = $(sha256sum <copy | cut -c-64)"
    );
    vm.sh(&script);
    eventually("both requests are logged", || Servers::events(&host, "request").len() == 2);
    let fields = ["method", "path", "status", "sent", "received", "host", "allowed"];
    let summary = |event: &Value| fields.map(|field| event[field].to_string()).join(" ");
    assert_eq!(
        Servers::events(&host, "request").iter().map(summary).collect::<Vec<_>>(),
        [
            r#""GET" "/large" 200 0 3145728 "api.test" true"#,
            r#""POST" "/digest" 200 3145728 64 "api.test" true"#
        ]
    );
}

#[test]
fn raw_connections_half_close_switch_protocols_and_come_by_the_hundred() {
    let host = Host::new();
    let Servers { http, raw, .. } = &Servers::start(&host);
    let program = format!(
        "
import os, socket
def finish(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
    return connection.makefile('rb').read()

large = b'\\0' + os.urandom(2 << 20)
assert finish(socket.create_connection(('api.test', {raw})), large) == b'hello\\n' + large
address = socket.gethostbyname('api.test'), {raw}
many = [socket.create_connection(address) for _ in range(500)]
assert all(connection.recv(6) == b'hello\\n' for connection in many)
assert all(finish(connection, b'%d' % n) == b'%d' % n for n, connection in enumerate(many))

ask = lambda path: finish(socket.create_connection(('api.test', {http})), b'GET %s HTTP/1.1\\r\\n\\r\\n' % path)
assert ask(b'/digest').startswith(b'HTTP/1.1 200')
# This server waits until it hears that the client has finished, and then hangs up.
assert ask(b'/silent') == b''

# Java's client offers HTTP/2 with every request. This server would accept whatever upgrade it saw.
offer = b'GET /upgrade HTTP/1.1\\r\\nConnection: Upgrade, HTTP2-Settings\\r\\nUpgrade: h2c\\r\\nHTTP2-Settings: AA\\r\\n\\r\\n'
assert finish(socket.create_connection(('api.test', {http})), offer).startswith(b'HTTP/1.1 204')

web = socket.create_connection(('api.test', {http}))
web.sendall(b'GET /socket HTTP/1.1\\r\\nHost: api.test\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n')
answer = web.makefile('rb')
head = b''.join(iter(answer.readline, b'\\r\\n'))
assert b' 101 ' in head and b'Connection: Upgrade' in head, head
web.sendall(b'frame\\n')
print(answer.read())
"
    );
    let run = format!("run {} --allow api.test:{http} --allow 127.0.0.0/8:{raw}", Servers::HOSTS);
    assert_eq!(host.call(&run).python(&program).succeeds(), "b'FRAME\\n'\n");
    let connections = Servers::events(&host, "connection");
    assert_eq!(connections.len(), 505);
    assert!(connections.iter().any(|event| event["sent"] == 2 * MIB + 1 && event["received"] == 2 * MIB + 7));
}

#[test]
fn a_fetch_tool_sees_a_public_address_and_any_query_that_curl_sends_arrives() {
    let host = Host::new();
    let Servers { http, https, .. } = &Servers::start(&host);
    let rules = format!("--allow api.test:{http} --inspect api.test:{https} --root-ca site/root.pem");
    let vm = host.create(&format!("{rules} {}", Servers::HOSTS));
    let guard =
        "import ipaddress, socket; print(ipaddress.ip_address(socket.gethostbyname('api.test')).is_global)";
    assert_eq!(vm.exec("").python(guard).succeeds(), "True\n");
    for origin in [format!("http://api.test:{http}"), format!("https://api.test:{https}")] {
        let url = format!(r#"'{origin}/digest?q={{"a":"<b>"}}'"#);
        let digests = vm.sh(&format!(r#"curl -fsSg -w '\n' -d '"<>' {url} {url}"#));
        assert_eq!(digests, vm.sh(r#"printf '"<>' | sha256sum | cut -c-64"#).repeat(2));
    }
    assert_eq!(host.read("site/seen"), "/digest?q={%22a%22:%22%3Cb%3E%22} None\n".repeat(4));
}

#[test]
fn a_port_is_forwarded_to_a_running_sandbox_until_it_is_closed() {
    let host = Host::new();
    let vm = host.create(crate::harness::SMALL);
    let server = "import socket; s = socket.create_server(('', 80)); print('up', flush=True)
while True: s.accept()[0].send(b'hello')";
    let pid = vm.exec("-d").python(server).succeeds().trim_end().parse().unwrap();
    vm.attach(pid).start().prints("up");
    assert_eq!(vm.call("port ID").succeeds(), "");
    let opened = vm.call("port ID 0:80").succeeds();
    let address = vm.address();
    assert_eq!([opened, vm.call("port ID").succeeds()], [(); 2].map(|()| format!("{address}:80\n")));
    vm.call(&format!("port ID {address}:81")).fails("in use");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert_eq!(std::io::read_to_string(TcpStream::connect(address).unwrap()).unwrap(), "hello");

    let close = format!("port ID --close {}", address.port());
    vm.call(&close).succeeds();
    assert_eq!(vm.call("port ID").succeeds(), "");
    vm.call(&close).fails("does not lead to this sandbox");
    // The port is free again.
    vm.call(&format!("port ID {address}:81")).succeeds();
}

#[test]
fn an_upstream_proxy_is_given_the_name_and_only_for_what_is_allowed() {
    let host = Host::new();
    let Servers { http, .. } = &Servers::start(&host);
    host.write("site/page", "through\n");
    let run = format!(
        "run --proxy http://me:p%40ss@127.0.0.1:{http} --allow far.invalid:{http} --allow [2606:4700::1]:{http}"
    );
    let script = format!(
        "for host in far.invalid [2606:4700::1] denied.invalid; do curl -sg http://$host:{http}/page; done"
    );
    assert_eq!(host.call(&run).sh(&script).exits(6).text(), "through\nthrough\n");
    let tunnel = |target| format!("{target}:{http} Basic bWU6cEBzcw==\n/page None\n");
    assert_eq!(host.read("site/seen"), tunnel("far.invalid") + &tunnel("[2606:4700::1]"));
}

#[test]
fn two_sandboxes_serve_on_one_port_and_only_a_rule_leads_from_one_to_the_other() {
    let host = Host::new();
    let server = "
import socket
server = socket.create_server(('127.0.0.1', 3000))
while True:
    with server.accept()[0] as client:
        client.sendall(socket.gethostname().encode() + client.makefile('rb').read())
";
    let visit = |address: &SocketAddr, data: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        let mut answer = Vec::new();
        // Until the server listens, the connection is reset.
        let _ = stream.write_all(data).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut answer);
        answer
    };
    let sandboxes = [(); 2].map(|()| {
        let vm = host.create(&format!("-p 0:3000 {}", Servers::HOSTS));
        vm.exec("-d").python(server).succeeds();
        (vm.address(), vm)
    });
    for (address, vm) in &sandboxes {
        assert!(address.ip().is_loopback(), "{address}");
        eventually("the server answers", || visit(address, b"") == vm.id.as_bytes());
    }
    let ((address, vm), large) = (&sandboxes[0], noise("large", 2 * MIB));
    assert_same(&visit(address, &large), &[vm.id.as_bytes(), &large].concat());
    host.call(&format!("run -p {address}:80 true")).fails("cannot listen");
    let from = vm.record(json!({ "event": "visitor", "source": "supervisor", "port": 3000 }))["from"].take();
    assert!(from.as_str().unwrap().starts_with("127.0.0.1:"), "{from}");

    let neighbour = &sandboxes[1].1;
    let port = address.port();
    let ask = |targets: &str| {
        let program =
            "for (@ARGV) { $s = IO::Socket::INET->new($_); print $s && $s->shutdown(1) ? <$s> : '-', ' ' }";
        neighbour
            .exec("")
            .args(["perl", "-MIO::Socket::INET", "-e", program])
            .args(targets.split(' '))
            .succeeds()
    };
    let ways = format!("localhost:3000 {vm}:3000 {address} api.test:{port}");
    assert_eq!(ask(&ways), format!("{neighbour} - - - "));
    neighbour.call(&format!("policy ID --allow api.test:{port}")).succeeds();
    assert_eq!(ask(&ways), format!("{neighbour} - - {vm} "));
    assert!(vm.fork("").call("policy ID").succeeds().contains("\"ports\": []"));
}
