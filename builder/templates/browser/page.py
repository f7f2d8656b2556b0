"""What a person can do on a page. Each action waits for any navigation that it causes."""

import contextlib
import json
import time
from typing import Any

from devtools import BrowserError, Connection, Message

# Seconds after which a page is shown as far as it has loaded.
LOAD_TIMEOUT = 60
MAX_TEXT = 8000

FIND = """selector => {
    const element = document.querySelector(selector);
    if (!element) throw new Error(`nothing matches ${selector}`);
    element.scrollIntoView({ block: "center", inline: "center", behavior: "instant" });
    const box = element.getBoundingClientRect();
    if (!box.width && !box.height) throw new Error(`${selector} is not visible`);
    return [box.x + box.width / 2, box.y + box.height / 2];
}"""
DESCRIBE = """length => ({
    url: location.href.slice(0, length).toWellFormed(),
    title: document.title.slice(0, length).toWellFormed(),
    text: (document.body?.innerText ?? "").slice(0, length).toWellFormed(),
})"""


class Page:
    def __init__(self) -> None:
        self._is_loading = False
        self._tab = Connection(self._note)
        self._tab.call("Page.enable")

    def navigate(self, url: str) -> None:
        has_scheme = "://" in url or url.startswith(("about:", "data:"))
        outcome = self._tab.call("Page.navigate", url=url if has_scheme else f"https://{url}")
        if outcome.get("errorText") and not outcome.get("isDownload"):
            raise BrowserError(f"cannot open {url}: {outcome['errorText']}")
        self._settle()

    def find(self, selector: str) -> tuple[float, float]:
        """Scrolls to the first element that matches, and returns its middle."""
        x, y = self._evaluate(FIND, selector)
        return x, y

    def click(self, x: float, y: float) -> None:
        self._tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for kind in ["mousePressed", "mouseReleased"]:
            self._tab.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self._settle()

    def type(self, text: str, replaces: bool, submits: bool) -> None:
        if replaces:
            self._tab.call("Input.dispatchKeyEvent", type="rawKeyDown", commands=["selectAll"])
        self._tab.call("Input.insertText", text=text)
        if submits:
            enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13}
            self._tab.call("Input.dispatchKeyEvent", type="keyDown", text="\r", **enter)
            self._tab.call("Input.dispatchKeyEvent", type="keyUp", **enter)
        self._settle()

    def describe(self) -> Message:
        return dict(self._evaluate(DESCRIBE, MAX_TEXT))

    def screenshot(self) -> str:
        """A PNG in base64."""
        return str(self._tab.call("Page.captureScreenshot")["data"])

    def _evaluate(self, function: str, argument: object) -> Any:
        expression = f"({function})({json.dumps(argument)})"
        outcome = self._tab.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if details := outcome.get("exceptionDetails"):
            raise BrowserError(details["exception"].get("description", "").partition("\n")[0])
        return outcome["result"].get("value")

    def _settle(self) -> None:
        # A form is submitted in a task of its own, and the navigation then ends this script's context.
        with contextlib.suppress(BrowserError):
            self._evaluate("delay => new Promise(resolve => setTimeout(resolve, delay))", 50)
        deadline = time.monotonic() + LOAD_TIMEOUT
        with contextlib.suppress(TimeoutError):
            while self._is_loading and (left := deadline - time.monotonic()) > 0:
                self._tab.receive(left)

    def _note(self, event: str, details: Message) -> None:
        if event == "Page.javascriptDialogOpening":
            self._tab.send("Page.handleJavaScriptDialog", accept=True)
        elif details.get("frameId") != self._tab.tab_id:
            return
        elif event == "Page.frameStartedLoading" or details.get("disposition") == "currentTab":
            self._is_loading = True
        elif event in ["Page.frameStoppedLoading", "Page.navigatedWithinDocument"]:
            self._is_loading = False
