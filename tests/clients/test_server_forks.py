"""The server forks a paused sandbox without resuming it."""

from e2b import Sandbox

from harness import Server
from served import SMALL, create, events, options, refusal, run, state


def test_a_paused_sandbox_is_forked_within_the_ceilings_and_stays_paused(site_port):
    hosts = {f"{name}.test": "127.0.0.1" for name in ["one", "two"]}
    network = {"hosts": hosts, "egress": {"allow": [f"{host}:{site_port}" for host in hosts]}}
    serve = {"max_sandboxes": 1, "on_shutdown": "remove"}
    with Server({**SMALL, "network": network, "serve": serve}) as server:
        lifecycle = {"on_timeout": "pause", "auto_resume": True}
        original = create(server, envs={"KEPT": "kept"}, lifecycle=lifecycle)
        own = f"/sandboxes/{original.sandbox_id}"
        assert server.request("PUT", f"{own}/network", json={"denyOut": ["two.test"]}).is_success
        original.files.write("/dev/shm/note", "note\n")
        original.pause()
        before = events(server, original.sandbox_id)

        assert refusal(server.request("POST", f"{own}/fork", json={"count": 2}))[0] == 429
        (forked,) = server.request("POST", f"{own}/fork").json()
        fork = Sandbox.connect(forked["sandbox"]["sandboxID"], **options(server))
        attempt = f"(: </dev/tcp/$name.test/{site_port}) 2>/dev/null && echo $name"
        facts = "cat /dev/shm/note; echo $KEPT; uname -n"
        seen = run(fork, f"for name in one two; do {attempt}; done; {facts}").split()
        assert seen == ["one", "note", "kept", fork.sandbox_id]
        assert state(server, original.sandbox_id) == "paused"
        assert events(server, original.sandbox_id) == before
