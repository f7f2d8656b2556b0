"""What the kernels of all languages share: a process that runs one cell at a time."""

import asyncio
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from events import Emit, Event

FOLDER = Path(__file__).resolve().parent
START_TIMEOUT_SECONDS = 120

# Makes the OOM killer choose a kernel, or a child of one, before the server.
OOM_SCORE_ADJUSTMENT = 500

T = TypeVar("T")


class KernelExited(Exception):
    def __init__(self, status: int) -> None:
        if status == -signal.SIGKILL:
            super().__init__("the kernel was killed (SIGKILL), most likely for lack of memory")
        elif status < 0:
            super().__init__(f"the kernel was killed by signal {-status} ({signal.strsignal(-status)})")
        else:
            super().__init__(f"the kernel exited with status {status}")


@dataclass
class Cell:
    code: str
    emit: Emit
    sandbox_variables: dict[str, str]
    cell_variables: dict[str, str]
    # Set once the kernel runs the cell. An earlier interrupt would be lost.
    started: asyncio.Event = field(default_factory=asyncio.Event)
    # Set when the client hangs up.
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)

    async def announce_start(self, count: int) -> None:
        self.started.set()
        await self.emit({"type": "number_of_executions", "execution_count": count})


class Kernel(ABC):
    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        self._cwd = cwd
        self._variables = variables
        self._process: asyncio.subprocess.Process | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @abstractmethod
    async def _launch(self) -> None:
        """Calls `_spawn`."""

    @abstractmethod
    async def _wait_until_ready(self) -> None: ...

    @abstractmethod
    async def _run(self, cell: Cell, changes: dict[str, str | None]) -> Event | None:
        """`changes` are those to the sandbox's variables since the last cell. None removes a variable."""

    @abstractmethod
    def _release(self) -> None:
        """Closes the connections to the process."""

    @property
    def status(self) -> int | None:
        """The exit status, or None while the process runs."""
        return self._process.returncode if self._process else None

    async def start(self) -> None:
        await self._launch()
        await asyncio.wait_for(self._unless_exited(self._wait_until_ready()), START_TIMEOUT_SECONDS)

    async def run(self, cell: Cell) -> Event | None:
        """Emits the cell's output and returns its error, if any. Raises `KernelExited`."""
        old, new = self._variables, cell.sandbox_variables
        changes = {name: new.get(name) for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        self._variables = new
        return await self._unless_exited(self._run(cell, changes))

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def close(self) -> None:
        self.kill()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._release()
        if self._process:
            await self._process.wait()

    def _signal(self, number: int) -> None:
        if self._process and self.status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    async def _spawn(self, *command: str, **options: Any) -> None:
        # Debian's pip otherwise refuses to install anything outside a virtual environment.
        variables = {"PIP_BREAK_SYSTEM_PACKAGES": "1", **os.environ, **self._variables, "PWD": self._cwd}
        self._process = await asyncio.create_subprocess_exec(
            *command, cwd=self._cwd, env=variables, start_new_session=True, **options
        )
        with suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text(str(OOM_SCORE_ADJUSTMENT))

    async def _unless_exited(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._process
        working = asyncio.create_task(work)
        exiting = asyncio.create_task(self._process.wait())
        try:
            await asyncio.wait([working, exiting], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise KernelExited(exiting.result())
        finally:
            working.cancel()
            exiting.cancel()
