"""Serves `run_code` of E2B's code interpreter SDKs inside a guest. It listens only after its warm-up.

The template is a memory snapshot of this process and its Python kernel, so neither has a timer while idle.
"""

import asyncio
import gc
import signal
from contextlib import suppress

from contexts import Contexts
from guest_agent import GuestAgent
from routes import make_server
from warm_up import warm_up

PORT = 49999
AGENT_PORT = 49983


async def serve() -> None:
    task = asyncio.current_task()
    assert task
    # Handling SIGINT also keeps the kernels from inheriting it as ignored, as it is in a background job.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)

    agent = GuestAgent(AGENT_PORT)
    contexts = Contexts(agent)
    try:
        await warm_up(contexts, agent)
        server = make_server(contexts, agent)
        gc.collect()
        # A collection writes to every object that it visits, and each clone would have to copy those pages.
        gc.freeze()
        server.listen(PORT, "127.0.0.1")
        await asyncio.Event().wait()
    finally:
        await asyncio.gather(*(context.delete() for context in contexts.all()))


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        asyncio.run(serve())
