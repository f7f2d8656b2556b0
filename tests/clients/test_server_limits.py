"""The server is bounded: past a limit it refuses, and other tenants go on."""

import http.client
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from select import select
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import InvalidArgumentException, RateLimitException, Sandbox

from harness import ACCEL, TIMEOUT, PROGRAM, Server, eventually, new_key, scratch_home
from served import SMALL, create, figure, options, refusal, run

RED, BLUE, SLOW = new_key(), new_key(), new_key()
ANONYMOUS, CONNECTIONS = 50, 120
HOSTILE = "\x1b[2J\x7f\x9b\u2028\u202e\u2066"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"red {RED}\nblue {BLUE}\nslow {SLOW}\n")
    serve = {
        "keys": keys,
        "on_shutdown": "remove",
        "max_request_memory": "128MiB",
        "max_connections": CONNECTIONS,
        "max_anonymous_connections": ANONYMOUS,
        "ceiling": {"snapshots": 1},
        "tenants": {"slow": {"ceiling": {"requests_per_second": 1}}},
    }
    with Server({**SMALL, "serve": serve}) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def red(server):
    return create(server, key=RED, metadata={"note": HOSTILE})


@pytest.fixture(scope="module")
def blue(server):
    return create(server, key=BLUE)


def inside(sandbox):
    """The headers of a call into a sandbox."""
    token = sandbox.connection_config.sandbox_headers["X-Access-Token"]
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token, "Content-Type": "application/json"}


def connect(url):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT))


def get(connection, path, key=None):
    """The status of a request on a connection that stays open."""
    connection.request("GET", path, headers={"X-API-Key": key} if key else {})
    with connection.getresponse() as answer:
        answer.read()
        return answer.status


def together(count, call):
    with ThreadPoolExecutor(count) as clients:
        return list(clients.map(call, range(count)))


def test_input_that_nobody_reads_takes_only_its_tenants_share_of_memory(server, red, blue):
    def held():
        return figure(server, 'request_memory_bytes{caller="tenant"}')

    at_rest = held()
    sleeper = red.commands.run("sleep 1000", background=True, stdin=True, timeout=0)
    body = json.dumps({"process": {"pid": sleeper.pid}, "input": {"stdin": "A" * 8_000_000}})
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server.url)) for _ in range(6)]
        for connection in connections:
            connection.request("POST", "/process.Process/SendInput", body, inside(red))
        refused = [connection.sock for connection in connections[2:]]
        eventually("the surplus is refused", lambda: len(select(refused, [], [], 0)[0]) == len(refused))
        assert [connection.getresponse().status for connection in connections[2:]] == [429] * 4
        assert 60 << 20 < held() - at_rest <= 64 << 20
        with pytest.raises(RateLimitException, match="your requests hold as much of the server's memory"):
            sleeper.send_stdin("x" * (1 << 20))
        counter = blue.commands.run("wc -c", background=True, stdin=True, timeout=0)
        counter.send_stdin("x" * (1 << 20), request_timeout=TIMEOUT)
        blue.commands.close_stdin(counter.pid)
        assert counter.wait().stdout == f"{1 << 20}\n"
        assert sleeper.kill()
    eventually("the memory is given back", lambda: held() == at_rest)
    assert figure(server, 'refusals_total{limit="memory"}') == 5


def test_a_rate_is_one_tenants_and_visitors_without_a_token_do_not_use_it_up(server):
    def visit(_):
        return httpx.get(server.url, headers={"Host": sandbox.get_host(81)}, timeout=TIMEOUT).status_code

    sandbox = create(server, key=SLOW)
    eventually("visitors are refused", lambda: 429 in together(10, visit))
    assert sandbox.kill(retries=0)
    with pytest.raises(RateLimitException, match="at most 1 requests a second"):
        eventually("it is refused", lambda: Sandbox.list(**options(server, SLOW), retries=0).next_items())
    with connect(server.url) as connection:
        assert {get(connection, "/v2/sandboxes", BLUE) for _ in range(20)} == {200}
    assert figure(server, 'refusals_total{limit="rate"}') >= 2


def test_connections_without_a_key_make_room_for_those_with_one(server):
    def flood():
        for _ in range(ANONYMOUS):
            stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
        return figure(server, 'refusals_total{limit="anonymous_connections"}') > ANONYMOUS

    with connect(server.url) as kept, ExitStack() as stack:
        assert get(kept, "/v2/sandboxes", BLUE) == 200
        eventually("connections are evicted", flood)
        assert figure(server, 'connections{caller="anonymous"}') <= ANONYMOUS
        assert get(kept, "/v2/sandboxes", BLUE) == 200 and httpx.get(f"{server.url}/healthz").is_success


def test_a_tenant_cannot_take_all_connections(server):
    with ExitStack() as stack:
        connections = (stack.enter_context(connect(server.url)) for _ in range(CONNECTIONS // 2 + 1))
        statuses = [get(connection, "/v2/sandboxes", RED) for connection in connections]
        assert (statuses[0], statuses[-1]) == (200, 429)
        assert server.request("GET", "/v2/sandboxes", {"X-API-Key": BLUE}).is_success
    assert figure(server, 'refusals_total{limit="connections"}') == statuses.count(429)
    eventually("it has room again", lambda: figure(server, 'connections{caller="tenant"}') < 20)


def test_requests_that_race_do_not_pass_a_ceiling_together(server, red):
    def save(number):
        path = f"/sandboxes/{[red, other][number].sandbox_id}/snapshots"
        return server.request("POST", path, {"X-API-Key": RED}, json={"name": f"save-{number}"}).status_code

    def watch(_):
        path = "/filesystem.Filesystem/CreateWatcher"
        return server.request("POST", path, inside(other), json={"path": "/tmp"}).status_code

    with create(server, key=RED) as other:
        assert sorted(together(2, save)) == [201, 403]
        assert len(server.request("GET", "/snapshots", {"X-API-Key": RED}).json()) == 1
        assert sorted(together(36, watch)) == [200] * 32 + [429] * 4


def test_a_value_that_linux_cannot_take_is_refused_by_its_name(server, red):
    longest = "x" * ((128 << 10) - len("FITS=") - 1)
    assert run(red, "echo ${#FITS}", envs={"FITS": longest}) == f"{len(longest)}\n"
    for more, cause in [
        ({"envs": {"LARGE": longest}}, '"LARGE" cannot be set'),
        ({"envs": {"A": "\0"}}, '"A" cannot be set'),
        ({"cwd": "a\0"}, "the working folder"),
    ]:
        with pytest.raises(InvalidArgumentException, match=cause):
            run(red, "true", **more)
    with pytest.raises(InvalidArgumentException, match="the path .* has 100000 bytes"):
        red.files.make_dir("x" * 100_000)
    for port in [0, 65536]:
        assert refusal(server.request("GET", "/", {"Host": red.get_host(port)}))[0] == 400


def test_a_command_that_is_too_large_only_with_its_sandboxs_variables_is_refused(server):
    def variables(prefix, count):
        return {f"{prefix}{number}": "x" * 100_000 for number in range(count)}

    with create(server, key=BLUE, envs=variables("SHARED", 2)) as sandbox:
        with pytest.raises(InvalidArgumentException, match="arguments and variables take"):
            run(sandbox, "true", envs=variables("OWN", 19))
        assert run(sandbox, "echo ${#SHARED1} ${#OWN17}", envs=variables("OWN", 18)) == "100000 100000\n"


def test_json_escapes_control_and_bidirectional_characters(server, red):
    name = red.sandbox_id
    red.files.make_dir(f"marks/{HOSTILE}")
    sleeper = server.cli("exec", "-d", name, "--", "sh", "-c", "sleep 1000", HOSTILE).stdout.strip()
    missing = json.dumps({"process": {"cmd": "true", HOSTILE: 1}}).encode()
    streaming = {**inside(red), "Content-Type": "application/connect+json"}
    message = b"\0" + len(missing).to_bytes(4, "big") + missing
    texts = [
        server.request("GET", f"/sandboxes/{name}", {"X-API-Key": RED}).text,
        server.request("GET", f"/v2/sandboxes/{name}/logs", {"X-API-Key": RED}).text,
        server.request("POST", "/sandboxes", json={"templateID": "base", HOSTILE: 1}).text,
        server.request("POST", "/filesystem.Filesystem/ListDir", inside(red), json={"path": "marks"}).text,
        server.request("POST", "/process.Process/List", inside(red)).text,
        server.request("POST", "/process.Process/Start", streaming, content=message).content[5:].decode(),
        server.cli("ps", "--json", name).stdout,
    ]
    server.cli("kill", name, sleeper)
    for text in texts:
        assert text.replace("\n", "").isprintable() and json.dumps(HOSTILE)[1:-1] in text, text
        json.loads(text)


def test_a_reader_of_the_log_that_stalls_holds_up_nobody_and_hears_what_it_has_missed():
    requests, path = 2000, "/" + "x" * 250
    with scratch_home() as home:
        variables = {**os.environ, "THAWBOX_HOME": home, "THAWBOX_API_KEY": RED}
        command = [PROGRAM, "serve", "--listen", "0", "--accel", ACCEL, "--memory", "64m", "--disk", "128m"]
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as process:
            try:
                lines = map(json.loads, process.stderr)
                url = next(line["url"] for line in lines if line["event"] == "listening")
                with connect(url) as connection:
                    assert {get(connection, path) for _ in range(requests)} == {401}
                    assert get(connection, "/healthz") == 200
                process.terminate()
                lines = list(lines)
            finally:
                process.kill()
    dropped = sum(line["count"] for line in lines if line["event"] == "lines_dropped")
    assert sum(line["event"] == "request" for line in lines) + dropped == requests
    assert "stopped" in [line["event"] for line in lines]


def test_a_sandbox_from_before_the_limits_resumes_whole_but_cannot_be_forked_past_them():
    with scratch_home() as home:
        with Server(home=home) as first:
            sandbox = create(first, timeout=3600)
            sandbox.files.write("note", "kept")
            sandbox.pause()
        path = f"{home}/sandboxes/{sandbox.sandbox_id}/served.json"
        with open(path) as file:
            record = json.load(file)
        record["wish"]["env"] = {"HUGE": "x" * 200_000, "SMALL": "set"}
        with open(path, "w") as file:
            json.dump(record, file)

        variables = {"THAWBOX_API_KEY": first.key}
        with Server(SMALL, "--on-shutdown", "remove", env=variables, home=home) as second:
            own = f"/sandboxes/{sandbox.sandbox_id}"
            assert second.request("POST", f"{own}/connect", json={"timeout": 0}).status_code == 201
            resumed = Sandbox.connect(sandbox.sandbox_id, **options(second))
            assert run(resumed, "cat note; echo $SMALL") == "keptset\n"
            assert "HUGE" in second.wait_for("variable_dropped")["error"]
            assert refusal(second.request("POST", f"{own}/fork"))[0] == 403
