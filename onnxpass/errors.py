"""The errors that onnxpass raises on purpose. Each message is fit to show to a user."""

import difflib
from collections.abc import Iterable
from typing import Any


class OnnxpassError(Exception):
    """Base class of every error below. Each can be pickled, so it can cross a process pool."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args`, which a subclass's own __init__ may not take.
        return _restored, (type(self), self.args), vars(self)


def _restored(cls: type[OnnxpassError], args: tuple[object, ...]) -> OnnxpassError:
    return cls.__new__(cls, *args)


class UsageError(OnnxpassError):
    """The request is wrong: an unknown pass, option or tensor, or feeds that do not fit."""


class FileError(UsageError):
    """A file cannot be read or written."""


class PassError(OnnxpassError):
    """A pass refuses its work, or could not finish it."""


class InvalidModelError(OnnxpassError):
    """The graph is not a valid ONNX model."""


class RunError(OnnxpassError):
    """onnxruntime cannot load or run a model."""


class VerificationError(OnnxpassError):
    """The result does not keep its contract with the original."""


class OnnxpassWarning(UserWarning):
    """Something the user should know, which does not stop the work."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, led by a space, that offers the names nearest to `name`. May be empty."""
    names = list(dict.fromkeys(known))
    if near := difflib.get_close_matches(name, names):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if 0 < len(names) <= 8:
        return f" Choose from {', '.join(map(repr, names))}."
    return ""


def one_line(error: BaseException, limit: int = 400) -> str:
    """The message of another library's error, cut down to be part of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: object) -> str:
    """`text` with its control characters, such as a terminal's escape codes, spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
