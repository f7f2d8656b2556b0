"""The HTTP API that E2B's code interpreter SDKs call. Errors are plain text."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.web import Application, RequestHandler, stream_request_body

from contexts import Contexts, Refusal, parse_language
from events import Event
from guest_agent import GuestAgent, GuestAgentError
from kernel import Cell

MAX_REQUEST_MIB = 16
MAX_REQUEST_BYTES = MAX_REQUEST_MIB * 1024 * 1024

# A body over the limit is read and dropped up to this size, so that its client gets to see the refusal.
MAX_DISCARDED_BYTES = 1024 * 1024 * 1024

KEEPALIVE_SECONDS = 5


def is_text(value: object) -> bool:
    """JSON can hold half of a surrogate pair, which has no encoding in UTF-8."""
    with suppress(UnicodeEncodeError):
        return isinstance(value, str) and value.encode() is not None
    return False


def optional_text(body: dict[str, Any], name: str) -> str | None:
    value = body.get(name)
    if value is not None and not is_text(value):
        raise Refusal(400, f"{name} must be a string of valid Unicode")
    return value


def parse_variables(variables: object) -> dict[str, str]:
    if not isinstance(variables, dict):
        raise Refusal(400, "env_vars must be a map of strings")
    for name, value in variables.items():
        if not (name and is_text(name) and is_text(value)) or "=" in name or "\0" in name + value:
            raise Refusal(400, f"env_vars has an invalid name or value at {name!a}")
    return variables


@stream_request_body
class Handler(RequestHandler):  # type: ignore[misc]
    def initialize(self, contexts: Contexts, agent: GuestAgent) -> None:
        self.contexts = contexts
        self.agent = agent
        self._chunks: list[bytes] = []
        self._size = 0

    def data_received(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size <= MAX_REQUEST_BYTES:
            self._chunks.append(chunk)

    def parse_body(self) -> dict[str, Any]:
        if self._size > MAX_REQUEST_BYTES:
            raise Refusal(413, f"the request is over {MAX_REQUEST_MIB} MiB: upload large data as a file")
        try:
            body = json.loads(b"".join(self._chunks) or b"{}")
        except (ValueError, RecursionError) as cause:
            raise Refusal(400, f"the request is not valid JSON: {cause}") from cause
        if not isinstance(body, dict):
            raise Refusal(400, "the request must be a JSON object")
        return body

    def answer(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def compute_etag(self) -> None:
        return None

    def log_exception(self, kind: Any, cause: Any, traceback: Any) -> None:
        if not isinstance(cause, (Refusal, GuestAgentError)):
            super().log_exception(kind, cause, traceback)

    def write_error(self, status_code: int, **details: Any) -> None:
        cause = details["exc_info"][1] if "exc_info" in details else f"status {status_code}"
        if isinstance(cause, Refusal):
            self.set_status(cause.status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(str(cause))


class Unknown(Handler):
    def prepare(self) -> None:
        raise Refusal(404, f"the code interpreter has no route {self.request.path}")


class Health(Handler):
    def get(self) -> None:
        self.answer("OK")


class ContextList(Handler):
    def get(self) -> None:
        self.answer([context.describe() for context in self.contexts.all()])

    async def post(self) -> None:
        body = self.parse_body()
        cwd = optional_text(body, "cwd")
        if cwd and "\0" in cwd:
            raise Refusal(400, "cwd must not contain a NUL character")
        context = await self.contexts.create(parse_language(optional_text(body, "language")), cwd)
        self.answer(context.describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.delete(self.contexts.find(context_id))


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.contexts.find(context_id).restart()


class Execute(Handler):
    def initialize(self, contexts: Contexts, agent: GuestAgent) -> None:
        super().initialize(contexts, agent)
        self._abandoned = asyncio.Event()
        self._sending = asyncio.Lock()
        self._last_sent = time.monotonic()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._abandoned.set()

    async def post(self) -> None:
        body = self.parse_body()
        code = optional_text(body, "code")
        context_id = optional_text(body, "context_id")
        language = optional_text(body, "language")
        if code is None:
            raise Refusal(400, "the request has no code")
        if context_id and language:
            raise Refusal(400, "give either a context_id or a language, not both")
        variables = parse_variables(body.get("env_vars") or {})
        if context_id:
            context = self.contexts.find(context_id)
        else:
            context = self.contexts.default(parse_language(language))
        cell = Cell(code, self._emit, await self.agent.variables(), variables, abandoned=self._abandoned)

        self.set_header("Content-Type", "application/x-ndjson")
        await self._send("")
        keepalive = asyncio.create_task(self._keep_alive())
        try:
            await context.run(cell)
            await self._emit({"type": "end_of_execution"})
        finally:
            keepalive.cancel()

    async def _keep_alive(self) -> None:
        while not self._abandoned.is_set():
            silence = time.monotonic() - self._last_sent
            if silence < KEEPALIVE_SECONDS:
                await asyncio.sleep(KEEPALIVE_SECONDS - silence)
            else:
                await self._emit({"type": "keepalive"})

    async def _emit(self, event: Event) -> None:
        await self._send(json.dumps(event) + "\n")

    async def _send(self, text: str) -> None:
        """Waits for a slow client, which in turn slows down a cell that prints to a pipe."""
        # Of two flushes that overlap, Tornado completes only the later.
        async with self._sending:
            if self._abandoned.is_set():
                return
            self.write(text)
            flushed = self.flush()
            # Unlike a plain `await`, this leaves the flush alone if the task is cancelled.
            await asyncio.wait([flushed])
            if flushed.exception():
                self._abandoned.set()
            self._last_sent = time.monotonic()


def make_server(contexts: Contexts, agent: GuestAgent, *more_routes: Any) -> HTTPServer:
    shared = {"contexts": contexts, "agent": agent}
    routes = [
        ("/execute", Execute, shared),
        ("/contexts", ContextList, shared),
        ("/contexts/([^/]+)", OneContext, shared),
        ("/contexts/([^/]+)/restart", Restart, shared),
        ("/health", Health, shared),
        *more_routes,
    ]
    application = Application(
        routes, default_handler_class=Unknown, default_handler_args=shared, log_function=lambda _: None
    )
    return HTTPServer(application, max_body_size=MAX_DISCARDED_BYTES)
