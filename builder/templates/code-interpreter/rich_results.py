"""Adds `json`, `data` and `chart` to what IPython displays, and displays Pillow's images."""

import datetime
import functools
import json
import math
import os
import sys
from contextlib import suppress
from typing import Any

from IPython.display import display

import charts
from events import FIELDS_TYPE
from import_hooks import after_import

# A `json`, `data` or `chart` with more values is left out, since it could use up a small guest's memory.
MAX_VALUES = 1_000_000


def is_instance(value: object, module: str, name: str) -> bool:
    """Does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class JsonConverter:
    """Makes a value fit for JSON. NaN, infinities and missing values become null."""

    def __init__(self, unknown_as_text: bool) -> None:
        self._unknown_as_text = unknown_as_text
        self._remaining = MAX_VALUES

    def convert(self, value: Any) -> Any:
        self._remaining -= 1
        if self._remaining < 0:
            raise ValueError("too many values")
        if value is None or isinstance(value, (str, int)):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): self.convert(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.convert(item) for item in value]
        if type(value).__name__ in ("NAType", "NaTType"):
            return None
        if isinstance(value, (datetime.date, datetime.time)):
            return value.isoformat()
        if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
            if value.size > self._remaining:
                raise ValueError("too many values")
            return self.convert(value.tolist())
        if self._unknown_as_text:
            return str(value)
        raise TypeError("not a JSON value")


def extract_fields(value: Any) -> dict[str, Any]:
    if type(value) is str or is_instance(value, "numpy", "str_"):
        return {"text": value}
    if isinstance(value, (list, dict)):
        return {"json": JsonConverter(unknown_as_text=False).convert(value)}
    if is_instance(value, "pandas", "DataFrame") and value.size <= MAX_VALUES:
        columns = {name: column.tolist() for name, column in value.items()}
        return {"data": JsonConverter(unknown_as_text=True).convert(columns)}
    if is_instance(value, "matplotlib.figure", "Figure"):
        return {"chart": JsonConverter(unknown_as_text=True).convert(charts.extract(value))}
    return {}


def display_images(module: Any) -> None:
    original = module.Image.save
    kernel_pid = os.getpid()

    @functools.wraps(original)
    def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        original(image, fp, *arguments, **options)
        if isinstance(fp, (str, bytes, os.PathLike)) and os.getpid() == kernel_pid:
            display(image)

    def show(image: Any, title: str | None = None) -> None:
        display(image)

    module.Image.save = save
    module.Image.show = show


def install(shell: Any) -> None:
    original = shell.display_formatter.format

    def format_with_fields(value: Any, *arguments: Any, **options: Any) -> Any:
        bundle, metadata = original(value, *arguments, **options)
        # The cell and its other representations must not suffer from a failure here.
        with suppress(Exception):
            if bundle and "application/json" not in bundle and (fields := extract_fields(value)):
                bundle[FIELDS_TYPE] = json.dumps(fields, allow_nan=False)
        return bundle, metadata

    shell.display_formatter.format = format_with_fields
    after_import("PIL.Image", display_images)
    after_import("matplotlib.axes", charts.record_box_statistics)
