"""Reading the values of flags as people type them, by the type that the option has.

These all give {"x": [1, 3, 8, 8], "y": [1]}:

    --shapes x=1,3,8,8 --shapes y=1      --shapes x:1x3x8x8,y:1      (trtexec)
    --shapes "x=[1, 3, 8, 8], y=[1]"     --shapes "x:1,3,8,8 y:1"    (onnxsim)

What could mean two things raises ValueError, and is never guessed.
"""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from onnxpass.errors import OnnxpassWarning
from onnxpass.pipeline.options import alternatives, convert, entry_types, item_type, literal

_NOT_A_LITERAL: Any = object()
_QUOTES = "'\""
_CLOSERS = dict(zip("([{" + _QUOTES, ")]}" + _QUOTES, strict=True))
_NUMBER = r"[-+]?\d+"
# What starts another pair. `a==b`, `a<=b` and `a!=b` in an expression do not.
_NEXT_PAIR = r"\s*[,;]\s*(?=[^\s,;=]*[^\s,;=<>!]\s*=(?!=))|\s+(?=[^\s,;=]*[^\s,;=<>!]=(?!=))"
_NEXT_COLON_PAIR = r"[\s,;]+(?=[^\s,;]+:)"


class Reader:
    """Reads words.

    In free text a comma is just a comma. So text is cut only around names, which `is_name` knows.
    """

    def __init__(self, is_name: Callable[[str], bool] = lambda _: False) -> None:
        self._is_name = is_name

    def items(self, words: Iterable[str], hint: Any) -> list[Any]:
        """The items of type `hint` in a repeated flag: `a`, `a,b` or `["a", "b"]`."""
        found = []
        for word in words:
            if hint is int and re.fullmatch(r"[1-9]\d*([xX]\d+)+", word):  # As in 640x480.
                word = re.sub("[xX]", ",", word)
            is_list = _has_list(word) and not item_type(hint)
            if is_list and hint in (str, Any) and not isinstance(_literal(word), list):
                parts = (part.strip() for part in _split(_unbracketed(word.strip()), ","))
                is_list = not self._is_name(word) and any(map(self._is_name, filter(None, parts)))
            found += [self.value(part, hint) for part in (_parts(word) if is_list else [word])]
        return found

    def mapping(self, words: Iterable[str], key_hint: Any, value_hint: Any) -> dict[Any, Any]:
        """The entries in a repeated flag: `k=v`, `k=v,l=w`, `{"k": v}`, and `k:1,3` for shapes."""
        found: dict[Any, Any] = {}
        for word in words:
            whole = _literal(word)
            if isinstance(whole, dict):
                entries: list[tuple[Any, Any]] = list(whole.items())
            elif key_hint is value_hint is str:
                entries = self._text_pairs(word)
            else:
                pairs = self.pairs(word, colons=_is_numeric(value_hint))
                entries = [(_plain(k, key_hint), self.value(v, value_hint)) for k, v in pairs]
            for key, value in entries:
                if key not in found:
                    found[key] = value
                elif _are_disjoint_mappings(found[key], value):
                    found[key] |= value
                else:
                    raise ValueError(f"it has one key twice: {key!r}")
        return found

    def pairs(self, word: str, *, colons: bool = False) -> list[tuple[str, str]]:
        """The keys and values in one word. With `colons`, `key:value` is a pair too."""
        if "=" in word:
            parts = _split(word.strip(), _NEXT_PAIR)
            if len(parts) > 1 and "=" not in parts[0]:  # The first key has a comma or a space.
                parts = [word]
            triples = [part.partition("=") for part in parts]
        elif colons and ":" in word:
            triples = [part.rpartition(":") for part in _split(word.strip(), _NEXT_COLON_PAIR)]
        else:
            raise ValueError(f"write KEY=VALUE, not {word!r}")
        return [(_unquoted(key.strip()), value.strip()) for key, _, value in triples]

    def _text_pairs(self, word: str) -> list[tuple[str, str]]:
        key, _, text = word.partition("=")
        pairs = self.pairs(word)
        if pairs == [(key, text)] or any(self._is_name(name) for name, _ in pairs):
            return pairs
        if len(pairs) > 1 and all(value and "=" not in _masked(value) for _, value in pairs):
            message = f"{key!r} is set to all of {text!r}. For several pairs, repeat the flag."
            warnings.warn(message, OnnxpassWarning, stacklevel=2)
        return [(key, text)]

    def value(self, word: str, hint: Any) -> Any:
        """One value. It stays text if it is nothing else, for the pass to take or to refuse."""
        choices = alternatives(hint)
        entry = next(filter(None, map(entry_types, choices)), None)
        if entry and re.match(rf"{_NUMBER}:", word):
            pairs = self.pairs(word, colons=True)
            return {_plain(key, entry[0]): self.value(text, entry[1]) for key, text in pairs}
        item = next(filter(None, map(item_type, choices)), None)
        if item and _is_dim(item):
            found = _plain(word, hint)  # A name in quotes is a name, whatever it looks like.
            return [_dim(part) for part in _shape_parts(word)] if found is word else found
        if _is_dim(hint):
            return _dim(word)
        found = _plain(word, hint)
        if found is word and item and (_has_list(word) or str not in choices):
            return self.items([word], item)
        return found


def _plain(word: str, hint: Any) -> Any:
    """The literal that `word` spells if the type allows it, and else `word` itself."""
    if hint is str:
        return word
    found = _literal(word)
    if found is _NOT_A_LITERAL and re.fullmatch(_NUMBER, word.strip()) and hint is not Any:
        found = int(word)  # Python refuses 08.
    if found is not _NOT_A_LITERAL:
        with contextlib.suppress(ValueError, TypeError):
            return convert(found, hint)
    return word


def _literal(word: str) -> Any:
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return literal(ast.parse(word.strip(), mode="eval").body)
    return _NOT_A_LITERAL


def _are_disjoint_mappings(a: Any, b: Any) -> bool:
    return isinstance(a, dict) and isinstance(b, dict) and a.keys().isdisjoint(b)


def _is_dim(hint: Any) -> bool:
    """Whether the type is a size, or the name of a dynamic one."""
    return {int, str} <= set(alternatives(hint)) <= {int, str, type(None)}


def _is_numeric(hint: Any) -> bool:
    return hint is int or _is_dim(hint) or any(map(item_type, alternatives(hint)))


def _shape_parts(word: str) -> list[str]:
    text = _unbracketed(word.strip().removeprefix("torch.Size").rstrip(";"))
    if _has_list(text):
        return _parts(text)
    parts = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}*\s]\s*", text)
    numbers = sum(bool(re.fullmatch(_NUMBER, part)) for part in parts)
    # `max1` is a name, and `Nx3xHxW` is a shape.
    is_product = numbers and len(parts) > 2 and all(re.fullmatch(r"[-\w?]+", p) for p in parts)
    if is_product or numbers == len(parts):
        return parts
    return [text] if text else []


def _dim(word: str) -> int | str | None:
    """A size or a dim's name. A mistyped size must not become a name, and so a dynamic dim."""
    word = word.strip()
    if whole := re.fullmatch(rf"({_NUMBER})(\.0*)?", word):
        return int(whole[1])
    found = _literal(word)
    if found is None or isinstance(found, str):
        return found
    is_name = re.search(r"[^\W\d]", word) and not re.fullmatch(r"[-+.]*\d[\w.]*", word)
    is_balanced = all(word.count(left) == word.count(right) for left, right in ("()", "[]"))
    if word not in ("?", "*") and not (is_name and is_balanced and not re.search("[;=]", word)):
        raise ValueError(f"{word!r} is neither a whole number nor the name of a dim")
    return word


def _has_list(word: str) -> bool:
    return len(_split(word, ",")) > 1 or _unbracketed(word.strip()) != word.strip()


def _parts(word: str) -> list[str]:
    parts = [part.strip() for part in _split(_unbracketed(word.strip()), ",")]
    if not parts[-1]:  # As in (8,).
        parts.pop()
    if not all(parts):
        raise ValueError(f"{word!r} has an empty item")
    return [_unquoted(part) for part in parts]


def _split(word: str, separator: str) -> list[str]:
    """`word`, cut at each match of a pattern that lies outside all brackets and quotes."""
    masked = _masked(word)
    cuts = [0, *(end for found in re.finditer(separator, masked) for end in found.span()), None]
    return [word[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]


def _masked(word: str) -> str:
    """`word` with underscores for all that is inside brackets and quotes."""
    closers: list[str] = []
    masked = []
    for character in word:
        if closers and character == closers[-1]:
            closers.pop()
            masked.append("_" if closers else character)
            continue
        masked.append("_" if closers else character)
        if character in _CLOSERS and not (closers and closers[-1] in _QUOTES):
            closers.append(_CLOSERS[character])
    return "".join(masked)


def _unbracketed(word: str) -> str:
    while re.fullmatch(r"\(_*\)|\[_*\]", _masked(word)):
        word = word[1:-1].strip()
    return word


def _unquoted(word: str) -> str:
    return word[1:-1] if re.fullmatch(r"""(['"])_*\1""", _masked(word)) else word
