"""What the tests of the server's own behaviour share."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

from e2b import Sandbox

from harness import ACCEL, TIMEOUT, PROGRAM, Server, eventually

# The same shape as in the tests of the command line, so that it needs no base snapshot of its own.
SMALL = {"memory": "64m", "disk": "128m"}


def options(server, key=None):
    return {**server.sdk, "api_key": key or server.key, "request_timeout": TIMEOUT}


def create(server, template=None, key=None, **more):
    return Sandbox.create(template, **options(server, key), **more)


def successor(server, config, *flags, env=None):
    """The next server, with the home folder and the key of `server`."""
    return Server(config, *flags, env={"THAWBOX_API_KEY": server.key, **(env or {})}, home=server.home)


def state(server, sandbox_id):
    return server.request("GET", f"/sandboxes/{sandbox_id}").json().get("state")


def supervisors(server):
    """The process id of each sandbox's supervisor, which is None for a paused one."""
    return {row["id"]: row["pid"] for row in json.loads(server.cli("ls", "--json").stdout)}


def has_exited(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def hang(server, *sandbox_ids):
    """Has each guest's root freeze its agent, which takes no CPU."""

    def is_silent(sandbox_id):
        variables = {**os.environ, "THAWBOX_HOME": str(server.home)}
        try:
            subprocess.run([PROGRAM, "ps", sandbox_id], env=variables, capture_output=True, timeout=5)
        except subprocess.TimeoutExpired:
            return True

    group = "/sys/fs/cgroup/stuck"
    script = f"mkdir {group}; echo 1 >{group}/cgroup.procs; sleep 2; echo 1 >{group}/cgroup.freeze"
    for sandbox_id in sandbox_ids:
        server.cli("exec", "-d", "-u", "root", sandbox_id, "--", "sh", "-c", script)
    eventually("the guests hang", lambda: all(map(is_silent, sandbox_ids)))


def run(sandbox, command, **more):
    return sandbox.commands.run(command, timeout=TIMEOUT, **more).stdout


def refusal(answer):
    """The status and the message of an answer that has E2B's form of an error."""
    assert answer.json()["code"] == answer.status_code, answer.text
    return answer.status_code, answer.json()["message"]


def figure(server, name):
    """The value of a metric, whose name includes its labels."""
    found = re.search(rf"^thawbox_{re.escape(name)} (\S+)$", server.request("GET", "/metrics").text, re.M)
    return float(found[1]) if found else 0


def await_pooled(server, count):
    eventually(f"{count} guests wait", lambda: figure(server, 'sandboxes{state="pooled"}') == count)


def kill_monitor(server, pid):
    if ACCEL == "kvm":
        os.kill(pid, signal.SIGKILL)
    else:
        server.cli("emulate", "--confined", "--", "sh", "-c", f"kill -9 {pid}", check=False)


def events(server, sandbox_id):
    return [json.loads(line) for line in server.cli("audit", "--json", sandbox_id).stdout.splitlines()]


def folders(server):
    return sorted(path.name for path in Path(server.home, "sandboxes").iterdir())
