"""Sandboxes outlive their server, and the next one adopts them."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import Server, eventually, new_key
from served import (
    SMALL, create, figure, folders, has_exited, hang, options, refusal, run, state, successor, supervisors
)


def attempt(server, **headers):
    return server.request("POST", "/sandboxes", headers, json={"templateID": "base", "timeout": 3600})


def domain(server):
    return server.url.replace("http://127.0.0.1", "localhost")


def seconds_until(end):
    return datetime.fromisoformat(end.replace("Z", "+00:00")).timestamp() - time.time()


@pytest.mark.parametrize("ending", ["kill", "keep"])
def test_the_next_server_carries_on_where_the_last_one_ended(home, ending):
    settings = {**SMALL, "secrets": ["MODEL@model.test"], "serve": {"drain": 0}}
    variables = {"MODEL": "a-secret-value", "THAWBOX_ON_SHUTDOWN": "keep"}
    with Server(settings, env=variables, home=home) as first:
        made = attempt(first, **{"Idempotency-Key": "once"}).json()
        name = made["sandboxID"]
        chat = first.request("PUT", "/v1/sessions/chat").json()["sandbox_id"]
        sandbox = Sandbox.connect(name, **options(first))
        script = "echo one; until [ -e go ]; do sleep 0.2; done; echo two; touch said; cat"
        command = sandbox.commands.run(script, background=True, stdin=True, timeout=0, envs={"A": "b"})
        assert next(iter(command))[0] == "one\n"
        listed = sandbox.commands.list()
        end = sandbox.get_info().end_at
        before = supervisors(first)
        if ending == "kill":
            first.kill()
        else:
            assert first.stop() == 0
        first.cli("exec", name, "--", "sh", "-c", "touch go; until [ -e said ]; do sleep 0.2; done")

    with successor(first, settings, "--max-sandboxes", 1, "--on-shutdown", "remove", env=variables) as second:
        assert refusal(attempt(second))[0] == 429
        assert attempt(second, **{"Idempotency-Key": "once"}).json() == {**made, "domain": domain(second)}
        turn = second.request("PUT", "/v1/sessions/chat").json()
        assert (turn["sandbox_id"], turn["replaced"], turn["rollback"]) == (chat, None, None)
        assert supervisors(second) == before

        sandbox = Sandbox.connect(name, **options(second))
        assert abs((sandbox.get_info().end_at - end).total_seconds()) < 5
        assert sandbox.commands.list() == listed and listed[0].envs == {"A": "b"}
        resumed = sandbox.commands.connect(command.pid, timeout=0)
        sandbox.commands.send_stdin(command.pid, "three\n")
        sandbox.commands.close_stdin(command.pid)
        assert resumed.wait().stdout == "two\nthree\n"

        sandbox.kill()
        assert refusal(attempt(second))[0] == 429, "the session's sandbox has the only permit"
        assert second.stop() == 0 and folders(second) == []


@pytest.mark.parametrize("ending", ["kill", "remove"])
def test_a_server_that_ends_in_mid_start_leaves_only_sandboxes_that_the_next_one_has(home, ending):
    settings = {**SMALL, "serve": {"drain": 0, "on_shutdown": "remove"}}
    with Server(settings, home=home) as first, ThreadPoolExecutor(4) as clients:
        first.wait_until_ready()
        answers = [clients.submit(attempt, first) for _ in range(4)]
        eventually("the first start is over", lambda: any(answer.done() for answer in answers))
        clients.submit(attempt, first)
        eventually("a further one has begun", lambda: len(folders(first)) == 5)
        if ending == "kill":
            first.kill()
        else:
            assert first.stop() == 0 and folders(first) == []

    with successor(first, settings) as second:
        def unsettled():
            adopted = {line["sandbox"] for line in second.log if line["event"] == "adopted"}
            return set(folders(second)) - adopted

        eventually("each is adopted or gone", lambda: not unsettled())
        listed = second.request("GET", "/sandboxes").json()
        assert bool(listed) == (ending == "kill")
        for view in listed:
            assert 3000 < seconds_until(view["endAt"]) <= 3600, "it has its timeout, and not the lease"


def test_a_killed_servers_pool_ends_and_its_sandboxes_can_be_paused_without_it(home):
    with Server(SMALL, "--pool", 1, home=home) as first:
        first.wait_until_ready()
        name = create(first, timeout=3600).sandbox_id
        eventually("the pool is full again", lambda: figure(first, 'sandboxes{state="pooled"}') == 1)
        children = Path(f"/proc/{first.pid}").glob("task/*/children")
        pids = [int(pid) for task in children for pid in task.read_text().split()]
        (pooled,) = [
            pid for pid in set(pids) - {supervisors(first)[name]}
            if b"supervise" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]
        first.kill()
        eventually("the pooled guest ends", lambda: has_exited(pooled))
        first.cli("serve", "--pause-all")
        assert supervisors(first) == {name: None}

    with successor(first, SMALL, "--on-shutdown", "remove") as second:
        assert state(second, name) == "paused"
        assert second.request("POST", f"/sandboxes/{name}/timeout", json={"timeout": 600}).status_code == 204
        os.kill(supervisors(second)[name], signal.SIGTERM)
        eventually("its supervisor removes it, as a shutdown would", lambda: state(second, name) is None)


def test_a_stopped_supervisor_holds_its_permit_and_delays_no_other_sandbox(home):
    with Server(SMALL, "--on-shutdown", "keep", home=home) as first:
        stopped, healthy = (create(first, timeout=3600).sandbox_id for _ in range(2))
        pid = supervisors(first)[stopped]
    os.kill(pid, signal.SIGSTOP)
    try:
        with successor(first, SMALL, "--max-sandboxes", 2, "--on-shutdown", "remove") as second:
            second.wait_until_ready()
            assert run(Sandbox.connect(healthy, **options(second)), "echo on") == "on\n"
            assert len(second.request("GET", "/sandboxes").json()) == 2 and refusal(attempt(second))[0] == 429
            os.kill(pid, signal.SIGCONT)
            assert run(Sandbox.connect(stopped, **options(second)), "echo on") == "on\n"
    finally:
        if not has_exited(pid):
            os.kill(pid, signal.SIGCONT)


def test_an_adopted_sandbox_loses_the_rules_and_secrets_that_the_settings_no_longer_have(home, site_port):
    def settings(allowed, secrets):
        hosts = {f"{name}.test": "127.0.0.1" for name in ["one", "two"]}
        egress = {"allow": [f"{name}.test:{site_port}" for name in allowed]}
        return {**SMALL, "network": {"hosts": hosts, "egress": egress}, "secrets": secrets}

    reach = f"(: </dev/tcp/$name.test/{site_port}) 2>/dev/null && echo $name"
    script = f"for name in one two; do {reach}; done; echo ${{MODEL:+secret}}"
    wide = settings(["one", "two"], ["MODEL@model.test"])
    with Server(wide, "--on-shutdown", "keep", env={"MODEL": "a-secret-value"}, home=home) as first:
        sandbox = create(first, timeout=3600)
        assert run(sandbox, script).split() == ["one", "two", "secret"]

    with successor(first, settings(["one"], []), "--on-shutdown", "remove") as second:
        assert second.wait_for("started")["sandbox"] == sandbox.sandbox_id, "no request is needed"
        assert run(Sandbox.connect(sandbox.sandbox_id, **options(second)), script).split() == ["one"]


def test_a_restart_renews_neither_the_lease_nor_the_retention_of_a_paused_sandbox(home):
    def seconds_left(server, name):
        return seconds_until(server.request("GET", f"/sandboxes/{name}").json()["expiresAt"])

    def retention(server):
        return server.request("GET", f"/sandboxes/{kept}").json()["expiresAt"]

    with Server(SMALL, home=home) as first:
        forced, kept = (create(first, timeout=3600).sandbox_id for _ in range(2))
        first.request("PUT", f"/sandboxes/{kept}/paused-retention", json={"pausedRetentionSeconds": 7200})
        first.request("POST", f"/sandboxes/{kept}/pause").raise_for_status()
        end = retention(first)

    with successor(first, SMALL) as second:
        at_first = seconds_left(second, forced)
        heartbeat = Path(home, "server.heartbeat")
        began = time.time()
        eventually("the server has run for a while", lambda: heartbeat.stat().st_mtime > began + 3)

    with successor(first, SMALL) as third:
        assert seconds_left(third, forced) < at_first - 3 and retention(third) == end


def test_hung_guests_delay_no_other_at_a_shutdown_and_can_be_paused_and_killed(home):
    with Server(SMALL, home=home) as server:
        *hung, healthy = (create(server, timeout=3600).sandbox_id for _ in range(3))
        hang(server, *hung)
        assert server.request("DELETE", f"/sandboxes/{hung[0]}").status_code == 204
        assert server.stop() == 0
        assert [line["sandbox"] for line in server.log if line["event"] == "paused"] == [healthy, hung[1]]


def test_a_supervisor_holds_no_key_and_no_secret_of_another_tenant(tmp_path):
    def memory(pid):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                span, permissions = line.split()[:2]
                if permissions == "rw-p":
                    start, end = (int(address, 16) for address in span.split("-"))
                    yield os.pread(file.fileno(), end - start, start)

    keys = {"red": new_key(), "blue": new_key()}
    secrets = {"RED": new_key(), "BLUE": new_key()}
    (tmp_path / "keys").write_text("".join(f"{name} {key}\n" for name, key in keys.items()))
    tenants = {name: {"sandbox": {"secrets": [f"{name.upper()}@model.test"]}} for name in keys}
    serve = {"keys": tmp_path / "keys", "tenants": tenants, "pools": {"default": 1}, "on_shutdown": "remove"}
    with Server({**SMALL, "serve": serve}, env=secrets) as server:
        server.wait_until_ready()
        for name, key in keys.items():
            sandbox = create(server, key=key)
            pid = supervisors(server)[sandbox.sandbox_id]
            held = b"".join(memory(pid))
            environment = Path(f"/proc/{pid}/environ").read_bytes()
            values = [server.key, *keys.values(), *secrets.values()]
            assert [value for value in values if value.encode() in held] == [secrets[name.upper()]]
            assert not any(value.encode() in environment for value in values)
