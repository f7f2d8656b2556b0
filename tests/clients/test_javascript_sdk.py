"""Runs the tests in `javascript_sdk.mjs`. NODE_PATH must lead to what `requirements/package.json` names."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import TIMEOUT


@pytest.mark.parametrize("package", ["e2b", "e2b-older"])
def test_the_javascript_sdk(sdk_server, site_port, package):
    variables = {"SDK": package, "SITE_PORT": str(site_port), "TIMEOUT": str(TIMEOUT)}
    try:
        subprocess.run(
            ["node", "--test-reporter=spec", Path(__file__).with_name("javascript_sdk.mjs")],
            env={**os.environ, **sdk_server.client_variables, **variables}, check=True, timeout=4 * TIMEOUT,
        )
    finally:
        for left in sdk_server.request("GET", "/v2/sandboxes").json():
            sdk_server.request("DELETE", f"/sandboxes/{left['sandboxID']}")
