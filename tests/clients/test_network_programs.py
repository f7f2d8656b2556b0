"""HTTP/2, gRPC, ssh and git from a guest, against real servers on loopback."""

import asyncio
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import grpc
import pytest

import loopback
from command_line import command_line
from harness import TIMEOUT, eventually

TOKEN = "s3cr3t-of-the-operator"

# It answers with what it has been sent, and with 40 KB of headers.
ECHO_SERVER = """
const read = require('fs').readFileSync
const options = { key: read('server.key'), cert: read('server.pem'), allowHTTP1: true }
const server = require('http2').createSecureServer(options, async (request, response) => {
  let bytes = 0
  for await (const chunk of request) bytes += chunk.length
  response.setHeader('padding', '~'.repeat(40000))
  const { httpVersion, url, headers: { authorization, padding = '' } } = request
  response.end(JSON.stringify([httpVersion, url, authorization, padding.length, bytes]) + '\\n')
})
server.listen(0, '127.0.0.1', () => console.log(String(server.address().port)))
"""


@pytest.fixture(scope="module")
def thawbox():
    with command_line() as thawbox:
        thawbox.variables["TOKEN"] = TOKEN
        loopback.certify("api.test", thawbox.folder)
        yield thawbox


def create(thawbox, *rules):
    """Returns the id of a new sandbox, and a function that runs a script in it."""
    sandbox = thawbox("create", "--add-host", "api.test:127.0.0.1", "--root-ca", "root.pem", *rules)
    return sandbox, lambda script: thawbox("exec", sandbox, "--", "bash", "-ec", script)


def requests_of(thawbox, sandbox):
    records = map(json.loads, thawbox("audit", "--json", sandbox).splitlines())
    return [record for record in records if record["event"] == "request"]


def test_a_secret_goes_over_http2_and_no_other_host_can_be_named(thawbox):
    options = {"cwd": thawbox.folder, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", "--eval", ECHO_SERVER], **options) as server:
        try:
            port = int(server.stdout.readline())
            sandbox, run = create(thawbox, "--secret", f"TOKEN@api.test:{port}")
            curl, url = 'curl -sSg -H "Authorization: Bearer $TOKEN"', f"https://api.test:{port}"
            padding = '-H "padding: $(printf ~%.0s {1..30000})"'
            answers = run(f"""
                head -c 3M /dev/urandom >body
                {curl} {padding} --parallel --data-binary @body '{url}/a?"<b>' '{url}/a?"<b>' 2>/dev/null
                {curl} --http1.1 {url}/old
                {curl} -X TRACE {url}/trace
                {curl} -H 'Host: other.test' {url}/other || echo '"refused"'
            """)
        finally:
            server.kill()
    assert [json.loads(line) for line in answers.splitlines()] == [
        *[["2.0", '/a?"<b>', f"Bearer {TOKEN}", 30000, 3 << 20]] * 2,
        ["1.1", "/old", f"Bearer {TOKEN}", 0, 0],
        ["2.0", "/trace", "Bearer thawbox-secret-TOKEN-placeholder", 0, 0],
        "refused",
    ]
    eventually("all are logged", lambda: len(requests_of(thawbox, sandbox)) == 5)
    logged = {request["path"]: request for request in requests_of(thawbox, sandbox)}
    assert (logged["/a"]["method"], logged["/a"]["status"], logged["/a"]["sent"]) == ("POST", 200, 3 << 20)
    assert not logged["/other"]["allowed"] and "other.test" in logged["/other"]["reason"]


def test_a_grpc_call_streams_its_messages_and_ends_with_its_trailers(thawbox):
    def shout(messages, context):
        context.set_trailing_metadata([("caller", dict(context.invocation_metadata())["token"][::-1])])
        return (message.upper() for message in messages)

    methods = {"Shout": grpc.stream_stream_rpc_method_handler(shout)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Echo", methods)])
    pair = [(thawbox.folder / name).read_bytes() for name in ["server.key", "server.pem"]]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        _, run = create(thawbox, "--secret", f"TOKEN@api.test:{port}")
        answer = run(rf"""
            printf '\0\0\0\0\3one\0\0\0\0\3two' | curl -sS --data-binary @- -D head -H "token: $TOKEN" \
                -H 'content-type: application/grpc' -H 'te: trailers' https://api.test:{port}/Echo/Shout
            grep -E '^(grpc-status|caller)' head | tr -d '\r'
        """)
    finally:
        server.stop(None)
    assert answer == f"\0\0\0\0\3ONE\0\0\0\0\3TWOgrpc-status: 0\ncaller: {TOKEN[::-1]}"


def test_ssh_runs_a_command_and_git_pushes_and_clones_through_it(thawbox):
    async def handle(session):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        variables = {"PATH": os.environ["PATH"]}
        child = await asyncio.create_subprocess_shell(
            session.command, cwd=thawbox.folder, env=variables, **pipes
        )
        await session.redirect(stdin=child.stdin)
        while data := await child.stdout.read(65536):
            session.stdout.write(data)
        session.exit(await child.wait())

    def use(port):
        _, run = create(thawbox, "--allow", f"api.test:{port}")
        return run(f"""
            mkdir -m 700 .ssh; (umask 77; echo '{key.export_private_key().decode()}' >.ssh/id_ed25519)
            ssh-keyscan -p {port} -t ed25519 api.test >.ssh/known_hosts
            ssh -p {port} api.test git init -q --bare -b main repo.git
            git init -q -b main work; git -C work commit -q --allow-empty -m pushed
            git -C work push -q ssh://api.test:{port}{thawbox.folder}/repo.git main
            git clone -q ssh://api.test:{port}{thawbox.folder}/repo.git copy; git -C copy log --format=%s
        """)

    async def converse():
        allowed = asyncssh.import_authorized_keys(key.export_public_key().decode())
        options = {"server_host_keys": [key], "authorized_client_keys": allowed, "encoding": None}
        async with asyncssh.listen("127.0.0.1", 0, process_factory=handle, **options) as server:
            return await asyncio.wait_for(asyncio.to_thread(use, server.get_port()), TIMEOUT)

    key = asyncssh.generate_private_key("ssh-ed25519")
    assert asyncio.run(converse()) == "pushed"
