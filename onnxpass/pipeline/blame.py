"""Tracing a mismatch to the pass, and then to the rule application, that brought it in."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from onnxpass.ir.journal import Journal, Mark


def marks_since(journal: Journal, start: int) -> list[Mark]:
    """The marks after `start`. Of those at one position, that of the innermost rule or pass."""
    first_at: dict[int, Mark] = {}
    for mark in journal.marks:
        if start < mark.position <= journal.position:
            first_at.setdefault(mark.position, mark)
    return list(first_at.values())


def first_wrong_mark(journal: Journal, start: int, is_wrong: Callable[[], bool]) -> Mark | None:
    """The mark after `start` at which the model, right at `start` and wrong now, turns wrong."""
    marks = marks_since(journal, start)

    def first_of(candidates: list[Mark]) -> Mark:
        def wrong_at(mark: Mark) -> bool:
            with journal.visiting(mark.position):
                return is_wrong()

        return candidates[
            bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=wrong_at)
        ]

    if not marks:
        return None
    ends = {mark.position for mark in journal.marks if not mark.rule} | {marks[-1].position}
    end = first_of([mark for mark in marks if mark.position in ends]).position
    begin = max((position for position in ends if position < end), default=start)
    return first_of([mark for mark in marks if begin < mark.position <= end])


def describe(mark: Mark) -> str:
    """Who is to blame, in words."""
    culprit = f"the pass {mark.passes[-1]}"
    return f"the rule {mark.rule} at {mark.where}, in {culprit}" if mark.rule else culprit
