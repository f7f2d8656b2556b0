"""Servers on loopback for a guest to reach. It prints their ports, and ends with its stdin.

It runs in a folder with server.pem and server.key, and serves files and git repositories from there.
"""

import base64
import hashlib
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

released = threading.Event()


class Web(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with open("seen", "a") as seen:
            print(self.path, self.headers["Authorization"], file=seen)
        if self.path.startswith("/repo.git/"):
            self.git(body)
        elif self.path.startswith("/digest"):
            self.reply(200, hashlib.sha256(body).hexdigest().encode())
        elif self.path == "/events":
            self.events()
        elif self.path.startswith("/ending/"):
            self.end_with(self.path.removeprefix("/ending/"))
        elif self.path == "/silent":
            self.close_connection = self.rfile.read() == b""
        elif self.path == "/release":
            released.set()
            self.reply(204)
        elif self.path == "/upgrade":
            self.reply(101 if "Upgrade" in self.headers or "HTTP2-Settings" in self.headers else 204)
        elif self.path == "/socket":
            self.send_response(101)
            self.send_header("Connection", "Upgrade")
            self.send_header("Upgrade", "websocket")
            self.end_headers()
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        else:
            super().do_GET()

    do_POST = do_GET

    def events(self):
        """The second event waits until the client shows that it has had the first."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        released.wait()
        self.wfile.write(b"data: second\n\n")

    def end_with(self, ending):
        """Sends a body that ends with the connection: by a `reset`, a `fin`, or `close_notify` and a FIN."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"body")
        if ending == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        elif ending == "close_notify":
            self.connection.unwrap()

    def git(self, body):
        expected = "Basic " + base64.b64encode(f"agent:{os.environ['TOKEN']}".encode()).decode()
        if self.headers["Authorization"] != expected:
            return self.reply(401, headers=[("WWW-Authenticate", "Basic realm=git")])
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": os.getcwd(), "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent", "REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=variables, capture_output=True)
        head, _, content = output.stdout.partition(b"\r\n\r\n")
        self.reply(200, content, [line.split(": ", 1) for line in head.decode().split("\r\n")])

    def do_CONNECT(self):
        """As a proxy, it knows every name to be loopback."""
        with open("seen", "a") as seen:
            print(self.path, self.headers["Proxy-Authorization"], file=seen)
        server = socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2])))
        self.send_response(200)
        self.end_headers()
        threading.Thread(target=pipe, args=(self.connection, server), daemon=True).start()
        pipe(server, self.connection)
        self.close_connection = True


def pipe(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)


class Raw(socketserver.StreamRequestHandler):
    """Speaks first, and sends back all that it has heard once the client has finished."""

    def handle(self):
        self.wfile.write(b"hello\n")
        self.wfile.write(self.rfile.read())


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        pass


servers = [Server(("127.0.0.1", 0), handler) for handler in (Web, Web, Raw)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
servers[1].socket = tls.wrap_socket(servers[1].socket, server_side=True, do_handshake_on_connect=False)
for each in servers:
    threading.Thread(target=each.serve_forever, daemon=True).start()
print(*(each.server_address[1] for each in servers), flush=True)
sys.stdin.read()
