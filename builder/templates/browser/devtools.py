"""A connection to Chromium, in the Chrome DevTools Protocol."""

import json
import os
import urllib.request
from collections.abc import Callable
from typing import Any

import websocket

Message = dict[str, Any]

# Seconds for any one answer.
TIMEOUT = 120


class BrowserError(Exception):
    """Its text is for whoever drives the browser."""


def fetch(path: str, method: str = "GET") -> Any:
    """Asks one of Chromium's HTTP routes, never through a proxy."""
    request = urllib.request.Request(os.environ["BROWSER_CDP_URL"] + path, method=method)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=TIMEOUT) as answer:
        return json.load(answer)


class Connection:
    """To the tab that was last in use, or to a new one."""

    def __init__(self, on_event: Callable[[str, Message], None]) -> None:
        tabs = [target for target in fetch("/json/list") if target["type"] == "page"]
        tab = tabs[0] if tabs else fetch("/json/new", "PUT")
        self.tab_id: str = tab["id"]
        self._socket = websocket.create_connection(
            tab["webSocketDebuggerUrl"], suppress_origin=True, skip_utf8_validation=True,
            http_no_proxy=["*"],
        )
        self._on_event = on_event
        self._last_id = 0

    def send(self, method: str, **params: object) -> int:
        """Returns the id that the answer will have."""
        self._last_id += 1
        self._socket.send(json.dumps({"id": self._last_id, "method": method, "params": params}))
        return self._last_id

    def call(self, method: str, **params: object) -> Message:
        wanted = self.send(method, **params)
        while (message := self.receive(TIMEOUT)).get("id") != wanted:
            pass
        if "error" in message:
            raise BrowserError(message["error"]["message"])
        return dict(message["result"])

    def receive(self, timeout: float) -> Message:
        """Raises TimeoutError if no message comes."""
        self._socket.settimeout(timeout)
        try:
            message: Message = json.loads(self._socket.recv())
        except websocket.WebSocketTimeoutException:
            raise TimeoutError("the page does not answer") from None
        if "method" in message:
            self._on_event(message["method"], message["params"])
        return message
