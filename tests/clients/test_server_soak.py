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

from harness import ACCEL, TIMEOUT, Server, eventually
from served import SMALL, figure, folders, kill_monitor

CLIENTS = 10
CYCLES = int(os.environ.get("THAWBOX_TEST_CYCLES", 30))
# One in so many sandboxes loses its monitor.
VICTIMS = 10
# The most that the server's memory may grow for each sandbox.
LEAK_PER_SANDBOX = 32 << 10
# With one heap that is trimmed at once, glibc keeps little more than what is in use.
ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.trim_threshold=0"}
# Logs outlive their sandboxes, and the garbage collector notes when it has run.
STAYING = {"audit", "logs", ".collected"}
GONE = "The sandbox was not found: the sandbox was killed or reached its end of life"


def monitor_of(server, sandbox_id):
    return json.loads(server.cli("stats", "--json", sandbox_id).stdout)[0]["monitor_pid"]


def messages(stream):
    while stream:
        end = 5 + int.from_bytes(stream[1:5], "big")
        yield json.loads(stream[5:end])
        stream = stream[end:]


def check_echo(answer, is_victim):
    """A victim's answer may be cut short, but must then say why. Up to there, it is like any other."""
    if is_victim and answer.status_code == 502:
        assert answer.json() == {"code": 502, "message": GONE}
        return
    *events, last = messages(answer.raise_for_status().content)
    seen = [body for event in events for kind, body in event["event"].items() if kind in ["data", "end"]]
    whole = [{"stdout": "aGkK"}, {"exitCode": 0, "exited": True, "status": "exit status 0"}]
    if is_victim and last:
        assert last == {"error": {"code": "unavailable", "message": GONE}} and seen in [[], whole[:1]]
    else:
        assert (seen, last) == (whole, {})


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
    content = b"\0" + len(start).to_bytes(4, "big") + start
    check_echo(client.post("/process.Process/Start", headers=headers, content=content), is_victim)
    if is_victim:
        killer.join()
        eventually("the crash is noticed", lambda: client.get(f"/sandboxes/{name}").status_code == 404)
    assert client.delete(f"/sandboxes/{name}").status_code == (404 if is_victim else 204)
    return name


def soak(server, cycles):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=TIMEOUT) as client:
        with ThreadPoolExecutor(CLIENTS) as clients:
            return list(clients.map(lambda number: cycle(server, client, number), range(cycles)))


def holdings(server):
    """What the server must give back. Its children are the supervisors."""
    process = Path(f"/proc/{server.pid}")
    try:
        children = [pid for task in process.glob("task/*/children") for pid in task.read_text().split()]
    except (FileNotFoundError, ProcessLookupError):
        return None
    files = [path for path in server.home.rglob("*") if path.is_file()]
    stored = [path for path in files if not STAYING & set(path.parts[-2:])]
    return {
        "descriptors": len(os.listdir(process / "fd")),
        "children": len(children),
        "files": sorted(stored),
    }


def memory(server):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10


def test_nothing_is_leaked():
    with Server(SMALL, "--pool", "2", env=ALLOCATOR) as server:
        server.wait_for("ready")
        before = holdings(server)
        names = soak(server, max(2 * CLIENTS, CYCLES // 5))
        eventually("all is given back", lambda: holdings(server) == before)
        warm = memory(server)
        names += soak(server, CYCLES)
        eventually("all is given back", lambda: holdings(server) == before)
        print(f"{len(names)} cycles, {ACCEL}: {before}; {warm >> 10} KiB, then {memory(server) >> 10} KiB")
        assert memory(server) < warm + CYCLES * LEAK_PER_SANDBOX
        assert len(set(names)) == len(names) and folders(server) == []
        stops = [figure(server, f'stops_total{{outcome="{outcome}"}}') for outcome in ["removed", "crashed"]]
        assert sum(stops) == len(names) and stops[1] >= len(names) // VICTIMS
        assert sorted(path.stem for path in (server.home / "audit").glob("*.jsonl")) == sorted(names)
