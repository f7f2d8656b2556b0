"""Runs kubectl, Helm and the other programs of the test cluster."""

import json
import subprocess


def attempt(*arguments, document=None):
    return subprocess.run(arguments, input=json.dumps(document), capture_output=True, text=True)


def call(*arguments, document=None):
    result = attempt(*arguments, document=document)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get(*what):
    return json.loads(call("kubectl", "get", *what, "--output", "json"))


def apply(kind, name, **fields):
    document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
    call("kubectl", "apply", "--filename", "-", document=document)
