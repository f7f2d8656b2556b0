"""Many clients create, use and kill sandboxes while monitors are killed at random. Nothing may be left.

THAWBOX_TEST_CYCLES sets how many cycles there are. With `pytest -s`, the figures are printed.
"""

import json
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from harness import ACCEL, PATIENCE, Server, eventually
from served import SMALL, figure, folders, kill_monitor

CLIENTS = 10
CYCLES = int(os.environ.get("THAWBOX_TEST_CYCLES", 30))
# One in so many sandboxes loses its monitor.
VICTIMS = 10
# The allocator keeps some of what it has once needed.
MEMORY_SLACK = 8 << 20


def monitor_of(server, sandbox_id):
    return json.loads(server.cli("stats", "--json", sandbox_id).stdout)[0]["monitor_pid"]


def cycle(server, client, number):
    made = client.post("/v2/sandboxes", json={"templateID": "base"}).raise_for_status().json()
    name, is_victim = made["sandboxID"], number % VICTIMS == 0
    monitor = monitor_of(server, name) if is_victim else None
    if is_victim:
        killer = threading.Timer(random.random() / 2, kill_monitor, [server, monitor])
        killer.start()
    start = json.dumps({"process": {"cmd": "echo", "args": ["hi"]}}).encode()
    headers = {
        "E2b-Sandbox-Id": name,
        "X-Access-Token": made["envdAccessToken"],
        "Content-Type": "application/connect+json",
    }
    try:
        content = b"\0" + len(start).to_bytes(4, "big") + start
        assert (
            b'"stdout":"aGkK"'
            in client.post("/process.Process/Start", headers=headers, content=content).content
        )
    except AssertionError:
        assert is_victim
    if is_victim:
        killer.join()
        eventually("the crash is noticed", lambda: client.get(f"/sandboxes/{name}").status_code == 404)
    assert client.delete(f"/sandboxes/{name}").status_code == (404 if is_victim else 204)
    return name


def soak(server, cycles):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=PATIENCE) as client:
        with ThreadPoolExecutor(CLIENTS) as clients:
            return list(clients.map(lambda number: cycle(server, client, number), range(cycles)))


def holdings(server):
    """What the server must give back. A monitor ends with its descriptor, and on KVM it is a child too."""
    process = Path(f"/proc/{server.pid}")
    try:
        children = [pid for task in process.glob("task/*/children") for pid in task.read_text().split()]
    except (FileNotFoundError, ProcessLookupError):
        return None
    stored = [path for path in server.home.rglob("*") if path.is_file() and path.parent.name != "audit"]
    return {
        "descriptors": len(os.listdir(process / "fd")),
        "children": len(children),
        "files": sorted(stored),
    }


def memory(server):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10


def test_nothing_is_leaked():
    with Server(SMALL, "--pool", "2") as server:
        server.wait_for("ready")
        before = holdings(server)
        names = soak(server, max(CLIENTS, CYCLES // 5))
        warm = memory(server)
        names += soak(server, CYCLES)
        eventually("all is given back", lambda: holdings(server) == before)
        print(f"{len(names)} cycles, {ACCEL}: {before}; {warm >> 10} KiB, then {memory(server) >> 10} KiB")
        assert memory(server) < warm + MEMORY_SLACK
        assert len(set(names)) == len(names) and folders(server) == []
        stops = [figure(server, f'stops_total{{outcome="{outcome}"}}') for outcome in ["removed", "crashed"]]
        assert sum(stops) == len(names) and stops[1] >= len(names) // VICTIMS
        assert sorted(path.stem for path in (server.home / "audit").glob("*.jsonl")) == sorted(names)
