"""The undo journal, through which every change to a model goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_Action = Callable[..., None]


@dataclass(frozen=True, slots=True)
class Mark:
    """The end of one rule application, or of one pass if `rule` is empty."""

    position: int
    passes: tuple[str, ...]
    """The passes that were running, outermost first."""
    rule: str = ""
    where: str = ""


class Journal:
    """A list of reversible changes, with a cursor."""

    def __init__(self) -> None:
        self.position = 0
        """How many changes are in force. Compare two readings to see whether a model changed."""
        self.marks: list[Mark] = []
        self.passes: tuple[str, ...] = ()
        self.listeners: list[Callable[[object], None]] = []
        """Each is told of the object that a change, or its undoing, touches."""
        self._entries: list[tuple[_Action, _Action, tuple[Any, ...]]] = []
        self._recording = True

    def perform(self, do: _Action, undo: _Action, *arguments: Any) -> None:
        """Make a change. Both actions get `arguments`, and the first of those is what changes."""
        do(*arguments)
        if self._recording:
            self._entries.append((do, undo, arguments))
            self.position += 1
            for listener in self.listeners:
                listener(arguments[0])

    def mark(self, rule: str = "", where: str = "") -> None:
        """Note a point at which the model is whole, for statistics and blame."""
        self.marks.append(Mark(self.position, self.passes, rule, where))

    def subjects_since(self, position: int) -> list[object]:
        """What each change since `position` touched."""
        return [arguments[0] for _, _, arguments in self._entries[position : self.position]]

    def rollback(self, position: int) -> None:
        """Undo, and forget, everything since `position`."""
        self._seek(position)
        del self._entries[position:]
        while self.marks and self.marks[-1].position > position:
            self.marks.pop()

    @contextmanager
    def visiting(self, position: int) -> Iterator[None]:
        """Show the model as it was at `position`. It must not be changed meanwhile."""
        present = self.position
        self._seek(position)
        try:
            yield
        finally:
            self._seek(present)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing, while building objects that the model does not refer to yet."""
        was_recording, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = was_recording

    def _seek(self, position: int) -> None:
        while self.position != position:
            if self.position > position:
                self.position -= 1
                _, action, arguments = self._entries[self.position]
            else:
                action, _, arguments = self._entries[self.position]
                self.position += 1
            action(*arguments)
            for listener in self.listeners:
                listener(arguments[0])


class Recorded:
    """An object whose public fields are assigned through the journal."""

    @property
    def journal(self) -> Journal:
        """The journal of the model that this belongs to."""
        raise NotImplementedError

    def __setattr__(self, name: str, new: object) -> None:
        if isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"{type(self).__name__}.{name} cannot be assigned")
        old = getattr(self, name)
        # Mappings are never taken as equal, because 0.0 == -0.0 inside one.
        if old is not new and (isinstance(new, dict) or type(old) is not type(new) or old != new):
            self.journal.perform(_assign, _unassign, self, name, old, new)


def _assign(target: object, name: str, old: object, new: object) -> None:
    vars(target)[name] = new


def _unassign(target: object, name: str, old: object, new: object) -> None:
    vars(target)[name] = old
