"""Runs `thawbox` with a home folder and AWS settings of its own."""

import contextlib
import subprocess
from pathlib import Path

from harness import PROGRAM, TIMEOUT, remove_sandboxes, scratch_folder, without_aws

SMALL_FLAGS = ["--memory", "64m", "--disk", "128m"]


class CommandLine:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.variables = {**without_aws(folder), "THAWBOX_HOME": f"{folder}/home"}

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def attempt(self, *arguments):
        options = {"cwd": self.folder, "env": self.variables, "timeout": TIMEOUT, "stdin": subprocess.DEVNULL}
        return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, **options)

    def __call__(self, *arguments):
        """Returns the output of a command that must succeed."""
        outcome = self.attempt(*arguments)
        assert outcome.returncode == 0, outcome.stderr
        return outcome.stdout.strip()


@contextlib.contextmanager
def command_line():
    with scratch_folder() as folder:
        try:
            yield CommandLine(folder)
        finally:
            remove_sandboxes(f"{folder}/home")
