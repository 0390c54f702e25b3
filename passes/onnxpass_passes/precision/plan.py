"""A plan, which is what a search has decided, and the file that it is saved in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from onnxpass import Edit, FileError, Pass, Repeat, input_file, output_file, parse_pipeline

_FORMAT, _VERSION = "onnxpass quantization plan", 1


@dataclass(frozen=True)
class Plan:
    """It holds no weights: those are rounded anew from the samples."""

    passes: tuple[Pass, ...]
    """The lossless passes that come first."""
    methods: Mapping[str, str]
    """The method of each layer that does not stay in float."""
    goal: str
    target: str
    portable: bool

    def save(self, path: str) -> None:
        """Write it as JSON."""
        fields = {**asdict(self), "passes": [str(item) for item in self.passes]}
        with output_file(path) as file:
            file.write(
                json.dumps({"format": _FORMAT, "version": _VERSION, **fields}, indent=1).encode()
            )

    @staticmethod
    def load(path: str) -> Plan:
        """Read what `save` wrote. Raises `FileError` for anything else."""
        try:
            data = json.loads(input_file(path, "the plan").read_bytes())
        except OSError as error:
            raise FileError(f"cannot read the plan {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise FileError(f"the plan {path} is not JSON: {error}") from error
        match data:
            case {"format": name, "version": int(version)} if (
                name == _FORMAT and version > _VERSION
            ):
                raise FileError(
                    f"the plan {path} is from a newer onnxpass. Upgrade, or search again."
                )
            case {
                "passes": list(texts),
                "methods": dict(methods),
                "goal": "speed" | "size" as goal,
                "target": "onnxruntime" | "onnx" as target,
                "portable": bool(portable),
            } if _are_text(*texts, *methods.values()):
                passes = tuple(item for text in texts for item in parse_pipeline(text))
                if all(map(_is_lossless, passes)):
                    return Plan(passes, methods, goal, target, portable)
                raise FileError(f"the plan {path} names an edit among its lossless passes")
        raise FileError(f"{path} is not a plan. Write one with --save-plan.")


def _are_text(*items: Any) -> bool:
    return all(isinstance(item, str) for item in items)


def _is_lossless(item: Pass) -> bool:
    if isinstance(item, Repeat):
        return all(map(_is_lossless, item.passes))
    return not isinstance(item, Edit)
