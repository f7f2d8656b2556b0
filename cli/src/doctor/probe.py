"""Runs in a guest, and prints what the self-test compares between a sandbox and its copies."""

import ctypes
import json
import mmap
import os
import time

# rdtsc; shl rdx, 32; or rax, rdx; ret
READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")

code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(READ_TSC)
read_tsc = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(code)))

counters = []
overslept = 0.0
for cpu in sorted(os.sched_getaffinity(0)):
    os.sched_setaffinity(0, [cpu])
    counters.append(read_tsc())
    began = time.monotonic()
    time.sleep(0.01)
    overslept = max(overslept, time.monotonic() - began - 0.01)

# A process that was started before the save counts the probes, in its memory alone.
with open("/dev/shm/ask", "w") as ask:
    ask.write("\n")
with open("/dev/shm/answer") as answer:
    count = int(answer.readline())

reading = {"count": count, "tsc": counters, "overslept": overslept, "random": os.urandom(16).hex()}
print(json.dumps({**reading, "monotonic": time.monotonic(), "wall": time.time()}))
