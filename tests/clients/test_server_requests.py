"""What the server refuses: settings that it cannot run with, and requests that are not right."""

import gzip
import json
import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openapi_spec_validator
import pytest

import loopback
from harness import ACCEL, TIMEOUT, PROGRAM, Server, eventually, new_key
from served import SMALL, refusal


@pytest.fixture(scope="module")
def server():
    with Server(SMALL, "--on-shutdown", "remove") as server:
        yield server


@pytest.fixture(scope="module")
def inside(server):
    """The headers of a request into a sandbox."""
    made = server.request("POST", "/sandboxes", json={"templateID": "base"}).json()
    return {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}


def exchange(server, data):
    """Sends bytes, and returns all that comes back until the server closes the connection."""
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=TIMEOUT) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize(
    "config, key, cause",
    [
        ("", "", "needs a key"),
        ("", "short", "at least 16"),
        ("\n\nserve: { pols: {} }", new_key(), "line 3"),
        ("serve: { max_request_memory: 512 }", new_key(), "max_request_memory"),
        (f"env: {{ LARGE: {'x' * (128 << 10)} }}", new_key(), '"LARGE" cannot be set'),
        ("name: one", new_key(), "`name` cannot be set"),
        ("serve: { pools: { 'a b': 1 } }", new_key(), 'no pool of "a b"'),
        ("serve: { tls: { certificate: a.pem, key: b.pem } }", new_key(), "a.pem"),
        ("serve: { tenants: { Red: {} } }", new_key(), "a-z"),
        ("serve: { tenants: { red: { sandbox: { jail: 'off' } } } }", new_key(), "jail"),
        ("secrets: [{ env: UNSET_IN_THIS_TEST, hosts: a.test }]", new_key(), "UNSET_IN_THIS_TEST"),
        ("s3: { bucket: agents }", new_key(), "role_arn"),
        (
            "volumes: [{ source: out, target: /out }]\nserve: { keys: keys }",
            new_key(),
            "all tenants would write",
        ),
    ],
    ids=range(13),
)
def test_it_does_not_start_with_settings_that_cannot_work(tmp_path, config, key, cause):
    (tmp_path / "out").mkdir()
    (tmp_path / "keys").write_text(f"red {new_key()}")
    (tmp_path / "serve.yaml").write_text(config)
    variables = {**os.environ, "THAWBOX_HOME": str(tmp_path / "home"), "THAWBOX_API_KEY": key}
    command = [PROGRAM, "serve", "--listen", "0", "--accel", ACCEL, "--config", tmp_path / "serve.yaml"]
    outcome = subprocess.run(command, env=variables, capture_output=True, timeout=TIMEOUT)
    assert outcome.returncode == 125 and cause in json.loads(outcome.stderr)["error"]


def test_it_never_falls_back_to_emulation_and_a_home_has_one_server(server):
    second = server.cli("serve", "--listen", "0", check=False)
    cause = "another server" if ACCEL == "kvm" else "--accel emulated"
    assert second.returncode == 125 and cause in second.stderr
    assert "another server" in server.cli("serve", "--listen", "0", "--accel", ACCEL, check=False).stderr


def test_only_the_probes_and_the_description_need_no_key(server):
    server.wait_until_ready()
    description = httpx.get(f"{server.url}/openapi.json").json()
    openapi_spec_validator.validate(description)
    for path, methods in description["paths"].items():
        for method, operation in ((name, value) for name, value in methods.items() if name != "parameters"):
            url = path.replace("{key}", "absent")
            status = httpx.request(method, server.url + url).status_code
            assert status == (200 if operation.get("security") == [] else 401), (method, path)
            status = server.request(method, url, json={"template": "absent"}).status_code
            assert str(status) in operation["responses"], (method, path)
    for headers in [{"X-API-Key": new_key()}, {"X-API-Key": server.key[:-1]}, {"Authorization": "Bearer x"}]:
        assert refusal(httpx.get(f"{server.url}/v2/sandboxes", headers=headers))[0] == 401
    assert httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.key}"}).is_success
    assert server.key not in server.log_text


@pytest.mark.parametrize(
    "fields, status, cause",
    [
        ({"templateID": "absent"}, 404, '"absent" was not found'),
        ({"templateID": "/etc"}, 404, "was not found"),
        ({"templateID": "../snapshots/x"}, 404, "was not found"),
        ({"templateID": "s3://bucket/name"}, 404, "was not found"),
        ({"timeout": "soon"}, 400, "timeout"),
        ({"timeout": -1}, 400, "timeout"),
        ({"timeout": 2**63}, 400, "at most 86400"),
        ({"timeout": 0}, 400, "timeout of 0"),
        ({"envVars": {"A=B": "c"}}, 400, "A=B"),
        ({"envVars": {"LARGE": "x" * (128 << 10)}}, 400, "LARGE"),
        ({"metadata": dict.fromkeys(map(str, range(2049)), "")}, 400, "metadata"),
        ({"volumeMounts": [{"name": "/etc", "path": "/host"}]}, 404, 'volume "/etc" was not found'),
        ({"volumes": [{"source": "/etc", "target": "/host"}]}, 400, "`volumes`"),
        ({"network": {"rules": {"a.test": [{"transfrom": {}}]}}}, 400, "transfrom"),
        ({"network": {"denyOut": ["not a rule"]}}, 400, "not a rule"),
        ({"network": {"allowOut": ["a.test"]}}, 403, "a.test"),
        ({"metadata": {"thawbox.mounts": "/etc"}}, 403, "/etc"),
        ({"metadata": {"thawbox.mount": ""}}, 400, "thawbox.mount"),
        ({"pausedRetentionSeconds": 0}, 400, "pausedRetentionSeconds"),
        ({"cpuCount": 2}, 403, "at most 1 vCPUs"),
        ({"memoryMB": 128}, 403, "64"),
    ],
)
def test_a_sandbox_that_cannot_be_had_is_refused_with_the_cause(server, fields, status, cause):
    code, message = refusal(server.request("POST", "/v2/sandboxes", json={"templateID": "base", **fields}))
    assert code == status and cause in message


def test_what_is_malformed_or_too_large_is_refused(server):
    for content in [b"{", b"[]", b"\xff", b'{"templateID": "base"} {}', b'{"a":' * 10_000]:
        assert refusal(server.request("POST", "/sandboxes", content=content))[0] == 400
    for content in [b" " * (4 << 20), iter([b" " * (1 << 20)] * 4)]:
        assert refusal(server.request("POST", "/sandboxes", content=content))[0] == 413
    assert exchange(server, b"\x16\x03\x01 nonsense\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert exchange(server, b"GET / HTTP/1.1\r\nA: " + b"a" * (1 << 20)).startswith(b"HTTP/1.1 431")
    status, message = refusal(server.request("GET", "/teams"))
    assert status == 501 and "GET /teams" in message
    assert "`colour`" in refusal(server.request("PUT", "/v1/sessions/a", json={"colour": 1}))[1]
    assert '"colour"' in refusal(server.request("GET", "/v2/sandboxes?colour=1"))[1]


def test_a_slow_client_is_dropped_and_holds_up_nobody(server):
    head = f"POST /sandboxes HTTP/1.1\r\nX-API-Key: {server.key}\r\nContent-Length: 99\r\n".encode()
    starts = [b"", head, head + b"\r\n{", b"GET /healthz HTTP/1.1\r\n\r\n"]
    with ThreadPoolExecutor(len(starts)) as clients:
        answers = clients.map(lambda data: exchange(server, data)[:12], starts)
        assert server.request("GET", "/v2/sandboxes").is_success
        assert list(answers) == [b"", b"", b"HTTP/1.1 408", b"HTTP/1.1 200"]


def test_an_upload_that_fails_leaves_the_file_as_it_was(server, inside):
    def upload(content, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return server.request("POST", "/files?path=kept", {**inside, **headers}, content=content)

    assert upload(b"before").json()[0]["path"] == "/home/user/kept"
    form, part = (
        "multipart/form-data; boundary=x",
        b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n',
    )
    assert refusal(upload(gzip.compress(b"after" * 1000)[:-9], Content_Encoding="gzip"))[0] == 400
    assert refusal(upload(b"after", Content_Encoding="br"))[0] == 415
    assert refusal(upload(part + b"after", Content_Type=form))[0] == 400
    assert "no boundary" in refusal(upload(b"a" * (20 << 20), Content_Type=form))[1]
    assert server.request("GET", "/files?path=kept", inside).text == "before"


def test_an_upload_that_stalls_and_fails_does_not_take_its_retry_with_it(server, inside):
    def transfers():
        return server.cli("audit", "--json", inside["E2b-Sandbox-Id"]).stdout.count('"transferred"')

    fields = "".join(f"{name}: {value}\r\n" for name, value in {**inside, "Content-Length": 1 << 20}.items())
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as stalled:
        stalled.sendall(f"POST /files?path=twice HTTP/1.1\r\n{fields}\r\n".encode() + b"a" * (1 << 19))
        stat = "/filesystem.Filesystem/Stat"
        eventually(
            "the file exists", lambda: server.request("POST", stat, inside, json={"path": "twice"}).is_success
        )
        assert server.request("POST", "/files?path=twice", inside, content=b"good").is_success
        before = transfers()
    eventually("the first upload has ended", lambda: transfers() > before)
    assert server.request("GET", "/files?path=twice", inside).text == "good"


def test_a_request_into_a_sandbox_needs_its_token_and_the_json_codec(server, inside):
    for path in ["/health", "/files?path=kept", "/files?path=kept&signature=v1_x", "/process.Process/List"]:
        assert refusal(server.request("GET", path, {**inside, "X-Access-Token": "0" * 48}))[0] == 401
    binary = server.request("POST", "/process.Process/List", {**inside, "Content-Type": "application/proto"})
    assert binary.status_code == 415 and "binary" in binary.json()["message"]

    def call(method, *messages, length=None):
        bodies = [json.dumps(message).encode() for message in messages]
        content = b"".join(struct.pack(">BI", 0, length or len(body)) + body for body in bodies)
        headers = {**inside, "Content-Type": "application/connect+json"}
        with httpx.stream(
            "POST",
            f"{server.url}/process.Process/{method}",
            headers=headers,
            content=content,
            timeout=TIMEOUT,
        ) as answer:
            unread = b""
            for chunk in answer.iter_bytes():
                unread += chunk
                while len(unread) >= 5 and len(unread) >= (end := 5 + int.from_bytes(unread[1:5], "big")):
                    yield json.loads(unread[5:end])
                    unread = unread[end:]

    for length in [1 << 30, 99]:
        assert [end["error"]["code"] for end in call("Start", {}, length=length)] == ["invalid_argument"]

    started = call("Start", {"process": {"cmd": "head", "args": ["-c", "2"]}, "tag": "reader"})
    assert next(started)["event"]["start"]["pid"] > 1
    inputs = [{"data": {"input": {"stdin": text}}} for text in ["YQ==", "Yg=="]]
    assert list(call("StreamInput", {"start": {"process": {"tag": "reader"}}}, *inputs)) == [{}, {}]
    *_, end, trailer = started
    assert (end["event"]["end"]["exitCode"], trailer) == (0, {})


def test_it_speaks_tls_and_takes_a_new_certificate_on_sighup(tmp_path):
    def answer(root):
        trusting = ssl.create_default_context(cadata=root)
        return httpx.get(f"{url}/v2/sandboxes", headers={"X-API-Key": server.key}, verify=trusting).json()

    old = loopback.certify("localhost", tmp_path)[1].read_text()
    tls = {"certificate": tmp_path / "server.pem", "key": tmp_path / "server.key"}
    with Server({**SMALL, "serve": {"tls": tls}}) as server:
        url = server.url.replace("127.0.0.1", "localhost")
        assert b"HTTP" not in exchange(server, b"GET /healthz HTTP/1.1\r\n\r\n")
        _, new = loopback.certify("localhost", tmp_path)
        assert answer(old) == []
        os.kill(server.pid, signal.SIGHUP)
        server.wait_for("reloaded")
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            answer(old)

        program = "import e2b\nwith e2b.Sandbox.create() as box: print(box.commands.run('echo safe').stdout)"
        variables = {**os.environ, **server.client_variables, "SSL_CERT_FILE": new}
        variables |= {"E2B_API_URL": url, "E2B_SANDBOX_URL": url}
        server.wait_for("ready")
        printed = subprocess.check_output([sys.executable, "-c", program], env=variables, timeout=TIMEOUT)
        assert printed.strip() == b"safe"
