"""Starts IPython's kernel and speaks Jupyter's protocol to it.

jupyter_client's kernel manager is not used, because it polls the process and sends heartbeats.
"""

import asyncio
import json
import os
import site
import sys
from contextlib import suppress
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

import events
from events import Event
from kernel import FOLDER, Cell, Kernel

# With the ipc transport, a port number is the suffix of a socket's path.
PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
RECONNECT_MS = 20
SUBSCRIPTION_RETRY_SECONDS = 0.05


class PythonKernel(Kernel):
    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        super().__init__(cwd, variables)
        # Only this account can open the folder with the sockets, so messages need no signature.
        self._folder = TemporaryDirectory(prefix="code-interpreter-", ignore_cleanup_errors=True)
        self._session = Session(key=b"")
        self._shell = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        self._iopub = zmq.asyncio.Context.instance().socket(zmq.SUB)
        self._subscribed = asyncio.Event()
        self._is_running_cell = False
        self._messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    async def finish_warm_up(self) -> None:
        """Makes the kernel forget the cells so far."""

        async def discard(_: Event) -> None:
            pass

        await self._unless_exited(self._execute(Cell("", discard, {}, {}), {"finish_warm_up": True}))

    async def _launch(self) -> None:
        # Python leaves this folder out of `sys.path` if it is missing, and `pip install` writes there.
        with suppress(OSError):
            os.makedirs(site.getusersitepackages(), exist_ok=True)
        prefix = f"{self._folder.name}/socket"
        connection_file = f"{self._folder.name}/connection.json"
        with open(connection_file, "w") as file:
            json.dump({"transport": "ipc", "ip": prefix, "key": "", **PORTS}, file)
        script = str(FOLDER / "python_kernel_main.py")
        await self._spawn(sys.executable, script, "-f", connection_file, stdin=DEVNULL, stdout=DEVNULL)

        # With a limit on this queue, the kernel would drop messages.
        self._iopub.setsockopt(zmq.RCVHWM, 0)
        self._iopub.setsockopt(zmq.SUBSCRIBE, b"")
        for socket, port in [(self._shell, "shell_port"), (self._iopub, "iopub_port")]:
            socket.setsockopt(zmq.RECONNECT_IVL, RECONNECT_MS)
            socket.connect(f"ipc://{prefix}-{PORTS[port]}")
        self._tasks.append(asyncio.create_task(self._receive_broadcasts()))

    async def _wait_until_ready(self) -> None:
        # Broadcasts are lost until the subscription has reached the kernel. Each request causes some.
        while not self._subscribed.is_set():
            await self._send("kernel_info_request", {}, {})
            await self._shell.recv_multipart()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._subscribed.wait(), SUBSCRIPTION_RETRY_SECONDS)
        self._tasks.append(asyncio.create_task(self._discard_replies()))
        self._tasks.append(asyncio.create_task(self._disconnect_at_exit()))

    async def _run(self, cell: Cell, changes: dict[str, str | None]) -> Event | None:
        return await self._execute(cell, {"changes": changes, "variables": cell.cell_variables})

    async def _execute(self, cell: Cell, metadata: dict[str, Any]) -> Event | None:
        request = {"code": cell.code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        error = None
        self._messages = asyncio.Queue()
        self._is_running_cell = True
        try:
            request_id = await self._send("execute_request", request, {"thawbox": metadata})
            while True:
                message = await self._messages.get()
                kind, content = message["msg_type"], message["content"]
                is_ours = message["parent_header"].get("msg_id") == request_id
                if kind == "status" and is_ours and content["execution_state"] == "idle":
                    return error
                if kind == "execute_input" and is_ours:
                    await cell.announce_start(content["execution_count"])
                elif kind == "stream":
                    # Also from a thread that an earlier cell started: this cell may be using it.
                    await cell.emit(events.output(content["name"], content["text"]))
                elif kind in ("execute_result", "display_data", "update_display_data"):
                    await cell.emit(events.result(content["data"], kind == "execute_result"))
                elif kind == "error" and is_ours:
                    error = events.error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
                elif kind == "cell_failed" and not (error and error["name"] == content["ename"]):
                    error = events.error(content["ename"], content["evalue"])
        finally:
            self._is_running_cell = False

    async def _send(self, kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        if not self._shell.closed:
            await self._shell.send_multipart(self._session.serialize(message))
        return str(message["msg_id"])

    async def _receive_broadcasts(self) -> None:
        while True:
            frames = await self._iopub.recv_multipart()
            self._subscribed.set()
            if self._is_running_cell:
                message = self._session.deserialize(self._session.feed_identities(frames)[1], content=False)
                text = message["content"].decode(errors="replace")
                message["content"] = json.loads(text, parse_constant=lambda _: None)
                self._messages.put_nowait(message)
            # Receiving does not yield while messages are waiting.
            await asyncio.sleep(0)

    async def _discard_replies(self) -> None:
        """An interrupt can prevent a reply, so the broadcasts decide when a cell has ended."""
        while True:
            await self._shell.recv_multipart()

    async def _disconnect_at_exit(self) -> None:
        """ZeroMQ would otherwise keep trying to reconnect until the context's next cell."""
        assert self._process
        await self._process.wait()
        self._release()

    def _release(self) -> None:
        self._shell.close(linger=0)
        self._iopub.close(linger=0)
        self._folder.cleanup()
