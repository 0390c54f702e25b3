"""Seeing to it that each change was executed, and could have moved something that was compared.

What the runs on the whole model miss is tried in three more ways: by comparing the tensors after
the change, which brings a branch that was not taken out of its If; by cutting the changed nodes out
and comparing them on generated tensors; and on other inputs. The rest is unverified.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxpass import ops
from onnxpass.errors import RunError
from onnxpass.excerpts import excerpt
from onnxpass.ir.graph import Graph, Node, Use, Value
from onnxpass.ir.types import Type, type_from_proto
from onnxpass.model import Model
from onnxpass.runtime.backend import Runtime, UnsupportedError
from onnxpass.runtime.contracts import Contract, Trial, Verdict
from onnxpass.runtime.runner import CopyRunner, Runner
from onnxpass.runtime.verify import Observation, Verification
from onnxpass.verification.changes import Change, Changes, node_of, return_node
from onnxpass.verification.parts import Part, PartFeeds
from onnxpass.verification.reach import can_matter, is_empty, is_step, reach
from onnxpass.verification.survey import Survey

_MOST_EXPLORATIONS = 32
_QUICK_LOOKS = 2
_MOST_PARTS = 200
_MOST_NAMED = 3
_DEAD_CHANNELS = "channels that no input opened were not compared"


class _Pair(NamedTuple):
    """A value, and the one of the old state that it should equal."""

    new: Value
    old: Value
    is_certain: bool
    """A name may deceive, and a new branch has to be right only when it is taken."""


class Coverage:
    """The changes since a position of the journal that have not been seen to be right yet.

    Args:
        model: In its new state.
        start: The position of the old state.
        whole: The verification of the whole model, which has judged `after`.
        after: The new state.
        is_edit: Whether values inside the model may differ on purpose.
    """

    def __init__(
        self, model: Model, start: int, whole: Verification, after: Runner, *, is_edit: bool
    ) -> None:
        self._model, self._start, self._whole, self._after = model, start, whole, after
        self._is_edit, self._runtime = is_edit, whole.trial.before.runtime
        self._changes = Changes(model, start)
        self._compared = {name for run in whole.observations for name in run.outputs}
        # An edit's contract need not speak of every output.
        exits = [
            Use(return_node(model.graph), slot)
            for slot, output in enumerate(model.graph.outputs)
            if (not is_edit or output.name in self._compared) and not is_empty(output.value)
        ]
        roots = filter(None, (node.inputs[slot] for node, slot in exits))
        live = reach(roots, can_matter) | set(exits)
        self.pending = {change: None for change in self._changes.found if change in live}
        self._runnable: dict[object, bool] = {}

    def complete(self) -> Verdict:
        """Look at what is pending, and give the verdict on it."""
        graph = self._model.graph
        roots = {output.name: output.value for output in graph.outputs}
        whole = Part(graph.nodes, list(graph.inputs), list(roots.values()))
        types = {value.name: type_from_proto(value.declared) for value in graph.inputs}
        verdict = self._observe(whole, types, roots, self._whole, self._after, self._is_edit)
        attempts = itertools.chain(
            self._attempts(self._is_barrier, tight=False),
            self._attempts(lambda _: True, tight=False),
            self._attempts(lambda _: True, tight=True),
        )
        for pairs, tight in itertools.islice(attempts, _MOST_PARTS):
            if verdict.status == "failed":
                return verdict
            verdict += self._compare_alone(pairs, tight)
        if verdict.status == "failed" or not self.pending:
            return verdict
        return verdict + Verdict("unverified", reason=self._unseen())

    def _unseen(self) -> str:
        nodes = list(dict.fromkeys(map(node_of, self.pending)))
        named = ", ".join(map(_where, nodes[:_MOST_NAMED]))
        more = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
        return (
            f"no run let the change at {named}{more} reach an output, and it could not be "
            "compared alone; pass inputs that reach it with --feeds"
        )

    # What a run has shown.

    def _observe(
        self,
        part: Part,
        types: Mapping[str, Type | None],
        roots: Mapping[str, Value],
        verification: Verification,
        runner: Runner,
        is_last: bool,
    ) -> Verdict:
        """Strike off what the runs of a part have reached, and look for inputs that reach more."""
        survey_by = functools.partial(
            Survey, part, types, roots, self.pending, self._runtime, self._is_trusted
        )
        survey = survey_by(by_channel=not self._is_edit)
        verdict, observations = Verdict("verified"), verification.observations
        for observation in observations[: None if is_last else _QUICK_LOOKS]:
            self._strike(survey.reached(observation))
        # Comparing a part alone takes fewer runs than this search, so that comes first if it can.
        explores = is_last and observations
        explorations = runner.generator.explorations(observations[0].feeds) if explores else ()
        compared = frozenset(roots)
        for feeds in itertools.islice(explorations, _MOST_EXPLORATIONS):
            if survey.hopeful.isdisjoint(self.pending) or verdict.status == "failed":
                break
            if not survey.reached(Observation(feeds, compared)).isdisjoint(self.pending):
                count = len(observations)
                verdict += verification.judge_also(runner, feeds)
                for observation in observations[count:]:
                    self._strike(survey.reached(observation))
        if explores and not self._is_edit and not survey.hopeful.isdisjoint(self.pending):
            verdict += self._despite_dead_channels(
                survey_by(by_channel=False), verification, runner
            )
        runner.close()
        verification.trial.before.close()
        return verdict

    def _despite_dead_channels(
        self, survey: Survey, verification: Verification, runner: Runner
    ) -> Verdict:
        """Training leaves some channels dead on any input. Those that open at all are compared."""
        first, verdict = verification.observations[0], Verdict("verified")
        if (reached := survey.reached(first)).isdisjoint(self.pending):
            return verdict
        explorations = runner.generator.explorations(first.feeds)
        for feeds in itertools.islice(explorations, _MOST_EXPLORATIONS):
            verdict += verification.judge_also(runner, feeds)
        self._strike(reached)
        return verdict + Verdict("verified", notes=(_DEAD_CHANNELS,))

    def _is_trusted(self, use: Use) -> bool:
        """Whether a step, or a gate that has no probe, is taken to be open.

        That is so where its operand has no counterpart, and so could not be compared instead.
        """
        return self._is_edit or (is_step(use) and self._changes.old_operand(use) is None)

    def _strike(self, reached: Collection[Change]) -> None:
        for change in [change for change in self.pending if change in reached]:
            del self.pending[change]

    # Parts that are compared alone.

    def _attempts(
        self, stops: Callable[[Use], bool], *, tight: bool
    ) -> Iterator[tuple[list[_Pair], bool]]:
        """For each scope, the values after its pending changes that can be compared."""
        by_scope: dict[Graph, list[Change]] = defaultdict(list)
        for change in self.pending:
            by_scope[node_of(change).graph].append(change)
        for changes in by_scope.values():
            pairs = self._frontier([change for change in changes if change in self.pending], stops)
            groups: dict[object, list[_Pair]] = defaultdict(list)
            for pair in pairs:
                groups[pair.new.graph, pair.is_certain].append(pair)
            yield from ((group, tight) for group in groups.values())

    def _is_barrier(self, use: Use) -> bool:
        """Whether a comparison here shows what the runs on the whole model could not."""
        if use.node.is_return and use.node.graph is self._model.graph:
            return self._model.graph.outputs[use.slot].name not in self._compared
        return use.node.is_return or is_step(use) or not self._can_run(use.node)

    def _frontier(self, changes: Sequence[Change], stops: Callable[[Use], bool]) -> list[_Pair]:
        """The first values from the changes on that have a counterpart and a use which `stops`."""
        pairs: dict[Value, _Pair] = {}
        pending = [u for c in changes for u in ([c] if isinstance(c, Use) else _uses_of(c))]
        seen = set(pending)
        while pending:
            node, slot = use = pending.pop()
            value = node.inputs[slot]
            assert value is not None
            if stops(use) and (pair := self._paired(use, value)):
                pairs.setdefault(value, pair)
            elif self._can_run(node) and not node.is_op("Shape", "Size"):
                unseen = [following for following in _uses_of(node) if following not in seen]
                seen.update(unseen)
                pending += unseen
        return list(pairs.values())

    def _paired(self, use: Use, value: Value) -> _Pair | None:
        if old := self._changes.old_operand(use) or self._changes.counterpart(value):
            return _Pair(value, old, not self._is_edit)
        owner = use.node.graph.owner if use.node.is_return else None
        result = owner.outputs[use.slot] if owner and owner.is_op("If") else None
        old = self._changes.namesake(value) or (result and self._changes.counterpart(result))
        return _Pair(value, old, is_certain=False) if old else None

    def _compare_alone(self, pairs: Sequence[_Pair], tight: bool) -> Verdict:
        is_given = self._boundary(pairs, tight)
        new = Part.behind([pair.new for pair in pairs], is_given)
        types, roots = new.input_types(), {f"out{i}": pair.new for i, pair in enumerate(pairs)}
        with self._model.journal.visiting(self._start):
            # A custom op that only one state has would be fed on one side and not on the other.
            if not (new.can_be_fed and all(pair.old.alive for pair in pairs)):
                return Verdict("verified")
            old = Part.behind([pair.old for pair in pairs], is_given)
            feeds = PartFeeds(old.input_types() | types)
            before = Runner(old.to_model(old.outputs, feeds.types), self._runtime)
        if not old.can_be_fed:
            return Verdict("verified")
        after = CopyRunner(new.to_model(new.outputs, feeds.types), self._runtime)
        after.generator = before.generator
        real = [observation.feeds for observation in self._whole.observations[:2]]
        # The last attempt does without the feeds that have failed to reach the changes so far.
        usable = feeds.for_runner(before, [] if tight else real or self._whole.trial.given[:2])
        if not usable:
            return Verdict("verified")
        trial = Trial(before, after, usable)
        verification = Verification(Contract(), trial, self._whole.tolerance, look_for_trouble=True)
        verdict = verification.judge(after)
        if verdict.status == "verified":
            count = len(self.pending)
            self._strike(
                [use for pair in pairs for use in self._seen_uses(pair, verification, roots)]
            )
            verdict += self._observe(new, feeds.types, roots, verification, after, tight)
            if verdict.status == "verified":
                notes = ["some changes were compared alone"] if len(self.pending) < count else []
                notes += (note for note in verdict.notes if note == _DEAD_CHANNELS)
                return Verdict("verified", verdict.error, notes=tuple(notes), runs=verdict.runs)
        if verdict.status == "unverified" or not pairs[0].is_certain:
            return Verdict("verified")
        return replace(verdict, reason=_in_model_terms(verdict.reason, roots))

    def _seen_uses(
        self, pair: _Pair, verification: Verification, roots: Mapping[str, Value]
    ) -> list[Use]:
        """The operands that a value which was found right has taken over from its counterpart."""
        names = (name for observation in verification.observations for name in observation.outputs)
        if not any(roots[name] is pair.new for name in names):
            return []
        return [u for u in pair.new.uses if self._changes.old_operand(u) in (None, pair.old)]

    def _boundary(self, pairs: Sequence[_Pair], tight: bool) -> Callable[[Value], bool]:
        """Which values a part takes as inputs, though a node computes them."""
        compared = {value for pair in pairs for value in (pair.new, pair.old)}
        changed = {node_of(change) for change in self.pending}
        behind = Part.behind([pair.new for pair in pairs], lambda _: False).nodes if tight else []
        for node in behind:
            if any(value.producer in changed for value in node.dependencies):
                changed.add(node)
        steady = {v for node in behind if node not in changed for v in node.results}
        cuts = {v for v in steady - compared if v.dtype.is_float and self._changes.is_old(v)}

        def is_given(value: Value) -> bool:
            return value in cuts or (
                value.producer is not None and not self._can_run(value.producer)
            )

        return is_given

    def _can_run(self, node: Node) -> bool:
        """Whether the runtime has the op, and a kernel for its types."""
        if self._whole.observations or node.is_return:
            return True
        if node.bodies or self._model.callee(node):
            called = (f.graph for f in self._model.called_functions([node]))
            return all(self._can_run(n) for graph in (*node.bodies, *called) for n in graph.nodes)
        if node.signature:
            return ops.has_kernel(node)
        key = node.domain, node.op_type
        if key not in self._runnable:
            self._runnable[key] = _is_known(node, self._runtime)
        return self._runnable[key]


def _uses_of(node: Node) -> list[Use]:
    """Where the results of a node go. Those of a body's return node are its owner's."""
    source = (node.graph.owner if node.is_return else node) or node
    return [use for value in source.results for use in value.uses]


def _is_known(node: Node, runtime: Runtime) -> bool:
    try:
        Runner(excerpt([node]), runtime).load()
    except UnsupportedError:
        return False
    except RunError:  # It has been found, though its operands may not be typed.
        return all(value.type for value in node.operands)
    return True


def _where(node: Node) -> str:
    owner = node.graph.owner
    return f"{node} in a body of {owner}" if owner else str(node)


def _in_model_terms(reason: str, roots: Mapping[str, Value]) -> str:
    for name, value in roots.items():
        reason = reason.replace(f"the output {name!r}", f"the inner tensor {value.name!r}")
    return f"{reason}, when the changed part is compared alone"
