"""Tenants are kept apart, sessions yield one sandbox each, and the operator's limits hold."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import httpx
import pytest
from e2b import Sandbox

import store
from harness import Server, eventually, new_key, scratch_home
from served import SMALL, create, events, figure, options, refusal, run

RED, BLUE = new_key(), new_key()


@pytest.fixture(scope="module")
def minio():
    with store.minio() as minio:
        yield minio


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(f"red {RED}\nblue {BLUE}\n")
    return path


@pytest.fixture(scope="module")
def shared_server(minio, keys):
    serve = {
        "keys": keys,
        "pools": {"default": 1},
        "max_sandboxes": 3,
        "public_ports": "on_request",
        "tenants": {"blue": {"ceiling": {"sandboxes": 1, "snapshots": 0}}},
    }
    with Server({**SMALL, "s3": minio.settings, "serve": serve}, env=store.CREDENTIALS) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.cli("rm", *shared_server.cli("ls", "-q").stdout.split(), check=False)


def session(server, method, key=RED, name="chat", **fields):
    return server.request(method, f"/v1/sessions/{name}", {"X-API-Key": key}, json=fields or None)


def test_a_tenant_can_neither_see_nor_touch_what_is_anothers(server, minio):
    red, blue = (create(server, key=key, metadata={"user": "u1"}) for key in [RED, BLUE])
    red.files.write("/private/note", "red's")
    blue.files.write("/private/note", "blue's")
    assert [minio.request("GET", f"tenants/{name}/users/u1/note") for name in ["red", "blue"]] == [
        "red's",
        "blue's",
    ]
    assert red.create_snapshot("work").snapshot_id == "work"

    own = f"/sandboxes/{red.sandbox_id}"
    attempts = [("GET", own), ("DELETE", own), ("GET", f"{own}/metrics"), ("GET", f"/v2{own}/logs")]
    attempts += [("POST", f"{own}/{verb}") for verb in "connect resume pause timeout fork snapshots".split()]
    attempts += [("PUT", f"{own}/network"), ("DELETE", "/templates/work"), ("DELETE", "/templates/red.work")]
    for key in [BLUE, server.key]:
        headers = {"X-API-Key": key}
        for method, path in attempts:
            assert refusal(server.request(method, path, headers))[0] == 404, (method, path)
        for template in ["work", "red.work"]:
            wish = {"templateID": template, "metadata": {"user": "u1"}}
            assert refusal(server.request("POST", "/sandboxes", headers, json=wish))[0] == 404
        assert server.request("GET", "/snapshots", headers).json() == []
        assert red.sandbox_id not in server.request("GET", "/v2/sandboxes", headers).text
    for port, status in [("49983", 401), ("8000", 403)]:
        headers = {"E2b-Sandbox-Id": red.sandbox_id, "E2b-Sandbox-Port": port, "X-API-Key": BLUE}
        headers["X-Access-Token"] = blue.connection_config.sandbox_headers["X-Access-Token"]
        assert refusal(server.request("GET", "/files?path=/private/note", headers))[0] == status
    assert "another tenant" in server.cli("create", "--from", "red.work", check=False).stderr

    logs = server.request("GET", f"/v2{own}/logs", {"X-API-Key": RED})
    assert "transfer" in [entry["message"] for entry in logs.json()["logs"]] and minio.url not in logs.text
    entries = logs.json()["logs"]
    middle = entries[len(entries) // 2]["timestamp"]
    cursor = round(datetime.fromisoformat(middle).timestamp() * 1000)

    def page(query):
        return server.request("GET", f"/v2{own}/logs?{query}", {"X-API-Key": RED}).json()["logs"]

    later = [entry for entry in entries if entry["timestamp"] >= middle]
    earlier = [entry for entry in entries if entry["timestamp"] <= middle]
    assert page(f"cursor={cursor}&limit={len(later)}") == later
    assert page(f"cursor={cursor}&direction=backward") == earlier[::-1]
    assert page("direction=backward")[-len(entries):] == entries[::-1]
    as_other = {"templateID": "work", "metadata": {"user": "u2"}}
    assert refusal(server.request("POST", "/sandboxes", {"X-API-Key": RED}, json=as_other))[0] == 403
    copy = create(server, "work", RED, metadata={"user": "u1", "thawbox.mounts": "/private:ro"})
    assert (
        run(copy, "cat /private/note; touch /private/more || test -e /public/. -a -w /private || echo !")
        == "red's!\n"
    )
    assert Sandbox.delete_snapshot("work", **options(server, RED))


def test_past_a_limit_a_client_is_told_to_come_back(server):
    def attempt(key):
        return server.request("POST", "/sandboxes", {"X-API-Key": key}, json={"templateID": "base"})

    blue = create(server, key=BLUE)
    assert "your limit" in refusal(attempt(BLUE))[1]
    saved = server.request("POST", f"/sandboxes/{blue.sandbox_id}/snapshots", {"X-API-Key": BLUE})
    assert refusal(saved)[0] == 403
    with ThreadPoolExecutor(4) as clients:
        answers = sorted(clients.map(attempt, [RED] * 4), key=lambda answer: answer.status_code)
    assert [answer.status_code for answer in answers] == [201, 201, 429, 429]
    assert answers[-1].headers["Retry-After"] == "1" and refusal(session(server, "PUT", wait=False))[0] == 429
    blue.kill()
    assert attempt(RED).status_code == 201


def test_a_session_is_readied_ahead_and_is_the_same_sandbox_on_every_turn(server, minio):
    wish = {"user": "u7", "org": "o1"}
    eventually("each tenant has a guest", lambda: figure(server, 'sandboxes{state="pooled"}') == 3)
    early = session(server, "PUT", **wish, wait=False)
    assert (early.status_code, early.json()["key"]) == (202, "chat")
    with ThreadPoolExecutor(8) as clients:
        turns = list(clients.map(lambda _: session(server, "PUT", **wish, wait=True).json(), range(8)))
    (sandbox_id,) = {turn["sandbox_id"] for turn in turns}
    assert server.cli("ls", "-q").stdout.split() == [sandbox_id] and turns[0]["state"] == "running"
    assert [line["source"] for line in server.log if line.get("sandbox") == sandbox_id] == ["pool"]

    sandbox = Sandbox.connect(sandbox_id, **options(server, RED))
    assert run(sandbox, "echo one >/private/turn; grep -c fuse /proc/mounts") == "3\n"
    assert minio.request("GET", "tenants/red/users/u7/turn") == "one\n"
    sandbox.pause()
    assert session(server, "GET").json()["state"] == "paused"
    later = session(server, "PUT", **wish).json()
    assert (later["sandbox_id"], later["state"]) == (sandbox_id, "running")
    assert later["expires_at"] > turns[0]["expires_at"]

    assert refusal(session(server, "PUT", user="u8", org="o1"))[0] == 409
    assert refusal(session(server, "PUT", name="other", user="u8\n", wait=False))[0] == 400
    assert [refusal(session(server, method, BLUE))[0] for method in ["GET", "DELETE"]] == [404, 404]
    assert [session(server, method).status_code for method in ["DELETE", "GET", "DELETE"]] == [204, 404, 404]
    assert events(server, sandbox_id)[-1]["event"] == "end"


def test_a_session_whose_credentials_cannot_be_had_fails_and_leaves_nothing(minio):
    with Server(
        {**SMALL, "s3": minio.settings}, env={**store.CREDENTIALS, "AWS_SECRET_ACCESS_KEY": "wrong"}
    ) as server:
        assert session(server, "PUT", server.key, user="u1", wait=False).status_code == 202
        eventually(
            "the session fails", lambda: session(server, "GET", server.key).json()["state"] == "failed"
        )
        assert server.cli("ls", "-q").stdout == "" and "role/sandbox" in server.wait_for("failure")["error"]


def test_a_repeated_create_with_one_idempotency_key_yields_one_sandbox(server):
    def attempt(timeout):
        wish = {"templateID": "base", "timeout": timeout, "envVars": {"PLAIN": "not-for-the-log"}}
        return server.request("POST", "/v2/sandboxes", {"Idempotency-Key": "once"}, json=wish)

    with ThreadPoolExecutor(3) as clients:
        (sandbox_id,) = {answer.json()["sandboxID"] for answer in clients.map(attempt, [600] * 3)}
    assert attempt(600).json()["sandboxID"] == sandbox_id and refusal(attempt(601))[0] == 409
    assert "not-for-the-log" not in json.dumps(events(server, sandbox_id))


def test_a_port_needs_a_token_that_the_guest_never_sees(server):
    sandbox = create(server, key=RED, network={"mask_request_host": "inner.test:${PORT}"})
    echo = (
        "import socket; c = socket.create_server(('', 80)); print(flush=True); c = c.accept()[0]; "
        "c.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + c.recv(9999))"
    )
    next(iter(sandbox.commands.run(f'python3 -S -c "{echo}"', background=True, user="root", timeout=0)))
    headers = {"Host": sandbox.get_host(80), "X-API-Key": RED, "X-Kept": "yes"}
    assert refusal(server.request("GET", "/", headers))[0] == 403
    headers["E2B-Traffic-Access-Token"] = sandbox.traffic_access_token
    seen = server.request("GET", "/a?b", headers).text
    assert seen.startswith("GET /a?b ") and "X-Kept: yes" in seen and "\nHost: inner.test:80\r" in seen
    assert RED not in seen and sandbox.traffic_access_token not in seen
    closed = server.request("GET", "/", {**headers, "Host": sandbox.get_host(81)})
    assert refusal(closed) == (502, "The sandbox is running but port is not open")


def test_a_withdrawn_key_takes_its_tenants_tokens_with_it(tmp_path):
    def tokens(server, sandbox_id, key):
        view = server.request("GET", f"/sandboxes/{sandbox_id}", {"X-API-Key": key}).json()
        return {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": view["envdAccessToken"]}

    def works(server, headers):
        return server.request("GET", "/health", headers).status_code != 401

    def reload(server, text):
        def reloads():
            return sum(line["event"] == "reloaded" for line in server.log)

        before = reloads()
        keys.write_text(text)
        os.kill(server.pid, signal.SIGHUP)
        eventually("the keys are read", lambda: reloads() > before)

    keys, leaked = tmp_path / "keys", new_key()
    keys.write_text(f"red {RED}")
    settings = {**SMALL, "serve": {"keys": keys}}
    with scratch_home() as home:
        with Server(settings, home=home) as first:
            red, other = create(first, key=RED), create(first).sandbox_id
            oldest, others = tokens(first, red.sandbox_id, RED), tokens(first, other, first.key)
            reload(first, f"red {RED}\nred {leaked}")
            assert tokens(first, red.sandbox_id, leaked) == oldest and works(first, oldest)
            reload(first, f"red {RED}")
            assert not works(first, oldest) and works(first, others)
            again = Sandbox.connect(red.sandbox_id, **options(first, RED))
            assert run(again, "echo on") == "on\n" and again.traffic_access_token != red.traffic_access_token
            newer = tokens(first, red.sandbox_id, RED)

        keys.write_text(f"red {BLUE}")
        variables = {"THAWBOX_API_KEY": first.key}
        with Server(settings, env=variables, home=home) as second:
            assert not works(second, newer) and works(second, others)
            assert works(second, tokens(second, red.sandbox_id, BLUE))
            second.cli("rm", red.sandbox_id, other)


def test_sighup_reads_the_keys_again_and_keeps_them_if_the_new_ones_are_wrong(server, keys):
    def status(key):
        return httpx.get(f"{server.url}/v2/sandboxes", headers={"X-API-Key": key}).status_code

    before, green = keys.read_text(), new_key()
    keys.write_text("nonsense")
    os.kill(server.pid, signal.SIGHUP)
    assert "line 1" in server.wait_for("not_reloaded")["error"] and status(RED) == 200
    keys.write_text(f"green {green}")
    os.kill(server.pid, signal.SIGHUP)
    server.wait_for("reloaded")
    assert (status(RED), status(green)) == (401, 200)
    keys.write_text(before)
    os.kill(server.pid, signal.SIGHUP)
    eventually("the old keys are back", lambda: status(RED) == 200)
