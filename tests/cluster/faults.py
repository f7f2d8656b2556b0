"""Breaks parts of the test cluster, for the length of a `with`."""

import itertools
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import eventually
from programs import attempt, call
from release import STORE_ADDRESS
from store import minio

CLUSTER = Path(os.environ["CLUSTER"])
# The API server, the first node, and its pods.
THE_REST = ["10.77.0.1", "10.77.0.11", "10.88.1.0/24"]


class StoreServer(ExitStack):
    """A context manager for the cluster's MinIO."""

    def __enter__(self):
        self.store = self.enter_context(minio(address=STORE_ADDRESS, objects=CLUSTER / "objects"))
        return self

    @contextmanager
    def killed(self):
        self.close()
        try:
            yield
        finally:
            self.__enter__()


def pid_of(name):
    return int((CLUSTER / f"{name}.pid").read_text())


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def second_node_cut_off():
    """It still reaches the store and the observer, as a node would that has only lost its cluster."""

    def change(verb):
        for direction, addresses in itertools.product(["from", "to"], THE_REST):
            call("ip", "-netns", "node2", "rule", verb, direction, addresses, "blackhole")

    change("add")
    try:
        yield
    finally:
        change("delete")


@contextmanager
def second_node_killed():
    """All of its processes end at once, and its cable is pulled."""
    call("ip", "link", "set", "cable2", "down")
    os.kill(pid_of("node2"), signal.SIGKILL)
    try:
        yield
    finally:
        call("ip", "link", "set", "cable2", "up")
        with open(CLUSTER / "node2.log", "a") as log:
            command = ["nsenter", "--net=/run/netns/node2", Path(__file__).with_name("node"), "2"]
            node = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        (CLUSTER / "node2.pid").write_text(str(node.pid))
        health = ["kubectl", "get", "--raw", "/api/v1/nodes/node2/proxy/healthz"]
        eventually("its kubelet answers", lambda: attempt(*health).returncode == 0, interval=1)
