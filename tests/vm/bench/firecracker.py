#!/usr/bin/python3 -IS
"""Stands in for Firecracker and its guest. It refuses what Firecracker would, and runs no VM.

The schemas are the parts of Firecracker 1.17's `swagger/firecracker.yaml` that the benchmark uses. A guest
with a vsock device answers as thawbox's agent does, and one without writes a line to its serial port.
"""

import fcntl
import json
import mmap
import os
import socket
import struct
import sys
import threading

AGENT_PORT = 1024
READY_PORT = 1025
# The agent's replies in postcard: Done; and Started, Output and Exited with the status 0.
DONE = [b"\x01"]
COMMAND_HAS_RUN = [b"\x02\x01\x00", b"\x03\x00\x01\n", b"\x05\x00\x00\x00\x00"]
# A request ends with its operation. This one has no fields, and a command ends with a 0.
PREPARE_SNAPSHOT = b"\x0a"
UPLOAD = b"\x06\x0d/tmp/streamed\x00"
DOWNLOAD = b"\x07\x0d/tmp/streamed\x00"
# The last message of a file on its way in or out.
END_OF_FILE = b"\x05"

HUGE_PAGE = 2 << 20
# What the second huge page of a memory file begins with.
MARK = b"saved memory"
SYS_USERFAULTFD = 323
MAP_HUGETLB = 0x40000
UFFDIO_API = 0xC018AA3F
UFFDIO_REGISTER = 0xC020AA00

# Stands for a string that names an existing file.
FILE = object()

# A dictionary is an object, whose optional keys end in "?". A list is an array, and a tuple an enum.
CONFIG_FILE = {
    "boot-source": {"kernel_image_path": FILE, "initrd_path?": FILE, "boot_args?": str},
    "machine-config?": {
        "vcpu_count": tuple(range(1, 33)),
        "mem_size_mib": int,
        "track_dirty_pages?": bool,
        "huge_pages?": ("None", "Transparent", "2M"),
    },
    "drives": [{"drive_id": str, "is_root_device": bool, "is_read_only": bool, "path_on_host": FILE}],
    "pmem?": [{"id": str, "path_on_host": FILE, "read_only?": bool}],
    "vsock?": {"guest_cid": int, "uds_path": str},
}
VM = {"state": ("Paused", "Resumed")}
SNAPSHOT_CREATE = {"snapshot_path": str, "mem_file_path": str, "snapshot_type?": ("Full", "Diff")}
SNAPSHOT_LOAD = {
    "snapshot_path": FILE,
    "mem_backend": {"backend_type": ("File", "Uffd"), "backend_path": str},
    "track_dirty_pages?": bool,
    "huge_pages?": ("Snapshot", "None", "Transparent", "2M"),
    "resume_vm?": bool,
}


class Refused(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Refused(problem)


def validate(value, schema):
    if isinstance(schema, dict):
        require(isinstance(value, dict), f"{value!r} is not an object")
        for key in schema:
            require(key.endswith("?") or key in value, f"missing field {key}")
        for key, field in value.items():
            require(key in schema or f"{key}?" in schema, f"unknown field {key}")
            validate(field, schema.get(key) or schema[f"{key}?"])
    elif isinstance(schema, list):
        require(isinstance(value, list), f"{value!r} is not an array")
        for item in value:
            validate(item, schema[0])
    elif isinstance(schema, tuple):
        require(value in schema, f"{value!r} is none of {schema}")
    elif schema is FILE:
        require(isinstance(value, str) and os.path.isfile(value), f"{value!r} is not a file")
    else:
        require(type(value) is schema, f"{value!r} is not a {schema.__name__}")


def listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener


def receive(stream):
    return stream.read(int.from_bytes(stream.read(4), "little"))


def send(connection, messages):
    connection.sendall(b"".join(len(message).to_bytes(4, "little") + message for message in messages))


def serve_agent(listener):
    uploaded = None
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            require(stream.readline() == b"CONNECT %d\n" % AGENT_PORT, "nothing listens on that port")
            request = receive(stream)
            connection.sendall(b"OK 1073741824\n")
            if request.endswith(UPLOAD):
                send(connection, DONE)
                uploaded = [*iter(lambda: receive(stream), END_OF_FILE), END_OF_FILE]
                send(connection, DONE)
            elif request.endswith(DOWNLOAD):
                send(connection, DONE + uploaded)
            else:
                send(connection, DONE if request.endswith(PREPARE_SNAPSHOT) else COMMAND_HAS_RUN)


def fault_in_huge_page(handler):
    """Hands a real userfaultfd to the handler at this socket, and has it fill a page from the memory file."""
    import ctypes

    memory = mmap.mmap(-1, HUGE_PAGE, mmap.MAP_PRIVATE | MAP_HUGETLB)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    uffd = ctypes.CDLL(None).syscall(SYS_USERFAULTFD, os.O_NONBLOCK)
    fcntl.ioctl(uffd, UFFDIO_API, struct.pack("3Q", 0xAA, 0, 0))
    fcntl.ioctl(uffd, UFFDIO_REGISTER, struct.pack("4Q", address, HUGE_PAGE, 1, 0))
    region = {"base_host_virt_addr": address, "size": HUGE_PAGE, "offset": HUGE_PAGE, "page_size": HUGE_PAGE}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(handler)
        socket.send_fds(connection, [json.dumps([region]).encode()], [uffd])
        require(memory[:len(MARK)] == MARK, "the handler has filled a page with the wrong bytes")


class Vm:
    def __init__(self):
        self.config = None
        self.is_paused = False
        self.tracks_dirty_pages = False

    def boot(self, config):
        validate(config, CONFIG_FILE)
        self.config = config
        self.tracks_dirty_pages = config.get("machine-config", {}).get("track_dirty_pages", False)
        self.start_guest()
        if "vsock" in config:
            with socket.socket(socket.AF_UNIX) as ready:
                ready.connect(f"{config['vsock']['uds_path']}_{READY_PORT}")

    def start_guest(self):
        if "vsock" in self.config:
            listener = listen(self.config["vsock"]["uds_path"])
            threading.Thread(target=serve_agent, args=[listener], daemon=True).start()
        else:
            print(flush=True)

    def set_state(self, body):
        validate(body, VM)
        require(self.config, "the microVM has not been started")
        self.is_paused = body["state"] == "Paused"

    def create_snapshot(self, body):
        validate(body, SNAPSHOT_CREATE)
        require(self.is_paused, "the microVM is not paused")
        # Firecracker would save every resident page instead, which is not what the benchmark claims to time.
        require(body.get("snapshot_type") != "Diff" or self.tracks_dirty_pages, "dirty pages are not tracked")
        with open(body["snapshot_path"], "w") as state, open(body["mem_file_path"], "wb") as memory:
            json.dump(self.config, state)
            memory.seek(HUGE_PAGE)
            memory.write(MARK)
            memory.truncate(2 * HUGE_PAGE)

    def load_snapshot(self, body):
        validate(body, SNAPSHOT_LOAD)
        require(not self.config, "a snapshot can only be loaded before the boot")
        require(body.get("resume_vm"), "the guest would never answer")
        backend = body["mem_backend"]
        if backend["backend_type"] == "File":
            require(body.get("huge_pages") != "2M", "huge pages cannot be restored by mapping a file")
            validate(backend["backend_path"], FILE)
        else:
            require(body.get("huge_pages") == "2M", "the handler copies only huge pages")
            fault_in_huge_page(backend["backend_path"])
        with open(body["snapshot_path"]) as state:
            self.config = json.load(state)
        # The drives are opened again by the same paths, which may be relative.
        validate(self.config, CONFIG_FILE)
        self.tracks_dirty_pages = body.get("track_dirty_pages", False)
        self.start_guest()


def serve_api(connection, vm):
    routes = {
        b"PATCH /vm HTTP/1.1\r\n": vm.set_state,
        b"PUT /snapshot/create HTTP/1.1\r\n": vm.create_snapshot,
        b"PUT /snapshot/load HTTP/1.1\r\n": vm.load_snapshot,
    }
    stream = connection.makefile("rb")
    while line := stream.readline():
        headers = dict(header.lower().split(b":", 1) for header in iter(stream.readline, b"\r\n"))
        body = json.loads(stream.read(int(headers[b"content-length"])))
        try:
            require(line in routes, f"invalid request {line!r}")
            routes[line](body)
            connection.sendall(b"HTTP/1.1 204 \r\nServer: Firecracker API\r\n\r\n")
        except Refused as refusal:
            fault = json.dumps({"fault_message": str(refusal)}).encode()
            connection.sendall(b"HTTP/1.1 400 \r\nContent-Length: %d\r\n\r\n%s" % (len(fault), fault))


def main():
    arguments = [argument for argument in sys.argv[1:] if argument != "--no-seccomp"]
    options = dict(zip(arguments[::2], arguments[1::2], strict=True))
    validate(options, {"--api-sock": str, "--level?": str, "--config-file?": FILE})
    api = listen(options["--api-sock"])
    vm = Vm()
    if "--config-file" in options:
        with open(options["--config-file"]) as config:
            vm.boot(json.load(config))
    while True:
        serve_api(api.accept()[0], vm)


main()
