//! What a sandbox cannot reach, and how it is told.

use std::io::ErrorKind;
use std::net::UdpSocket;

use crate::harness::{Host, MIB, SMALL, Servers, eventually, noise};

/// Sends a datagram and an echo request to the port in its argument, and prints what comes of each.
const PROBES: &str = r#"use Socket qw(:DEFAULT IPPROTO_UDP IPPROTO_ICMP);
    for ([SOCK_DGRAM, IPPROTO_UDP], [SOCK_RAW, IPPROTO_ICMP]) {
        socket S, AF_INET, $$_[0], $$_[1] or die $!;
        connect S, sockaddr_in($ARGV[0], inet_aton("api.test")) or die $!;
        send S, pack("n4", 0x800, 0xf7ff, 0, 0), 0 or die $!;
        print defined recv(S, my $answer, 99, 0) ? "answered" : $!, "\n";
    }"#;

#[test]
fn a_sandbox_is_air_gapped_and_each_denial_names_the_flag_that_would_lift_it() {
    let host = Host::new();
    let script = "curl -s https://pypi.invalid; echo $?";
    let outcome = host.call(&format!("run {SMALL}")).sh(script).exits(0);
    assert_eq!(outcome.says("blocked pypi.invalid").says("--allow pypi.invalid:443").text(), "6\n");

    let Servers { http, .. } = &Servers::start(&host);
    let listener = UdpSocket::bind("127.0.0.1:0").unwrap();
    let allowed = listener.local_addr().unwrap().port().to_string();
    let vm = host.create(&format!("{SMALL} {} --allow api.test:{allowed}", Servers::HOSTS));
    let outcome = vm.exec("").sh(&format!("curl -s http://api.test:{http}/; echo $?")).exits(0);
    assert_eq!(outcome.says(&format!("--allow api.test:{http}")).text(), "7\n");
    let [event] = &Servers::events(&host, "connection")[..] else { panic!("one connection was tried") };
    assert!(
        event["allowed"] == false && event["port"] == *http && event["source"] == "supervisor",
        "{event}"
    );
    // UDP and ICMP end in the guest, even towards what is allowed.
    let probes = vm.exec("-u root").args(["perl", "-e", PROBES, &allowed]);
    assert_eq!(probes.succeeds(), "No route to host\n".repeat(2));
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.recv(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(host.read("site/seen"), "");
}

#[test]
fn an_allowed_name_is_no_way_to_another_even_for_root_on_vsock() {
    let host = Host::new();
    let Servers { http, https, .. } = &Servers::start(&host);
    host.write("site/page", "");
    let rules = format!("--allow api.test:{http} --allow api.test:{https} --allow localhost:{http}");
    let program = format!(
        "
import socket, ssl, struct
def ask(host):
    channel = socket.socket(socket.AF_VSOCK)
    channel.connect((2, 1027))
    port = bytes([{http} & 127 | 128, {http} >> 7 & 127 | 128, {http} >> 14])
    body = bytes([1, len(host)]) + host + port
    channel.sendall(struct.pack('<I', len(body)) + body)
    return channel.makefile('rb').read(5)[4] == 0
print([ask(host) for host in (b'API.TEST.', b'other.test', b'localhost', b'0x7f.1', b'::ffff:127.0.0.1', b'a\\n\\x1b')])

def statuses(*pieces):
    connection = socket.create_connection(('api.test', {http}))
    for piece in pieces:
        connection.sendall(piece)
    return [line.split()[1] for line in connection.makefile('rb') if line.startswith(b'HTTP/')]
good = b'GET /page HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n'
print(statuses(good, b'GET /smuggled HTTP/1.1\\r\\nHost: other.test\\r\\n\\r\\n'))
print(statuses(b'\\r\\nGET http://other.test/smuggled HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n'))
print(statuses(b'CONNECT api.test:1 HTTP/1.1\\r\\n\\r\\n'))
try:
    statuses(b'GET /smuggled\\r\\nHost: other.test\\r\\n\\r\\n')
except ConnectionResetError:
    print('reset')
try:
    ssl._create_unverified_context().wrap_socket(socket.create_connection(('api.test', {https})), server_hostname='other.test')
except OSError:
    print('cut')
"
    );
    let outcome = host.call(&format!("run -u root {} {rules}", Servers::HOSTS)).python(&program).exits(0);
    assert_eq!(
        outcome.text(),
        "[True, False, False, False, False, False]\n[b'200', b'403']\n[b'403']\n[b'403']\nreset\ncut\n"
    );
    outcome.says("which is not public").says("TLS server name is \"other.test\"").says("HTTP host is");
    assert!(!outcome.stderr.contains(&0x1b));
    assert_eq!(host.read("site/seen"), "/page None\n");
}

#[test]
fn new_rules_close_what_they_forbid_and_outlast_a_pause() {
    let host = Host::new();
    let Servers { http, raw, .. } = &Servers::start(&host);
    let vm =
        host.create(&format!("{SMALL} {} --allow api.test:{raw} --allow other.test:{raw}", Servers::HOSTS));
    let hold = |name| {
        let holder = vm.exec("").args(["bash", "-c", &format!("cat </dev/tcp/{name}/{raw}")]).start();
        holder.prints("hello");
        holder
    };
    let kept = hold("api.test");
    let cut = hold("other.test");
    vm.call("policy ID --allow nonsense").fails("\"nonsense\" is not a valid network rule");
    vm.call(&format!("policy ID --allow api.test:{raw}")).succeeds();
    cut.exits(1);
    let closed = || {
        Servers::events(&host, "connection").iter().map(|event| event["host"].to_string()).collect::<String>()
    };
    assert_eq!(closed(), "\"other.test\"");
    vm.call("policy ID --none").succeeds();
    kept.exits(1);

    vm.call(&format!("policy ID --add --allow other.test:{http}")).succeeds();
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    let fetch =
        format!("for name in api other; do curl -so /dev/null http://$name.test:{http}/; echo $?; done");
    assert_eq!(vm.sh(&fetch), "6\n0\n");
    vm.save("open");
    assert_eq!(host.call("run --from open").sh(&fetch).succeeds(), "6\n6\n");
}

#[test]
fn rules_that_are_added_at_the_same_time_all_take_effect() {
    let host = Host::new();
    let vm = host.create(SMALL);
    let additions =
        (0..24).map(|number| vm.call(&format!("policy ID --add --deny {number}.invalid")).start());
    for addition in Vec::from_iter(additions) {
        addition.exits(0);
    }
    assert_eq!(vm.call("policy ID").succeeds().matches(".invalid").count(), 24);
}

#[test]
fn connections_and_bytes_have_limits() {
    let host = Host::new();
    let Servers { http, raw, .. } = &Servers::start(&host);
    host.write("site/large", noise("large", 2 * MIB));
    let limits = "--max-connections 2 --max-bytes 1MiB --max-bandwidth 512KiB";
    let vm = host.create(&format!("{SMALL} {} --allow api.test:* {limits}", Servers::HOSTS));
    let three = format!("set -e; for n in 3 4 5; do eval \"exec $n</dev/tcp/api.test/{raw}\"; echo $n; done");
    assert_eq!(
        vm.exec("").args(["bash", "-c", &three]).exits(1).says("limit on connections").text(),
        "3\n4\n"
    );
    eventually("both are closed", || Servers::events(&host, "connection").len() == 3);

    vm.exec("").sh(&format!("! curl -so /dev/null http://api.test:{http}/large")).exits(0);
    vm.exec("").sh(&format!("curl -s http://api.test:{http}/large")).exits(7).says("limit on bytes");
    let connections = Servers::events(&host, "connection");
    let bytes = connections.iter().flat_map(|event| [&event["sent"], &event["received"]]);
    assert_eq!(bytes.filter_map(|count| count.as_u64()).sum::<u64>(), MIB);
}

#[test]
fn bad_settings_are_refused_before_anything_starts() {
    let host = Host::new();
    host.write(
        "rules.yaml",
        "network:\n  egress:\n    deny: \"*\"\n    allow: [{ host: \"a:1\", inspekt: true }]\n",
    );
    for (options, cause) in [
        ("--allow https://a.example", "\"https://a.example\" is not a valid network rule"),
        ("--config rules.yaml", "inspekt"),
        ("--secret UNSET_KEY@a.example", "UNSET_KEY"),
        ("--root-ca rules.yaml", "none in PEM"),
        ("--proxy socks5://a:1", "proxy"),
    ] {
        host.call(&format!("run {options} true")).fails(cause);
    }
    host.assert_no_sandboxes();
}
