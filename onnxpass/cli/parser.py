"""An argument parser whose complaints are one line, with near matches."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from onnxpass.errors import UsageError, did_you_mean


class Parser(argparse.ArgumentParser):
    """The parser of one command."""

    def __init__(self, command: str, description: str | None = None) -> None:
        super().__init__(
            f"onnxpass {command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An option added later must not break a script.
            conflict_handler="resolve",
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """The arguments. A mistyped flag is named before whatever it leaves missing."""
        flags = self._option_string_actions
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in flags and " " not in word:
                raise UsageError(f"{self.prog} has no option {flag}.{did_you_mean(flag, flags)}")
        args, extra = self.parse_known_args(self._with_negative_values_joined(words))
        if extra:
            self.error(
                f"unrecognized arguments: {' '.join(extra)}. A flag takes one word: "
                "repeat the flag, or put a value that has spaces in quotes"
            )
        return args

    def _with_negative_values_joined(self, words: Sequence[str]) -> list[str]:
        """argparse takes `-1` for a value, but `-1,3` and `-1=seq` for flags."""
        joined: list[str] = []
        for word in words:
            action = self._option_string_actions.get(joined[-1]) if joined else None
            if action and action.nargs is None and re.match(r"-\.?\d", word):
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return joined
