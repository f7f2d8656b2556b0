"""Mounts and snapshots on real stores that are set up as in production."""

import base64
import hashlib
import json

import pytest

import store
from command_line import SMALL_FLAGS, command_line

LOCK = (
    "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>"
    "<Mode>GOVERNANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>"
)
FILES = """set -e; cd /private; mkdir site; echo old >site/page.tmp; echo '<p>' >>site/page.tmp
    mv site/page.tmp site/page.html; head -c 9M /dev/zero >site/large.json; ln -s page.html site/link
    echo x >site/gone; rm site/gone; ls site; cat site/link"""
FILES_OUTPUT = "large.json\nlink\npage.html\nold\n<p>"
FOLDERS = "set -e; cd /private; mkdir -p site/a/b; mv site moved; test ! -e site; rmdir moved/a/b moved/a"
WRITER = """
with open('/private/moved/page.html', 'a') as page:
    print('mine', file=page, flush=True)
    open('open', 'w')
    open('go').read()
"""


@pytest.fixture
def cli():
    with command_line() as cli:
        cli.variables |= store.CREDENTIALS
        yield cli


def headers(real, key):
    lines = real.request("HEAD", key, "--head").splitlines()[1:-1]
    return {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}


def test_a_bucket_in_another_region_with_a_kms_key_object_lock_and_tags(cli):
    kms = {"MINIO_KMS_SECRET_KEY": "agents-key:" + base64.b64encode(bytes(32)).decode()}
    with store.minio("eu-west-1", ["-H", "x-amz-bucket-object-lock-enabled: true"], **kms) as real:
        checksum = "content-md5: " + base64.b64encode(hashlib.md5(LOCK.encode()).digest()).decode()
        assert real.request("PUT", "?object-lock=", "--data-binary", LOCK, "-H", checksum) is not None
        marks = ["-H", "x-amz-tagging: scan=clean", "-H", "x-amz-meta-owner: ann"]
        assert real.request("PUT", "users/u/upload.tmp", "--data-binary", "{}", *marks) is not None
        elsewhere = ["--s3-endpoint", real.url, "--s3-no-sts", "--s3-mount", "s3://agents/users:/in:ro"]
        assert cli("run", *SMALL_FLAGS, *elsewhere, "--", "cat", "/in/u/upload.tmp") == "{}"
        settings = {**real.settings, "region": real.region, "user": "u", "kms_key": "agents-key"}
        cli.write("box.json", json.dumps({"s3": settings}))
        script = f"{FILES}; mv upload.tmp upload.json"
        assert cli("run", *SMALL_FLAGS, "--config", "box.json", "--", "sh", "-c", script) == FILES_OUTPUT

        for key, kind in [("site/page.html", "text/html"), ("site/large.json", "application/json")]:
            found = headers(real, f"users/u/{key}")
            assert (found["content-type"], found["x-amz-server-side-encryption"]) == (kind, "aws:kms")
            assert found["x-amz-object-lock-mode"] == "GOVERNANCE"
        found = headers(real, "users/u/upload.json")
        assert (found["content-type"], found["x-amz-meta-owner"]) == ("application/json", "ann")
        assert "<Value>clean</Value>" in real.request("GET", "users/u/upload.json?tagging=")


def test_seaweedfs_over_tls_serves_mounts_and_snapshots(cli):
    with store.seaweedfs() as real:
        cli.variables["AWS_ENDPOINT_URL_S3"] = real.url
        url = "s3://agents/saved/work"
        assert "certificate" in cli.attempt("snapshot", "pull", url, "copy").stderr
        cli.variables["AWS_CA_BUNDLE"] = real.certificate
        user = ["--s3-no-sts", "--s3-bucket", "agents", "--s3-user", "auth0|7"]
        first, second = [cli("create", *SMALL_FLAGS, *user) for _ in range(2)]
        assert cli("exec", first, "--", "sh", "-c", FILES) == FILES_OUTPUT
        cli("exec", first, "--", "sh", "-c", FOLDERS)
        assert real.request("GET", "users/auth0..7C7/moved/page.html") == "old\n<p>\n"

        # The later of two writers keeps its bytes beside the other's.
        cli("exec", first, "mkfifo", "go")
        pid = cli("exec", "-d", first, "--", "python3", "-c", WRITER)
        cli("exec", first, "--", "sh", "-c", "until test -e open; do sleep 0.1; done")
        cli("exec", second, "--", "sh", "-c", "echo theirs >/private/moved/page.html")
        cli("exec", first, "--", "sh", "-c", "echo >go")
        assert "Stale file handle" in cli.attempt("attach", first, pid).stderr
        both = cli("exec", first, "--", "sh", "-c", "cat /private/moved/page.html*")
        assert both == "theirs\nold\n<p>\nmine"

        cli("snapshot", "save", first, "work")
        cli("snapshot", "push", "work", url)
        cli.variables["THAWBOX_HOME"] += "-elsewhere"
        assert cli("run", "--from", url, *user, "--", "ls") == "go\nopen"
