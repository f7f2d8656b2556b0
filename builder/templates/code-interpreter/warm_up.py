"""Does before the template's snapshot whatever a sandbox's first cell would otherwise have to do."""

import asyncio
import http.client
import json

from tornado.netutil import bind_sockets
from tornado.web import RequestHandler

from contexts import Contexts
from guest_agent import GuestAgent
from python_kernel import PythonKernel
from routes import make_server

TIMEOUT_SECONDS = 600

DRAWING = """
import matplotlib.pyplot as plt, numpy, numpy.random, pandas
plt.plot(numpy.random.rand(3), label="line")
plt.title("title")
plt.legend()
plt.show()
"""

# Each cell, and a field that one of its events must have.
CELLS = [
    (DRAWING, "chart"),
    ("pandas.DataFrame({'number': [1, 2.5], 'text': ['a', 'b']})", "data"),
    ("print('text')\n{'list': [1]}", "json"),
    ("!echo text", "text"),
    ("1 / 0", "traceback"),
    ("1 + 1", "text"),
]


class EmptyAnswer(RequestHandler):  # type: ignore[misc]
    """Stands in for the guest agent, so that the template keeps no variables from its build."""

    def get(self) -> None:
        self.finish("{}")


def run_cell(port: int, code: str, expected_field: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("POST", "/execute", json.dumps({"code": code}))
        answer = connection.getresponse().read().decode()
    finally:
        connection.close()
    if f'"{expected_field}":' not in answer:
        raise RuntimeError(f"the warm-up cell {code!r} gave no {expected_field}:\n{answer}")


async def warm_up(contexts: Contexts, agent: GuestAgent) -> None:
    """Sends the cells over HTTP to a temporary port, which warms up the server's own code too."""
    [socket] = bind_sockets(0, "127.0.0.1")
    port = socket.getsockname()[1]
    server = make_server(contexts, agent, ("/(?:envs|blocked)", EmptyAnswer))
    server.add_socket(socket)
    agent_port, agent.port = agent.port, port
    try:
        for code, expected_field in CELLS:
            await asyncio.to_thread(run_cell, port, code, expected_field)
    finally:
        agent.port = agent_port
        server.stop()
        await server.close_all_connections()
    kernel = contexts.default("python").kernel
    assert isinstance(kernel, PythonKernel)
    await kernel.finish_warm_up()
