"""This checkout uses what the release has stored or left running."""

from e2b import Sandbox, SandboxQuery

from harness import Server, eventually
from program import READ_STATE, SANDBOX_OPTIONS, state
from served import SMALL, options, run


def serve(stored, home):
    return Server(SMALL, env={"THAWBOX_API_KEY": stored.api_key}, home=home)


def read_note(server, sandbox):
    """Uses only the token that the release has given out."""
    headers = {"X-API-Key": "", "E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token}
    answer = server.request("GET", "/files?path=note", headers)
    assert answer.status_code == 200, answer.text
    return answer.text


def test_listings_say_what_the_release_said(stored, current):
    for kind, old_rows in [("snapshot", stored.snapshots), ("image", stored.images)]:
        for old, new in zip(old_rows, current.rows(kind, "ls"), strict=True):
            assert {key: new[key] for key in old} == old
    sandboxes = ["sleeper", stored.paused_by_client.id, stored.paused_by_shutdown.id]
    assert current.states() == dict.fromkeys(sandboxes, "paused")


def test_an_audit_log_is_read_and_verified(stored, current):
    assert current("audit", "--json", "origin") == stored.audit_log
    assert current.lifecycle("origin") == ["start", "end"]


def test_an_image_runs(current):
    printed = current("run", *SANDBOX_OPTIONS, "--image", "tool", "--", "/bin/report", "hello")
    assert printed == "0:0 / unset hello\n"


def test_snapshots_start_and_their_child_outlives_them(current):
    assert current.read_snapshot("parent") == state("origin", 2)
    current("create", *SANDBOX_OPTIONS, "--from", "child", "--name", "copy")
    assert current.read_state("copy") == state("origin", 3)
    current("snapshot", "save", "copy", "grandchild")
    current("rm", "copy")
    current("snapshot", "rm", "parent", "child")
    current.collect_garbage()
    assert current.read_snapshot("grandchild") == state("origin", 4)


def test_a_paused_sandbox_keeps_its_name_and_is_resumed_and_paused_again(current):
    assert "sleeper" in current.refusal("create", *SANDBOX_OPTIONS, "--name", "sleeper")
    current("resume", "sleeper")
    assert current.read_state("sleeper") == state("sleeper", 2)
    current("pause", "sleeper")
    current.collect_garbage()
    current("resume", "sleeper")
    assert current.read_state("sleeper") == state("sleeper", 3)
    current("rm", "sleeper")
    assert "sleeper" not in current.states()
    assert current.lifecycle("sleeper") == ["start", "pause", "start", "pause", "start", "end"]


def test_a_server_has_the_sandbox_that_a_client_paused(stored, current):
    kept = stored.paused_by_client
    with serve(stored, current.home) as server:
        pages = Sandbox.list(query=SandboxQuery(metadata={"role": "kept"}), **options(server))
        assert [(info.sandbox_id, info.state) for info in pages.next_items()] == [(kept.id, "paused")]
        sandbox = Sandbox.connect(kept.id, **options(server))
        assert read_note(server, kept) == "client\n"
        assert run(sandbox, f"echo $COLOR; {READ_STATE}") == "blue\n" + state("client", 2)
        assert sandbox.pause()
        current.collect_garbage()
        sandbox = Sandbox.connect(kept.id, **options(server))
        assert run(sandbox, READ_STATE) == state("client", 3)
        assert sandbox.kill()
    assert current.lifecycle(kept.id) == ["start", "pause", "start", "pause", "start", "end"]


def test_a_session_is_resumed_by_its_token_and_outlives_another_restart(stored, current):
    kept = stored.paused_by_shutdown
    for count in [2, 3]:
        with serve(stored, current.home) as server:
            assert read_note(server, kept) == "session\n"
            assert server.request("PUT", "/v1/sessions/chat", json={"user": "u2"}).status_code == 409
            session = server.request("PUT", "/v1/sessions/chat", json={"user": "u1"}).json()
            assert (session["sandbox_id"], session["state"]) == (kept.id, "running")
            assert run(Sandbox.connect(kept.id, **options(server)), READ_STATE) == state("session", count)
            assert server.stop() == 0
    with serve(stored, current.home) as server:
        assert server.request("DELETE", "/v1/sessions/chat").is_success
        assert kept.id not in current.states()
    assert current.lifecycle(kept.id) == ["start", "pause"] * 3 + ["end"]


def test_a_sandbox_that_the_release_still_runs_is_used_saved_forked_and_taken_over(
    released, current, tmp_path
):
    released.create_counter("runner")
    assert current.states()["runner"] == "running"
    assert "runner" in current.refusal("create", *SANDBOX_OPTIONS, "--name", "runner")
    assert current.read_state("runner") == state("runner", 2)
    current("cp", "runner:note", tmp_path)
    assert (tmp_path / "note").read_text() == "runner\n"
    assert any("read _ <ask" in " ".join(row["argv"]) for row in current.rows("ps", "runner"))
    assert current.rows("stats", "runner")[0]["memory"] > 0
    assert current.lifecycle("runner") == ["start"]

    current("snapshot", "save", "runner", "saved")
    assert current.read_snapshot("saved") == state("runner", 3)
    fork = current("fork", "runner").strip()
    assert current.read_state(fork) == state("runner", 3)
    current("rm", fork)
    # The running sandbox's next save builds on the layers of this one.
    current("snapshot", "rm", "saved")
    current.collect_garbage()

    current("pause", "runner")
    assert current.states()["runner"] == "paused"
    current("resume", "runner")
    assert current.read_state("runner") == state("runner", 3)
    current("rm", "runner")
    assert current.lifecycle("runner") == ["start", "pause", "start", "end"]


def test_removing_everything_leaves_no_blob(released, current):
    released.create_counter("runner")
    current("rm", *current.states())
    current("snapshot", "rm", "parent", "child")
    current("image", "rm", "tool")
    assert current.states() == {}
    assert current.lifecycle("runner") == ["start", "end"]
    assert current.lifecycle("sleeper") == ["start", "pause", "end"]
    eventually("no blob is left", lambda: not current.blobs())
