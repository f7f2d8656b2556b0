"""The templates `docker`, `browser` and `desktop`. Each has one short test, and slow ones."""

import asyncio
import os
import socket
import struct
from types import SimpleNamespace

import e2b_desktop
import httpx
import pytest
import websockets.sync.client
from e2b import Sandbox
from mcp import Client, StdioServerParameters
from playwright.sync_api import sync_playwright

import loopback
from harness import PROGRAM, TIMEOUT, Server, eventually
from served import run

TOKEN = "s3cr3t-of-the-operator"

# An image that is only the links into /usr, which each container then mounts.
IMPORT = "tar -cC / bin lib lib64 | docker import - links >/dev/null"
USR = "-v /usr:/usr:ro"

COMPOSE = """
services:
  web:
    build: .
    command: python3 -m http.server -d /site 80
    ports: ["8080:80"]
    volumes: ["/usr:/usr:ro"]
  client:
    image: links
    command: sleep infinity
    volumes: ["/usr:/usr:ro"]
"""

PAGE = """<title>form</title><form action="/next.html"><input name="q" value="old"></form>
<a href="data:,downloaded" download="a.txt">get</a>"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Over TLS, it answers with the Authorization that it has been sent."""
    tls, root = loopback.certify("api.test", tmp_path_factory.mktemp("site"))
    with (
        loopback.serve(lambda _, headers, body: headers["Authorization"], tls) as port,
        loopback.serve(lambda *_: "plain") as plain,
    ):
        yield SimpleNamespace(port=port, plain=plain, root=root)


@pytest.fixture(scope="module")
def server(site):
    network = {
        "hosts": {"api.test": "127.0.0.1", "other.test": "127.0.0.1"},
        "egress": {"allow": [f"api.test:{site.plain}"]},
        "roots": [site.root],
    }
    config = {"network": network, "secrets": [f"TOKEN@api.test:{site.port}"]}
    with Server(config, env={"TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture
def options(server):
    """The first sandbox waits for its template to be built."""
    return {**server.sdk, "request_timeout": 900, "timeout": 3600}


@pytest.fixture
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium


def open_page(chromium, server, sandbox):
    """The browser's first page, through a forwarded port."""
    address = server.cli("port", sandbox.sandbox_id, "0:9222").stdout.rpartition(":")[0]
    page = chromium.connect_over_cdp(f"http://{address}", timeout=TIMEOUT * 1000).contexts[0].pages[0]
    page.set_default_timeout(TIMEOUT * 1000)
    return page


def size_of(png):
    assert png.startswith(b"\x89PNG")
    return struct.unpack(">II", png[16:24])


def test_a_container_reaches_an_allowed_name_and_no_other(options, site):
    with Sandbox.create("docker", **options) as sandbox:
        fetch = f"curl -s api.test:{site.plain}; curl -sf other.test:{site.plain} || echo refused"
        assert run(sandbox, f"{IMPORT}; docker run {USR} links sh -c '{fetch}'") == '"plain"refused\n'


@pytest.mark.slow
def test_compose_builds_links_and_publishes_containers_that_survive_a_pause_and_a_fork(options):
    def check(sandbox):
        fetch = "curl -s localhost:8080; docker compose exec -T client curl -s web"
        assert run(sandbox, f"{fetch}; {started}") == "built\n" * 2 + since

    with Sandbox.create("docker", **options) as sandbox:
        sandbox.files.write("compose.yaml", COMPOSE)
        sandbox.files.write("Dockerfile", "FROM sh\nWORKDIR /site\nRUN echo built >index.html\n")
        shell = "bin lib lib64 usr/bin/{sh,dash} usr/lib64 usr/lib/*/{libc.so.6,ld-linux*}"
        run(sandbox, f"{IMPORT} && (cd /; tar -c {shell}) | docker import - sh && docker compose up -d")
        run(sandbox, "until curl -sf localhost:8080; do sleep 1; done")
        assert run(sandbox, "docker info --format {{.Driver}}") == "overlay2\n"
        started = "docker inspect --format {{.State.StartedAt}} user-web-1"
        since = run(sandbox, started)
        sandbox.pause()
        check(sandbox.connect(timeout=3600))
        [fork] = sandbox.fork()
        with fork:
            check(fork)


def test_playwright_opens_an_inspected_host_in_the_running_browser(options, server, site, chromium):
    with Sandbox.create("browser", **options) as sandbox:
        page = open_page(chromium, server, sandbox)
        page.set_extra_http_headers({"Authorization": run(sandbox, "printenv TOKEN").strip()})
        assert page.goto(f"https://api.test:{site.port}/").json() == TOKEN
        assert size_of(page.screenshot())[0] == 1280


@pytest.mark.slow
def test_a_download_is_in_the_guest_and_a_fork_has_the_same_page(options, server, chromium):
    with Sandbox.create("browser", **options) as sandbox:
        page = open_page(chromium, server, sandbox)
        page.set_content(PAGE)
        page.fill("input", "typed")
        with page.expect_download() as download:
            page.click("a")
        assert sandbox.files.read(str(download.value.path())) == "downloaded"
        [fork] = sandbox.fork()
        with fork:
            path = run(fork, "browser endpoint").strip()
            port = {"E2b-Sandbox-Id": fork.sandbox_id, "E2b-Sandbox-Port": "9222"}
            copy = chromium.connect_over_cdp(server.url.replace("http", "ws") + path, headers=port)
            assert copy.contexts[0].pages[0].input_value("input") == "typed"


@pytest.mark.slow
def test_mcp_navigates_types_clicks_and_returns_screenshots(options, server):
    async def converse():
        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            assert not result.is_error, result.content
            return result.content

        variables = {**os.environ, "THAWBOX_HOME": str(server.home)}
        program = StdioServerParameters(command=PROGRAM, args=["mcp", "--from", "browser"], env=variables)
        async with Client(program, read_timeout_seconds=900) as client:
            await call("write_file", path="index.html", content=PAGE)
            await call("write_file", path="next.html", content="arrived")
            serve = "python3 -m http.server 8000 &>/dev/null & until curl -s localhost:8000; do sleep 1; done"
            await call("run", command=serve)
            text, picture = await call("browser_navigate", url="http://localhost:8000/")
            assert "Title: form" in text.text and picture.mime_type == "image/png"
            await call("browser_click", selector="a")
            [text] = await call("run", command="until cat Downloads/a.txt; do sleep 1; done 2>/dev/null")
            assert "downloaded" in text.text
            text, _ = await call("browser_type", selector="input", text='--é "x"', submit=True)
            assert "next.html?q=--" in text.text and text.text.endswith("arrived")
            failed = await client.call_tool("browser_click", {"selector": "#none"})
            assert failed.is_error and "nothing matches #none" in failed.content[0].text

    asyncio.run(converse())


def test_the_desktop_sdk_moves_the_mouse_and_takes_a_screenshot(options):
    with e2b_desktop.Sandbox.create(**options) as desktop:
        desktop.move_mouse(300, 200)
        assert desktop.get_cursor_position() == (300, 200)
        assert size_of(desktop.screenshot()) == (1024, 768)


@pytest.mark.slow
def test_a_desktop_of_another_size_takes_typing_and_is_seen_in_a_browser(options, server, chromium):
    with e2b_desktop.Sandbox.create(resolution=(800, 600), **options) as desktop:
        assert desktop.get_screen_size() == (800, 600)
        desktop.launch("xfce4-terminal")
        eventually("a shell runs", lambda: run(desktop, "pgrep -t pts/0 bash || true"))
        run(desktop, "xdotool search --sync --onlyvisible --class xfce4-terminal windowactivate --sync")
        desktop.write("touch /tmp/typed")
        desktop.press("enter")
        eventually("the command has run", lambda: desktop.files.exists("/tmp/typed"))

        desktop.stream.start(require_auth=True)
        url = desktop.stream.get_url(auth_key=desktop.stream.get_auth_key())
        host, path = url.split("/", 3)[2:]
        assert server.request("GET", f"/{path}", {"Host": host}).status_code == 200
        link = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
        with websockets.sync.client.connect(f"ws://{host}/websockify", sock=link) as stream:
            assert stream.recv(TIMEOUT).startswith(b"RFB ")
        # The only browser at hand is the guest's own.
        start = "chromium --headless --remote-debugging-port=9222 --user-data-dir=/tmp/viewer about:blank"
        run(desktop, f"{start} &>log & until curl -s localhost:9222/json | grep blank; do sleep 1; done")
        page = open_page(chromium, server, desktop)
        page.goto(f"http://localhost:6080/{path}")
        page.wait_for_selector("html.noVNC_connected canvas[width='800']")
