"""What a client is told when its sandbox is paused, has gone back to a pause, or is lost."""

import os
import signal

import pytest
from e2b import Sandbox, SandboxException, TimeoutException

from harness import Server, eventually
from served import SMALL, create, figure, has_exited, options, refusal, run, state, successor, supervisors

NOT_RUNNING = (SandboxException, TimeoutException)


def session(server, method, name="chat"):
    return server.request(method, f"/v1/sessions/{name}")


def crash(server, sandbox_id):
    pid = supervisors(server)[sandbox_id]
    os.kill(pid, signal.SIGKILL)
    eventually("the supervisor is gone", lambda: has_exited(pid))


def test_a_pause_and_a_rollback_are_reported_as_what_they_are():
    with Server(SMALL, "--on-shutdown", "remove") as server:
        name = session(server, "PUT").json()["sandbox_id"]
        sandbox = Sandbox.connect(name, **options(server))
        sandbox.files.write("note", "before")
        waiting = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
        sandbox.pause()
        with pytest.raises(NOT_RUNNING, match="was not found running: it is paused"):
            waiting.wait()
        paused_at = server.request("GET", f"/sandboxes/{name}").json()["endAt"]

        sandbox.files.write("note", "after")
        lost = sandbox.commands.run("sleep infinity", background=True, timeout=0)
        crash(server, name)
        for request in [lost.wait, lambda: sandbox.files.read("note"), lambda: run(sandbox, "true")]:
            with pytest.raises(NOT_RUNNING, match=f"gone back to its pause of {paused_at}"):
                request()
        status, message = refusal(server.request("POST", f"/sandboxes/{name}/timeout", json={"timeout": 60}))
        assert status == 409 and paused_at in message and state(server, name) == "paused"
        assert server.wait_for("rolled_back")["paused_at"] == paused_at

        answers = [
            server.request("GET", "/v2/sandboxes").json()[0],
            server.request("GET", f"/sandboxes/{name}").json(),
            session(server, "GET").json(),
            server.request("POST", f"/sandboxes/{name}/connect").json(),
            session(server, "PUT").json(),
        ]
        assert [answer["rollback"]["paused_at"] for answer in answers] == [paused_at] * len(answers)
        assert sandbox.files.read("note") == "before"
        assert [command.pid for command in sandbox.commands.list()] == [waiting.pid]
        sandbox.pause()
        assert session(server, "GET").json()["rollback"] is None


def test_a_session_says_why_its_sandbox_was_lost_even_if_no_server_saw_that(home):
    with Server(SMALL, home=home) as first:
        crashed, expired = (session(first, "PUT", name).json()["sandbox_id"] for name in ["chat", "idle"])
        first.request("POST", f"/sandboxes/{expired}/timeout", json={"timeout": 0}).raise_for_status()
        eventually("its time is up", lambda: state(first, expired) is None)
        first.kill()
        crash(first, crashed)

    with successor(first, SMALL, "--on-shutdown", "remove") as second:
        assert refusal(session(second, "GET", "idle"))[0] == 404
        assert session(second, "GET", "idle").json()["lost"]["reason"] == "its lease ran out"
        lost = session(second, "GET").json()["lost"]
        assert lost["sandbox_id"] == crashed and "has failed" in lost["reason"]
        turn = session(second, "PUT").json()
        assert turn["sandbox_id"] != crashed
        assert turn["replaced"] == session(second, "GET").json()["replaced"] == lost
        assert session(second, "DELETE").status_code == 204 and "lost" not in session(second, "GET").json()


def test_no_client_gets_past_the_ceiling_for_paused_sandboxes_and_the_command_line_counts():
    def attempt(**fields):
        return server.request("POST", "/sandboxes", json={"templateID": "base", **fields})

    def pause(sandbox):
        return server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")

    serve = {"on_shutdown": "remove", "max_sandboxes": 2, "ceiling": {"paused": 1}}
    with Server({**SMALL, "serve": serve}) as server:
        one, other = create(server), create(server)
        assert pause(one).status_code == 204
        for answer in [pause(other), attempt(autoPause=True)]:
            assert refusal(answer)[0] == 429 and "paused" in refusal(answer)[1]
        assert run(other, "echo on") == "on\n"

        server.cli("resume", one.sandbox_id)
        eventually("the server notices by itself", lambda: figure(server, 'sandboxes{state="running"}') == 2)
        assert "as many sandboxes as it may" in refusal(attempt())[1]
        server.wait_for("adopted")
        assert pause(other).status_code == 204
