"""Has the release fill one home folder, and gives each test a copy. `scripts/test-upgrade` runs this."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from e2b import Sandbox

import harness
from program import COUNTER, READ_STATE, Program, state, write_state
from served import SMALL, create, options, run

RELEASED_PROGRAM = os.environ["THAWBOX_RELEASED_PROGRAM"]

harness.forget_foreign_variables()


@dataclass
class ServedSandbox:
    """What a client of the release's server has kept."""

    id: str
    token: str


@dataclass
class Stored:
    """The release's home folder, and what the release has said about it."""

    home: Path
    api_key: str
    paused_by_client: ServedSandbox
    paused_by_shutdown: ServedSandbox
    # Of the sandbox that the snapshots were saved from, which is gone.
    audit_log: str
    snapshots: list
    images: list


def store_snapshots(released):
    released.create_counter("origin")
    released("snapshot", "save", "origin", "parent")
    assert released.read_state("origin") == state("origin", 2)
    released("snapshot", "save", "origin", "child")
    released("rm", "origin")


def store_image(released, tree):
    (tree / "bin").mkdir()
    source = harness.ROOT / "tests/vm/imports/report.c"
    subprocess.run(["gcc", "-static", "-o", tree / "bin/report", source], check=True)
    released("image", "import", "tool", tree)


def start_counter(sandbox, note):
    run(sandbox, write_state(note))
    sandbox.commands.run(COUNTER, background=True, timeout=0).disconnect()
    assert run(sandbox, READ_STATE) == state(note, 1)
    return ServedSandbox(sandbox.sandbox_id, sandbox.connection_config.sandbox_headers["X-Access-Token"])


def store_served_sandboxes(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "PROGRAM", RELEASED_PROGRAM)
        with harness.Server(SMALL, home=home) as server:
            sandbox = create(server, timeout=3600, metadata={"role": "kept"}, envs={"COLOR": "blue"})
            paused_by_client = start_counter(sandbox, "client")
            assert sandbox.pause()
            session = server.request("PUT", "/v1/sessions/chat", json={"user": "u1"}).json()
            sandbox = Sandbox.connect(session["sandbox_id"], **options(server))
            paused_by_shutdown = start_counter(sandbox, "session")
            assert server.stop() == 0
    return server.key, paused_by_client, paused_by_shutdown


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    with harness.scratch_home() as home:
        released = Program(RELEASED_PROGRAM, Path(home))
        store_snapshots(released)
        released.create_counter("sleeper")
        released("pause", "sleeper")
        store_image(released, tmp_path_factory.mktemp("image"))
        served = store_served_sandboxes(released.home)
        audit_log = released("audit", "--json", "origin")
        listings = [released.rows(kind, "ls") for kind in ["snapshot", "image"]]
        yield Stored(released.home, *served, audit_log, *listings)


def link_or_copy(source, destination):
    """Blobs are large, and never change."""
    copy = os.link if Path(source).parent.name == "blobs" else shutil.copy2
    copy(source, destination)


@pytest.fixture
def home(stored):
    with harness.scratch_home() as home:
        shutil.copytree(stored.home, home, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)
        yield Path(home)


@pytest.fixture
def released(home):
    return Program(RELEASED_PROGRAM, home)


@pytest.fixture
def current(home):
    """This checkout's program, after a garbage collection that has kept all that the release stored."""
    program = Program(harness.PROGRAM, home)
    blobs = program.blobs()
    program.collect_garbage()
    assert program.blobs() == blobs
    return program
