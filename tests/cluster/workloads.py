"""What the tests run in guests, and how they watch it."""

import re
import socketserver
import threading
from contextlib import contextmanager

from release import OBSERVER_PORT, OUTSIDE
from served import run

# It keeps its count only in memory.
COUNTER = "n=0; while read _; do n=$((n + 1)); echo $n >answer; done <>ask"
# It tells the observer five times a second that it is there.
BEACON = f"""
trap '' PIPE; mkfifo idle
while :; do
    while echo '(here)' >&3; do read -t 0.2 <>idle; done 3<>/dev/tcp/observer.test/{OBSERVER_PORT}
    read -t 0.2 <>idle
done &>/dev/null
"""


def start(sandbox, script):
    sandbox.commands.run(script, background=True, timeout=0).disconnect()


def start_counter(sandbox):
    run(sandbox, "mkfifo ask answer")
    start(sandbox, COUNTER)


def count(sandbox):
    return int(run(sandbox, "echo >ask; cat answer"))


def stored_objects(store):
    """The sizes of the clusters' layers and records, by key."""
    listing = store.request("GET", "?list-type=2&prefix=cluster%2F")
    assert "<IsTruncated>false" in listing
    found = re.findall(r"<Key>([^<]*/objects/[^<]*)</Key>.*?<Size>(\d+)</Size>", listing)
    return {key: int(size) for key, size in found}


@contextmanager
def observer():
    """Yields a list that gets a pod's address for each signal that a beacon sends through that pod."""
    signals = []

    class Listener(socketserver.StreamRequestHandler):
        def handle(self):
            for _ in self.rfile:
                signals.append(self.client_address[0])

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_):
            """A pod resets the connections of a guest that it stops."""

    with Server((OUTSIDE, OBSERVER_PORT), Listener) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield signals
        finally:
            server.shutdown()
