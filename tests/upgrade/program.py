"""One release's command line, and the state that the tests put into a guest."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import harness
from served import SMALL

SANDBOX_OPTIONS = ["--accel", harness.ACCEL, "--memory", SMALL["memory"], "--disk", SMALL["disk"]]

# The count is only in this process's memory, so a right answer shows that the process has survived.
COUNTER = "n=0; while :; do read _ <ask; n=$((n + 1)); echo $n >answer; done"
# Prints the files on the disk and in memory, and the next count.
READ_STATE = "echo >ask; echo $(cat note /dev/shm/note answer)"


def write_state(note):
    """A script that writes the files and the counter's pipes."""
    return f"echo {note} | tee note >/dev/shm/note && mkfifo ask answer"


def state(note, count):
    """What `READ_STATE` prints."""
    return f"{note} {note} {count}\n"


@dataclass
class Program:
    """A `thawbox` with a home folder."""

    path: str
    home: Path

    def attempt(self, *arguments):
        return subprocess.run(
            [self.path, *map(str, arguments)], env={**os.environ, "THAWBOX_HOME": str(self.home)},
            stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=harness.TIMEOUT,
        )

    def __call__(self, *arguments):
        """Returns the output of a call that must succeed."""
        outcome = self.attempt(*arguments)
        assert outcome.returncode == 0, f"{self.path} {arguments} has failed:\n{outcome.stderr}"
        return outcome.stdout

    def refusal(self, *arguments):
        """Returns the message of a call that must fail."""
        outcome = self.attempt(*arguments)
        assert outcome.returncode == 125, outcome
        return outcome.stderr

    def rows(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def states(self):
        """Each sandbox's state, by its name or else its id."""
        return {row["name"] or row["id"]: row["state"] for row in self.rows("ls")}

    def create_counter(self, name):
        """Starts a sandbox whose note is its name and that has counted to 1. Returns its id."""
        sandbox_id = self("create", *SANDBOX_OPTIONS, "--name", name, "--lease", "1h").strip()
        self("exec", name, "--", "sh", "-c", write_state(name))
        self("exec", "-d", name, "--", "sh", "-c", COUNTER)
        assert self.read_state(name) == state(name, 1)
        return sandbox_id

    def read_state(self, sandbox):
        return self("exec", sandbox, "--", "sh", "-c", READ_STATE)

    def read_snapshot(self, name):
        return self("run", "--accel", harness.ACCEL, "--from", name, "--", "sh", "-c", READ_STATE)

    def lifecycle(self, sandbox):
        """The starts, pauses and ends in an audit log, whose chain must be whole."""
        self("audit", "--verify", sandbox)
        events = [json.loads(line)["event"] for line in self("audit", "--json", sandbox).splitlines()]
        return [event for event in events if event in {"start", "pause", "rollback", "gap", "end"}]

    def blobs(self):
        return {path.name for path in (self.home / "blobs").iterdir()}

    def collect_garbage(self):
        """Imports and removes an image, and waits until its blob has been collected."""
        before = self.blobs()
        self("image", "import", "garbage", Path(__file__).parent)
        (added,) = self.blobs() - before
        self("image", "rm", "garbage")
        harness.eventually("garbage has been collected", lambda: added not in self.blobs())
