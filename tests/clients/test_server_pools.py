"""A start from a pool is like any other, for snapshots as for images, and for each tenant."""

import time
from pathlib import Path

import loopback
import store
from harness import Server, eventually, new_key
from served import SMALL, await_pooled, create, events, figure, refusal, run

RED, BLUE = new_key(), new_key()
# How far a guest's clock may be from the host's, in seconds.
CLOCK_SLACK = 10


def source(server, sandbox):
    def find():
        own = [line for line in server.log if line.get("sandbox") == sandbox.sandbox_id]
        return [line["source"] for line in own if line["event"] == "started"]

    return eventually("the start is logged", find)[0]


def exits(server, sandbox):
    return [record.get("pid") for record in events(server, sandbox.sandbox_id) if record["event"] == "exit"]


def test_a_snapshots_pool_follows_the_snapshot_and_runs_nothing_until_a_guest_is_taken(tmp_path):
    def answer(_path, headers, _body):
        tokens.append(headers["Authorization"])

    def beats():
        return set((tmp_path / "out/beats").read_text().split())

    tokens = []
    (tmp_path / "out").mkdir()
    (tmp_path / "keys").write_text(f"red {RED}")
    user = {"user": "u1"}
    tls, root = loopback.certify("api.test", tmp_path)
    with store.minio() as minio, loopback.serve(answer, tls) as port:
        own = {
            "volumes": [{"source": tmp_path / "out", "target": "/out"}],
            "secrets": [f"TOKEN@api.test:{port}"],
        }
        serve = {
            "keys": tmp_path / "keys",
            "on_shutdown": "remove",
            "tenants": {"red": {"pools": {"warm": 1}, "sandbox": own}},
        }
        network = {"hosts": {"api.test": "127.0.0.1"}, "roots": [root]}
        config = {**SMALL, "s3": minio.settings, "network": network}
        variables = {**store.CREDENTIALS, "TOKEN": "the-real-token"}
        with Server({**config, "serve": serve}, env=variables) as server:
            server.wait_until_ready()
            assert "fills once" in server.wait_for("pool_waiting")["reason"]

            original = create(server, key=RED, metadata=user, envs={"KEPT": "inherited"})
            original.files.write("edition", "first")
            beat = "while sleep 0.2; do uname -n >>/out/beats; done"
            pid = int(server.cli("exec", "-d", original.sandbox_id, "--", "sh", "-c", beat).stdout)
            eventually("the command runs", (tmp_path / "out/beats").exists)
            original.create_snapshot("warm")
            await_pooled(server, 1)

            wish = {"templateID": "warm", "metadata": {"user": "u2"}}
            assert refusal(server.request("POST", "/sandboxes", {"X-API-Key": RED}, json=wish))[0] == 403
            assert figure(server, 'sandboxes{state="pooled"}') == 1
            run(original, "sleep 1")
            assert beats() == {original.sandbox_id}

            copy = create(server, "warm", RED, metadata=user)
            assert source(server, copy) == "pool"
            eventually("its command carries on", lambda: beats() == {original.sandbox_id, copy.sandbox_id})
            earliest = time.time() - CLOCK_SLACK
            facts = "echo one >/private/note; echo $(date +%s) $KEPT $(cat edition) $TOKEN"
            seconds, kept, edition, placeholder = run(copy, facts).split()
            assert earliest < int(seconds) < time.time() + CLOCK_SLACK
            assert (kept, edition) == ("inherited", "first") and placeholder != variables["TOKEN"]
            assert minio.request("GET", "tenants/red/users/u1/note") == "one\n"
            run(copy, f'curl -fsS -H "Authorization: $TOKEN" https://api.test:{port}/')
            assert tokens == [variables["TOKEN"]]

            server.cli("kill", copy.sandbox_id, pid)
            records = events(server, copy.sandbox_id)
            assert [record["event"] for record in records[:2]] == ["create", "start"]
            assert records[1]["saved_by"] == original.sandbox_id and not records[1].get("cold")
            eventually("the end of the command is recorded", lambda: pid in exits(server, copy))

            await_pooled(server, 1)
            copy.files.write("edition", "second")
            copy.create_snapshot("warm")
            assert create(server, "warm", RED, metadata=user).files.read("edition") == "second"

            await_pooled(server, 1)
            server.cli("rm", *server.cli("ls", "-q").stdout.split())
            server.cli("snapshot", "rm", "red.warm")
            await_pooled(server, 0)
            server.cli("snapshot", "ls")
            assert list(Path(server.home, "blobs").glob("[!.]*")) == []


def test_a_shared_pool_keeps_guests_for_each_tenant_and_for_the_volumes_that_it_asks_for(tmp_path):
    (tmp_path / "input").mkdir()
    (tmp_path / "keys").write_text(f"red {RED}\nblue {BLUE}")
    serve = {"keys": tmp_path / "keys", "pools": {"default": 1}, "on_shutdown": "remove"}
    config = {**SMALL, "volumes": [f"{tmp_path / 'input'}:/input:ro"], "serve": serve}
    with Server(config) as server:
        server.wait_until_ready()
        assert figure(server, 'sandboxes{state="pooled"}') == 3, "the default tenant has one too"
        assert [source(server, create(server, key=key)) for key in [RED, BLUE]] == ["pool", "pool"]

        bare = {"thawbox.mounts": ""}
        assert source(server, create(server, key=RED, metadata=bare)) == "restore"
        await_pooled(server, 4)
        assert source(server, create(server, key=BLUE, metadata=bare)) == "restore", "that guest is red's"
        sandbox = create(server, key=RED, metadata=bare)
        assert source(server, sandbox) == "pool" and " /input " not in sandbox.files.read("/proc/mounts")
