"""Runs each example as its README says, against a stand-in for the model's API."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import loopback
from harness import ACCEL, TIMEOUT, PROGRAM, ROOT, eventually, scratch_folder

# The guest has its own, which match its loader.
C_LIBRARY = re.compile(r"lib(c|dl|m|pthread|rt)\.so")

TOTAL_BY_REGION = """set -e; tail -n +2 sales.csv | cut -d, -f2 | sort -u | while read region; do
    echo "$region: $(( $(grep ",$region," sales.csv | cut -d, -f3 | paste -sd+) ))"
done | tee report.md"""


@pytest.fixture
def folder():
    with scratch_folder() as name:
        yield Path(name)


@contextlib.contextmanager
def started(command, folder, variables):
    """A process that is killed when the test ends, or has waited too long for it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env={**os.environ, **variables}, **pipes) as process:
        deadline = threading.Timer(2 * TIMEOUT, process.kill)
        deadline.start()
        try:
            yield process
        finally:
            deadline.cancel()
            process.kill()


def copy_node(folder):
    """Copies this machine's Node and its libraries, so that the guest needs no image from a registry."""
    node = subprocess.check_output(["node", "--print", "process.execPath"], text=True).strip()
    folder.mkdir()
    shutil.copy(node, folder / "node")
    for name, path in re.findall(r"(\S+) => (/.*) \(", subprocess.check_output(["ldd", node], text=True)):
        if not C_LIBRARY.match(name):
            shutil.copy(path, folder / name)


def test_the_tool_backend_warms_up_uploads_analyses_and_downloads(server, folder):
    def sandboxes():
        return {row["sandboxID"] for row in server.request("GET", "/v2/sandboxes").json()}

    example, model, before = ROOT / "examples/tool-backend", loopback.ScriptedModel(), sandboxes()
    model.will_run("cat sales.txt")
    model.will_run(TOTAL_BY_REGION)
    model.will_say("The north leads.")
    with loopback.serve(model.answer) as port:
        api = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}", "ANTHROPIC_API_KEY": "any"}
        command = [sys.executable, example / "analyse.py", example / "sales.csv"]
        with started(command, folder, {**server.client_variables, **api}) as program:
            eventually("a sandbox awaits the question", lambda: program.poll() or sandboxes() - before)
            printed, _ = program.communicate("Which region leads?\n")
    assert program.returncode == 0 and "The north leads." in printed
    assert model.prompt.startswith("Which region leads?") and "/home/user/sales.csv" in model.prompt
    report = "north: 3650\nsouth: 3150\n"
    complaint = "cat: sales.txt: No such file or directory\n"
    assert model.results == [f"{complaint}exit status 1", f"{report}exit status 0"]
    assert (folder / "report.md").read_text() == report
    assert sandboxes() == before


def test_the_agent_in_the_box_streams_its_progress_and_never_has_its_key(folder):
    model, key = loopback.ScriptedModel(), f"sk-ant-{secrets.token_hex(24)}"
    tls, root = loopback.certify("model.test", folder)
    copy_node(folder / "node")
    inspection = "grep MemTotal /proc/meminfo; tr '\\0' '\\n' </proc/$PPID/environ"
    with loopback.serve(model.answer, tls) as port:
        command = [
            PROGRAM, "run", "--config", ROOT / "examples/agent-in-the-box/sandbox.yaml", "--accel", ACCEL,
            "--secret", f"ANTHROPIC_API_KEY@model.test:{port}", "--add-host", "model.test:127.0.0.1",
            "--root-ca", root, "-e", f"ANTHROPIC_BASE_URL=https://model.test:{port}",
            "--image", "default", "-v", "./node:/opt/node:ro", "-e", "LD_LIBRARY_PATH=/opt/node",
            "--", "/opt/node/node", "/agent/agent.mjs", "Look around.",
        ]
        with started(command, folder, {"THAWBOX_HOME": folder / "home", "ANTHROPIC_API_KEY": key}) as program:
            # The model holds back each reply until the progress before it has reached the host.
            events = map(json.loads, program.stdout)
            assert next(events) == {"event": "thinking", "turn": 1}
            model.will_run(inspection)
            assert next(events) == {"event": "running", "command": inspection}
            assert next(events) == {"event": "ran", "status": 0}
            assert next(events) == {"event": "thinking", "turn": 2}
            model.will_say("It is roomy.")
            assert list(events) == [{"event": "done", "answer": "It is roomy."}]
            assert program.wait() == 0

    assert model.prompt == "Look around." and model.keys == [key, key]
    [seen] = model.results
    assert 3 << 20 < int(re.search(r"MemTotal: *(\d+) kB", seen)[1]) <= 4 << 20
    assert re.search(r"^ANTHROPIC_API_KEY=.", seen, re.M) and key not in seen
    files = [path for path in (folder / "home").rglob("*") if path.is_file()]
    assert files and not any(key.encode() in path.read_bytes() for path in files)
