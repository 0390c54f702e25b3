"""A rule that is written as two expressions, with no plugin."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Builder, Context, Model, Pass, UsageError, Value, did_you_mean
from onnxpass_passes.edit.expression import Expression, Expressions, Fragment
from onnxpass_passes.edit.subgraphs.pattern import Match, TextPattern


@dataclass(frozen=True)
class Rewrite(Pass):
    """Replace each subgraph that matches a pattern by an expression that gives the same values.

    It is verified as an optimization. An approximation passes only under `--max-error`.
    """

    pattern: str
    """Such as "x * Sigmoid(x)". A name stands for any tensor, or as a keyword for any setting."""
    to: str
    """Such as "x / (1 + Exp(-x))"."""

    def run(self, model: Model, context: Context) -> None:
        pattern = TextPattern(self.pattern, model)
        expressions = Expressions(model, context, {"to": self.to})
        self._check_names(expressions)

        def bound(match: Match) -> Fragment:
            fragment = expressions.bind(match.bindings, match.roots[0].graph, len(match.results))
            if len(fragment.types) < len(match.results):
                raise UsageError(
                    f"at {match.roots[0]} the pattern has {len(match.results)} results in use, "
                    f"and `to` has {len(fragment.types)}"
                )
            return fragment

        def build(b: Builder, match: Match) -> list[Value]:
            return expressions.build(bound(match), b.graph)

        for match in pattern.matches(context):
            bound(match)
        if expressions.raise_opsets():
            pattern = TextPattern(self.pattern, model)
            pattern.matches(context)  # Says so if the conversion has taken the pattern apart.
        rule = pattern.rule("rewrite", build, approximates=context.max_error is not None)
        context.apply([rule], once=True)

    def _check_names(self, expressions: Expressions) -> None:
        known, lookup = Expression(self.pattern).names, expressions.lookup
        for name in sorted(expressions.names - set(known)):
            value = lookup.tensor(name) if lookup.has_tensor(name) else None
            if value is None or not (value.is_input or value.constant):
                raise UsageError(
                    f"`to` reads {name!r}, which is not in the pattern, nor an input or a weight."
                    f"{did_you_mean(name, known)}"
                )
