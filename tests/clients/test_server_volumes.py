"""Tenants' volumes in the home folder, through E2B's SDKs."""

import os
import subprocess

import httpx
import pytest
from e2b import Sandbox, SandboxException, Volume, VolumeException, VolumeNotFoundException
from e2b import VolumePathNotFoundException

from harness import TIMEOUT, Server, new_key
from served import SMALL, create, options, run, successor
from volume_checks import check_files

RED, BLUE = new_key(), new_key()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"red {RED}\nblue {BLUE}\n")
    return {**SMALL, "serve": {"keys": keys, "ceiling": {"volume_size": "8MiB", "volumes": 2}}}


@pytest.fixture(scope="module")
def running(config):
    with Server(config, "--on-shutdown", "remove") as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("E2B_VOLUME_API_URL", running.url)
    return running


def test_files_are_read_and_written_with_no_sandbox(server):
    volume = Volume.create("files", **options(server))
    check_files(volume)
    assert Volume.destroy(volume.volume_id, **options(server))
    assert not any((server.home / "volumes").glob("**/vol_*"))


def test_a_sandbox_shares_it_within_its_quota_and_its_links_lead_nowhere_outside(server):
    volume = Volume.create("work", **options(server, RED))
    volume.write_file("/in/note", "from outside\n")
    outside = server.folder / "config.json"
    with create(server, key=RED, volume_mounts={"/work": volume}) as sandbox:
        assert sandbox.get_info().volume_mounts == [{"name": "work", "path": "/work"}]
        script = f"""cd /work; cat in/note; echo from inside >in/reply
            head -c 9M /dev/zero >large || rm large
            ln -s {outside} absolute; ln -s ../../.. up; ln -s /in inner; ls"""
        assert run(sandbox, script) == "from outside\nabsolute\nin\ninner\nup\n"
        assert volume.read_file("/inner/reply") == "from inside\n"
        assert volume.get_info("/absolute").target == str(outside)
        for path in ["/absolute", "/up/config.json"]:
            with pytest.raises(VolumePathNotFoundException):
                volume.read_file(path)
        volume.write_file("/up/escaped", "")
        assert volume.exists("/escaped") and not (server.folder / "escaped").exists()

        [fork] = sandbox.fork()
        assert run(fork, "cat /work/in/reply; touch /work/new 2>/dev/null; echo $?") == "from inside\n1\n"
        fork.kill()
        sandbox.pause()
        with pytest.raises(VolumeException, match=f"409.*{sandbox.sandbox_id}"):
            Volume.destroy(volume.volume_id, **options(server, RED))
    assert Volume.destroy(volume.volume_id, **options(server, RED)) and outside.exists()


def test_tenants_are_apart_and_every_answer_has_the_servers_domain(server):
    blue = options(server, BLUE)
    first, second = (Volume.create(name, **blue) for name in ["first", "second"])
    assert [each.name for each in Volume.list(**blue)] == ["first", "second"]
    assert Volume.get_info(first.volume_id, **blue).domain == f"localhost:{httpx.URL(server.url).port}"
    for name, cause in [("first", "409"), ("third", "403.*at most 2"), ("../a", "400")]:
        with pytest.raises(VolumeException, match=cause):
            Volume.create(name, **blue)

    with pytest.raises(VolumeNotFoundException):
        Volume.connect(first.volume_id, **options(server))
    assert not Volume.destroy(first.volume_id, **options(server))
    with pytest.raises(SandboxException, match="was not found"):
        create(server, volume_mounts={"/work": "first"})
    for token in [second.token, BLUE, "x"]:
        headers = {"Authorization": f"Bearer {token}"}
        answer = httpx.get(f"{server.url}/volumecontent/{first.volume_id}/dir?path=/", headers=headers)
        assert (answer.status_code, answer.json()["code"]) == (401, "unauthorized")


def test_a_volume_outlasts_its_server_and_its_token_only_as_long_as_the_key(home, monkeypatch):
    with Server(SMALL, home=home) as first:
        volume = Volume.create("kept", **options(first))
        session = {"volumes": [{"name": "kept", "path": "/kept"}]}
        sandbox_id = first.request("PUT", "/v1/sessions/chat", json=session).json()["sandbox_id"]
        run(Sandbox.connect(sandbox_id, **options(first)), "echo before >/kept/note")
    with successor(first, SMALL, "--on-shutdown", "remove") as second:
        monkeypatch.setenv("E2B_VOLUME_API_URL", second.url)
        run(Sandbox.connect(sandbox_id, **options(second)), "echo after >>/kept/note")
        assert volume.read_file("/note") == "before\nafter\n"
    with Server(SMALL, home=home) as third:
        monkeypatch.setenv("E2B_VOLUME_API_URL", third.url)
        with pytest.raises(Exception, match="token is not valid"):
            volume.read_file("/note")
        assert Volume.connect(volume.volume_id, **options(third)).read_file("/note") == "before\nafter\n"


def test_the_javascript_sdk(server):
    script = """const { Volume } = require('e2b')
    Volume.create('js').then(async (volume) => {
        await volume.writeFile('/a/b.txt', 'text')
        console.log(await volume.readFile('/a/b.txt'), (await volume.list('/a'))[0].path)
        await Volume.destroy(volume.volumeId)
    })"""
    variables = {**os.environ, **server.client_variables}
    output = subprocess.check_output(["node", "--eval", script], env=variables, text=True, timeout=TIMEOUT)
    assert output == "text /a/b.txt\n"
