"""The process of a Python context: IPython's kernel with variables, reseeding and richer results."""

import gc
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any

from ipykernel.iostream import IOPubThread
from traitlets.config import Config

import rich_results
from randomness import Reseeder

# No client can reach the debugger, and importing it costs time and memory.
sys.modules["debugpy"] = None  # type: ignore[assignment]

from ipykernel.ipkernel import IPythonKernel  # noqa: E402
from ipykernel.kernelapp import IPKernelApp  # noqa: E402


def set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()


class SandboxKernel(IPythonKernel):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._reseeder = Reseeder()
        rich_results.install(self.shell)

    def start(self) -> None:
        super().start()
        # Once the event loop handles any signal, every signal wakes it. Without that, it would sleep
        # through the interrupt of a cell that awaits. Nothing else uses SIGURG.
        self.io_loop.asyncio_loop.add_signal_handler(signal.SIGURG, lambda: None)

    async def do_execute(self, *arguments: Any, cell_meta: dict[str, Any], **options: Any) -> Any:
        request = cell_meta["thawbox"]
        if request.get("finish_warm_up"):
            self._finish_warm_up()
            return {"status": "ok"}
        set_variables(request["changes"])
        self._reseeder.reseed_if_cloned()
        previous = {name: os.environ.get(name) for name in request["variables"]}
        try:
            set_variables(request["variables"])
            reply = await super().do_execute(*arguments, **options)
        finally:
            set_variables(previous)
        if reply["status"] == "error":
            # IPython broadcasts no error for some failures, such as an unknown magic command.
            self.send_response(self.iopub_socket, "cell_failed", {k: reply[k] for k in ("ename", "evalue")})
        await self.iopub_thread._event_pipe_gc()
        return reply

    def _finish_warm_up(self) -> None:
        self.shell.reset(new_session=True)
        self.execution_count = 0
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        self._reseeder.forget_seeds()
        gc.collect()
        # A collection writes to every object that it visits, and each clone would have to copy those pages.
        gc.freeze()


async def do_nothing(_: object) -> None:
    pass


def hide_own_modules() -> None:
    """Lets the user import modules of their own that are named like the ones in this folder."""
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    for name, module in list(sys.modules.items()):
        if name != "__main__" and os.path.dirname(getattr(module, "__file__", None) or "") == folder:
            del sys.modules[name]


def main() -> None:
    hide_own_modules()
    # This loop would wake up every 10 seconds. `do_execute` does its work after each cell instead.
    IOPubThread._run_event_pipe_gc = do_nothing

    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "NoColor"
    application = IPKernelApp.instance(config=config, kernel_class=SandboxKernel)

    # The kernel echoes what child processes write, which would fill the server's log.
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), sys.stderr.fileno())
    application.initialize()
    del sys.modules["debugpy"]
    application.start()


if __name__ == "__main__":
    main()
