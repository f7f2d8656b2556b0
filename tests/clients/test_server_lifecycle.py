"""Pools, leases, the command line, and the server's own start and end."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

import store
from harness import TIMEOUT, Server, eventually
from served import SMALL, create, events, figure, folders, options, refusal, run, state, supervisors


def test_a_pool_is_refilled_and_gives_out_no_guest_twice():
    with Server(SMALL, "--pool", "2", "--on-shutdown", "remove") as server:
        server.wait_until_ready()
        assert figure(server, 'sandboxes{state="pooled"}') == 2 and server.cli("ls", "-q").stdout == ""
        seen = set()
        for _ in range(3):
            eventually("the pool has a guest", lambda: figure(server, 'sandboxes{state="pooled"}'))
            with create(server) as sandbox:
                assert json.loads(server.cli("ps", "--json", sandbox.sandbox_id).stdout) == []
                name, noise = run(
                    sandbox, "set -C; : >mark && hostname && head -c 9 /dev/urandom | base64"
                ).split()
                assert name == sandbox.sandbox_id and not seen & {name, noise}
                seen |= {name, noise}
        assert figure(server, 'start_seconds_count{source="pool"}') == 3
        assert figure(server, 'stops_total{outcome="removed"}') == 3
        eventually("the pool is full", lambda: figure(server, 'sandboxes{state="pooled"}') == 2)


def test_the_command_line_works_on_the_servers_sandboxes():
    with Server(SMALL) as server:
        sandbox = create(server, envs={"COLOR": "blue"})
        name = sandbox.sandbox_id
        assert list(supervisors(server)) == [name] and supervisors(server)[name] not in [None, server.pid]
        assert server.cli("exec", name, "--", "sh", "-c", "echo $COLOR | tee note").stdout == "blue\n"
        assert json.loads(server.cli("stats", "--json", name).stdout)[0]["memory"] > 0
        server.cli("pause", name)
        assert state(server, name) == "paused" and not sandbox.is_running()
        server.cli("resume", name)
        assert state(server, name) == "running" and sandbox.files.read("note") == "blue\n"
        server.cli("rm", name)
        eventually("the server has heard of it", lambda: state(server, name) is None)
        assert "command" in [record["event"] for record in events(server, name)]
        server.cli("audit", "--verify", name)


def test_use_extends_a_lease_and_never_a_timeout():
    with Server({**SMALL, "lease": "1h", "lease_extend": "2h"}) as server:
        leased, timed = create(server), create(server, timeout=3600)
        ends = [sandbox.get_info().end_at for sandbox in [leased, timed]]
        timed.commands.run("sleep infinity", background=True, timeout=0)
        run(leased, "true")
        assert leased.get_info().end_at > ends[0] and timed.get_info().end_at == ends[1]
        timed.set_timeout(1)
        eventually("the timeout ends a sandbox that is busy", lambda: not timed.is_running())
        assert events(server, timed.sandbox_id)[-1]["reason"] == "its lease ran out"
        leased.kill()


@pytest.mark.parametrize("on_expiry", ["remove", "pause"])
def test_a_session_that_is_left_alone_expires_as_configured(on_expiry):
    with Server({**SMALL, "lease": "3s", "on_expiry": on_expiry}, "--on-shutdown", "remove") as server:
        first = server.request("PUT", "/v1/sessions/idle", {}).json()["sandbox_id"]
        expected = {"remove": None, "pause": "paused"}[on_expiry]
        eventually(
            "its lease ends",
            lambda: server.request("GET", "/v1/sessions/idle").json().get("state") == expected,
        )
        second = server.request("PUT", "/v1/sessions/idle", {}).json()["sandbox_id"]
        assert (second == first) == (on_expiry == "pause")


def test_a_paused_sandbox_is_removed_once_its_retention_ends():
    with Server(SMALL) as server:
        made = server.request(
            "POST", "/v2/sandboxes", json={"templateID": "base", "pausedRetentionSeconds": 1}
        )
        assert server.request("POST", f"/sandboxes/{made.json()['sandboxID']}/pause").status_code == 204
        eventually("it is removed", lambda: folders(server) == [])


def test_sigterm_drains_and_pauses_and_the_next_server_has_the_sandboxes(home, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(TIMEOUT)
        variables = {"NOTIFY_SOCKET": tmp_path / "notify"}
        with Server({**SMALL, "serve": {"drain": "1h"}}, env=variables, home=home) as first:
            assert systemd.recv(99) == b"READY=1\n" and first.request("GET", "/readyz").is_success
            key, name = (
                first.key,
                first.request("PUT", "/v1/sessions/chat", json={"user": "u1"}).json()["sandbox_id"],
            )
            sandbox = Sandbox.connect(name, **options(first))
            lasting = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
            lasting.disconnect()
            busy = sandbox.commands.run("head -n 1 | tee note", background=True, stdin=True, timeout=0)

            os.kill(first.pid, signal.SIGTERM)
            assert systemd.recv(99) == b"STOPPING=1\n"
            eventually("it is not ready", lambda: first.request("GET", "/readyz").status_code == 503)
            assert refusal(first.request("POST", "/sandboxes", json={"templateID": "base"}))[0] == 503
            busy.send_stdin("finished\n")
            assert busy.wait().stdout == "finished\n"
            first.wait_for("stopped")
            assert first.stop() == 0 and all(line.startswith("{") for line in first.log_text.splitlines())

    with Server(SMALL, "--on-shutdown", "remove", env={"THAWBOX_API_KEY": key}, home=home) as second:
        assert state(second, name) == "paused"
        token = {
            "E2b-Sandbox-Id": name,
            "X-Access-Token": sandbox.connection_config.sandbox_headers["X-Access-Token"],
        }
        assert second.request("GET", "/files?path=note", token).text == "finished\n"
        assert second.request("PUT", "/v1/sessions/chat", json={"user": "u1"}).json()["sandbox_id"] == name
        assert [command.pid for command in Sandbox.connect(name, **options(second)).commands.list()] == [
            lasting.pid
        ]
        assert second.stop() == 0 and folders(second) == []


def test_sigterm_flushes_what_is_still_open_on_s3():
    with store.minio() as minio, ThreadPoolExecutor(1) as clients:
        config = {**SMALL, "s3": minio.settings, "serve": {"on_shutdown": "remove", "drain": 0}}
        with Server(config, env=store.CREDENTIALS) as server:
            sandbox = create(server, metadata={"user": "u1"})
            writer = (
                "import os; os.write(os.open('/private/open', 65), b'late'); os.write(1, b'.'); os.read(0, 1)"
            )
            command = sandbox.commands.run(
                f'python3 -S -c "{writer}"', background=True, stdin=True, timeout=0
            )
            next(iter(command))
            assert minio.request("GET", "users/u1/open") != "late"
            waiting = clients.submit(command.wait)
            assert server.stop() == 0 and waiting.exception(TIMEOUT)
            assert minio.request("GET", "users/u1/open") == "late" and folders(server) == []


def test_a_kill_keeps_a_sandbox_whose_files_cannot_reach_s3():
    with store.minio() as minio:
        with Server({**SMALL, "s3": {**minio.settings, "quota": "1MiB"}}, env=store.CREDENTIALS) as server:
            sandbox = create(server, metadata={"user": "u1"})
            path = f"/sandboxes/{sandbox.sandbox_id}"
            written = sandbox.commands.run("head -c 2M /dev/zero >/private/big 2>&-; true")
            assert '"/private/big"' in written.stderr
            for _state in ["running", "paused"]:
                refusal = server.request("DELETE", path)
                assert refusal.status_code == 500 and '"/private/big"' in refusal.json()["message"]
                assert server.request("GET", path).json()["state"] == "paused"
            running = create(server, metadata={"user": "u1"})
            running.commands.run("head -c 2M /dev/zero >/private/big 2>&-; true")
            for kept in [path, f"/sandboxes/{running.sandbox_id}"]:
                assert server.request("DELETE", f"{kept}?discard=true").status_code == 204
            assert folders(server) == []
