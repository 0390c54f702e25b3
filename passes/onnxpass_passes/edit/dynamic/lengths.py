"""After the rewrite: capping a length, saying what it may be, and choosing sizes to verify."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxpass import Context, Model, PassError
from onnxpass_passes.edit.dynamic.guards import guard_length
from onnxpass_passes.edit.dynamic.limits import ValidSizes
from onnxpass_passes.edit.dynamic.outputs import Rewritten
from onnxpass_passes.edit.dynamic.padding import Padding
from onnxpass_passes.edit.dynamic.selection import NewDim


def note_guesses(context: Context, rewritten: Rewritten, length: NewDim, longest: int) -> None:
    """List what a length rests on. Raises `PassError` if a table ends before `longest`."""
    for guess in dict.fromkeys(rewritten.limits.guesses_for(length.name)):
        if guess.table and longest > length.frozen:
            raise PassError(
                f"{length.name!r} cannot grow to {longest}: {guess.table!r} has only "
                f"{length.frozen} places"
            )
        context.note(f"guess for {length.name}: {guess.text}")


def limit_length(
    model: Model, context: Context, rewritten: Rewritten, length: NewDim, max_length: int | None
) -> ValidSizes:
    """Guard a length that rests on a guess or has a `max_length`, and say which sizes work."""
    note_guesses(context, rewritten, length, max_length or length.frozen)
    guesses = rewritten.limits.guesses_for(length.name)
    valid = rewritten.limits.valid_sizes(length, rewritten.lengths)
    cap, reason = max_length or (length.frozen if guesses else None), ""
    if cap is not None:
        if not valid.least <= cap <= (valid.most or cap):
            raise PassError(f"max_length cannot be {cap}, since {length.name!r} must be {valid}")
        guard_length(model, length, cap)
        valid = replace(valid, most=cap)
        if max_length is None and not any(guess.table for guess in guesses):
            reason = ". If the guesses hold beyond that, raise it with unfreeze's max_length"
    context.note(
        f"{length.name} must be {valid}{reason}"
        if str(valid)
        else f"{length.name} may have any size"
    )
    return valid


def trial_sizes(paddings: Sequence[Padding], valid: Sequence[ValidSizes]) -> list[dict[str, int]]:
    """Lengths that the model takes: the frozen ones, each shorter in turn, and all longer."""
    pairs = {p.length.name: (p, own) for p, own in zip(paddings, valid, strict=True)}
    usual = {name: own.at_most(p.length.frozen) for name, (p, own) in pairs.items()}
    trials = [usual]
    for name, (padding, own) in pairs.items():
        shorter = padding.shorter_sizes if len(pairs) == 1 else padding.shorter_sizes[:1]
        trials += [usual | {name: own.at_most(size)} for size in shorter]
    # Each grows by another amount, so that a height which is read for a width shows.
    longer = {
        name: own.at_most(usual[name] + steps * own.step)
        for steps, (name, (_, own)) in enumerate(pairs.items(), 1)
    }
    trials.append(longer)
    return [sizes for index, sizes in enumerate(trials) if sizes not in trials[:index]]
