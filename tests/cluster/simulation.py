"""Servers that run no guests, but ask of the API server what real ones do: they watch, renew and write."""

import asyncio
import json
import os
import secrets
import ssl
import time

from release import OUTSIDE

PLURALS = ["servers", "sandboxes", "claims", "templates", "records"]
RENEWAL_SECONDS = 5


class Connection:
    """HTTP/1.1 with as little work as can be, since the API server shares this machine."""

    async def open(self):
        folder = os.environ["CLUSTER"]
        context = ssl.create_default_context(cafile=f"{folder}/ca.crt")
        context.load_cert_chain(f"{folder}/admin.crt", f"{folder}/admin.key")
        self.reader, self.writer = await asyncio.open_connection("10.77.0.1", 6443, ssl=context)
        return self

    async def send(self, method, path, document=None):
        body = json.dumps(document).encode() if document else b""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        head = f"{method} /apis/thawbox.internal/v1/namespaces/default/{path} HTTP/1.1\r\nHost: api\r\n"
        head += f"Content-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        self.writer.write(head.encode() + body)
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        assert head.startswith("http/1.1 20"), head
        return head

    async def request(self, *request):
        _, has_length, length = (await self.send(*request)).partition("content-length: ")
        if has_length:
            return await self.reader.readexactly(int(length.split()[0]))
        chunks = []
        while chunks[-1:] != [b""]:
            chunks.append((await self.reader.readexactly(int(await self.reader.readline(), 16) + 2))[:-2])
        return b"".join(chunks)


class Simulation:
    """`server` and `record` are the specs of a real server and a real sandbox."""

    def __init__(self, cluster, server, record):
        self.label = {"thawbox.internal/cluster": cluster}
        self.selector = f"labelSelector=thawbox.internal/cluster={cluster}"
        # No request is placed on one, and a call to one is refused at once.
        self.server = {**server, "ready": False, "address": f"{OUTSIDE}:1"}
        self.record = {**record, "server": None, "node": None, "expires": None, "tenant": "simulated"}
        self.tasks = []
        # The seconds that each renewal has taken.
        self.renewals = []

    async def create(self, connection, kind, plural, spec):
        metadata = {"name": secrets.token_hex(6), "labels": self.label}
        document = {"apiVersion": "thawbox.internal/v1", "kind": kind, "metadata": metadata, "spec": spec}
        await connection.request("POST", plural, document)
        return f"{plural}/{metadata['name']}"

    async def add_records(self, count, writers=8):
        async def write(count):
            connection = await Connection().open()
            for _ in range(count):
                await self.create(connection, "Sandbox", "sandboxes", self.record)

        await asyncio.gather(*(write(count // writers) for _ in range(writers)))

    async def add_servers(self, count):
        for _ in range(count):
            connection = await Connection().open()
            path = await self.create(connection, "Server", "servers", self.server)
            jobs = [self.renew(connection, path), *map(self.watch, PLURALS)]
            self.tasks += map(asyncio.create_task, jobs)
            await asyncio.sleep(RENEWAL_SECONDS / count)

    async def renew(self, connection, path):
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            began = time.monotonic()
            spec = {**self.server, "renewed": time.time_ns() // 10**6}
            await connection.request("PATCH", path, {"spec": spec})
            self.renewals.append(time.monotonic() - began)

    async def watch(self, plural):
        connection = await Connection().open()
        listing = json.loads(await connection.request("GET", f"{plural}?limit=1"))
        version = listing["metadata"]["resourceVersion"]
        await connection.send("GET", f"{plural}?watch=1&resourceVersion={version}&{self.selector}")
        while await connection.reader.read(1 << 20):
            pass

    async def churn(self, writers, seconds):
        """Starts and ends sandboxes as fast as it can. Returns the seconds of each start's write."""
        end = time.monotonic() + seconds
        starts = []

        async def write():
            connection = await Connection().open()
            while (began := time.monotonic()) < end:
                path = await self.create(connection, "Sandbox", "sandboxes", self.record)
                starts.append(time.monotonic() - began)
                await connection.request("DELETE", path)

        await asyncio.gather(*(write() for _ in range(writers)))
        assert not any(task.done() for task in self.tasks), "a watch or a server has ended"
        return starts
