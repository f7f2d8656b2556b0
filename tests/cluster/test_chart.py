"""The Helm chart and the container image, on the cluster that scripts/test-cluster starts."""

import base64
import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import ACCEL, ROOT, TIMEOUT, eventually, forget_foreign_variables, new_key

CHART = ROOT / "packaging/helm/thawbox"
VALUES = {
    "image": {"repository": "localhost/thawbox", "pullPolicy": "Never"},
    "config": {"accel": ACCEL, "memory": "128MiB", "disk": "128MiB"},
}
# It keeps its count only in memory.
COUNTER = "n=0; while read _; do n=$((n + 1)); echo $n >answer; done <>ask"

forget_foreign_variables()


def attempt(*arguments, document=None):
    return subprocess.run(arguments, input=json.dumps(document), capture_output=True, text=True)


def call(*arguments, document=None):
    result = attempt(*arguments, document=document)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get(*what):
    return json.loads(call("kubectl", "get", *what, "--output", "json"))


def create(kind, name, **fields):
    document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
    call("kubectl", "create", "--filename", "-", document=document)


class Release:
    def __init__(self, name):
        self.name = name
        self.selector = f"--selector=app.kubernetes.io/instance={name}"
        # Both nodes see this folder, as they would a disk on the network.
        folder = Path(os.environ["CLUSTER"], f"{name}-disk")
        folder.mkdir()
        disk = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "100Gi"}}
        create("PersistentVolume", name, spec={**disk, "hostPath": {"path": str(folder)}})

    def apply(self, *flags):
        call("helm", "upgrade", "--install", self.name, CHART, "--values", "-", *flags, document=VALUES)
        self.url = f"http://{get('service', self.name)['spec']['clusterIP']}:7070"

    def install(self, *flags):
        self.apply(*flags)
        return self.await_pod()

    def uninstall(self):
        call("helm", "uninstall", self.name)
        eventually("its pod has gone", lambda: not get("pods", self.selector)["items"])

    def await_pod(self):
        """Returns the new pod, once the Service leads to it."""
        rollout = attempt("kubectl", "rollout", "status", f"deployment/{self.name}", f"--timeout={TIMEOUT}s")
        assert rollout.returncode == 0, rollout.stderr + self.diagnosis()
        eventually("the Service leads to the pod", lambda: self.status("/readyz") == 200)
        [pod] = get("pods", self.selector)["items"]
        return pod

    def restarts(self):
        return get("pods", self.selector)["items"][0]["status"]["containerStatuses"][0]["restartCount"]

    def diagnosis(self):
        pods = call("kubectl", "describe", "pods", self.selector)
        return pods + attempt("kubectl", "logs", f"deployment/{self.name}").stdout

    def status(self, path):
        try:
            return httpx.get(self.url + path, timeout=1).status_code
        except httpx.TransportError:
            return None

    def key(self):
        return base64.b64decode(get("secret", self.name)["data"]["api-key"]).decode()

    def options(self, key):
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": key, "request_timeout": TIMEOUT}


def test_a_process_outlasts_an_upgrade_a_drain_a_reinstallation_and_a_crash():
    release = Release("thawbox")
    first = release.install()
    key = release.key()
    sandbox = Sandbox.create(timeout=3600, **release.options(key))
    sandbox.commands.run("mkfifo ask answer")
    sandbox.commands.run(COUNTER, background=True, timeout=0).disconnect()

    def count():
        connected = Sandbox.connect(sandbox.sandbox_id, **release.options(key))
        return int(connected.commands.run("echo >ask; cat answer").stdout)

    assert count() == 1
    second = release.install("--set", "config.serve.max_sandboxes=7")
    assert second["metadata"]["name"] != first["metadata"]["name"]
    assert count() == 2
    metrics = httpx.get(f"{release.url}/metrics", headers={"Authorization": f"Bearer {key}"}).text
    assert "thawbox_capacity 7" in metrics

    node = second["spec"]["nodeName"]
    call("kubectl", "drain", node, "--delete-emptydir-data")
    assert release.await_pod()["spec"]["nodeName"] != node
    assert count() == 3
    call("kubectl", "uncordon", node)

    release.uninstall()
    release.install()
    assert count() == 4

    # This kills all in the pod's own PID namespace. The sandbox goes back to its last pause.
    attempt("kubectl", "exec", f"deployment/{release.name}", "--", "sh", "-c", "kill -KILL -1")
    eventually("the container has restarted", lambda: release.restarts() == 1)
    release.await_pod()
    assert count() == 4
    release.uninstall()


def test_a_pod_without_privileges_serves_a_tenant():
    # In the place of a device plugin, which would also hand the device over.
    patch = json.dumps({"status": {"capacity": {"devices.test/kvm": "1"}}})
    call("kubectl", "patch", "node", "node2", "--subresource", "status", "--patch", patch)
    key = new_key()
    create("Secret", "tenants", stringData={"keys": f"research {key}\n"})
    release = Release("confined")
    pod = release.install(
        "--set-json", 'devices={"devices.test/kvm": 1}',
        # The emulated host needs no device, but a user namespace.
        "--set", "config.accel=emulated,seccompProfile.type=Unconfined",
        "--set", "keys.tenantsSecret=tenants,ingress.domain=sandboxes.test",
    )
    assert "privileged" not in pod["spec"]["containers"][0]["securityContext"]
    sandbox = Sandbox.create(**release.options(key))
    assert sandbox.commands.run("python3 -c 'print(6 * 7)'").stdout == "42\n"
    assert sandbox.get_host(80).endswith(".sandboxes.test")
    assert get("ingress", release.name)["spec"]["rules"][0]["host"] == "*.sandboxes.test"
    release.uninstall()


def test_the_server_can_be_reached_while_its_store_is_down():
    release = Release("storeless")
    store = {"endpoint": "http://127.0.0.1:1", "sts": False, "mounts": ["s3://agents/in:/in:ro"]}
    keys = [{"name": name, "value": "test"} for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]]
    release.apply("--set-json", f"config.s3={json.dumps(store)}", "--set-json", f"env={json.dumps(keys)}")
    eventually("the Service leads to the pod", lambda: release.status("/healthz") == 200)
    eventually("the store is missed", lambda: "cannot be used" in httpx.get(f"{release.url}/readyz").text)
    assert release.status("/readyz") == 503
    release.uninstall()


@pytest.mark.parametrize("setting, cause", [
    ("image.repository=", "set image.repository"),
    ("replicas=2", "replicas"),
    ("config.serve.on_shutdown=keep", "end with their pod"),
    ("config.serve.listen=80", "config.serve.listen cannot be set"),
])
def test_a_value_that_cannot_work_is_refused(setting, cause):
    result = attempt("helm", "template", CHART, "--values", "-", "--set", setting, document=VALUES)
    assert result.returncode != 0 and cause in result.stderr
