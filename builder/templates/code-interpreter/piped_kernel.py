"""A kernel that reads commands from one pipe, reports on another, and prints to two more.

A report is a line of JSON with the cell's number in `cell` and a `type`. That is `started`, `result`, or
`finished`, which may have an `error`. The kernel is ready when it reports that cell 0 has finished.
"""

import asyncio
import codecs
import fcntl
import json
import os
from abc import abstractmethod
from contextlib import suppress
from typing import Any

import events
from events import Event
from kernel import Cell, Kernel

# Enough to empty a pipe with one read.
READ_BYTES = 64 * 1024

# Scripts use the low numbers, as in `exec 3>log`.
LOWEST_INHERITED_DESCRIPTOR = 200


async def wait_for_pipe(descriptor: int, for_writing: bool = False) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    (loop.add_writer if for_writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if for_writing else loop.remove_reader)(descriptor)


class PipedKernel(Kernel):
    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        super().__init__(cwd, variables)
        self._descriptors: list[int] = []
        self._cell: Cell | None = None
        self._count = 0
        self._unparsed = bytearray()
        self._commands, self._child_commands = self._pipe(for_writing=True)
        self._reports, self._child_reports = self._pipe()
        stdout, self._child_stdout = self._pipe()
        stderr, self._child_stderr = self._pipe()
        self._outputs = {"stdout": stdout, "stderr": stderr}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._outputs}

    @abstractmethod
    def _command(self, cell: Cell, changes: dict[str, str | None]) -> str:
        """Returns the line that makes the process run this cell as number `_count`."""

    async def run(self, cell: Cell) -> Event | None:
        self._cell = cell
        try:
            return await super().run(cell)
        finally:
            await self._forward_pending_output()
            self._cell = None

    async def _wait_until_ready(self) -> None:
        self._tasks += [asyncio.create_task(self._keep_forwarding(name)) for name in self._outputs]
        await self._next_report()

    async def _run(self, cell: Cell, changes: dict[str, str | None]) -> Event | None:
        self._count += 1
        await self._send(self._command(cell, changes))
        while True:
            report = await self._next_report()
            if report.pop("cell") != self._count:
                continue
            if report["type"] == "started":
                await cell.announce_start(self._count)
            elif report["type"] == "result":
                await self._forward_pending_output()
                await cell.emit(report)
            else:
                return self._error_in(report)

    def _error_in(self, report: dict[str, Any]) -> Event | None:
        return events.error(**report["error"]) if "error" in report else None

    def _keep(self, descriptor: int) -> int:
        """Moves a descriptor to a high number, and closes it with the kernel."""
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, LOWEST_INHERITED_DESCRIPTOR)
        os.close(descriptor)
        self._descriptors.append(moved)
        return moved

    def _pipe(self, for_writing: bool = False) -> tuple[int, int]:
        """Returns the server's end and the child's. The server holds both, so no read sees an end of file."""
        reader, writer = map(self._keep, os.pipe())
        ours, theirs = (writer, reader) if for_writing else (reader, writer)
        os.set_blocking(ours, False)
        return ours, theirs

    async def _send(self, line: str) -> None:
        rest = memoryview(f"{line}\n".encode())
        while rest:
            try:
                rest = rest[os.write(self._commands, rest):]
            except BlockingIOError:
                await wait_for_pipe(self._commands, for_writing=True)

    async def _next_report(self) -> dict[str, Any]:
        searched = 0
        while (end := self._unparsed.find(b"\n", searched)) < 0:
            searched = len(self._unparsed)
            await wait_for_pipe(self._reports)
            self._unparsed += os.read(self._reports, READ_BYTES)
        line = self._unparsed[:end]
        del self._unparsed[:end + 1]
        return dict(json.loads(line))

    async def _keep_forwarding(self, name: str) -> None:
        """Also reads between cells, and discards that output, so that background jobs do not block."""
        while True:
            await wait_for_pipe(self._outputs[name])
            await self._forward(name)

    async def _forward_pending_output(self) -> None:
        for name in self._outputs:
            await self._forward(name)

    async def _forward(self, name: str) -> None:
        with suppress(BlockingIOError):
            text = self._decoders[name].decode(os.read(self._outputs[name], READ_BYTES))
            if text and self._cell:
                await self._cell.emit(events.output(name, text))

    def _release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
