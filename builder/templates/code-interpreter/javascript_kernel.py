"""Starts javascript_kernel.cjs and passes cells to it."""

import asyncio
import json
from subprocess import DEVNULL

from kernel import FOLDER, Cell
from piped_kernel import PipedKernel

NODE_OPTIONS = [
    # An interrupt can stop a callback halfway, which these checks treat as fatal.
    "--no-force-async-hooks-checks",
    # Caused by the loader that serves the cells' imports.
    "--disable-warning=ExperimentalWarning",
]


class JavaScriptKernel(PipedKernel):
    async def _launch(self) -> None:
        pipes = [self._child_commands, self._child_reports]
        await self._spawn(
            "node", *NODE_OPTIONS, str(FOLDER / "javascript_kernel.cjs"), *map(str, pipes),
            stdin=DEVNULL, stdout=self._child_stdout, stderr=self._child_stderr, pass_fds=pipes,
        )

    def _command(self, cell: Cell, changes: dict[str, str | None]) -> str:
        return json.dumps(
            {"cell": self._count, "code": cell.code, "changes": changes, "variables": cell.cell_variables}
        )

    def interrupt(self) -> None:
        # The signal is for child processes. Node cannot handle one while a cell is busy.
        super().interrupt()
        command = json.dumps({"cell": self._count, "interrupt": True})
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.create_task(self._send(command)))
