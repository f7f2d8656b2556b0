"""A server that holds random bytes, as a warm interpreter holds its data. The argument is how many MiB.

It writes a client for each request, prints a line, and then answers over two FIFOs. A client is a shell
script that starts no other program, so that its own start does not drown the request.
"""

import json
import mmap
import os
import sys
from pathlib import Path

FOLDER = Path("/tmp/workload")
MIB = 1 << 20
CLIENT = """#!/bin/sh
echo '{request}' >{folder}/requests && read -r answer <{folder}/answers || exit
echo "$answer"
[ "$answer" = true ]
"""

heap = mmap.mmap(-1, int(sys.argv[1]) * MIB, mmap.MAP_PRIVATE)
while heap.tell() < len(heap):
    heap.write(os.urandom(MIB))
first_bytes = heap[::mmap.PAGESIZE]
changing = bytearray(MIB)


def change() -> bool:
    changing[:] = os.urandom(MIB)
    return True


ANSWERS = {
    "request": lambda: True,
    "read-heap": lambda: heap[::mmap.PAGESIZE] == first_bytes,
    "change": change,
}

FOLDER.mkdir()
for name in ANSWERS:
    (FOLDER / name).write_text(CLIENT.format(request=json.dumps({"name": name}), folder=FOLDER))
    (FOLDER / name).chmod(0o755)
os.mkfifo(FOLDER / "requests")
os.mkfifo(FOLDER / "answers")
# Each is open at both ends, so that neither waits for a client or ends with one.
requests = os.open(FOLDER / "requests", os.O_RDWR)
answers = os.open(FOLDER / "answers", os.O_RDWR)
print("ready", flush=True)
for line in open(requests, "rb"):
    os.write(answers, json.dumps(ANSWERS[json.loads(line)["name"]]()).encode() + b"\n")
