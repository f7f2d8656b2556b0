import json
import os
from importlib.metadata import distributions
from pathlib import Path

import pytest

import loopback
from harness import Server, forget_foreign_variables, scratch_home

SHOWN_LOG_LINES = 60

forget_foreign_variables()


def pytest_report_header():
    versions = [f"{each.name} {each.version}" for each in distributions() if "e2b" in each.name]
    modules = Path(os.environ.get("NODE_PATH", ""))
    for path in [*modules.glob("e2b*/package.json"), *modules.glob("@e2b/*/package.json")]:
        versions.append("{name} {version} from npm".format_map(json.loads(path.read_text())))
    return "SDKs: " + ", ".join(sorted(versions))


@pytest.fixture(scope="session")
def server():
    """For all the tests that need no settings of their own. They kill what they create."""
    with Server() as server:
        yield server


@pytest.fixture
def home():
    with scratch_home() as folder:
        yield folder


@pytest.fixture(scope="session")
def site_port():
    """The port of a site that answers each request with its path, in quotes and without the slash."""
    with loopback.serve(lambda path, *_: path[1:]) as port:
        yield port


@pytest.fixture(scope="module")
def sdk_server(site_port):
    """Its guests may reach the site as `one.test` and `two.test`, but not as `three.test`."""
    network = {
        "hosts": {f"{name}.test": "127.0.0.1" for name in ["one", "two", "three"]},
        "egress": {"allow": [f"{name}.test:{site_port}" for name in ["one", "two"]]},
    }
    with Server({"network": network}) as server:
        server.wait_until_ready()
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for running in Server.running:
            tail = running.log_text.splitlines()[-SHOWN_LOG_LINES:]
            report.sections.append(("log of thawbox serve", "\n".join(tail)))
    return report
