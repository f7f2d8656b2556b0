"""A context is a language, a folder and the kernel that holds its state. Its cells take turns."""

import asyncio
import os
import time
import uuid
from contextlib import suppress
from subprocess import DEVNULL

import events
from bash_kernel import BashKernel
from events import Event
from guest_agent import GuestAgent
from javascript_kernel import JavaScriptKernel
from kernel import START_TIMEOUT_SECONDS, Cell, Kernel, KernelExited
from python_kernel import PythonKernel

KERNELS: dict[str, type[Kernel]] = {
    "python": PythonKernel,
    "javascript": JavaScriptKernel,
    "bash": BashKernel,
}
ALIASES = {"py": "python", "python3": "python", "js": "javascript", "node": "javascript", "sh": "bash"}

# Not counting the default ones.
MAX_CONTEXTS = 32

# A cell whose client has gone is interrupted again at this interval until it ends.
INTERRUPT_INTERVAL_SECONDS = 10


class Refusal(Exception):
    """A request that fails, with the HTTP status to answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def parse_language(name: str | None) -> str:
    language = (name or "python").strip().lower()
    language = ALIASES.get(language, language)
    if language not in KERNELS:
        raise Refusal(400, f"the language {name!r} is not available: this template has {', '.join(KERNELS)}")
    return language


async def install_folder(path: str, *options: str) -> None:
    with suppress(OSError):
        command = ["sudo", "--non-interactive", "install", "--directory", *options, path]
        await (await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stderr=DEVNULL)).wait()


async def provide_folder(path: str) -> None:
    group = f"--group={os.getgid()}"
    if os.path.normpath(path) == "/root":
        # E2B's cells run as root, so its clients ask for this folder.
        await install_folder(path, group, "--mode=770")
    try:
        os.makedirs(path, exist_ok=True)
    except PermissionError:
        # Such as /data, which only root can create. If this fails too, the check below says so.
        await install_folder(path, group, f"--owner={os.getuid()}")
    except OSError as cause:
        raise Refusal(400, f"cannot create the folder {path}: {cause.strerror}") from cause
    if not os.access(path, os.X_OK):
        raise Refusal(400, f"cannot enter the folder {path}: cells do not run as root; choose another cwd")


async def interrupt_when_abandoned(kernel: Kernel, cell: Cell) -> None:
    await cell.abandoned.wait()
    await cell.started.wait()
    while True:
        kernel.interrupt()
        await asyncio.sleep(INTERRUPT_INTERVAL_SECONDS)


class Context:
    def __init__(self, language: str, cwd: str, agent: GuestAgent) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self.kernel: Kernel | None = None
        self._agent = agent
        self._turn = asyncio.Lock()
        self._is_deleted = False
        # Whether the kernel was killed on request.
        self._is_stopping = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def run(self, cell: Cell) -> None:
        async with self._turn:
            if cell.abandoned.is_set():
                return
            start = time.monotonic()
            if error := await self._run(cell):
                for destination in await self._agent.blocked_since(start):
                    await cell.emit(events.notice(f"the sandbox's network rules blocked {destination}"))
                await cell.emit(error)

    async def restart(self) -> None:
        """Also starts a context that has no kernel yet."""
        variables = await self._agent.variables()
        self._kill_kernel()
        async with self._turn:
            # A cell that was waiting for its turn may have started the new kernel.
            if self._is_stopping:
                await self._close_kernel()
            if not self.kernel:
                await self._start_kernel(variables)

    async def delete(self) -> None:
        self._is_deleted = True
        self._kill_kernel()
        async with self._turn:
            await self._close_kernel()

    async def _run(self, cell: Cell) -> Event | None:
        if self._is_stopping:
            await self._close_kernel()
        elif self.kernel and (status := self.kernel.status) is not None:
            await self._close_kernel()
            await cell.emit(events.notice(f"before this cell, {KernelExited(status)}; its state is lost"))
        try:
            kernel = self.kernel or await self._start_kernel(cell.sandbox_variables)
        except Refusal as refusal:
            return events.error("KernelStartFailed", str(refusal))
        if cell.abandoned.is_set():
            return None

        interrupter = asyncio.create_task(interrupt_when_abandoned(kernel, cell))
        try:
            return await kernel.run(cell)
        except KernelExited as cause:
            error = self._explain(cause)
        except Exception as cause:
            error = self._explain(f"the kernel sent an invalid message ({cause!r})")
        finally:
            interrupter.cancel()
        await self._close_kernel()
        return error

    def _explain(self, cause: object) -> Event:
        if self._is_deleted:
            return events.error("ContextDeleted", "the context was deleted during the cell")
        if self._is_stopping:
            return events.error("ContextRestarting", "the context was restarted during the cell")
        consequence = "The context's state is lost, and its next cell starts a fresh kernel."
        return events.error("KernelDied", f"{cause}. {consequence}")

    async def _start_kernel(self, variables: dict[str, str]) -> Kernel:
        await provide_folder(self.cwd)
        if self._is_deleted:
            raise Refusal(404, f"the context {self.id} was deleted")
        try:
            kernel = self.kernel = KERNELS[self.language](self.cwd, variables)
            await kernel.start()
            return kernel
        except (OSError, ValueError, KernelExited) as cause:
            await self._close_kernel()
            reason = str(cause) or f"it was not ready after {START_TIMEOUT_SECONDS} seconds"
            raise Refusal(500, f"cannot start the {self.language} kernel: {reason}") from cause

    def _kill_kernel(self) -> None:
        if self.kernel:
            self._is_stopping = True
            self.kernel.kill()

    async def _close_kernel(self) -> None:
        kernel, self.kernel = self.kernel, None
        self._is_stopping = False
        if kernel:
            await kernel.close()


class Contexts:
    def __init__(self, agent: GuestAgent) -> None:
        self._agent = agent
        self._home = os.path.expanduser("~")
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        for language in KERNELS:
            self.default(language)

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def default(self, language: str) -> Context:
        if language not in self._defaults:
            self._defaults[language] = self._add(language, self._home)
        return self._defaults[language]

    def find(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise Refusal(404, f"there is no context {context_id}")
        return self._by_id[context_id]

    async def create(self, language: str, cwd: str | None) -> Context:
        if len(self._by_id) - len(self._defaults) >= MAX_CONTEXTS:
            raise Refusal(429, f"a sandbox can have {MAX_CONTEXTS} contexts of its own: remove one first")
        context = self._add(language, os.path.join(self._home, cwd) if cwd else self._home)
        try:
            await context.restart()
        except Exception:
            await self.delete(context)
            raise
        return context

    async def delete(self, context: Context) -> None:
        self._by_id.pop(context.id, None)
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]
        await context.delete()

    def _add(self, language: str, cwd: str) -> Context:
        context = Context(language, cwd, self._agent)
        self._by_id[context.id] = context
        return context
