"""E2B's Python SDK, unmodified. This file runs under the newest release and under one before 2.51.

Starts are slow under emulation, so the tests that leave a sandbox usable share one.
"""

import asyncio
import os
import socket
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import urlsplit

import e2b
import httpx
import pytest
import websockets.sync.client
from e2b import ALL_TRAFFIC, FileType, Sandbox, SandboxQuery, SandboxState

from harness import TIMEOUT, eventually, new_key

HOUR = 3600


@pytest.fixture(scope="module")
def options(sdk_server):
    return {**sdk_server.sdk, "request_timeout": TIMEOUT}


@pytest.fixture(scope="module")
def sandbox(options):
    with Sandbox.create(timeout=HOUR, metadata={"role": "shared"}, envs={"COLOR": "blue"}, **options) as made:
        yield made


def output(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=TIMEOUT, **options).stdout


def listed(options, **query):
    pages = Sandbox.list(query=SandboxQuery(**query), limit=1, **options)
    ids = []
    while pages.has_next:
        ids += [info.sandbox_id for info in pages.next_items()]
    return sorted(ids)


def test_a_sandbox_is_described_listed_and_connected_to(sandbox, options):
    info = sandbox.get_info()
    assert (info.state, info.metadata) == (SandboxState.RUNNING, {"role": "shared"})
    assert (info.cpu_count, info.memory_mb) == (1, 2048)
    assert listed(options, metadata={"role": "shared"}) == [sandbox.sandbox_id]
    assert listed(options, metadata={"role": "other"}) == []
    again = Sandbox.connect(sandbox.sandbox_id, **options)
    assert again.is_running()
    assert output(again, "echo $COLOR $USER $PWD") == "blue user /home/user\n"


def test_a_wrong_key_and_an_unknown_id_or_template_have_their_own_errors(options):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(**{**options, "api_key": new_key()})
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect("0123456789ab", **options)
    with pytest.raises(e2b.SandboxException, match="missing-template"):
        Sandbox.create("missing-template", **options)


def test_a_command_has_a_user_a_folder_variables_two_outputs_and_a_status(sandbox):
    pieces = []
    with pytest.raises(e2b.CommandExitException) as failure:
        script = "echo $USER $PWD $COLOR; echo é >&2; exit 3"
        output(sandbox, script, user="root", cwd="/tmp", envs={"COLOR": "red"}, on_stdout=pieces.append)
    assert (failure.value.exit_code, failure.value.stderr) == (3, "é\n")
    assert "".join(pieces) == failure.value.stdout == "root /tmp red\n"


def test_a_background_command_outlives_its_client_and_takes_input(sandbox):
    started = sandbox.commands.run("tr a-z A-Z", background=True, stdin=True, timeout=0)
    started.disconnect()
    assert started.pid in [process.pid for process in sandbox.commands.list()]
    attached = sandbox.commands.connect(started.pid, timeout=TIMEOUT)
    sandbox.commands.send_stdin(started.pid, "quiet\n")
    sandbox.commands.close_stdin(started.pid)
    assert attached.wait().stdout == "QUIET\n"


def test_a_command_ends_when_it_is_killed_or_times_out(sandbox):
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)

    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1001", timeout=2)
    eventually("it is gone", lambda: all("sleep 1001" not in each.args for each in sandbox.commands.list()))


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80), timeout=TIMEOUT)
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = bytearray()
    assert terminal.wait(on_pty=screen.extend).exit_code == 0
    assert b"31 101\r\n" in screen


def test_files_are_written_read_listed_moved_and_removed(sandbox):
    files, data = sandbox.files, os.urandom(300_000)
    assert files.write("made/deep/data", data).path == "/home/user/made/deep/data"
    files.write_files([{"path": "made/é 1.txt", "data": "one"}, {"path": "made/2.txt", "data": "two"}])
    assert files.read("made/deep/data", format="bytes") == data
    assert output(sandbox, "cat made/*1.txt") == files.read("made/é 1.txt") == "one"
    info = files.get_info("made/deep/data")
    assert (info.type, info.size, info.owner) == (FileType.FILE, len(data), "user")

    assert files.make_dir("made/empty") and not files.make_dir("made/empty")
    files.rename("made/2.txt", "made/deep/moved")
    assert {entry.name for entry in files.list("made")} == {"deep", "empty", "é 1.txt"}
    assert {entry.name for entry in files.list("made", depth=2)} >= {"data", "moved"}
    files.remove("made")
    assert not files.exists("made")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("made/deep/data")


def test_a_watch_reports_changes_below_its_folder(sandbox):
    sandbox.files.make_dir("watched/below")
    watch = sandbox.files.watch_dir("watched", recursive=True)
    output(sandbox, "echo text >watched/below/note; rm watched/below/note")
    seen = set()

    def has_seen_all():
        seen.update((event.name, event.type.name) for event in watch.get_new_events())
        return seen >= {("below/note", kind) for kind in ["CREATE", "WRITE", "REMOVE"]}

    eventually("the changes are reported", has_seen_all)
    watch.stop()


def test_a_signed_url_needs_no_key_and_opens_only_its_file_until_it_expires(sandbox, sdk_server):
    def send(method, url, **options):
        parts = urlsplit(url)
        target = f"{sdk_server.url}{parts.path}?{parts.query}"
        return httpx.request(method, target, headers={"Host": parts.netloc}, timeout=TIMEOUT, **options)

    assert send("POST", sandbox.upload_url("signed"), files={"file": b"by url"}).is_success
    url = sandbox.download_url("signed", use_signature_expiration=HOUR)
    assert send("GET", url).text == "by url"
    assert send("GET", url.replace("path=signed", "path=.profile")).status_code == 401
    assert send("GET", sandbox.download_url("signed", use_signature_expiration=-HOUR)).status_code == 401


def test_a_guest_port_is_reached_by_http_and_websocket(sandbox, sdk_server):
    sandbox.files.write("serve.py", Path(__file__).with_name("guest_server.py").read_text())
    process = sandbox.commands.run("python3 -S serve.py", background=True, timeout=TIMEOUT)
    assert next(iter(process))[0].startswith("listening")
    host = sandbox.get_host(8000)
    assert httpx.get(f"{sdk_server.url}/a?b=c", headers={"Host": host}, timeout=TIMEOUT).text == "/a?b=c"

    address = urlsplit(sdk_server.url)
    link = socket.create_connection((address.hostname, address.port))
    with websockets.sync.client.connect(f"ws://{host}/", sock=link, open_timeout=TIMEOUT) as websocket:
        websocket.send("there and back")
        assert websocket.recv(TIMEOUT) == "there and back"
    process.kill()
    closed = httpx.get(sdk_server.url, headers={"Host": sandbox.get_host(8001)}, timeout=TIMEOUT)
    assert closed.status_code == 502


def test_metrics_describe_the_machine(sandbox):
    sample = eventually("there is a sample", sandbox.get_metrics)[-1]
    assert sample.cpu_count == 1 and sample.cpu_used_pct >= 0
    assert 0 < sample.mem_used < sample.mem_total <= 2 << 30
    assert 0 <= sample.disk_used < sample.disk_total <= 10 << 30


def test_network_rules_narrow_the_ceiling_and_never_widen_it(sandbox, options, site_port):
    def reached(sandbox):
        urls = " ".join(f"http://{name}.test:{site_port}/{name}" for name in ["one", "two", "three"])
        return output(sandbox, f"curl -s {urls}; true").replace('"', " ").split()

    def only(name):
        return {"allow_out": [name], "deny_out": [ALL_TRAFFIC]}

    assert reached(sandbox) == ["one", "two"]
    with pytest.raises(e2b.SandboxException, match="403.*three.test"):
        Sandbox.create(network=only("three.test"), **options)
    with Sandbox.create(network=only("one.test"), **options) as narrow:
        assert reached(narrow) == ["one"]
        narrow.update_network(only("two.test"))
        with pytest.raises(e2b.SandboxException, match="403.*three.test"):
            narrow.update_network(only("three.test"))
        assert reached(narrow) == ["two"]
        narrow.update_network({"allow_internet_access": False})
        assert reached(narrow) == []


def test_a_pause_a_snapshot_and_a_fork_keep_files_and_processes(options):
    def assert_has_the_state(copy):
        assert output(copy, f"cat note /dev/shm/note; kill -0 {sleeper.pid}") == "kept\nkept\n"

    with Sandbox.create(timeout=HOUR, metadata={"role": "saved"}, **options) as original:
        output(original, "echo kept | tee note /dev/shm/note")
        sleeper = original.commands.run("sleep 10000", background=True, timeout=0)
        sleeper.disconnect()

        assert original.pause() and not original.pause()
        assert not original.is_running()
        assert listed(options, state=[SandboxState.PAUSED]) == [original.sandbox_id]
        assert_has_the_state(original.connect(timeout=HOUR))

        snapshot = original.create_snapshot().snapshot_id
        assert [each.snapshot_id for each in original.list_snapshots().next_items()] == [snapshot]
        [fork] = original.fork(timeout=HOUR)
        output(original, "rm note")
        with fork, Sandbox.create(snapshot, **options) as restored:
            assert_has_the_state(fork)
            assert_has_the_state(restored)
            ids = {each.sandbox_id for each in [original, fork, restored]}
            assert len(ids) == 3 and ids <= set(listed(options))
    assert not original.is_running() and not original.kill()
    assert Sandbox.delete_snapshot(snapshot, **options) and not Sandbox.delete_snapshot(snapshot, **options)


def test_a_timeout_can_be_moved_both_ways_and_ends_the_sandbox(options):
    sandbox = Sandbox.create(timeout=HOUR, **options)
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    sandbox.set_timeout(2 * HOUR)
    assert before <= sandbox.get_info().end_at - timedelta(hours=2) <= datetime.now(timezone.utc)
    sandbox.set_timeout(1)
    eventually("it has expired", lambda: sandbox.sandbox_id not in listed(options))
    assert not sandbox.is_running()


@pytest.mark.parametrize("name, request_", {
    "mcp": {"template": "base", "mcp": {"duckduckgo": {}}},
    "iam": {"iam": {"tokens": {"cloud": {"audience": "one.test", "token_type": "JWT-SVID"}}}},
}.items())
def test_what_is_not_supported_is_refused_by_name(options, name, request_):
    with pytest.raises(e2b.SandboxException, match=f"(?i)(400|501).*{name}"):
        Sandbox.create(**request_, **options)


def test_a_pause_without_memory_keeps_the_files_and_no_process(options):
    with Sandbox.create(**options) as sandbox:
        sandbox.files.write("note", "kept")
        sandbox.commands.run("sleep 1000", background=True)
        sandbox.pause(keep_memory=False)
        sandbox.connect()
        assert (sandbox.files.read("note"), sandbox.commands.list()) == ("kept", [])


def test_the_asynchronous_client_runs_commands_side_by_side_and_streams_a_watch(sandbox, options):
    async def story():
        same = await e2b.AsyncSandbox.connect(sandbox.sandbox_id, **options)
        results = await asyncio.gather(*(same.commands.run(f"echo {n}", timeout=TIMEOUT) for n in range(3)))
        assert [result.stdout for result in results] == ["0\n", "1\n", "2\n"]

        await same.files.make_dir("streamed")
        events = asyncio.Queue()
        watch = await same.files.watch_dir("streamed", events.put_nowait, timeout=TIMEOUT)
        await same.files.write("streamed/note", "text")
        while (await events.get()).name != "note":
            pass
        await watch.stop()
        assert await same.files.read("streamed/note") == "text"

    asyncio.run(asyncio.wait_for(story(), TIMEOUT))
