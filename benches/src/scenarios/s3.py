"""Times one case on an S3 mount, and prints its rate. The arguments are the case and a folder."""

import os
import sys
import time
from pathlib import Path

LARGE_MIB = 32
SMALL_FILES = 100
CHUNK = os.urandom(1 << 20)


def write_large(folder: Path) -> int:
    with open(folder / "large", "wb") as file:
        for _ in range(LARGE_MIB):
            file.write(CHUNK)
    return LARGE_MIB


def read_large(folder: Path) -> int:
    with open(folder / "large", "rb") as file:
        return sum(len(chunk) for chunk in iter(lambda: file.read(len(CHUNK)), b"")) >> 20


def create_small(folder: Path) -> int:
    for index in range(SMALL_FILES):
        (folder / str(index)).write_bytes(CHUNK[:4096])
    return SMALL_FILES


def read_small(folder: Path) -> int:
    return sum(len((folder / str(index)).read_bytes()) == 4096 for index in range(SMALL_FILES))


def list_long(folder: Path) -> int:
    return sum(path.lstat().st_size > 0 for path in folder.iterdir())


CASES = {
    "sequential write": write_large,
    "sequential read": read_large,
    "small files created": create_small,
    "small files read": read_small,
    "files listed and inspected": list_long,
}

case = CASES[sys.argv[1]]
work_folder = Path(sys.argv[2])
work_folder.mkdir(exist_ok=True)
began = time.perf_counter()
print(case(work_folder) / (time.perf_counter() - began))
