"""The metrics count what happens, and the dashboard, the alert rules and the manual use their real names."""

import json
import re

import pytest
import yaml
from e2b import BuildException, Template

import loopback
import store
from harness import ROOT, Server, eventually, new_key
from served import SMALL, await_pooled, create, figure, run

RED, BLUE = new_key(), new_key()
MONITORING = ROOT / "packaging/monitoring"
# Prometheus adds it.
INSTANCE = "instance"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """After one sandbox has done a bit of everything, and one build has failed."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"red {RED}\nblue {BLUE}\n")
    serve = {
        "keys": keys, "max_memory": "1GiB", "on_shutdown": "remove",
        "tenants": {"default": {"pools": {"default": 1}}, "red": {"pools": {"unbuilt": 1}}},
    }
    with store.minio() as minio, loopback.serve(lambda *_: "x" * 9000) as port:
        config = {
            **SMALL, "s3": minio.settings, "alerts": {"interval": "1s"}, "serve": serve,
            "network": {"hosts": {"site.test": "127.0.0.1"}, "egress": {"allow": [f"site.test:{port}"]}},
        }
        with Server(config, env=store.CREDENTIALS) as server:
            await_pooled(server, 1)
            with create(server, metadata={"user": "u1"}) as sandbox:
                eventually("its memory is counted", lambda: figure(server, "guest_memory_bytes") > 0)
                assert figure(server, "reserved_memory_bytes") == 64 << 20
                assert figure(server, "guest_disk_bytes") > 0
                run(sandbox, f"curl -s site.test:{port} >/private/page; curl -s blocked.test || true")
            with pytest.raises(BuildException):
                Template.build(Template().from_template("absent"), "broken", **api(server), memory_mb=64)
            yield server


def api(server):
    return {"api_key": server.key, "api_url": server.url}


def series(server):
    """The values that each label has, by the name of its series."""
    found = {}
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", server.request("GET", "/metrics").text, re.M):
        own = found.setdefault(name, {})
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            own.setdefault(label, set()).add(value)
    return found


def check_query(query, known, legend=""):
    selectors = re.findall(r"(thawbox_\w+)(?:\{([^}]*)\})?", query)
    assert selectors, query
    for name, matchers in selectors:
        assert name in known, query
        for label, operator, value in re.findall(r'(\w+)([=!~]+)"([^"]*)"', matchers):
            assert label == INSTANCE or label in known[name], query
            assert operator != "=" or value in known[name][label], query
    grouped = ", ".join(re.findall(r"(?:by|ignoring) \(([^)]*)\)", query))
    used = re.findall(r"\w+", grouped) + re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", legend)
    assert set(used) <= {INSTANCE}.union(*(known[name] for name, _ in selectors)), query


def test_what_a_sandbox_has_done_is_counted_after_its_end(server):
    eventually("its end is counted", lambda: figure(server, "guest_memory_bytes") == 0)
    for name, value in {
        "guest_disk_bytes": 0,
        "reserved_memory_bytes": 0,
        "denials_total": 1,
        's3_bytes_total{direction="written"}': 9002,
        "s3_up": 1,
        'pool_starts_total{template="default",tenant="default",outcome="hit"}': 1,
        'pool_size{template="unbuilt",tenant="red"}': 1,
        'pool_guests{template="unbuilt",tenant="red"}': 0,
        'build_seconds_count{outcome="error"}': 1,
    }.items():
        assert f"\nthawbox_{name} {value}\n" in server.request("GET", "/metrics").text, name
    assert figure(server, 'network_bytes_total{direction="received"}') > 9002
    assert figure(server, 's3_operations_total{outcome="ok"}') > 0
    assert figure(server, 'filesystem_available_bytes{folder="home"}') > 0


def test_a_tenant_sees_only_its_own_pools(server):
    def get(path, key):
        return server.request("GET", path, {"X-API-Key": key})

    assert "unbuilt" in get("/metrics", RED).text and "unbuilt" not in get("/metrics", BLUE).text
    [unbuilt] = get("/v1/pools", RED).json()["pools"]
    assert (unbuilt["waiting"], unbuilt["starts"]) == (0, []) and "fills once" in unbuilt["problem"]
    [default] = get("/v1/pools", server.key).json()["pools"]
    assert [start["from_pool"] for start in default["starts"]] == [True]
    assert get("/v1/pools", BLUE).json() == {"pools": []}


def test_the_dashboard_and_the_alert_rules_use_real_names_and_labels(server):
    known = series(server)
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    assert panels and group["rules"]
    for target in (target for panel in panels for target in panel["targets"]):
        check_query(target["expr"], known, target["legendFormat"])
    for rule in group["rules"]:
        check_query(rule["expr"], known, " ".join(rule["annotations"].values()))


def test_the_manual_lists_every_metric(server):
    described = re.findall(r"^# TYPE (\w+) (\w+)", server.request("GET", "/metrics").text, re.M)
    names = {name + "_total" * (kind == "counter") for name, kind in described}
    listed = set(re.findall(r"`(thawbox_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert listed == names | {"thawbox_cluster_events_total"}
