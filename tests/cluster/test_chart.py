"""The Helm chart's values."""

import json

import pytest

from harness import eventually
from programs import apply, attempt, call, get
from release import CHART, RED, VALUES, Release
from served import run


def test_a_pod_without_privileges_serves_a_tenant():
    # In the place of a device plugin, which would also hand the device over.
    patch = json.dumps({"status": {"capacity": {"devices.test/kvm": "1"}}})
    call("kubectl", "patch", "node", "node2", "--subresource", "status", "--patch", patch)
    flags = [
        "--set-json", 'devices={"devices.test/kvm": 1}',
        # The emulated host needs no device, but a user namespace.
        "--set", "config.accel=emulated,seccompProfile.type=Unconfined",
        "--set", "replicas=1,ingress.domain=sandboxes.test",
    ]
    with Release("confined", *flags) as release:
        [pod] = release.await_pods()
        assert "privileged" not in get("pod", pod.name)["spec"]["containers"][0]["securityContext"]
        sandbox = release.service.create(key=RED)
        assert run(sandbox, "python3 -c 'print(6 * 7)'") == "42\n"
        assert sandbox.get_host(80).endswith(".sandboxes.test")
        assert get("ingress", release.name)["spec"]["rules"][0]["host"] == "*.sandboxes.test"
        sandbox.kill()

        call("kubectl", "delete", "claim", "store-confined")
        eventually("the claim is back", lambda: release.objects("claims").get("store-confined"), interval=1)
        apply("Secret", "other", stringData={"api-key": release.key, "cluster-key": "another" * 5})
        for setting, cause in [
            ("keys.secret=other", "is not the key with which"),
            ("storage=s3://agents/other", "s3://agents/other does not have"),
        ]:
            release.upgrade("--set", f"{setting},rollingUpdate.maxUnavailable=1")
            eventually("a pod has refused", lambda: cause in str(get("pods", release.selector)), interval=1)


@pytest.mark.parametrize("setting, cause", [
    ("image.repository=", "set image.repository"),
    ("storage=", "set storage to s3://BUCKET"),
    ("storage=agents", "storage"),
    ("replica=2", "replica"),
    ("config.serve.on_shutdown=keep", "hands its sandboxes on"),
    ("config.serve.listen=80", "config.serve.listen cannot be set"),
    ("config.serve.cluster.name=other", "config.serve.cluster.name cannot be set"),
])
def test_a_value_that_cannot_work_is_refused(setting, cause):
    result = attempt("helm", "template", CHART, "--values", "-", "--set", setting, document=VALUES)
    assert result.returncode != 0 and cause in result.stderr
