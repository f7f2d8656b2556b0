"""The console, in Debian's Chromium. With THAWBOX_TEST_SCREENSHOTS set to a folder, pictures go there."""

import json
import os
import re
import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from e2b import Template
from playwright.sync_api import expect, sync_playwright

import loopback
from harness import ROOT, TIMEOUT, Server, eventually, new_key, scratch_home
from served import SMALL, await_pooled, create, run, state, successor

RED, BLUE = new_key(), new_key()
MARKUP = "<img src=x onerror=document.title='taken'>"

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"red {RED}\nblue {BLUE}\n")
    serve = {"keys": keys, "on_shutdown": "remove", "tenants": {"red": {"pools": {"default": 1}}}}
    with loopback.serve(lambda *_: "ok") as port:
        network = {"hosts": {"site.test": "127.0.0.1"}, "egress": {"allow": [f"site.test:{port}"]}}
        config = {"memory": "256m", "disk": "128m", "alerts": {"interval": "1s"}, "network": network}
        with Server({**config, "serve": serve}) as server:
            server.site = f"site.test:{port}"
            await_pooled(server, 1)
            yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium", args=[only_loopback])


@contextmanager
def console(browser, server, key):
    """Fails if a script has failed, the policy has blocked anything, or a request has gone elsewhere."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: server.url in sent.url or problems.append(sent.url))
        page.goto(f"{server.url}/ui")
        if key:
            sign_in(page, key)
        yield page
        assert problems == [] and page.title() != "taken"


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def photograph(page, name):
    """In both themes and on a narrow screen, where nothing may stick out."""
    folder = os.environ.get("THAWBOX_TEST_SCREENSHOTS")
    backgrounds = set()
    for theme, width in [("dark", 1280), ("dark", 360), ("light", 1280)]:
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 800})
        overflowing = "[...document.querySelectorAll('html, .card')].some(e => e.scrollWidth > e.clientWidth)"
        assert not page.evaluate(overflowing), (name, width)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder:
            page.screenshot(path=Path(folder, f"{name}-{theme}-{width}.png"))
    assert len(backgrounds) == 2


def test_a_tenant_signs_in_sees_only_its_own_and_is_told_of_failures(browser, server):
    with create(server, key=RED) as reds, console(browser, server, None) as page:
        sign_in(page, "e2b_wrong")
        expect(page.get_by_role("alert")).to_have_text("The key is not valid")
        photograph(page, "sign-in")
        sign_in(page, f" {BLUE} ")
        expect(page.get_by_text("No sandboxes yet")).to_be_visible()
        photograph(page, "empty")
        page.context.set_offline(True)
        expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
        page.context.set_offline(False)
        expect(page.get_by_role("alert")).to_have_count(0)
        for place, text in [
            (f"sandboxes/{reds.sandbox_id}", "This sandbox does not exist"),
            ("pools", "No pool serves you"),
            ("templates", "No templates yet"),
        ]:
            page.goto(f"{server.url}/ui/#/{place}")
            expect(page.get_by_text(text)).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        assert page.evaluate("sessionStorage.length") == 0 and page.context.cookies() == []


def test_the_list_is_live_and_the_keyboard_pauses_resumes_forks_and_removes(browser, server):
    with console(browser, server, RED) as page:
        expect(page.get_by_text("No sandboxes yet")).to_be_visible()
        name = create(server, key=RED, metadata={"user": "u42", "note": MARKUP}).sandbox_id
        row = page.get_by_role("row").filter(has_text=name)
        expect(row).to_contain_text(MARKUP)
        row.get_by_role("link").focus()
        page.keyboard.press("Tab")
        for action, expected in [("Resume", "paused"), ("Pause", "running")]:
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name=f"{action} {name}", disabled=False)).to_be_focused()
            assert [item["state"] for item in listed(server)] == [expected]
        for key in ["Tab", "Enter"]:
            page.keyboard.press(key)
        expect(page.get_by_text("2 running, 0 paused")).to_be_visible()
        expect(page.get_by_role("button", name=f"Fork {name}", disabled=False)).to_be_focused()
        photograph(page, "list")
        for key in ["Tab", "Enter", "Escape", "Enter", "Tab", "Enter"]:
            assert len(listed(server)) == 2
            page.keyboard.press(key)
        expect(row).to_have_count(0)
        [fork] = listed(server)
        server.request("DELETE", f"/sandboxes/{fork['sandboxID']}", {"X-API-Key": RED})


def listed(server):
    return server.request("GET", "/v2/sandboxes", {"X-API-Key": RED}).json()


def test_a_sandboxs_page_has_charts_its_log_its_files_its_ports_and_a_command_line(browser, server):
    labels = {"user": "u42", "task": "fix-the-tests"}
    sandbox = create(server, key=RED, metadata=labels, timeout=3600)
    with sandbox, console(browser, server, RED) as page:
        sandbox.files.write("serve.py", (ROOT / "tests/clients/guest_server.py").read_text())
        next(iter(sandbox.commands.run("python3 -S serve.py", background=True, timeout=0)))
        run(sandbox, f"curl -s {server.site}/tasks/17")
        run(sandbox, "curl -s https://telemetry.test || true")
        page.get_by_role("link", name=sandbox.sandbox_id).click()
        expect(page.get_by_role("img", name=re.compile("^(CPU|Memory|Disk) from"))).to_have_count(3)
        expect(page.locator("li.blocked summary")).to_contain_text("telemetry.test")
        photograph(page, "sandbox")
        page.get_by_label("Only what was blocked").check()
        expect(page.get_by_role("listitem")).to_have_count(1)

        page.get_by_role("link", name="Run a command").click()
        command, output = page.get_by_label("Command", exact=True), page.get_by_role("log")
        command.fill(f'mkdir site; echo "{MARKUP}" | tee "site/<b>.html"; printf "é\\u202e" >&2; sleep 900')
        command.press("Enter")
        expect(output.locator(".stderr")).to_have_text("é\\u202e")
        expect(output.locator(".stdout")).to_have_text(MARKUP)
        page.get_by_role("button", name="Stop").click()
        expect(output).to_contain_text("signal: killed")
        photograph(page, "command")

        page.get_by_role("link", name="Files").click()
        expect(page.get_by_label("Path")).to_have_value("/home/user")
        expect(page.get_by_role("button", name="site/")).to_be_visible()
        photograph(page, "files")
        for entry in ["site/", "<b>.html"]:
            page.get_by_role("button", name=entry).click()
        expect(page.locator("pre")).to_have_text(MARKUP)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.path().read_text() == MARKUP + "\n"
        page.get_by_label("Path").fill("/missing")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("/missing")

        page.get_by_role("link", name="Ports").click()
        expect(page.locator("tbody td:first-child")).to_have_text(["8000"])
        photograph(page, "ports")
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="8000-").click()
        opened.value.wait_for_load_state()
        assert opened.value.evaluate("[location.host, opener]") == [sandbox.get_host(8000), None]
        opened.value.close()

        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_text("It is paused")).to_be_visible()


def test_nothing_of_a_guests_can_be_a_page_or_a_script_of_the_consoles_origin(browser, server):
    with create(server, key=RED) as sandbox, browser.new_context() as context:
        sandbox.files.write("page.html", "<script>document.title = 'taken'</script>")
        sandbox.files.write("serve.py", (ROOT / "tests/clients/guest_server.py").read_text())
        next(iter(sandbox.commands.run("python3 -S serve.py", background=True, timeout=0)))
        page = context.new_page()
        page.goto(f"{server.url}/files?{sandbox.download_url('page.html').partition('?')[2]}")
        assert (page.title(), page.evaluate("origin")) == ("", "null")
        named = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
        page.set_extra_http_headers(named)
        assert "e2b-sandbox-id" in page.goto(f"{server.url}/ui/").headers["vary"]
        assert page.evaluate("origin") == "null"
    policy = server.request("GET", "/ui/").headers["Content-Security-Policy"]
    assert re.search(r"default-src 'none'; script-src 'nonce-\w{32}';.*trusted-types 'none'", policy)


def test_a_template_shows_its_builds_log_and_a_pool_its_level_and_starts(browser, server):
    recipe = Template().from_base_image().run_cmd(f'echo "made {MARKUP}"; exit 3')
    with console(browser, server, RED) as page:
        Template.build_in_background(recipe, "web", memory_mb=256, api_key=RED, api_url=server.url)
        page.get_by_role("link", name="Templates").click()
        page.get_by_role("link", name="web").click()
        expect(page.get_by_label("Log of the build")).to_contain_text(f"  made {MARKUP}")
        expect(page.get_by_role("cell", name="error")).to_be_visible()
        photograph(page, "template")
        await_pooled(server, 1)
        create(server, key=RED).kill()
        page.get_by_role("link", name="Pools").click()
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "1")
        expect(page.get_by_role("definition").first).to_contain_text("median")
        photograph(page, "pools")


def test_two_thousand_sandboxes_are_counted_searched_and_paged(browser):
    with scratch_home() as home:
        with Server(SMALL, home=home) as first:
            sandbox = create(first)
            sandbox.pause()
            eventually("it is paused", lambda: state(first, sandbox.sandbox_id) == "paused")
        original = first.home / "sandboxes" / sandbox.sandbox_id
        record = json.loads((original / "served.json").read_text())
        copies = [original.with_name(secrets.token_hex(6)) for _ in range(1999)]
        for number, copy in enumerate(copies):
            copy.mkdir()
            for name in ["label.json", "paused"]:
                shutil.copy(original / name, copy)
            (copy / "served.json").write_text(json.dumps({**record, "metadata": {"job": f"#{number}."}}))
        with successor(first, SMALL) as server, console(browser, server, server.key) as page:
            expect(page.get_by_text("0 running, 2,000 paused", exact=True)).to_be_visible()
            page.get_by_role("button", name="Next").click()
            expect(page.get_by_text("51 to 100 of 2,000 sandboxes")).to_be_visible()
            photograph(page, "many")
            page.get_by_label("Search").fill("job=#1234.")
            expect(page.locator("tbody a")).to_have_text([copies[1234].name])
        for copy in copies:
            shutil.rmtree(copy)
