"""A compiler framework for ONNX models. `onnxpass.api` lists the names that it offers."""

import importlib.util
from typing import TYPE_CHECKING

from onnxpass._version import __version__ as __version__

if TYPE_CHECKING:
    from onnxpass.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Importing onnx takes a second, which `onnxpass --help` should not wait for.
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = importlib.import_module("onnxpass.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'onnxpass' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
