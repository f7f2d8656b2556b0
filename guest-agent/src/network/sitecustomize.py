"""Points certifi, which heeds no variable, at the bundle that holds the sandbox's certificate authority."""

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class CertifiFinder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None", _: object = None) -> "ModuleSpec | None":
        bundle = os.environ.get("SSL_CERT_FILE")
        spec = PathFinder.find_spec(name, path) if bundle and name == "certifi.core" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_redirect(module: "ModuleType") -> None:
                load(module)
                vars(module)["where"] = lambda: bundle

            vars(spec.loader)["exec_module"] = load_and_redirect
        return spec


sys.meta_path.insert(0, CertifiFinder)

# This file hides any other of its name.
hidden = PathFinder.find_spec(__name__, [path for path in sys.path if path != os.path.dirname(__file__)])
if hidden and hidden.loader:
    __file__ = hidden.origin or __file__
    hidden.loader.exec_module(sys.modules[__name__])
