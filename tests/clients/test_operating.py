"""The commands with which an operator finds out what is going on."""

import fcntl
import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

from command_line import SMALL_FLAGS, command_line
from harness import PROGRAM, TIMEOUT, Server, eventually, new_key
from served import SMALL

MIB = 1 << 20


@pytest.fixture
def thawbox():
    with command_line() as thawbox:
        yield thawbox


@contextmanager
def on_terminal(thawbox, *arguments):
    """Yields the process, its terminal, and a function that reads until some text has been shown."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    shown = bytearray()

    def wait_for(text):
        def has_come():
            try:
                shown.extend(os.read(ours, 65536))
            except BlockingIOError:
                pass
            return text.encode() in shown

        eventually(f"{text!r} is shown", has_come)
        del shown[: shown.index(text.encode()) + len(text)]

    os.set_blocking(ours, False)
    with subprocess.Popen([PROGRAM, *arguments], env=thawbox.variables, **streams) as process:
        try:
            yield process, ours, wait_for
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_listings_say_whose_a_sandbox_is_and_how_it_ended(tmp_path):
    def ids(*arguments):
        return [row["id"] for row in json.loads(server.cli(*arguments, "--json").stdout)]

    red = new_key()
    (tmp_path / "keys").write_text(f"red {red}")
    with Server({**SMALL, "serve": {"keys": tmp_path / "keys", "on_shutdown": "remove"}}) as server:
        wanted = {"user": "u42", "metadata": {"topic": "cats\x1b[2J"}}
        session = server.request("PUT", "/v1/sessions/chat", {"X-API-Key": red}, json=wanted)
        served = session.json()["sandbox_id"]
        flags = "--metadata job=7 -p 0:8000 -e MODE=test --proxy http://me:pw@localhost:1".split()
        own = server.cli("create", *SMALL_FLAGS, *flags).stdout.strip()
        assert server.cli("exec", own[:5], "printenv", "MODE").stdout == "test\n"
        server.cli("pause", own)

        heading, first, second = (line.split() for line in server.cli("ls").stdout.splitlines())
        assert heading[-6:] == ["TENANT", "SESSION", "USER", "TEMPLATE", "PORTS", "METADATA"]
        assert first[-6:-1] == ["red", "chat", "u42", "default", "-"] and first[-1].startswith("topic=cats\\")
        assert second[-2].endswith(":8000") and second[-1] == "job=7"
        for condition in ["tenant=red", "session=chat", "user=u42", "template=default", "state=running"]:
            assert ids("ls", "--filter", condition) == ids("audit", "--filter", condition) == [served]
        for condition in ["tenant=default", "port=8000", "metadata.job=7"]:
            assert ids("ls", "-f", condition) == [own]
        assert "use one of id, name" in server.cli("ls", "-f", "colour=red", check=False).stderr
        details = json.loads(server.cli("inspect", own[:4]).stdout)
        assert (details["id"], details["settings"]["env"]) == (own, {"MODE": "[redacted]"})
        assert details["settings"]["network"]["proxy"] == "[redacted]"

        server.cli("exec", served, "sh", "-c", "curl -s blocked.test; true")
        server.cli("rm", served)
        assert ids("audit", "--filter=state=ended", "--filter=reason=removed", "--since=1h") == [served]
        assert ids("audit", "--since", "0") == []
        assert "it was removed" in server.cli("audit").stdout
        for flags, event in [(["--blocked"], "lookup"), (["--event", "end"], "end")]:
            lines = server.cli("audit", "--json", served[:6], *flags).stdout.splitlines()
            assert {json.loads(line)["event"] for line in lines} == {event}
        assert "`thawbox ls` lists" in server.cli("inspect", served, check=False).stderr


def test_logs_diff_and_cp_work_on_a_paused_sandbox_and_leave_it_as_it_was(thawbox):
    thawbox.write("project/a.txt", "old\n")
    sandbox = thawbox("create", *SMALL_FLAGS, "-v", "./project:/project:cow")
    thawbox("exec", sandbox, "sh", "-c", "echo new >/project/a.txt; echo first; echo oops >&2")
    script = "mkfifo go; echo second; read _ <go; echo third"
    pid = thawbox("exec", "-d", sandbox, "sh", "-c", script)
    eventually("it has printed", lambda: thawbox("logs", sandbox) == "first\nsecond")
    thawbox("pause", sandbox)
    stored = thawbox.folder / "home/sandboxes" / sandbox / "paused"
    before = stored.read_bytes()

    shown = thawbox.attempt("logs", "--follow", sandbox)
    assert shown.stdout == "first\nsecond\n" and f"oops\nthawbox: command {pid}: sh -c" in shown.stderr
    assert "-old\n+new" in thawbox("diff", sandbox)
    thawbox("cp", f"{sandbox}:/project/a.txt", "copy.txt")
    assert (thawbox.folder / "copy.txt").read_text() == "new\n"
    assert stored.read_bytes() == before and thawbox("ls", "-q") == sandbox

    thawbox("cp", "copy.txt", f"{sandbox}:given.txt")
    assert json.loads(thawbox("inspect", sandbox))["state"] == "paused"
    thawbox("resume", sandbox)
    with on_terminal(thawbox, "logs", "--follow", sandbox) as (follower, _, wait_for):
        wait_for("second")
        thawbox("exec", sandbox, "sh", "-c", "echo >go")
        wait_for("third")
        thawbox("exec", sandbox, "cat", "given.txt")
        wait_for("given.txt\r\nnew")
        thawbox("rm", sandbox)
        assert follower.wait(TIMEOUT) == 0
    assert thawbox("logs", sandbox).startswith("first\n")


def test_cp_does_not_resume_a_sandbox_that_would_then_remove_itself(thawbox):
    thawbox.write("note", "text")
    thawbox("run", "-d", "--name", "job", *SMALL_FLAGS, "--", "sleep", "inf")
    thawbox("pause", "job")
    assert "thawbox resume" in thawbox.attempt("cp", "note", "job:").stderr
    assert json.loads(thawbox("inspect", "job"))["state"] == "paused"


def test_a_terminal_gets_a_shell_live_statistics_and_a_bar(thawbox):
    sandbox = thawbox("create", *SMALL_FLAGS)
    with on_terminal(thawbox, "exec", "-it", sandbox) as (shell, terminal, wait_for):
        wait_for("$ ")
        os.write(terminal, b"exit $((BASH_VERSINFO > 0 ? 7 : 1))\n")
        assert shell.wait(TIMEOUT) == 7
    with on_terminal(thawbox, "stats") as (_, _, wait_for):
        for _ in range(2):
            wait_for(sandbox)
    with on_terminal(thawbox, "stats", "--no-stream") as (once, _, _):
        assert once.wait(TIMEOUT) == 0
    supervisor = json.loads(thawbox("inspect", sandbox))["pid"]
    os.kill(supervisor, signal.SIGSTOP)
    with on_terminal(thawbox, "pause", sandbox) as (pause, _, wait_for):
        try:
            wait_for("] saving, 1 s")
        finally:
            os.kill(supervisor, signal.SIGCONT)
        assert pause.wait(TIMEOUT) == 0
    assert "complete -F" in thawbox("completions", "bash")


def test_df_says_what_each_removal_frees_and_prune_takes_nothing_that_is_needed(thawbox):
    def df():
        return {row["name"] or row["kind"]: row for row in json.loads(thawbox("df", "--json"))["items"]}

    def stored():
        return sum(path.stat().st_blocks * 512 for path in (thawbox.folder / "home/blobs").iterdir())

    sandbox = thawbox("create", *SMALL_FLAGS)
    for name in ["parent", "child"]:
        thawbox("exec", sandbox, "sh", "-c", f"head -c 8M /dev/urandom >{name}; sync")
        thawbox("snapshot", "save", sandbox, name)
    assert df()[sandbox]["frees"] > 16 * MIB
    thawbox("rm", sandbox)
    rows, before = df(), stored()
    assert rows["parent"]["frees"] < MIB < 8 * MIB < rows["child"]["frees"] < rows["child"]["size"]
    thawbox("snapshot", "rm", "child")
    assert abs(before - stored() - rows["child"]["frees"]) < MIB / 4

    # A cache of its own has only what may go.
    thawbox.variables["XDG_CACHE_HOME"] = str(thawbox.folder / "cache")
    digest = "0" * 64
    waste = [thawbox.folder / path for path in [f"home/blobs/{digest}", f"cache/thawbox/blobs/{digest}"]]
    kernel = thawbox.folder / "cache/thawbox/blobs" / ("1" * 64)
    for path in [*waste, kernel]:
        thawbox.write(path, "x" * MIB)
    (thawbox.folder / "cache/thawbox/kernel").mkdir()
    (thawbox.folder / "cache/thawbox/kernel" / digest).symlink_to(kernel)
    before = stored()
    assert json.loads(thawbox("prune", "--dry-run", "--json"))["freed"] == 2 * MIB and stored() == before
    # A start or a build holds this lock.
    in_use = os.open(thawbox.folder / "cache/thawbox", os.O_RDONLY)
    fcntl.flock(in_use, fcntl.LOCK_SH)
    with on_terminal(thawbox, "prune") as (prune, _, wait_for):
        wait_for("waiting for the starts and builds")
        assert all(path.exists() for path in waste)
        os.close(in_use)
        assert prune.wait(TIMEOUT) == 0
    assert not any(path.exists() for path in waste) and kernel.exists() and stored() == before - MIB
    thawbox("prune", "--all")
    assert not kernel.exists()
    assert [row["damage"] for row in json.loads(thawbox("snapshot", "ls", "--json"))] == [None]
