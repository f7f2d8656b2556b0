"""Keeps the clones of one snapshot from drawing the same random numbers."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

from import_hooks import after_import


def read_boot_id() -> bytes:
    """Differs in each clone and fork, and stays the same over a pause."""
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        return file.read()


class Reseeder:
    def __init__(self) -> None:
        self._boot_id = read_boot_id()
        self._seed_functions: dict[str, Callable[[], None]] = {}
        self._seeded_by_user: set[str] = set()
        after_import("random", self._watch)
        after_import("numpy.random", self._watch)

    def reseed_if_cloned(self) -> None:
        boot_id = read_boot_id()
        if boot_id != self._boot_id:
            self._reseed()
            self._boot_id = boot_id

    def forget_seeds(self) -> None:
        self._seeded_by_user.clear()
        self._reseed()

    def _reseed(self) -> None:
        for name, seed in self._seed_functions.items():
            if name not in self._seeded_by_user:
                seed()
        setattr(tempfile, "_name_sequence", None)

    def _watch(self, module: Any) -> None:
        name = module.__name__
        original = self._seed_functions[name] = module.seed

        @functools.wraps(original)
        def seed(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            # `random` calls the parameter `a`, and NumPy calls it `seed`.
            value = arguments[0] if arguments else options.get("a", options.get("seed"))
            if value is None:
                self._seeded_by_user.discard(name)
            else:
                self._seeded_by_user.add(name)

        # pickle finds a function by these two names.
        seed.__module__ = name
        seed.__qualname__ = "seed"
        module.seed = seed
