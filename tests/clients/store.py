"""Real S3 stores, on loopback by default, each with one empty bucket."""

import contextlib
import json
import os
import re
import socket
import subprocess

from harness import eventually, scratch_folder

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "operator", "AWS_SECRET_ACCESS_KEY": "the-operators-secret"}


class Store:
    def __init__(self, url, region="us-east-1", certificate=None):
        self.url = url
        self.region = region
        self.certificate = certificate
        self.settings = {
            "endpoint": url,
            "bucket": "agents",
            "role_arn": "arn:aws:iam::123456789012:role/sandbox",
        }

    def request(self, method, key, *options):
        """Returns the body, or None if the store refuses."""
        command = ["curl", "-q", "-sf", "--noproxy", "*", "-X", method]
        command += ["--aws-sigv4", f"aws:amz:{self.region}:s3"]
        command += [*options, *(["--cacert", self.certificate] if self.certificate else [])]
        command += ["-u", ":".join(CREDENTIALS.values()), "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        command += [f"{self.url}/agents/{key}"]
        outcome = subprocess.run(command, capture_output=True, errors="replace")
        return outcome.stdout if outcome.returncode == 0 else None


@contextlib.contextmanager
def minio(region=None, bucket_options=(), address="127.0.0.1:0", objects=None, **settings):
    """`objects` may name a folder that outlasts it."""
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
            **({"MINIO_SITE_REGION": region} if region else {}),
            **settings,
        }
        command = ["minio", "server", "--address", address, objects or f"{folder}/objects"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=log) as process:
            try:
                announced = re.compile(r"API: (http://\S+)\s")
                url = eventually(
                    "MinIO listens", lambda: announced.search(os.pread(log.fileno(), 9999, 0).decode())
                )
                store = Store(url[1], region or "us-east-1")
                requests = [("PUT", "", *bucket_options), ("GET", "")]
                eventually("it has a bucket", lambda: [store.request(*each) for each in requests][-1])
                yield store
            finally:
                process.kill()


@contextlib.contextmanager
def reserved_ports(count):
    """While they are held, only a server that sets SO_REUSEADDR and asks for them by number can get them."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in sockets:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in sockets]


@contextlib.contextmanager
def seaweedfs():
    """Over TLS, with a certificate that it has signed itself."""
    parts = [f"-{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]]
    with scratch_folder() as folder, reserved_ports(len(parts)) as ports:
        sign = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -keyout key"
        sign += " -out cert -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run(sign.split(), cwd=folder, check=True, capture_output=True)
        keys = dict(zip(["accessKey", "secretKey"], CREDENTIALS.values()))
        with open(f"{folder}/users.json", "w") as users:
            operator = {"name": "operator", "credentials": [keys], "actions": ["Admin"]}
            json.dump({"identities": [operator]}, users)
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.volumeSizeLimitMB=1024"]
        command += ["-s3.config=users.json", "-s3.cert.file=cert", "-s3.key.file=key", "-s3.port.iceberg=0"]
        command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        command += [f"{flag}={port}" for flag, port in zip(parts, ports)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder}
        with subprocess.Popen(command, cwd=folder, env=variables, **quiet) as process:
            try:
                store = Store(f"https://127.0.0.1:{ports[-2]}", certificate=f"{folder}/cert")
                eventually("it has made a bucket", lambda: store.request("PUT", "") is not None)
                yield store
            finally:
                process.kill()
