"""The passes that have a name: those of installed packages and of plugin files."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxpass.errors import FileError, OnnxpassWarning, UsageError, did_you_mean, one_line
from onnxpass.pipeline.options import options_of
from onnxpass.pipeline.passes import Pass, Repeat

ENTRY_POINT_GROUP = "onnxpass.passes"


class Registry(Mapping[str, type[Pass]]):
    """Pass classes by name. `registry()` is the one that pipeline text uses by default."""

    def __init__(self) -> None:
        self._passes: dict[str, type[Pass]] = {}
        self._unread: ModuleType | None = None
        """A package whose passes are imported only as they are asked for."""

    @classmethod
    def discover(cls) -> Registry:
        """A new registry of the passes that installed packages offer."""
        found = cls()
        entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        # With no second package no names can clash, so a command need not import every pass.
        if len(entries) == 1:
            with contextlib.suppress(Exception, SystemExit):  # The loop below says what failed.
                if isinstance(offer := next(iter(entries)).load(), ModuleType):
                    found._unread = offer
                    return found
        for entry in sorted(entries, key=lambda entry: entry.name):
            found._add_plugin(f"{entry.name} ({entry.value})", entry.load)
        return found

    def add(self, cls: type[Pass]) -> type[Pass]:
        """Register the pass `cls`, and return it. This can be a class decorator.

        Raises:
            UsageError: Another pass has its name.
        """
        self._read_all()
        known = (
            Repeat if cls.pass_name == Repeat.pass_name else self._passes.get(cls.pass_name, cls)
        )
        if known is not cls:
            sources = " and ".join(f"{c.__module__}.{c.__qualname__}" for c in (known, cls))
            raise UsageError(f"two passes are named {cls.pass_name!r}: {sources}. Rename one.")
        self._passes[cls.pass_name] = cls
        return cls

    def add_file(self, path: str | os.PathLike[str]) -> None:
        """Run the Python file at `path`, and register the passes that it defines.

        A file that raises is left out, with a warning.

        Raises:
            FileError: There is no such file.
        """
        spec = importlib.util.spec_from_file_location(f"onnxpass_plugin_{Path(path).stem}", path)
        if spec is None or spec.loader is None or not Path(path).is_file():
            raise FileError(f"the plugin {path} is not a .py file that exists")
        module, loader = importlib.util.module_from_spec(spec), spec.loader

        def load() -> ModuleType:
            sys.modules[spec.name] = module  # Dataclasses look their module up there.
            loader.exec_module(module)
            return module

        self._add_plugin(os.fspath(path), load)

    def create(self, name: str, /, **options: Any) -> Pass:
        """The pass of this `name` with these `options`.

        Raises:
            UsageError: There is no such pass, or an option is unknown, missing or of a wrong type.
        """
        if name not in self:
            raise UsageError(f"there is no pass {name!r}.{did_you_mean(name, [*self, 'repeat'])}")
        return instantiate(self[name], options)

    def _add_plugin(self, label: str, load: Callable[[], Any]) -> None:
        try:
            classes = _passes_in(load())
            for cls in classes:
                options_of(cls)  # Annotations that do not resolve fail here, not in the help.
        except (Exception, SystemExit) as error:  # A plugin is anybody's code.
            message = f"the plugin {label} is left out: {type(error).__name__}: {one_line(error)}"
            warnings.warn(message, OnnxpassWarning, stacklevel=2)
            return
        for cls in classes:
            self.add(cls)

    def _read_all(self) -> None:
        if package := self._unread:
            self._unread = None
            self._add_plugin(package.__name__, lambda: package)

    def __getitem__(self, name: str) -> type[Pass]:
        if self._unread and isinstance(name, str):
            cls = getattr(self._unread, name.title().replace("_", ""), None)
            if inspect.isclass(cls) and issubclass(cls, Pass) and cls.pass_name == name:
                return cls
        self._read_all()
        return self._passes[name]

    def __iter__(self) -> Iterator[str]:
        self._read_all()
        return iter(sorted(self._passes))

    def __len__(self) -> int:
        self._read_all()
        return len(self._passes)


@functools.cache
def registry() -> Registry:
    """The registry that pipeline text uses by default."""
    return Registry.discover()


def imported_names(passes: Registry) -> set[str]:
    """The names that `passes` has without importing more. Those of all plugins are among them."""
    return set(passes._passes)


def instantiate(cls: type[Pass], options: Mapping[str, Any]) -> Pass:
    """Make a pass, with a clear error for an unknown or missing option."""
    known = {option.name: option for option in options_of(cls)}
    for name in options:
        if name not in known:
            raise UsageError(f"{cls.pass_name} has no option {name!r}.{did_you_mean(name, known)}")
    for option in known.values():
        if option.required and option.name not in options:
            raise UsageError(f"{cls.pass_name} needs the option {option.name!r}")
    return cls(**options)


def _passes_in(offer: Any) -> list[type[Pass]]:
    """A plugin offers a pass class, or a module: its `__all__`, or else the classes it defines."""
    items = [offer]
    if isinstance(offer, ModuleType):
        package = f"{offer.__name__}."
        own = (
            n
            for n, item in vars(offer).items()
            if f"{getattr(item, '__module__', '')}.".startswith(package)
        )
        items = [getattr(offer, name) for name in getattr(offer, "__all__", own) if name[0] != "_"]
    classes = [item for item in items if inspect.isclass(item) and issubclass(item, Pass)]
    concrete = [cls for cls in classes if not inspect.isabstract(cls)]
    if not concrete and not (isinstance(offer, ModuleType) and _registers_more(offer)):
        raise TypeError("it defines no pass")
    return concrete


def _registers_more(module: ModuleType) -> bool:
    """Whether a module imports what registers something other than a pass: an op or a metric."""
    return not {"declare", "error_metric", "infers", "ops"}.isdisjoint(vars(module))
