"""Tenants' secrets and `network.rules`, through E2B's SDK and through sessions."""

import base64
from types import SimpleNamespace

import pytest
from e2b import Sandbox, SandboxException, Secret, SecretException

import loopback
from harness import Server, eventually, new_key, scratch_home
from served import SMALL, create, options, refusal, run, successor

OPERATORS = "a-value-of-the-operator"
RED, BLUE = new_key(), new_key()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Keeps each Authorization, and sends none back. A guest may reach it as `a` and `b`, not `c`."""
    folder = tmp_path_factory.mktemp("site")
    tls, root = loopback.certify("*.api.test", folder)
    (folder / "keys").write_text(f"red {RED}\nblue {BLUE}\n")
    seen = []

    def note(path, headers, body):
        seen.append(headers["Authorization"])

    with loopback.serve(note, tls) as port, loopback.serve(note) as plain:
        network = {
            "hosts": {f"{name}.api.test": "127.0.0.1" for name in "abc"},
            "egress": {"allow": [f"a.api.test:{port}", f"a.api.test:{plain}"]},
            "roots": [root],
        }
        config = {
            **SMALL, "network": network, "secrets": [f"OPERATORS@b.api.test:{port}"],
            "serve": {"keys": folder / "keys", "ceiling": {"memory": "128m", "secrets": 3}},
        }
        yield SimpleNamespace(port=port, plain=plain, seen=seen, config=config, env={"OPERATORS": OPERATORS})


@pytest.fixture(scope="module")
def server(site):
    with Server(site.config, "--on-shutdown", "remove", env=site.env) as server:
        yield server


def rules(value, host="*.api.test"):
    return {"rules": {host: [{"transform": {"headers": {"Authorization": value}}}]}}


def sent(site, sandbox, flags="", host="a"):
    run(sandbox, f"curl -fsS {flags} https://{host}.api.test:{site.port}/")
    return site.seen.pop()


def holds(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_stored_secret_is_added_rotated_and_withdrawn_while_a_sandbox_runs(server, site):
    red = options(server, RED)
    stored = Secret.create("GitHub", "first-of-reds\n", {"user": "u42"}, **red)
    assert (stored.name, stored.version, Secret.fill(stored)) == ("github", 1, "${e2b.secrets.github}")
    with create(server, key=RED, network=rules(f"Bearer {Secret.fill('github')}")) as sandbox:
        assert sent(site, sandbox, "-H 'Authorization: own'") == "Bearer first-of-reds"
        run(sandbox, f"curl -fsS http://a.api.test:{site.plain}/")
        assert site.seen.pop() is None
        assert run(sandbox, f"curl -s https://c.api.test:{site.port}/; echo $?") == "6\n"

        assert Secret.update(stored.secret_id, "second-of-reds", **red).version == 2
        [fork] = sandbox.fork()
        assert [sent(site, each) for each in [sandbox, fork]] == ["Bearer second-of-reds"] * 2
        fork.kill()
        assert Secret.get_info("github", **red).metadata == {"user": "u42"}
        assert Secret.destroy("github", **red) and not Secret.exists("github", **red)
        assert sent(site, sandbox, "-H 'Authorization: own'") is None

        random = Secret.create("random", "third-of-reds", randomized_placeholder=True, **red)
        sandbox.update_network(rules(f"Bearer {random.placeholder}"))
        flags = f"-H 'Authorization: Bearer {random.placeholder}'"
        assert sent(site, sandbox, flags) == "Bearer third-of-reds"
        assert sent(site, sandbox, "-H 'Authorization: own'") is None
        sandbox.update_network({})
        sandbox.files.write("root.pem", site.config["network"]["roots"][0].read_text())
        assert sent(site, sandbox, "--cacert root.pem -H 'Authorization: own'") == "own"


def test_a_rule_can_name_neither_the_operators_nor_another_tenants_secret(server, site):
    blues = Secret.create("blues", "a-value-of-blues", **options(server, BLUE))
    for name in ["blues", blues.secret_id, "OPERATORS"]:
        assert not Secret.exists(name, **options(server, RED))
        with pytest.raises(SandboxException, match="400: you have no secret"):
            create(server, key=RED, network=rules(Secret.fill(name)))
    placeholder = "thawbox-secret-OPERATORS-placeholder"
    with create(server, key=RED, network=rules(placeholder, "a.api.test")) as sandbox:
        assert sent(site, sandbox) == placeholder
        assert sent(site, sandbox, '-H "Authorization: $OPERATORS"', "b") == OPERATORS


def test_a_value_is_sent_as_it_is_and_a_request_cannot_multiply_it(server, site):
    values = {"OUTER": "thawbox-secret-LONG-placeholder", "LONG": "x" * 16000}
    hosts = [f"a.api.test:{site.port}"]
    secrets = [{"env": name, "hosts": hosts, "value": value} for name, value in values.items()]
    made = server.request("PUT", "/v1/sessions/nested", json={"secrets": secrets}).json()
    with Sandbox.connect(made["sandbox_id"], **options(server)) as sandbox:
        assert sent(site, sandbox, '-H "Authorization: $OUTER"') == values["OUTER"]
        headers = " ".join(f'-H "copy{number}: $LONG"' for number in range(9))
        assert run(sandbox, f"curl -fs {headers} https://{hosts[0]}/ || echo refused") == "refused\n"


def test_a_first_rule_reaches_a_program_that_is_running_already(site):
    with Server({**site.config, "secrets": []}) as server, create(server) as sandbox:
        fetch = f"curl -fsS https://a.api.test:{site.port}/"
        waiting = sandbox.commands.run(f"trap 'exec {fetch}' USR1; echo; sleep 900 & wait", background=True)
        next(iter(waiting))
        sandbox.update_network(rules("late"))
        server.cli("kill", "-s", "USR1", sandbox.sandbox_id, waiting.pid)
        waiting.wait()
        assert site.seen.pop() == "late"


def test_bad_secrets_are_refused_by_their_cause_and_listings_have_pages(server):
    own = options(server)
    for name, value, cause in [("sec_a", "v", "name"), ("a", " ", "value"), ("a", "b\nc", "line break")]:
        with pytest.raises(SecretException, match=f"400.*{cause}"):
            Secret.create(name, value, **own)
    for name in "cab":
        Secret.create(name, "v", **own)
    for name, cause in [("A", "409.*already"), ("d", "403.*at most 3")]:
        with pytest.raises(SecretException, match=cause):
            Secret.create(name, "v", **own)
    pages = Secret.list(limit=2, **own)
    assert [[secret.name for secret in pages.next_items()] for _ in range(2)] == [["a", "b"], ["c"]]
    for network, cause in [(rules("v", "*"), "every host"), (rules("[redacted]"), "the value itself")]:
        with pytest.raises(SandboxException, match=f"400.*{cause}"):
            create(server, network=network)


def test_values_outlast_a_restart_and_are_in_no_file_log_or_answer(site):
    with scratch_home() as home:
        with Server(site.config, "--on-shutdown", "keep", env=site.env, home=home) as first:
            Secret.create("kept", "stored-canary", **options(first))
            wanted = {"templateID": "base", "network": rules("literal-canary ${e2b.secrets.kept}")}
            made = [first.request("POST", "/sandboxes", {"Idempotency-Key": k}, json=wanted) for k in "ab"]
            running, paused = (Sandbox.connect(each.json()["sandboxID"], **options(first)) for each in made)
            assert sent(site, paused) == "literal-canary stored-canary"
            paused.create_snapshot()
            paused.pause()
            routes = [f"/sandboxes/{paused.sandbox_id}", "/v2/sandboxes", "/secrets", "/secrets/kept"]
            answers = [first.request("GET", route).text for route in routes]
            assert '"Authorization":"[redacted]"' in answers[0]
        assert not holds(first.home, "-canary") and "canary" not in "".join([*answers, first.log_text])

        with pytest.raises(AssertionError, match="encrypted with another key"):
            successor(first, site.config, env={**site.env, "THAWBOX_SECRETS_KEY": "f" * 64}).__enter__()
        variables = {**site.env, "THAWBOX_SECRETS_KEY": (first.home / "secrets.key").read_text()}
        (first.home / "secrets.key").unlink()
        with successor(first, site.config, "--on-shutdown", "remove", env=variables) as second:
            Secret.update("kept", "rotated", **options(second))
            for each in [running, paused]:
                sandbox = Sandbox.connect(each.sandbox_id, **options(second))
                assert sent(site, sandbox) == "literal-canary rotated"


def test_a_session_has_variables_metadata_a_size_and_secrets_that_each_turn_can_renew(server, site):
    def put(key, **fields):
        return server.request("PUT", f"/v1/sessions/{key}", {"X-API-Key": BLUE}, json=fields)

    def listed(query="", key=BLUE):
        return server.request("GET", f"/v1/sessions?{query}", {"X-API-Key": key}).json()

    def turn(token, **more):
        secrets = [{"env": "TOKEN", "hosts": [f"a.api.test:{site.port}"], "value": token}]
        fields = {"env": {"MODE": "test"}, "metadata": {"topic": "cats"}, "memory": "128MiB", **more}
        return put("chat", user="u42", secrets=secrets, **fields)

    def basic():
        return base64.b64decode(sent(site, sandbox, "-u me:$TOKEN").split()[1])

    sandbox = Sandbox.connect(turn("first").json()["sandbox_id"], **options(server, BLUE))
    assert run(sandbox, "echo $MODE $TOKEN") == "test thawbox-secret-TOKEN-placeholder\n"
    assert (sandbox.get_info().memory_mb, basic()) == (128, b"me:first")
    assert turn("second").json()["sandbox_id"] == sandbox.sandbox_id and basic() == b"me:second"
    assert turn("third", wait=False).status_code == 202
    eventually("it is renewed", lambda: basic() == b"me:third")
    assert refusal(turn("third", env={"MODE": "other"}))[0] == 409
    assert refusal(put("large", memory="1GiB"))[0] == 403
    assert "field of its own" in refusal(put("posing", metadata={"user": "u1"}))[1]

    put("plain", **rules("by a rule"))
    with create(server, key=BLUE, metadata={"session": "not one"}):
        assert [item["key"] for item in listed("order=asc")] == ["chat", "plain"]
    [item] = listed("metadata=topic%3Dcats")
    assert (item["sandbox_id"], item["state"]) == (sandbox.sandbox_id, "running")
    assert item["metadata"] == {"topic": "cats", "user": "u42", "session": "chat"} and item["expires_at"]
    plain = Sandbox.connect(listed("limit=1")[0]["sandbox_id"], **options(server, BLUE))
    assert sent(site, plain) == "by a rule" and listed(key=RED) == []
