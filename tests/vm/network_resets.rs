//! How connections end: a whole stream with a FIN, and any other with a reset.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_linger, set_socket_timeout};
use rustix::process::Signal;

use crate::harness::{Host, MIB, Monitor, SMALL, Sandbox, Servers, eventually};

const TIMEOUT: Duration = Duration::from_secs(240);

/// What the programs in guests share.
const PRELUDE: &str = "
import socket, struct
def report(connection):
    count = 0
    try:
        while part := connection.recv(65536):
            count += len(part)
        print(count, 'ended', flush=True)
    except ConnectionResetError:
        print(count, 'reset', flush=True)
def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))
    connection.close()
def converse(connect):
    with connect() as connection:
        connection.recv(1, socket.MSG_PEEK)
        connection.send(b'\\0')
        report(connection)
    connection = connect()
    connection.send(b'\\0')
    connection.recv(1)
    reset(connection)
    with connect() as connection:
        connection.shutdown(socket.SHUT_WR)
        report(connection)
    with connect() as connection:
        report(connection)
        connection.sendall(bytes(2 << 20))
    with connect() as connection:
        try:
            while True:
                connection.sendall(bytes(65536))
        except ConnectionError:
            print(connection.recv(99).decode())
";

/// A server on loopback, which the test itself plays.
struct Peer(TcpListener);

impl Peer {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        // Its connections inherit that.
        set_socket_timeout(&listener, Timeout::Recv, Some(TIMEOUT)).unwrap();
        Self(listener)
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    fn flags(&self) -> String {
        format!("{} --allow api.test:{}", Servers::HOSTS, self.port())
    }

    fn program(&self, text: &str) -> String {
        format!("{PRELUDE}connect = lambda: socket.create_connection(('api.test', {}))\n{text}", self.port())
    }

    fn accept(&self) -> TcpStream {
        self.0.accept().unwrap().0
    }
}

/// How many bytes arrive before the FIN.
fn read_all(mut stream: &TcpStream) -> Result<u64, ErrorKind> {
    std::io::copy(&mut stream, &mut std::io::sink()).map_err(|error| error.kind())
}

fn reset(stream: TcpStream) {
    set_socket_linger(stream, Some(Duration::ZERO)).unwrap();
}

/// The other side of `converse` in the prelude. Returns what that must print.
fn converse(connect: impl Fn() -> TcpStream) -> &'static str {
    let mut stream = connect();
    stream.write_all(b"partial").unwrap();
    stream.read_exact(&mut [0]).unwrap();
    reset(stream);

    let mut stream = connect();
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(b".").unwrap();
    assert_eq!(read_all(&stream), Err(ErrorKind::ConnectionReset));

    let stream = connect();
    assert_eq!(read_all(&stream), Ok(0));
    reset(stream);

    let mut stream = connect();
    stream.write_all(&vec![0; 2 * MIB as usize]).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(read_all(&stream), Ok(2 * MIB));

    let mut stream = connect();
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(b"too large").unwrap();
    reset(stream);
    "7 reset\n0 reset\n2097152 ended\ntoo large\n"
}

#[test]
fn resets_and_half_closes_cross_in_both_directions_and_on_a_forwarded_port() {
    let host = Host::new();
    let peer = Peer::new();
    let vm = host.create(&format!("{} -p 0:3000", peer.flags()));
    let address = vm.address();
    let visit = || {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream
    };
    assert_eq!(read_all(&visit()), Err(ErrorKind::ConnectionReset), "nothing listens");

    let program = "server = socket.create_server(('127.0.0.1', 3000))\nconverse(connect)\nconverse(lambda: server.accept()[0])";
    let guest = vm.exec("").python(&peer.program(program)).start();
    let expected = [converse(|| peer.accept()), converse(visit)].concat();
    assert_eq!(guest.exits(0).text(), expected);
}

#[test]
fn a_connection_that_thawbox_cuts_is_reset_at_both_ends() {
    let host = Host::new();
    let peer = Peer::new();
    let hold = |vm: &Sandbox| {
        let pid = vm.detach(&format!("exec bash -c 'cat </dev/tcp/api.test/{}'", peer.port()));
        let mut stream = peer.accept();
        stream.write_all(b"held").unwrap();
        vm.attach(pid).start().prints("held");
        (pid, stream)
    };
    let assert_reset = |stream: TcpStream| assert_eq!(read_all(&stream), Err(ErrorKind::ConnectionReset));
    let vm = host.create(&format!("{SMALL} {}", peer.flags()));

    let (pid, mut stream) = hold(&vm);
    let copy = vm.fork("");
    copy.attach(pid).exits(1).says("reset by peer");
    stream.write_all(b"the original still reads").unwrap();
    vm.attach(pid).start().prints("the original still reads");
    vm.call("pause ID").succeeds();
    assert_reset(stream);
    vm.call("resume ID").succeeds();
    vm.attach(pid).exits(1).says("reset by peer");

    let (pid, stream) = hold(&vm);
    let other = vm.fork("");
    vm.call("policy ID --none").succeeds();
    assert_reset(stream);
    vm.attach(pid).exits(1).says("reset by peer");

    let (_, stream) = hold(&copy);
    let last = copy.fork("");
    copy.call("rm ID").succeeds();
    assert_reset(stream);
    let (_, stream) = hold(&other);
    Monitor::of(&other).kill();
    assert_reset(stream);
    let (_, stream) = hold(&last);
    last.supervisor().signal(Signal::KILL);
    assert_reset(stream);
}

#[test]
fn what_a_program_sent_before_it_closed_outlasts_its_sandbox_unless_a_limit_cuts_it() {
    let host = Host::new();
    let peer = Peer::new();
    // The bandwidth keeps most of it in the guest's buffers until the program has exited.
    let run = format!("run {SMALL} {} --max-bandwidth 512KiB", peer.flags());
    let script = format!("head -c 1M /dev/zero >/dev/tcp/api.test/{}", peer.port());
    for (limit, expected) in [("", Ok(MIB)), ("--max-bytes 4KiB", Err(ErrorKind::ConnectionReset))] {
        let guest = host.call(&format!("{run} {limit}")).args(["--", "bash", "-c", &script]).start();
        assert_eq!(read_all(&peer.accept()), expected);
        guest.finish();
    }
}

#[test]
fn a_closed_connection_gives_its_slot_back_though_the_server_never_closes() {
    let host = Host::new();
    let peer = Peer::new();
    let vm = host.create(&format!("{} --max-connections 4", peer.flags()));
    let program = "
half_closed, closed, closed_later, asked = [connect() for _ in range(4)]
half_closed.shutdown(socket.SHUT_WR)
closed.close()
closed_later.shutdown(socket.SHUT_WR)
closed_later.recv(1)
closed_later.close()
asked.send(b'GET / HTTP/1.1\\r\\n\\r\\n')
asked.close()
input()
more = [connect() for _ in range(3)]
report(half_closed)
";
    let mut guest = vm.exec("-i").python(&peer.program(program)).stdin(std::process::Stdio::piped()).start();
    let mut streams = [(); 4].map(|()| peer.accept());
    assert!(streams[..3].iter().all(|stream| read_all(stream) == Ok(0)));
    streams[2].write_all(b".").unwrap();
    assert_eq!(read_all(&streams[3]), Ok(18));
    eventually("three are over", || Servers::events(&host, "connection").len() == 3);
    guest.send("\n");
    streams[0].write_all(b"late").unwrap();
    streams[0].shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(guest.exits(0).text(), "4 ended\n");
}

#[test]
fn an_answer_that_is_cut_short_is_not_completed_by_inspection() {
    let host = Host::new();
    let Servers { http, https, .. } = &Servers::start(&host);
    let program = format!(
        "
import http.client, socket, ssl
def fetch(port, path):
    connection = socket.create_connection(('api.test', port))
    if port == {https}:
        tls = ssl.create_default_context()
        tls.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
        connection = tls.wrap_socket(connection, server_hostname='api.test', suppress_ragged_eofs=False)
    connection.sendall(b'GET /ending/%s HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n' % path)
    answer = http.client.HTTPResponse(connection)
    try:
        answer.begin()
        return answer.read().decode()
    except (ConnectionResetError, ssl.SSLError, http.client.IncompleteRead):
        return 'cut'
print(fetch({http}, b'fin'), fetch({http}, b'reset'))
print(fetch({https}, b'close_notify'), fetch({https}, b'fin'), fetch({https}, b'reset'))
"
    );
    let rules = format!("--allow api.test:{http} --inspect api.test:{https} --root-ca site/root.pem");
    let run = host.call(&format!("run {} {rules}", Servers::HOSTS));
    assert_eq!(run.python(&program).succeeds(), "body cut\nbody cut cut\n");
}
