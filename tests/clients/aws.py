"""A mock of AWS on loopback: its sources of credentials, and an S3 that only notes who has asked."""

import contextlib
import json
import re
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "the-identity-token"
S3Request = namedtuple("S3Request", "method path key region headers time")


def error(status, code, **headers):
    return status, f"<Error><Code>{code}</Code><Message>mock</Message></Error>", headers


class Aws:
    """Each source's access keys are its name, and how many it has issued."""

    def __init__(self):
        self.url = None
        self.lifetime = 3600
        self.issued = []
        self.requests = []
        self.s3 = lambda request: error(404, "NoSuchKey")

    def issue(self, source):
        self.issued.append(f"{source}{len(self.issued) + 1}")
        return self.issued[-1], time.time() + self.lifetime

    def document(self, source):
        key, end = self.issue(source)
        expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end))
        return {"AccessKeyId": key, "SecretAccessKey": "secret", "Token": "token", "Expiration": expiration}

    def sts(self, form, signer):
        action = form["Action"]
        if action == "AssumeRoleWithWebIdentity" and form["WebIdentityToken"] != TOKEN:
            return 400, f"<ErrorResponse>{error(400, 'InvalidIdentityToken')[1]}</ErrorResponse>", {}
        fields = self.document(f"role-of-{signer}-{form.get('ExternalId', '')}" if signer else "web")
        fields["SessionToken"] = fields.pop("Token")
        inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        result = f"<{action}Result><Credentials>{inner}</Credentials></{action}Result>"
        return 200, f"<{action}Response>{result}</{action}Response>", {}

    def answer(self, method, target, headers, body):
        path = urlsplit(target).path
        signed = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", headers.get("Authorization", ""))
        has_session = headers.get("x-aws-ec2-metadata-token") == TOKEN
        if path == "/latest/api/token":
            return 200, TOKEN, {"x-aws-ec2-metadata-token-ttl-seconds": "21600"}
        if path == "/latest/meta-data/iam/security-credentials/" and has_session:
            return 200, "server", {}
        if path == "/latest/meta-data/iam/security-credentials/server" and has_session:
            return 200, json.dumps({"Code": "Success", **self.document("instance")}), {}
        if path == "/container" and headers.get("Authorization") == TOKEN:
            return 200, json.dumps(self.document("container")), {}
        if path == "/federation/credentials" and headers.get("x-amz-sso_bearer_token") == TOKEN:
            key, end = self.issue("sso")
            fields = {"accessKeyId": key, "secretAccessKey": "secret", "sessionToken": "token"}
            return 200, json.dumps({"roleCredentials": {**fields, "expiration": int(end * 1000)}}), {}
        if (method, path) == ("POST", "/"):
            return self.sts(dict(parse_qsl(body.decode())), signed and signed[1])
        if not signed:
            return error(403, "AccessDenied")
        self.requests.append(S3Request(method, target, signed[1], signed[2], headers, time.monotonic()))
        return self.s3(self.requests[-1])


@contextlib.contextmanager
def aws():
    mock = Aws()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text, headers = mock.answer(self.command, self.path, self.headers, body)
            self.send_response(status)
            for name, value in {"Content-Length": len(text), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode() if self.command != "HEAD" else b"")

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = do_CONNECT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
