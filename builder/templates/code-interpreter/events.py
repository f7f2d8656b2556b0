"""The lines of the stream that `POST /execute` answers with."""

import json
import re
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from typing import Any

Event = dict[str, Any]
Emit = Callable[[Event], Awaitable[None]]

COLOR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

TEXT_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "application/javascript": "javascript",
}
BASE64_FIELDS = {"image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf"}

# Holds the JSON text of fields that the Python kernel has worked out itself, such as `chart`.
FIELDS_TYPE = "application/vnd.thawbox.fields"


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": datetime.now(timezone.utc).isoformat()}


def notice(text: str) -> Event:
    return output("stderr", f"thawbox: {text}\n")


def error(name: str, value: str, traceback: str = "") -> Event:
    value = COLOR_CODE.sub("", value)
    traceback = COLOR_CODE.sub("", traceback) or f"{name}: {value}"
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result(bundle: dict[str, Any], is_main_result: bool) -> Event:
    """Converts Jupyter's map from MIME types to representations."""
    event: Event = {"type": "result", "is_main_result": is_main_result}
    for mime_type, value in bundle.items():
        if mime_type in TEXT_FIELDS:
            event[TEXT_FIELDS[mime_type]] = value
        elif mime_type in BASE64_FIELDS:
            event[BASE64_FIELDS[mime_type]] = str(value).replace("\n", "")
        elif mime_type == "application/json":
            event["json"] = value
        elif mime_type != FIELDS_TYPE:
            event.setdefault("extra", {})[mime_type] = value
    event.update(json.loads(bundle.get(FIELDS_TYPE, "{}")))
    return event
