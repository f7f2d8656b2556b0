"""E2B's `Template` class, unmodified, and what a tenant's builds cannot do."""

import io
import json
import os
import subprocess
import tarfile
import time

import e2b
import httpx
import pytest
from e2b import Template, wait_for_port

from harness import PROGRAM, TIMEOUT, Server, eventually, new_key
from served import SMALL, await_pooled, create, figure, options, refusal, run

RED, BLUE = new_key(), new_key()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"red {RED}\nblue {BLUE}")
    tenants = {
        "red": {"pools": {"web": 1}},
        "blue": {"ceiling": {"builds": 1, "build_time": "20s", "build_cache": "1MiB"}},
    }
    serve = {"keys": keys, "on_shutdown": "remove", "tenants": tenants}
    with Server({"memory": "256m", "disk": "128m", "serve": serve}) as server:
        server.wait_until_ready()
        yield server


def api(server, key=RED):
    return {name: value for name, value in options(server, key).items() if name != "sandbox_url"}


def build(server, template, name, **more):
    """Returns what the SDK does, and the log."""
    log = []
    info = Template.build(template, name, on_build_logs=log.append, **api(server), **more)
    return info, [entry.message for entry in log]


def test_a_template_is_built_tagged_rebuilt_published_and_removed(server, tmp_path):
    def site(greeting):
        return (
            Template(file_context_path=tmp_path)
            .from_base_image()
            .set_envs({"PATH": "/opt/mine:$PATH", "WHO": "world"})
            .set_workdir("/srv/site")
            .copy("pages/*", "pages/")
            .run_cmd("id -un >/built-by", user="root")
            .run_cmd(f"echo {greeting} $WHO >index.html")
            .set_start_cmd("python3 -m http.server 8000", wait_for_port(8000))
        )

    (tmp_path / "pages").mkdir()
    (tmp_path / "pages/a.txt").write_text("first")
    first, _ = build(server, site("hello"), "Web", tags=["default", "v1"])
    with create(server, "web", RED) as sandbox:
        facts = "curl -s localhost:8000; id -un; pwd; cat /built-by; stat -c %U pages/a.txt; sudo id -u"
        assert run(sandbox, facts).split() == ["hello", "world", "user", "/srv/site", "root", "user", "0"]
        assert "/opt/mine:" in run(sandbox, "echo $PATH")

    await_pooled(server, 1)
    second, log = build(server, site("goodbye"), "web")
    after = log[log.index("RUN echo goodbye $WHO >index.html"):]
    assert log[log.index("RUN id -un >/built-by root") + 1] == "cached" and "cached" not in after
    await_pooled(server, 1)
    for name, page in [("web", "goodbye world\n"), ("web:v1", "hello world\n")]:
        with create(server, name, RED) as sandbox:
            assert run(sandbox, "curl -s localhost:8000") == page

    with pytest.raises(e2b.BuildException, match="(?s)step 1: the command failed with status 3.*no luck"):
        build(server, Template().from_template("web").run_cmd("echo no luck; exit 3"), "web")
    assert Template.assign_tags("web:v1", "stable", **api(server)).build_id == first.build_id
    Template.remove_tags("web", "v1", **api(server))
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("web", **api(server))}
    assert tags == {"default": second.build_id, "stable": first.build_id}
    assert Template.get_info("web", **api(server)).build_count == 3
    assert [each.template_id for each in Template.list(**api(server)).next_items()] == ["web"]

    assert Template.exists("base", **api(server, BLUE)) and not Template.exists("web", **api(server, BLUE))
    server.cli("snapshot", "publish", "red.web", "shared")
    with create(server, "shared", BLUE) as sandbox:
        assert run(sandbox, "curl -s localhost:8000") == "goodbye world\n"
    assert not Template.delete("shared", **api(server, BLUE)) and not Template.delete("Web", **api(server))
    assert Template.delete("web", **api(server)) and not Template.exists("web", **api(server))
    eventually("the pool is emptied", lambda: figure(server, 'sandboxes{state="pooled"}') == 0)


@pytest.mark.parametrize("image", ["python:3", "127.0.0.1:5000/a", "/etc", "./a.tar"])
def test_a_build_can_name_no_registry_and_no_path_unasked(server, image):
    with pytest.raises(e2b.BuildException, match="allow no pulls|not the name of an image"):
        build(server, Template().from_image(image), "refused")


def test_a_blocked_host_is_named_with_the_flag_that_would_allow_it(server):
    with pytest.raises(e2b.BuildException, match="--allow pypi.invalid:443"):
        build(server, Template().from_base_image().run_cmd("curl -s https://pypi.invalid"), "blocked")


@pytest.mark.parametrize("last, cause", [
    ({f"B{number}": "$A" for number in range(300)}, "more than 16 MiB"),
    ({f"B{number}": "" for number in range(2048)}, "at most 2048 variables"),
    ({"B": "${A//*b/}"}, "by a pattern"),
])
def test_variables_cannot_take_the_servers_memory_or_time(server, last, cause):
    with pytest.raises(e2b.BuildException, match=cause):
        build(server, Template().from_base_image().set_envs({"A": "a" * 65536}).set_envs(last), "swollen")


def test_uploads_are_signed_limited_and_each_tenants_own(server):
    def offer(key):
        return server.request("GET", "/templates/any/files/abc", {"X-API-Key": key}).json()

    archive = io.BytesIO()
    tarfile.open(fileobj=archive, mode="w:gz").close()
    url = offer(RED)["url"]
    assert refusal(httpx.put(url[:-1] + ("0" if url[-1] != "0" else "1"), content=b""))[0] == 401
    assert httpx.put(url, content=archive.getvalue()).is_success
    assert offer(RED)["present"] and not offer(BLUE)["present"]
    assert refusal(httpx.put(offer(BLUE)["url"], content=bytes(2 << 20)))[0] == 413
    assert url.rpartition("/")[2] not in server.log_text


def test_prune_leaves_the_uploads_of_a_build_that_has_not_begun(tmp_path):
    def offer(name):
        return server.request("GET", f"/templates/any/files/{name}").json()

    with Server(SMALL) as server:
        assert httpx.put(offer("old")["url"], content=bytes(1 << 20)).is_success
        [old] = server.home.glob("build-cache/*/uploads/*")
        os.utime(old, (time.time() - 7200,) * 2)
        assert httpx.put(offer("new")["url"], content=bytes(4 << 20)).is_success
        # The server's cache folder is shared with other tests.
        variables = {**os.environ, "THAWBOX_HOME": str(server.home), "XDG_CACHE_HOME": str(tmp_path)}
        report = subprocess.check_output([PROGRAM, "prune", "--json"], env=variables, timeout=TIMEOUT)
        assert [offer(name)["present"] for name in ["old", "new"]] == [False, True]
        assert 1 << 20 <= json.loads(report)["freed"] < 2 << 20


def test_builds_have_ceilings_on_size_number_and_time(server):
    endless = Template().from_base_image().run_cmd("sleep 1000")
    with pytest.raises(e2b.BuildException, match="403.*at most"):
        Template.build(endless, "large", memory_mb=4096, **api(server, BLUE))
    running = Template.build_in_background(endless, "slow", **api(server, BLUE))
    other = server.request("POST", "/v3/templates", {"X-API-Key": BLUE}, json={"name": "other"}).json()
    path = f"/v2/templates/other/builds/{other['buildID']}"
    assert refusal(server.request("POST", path, {"X-API-Key": BLUE}, json={"fromTemplate": "base"}))[0] == 429
    assert refusal(server.request("POST", path, {"X-API-Key": RED}, json={"fromTemplate": "base"}))[0] == 404
    reason = eventually("it ends", lambda: Template.get_build_status(running, **api(server, BLUE)).reason)
    assert "limit of 20 s" in reason.message
    eventually("its VM is gone", lambda: server.cli("ls", "-q").stdout == "")
