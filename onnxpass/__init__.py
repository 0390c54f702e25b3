"""A compiler framework for ONNX models. `onnxpass.api` lists the names that it offers."""

import functools
import importlib.util
from typing import TYPE_CHECKING

from onnxpass._version import __version__ as __version__

if TYPE_CHECKING:
    from onnxpass.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Each name is imported on first use, so that a command starts only what it needs.
        if home := _homes().get(name):
            globals()[name] = getattr(importlib.import_module(home), name)
            return globals()[name]
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__":
            return importlib.import_module("onnxpass.api").__all__
        raise AttributeError(f"module 'onnxpass' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]

    @functools.cache
    def _homes() -> dict[str, str]:
        """The module that `onnxpass.api` takes each name from, read without importing them all."""
        import ast

        source = importlib.util.find_spec("onnxpass.api").loader.get_source("onnxpass.api")
        return {
            alias.name: statement.module
            for statement in ast.parse(source).body
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("onnxpass.")
            for alias in statement.names
        }
