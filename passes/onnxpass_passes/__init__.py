"""The built-in passes. They use only the public API, and register as any plugin does."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxpass_passes.cleanup import *  # noqa: F403
    from onnxpass_passes.edit import *  # noqa: F403
    from onnxpass_passes.fuse import *  # noqa: F403
    from onnxpass_passes.legalize import *  # noqa: F403
    from onnxpass_passes.optimize import Optimize as Optimize
    from onnxpass_passes.precision import *  # noqa: F403
    from onnxpass_passes.speed import *  # noqa: F403
    from onnxpass_passes.speed.convolution import *  # noqa: F403
    from onnxpass_passes.speed.transformer import *  # noqa: F403
else:
    # A pass is looked for in this order, and a family is imported only when its turn comes.
    _FAMILIES = (
        "optimize",
        "cleanup",
        "fuse",
        "legalize",
        "edit",
        "speed",
        "speed.convolution",
        "speed.transformer",
        "precision",
    )

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return [offered for offered, _ in _offers()]
        if name[:1].isupper():
            for offered, family in _offers():
                if offered == name:
                    return getattr(family, name)
        raise AttributeError(f"module 'onnxpass_passes' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")

    def _offers():
        for package in _FAMILIES:
            family = importlib.import_module(f"{__name__}.{package}")
            for name, item in list(vars(family).items()):
                is_own = getattr(item, "__module__", "").startswith(family.__name__)
                if name[:1].isupper() and isinstance(item, type) and is_own:
                    yield name, family
