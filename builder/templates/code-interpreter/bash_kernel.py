"""Runs cells in one lasting bash.

The shell is interactive, although it has no terminal, because only then does SIGINT abandon the current
command without ending the shell. Its prompts go to /dev/null. Each cell is sourced from a file in memory.
"""

import os
import re
from shlex import quote
from subprocess import DEVNULL
from typing import Any

import events
from events import Event
from kernel import Cell
from piped_kernel import PipedKernel

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# A cell that assigns to PROMPT_COMMAND replaces only element 0.
PROMPT_COMMAND_INDEX = 99


def overwrite(descriptor: int, text: str) -> None:
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, text.encode(), 0)


class BashKernel(PipedKernel):
    async def _launch(self) -> None:
        self._setup_file = self._keep(os.memfd_create("setup"))
        self._cell_file = self._keep(os.memfd_create("cell"))
        await self._spawn(
            "/bin/bash", "--norc", "--noediting", "+H", "+o", "history", "-i",
            stdin=self._child_commands, stdout=self._child_stdout, stderr=DEVNULL,
            pass_fds=[self._child_reports, self._child_stderr, self._setup_file, self._cell_file],
        )
        finished = self._report('"finished", "status": %d', '"$?"')
        await self._send(
            "set +m +o history; unset HISTFILE MAILCHECK TMOUT; __thawbox_cell=0 __thawbox_restore=; "
            f"PROMPT_COMMAND[{PROMPT_COMMAND_INDEX}]={quote(finished)}"
        )

    def _report(self, fields: str, arguments: str = "") -> str:
        template = quote(f'{{"cell": %d, "type": {fields}}}\\n')
        return f'builtin printf {template} "$__thawbox_cell" {arguments} >&{self._child_reports}'

    def _command(self, cell: Cell, changes: dict[str, str | None]) -> str:
        # The previous cell's own variables are removed only now, where no interrupt can skip it.
        setup = ['eval "$__thawbox_restore"', "__thawbox_restore="]
        for name, value in changes.items():
            if VARIABLE_NAME.fullmatch(name):
                setup.append(f"unset -v {name}" if value is None else f"export {name}={quote(value)}")
        for name, value in cell.cell_variables.items():
            if VARIABLE_NAME.fullmatch(name):
                # `@A` expands to a command that declares the variable as it is now.
                setup.append(f'__thawbox_restore+="unset -v {name}; ${{{name}+${{{name}@A}};}}"')
                setup.append(f"export {name}={quote(value)}")
        overwrite(self._setup_file, "\n".join(setup))
        overwrite(self._cell_file, cell.code)
        started = self._report('"started"')
        return (
            f"__thawbox_cell={self._count}; builtin source /proc/self/fd/{self._setup_file}; {started}; "
            f"builtin source /proc/self/fd/{self._cell_file} </dev/null 2>&{self._child_stderr}"
        )

    def _error_in(self, report: dict[str, Any]) -> Event | None:
        status = report["status"]
        if status == 0:
            return None
        return events.error("ExitStatus", str(status), f"The last command exited with status {status}.")
