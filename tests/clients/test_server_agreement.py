"""Where programs that were written for E2B rely on how it behaves."""

import asyncio
import ssl

import e2b
import httpx
import pytest

from harness import TIMEOUT, Server, eventually
from served import SMALL, create, refusal, run

STREAM = {"Content-Type": "application/connect+json"}


@pytest.fixture(scope="module")
def server():
    with Server(SMALL, "--on-shutdown", "remove") as server:
        yield server


@pytest.fixture(scope="module")
def sandbox(server):
    return create(server, timeout=3600, envs={"PATH": "/opt/mine:/usr/bin:/bin", "COLOR": "blue"})


def test_the_sandboxs_variables_reach_a_login_shell_and_the_guests_own_port(sandbox):
    assert run(sandbox, "echo $PATH ${THAWBOX_PATH-}").startswith("/opt/mine:/usr/bin:/bin:")
    assert '"COLOR":"blue"' in run(sandbox, "curl -fsS localhost:49983/envs")


def test_a_connection_with_a_shorter_timeout_leaves_the_end_exactly_as_it_was(sandbox):
    assert len({sandbox.connect(timeout=10).get_info().end_at for _ in range(30)}) == 1


def test_a_timeout_spares_what_the_command_has_started(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1001 & echo $! >child; wait", timeout=10)
    eventually("the shell is killed", lambda: not sandbox.commands.list())
    assert run(sandbox, "kill $(cat child) && env | grep -c THAWBOX; true") == "0\n"


@pytest.mark.parametrize("command, cause", [
    ("curl -s https://pypi.invalid", "network rules blocked pypi.invalid"),
    ("python3 -c 'bytearray(1 << 28).replace(b\"\\0\", b\"1\")'", "ran out of memory"),
])
def test_a_command_that_fails_says_why(sandbox, command, cause):
    with pytest.raises(e2b.CommandExitException, match=cause):
        run(sandbox, command)


def test_a_page_can_read_a_file_with_its_type_and_length(sandbox):
    sandbox.files.write("page.html", "<p>six")
    answer = httpx.get(sandbox.download_url("page.html"), headers={"Origin": "https://app.test"})
    wanted = {
        "access-control-allow-origin": "*",
        "content-length": "6",
        "content-security-policy": "sandbox",
        "content-type": "text/html",
    }
    assert {name: answer.headers[name] for name in wanted} == wanted
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-access-token"}
    answer = httpx.options(sandbox.upload_url("new"), headers=asked)
    assert (answer.status_code, answer.headers["access-control-allow-headers"]) == (204, "x-access-token")
    assert sandbox.files.read("/proc/self/status").startswith("Name:")


def test_older_routes_answer_and_a_repeated_fork_makes_no_second_copy(server, sandbox):
    own = f"/sandboxes/{sandbox.sandbox_id}"
    assert server.request("POST", f"{own}/refreshes", json={}).status_code == 204
    assert server.request("GET", f"{own}/logs").json()["logEntries"][0]["message"] == "create"
    latest = server.request("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},absent").json()
    assert list(latest["sandboxes"]) == [sandbox.sandbox_id]
    for route in ["fork", "snapshots"]:
        key = {"Idempotency-Key": route}
        first, again = (server.request("POST", f"{own}/{route}", key, json={}).json() for _ in range(2))
        assert first == again
    other = server.request("POST", f"{own}/fork", {"Idempotency-Key": "fork"}, json={"count": 2})
    assert refusal(other)[0] == 409
    assert len(server.request("GET", "/v2/sandboxes").json()) == 2


def test_a_generated_certificate_lasts_and_one_connection_carries_many_streams(home):
    async def converse(server, trust):
        def send(method, host, path, **more):
            headers = {"Host": f"{host}.{domain}", "X-API-Key": server.key, **more.pop("headers", {})}
            extensions = {"sni_hostname": f"{host}.thawbox.localhost"}
            request = client.build_request(method, path, headers=headers, extensions=extensions, **more)
            return client.send(request, stream=headers.get("Content-Type") == STREAM["Content-Type"])

        domain = server.wait_for("certificate")["domain"]
        settings = {"http2": True, "verify": trust, "limits": httpx.Limits(max_connections=1)}
        async with httpx.AsyncClient(base_url=server.url, timeout=TIMEOUT, **settings) as client:
            made = (await send("POST", "api", "/sandboxes", json={"templateID": "base"})).json()
            assert made["domain"] == domain
            watch = b'{"path": "/tmp"}'
            options = {
                "headers": {"X-Access-Token": made["envdAccessToken"], **STREAM},
                "content": bytes(1) + len(watch).to_bytes(4, "big") + watch,
            }
            inside = f"49983-{made['sandboxID']}"
            route = "/filesystem.Filesystem/WatchDir"
            streams = [await send("POST", inside, route, **options) for _ in range(50)]
            assert {(each.http_version, each.status_code) for each in streams} == {("HTTP/2", 200)}
            assert (await send("DELETE", "api", f"/sandboxes/{made['sandboxID']}")).status_code == 204

    with Server(SMALL, "--generate-certificate", home=home) as first:
        trust = ssl.create_default_context(cafile=first.wait_for("certificate")["bundle"])
    with Server(SMALL, "--generate-certificate", home=home) as second:
        asyncio.run(converse(second, trust))
