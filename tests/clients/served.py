"""What the tests of the server's own behaviour share."""

import json
import os
import re
import signal
from pathlib import Path

from e2b import Sandbox

from harness import ACCEL, PATIENCE

# The same shape as in the tests of the command line, so that it needs no template of its own.
SMALL = {"memory": "64m", "disk": "128m"}


def options(server, key=None):
    return {**server.sdk, "api_key": key or server.key, "request_timeout": PATIENCE}


def create(server, template=None, key=None, **more):
    return Sandbox.create(template, **options(server, key), **more)


def run(sandbox, command, **more):
    return sandbox.commands.run(command, timeout=PATIENCE, **more).stdout


def refusal(answer):
    """The status and the message of an answer that has E2B's form of an error."""
    assert answer.json()["code"] == answer.status_code, answer.text
    return answer.status_code, answer.json()["message"]


def figure(server, name):
    """The value of a metric, whose name includes its labels."""
    found = re.search(rf"^thawbox_{re.escape(name)} (\S+)$", server.request("GET", "/metrics").text, re.M)
    return float(found[1]) if found else 0


def kill_monitor(server, pid):
    if ACCEL == "kvm":
        os.kill(pid, signal.SIGKILL)
    else:
        server.cli("emulate", "--", "sh", "-c", f"kill -9 {pid}", check=False)


def events(server, sandbox_id):
    return [json.loads(line) for line in server.cli("audit", "--json", sandbox_id).stdout.splitlines()]


def folders(server):
    return sorted(path.name for path in Path(server.home, "sandboxes").iterdir())
