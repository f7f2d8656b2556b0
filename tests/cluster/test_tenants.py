"""Tenants' secrets and volumes, on two pods."""

import json

import pytest
from e2b import Secret, Volume, VolumeException

import loopback
from harness import eventually
from programs import call, get
from release import OBSERVER_PORT, OUTSIDE, Release
from served import run
from volume_checks import check_files
from workloads import stored_objects


@pytest.fixture(scope="module")
def release():
    settings = "config.serve.ceiling.volume_size=8MiB,env[0].name=SSL_CERT_DIR,env[0].value=/tmp"
    with Release("storing", "--set", settings) as release:
        yield release
        release.remove_sandboxes()


def test_a_secret_is_rotated_through_another_pod_follows_a_move_and_is_stored_encrypted(
    release, store, tmp_path
):
    def sent(sandbox):
        run(sandbox, f"curl -fsS https://observer.test:{OBSERVER_PORT}/")
        return seen.pop()

    tls, root = loopback.certify("observer.test", tmp_path)
    first, second = release.spread()
    for pod in [first, second]:
        pod.run("sh", "-c", 'echo "$0" >/tmp/root.pem', root.read_text())
    Secret.create("token", "first-canary", **second.options())
    headers = {"Authorization": "literal-canary ${e2b.secrets.token}"}
    made = first.create_here(network={"rules": {"observer.test": [{"transform": {"headers": headers}}]}})
    sandbox = second.connect(made)
    seen = []
    address = (OUTSIDE, OBSERVER_PORT)
    with loopback.serve(lambda _, headers, body: seen.append(headers["Authorization"]), tls, address):
        assert sent(sandbox) == "literal-canary first-canary"
        Secret.update("token", "second-canary", **second.options())
        assert sent(sandbox) == "literal-canary second-canary"
        call("kubectl", "delete", "pod", first.name)
        assert sent(sandbox) == "literal-canary second-canary"
    assert "canary" not in json.dumps(get("thawbox"))
    assert not any("canary" in store.request("GET", key) for key in stored_objects(store))


def test_a_volume_is_in_the_store_and_any_pod_reads_and_mounts_it(release, store, monkeypatch):
    def keys():
        return store.request("GET", "?list-type=2&prefix=cluster%2Ftenants%2Fdefault%2Fvolumes%2F")

    first, second = release.spread()
    monkeypatch.setenv("E2B_VOLUME_API_URL", second.url)
    volume = Volume.create("work", **first.options())
    check_files(volume)
    volume.write_file("/in/note", "from outside\n")
    with first.create(volume_mounts={"/work": volume}) as sandbox:
        script = "cd /work; cat in/note; echo from inside >in/reply; sync in/reply"
        assert run(sandbox, script) == "from outside\n"
        assert volume.read_file("/in/reply") == "from inside\n" and "/in/reply<" in keys()
        script = "dd if=/dev/zero of=/work/large bs=1M count=9 conv=fsync 2>&1; rm /work/large"
        assert "quota exceeded" in run(sandbox, script)
        with pytest.raises(VolumeException, match=f"409.*{sandbox.sandbox_id}"):
            Volume.destroy(volume.volume_id, **second.options())
    assert Volume.destroy(volume.volume_id, **second.options()) and "<Key>" not in keys()
    eventually("no pod lists it", lambda: not Volume.list(**first.options()))
