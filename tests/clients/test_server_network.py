"""What a server's settings do to the rules of its sandboxes, and how connections to their ports end."""

import socket
import struct
from urllib.parse import urlsplit

import pytest
from e2b import Sandbox

from harness import TIMEOUT, Server, scratch_home
from served import SMALL, create, options

# It ends each connection with a FIN or a reset, as the request's path says.
GUEST_SERVER = r"""
import socket, struct
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while True:
    connection = listener.accept()[0]
    path = connection.recv(4096).split()[1]
    if path.startswith(b"/upgrade"):
        connection.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: raw\r\n\r\nbody")
        try:
            connection.sendall(connection.makefile("rb").read())
        except ConnectionResetError:
            print("the visitor was reset", flush=True)
    else:
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nbody")
        # The test asks for this once it has had the body.
        listener.accept()[0].close()
    if path.endswith(b"/reset"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
"""


def test_tighter_settings_reach_sandboxes_with_rules_of_their_own_however_they_start(site_port):
    def settings(allowed, denied=""):
        hosts = {f"{name}.test": "127.0.0.1" for name in everything}
        egress = {
            "allow": [f"{name}.test:{site_port}" for name in allowed.split()],
            "deny": [f"{name}.test" for name in denied.split()],
        }
        return {**SMALL, "network": {"hosts": hosts, "egress": egress}}

    def reached(server, sandbox_id):
        attempt = f"(: </dev/tcp/$name.test/{site_port}) 2>/dev/null && echo $name"
        script = f"for name in {' '.join(everything)}; do {attempt}; done; true"
        return server.cli("exec", sandbox_id, "--", "bash", "-c", script).stdout.split()

    everything = ["kept", "removed", "granted", "denied"]
    with scratch_home() as home:
        with Server(settings("kept removed"), home=home) as first:
            usual, own = create(first).sandbox_id, create(first).sandbox_id
            grants = [f"--allow={name}.test:{site_port}" for name in ["granted", "denied"]]
            first.cli("policy", own, "--add", *grants)
            assert reached(first, own) == everything

        variables, tighter = {"THAWBOX_API_KEY": first.key}, settings("kept", "denied")
        with Server(tighter, "--on-shutdown", "remove", env=variables, home=home) as second:
            Sandbox.connect(own, **options(second))
            fork = second.request("POST", f"/sandboxes/{own}/fork").json()[0]["sandbox"]["sandboxID"]
            assert reached(second, own) == reached(second, fork) == ["kept", "granted"]
            second.cli("resume", usual)
            assert reached(second, usual) == ["kept"]
            second.cli("rm", usual)


def test_resets_and_half_closes_cross_the_proxy_for_ports(server):
    def send(line, headers=""):
        visitor = socket.create_connection((address.hostname, address.port), TIMEOUT)
        visitor.sendall(f"GET {line}\r\nHost: {sandbox.get_host(8000)}\r\n{headers}\r\n".encode())
        return visitor

    def begin(*request):
        visitor, answer = send(*request), b""
        while b"body" not in answer:
            part = visitor.recv(4096)
            assert part, answer
            answer += part
        return visitor

    def download(line):
        with begin(line) as visitor, send("/next HTTP/1.0"):
            return visitor.makefile("rb").read()

    def upgrade(path):
        return begin(f"{path} HTTP/1.1", "Connection: Upgrade\r\nUpgrade: raw\r\n")

    def echo(path):
        with upgrade(path) as visitor:
            visitor.sendall(b"echo")
            visitor.shutdown(socket.SHUT_WR)
            return visitor.makefile("rb").read()

    address = urlsplit(server.url)
    with create(server) as sandbox:
        sandbox.files.write("serve.py", GUEST_SERVER)
        output = iter(sandbox.commands.run("python3 -S serve.py", background=True, timeout=0))
        assert next(output)[0].startswith("listening")
        assert download("/fin HTTP/1.0") == b"" and echo("/upgrade/fin") == b"echo"
        cuts = [(download, "/reset HTTP/1.0"), (download, "/reset HTTP/1.1"), (echo, "/upgrade/reset")]
        for fetch, target in cuts:
            with pytest.raises(ConnectionResetError):
                fetch(target)
        with upgrade("/upgrade/fin") as visitor:
            visitor.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert any("was reset" in (stdout or "") for stdout, *_ in output)
