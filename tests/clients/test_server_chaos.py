"""Clients start, pause and fork sandboxes while monitors, supervisors and the server are killed at random.

THAWBOX_TEST_OPERATIONS sets how many starts, pauses and forks there are. `pytest -s` prints the figures.
"""

import json
import os
import random
import secrets
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from harness import ACCEL, TIMEOUT, Server, eventually, new_key, scratch_home
from served import SMALL, folders, kill_monitor, supervisors
from store import reserved_ports

CLIENTS = 3
OPERATIONS = int(os.environ.get("THAWBOX_TEST_OPERATIONS", 300))
# Seconds, on average.
KILL_INTERVAL = 4


class Lost(Exception):
    """The sandbox is gone."""


class Soak:
    def __init__(self, client):
        self.client = client
        self.counts = Counter()
        self.victims = set()
        self.lock = threading.Lock()

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def send(self, method, path, **options):
        """As a client must, it asks again while the server is down."""

        def attempt():
            with suppress(httpx.TransportError):
                return self.client.request(method, path, **options)

        return eventually("the server answers", attempt)

    def until_done(self, name, method, path, **options):
        """Only a victim may fail a request. It is then resumed, if it still exists."""

        def attempt():
            answer = self.send(method, path, **options)
            if answer.is_success or "paused already" in answer.text:
                return answer
            assert name in self.victims, (name, path, answer.status_code, answer.text)
            if self.send("POST", f"/sandboxes/{name}/connect", json={}).status_code == 404:
                raise Lost(name)

        return eventually(f"{path} succeeds", attempt)

    def note(self, made, method, **options):
        name = made["sandboxID"]
        headers = {"E2b-Sandbox-Id": name, "X-Access-Token": made["envdAccessToken"]}
        if method == "POST":
            headers["Content-Type"] = "application/octet-stream"
        return self.until_done(name, method, "/files?path=note", headers=headers, **options).text

    def cycle(self):
        mark = secrets.token_hex(8)
        wanted = {"templateID": "base", "timeout": 3600, "metadata": {"cycle": mark}}
        made = self.send("POST", "/sandboxes", json=wanted, headers={"Idempotency-Key": mark})
        if made.is_success:
            self.count("starts")
            self.pause_and_fork(made.json(), mark)
        else:
            # A start can meet a kill too, and must then say so.
            assert made.status_code == 500, made.text
            self.count("failed starts")
        # That finds the forks whose answers a killed server has not sent.
        for each in self.send("GET", "/v2/sandboxes", params={"metadata": f"cycle={mark}"}).json():
            path = f"/sandboxes/{each['sandboxID']}"
            eventually("it is removed", lambda: self.send("DELETE", path).status_code in [204, 404])

    def pause_and_fork(self, made, mark):
        name = made["sandboxID"]
        try:
            self.note(made, "POST", content=mark)
            self.until_done(name, "POST", f"/sandboxes/{name}/pause", json={})
        except Lost:
            return self.count("sandboxes killed before a pause")
        self.count("pauses")
        # From here on, no kill may cost it its note.
        self.until_done(name, "POST", f"/sandboxes/{name}/connect", json={})
        assert self.note(made, "GET") == mark
        [outcome] = self.until_done(name, "POST", f"/sandboxes/{name}/fork", json={}).json()
        if "error" in outcome:
            return self.count("failed forks")
        self.count("forks")
        try:
            assert self.note(outcome["sandbox"], "GET") == mark
        except Lost:
            self.count("forks killed")

    def work(self):
        while sum(self.counts[kind] for kind in ["starts", "pauses", "forks"]) < OPERATIONS:
            self.cycle()

    def kill_part_of_a_sandbox(self, server, part):
        running = [(name, pid) for name, pid in supervisors(server).items() if pid]
        if not running:
            return
        name, pid = random.choice(running)
        self.victims.add(name)
        if part == "supervisor":
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        elif measured := server.cli("stats", "--json", name, check=False).stdout:
            kill_monitor(server, json.loads(measured)[0]["monitor_pid"])
        else:
            return
        self.count(f"{part}s killed")


def processes_of(home):
    def has_home(process):
        with suppress(OSError):
            return f"THAWBOX_HOME={home}\0".encode() in (process / "environ").read_bytes()

    supervising = [each for each in Path("/proc").glob("[0-9]*") if has_home(each)]
    return [each.name for each in supervising if b"supervise" in (each / "cmdline").read_bytes()]


@pytest.mark.slow
def test_nothing_that_was_paused_is_lost_and_nothing_is_left():
    key = new_key()
    with scratch_home() as home, reserved_ports(1) as [port], ExitStack() as servers:

        def start_server():
            flags = ["--listen", f"127.0.0.1:{port}"]
            return servers.enter_context(Server(SMALL, *flags, env={"THAWBOX_API_KEY": key}, home=home))

        server = start_server()
        server.wait_until_ready()
        client = httpx.Client(base_url=server.url, headers={"X-API-Key": key}, timeout=TIMEOUT)
        soak = Soak(client)
        with client, ThreadPoolExecutor(CLIENTS) as threads:
            workers = [threads.submit(soak.work) for _ in range(CLIENTS)]
            while not wait(workers, random.expovariate(1 / KILL_INTERVAL), "FIRST_COMPLETED").done:
                part = random.choice(["monitor", "supervisor", "server"])
                if part == "server":
                    server.kill()
                    servers.close()
                    server = start_server()
                    soak.count("servers killed")
                else:
                    soak.kill_part_of_a_sandbox(server, part)
            for worker in workers:
                worker.result()

        print(f"\n{ACCEL}: {dict(sorted(soak.counts.items()))}")
        eventually("all sandboxes are gone", lambda: not supervisors(server) and not processes_of(home))
        assert [name for name in folders(server) if not name.startswith(".")] == []
        # A listing collects garbage.
        eventually("no blob is left", lambda: not supervisors(server) and not any(Path(home).glob("blobs/*")))
        logs = json.loads(server.cli("audit", "--json").stdout)
        assert len(logs) >= soak.counts["starts"] + soak.counts["forks"]
        assert {log["state"] for log in logs} == {"ended"}
        for name in soak.victims:
            server.cli("audit", "--verify", name)
