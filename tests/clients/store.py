"""MinIO on loopback, with one empty bucket."""

import contextlib
import os
import re
import subprocess

from harness import eventually, scratch_folder

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "operator", "AWS_SECRET_ACCESS_KEY": "the-operators-secret"}


class Store:
    def __init__(self, url):
        self.url = url
        self.settings = {
            "endpoint": url,
            "bucket": "agents",
            "role_arn": "arn:aws:iam::123456789012:role/sandbox",
        }

    def request(self, method, key):
        """Returns the body, or None if the store refuses."""
        command = ["curl", "-q", "-sf", "--noproxy", "*", "-X", method, "--aws-sigv4", "aws:amz:us-east-1:s3"]
        command += ["-u", ":".join(CREDENTIALS.values()), "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        outcome = subprocess.run([*command, f"{self.url}/agents/{key}"], capture_output=True, text=True)
        return outcome.stdout if outcome.returncode == 0 else None


@contextlib.contextmanager
def minio():
    with scratch_folder() as folder, open(f"{folder}/log", "w+") as log:
        user, password = CREDENTIALS.values()
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",
        }
        command = ["minio", "server", "--address", "127.0.0.1:0", f"{folder}/objects"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=log) as process:
            try:
                announced = re.compile(r"API: (http://\S+)\s")
                url = eventually(
                    "MinIO listens", lambda: announced.search(os.pread(log.fileno(), 9999, 0).decode())
                )
                store = Store(url[1])
                eventually("MinIO has made a bucket", lambda: store.request("PUT", "") is not None)
                yield store
            finally:
                process.kill()
