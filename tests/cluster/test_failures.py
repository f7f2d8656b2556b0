"""What a lost node, and an outage of the API server or of S3, costs."""

import itertools
import time

import pytest
from e2b import NotFoundException, Sandbox
from e2b.exceptions import ServiceBusyException

from faults import pid_of, second_node_cut_off, second_node_killed, stopped
from harness import eventually
from programs import attempt, call
from release import RED, Release
from served import run
from workloads import BEACON, COUNTER, count, observer, start, start_counter

LEASE = 12
SETTINGS = f"config.serve.cluster.lease={LEASE}s,config.serve.cluster.checkpoint_after=2s"


@pytest.fixture(scope="module")
def installed():
    with Release("failing", "--set", SETTINGS) as release:
        yield release


@pytest.fixture
def release(installed):
    yield installed
    installed.await_pods()
    installed.remove_sandboxes()


def with_checkpoint(pod):
    """A sandbox on this pod with a beacon, whose checkpoint has a counter at 1."""
    sandbox = pod.create_here()
    start_counter(sandbox)
    start(sandbox, BEACON)
    assert count(sandbox) == 1
    # A pause is a checkpoint whose time the test knows.
    sandbox.pause()
    return pod.connect(sandbox)


def places(signals):
    """The pods through which a sandbox has acted, in turn."""
    return [address for address, _ in itertools.groupby(signals)]


def rollback_of(pod, sandbox):
    return pod.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json().get("rollback")


@pytest.mark.parametrize("is_hurried", [False, True])
def test_a_node_that_is_cut_off_stops_its_guests_before_another_takes_them(release, is_hurried):
    first, second = release.spread()
    restarts = second.restarts()
    with observer() as signals:
        sandbox = with_checkpoint(second)
        eventually("the beacon is seen", lambda: signals)
        with second_node_cut_off():
            seen = len(signals)
            eventually("the beacon gets through the cut", lambda: len(signals) > seen + 2)
            if is_hurried:
                call("kubectl", "delete", "server", release.record(sandbox)["server"])
            # The request waits until the others have given the node up.
            assert rollback_of(first, sandbox)["paused_at"]
            assert count(first.connect(sandbox)) == 2
            eventually("the beacon has moved", lambda: signals.count(first.address) > 10)
        eventually("its old server has heard of its loss", lambda: second.restarts() > restarts, interval=1)
        release.await_pods()
        assert count(second.connect(sandbox)) == 3
        assert places(signals) == [second.address, first.address]


def test_while_the_api_server_is_down_nothing_starts_and_nothing_is_lost(release):
    first, second = release.spread()
    with observer() as signals:
        sandbox = with_checkpoint(second)
        through_first = first.connect(sandbox)
        eventually("the beacon is seen", lambda: signals)
        with stopped(pid_of("api-server")):
            assert count(through_first) == 2
            for key in [None, RED]:
                answer = first.request("POST", "/sandboxes", key, json={"templateID": "base"})
                assert answer.status_code == 503
            # For longer than it takes to give a server up.
            time.sleep(LEASE)
            seen = len(signals)
            time.sleep(2)
            assert len(signals) == seen
        assert count(through_first) == 3 and rollback_of(first, sandbox) is None
        eventually("the beacon is back", lambda: len(signals) > seen)
        assert places(signals) == [second.address]
    eventually("no start is left over", lambda: list(release.objects("sandboxes")) == [sandbox.sandbox_id])


def test_while_the_store_is_down_no_pause_is_acknowledged_and_sandboxes_run_on(release, store_server):
    first, second = release.spread()
    sandbox, bystander = first.create_here(), second.create_here()
    start_counter(sandbox)
    assert count(sandbox) == 1
    with store_server.killed():
        with pytest.raises(ServiceBusyException, match="would be lost"):
            sandbox.pause()
        assert release.record(sandbox)["state"] == "running"
        assert run(release.service.connect(bystander), "echo there") == "there\n"
    eventually("the pause is stored", lambda: release.record(sandbox)["state"] == "paused", interval=1)
    assert count(second.connect(sandbox)) == 2


def test_a_container_that_crashes_takes_its_sandboxes_back_to_their_checkpoints(release):
    first, second = release.spread()
    checkpoints = first.count("checkpoint")
    sandbox = first.create_here()
    # One request, so that no checkpoint comes before the counter.
    run(sandbox, f"mkfifo ask answer; ({COUNTER}) &>/dev/null &")
    eventually("it has a checkpoint", lambda: first.count("checkpoint") > checkpoints)
    restarts = first.restarts()
    # This kills all in the pod's own PID namespace.
    attempt("kubectl", "exec", first.name, "--", "sh", "-c", "kill -KILL -1")
    eventually("the container has restarted", lambda: first.restarts() > restarts, interval=1)
    assert rollback_of(second, sandbox)["paused_at"]
    assert count(second.connect(sandbox)) == 1


def test_a_lost_node_costs_no_pause_no_write_to_s3_and_only_what_followed_a_checkpoint(release, store):
    first, second = release.spread()
    paused = second.create_here()
    start_counter(paused)
    assert count(paused) == 1
    session = {"method": "PUT", "path": "/v1/sessions/chat", "json": {"wait": True}}
    second.await_pool()
    running_id = second.request(**session).json()["sandbox_id"]
    running = Sandbox.connect(running_id, **second.options())
    run(running, "echo early >note")
    eventually("it has a checkpoint", lambda: release.record(running).get("bundle"), interval=1)
    paused.pause()
    run(running, "echo written >/shared/file")
    with second_node_killed():
        assert count(first.connect(paused)) == 2 and rollback_of(first, paused) is None
        answer = first.request(**session).json()
        assert answer["sandbox_id"] == running_id and answer["rollback"]["paused_at"]
        assert run(first.connect(running), "cat note /shared/file") == "early\nwritten\n"
        assert store.request("GET", "shared/file") == "written\n"


def test_with_on_node_loss_fail_a_running_sandbox_is_gone_and_its_session_says_why(release):
    release.upgrade("--set", "config.serve.cluster.on_node_loss=fail")
    first, second = release.spread()
    second.await_pool()
    sandbox_id = second.request("PUT", "/v1/sessions/strict", json={"wait": True}).json()["sandbox_id"]
    second.request("POST", f"/sandboxes/{sandbox_id}/pause").raise_for_status()
    second.request("PUT", "/v1/sessions/strict", json={"wait": True}).raise_for_status()
    with second_node_cut_off():
        with pytest.raises(NotFoundException):
            Sandbox.connect(sandbox_id, **first.options())
        lost = first.request("GET", "/v1/sessions/strict").json()["lost"]
        assert lost["sandbox_id"] == sandbox_id and "the host has failed" in lost["reason"]
