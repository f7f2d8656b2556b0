#!/usr/bin/python3
"""Drives the running Chromium, and then prints the page's URL, title and text as JSON."""

import argparse
import json
import sys
from urllib.parse import urlsplit

from devtools import BrowserError, fetch
from page import Page


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="browser", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("endpoint", help="print only the path of the browser's WebSocket")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary)
        action.add_argument("--png", action="store_true", help="add a screenshot, in base64")
        return action

    add("show", "change nothing")
    add("navigate", "open a URL").add_argument("url")
    target = add("click", "click an element or a point").add_mutually_exclusive_group(required=True)
    target.add_argument("--selector", help="in CSS")
    target.add_argument("--at", nargs=2, type=float, metavar=("X", "Y"))
    typing = add("type", "type where the focus is")
    typing.add_argument("text")
    typing.add_argument("--selector", help="replace the text of this element instead")
    typing.add_argument("--submit", action="store_true", help="then press Enter")
    return parser.parse_args()


def act(wanted: argparse.Namespace) -> str:
    if wanted.action == "endpoint":
        return str(urlsplit(fetch("/json/version")["webSocketDebuggerUrl"]).path)
    page = Page()
    if wanted.action == "navigate":
        page.navigate(wanted.url)
    elif wanted.action == "click":
        page.click(*(wanted.at or page.find(wanted.selector)))
    elif wanted.action == "type":
        if wanted.selector:
            page.click(*page.find(wanted.selector))
        page.type(wanted.text, bool(wanted.selector), wanted.submit)
    # The action may have opened another tab.
    page = Page()
    return json.dumps(page.describe() | ({"png": page.screenshot()} if wanted.png else {}))


if __name__ == "__main__":
    try:
        print(act(parse_arguments()))
    except (BrowserError, OSError) as error:
        sys.exit(f"browser: {error}")
