"""An installation of the Helm chart, and its pods."""

import base64
import json

import httpx
from e2b import Sandbox

from harness import ACCEL, ROOT, TIMEOUT, eventually, new_key
from programs import apply, attempt, call, get
from served import figure
from store import CREDENTIALS

CHART = ROOT / "packaging/helm/thawbox"
OUTSIDE = "10.77.0.2"
STORE_ADDRESS = f"{OUTSIDE}:9000"
OBSERVER_PORT = 7000
# That of a tenant which may run two sandboxes.
RED = new_key()

VALUES = {
    "image": {"repository": "localhost/thawbox", "pullPolicy": "Never"},
    "storage": "s3://agents/cluster",
    "envFrom": [{"secretRef": {"name": "store"}}],
    "keys": {"tenantsSecret": "tenants"},
    "config": {
        "accel": ACCEL,
        "memory": "128MiB",
        "disk": "128MiB",
        "network": {
            "hosts": {"observer.test": OUTSIDE},
            "egress": {"allow": [f"observer.test:{OBSERVER_PORT}"]},
        },
        "s3": {
            "endpoint": f"http://{STORE_ADDRESS}",
            "sts": False,
            "mounts": ["s3://agents/shared:/shared:rw"],
        },
        "serve": {
            "max_sandboxes": 4,
            "tenants": {"default": {"pools": {"default": 1}}, "red": {"ceiling": {"sandboxes": 2}}},
        },
    },
}


class Endpoint:
    """A pod, or the Service."""

    def __init__(self, address, key):
        self.url = f"http://{address}:7070"
        self.key = key

    def options(self, key=None):
        """Keyword arguments for the Python SDK."""
        urls = {"api_url": self.url, "sandbox_url": self.url}
        return {**urls, "api_key": key or self.key, "request_timeout": TIMEOUT}

    def create(self, template=None, key=None, **more):
        return Sandbox.create(template, **{"timeout": 3600, **more}, **self.options(key))

    def connect(self, sandbox):
        return Sandbox.connect(sandbox.sandbox_id, timeout=3600, **self.options())

    def request(self, method, path, key=None, **more):
        headers = {"X-API-Key": key or self.key, **more.pop("headers", {})}
        return httpx.request(method, self.url + path, headers=headers, **{"timeout": TIMEOUT, **more})

    def status(self, path):
        try:
            return self.request("GET", path, timeout=1).status_code
        except httpx.TransportError:
            return None

    def count(self, event):
        return figure(self, f'cluster_events_total{{event="{event}"}}')

    def await_pool(self):
        eventually("a guest waits", lambda: figure(self, 'sandboxes{state="pooled"}') > 0)


class Pod(Endpoint):
    def __init__(self, pod, key):
        super().__init__(pod["status"]["podIP"], key)
        self.address = pod["status"]["podIP"]
        self.name = pod["metadata"]["name"]
        self.node = pod["spec"]["nodeName"]

    def create_here(self, **more):
        """A guest in its own pool is a pod's first choice."""
        self.await_pool()
        return self.create(**more)

    def run(self, *command):
        return call("kubectl", "exec", self.name, "--", *command)

    def log(self, *flags):
        lines = call("kubectl", "logs", self.name, *flags).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def restarts(self):
        return get("pod", self.name)["status"]["containerStatuses"][0]["restartCount"]


class Release:
    """A context manager that installs it, with these flags for Helm."""

    installed = []

    def __init__(self, name, *flags):
        self.name = name
        self.flags = flags
        self.selector = f"--selector=app.kubernetes.io/instance={name}"

    def __enter__(self):
        # A store that is down would otherwise cost each request 30 s.
        variables = {**CREDENTIALS, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "4"}
        apply("Secret", "store", stringData=variables)
        apply("Secret", "tenants", stringData={"keys": f"red {RED}\n"})
        Release.installed.append(self)
        self.upgrade()
        return self

    def __exit__(self, *_):
        Release.installed.remove(self)
        self.uninstall()

    def upgrade(self, *flags):
        command = ["helm", "upgrade", "--install", self.name, CHART, "--values", "-", *self.flags, *flags]
        call(*command, document=VALUES)
        self.key = base64.b64decode(get("secret", self.name)["data"]["api-key"]).decode()
        self.service = Endpoint(get("service", self.name)["spec"]["clusterIP"], self.key)

    def uninstall(self):
        call("helm", "uninstall", self.name)
        eventually("its pods have gone", lambda: not get("pods", self.selector)["items"])

    def await_pods(self):
        """Returns them by node, once all are ready and the old ones have gone."""

        def settled():
            deployment = get("deployment", self.name)
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            pods = get("pods", self.selector)["items"]
            counts = {len(pods), status.get("updatedReplicas"), status.get("readyReplicas")}
            is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            is_ending = any("deletionTimestamp" in pod["metadata"] for pod in pods)
            servers = [server for server in self.objects("servers").values() if server["ready"]]
            return is_current and not is_ending and counts == {wanted} and len(servers) == wanted and pods

        pods = eventually("the pods are ready", settled, interval=1)
        eventually("the Service leads to them", lambda: self.service.status("/healthz") == 200)
        return sorted((Pod(pod, self.key) for pod in pods), key=lambda pod: pod.node)

    def spread(self):
        """Returns a pod on each node."""
        first, second = self.await_pods()
        if first.node == second.node:
            call("kubectl", "delete", "pod", second.name)
            first, second = self.await_pods()
        assert first.node != second.node
        return first, second

    def objects(self, plural):
        """Their specs, by name."""
        listing = get(f"{plural}.thawbox.internal", f"--selector=thawbox.internal/cluster={self.name}")
        return {item["metadata"]["name"]: item["spec"] for item in listing["items"]}

    def record(self, sandbox):
        return self.objects("sandboxes").get(sandbox.sandbox_id)

    def remove_sandboxes(self):
        for sandbox_id, record in self.objects("sandboxes").items():
            key = RED if record["tenant"] == "red" else None
            self.service.request("DELETE", f"/sandboxes/{sandbox_id}", key)

    def diagnosis(self):
        objects = attempt("kubectl", "get", "pods,servers,sandboxes", "--output", "wide").stdout
        logs = ["kubectl", "logs", self.selector, "--prefix", "--tail=80", "--request-timeout=5s"]
        return objects + attempt(*logs, "--previous").stdout + attempt(*logs).stdout
