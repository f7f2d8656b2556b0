"""Uses, as root in a guest, each feature that a stripped kernel would lack."""

import ctypes
import os
import struct
import subprocess
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)


def syscall(number, *arguments):
    assert libc.syscall(number, *arguments) >= 0, (number, os.strerror(ctypes.get_errno()))


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


LANDLOCK_CREATE_RULESET, FANOTIFY_INIT, USERFAULTFD, KEYCTL, BPF = 444, 300, 323, 250, 321
syscall(LANDLOCK_CREATE_RULESET, None, 0, 1)
syscall(FANOTIFY_INIT, 0, 0)
syscall(USERFAULTFD, 0)
syscall(KEYCTL, 1, b"session")
syscall(BPF, 0, struct.pack("4I", 2, 4, 4, 1), 16)
assert all(libc.inotify_init() >= 0 for _ in range(200))

# An i386 program that exits with 42.
code = bytes.fromhex("b801000000 bb2a000000 cd80")
header = b"\x7fELF\1\1\1".ljust(16, b"\0")
header += struct.pack("<2H5I6H", 2, 3, 1, 0x8048054, 52, 0, 0, 52, 32, 1, 0, 0, 0)
segment = struct.pack("<8I", 1, 0, 0x8048000, 0x8048000, 96, 96, 5, 4096)
Path("/tmp/i386").write_bytes(header + segment + code)
os.chmod("/tmp/i386", 0o755)
assert subprocess.run("/tmp/i386").returncode == 42

assert "some avg10" in Path("/proc/pressure/memory").read_text()
assert "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
assert "zram0" in sh("echo 8M >/sys/block/zram0/disksize; mkswap -q /dev/zram0; swapon /dev/zram0; swapon")

sh("ip link add bridge0 type bridge; ip link add left type veth peer right; ip link set left master bridge0")
for store in ["docker", "containers/storage"]:
    mount = "mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none m"
    sh(f"cd /var/lib/{store}; mkdir l u w m; {mount}; : >m/a")
# What a container engine creates at the top of the hierarchy is under the commands' limit.
assert Path("/sys/fs/cgroup/memory.max").read_text().strip().isdigit()
controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
assert {"cpu", "cpuset", "io", "memory", "pids"} <= set(controllers)
assert {"fuse", "virtiofs"} <= set(Path("/proc/filesystems").read_text().split())
print("all there")
