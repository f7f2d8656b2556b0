"""Two pods on two nodes, while nothing fails."""

import hashlib
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
import websockets.sync.client
from e2b import Sandbox, SandboxQuery, Template

from harness import ACCEL, ROOT, TIMEOUT, eventually
from programs import call, get
from release import RED, Release
from served import figure, run
from workloads import count, start_counter, stored_objects

MIB = 1 << 20


@pytest.fixture(scope="module")
def installed():
    # No checkpoint adds to what a test has stored, and the collector runs beside every test.
    settings = "config.serve.cluster.checkpoint_after=1h,config.serve.cluster.collect_interval=2s"
    with Release("thawbox", "--set", settings) as release:
        yield release


@pytest.fixture
def release(installed):
    yield installed
    installed.remove_sandboxes()


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(function, arguments))


def fill(pod):
    """Leaves the pod with no room."""
    return [pod.create_here() for _ in range(int(figure(pod, "capacity")))]


@pytest.mark.core
def test_a_sandbox_that_is_made_through_one_pod_is_used_through_the_other(release):
    first, second = release.spread()
    made = first.create_here(metadata={"topic": "a-private-topic"}, envs={"WORD": "a-private-word"})
    row = call("kubectl", "get", "sandboxes", made.sandbox_id, "--no-headers").split()
    assert {"default", "running", first.node} < set(row)
    query = SandboxQuery(metadata={"topic": "a-private-topic"})
    [listed] = Sandbox.list(query, **second.options()).next_items()
    assert listed.sandbox_id == made.sandbox_id
    assert second.request("GET", f"/sandboxes/{made.sandbox_id}", RED).status_code == 404

    sandbox = second.connect(made)
    echo = sandbox.commands.run('read line; echo "$line $WORD"', background=True, stdin=True, timeout=TIMEOUT)
    sandbox.commands.send_stdin(echo.pid, "hello\n")
    assert echo.wait().stdout == "hello a-private-word\n"
    content = os.urandom(4 * MIB)
    sandbox.files.write("large", content)
    # Such a URL names no sandbox.
    signed = urlsplit(sandbox.download_url("large", use_signature_expiration=3600))
    assert httpx.get(f"{second.url}/files?{signed.query}", timeout=TIMEOUT).content == content

    sandbox.files.write("serve.py", (ROOT / "tests/clients/guest_server.py").read_text())
    next(iter(sandbox.commands.run("python3 -S serve.py", background=True, timeout=TIMEOUT)))
    host = sandbox.get_host(8000)
    token = {"e2b-traffic-access-token": made.traffic_access_token}
    assert httpx.get(f"{second.url}/a?b", headers={"Host": host, **token}, timeout=TIMEOUT).text == "/a?b"
    assert httpx.get(second.url, headers={"Host": host}, timeout=TIMEOUT).status_code == 403
    link = socket.create_connection((second.address, 7070))
    with websockets.sync.client.connect(f"ws://{host}/", sock=link, additional_headers=token) as websocket:
        websocket.send("there and back")
        assert websocket.recv(TIMEOUT) == "there and back"

    objects = json.dumps(get("thawbox"))
    access_token = second.request("GET", f"/sandboxes/{made.sandbox_id}").json()["envdAccessToken"]
    assert not any(text in objects for text in ["a-private", access_token, *token.values(), release.key])
    assert sandbox.kill() and release.record(made) is None
    assert first.request("GET", f"/sandboxes/{made.sandbox_id}").status_code == 404


@pytest.mark.core
def test_any_pod_serves_the_console_and_lists_the_pools_of_all(release):
    first, second = release.spread()
    assert "default-src 'none'" in first.request("GET", "/ui/").headers["Content-Security-Policy"]
    pools = second.request("GET", "/v1/pools").json()["pools"]
    assert [pool["server"] for pool in pools] == sorted([first.name, second.name])
    assert second.request("GET", "/v1/pools", RED).json() == {"pools": []}


@pytest.mark.core
def test_racing_creates_give_one_session_and_never_pass_a_ceiling(release):
    pods = release.spread() * 3
    sessions = at_once(lambda pod: pod.request("PUT", "/v1/sessions/chat", json={"wait": True}), pods)
    assert len({answer.raise_for_status().json()["sandbox_id"] for answer in sessions}) == 1

    def create(pod, key=None, **more):
        return pod.request("POST", "/sandboxes", key, json={"templateID": "base", "timeout": 3600}, **more)

    repeats = at_once(lambda pod: create(pod, headers={"Idempotency-Key": "once"}), pods)
    assert len({answer.raise_for_status().json()["sandboxID"] for answer in repeats}) == 1
    assert len(release.objects("sandboxes")) == 2

    creates = at_once(lambda pod: create(pod, RED), pods)
    assert sorted(answer.status_code for answer in creates) == [201] * 2 + [429] * 4
    admitted = next(answer.json()["sandboxID"] for answer in creates if answer.is_success)
    pods[0].request("POST", f"/sandboxes/{admitted}/pause", RED).raise_for_status()
    assert create(pods[1], RED).status_code == 201
    resume = pods[1].request("POST", f"/sandboxes/{admitted}/connect", RED, json={"timeout": 60})
    assert resume.status_code == 429


@pytest.mark.core
def test_a_pause_is_in_the_store_and_resumes_lazily_on_the_other_node(release, store):
    first, second = release.spread()
    sandbox = first.create_here()
    start_counter(sandbox)
    assert count(sandbox) == 1
    content = os.urandom(16 * MIB) + b"known only to the guest\n" * 1000
    sandbox.files.write("large", content)
    run(sandbox, "sync; echo 1 | sudo tee /proc/sys/vm/drop_caches")
    before = stored_objects(store)
    sandbox.pause()
    paused = stored_objects(store)
    new = paused.keys() - before.keys()
    assert release.record(sandbox)["state"] == "paused" and sum(map(paused.get, new)) > len(content)
    for key in new:
        assert "known only" not in store.request("GET", key)

    others = fill(first)
    downloaded = second.count("downloaded_bytes")
    assert count(first.connect(sandbox)) == 2
    assert release.record(sandbox)["node"] == second.node
    sandbox.pause()
    again = stored_objects(store)
    assert sum(map(again.get, again.keys() - paused.keys())) < len(content) / 2
    disk_arrives = second.count("downloaded_bytes") - downloaded
    for other in others:
        other.kill()
    assert run(first.connect(sandbox), "sha256sum <large").startswith(hashlib.sha256(content).hexdigest())
    assert second.count("downloaded_bytes") - downloaded - disk_arrives > len(content) / 2
    assert count(sandbox) == 3


@pytest.mark.core
def test_a_process_outlasts_a_drain_and_an_upgrade_while_requests_wait(release):
    first, second = release.spread()
    made = second.create_here()
    start_counter(made)
    sandbox = release.service.connect(made)
    counts, done = [], threading.Event()

    def keep_counting():
        while not done.wait(0.5):
            counts.append(count(sandbox))

    with ThreadPoolExecutor() as threads:
        counting = threads.submit(keep_counting)
        try:
            call("kubectl", "drain", second.node, "--delete-emptydir-data", f"--timeout={TIMEOUT}s")
            call("kubectl", "uncordon", second.node)
            moved = release.record(made)
            release.upgrade("--set", "config.serve.max_sandboxes=3")
            pods = release.await_pods()
        finally:
            done.set()
        counting.result()
    assert (moved["state"], moved["node"]) == ("running", first.node)
    assert release.record(made)["server"] != moved["server"] and figure(release.service, "capacity") == 3
    assert [*counts, count(sandbox)] == list(range(1, len(counts) + 2))
    assert release.service.request("GET", f"/sandboxes/{made.sandbox_id}").json()["rollback"] is None

    sandbox.kill()
    for pod in pods:
        def events():
            return list(map(json.loads, pod.run("thawbox", "audit", "--json", made.sandbox_id).splitlines()))

        eventually("the log is complete", lambda: events()[-1]["event"] == "end", interval=1)
        assert sum(event["event"] == "command" for event in events()) > len(counts)
        pod.run("thawbox", "audit", "--verify", made.sandbox_id)


def test_snapshots_templates_and_images_start_on_any_node(release):
    first, second = release.spread()
    original = first.create_here()
    start_counter(original)
    snapshot = original.create_snapshot()
    api = {name: value for name, value in first.options().items() if name != "sandbox_url"}
    recipe = Template().from_base_image().run_cmd("echo built >/tmp/mark")
    Template.build(recipe, "built", memory_mb=128, **api)
    original.kill()
    first.run("sh", "-c", "install -D /usr/bin/tini-static /tmp/root/x; thawbox image import tiny /tmp/root")
    eventually("the image has spread", lambda: "tiny" in second.run("thawbox", "image", "ls"), interval=1)
    # Both pods go, with all that they had on their disks.
    for pod in [first, second]:
        call("kubectl", "delete", "pod", pod.name)
        release.await_pods()
    for pod in release.await_pods():
        assert count(pod.create(snapshot.snapshot_id)) == 1
        assert run(pod.create("built"), "cat /tmp/mark") == "built\n"
    command = f"thawbox run --accel {ACCEL} --memory 128m --disk 128m --image tiny -- /x --version"
    assert pod.run(*command.split()).startswith("tini version")
    assert Sandbox.delete_snapshot(snapshot.snapshot_id, **release.service.options())
    for pod in release.await_pods():
        assert pod.request("POST", "/sandboxes", json={"templateID": snapshot.snapshot_id}).status_code == 404


def test_only_what_nothing_refers_to_is_collected(release, store):
    first, second = release.spread()
    kept, removed = first.create_here(), second.create_here()
    start_counter(kept)
    for sandbox in [kept, removed]:
        sandbox.pause()

    def keys_of(sandbox):
        record = release.record(sandbox)
        return {record["bundle"], *record["objects"]}

    def stored():
        return {key.rpartition("/")[2] for key in stored_objects(store)}

    needed = keys_of(kept)
    garbage = keys_of(removed) - needed
    assert garbage and garbage < stored()
    removed.kill()
    eventually("it is collected", lambda: not garbage & stored(), interval=1)
    assert needed <= stored()
    assert count(second.connect(kept)) == 1


def test_a_drain_ends_though_a_sandboxs_object_is_deleted_meanwhile(release):
    pod, _ = release.spread()
    sandbox = pod.create_here()
    # Its stream holds the drain back.
    sandbox.commands.run("sleep 3600", background=True, timeout=0)
    call("kubectl", "delete", "pod", pod.name, "--wait=false")
    eventually("it drains", lambda: pod.status("/readyz") == 503)
    call("kubectl", "delete", "sandbox", sandbox.sandbox_id)
    call("kubectl", "wait", f"pod/{pod.name}", "--for=delete", f"--timeout={TIMEOUT}s")
    assert release.record(sandbox) is None


def test_a_flood_of_new_sessions_is_refused_before_it_fills_kubernetes(release):
    pod, _ = release.spread()
    headers = {"X-API-Key": RED, "Connection": "close"}
    with httpx.Client(base_url=pod.url, headers=headers, timeout=TIMEOUT) as client:
        paths = [f"/v1/sessions/{key}" for key in range(500)]
        answers = at_once(lambda path: client.put(path, json={"template": "none"}), paths)
    assert any("20 new sessions" in answer.text for answer in answers)
    assert len(release.objects("claims")) < len(answers)


def test_running_and_paused_sandboxes_outlast_a_reinstallation(release):
    running, paused = [pod.create_here() for pod in release.spread()]
    for sandbox in [running, paused]:
        start_counter(sandbox)
        assert count(sandbox) == 1
    paused.pause()
    release.uninstall()
    assert not release.objects("servers")
    release.upgrade()
    release.await_pods()
    assert [count(release.service.connect(sandbox)) for sandbox in [running, paused]] == [2, 2]
