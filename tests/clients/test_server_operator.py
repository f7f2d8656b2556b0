"""What the operator has decided holds, whatever a client does next."""

import os
import socket
import subprocess
from contextlib import ExitStack
from select import select
from urllib.parse import urlsplit

from e2b import Sandbox

from harness import TIMEOUT, PROGRAM, Server, eventually, new_key, scratch_home
from served import SMALL, create, figure, options, run, successor


def test_rules_that_were_set_on_a_sandbox_outlast_its_pause_and_others_follow_the_settings(site_port):
    def settings(*allowed):
        hosts = {f"{name}.test": "127.0.0.1" for name in ["one", "two"]}
        egress = {"allow": [f"{name}.test:{site_port}" for name in allowed]}
        return {**SMALL, "network": {"hosts": hosts, "egress": egress}}

    def reached(sandbox):
        attempt = f"(: </dev/tcp/$name.test/{site_port}) 2>/dev/null && echo $name"
        return run(sandbox, f"for name in one two; do {attempt}; done; true").split()

    with scratch_home() as home:
        with Server(settings("one"), home=home) as first:
            usual, cut_off = create(first), create(first)
            first.cli("policy", cut_off.sandbox_id, "--none")
            for sandbox in [usual, cut_off]:
                assert first.request("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", json={}).is_success
            forked = first.request("POST", f"/sandboxes/{cut_off.sandbox_id}/fork").json()
            names = [usual.sandbox_id, cut_off.sandbox_id, forked[0]["sandbox"]["sandboxID"]]
            assert [reached(Sandbox.connect(name, **options(first))) for name in names] == [["one"], [], []]

        variables = {"THAWBOX_API_KEY": first.key}
        with Server(settings("two"), "--on-shutdown", "remove", env=variables, home=home) as second:
            assert [reached(Sandbox.connect(name, **options(second))) for name in names] == [["two"], [], []]


def test_a_tenants_pool_gives_out_no_guest_of_an_image_that_has_been_replaced(tmp_path):
    def store(edition):
        (tmp_path / "image/edition").write_text(edition)
        subprocess.run(command, env={**os.environ, "THAWBOX_HOME": home}, check=True, capture_output=True)

    (tmp_path / "image").mkdir()
    (tmp_path / "keys").write_text(f"red {(red := new_key())}")
    command = [PROGRAM, "image", "import", "--force", "own", tmp_path / "image"]
    serve = {"keys": tmp_path / "keys", "on_shutdown": "remove", "tenants": {"red": {"pools": {"own": 1}}}}
    with scratch_home() as home:
        store("first")
        with Server({**SMALL, "serve": serve}, home=home) as server:
            server.wait_until_ready()
            assert create(server, "own", red).files.read("/edition") == "first"
            assert figure(server, 'start_seconds_count{source="pool"}') == 1
            eventually("the pool is full", lambda: figure(server, 'sandboxes{state="pooled"}') == 1)
            store("second")
            assert create(server, "own", red).files.read("/edition") == "second"


def test_a_visitor_resumes_a_sandbox_and_none_gets_past_the_limits():
    def first_answer(count, request):
        """Sends a request on so many connections, and returns the start of the first answer."""
        with ExitStack() as stack:
            address = ("127.0.0.1", urlsplit(server.url).port)
            connections = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
            for connection in connections:
                connection.sendall(request.encode())
            return select(connections, [], [], TIMEOUT)[0][0].recv(12)

    serve = {"on_shutdown": "remove", "drain": 0}
    with Server({**SMALL, "serve": serve}) as server:
        sandbox = create(server, lifecycle={"on_timeout": "pause", "auto_resume": True})
        serving = (
            "import socket; s = socket.create_server(('', 8000), backlog=200); print(flush=True); "
            "c = s.accept()[0]; c.recv(9999); c.sendall(b'HTTP/1.0 204 Up\\r\\n\\r\\n'); c.close(); input()"
        )
        next(iter(sandbox.commands.run(f'python3 -S -c "{serving}"', background=True, stdin=True, timeout=0)))
        sandbox.pause()
        assert server.request("GET", "/", {"Host": sandbox.get_host(8000)}).status_code == 204

        visit = f"GET / HTTP/1.1\r\nHost: {sandbox.get_host(8000)}\r\n\r\n"
        assert first_answer(129, visit) == b"HTTP/1.1 429"
        call = (
            f"POST /process.Process/StreamInput HTTP/1.1\r\nE2b-Sandbox-Id: {sandbox.sandbox_id}\r\n"
            f"X-Access-Token: {sandbox.connection_config.sandbox_headers['X-Access-Token']}\r\n"
            "Content-Type: application/connect+json\r\nContent-Length: 99\r\n\r\n"
        )
        assert first_answer(97, call) == b"HTTP/1.1 429"


def test_a_shutdown_that_cannot_pause_a_sandbox_says_so_and_leaves_it_to_the_next_server(home):
    with Server(SMALL, home=home) as first:
        name = create(first).sandbox_id
        (first.home / "blobs").write_text("no folder")
        assert first.stop() == 125 and first.wait_for("failure")["sandbox"] == name
        (first.home / "blobs").unlink()

    with successor(first, SMALL, "--on-shutdown", "remove") as second:
        assert second.wait_for("adopted")["sandbox"] == name
        assert run(Sandbox.connect(name, **options(second)), "echo on") == "on\n"
