"""The undo journal, through which every change to a model goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

_Action = Callable[..., None]


@dataclass(frozen=True, slots=True)
class Mark:
    """The end of one rule application, or of one pass if `rule` is empty."""

    position: int
    passes: tuple[str, ...]
    """The passes that were running, outermost first."""
    rule: str = ""
    where: str = ""
    approximates: bool = False
    """Whether the rule only approximates what it replaced."""


class Journal:
    """A list of reversible changes, with a cursor."""

    def __init__(self, model: object = None) -> None:
        """`model` is what listeners are told of when a proto was changed in place."""
        self.position = 0
        """How many changes are in force. Compare two readings to see whether a model changed."""
        self.marks: list[Mark] = []
        self.passes: tuple[str, ...] = ()
        self.listeners: list[Callable[[object], None]] = []
        """Each is told of the object that a change, or its undoing, touches."""
        self._entries: list[tuple[_Action, _Action, tuple[Any, ...]]] = []
        self._recording = True
        self._model = model
        self._watched: dict[int, tuple[Message, bytes]] = {}

    def perform(self, do: _Action, undo: _Action, *arguments: Any) -> None:
        """Make a change. Both actions get `arguments`, and the first of those is what changes."""
        do(*arguments)
        if self._recording:
            self._entries.append((do, undo, arguments))
            self.position += 1
            for listener in self.listeners:
                listener(arguments[0])

    def watch(self, proto: Message) -> None:
        """Have `sync` look for changes in a proto of the model that a caller holds."""
        if id(proto) not in self._watched:
            self._watched[id(proto)] = proto, proto.SerializeToString()

    def sync(self) -> None:
        """Record the changes that were made in place to watched protos.

        This reads them all, so it is for the ends of passes, and not for each rewrite.
        """
        for proto, old in list(self._watched.values()):
            if (new := proto.SerializeToString()) != old:
                self.perform(self._write_proto, self._restore_proto, self._model, proto, old, new)

    def mark(self, rule: str = "", where: str = "", *, approximates: bool = False) -> None:
        """Note a point at which the model is whole, for statistics and blame."""
        if not rule:
            self.sync()
        self.marks.append(Mark(self.position, self.passes, rule, where, approximates))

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
        self.sync()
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

    def _write_proto(self, model: object, proto: Message, old: bytes, new: bytes) -> None:
        if proto.SerializeToString() != new:  # Parsing would detach the parts that callers hold.
            proto.ParseFromString(new)
        self._watched[id(proto)] = proto, new

    def _restore_proto(self, model: object, proto: Message, old: bytes, new: bytes) -> None:
        self._write_proto(model, proto, new, old)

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
