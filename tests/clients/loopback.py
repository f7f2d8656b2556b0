"""Servers on loopback, for guests and examples to reach."""

import contextlib
import json
import queue
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import TIMEOUT


@contextlib.contextmanager
def serve(answer, tls=None, address=("127.0.0.1", 0)):
    """Yields the port. `answer` gets a request's path, headers and body, and returns the reply as JSON."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_):
            pass

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = json.dumps(answer(self.path, self.headers, body)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

    with ThreadingHTTPServer(address, Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def certify(name, folder):
    """Returns a server's TLS context for `name`, and the file of the root that has signed its certificate."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in [
        "-subj /CN=root -keyout root.key -out root.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA root.pem -CAkey root.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{name}",
    ]:
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context, folder / "root.pem"


class ScriptedModel:
    """A stand-in for Anthropic's Messages API. Each request waits for the test to say what the reply is."""

    def __init__(self):
        self.keys = []
        self._requests = []
        self._replies = queue.Queue()

    def will_run(self, command):
        call = {"type": "tool_use", "name": "bash", "input": {"command": command}}
        self._replies.put(("tool_use", call))

    def will_say(self, text):
        self._replies.put(("end_turn", {"type": "text", "text": text}))

    def answer(self, path, headers, body):
        request = json.loads(body)
        assert path == "/v1/messages" and headers["anthropic-version"]
        assert [tool["name"] for tool in request["tools"]] == ["bash"]
        self.keys.append(headers["x-api-key"])
        self._requests.append(request)
        stop_reason, block = self._replies.get(timeout=TIMEOUT)
        number = len(self._requests)
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": [{**block, "id": f"toolu_{number}"} if stop_reason == "tool_use" else block],
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    @property
    def prompt(self):
        return self._requests[0]["messages"][0]["content"]

    @property
    def results(self):
        """What the client has reported for each command, in order."""
        turns = self._requests[-1]["messages"]
        pairs = [(call["content"][0], told["content"][0]) for call, told in zip(turns[1::2], turns[2::2])]
        assert all(told["tool_use_id"] == call["id"] for call, told in pairs)
        return [told["content"] for _, told in pairs]
