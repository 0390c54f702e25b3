"""What a run of a pipeline reports: as it goes, and when it is done."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import onnxpass
from onnxpass._version import FORMAT_VERSION
from onnxpass.model import Model
from onnxpass.rewrite.driver import Rewrite
from onnxpass.runtime.contracts import Verdict
from onnxpass.runtime.runner import declared_inputs


@dataclass(frozen=True)
class Summary:
    """A model's interface and op counts."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    ops: Mapping[str, int]

    @classmethod
    def of(cls, model: Model) -> Summary:
        """The summary of `model` as it is now."""
        return cls(
            {info.name: str(info.type) for info in declared_inputs(model)},
            {output.name: str(output.type) for output in model.graph.outputs},
            dict(sorted(model.op_counts().items())),
        )

    @property
    def nodes(self) -> int:
        """The number of nodes that are not Constant."""
        return sum(self.ops.values()) - self.ops.get("Constant", 0)


@dataclass
class Step:
    """One run of one pass. Its figures include the passes that it ran in turn."""

    name: str
    text: str
    depth: int
    nodes_before: int
    nodes_after: int = 0
    seconds: float = 0.0
    changed: bool = False
    rules: dict[str, int] = field(default_factory=dict)
    """How often each rule fired."""


@dataclass(frozen=True)
class Result:
    """What a pipeline did to a model."""

    before: Summary
    after: Summary
    steps: tuple[Step, ...]
    """Each pass in the order of starting."""
    verdict: Verdict | None
    """None if verification was off."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    records: Mapping[str, Any] = field(default_factory=dict)
    """Plain data that passes left, such as the plans that `quantize` tried."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The rules and passes that proved wrong and were left out, each with the reason."""

    @property
    def changed(self) -> bool:
        """Whether any pass changed the model."""
        return any(step.changed for step in self.steps)

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def _repr_html_(self) -> str:
        return onnxpass.Report.tables(self)


class Hooks:
    """Watches a run. Override what you need; none of these may change the model."""

    def before_pass(self, step: Step, model: Model) -> None:
        """A pass is about to run."""

    def after_pass(self, step: Step, model: Model) -> None:
        """A pass has finished, and `step` is complete."""

    def on_rewrite(self, rewrite: Rewrite) -> None:
        """A rule is about to replace values."""

    def on_progress(self, done: int, total: int) -> None:
        """The rules have got this far through the nodes."""

    def on_work(self, label: str, done: int, total: int) -> None:
        """A pass has taken this many of the steps of some long work."""

    def before_verification(self) -> None:
        """Models are about to be run and compared."""


class AllHooks(Hooks):
    """Hands each event on to several hooks."""

    def __init__(self, hooks: list[Hooks]) -> None:
        self._hooks = hooks

    def before_pass(self, step: Step, model: Model) -> None:
        for hook in self._hooks:
            hook.before_pass(step, model)

    def after_pass(self, step: Step, model: Model) -> None:
        for hook in self._hooks:
            hook.after_pass(step, model)

    def on_rewrite(self, rewrite: Rewrite) -> None:
        for hook in self._hooks:
            hook.on_rewrite(rewrite)

    def on_progress(self, done: int, total: int) -> None:
        for hook in self._hooks:
            hook.on_progress(done, total)

    def on_work(self, label: str, done: int, total: int) -> None:
        for hook in self._hooks:
            hook.on_work(label, done, total)

    def before_verification(self) -> None:
        for hook in self._hooks:
            hook.before_verification()
