"""Runs `thawbox serve` as an operator would, and cleans up afterwards."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.path.abspath(os.environ.get("THAWBOX_PROGRAM") or ROOT / "target/release/thawbox")

# Seconds. Enough to wait for another test's base snapshot on a busy emulated host.
TIMEOUT = 240

FOREIGN_VARIABLE = re.compile(r"(AWS|E2B|ANTHROPIC|LANGCHAIN|LANGSMITH)_.*|.*_PROXY|THAWBOX_API_KEY.*", re.I)


def has_hardware_kvm():
    flags = Path("/proc/cpuinfo").read_text().split()
    return os.access("/dev/kvm", os.R_OK | os.W_OK) and ("svm" in flags or "vmx" in flags)


ACCEL = "kvm" if has_hardware_kvm() else "emulated"


def forget_foreign_variables():
    """The proxies and credentials of whoever runs the tests must not be used."""
    for name in list(os.environ):
        if FOREIGN_VARIABLE.fullmatch(name):
            del os.environ[name]


def eventually(what, condition, interval=None):
    """Polls until `condition` gives something true, and returns that. Fails the test if it never does."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < TIMEOUT, f"gave up waiting until {what}"
        time.sleep(interval or min(max(waited / 10, 0.001), 0.1))
    return result


def new_key():
    return "e2b_" + secrets.token_hex(20)


def scratch_folder():
    """A context manager. It is on the cache's file system, so that images are linked instead of copied."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    base = cache if cache.is_absolute() else Path.home() / ".cache"
    base.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="thawbox-test-", dir=base)


def remove_sandboxes(home):
    def attempt(*arguments):
        variables = {**os.environ, "THAWBOX_HOME": str(home)}
        return subprocess.run([PROGRAM, *arguments], env=variables, capture_output=True, timeout=TIMEOUT)

    for row in json.loads(attempt("ls", "--json").stdout or "[]"):
        attempt("rm", "--discard", row["id"])


@contextmanager
def scratch_home():
    """A home folder for several servers in turn. Sandboxes outlive those, so they are removed here."""
    with scratch_folder() as home:
        try:
            yield home
        finally:
            remove_sandboxes(home)


def without_aws(folder):
    """This process's variables without its AWS settings. The files of profiles are in `folder`."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
        "AWS_CONFIG_FILE": f"{folder}/aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{folder}/credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        # A store that is down for good would otherwise cost each request 30 s.
        "AWS_MAX_ATTEMPTS": "6",
    }


class Server:
    """A context manager for one `thawbox serve`, which is listening once it has been entered.

    In `env`, None removes a variable. A `home` that is given keeps its sandboxes: see `scratch_home`.
    """

    running = []

    def __init__(self, config=None, *flags, env=None, home=None):
        self._scratch = scratch_folder()
        self._owns_home = home is None
        self._flags = [str(flag) for flag in flags]
        self.folder = Path(self._scratch.name)
        self.home = Path(home or self.folder / "home")
        (self.folder / "config.json").write_text(json.dumps(config or {}, default=str))
        variables = {
            **without_aws(self.folder),
            "THAWBOX_API_KEY": new_key(),
            "THAWBOX_HOME": self.home,
            **(env or {}),
        }
        self._variables = {name: str(value) for name, value in variables.items() if value is not None}
        self.key = self._variables.get("THAWBOX_API_KEY")

    def __enter__(self):
        command = [PROGRAM, "serve", "--config", "config.json", *self._flags]
        for flag, default in [("--listen", "127.0.0.1:0"), ("--accel", ACCEL)]:
            if flag not in self._flags:
                command += [flag, default]
        with open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=self._variables, stdin=subprocess.DEVNULL, stderr=log
            )
        self.pid = self._process.pid
        Server.running.append(self)
        try:
            self.url = self.wait_for("listening")["url"]
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            self.stop()
        finally:
            self.kill()
            Server.running.remove(self)
            self._final_log = self.log_text
            if failure:
                print(f"--- log of thawbox serve\n{self.log_text}", file=sys.stderr)
            if self._owns_home:
                remove_sandboxes(self.home)
            self._scratch.cleanup()

    @property
    def sdk(self):
        """Keyword arguments for the Python SDK."""
        return {"api_key": self.key, "api_url": self.url, "sandbox_url": self.url}

    @property
    def client_variables(self):
        """The same, for the environment of another process."""
        return {f"E2B_{name.upper()}": value for name, value in self.sdk.items()}

    @property
    def log_text(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else self._final_log

    @property
    def log(self):
        """The JSON lines that have been logged so far."""
        return [json.loads(line) for line in self.log_text.split("\n")[:-1] if line.startswith("{")]

    def wait_for(self, event):
        """Returns the first line of the log with this `event`."""

        def find():
            status = self._process.poll()
            line = next((line for line in self.log if line.get("event") == event), None)
            assert line or status is None, f"the server has exited with {status}:\n{self.log_text}"
            return line

        return eventually(f"the server logs {event}", find)

    def wait_until_ready(self):
        eventually("the pools are filled", lambda: self.request("GET", "/readyz").status_code == 200)

    def request(self, method, path, headers=None, **options):
        """Sends a request with the key. The options are those of `httpx.request`."""
        headers = {**({"X-API-Key": self.key} if self.key else {}), **(headers or {})}
        return httpx.request(method, self.url + path, headers=headers, **{"timeout": TIMEOUT, **options})

    def cli(self, *arguments, check=True):
        """Runs thawbox on the server's sandboxes, and returns a `CompletedProcess` with text."""
        outcome = subprocess.run(
            [PROGRAM, *map(str, arguments)], cwd=self.folder, env=self._variables,
            stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT,
        )
        assert not check or outcome.returncode == 0, f"thawbox {arguments} has failed:\n{outcome.stderr}"
        return outcome

    def kill(self):
        self._process.kill()
        self._process.wait()

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self._process.send_signal(signal.SIGTERM)
        return self._process.wait(TIMEOUT)
