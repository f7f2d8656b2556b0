"""Times file operations in the folder that holds this file, as root in a guest.

The argument is the number of small files. Each line of input names a case. Each answer is a rate, and the
first says only that the files are ready.
"""

import os
import sys
import time
from collections.abc import Callable

LARGE_MIB = 32
SMALL_FILES = int(sys.argv[1])
CHUNK = os.urandom(1 << 20)
PAGE = CHUNK[:4096]
BUFFER = bytearray(len(CHUNK))


def write(path: str, content: bytes, times: int) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    for _ in range(times):
        if os.write(file, content) != len(content):
            sys.exit(f"a write to {path} was cut short")
    os.close(file)


def read(path: str, length: int) -> None:
    file = os.open(path, os.O_RDONLY)
    while count := os.readv(file, [BUFFER]):
        length -= count
    os.close(file)
    if length:
        sys.exit(f"{path} has the wrong length")


def write_large(folder: str) -> int:
    write(f"{folder}/large", CHUNK, LARGE_MIB)
    return LARGE_MIB


def read_large(folder: str) -> int:
    read(f"{folder}/large", LARGE_MIB << 20)
    return LARGE_MIB


def create_small(folder: str) -> int:
    for index in range(SMALL_FILES):
        write(f"{folder}/{index}", PAGE, 1)
    return SMALL_FILES


def read_small(folder: str) -> int:
    for index in range(SMALL_FILES):
        read(f"{folder}/{index}", len(PAGE))
    return SMALL_FILES


CASES = {
    "sequential write": (write_large, "new"),
    "sequential read": (read_large, "kept"),
    "small files created": (create_small, "new"),
    "small files read": (read_small, "kept"),
}


def measure(work: Callable[[str], int], folder: str) -> float:
    with open("/proc/sys/vm/drop_caches", "w") as caches:
        caches.write("3")
    began = time.perf_counter()
    amount = work(folder)
    rate = amount / (time.perf_counter() - began)
    for name in os.listdir("new"):
        os.unlink(f"new/{name}")
    return rate


os.chdir(os.path.dirname(__file__))
os.mkdir("new")
os.mkdir("kept")
write_large("kept")
create_small("kept")
print("rate 0", flush=True)
for line in sys.stdin:
    print(f"rate {measure(*CASES[line.strip()])}", flush=True)
