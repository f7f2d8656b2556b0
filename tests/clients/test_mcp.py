"""`thawbox mcp`, driven by the official MCP client."""

import asyncio
import contextlib
import fcntl
import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from command_line import SMALL_FLAGS
from harness import PROGRAM, TIMEOUT, scratch_folder


class Machine:
    """One test's own THAWBOX_HOME."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "THAWBOX_HOME": str(folder / "home"), "TOKEN": "the real value"}

    def thawbox(self, *words):
        return subprocess.check_output([PROGRAM, *words], env=self.env, timeout=TIMEOUT)

    def json(self, *words):
        return json.loads(self.thawbox(*words))

    def sandbox(self):
        [row] = self.json("ls", "--json")
        return row

    def snapshots(self):
        return [row["name"] for row in self.json("snapshot", "ls", "--json")]

    def assert_nothing_is_left(self):
        # Looked at first, because a listing clears up after a supervisor that has died.
        assert [path for name in ("sandboxes", "mcp") for path in self.folder.glob(f"home/{name}/*")] == []
        assert self.snapshots() == []

    @contextlib.asynccontextmanager
    async def connect(self, *options, mode="auto"):
        server = StdioServerParameters(command=PROGRAM, args=["mcp", *SMALL_FLAGS, *options], env=self.env)
        async with Client(server, mode=mode, read_timeout_seconds=TIMEOUT) as client:
            yield Tools(client)

    @contextlib.contextmanager
    def by_hand(self, *options, stderr=None):
        """A server whose process the test owns, since the client gives its own only seconds to exit."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        with subprocess.Popen([PROGRAM, "mcp", *SMALL_FLAGS, *options], env=self.env, **pipes) as server:
            try:
                me = {"name": "test", "version": "1"}
                ask(server, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=me)
                yield server
            finally:
                server.kill()


class Tools:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result
        return result.content[0].text

    async def fails(self, cause, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error and cause in result.content[0].text, result

    async def sh(self, command, **arguments):
        result = await self.client.call_tool("run", {"command": command, **arguments})
        assert not result.is_error and result.structured_content["exit_code"] == 0, result
        return result.structured_content["stdout"]


def ask(server, method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())["result"]


def on_a_loop(test):
    return functools.wraps(test)(lambda machine: asyncio.run(test(machine)))


@pytest.fixture
def machine():
    with scratch_folder() as folder:
        yield Machine(Path(folder))


@on_a_loop
async def test_commands(machine):
    async with machine.connect() as tools:
        result = await tools.call("run", command="[[ -d . ]] && pwd; cat; echo bad >&2; exit 3", cwd="/etc")
        assert result == "exit code: 3\n--- stdout\n/etc\n--- stderr\nbad"
        assert machine.sandbox()["lease_seconds"] is None
        await tools.fails("timeout of 0.5 s", "run", command="sleep 1000", timeout=0.5)
        await tools.fails("/nowhere", "run", command="true", cwd="/nowhere")

        pid = await tools.sh("sleep 1000 & echo $!")
        await tools.sh(f"kill {pid}")

        output = await tools.sh("echo first; head -c 1000000 /dev/zero | tr '\\0' x; echo last")
        assert output.startswith("first\nxxx") and output.endswith("xxxlast\n") and len(output) < 33000
        assert f"\n[output cut: {1000011 - 32768} of 1000011 bytes are missing here]\n" in output

        # The FIFO ends once the command and its child have both died.
        await tools.sh("mkfifo began alive")
        script = "exec 3<>alive; sleep 1000 & echo >began; wait"
        doomed = asyncio.create_task(tools.sh(script, timeout=1000))
        await tools.sh("cat began; exec 4<alive; cat <&4 >/dev/null & echo $! >reader")
        doomed.cancel()
        await tools.sh("tail -s 0.05 --pid=$(<reader) -f /dev/null")


@on_a_loop
async def test_files(machine):
    async with machine.connect(mode="legacy") as tools:
        await tools.call("write_file", path="new/notes", content="one\ntwo é\nthree\none\n")
        page = await tools.call("read_file", path="new/notes", offset=2, limit=1)
        assert page == "two é\n[lines 2 to 2 are shown, and 10 more bytes follow; continue with offset 3]"

        await tools.fails("occurs 2 times", "edit_file", path="new/notes", old_text="one", new_text="1")
        await tools.fails("does not occur", "edit_file", path="new/notes", old_text="six", new_text="6")
        edits = [{"old_text": "one", "new_text": "1", "replace_all": True}]
        edits += [{"old_text": "two é", "new_text": "2"}, {"old_text": "three\n", "new_text": ""}]
        await asyncio.gather(*(tools.call("edit_file", path="new/notes", **edit) for edit in edits))
        assert await tools.call("read_file", path="/home/user/new/notes") == "1\n2\n1\n"

        await tools.sh(r"printf 'caf\351\r\nold\r\nend\r\n' >dos; chmod 750 dos; ln -s /etc new/link")
        assert "not UTF-8" in await tools.call("read_file", path="dos")
        await tools.call("edit_file", path="dos", old_text="old\nend", new_text="a\nb")
        check = r"printf 'caf\351\r\na\r\nb\r\n' | cmp - dos && stat -c %a dos"
        assert await tools.sh(check) == "750\n"

        await tools.fails("binary file of", "read_file", path="/bin/true")
        await tools.fails("missing", "read_file", path="missing")
        await tools.fails("/etc/passwd", "write_file", path="/etc/passwd", content="")
        assert await tools.call("list_files", path="new") == "link -> /etc\nnotes (6 bytes)\n"
        assert "\nnew/\nnew/link -> /etc\n" in await tools.call("list_files", depth=2)
        await tools.sh("mkdir many; cd many; touch $(seq -f %0200g 200)")
        assert (await tools.call("list_files", path="many")).endswith("45 of 200 entries are missing]")


@on_a_loop
async def test_a_rollback_keeps_the_settings_and_a_failed_one_keeps_the_sandbox(machine):
    shared = machine.folder / "shared"
    shared.mkdir()
    options = ["--name", "box", "-p", "0:8000", "-v", f"{shared}:/work", "--secret", "TOKEN@api.example.com"]
    async with machine.connect(*options) as tools:
        await tools.fails("no checkpoint yet", "rollback")
        pid = await tools.sh("echo one >note; sleep 1000 & echo $!")
        await tools.call("checkpoint", name="first try")
        await tools.sh(f"echo two >note; kill {pid}")
        assert "checkpoint-2" in await tools.call("checkpoint")
        await tools.sh("echo three >note; echo kept >/work/file; mkfifo began")
        under_way = asyncio.create_task(tools.fails("cut short", "run", command="echo >began; sleep 1000"))
        await tools.sh("cat began")
        policy = machine.json("policy", "box", "--allow", "example.org:443")

        await tools.call("rollback")
        await under_way
        assert await tools.sh("cat note /work/file; : >/work/more; : ${TOKEN:?}") == "two\nkept\n"
        assert machine.json("policy", "box") == policy
        await tools.call("rollback", name="first try")
        assert await tools.sh(f"cat note; echo four >note; kill -0 {pid}") == "one\n"

        await tools.fails('["first try", "checkpoint-2"]', "rollback", name="other")
        present = machine.sandbox()["id"]
        (machine.folder / "home/snapshots" / max(machine.snapshots())).write_text("damaged")
        await tools.fails("left as it was", "rollback")
        assert (await tools.sh("cat note"), machine.sandbox()["id"]) == ("four\n", present)
        await tools.call("checkpoint", name="checkpoint-2")
        assert len(machine.snapshots()) == 2


@on_a_loop
async def test_a_lost_sandbox_is_reported_once_and_can_be_replaced(machine):
    async with machine.connect("--name", "box", "-p", "0:8000") as tools:
        await tools.sh("echo kept >note")
        await tools.call("checkpoint")
        policy = machine.json("policy", "box", "--allow", "example.org:443")
        machine.thawbox("rm", "box")
        await tools.fails("lost, with its files and processes: it was removed", "list_files")
        await tools.sh("test ! -e note")
        assert machine.json("policy", "box") == policy

        await tools.sh("mkfifo began")
        under_way = asyncio.create_task(tools.fails("is lost", "run", command="echo >began; sleep 1000"))
        await tools.sh("cat began")
        machine.thawbox("rm", "box")
        await under_way
        await tools.call("rollback")
        assert await tools.sh("cat note") == "kept\n"


@on_a_loop
async def test_only_calls_wait_for_the_start_and_every_refusal_names_its_cause(machine):
    home = machine.folder / "home"
    home.mkdir(mode=0o700)
    # A start from a snapshot waits for this lock.
    lock = os.open(home, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    async with machine.connect("--from", "absent") as tools:
        listed = {tool.name: tool for tool in (await tools.client.list_tools()).tools}
        names = "run run_code read_file write_file edit_file list_files checkpoint rollback"
        assert list(listed) == names.split()
        assert all("not rolled back" in listed[name].description for name in ("checkpoint", "rollback"))
        await tools.fails("`command`: it is required", "run")
        await tools.fails("`cmd`", "run", cmd="true")
        await tools.fails("`timeout`: invalid type", "run", command="true", timeout="soon")
        await tools.fails("`timeout`: it must be", "run", command="true", timeout=-1)
        await tools.fails("`command`: it has 131072 bytes", "run", command="#" * (128 << 10))
        await tools.fails("`command`: it can hold no NUL", "run", command="\0")
        await tools.fails("`offset`", "read_file", path="a", offset=0)
        await tools.fails("`old_text`: it is empty", "edit_file", path="a", old_text="", new_text="b")
        with pytest.raises(MCPError, match="no tool"):
            await tools.call("format_disk")
        calls = [asyncio.create_task(tools.client.call_tool("list_files")) for _ in range(129)]
        assert "128 calls are under way" in (await next(asyncio.as_completed(calls))).content[0].text
        os.close(lock)
        await asyncio.gather(*calls)
        await tools.fails('there is no snapshot "absent"', "run", command="true")


def test_its_json_escapes_control_and_bidirectional_characters(machine):
    with machine.by_hand() as server:
        call = {"name": "run", "arguments": {"command": r"printf '\177\302\233\342\200\256'"}}
        request = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call}
        print(json.dumps(request), file=server.stdin, flush=True)
        line = server.stdout.readline()
        server.communicate(timeout=TIMEOUT)
    assert line[:-1].isprintable(), line
    assert json.loads(line)["result"]["structuredContent"]["stdout"] == "\x7f\x9b\u202e"


def test_a_full_stderr_holds_up_no_call(machine):
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    with open(reader) as messages, machine.by_hand("--from", "absent", stderr=writer) as server:
        os.close(writer)
        assert ask(server, "tools/call", name="list_files")["isError"]
        assert any("absent" in line for line in messages)


def test_nothing_outlives_its_server_for_long(machine):
    with machine.by_hand() as killed, machine.by_hand() as living:
        ask(living, "tools/call", name="checkpoint")
        kept = machine.snapshots()
        ask(killed, "tools/call", name="checkpoint")
        killed.kill()
        killed.wait()
        assert len(machine.snapshots()) == 2

        with machine.by_hand() as later:
            ask(later, "tools/call", name="checkpoint")
            assert later.communicate(timeout=TIMEOUT)[0] == "" and later.returncode == 0
        assert machine.snapshots() == kept

        living.send_signal(signal.SIGTERM)
        assert living.wait(TIMEOUT) == 0
    machine.assert_nothing_is_left()
