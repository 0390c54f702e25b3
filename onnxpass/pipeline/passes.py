"""The base classes of passes. One declaration gives a pass its API, text, subcommand and help."""

from __future__ import annotations

import abc
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, final

from onnxpass.errors import UsageError
from onnxpass.model import Model
from onnxpass.pipeline.options import convert, options_of
from onnxpass.rewrite.rules import Rule
from onnxpass.runtime.contracts import Contract

if TYPE_CHECKING:
    from onnxpass.pipeline.context import Context


@dataclass(frozen=True, repr=False)
class Pass(abc.ABC):
    """A change that keeps the model's interface and values.

    Subclass it as a frozen dataclass: fields are options, and the docstring is the help.
    """

    pass_name: ClassVar[str]
    """The name in pipeline text: the class's, in snake case, unless the class sets one."""
    recovers: ClassVar[bool] = False
    """Whether a rule or inner pass that proves wrong is left out, instead of failing the run."""
    tuned_for: ClassVar[tuple[str, ...]] = ()
    """The backends, such as "onnxruntime", in which tuning tries this pass. It needs no options."""

    def __init_subclass__(cls) -> None:
        if "pass_name" not in vars(cls):
            cls.pass_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        for option in options_of(type(self)):
            try:
                value = convert(getattr(self, option.name), option.hint)
            except ValueError as error:
                raise UsageError(f"option {option.name!r} of {self.pass_name}: {error}") from None
            object.__setattr__(self, option.name, value)

    @abc.abstractmethod
    def run(self, model: Model, context: Context) -> None:
        """Change `model`. If this raises, the manager undoes it."""

    def __str__(self) -> str:
        """The pipeline text that makes this pass."""
        given = ((o, getattr(self, o.name)) for o in options_of(type(self)))
        arguments = [
            f"{o.name}={_literal_text(value)}"
            for o, value in given
            if o.required or _literal_text(value) != _literal_text(o.default)
        ]
        return f"{self.pass_name}({', '.join(arguments)})" if arguments else self.pass_name


@dataclass(frozen=True, repr=False)
class Edit(Pass):
    """A change to what the model takes or computes, with a contract that says how."""

    keeps_types: ClassVar[bool] = False
    """Whether no value's type changes, so that the types which the model states can stay."""

    @abc.abstractmethod
    def apply(self, model: Model, context: Context) -> Contract:
        """Change `model`, and return what verification is to compare.

        Afterwards, stored types are inferred anew, but for outputs whose type this has stated.
        """

    @final
    def run(self, model: Model, context: Context) -> None:
        context.run_edit(self)


@dataclass(frozen=True, repr=False)
class RulePass(Pass):
    """A pass that applies its `rules` until none fits any more."""

    rules: ClassVar[Sequence[Rule]]

    def run(self, model: Model, context: Context) -> None:
        context.apply(self.rules)


@dataclass(frozen=True)
class Repeat(Pass):
    """Run some passes again and again, until a round changes nothing."""

    passes: tuple[Pass, ...]
    limit: int = 50
    """The most rounds to run."""

    def run(self, model: Model, context: Context) -> None:
        for _ in range(self.limit):
            if not context.run(*self.passes):
                return
        context.warn(f"{self} still changed the model in its last round")

    def __str__(self) -> str:
        limit = [f"limit={self.limit}"] if self.limit != Repeat.limit else []
        return f"repeat({', '.join([*map(str, self.passes), *limit])})"


def _literal_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{_literal_text(k)}: {_literal_text(v)}" for k, v in value.items())
            + "}"
        )
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_literal_text, value))}]"
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "1e999")
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    return str(value)
