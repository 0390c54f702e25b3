"""Objects whose every change reaches the journal, however Python lets one make it.

- `node.name = "a"` goes through `Recorded.__setattr__`.
- `node.metadata["k"] = "v"` goes through `RecordedDict`.
- `value.declared.denotation = "IMAGE"` cannot be intercepted, since protos are C objects. The
  journal watches each proto that has been handed out, and finds the change at its next `sync`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from google.protobuf.message import Message

from onnxpass.ir.journal import Journal

K = TypeVar("K")
V = TypeVar("V")
M = TypeVar("M", bound=Message)

_ABSENT: Any = object()


class Recorded:
    """An object whose public fields are assigned through the journal."""

    @property
    def journal(self) -> Journal:
        """The journal of the model that this belongs to."""
        raise NotImplementedError

    @property
    def _subject(self) -> Recorded:
        """What the journal holds on to in place of this object."""
        return self

    def __setattr__(self, name: str, new: object) -> None:
        field = getattr(type(self), name, None)
        if isinstance(field, property | functools.cached_property):
            raise AttributeError(f"{type(self).__name__}.{name} cannot be assigned")
        old = vars(self).get(name) if isinstance(field, ProtoField) else getattr(self, name)
        if _is_same(old, new):
            return
        if isinstance(new, Mapping):
            new = (field.kind if isinstance(field, DictField) else RecordedDict).checked(self, new)
        elif isinstance(new, Message):
            self.journal.watch(new)
        self.journal.perform(_assign, _unassign, self._subject, name, old, new)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__}.{name} cannot be deleted")


class RecordedDict(dict[K, V]):
    """A dict whose changes are journalled as its owner's. It reads as fast as a plain one."""

    __slots__ = ("owner",)
    owner: Any

    @classmethod
    def of(cls, owner: Recorded, items: Mapping[K, V]) -> RecordedDict[K, V]:
        """A copy of `items` that belongs to `owner`."""
        mapping = cls(items)
        mapping.owner = owner._subject
        return mapping

    @classmethod
    def checked(cls, owner: Recorded, items: Mapping[K, V]) -> RecordedDict[K, V]:
        """As `of`, for items that a caller gave."""
        mapping = cls.of(owner, {})
        dict.update(mapping, {key: mapping._accept(key, item) for key, item in items.items()})
        return mapping

    def _accept(self, key: K, value: V) -> V:
        """What to store for a value that a caller gave."""
        return value

    def __setitem__(self, key: K, value: V) -> None:
        old, new = self.get(key, _ABSENT), self._accept(key, value)
        if not _is_same(old, new):
            self.owner.journal.perform(_set_item, _reset_item, self.owner, self, key, old, new)

    def __delitem__(self, key: K) -> None:
        remaining = dict(self)
        del remaining[key]
        self._keep_only(remaining)

    def _keep_only(self, items: dict[K, V]) -> None:
        # The whole dict is recorded, so that undoing puts each key back in its place.
        self.owner.journal.perform(_fill, _refill, self.owner, self, dict(self), items)

    def clear(self) -> None:
        if self:
            self._keep_only({})

    def pop(self, key: K, default: Any = _ABSENT, /) -> Any:
        if key not in self and default is not _ABSENT:
            return default
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[K, V]:
        key, value = dict(self).popitem()
        del self[key]
        return key, value

    def setdefault(self, key: K, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *mapping: Any, **items: Any) -> None:
        given: dict[Any, V] = dict(*mapping, **items)
        for key, value in given.items():
            self[key] = value

    def __ior__(self, items: Any) -> RecordedDict[K, V]:  # type: ignore[override, misc]
        self.update(items)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict, which belongs to no model."""
        return dict, (dict(self),)


class DictField(Generic[K, V]):
    """A field that holds a `RecordedDict`. Most stay empty, so each is made when first read."""

    def __init__(self, kind: type[RecordedDict[K, V]] = RecordedDict) -> None:
        self.kind = kind

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Recorded | None, cls: type | None = None) -> dict[K, V]:
        if owner is None:
            return self  # type: ignore[return-value]
        mapping = vars(owner)[self._name] = self.kind.of(owner, {})
        return mapping

    if TYPE_CHECKING:  # Without it at run time, Python reads the instance's dict directly.

        def __set__(self, owner: Recorded, items: Mapping[K, V]) -> None: ...


class ProtoField(Generic[M]):
    """A field that holds a proto or None. The journal watches the proto once it has been read."""

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Recorded | None, cls: type | None = None) -> M | None:
        if owner is None:
            return self  # type: ignore[return-value]
        proto: M | None = vars(owner).get(self._name)
        if proto is not None:
            owner.journal.watch(proto)
        return proto

    def __set__(self, owner: Recorded, proto: M | None) -> None:
        setattr(owner, self._name, proto)


def peek(owner: object, field: str) -> Any:
    """A dict or proto field, or None, for a reader that will not change it.

    This neither makes the dict nor has the proto watched, which would add up over a whole graph.
    """
    return vars(owner).get(field)


def _is_same(old: object, new: object) -> bool:
    if old is new:
        return True
    if isinstance(old, dict) and isinstance(new, Mapping):
        return list(old) == list(new) and all(map(_is_same, old.values(), new.values()))
    if type(old) is not type(new) or old != new:
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return all(map(_is_same, old, new))
    return not isinstance(old, float) or repr(old) == repr(new)  # 0.0 == -0.0


# The primitives that the journal records, in pairs that undo each other.


def _assign(owner: object, name: str, old: object, new: object) -> None:
    vars(owner)[name] = new


def _unassign(owner: object, name: str, old: object, new: object) -> None:
    vars(owner)[name] = old


def _set_item(owner: object, mapping: dict[K, V], key: K, old: V, new: V) -> None:
    dict.__setitem__(mapping, key, new)


def _reset_item(owner: object, mapping: dict[K, V], key: K, old: V, new: V) -> None:
    if old is _ABSENT:
        dict.__delitem__(mapping, key)
    else:
        dict.__setitem__(mapping, key, old)


def _fill(owner: object, mapping: dict[K, V], old: dict[K, V], new: dict[K, V]) -> None:
    dict.clear(mapping)
    dict.update(mapping, new)


def _refill(owner: object, mapping: dict[K, V], old: dict[K, V], new: dict[K, V]) -> None:
    _fill(owner, mapping, new, old)
