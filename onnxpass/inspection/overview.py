"""A model at a glance: its header, interface, ops, weights and arithmetic."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx
from rich.console import Group, RenderableType
from rich.filesize import decimal

from onnxpass import dims
from onnxpass._version import FORMAT_VERSION
from onnxpass.errors import printable
from onnxpass.inspection.flops import Flops, estimate_flops
from onnxpass.inspection.loading import open_model
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import TensorType, Type
from onnxpass.model import Model, Source
from onnxpass.report.page import table_html
from onnxpass.report.terminal import shortened, table
from onnxpass.runtime.runner import input_ports

_MOST_ROWS = 8
_MOST_OPS = 24


@dataclass(frozen=True)
class PortInfo:
    """An input or output."""

    name: str
    type: str
    dtype: str | None = None
    """None unless it is a tensor."""
    shape: tuple[int | str | None, ...] | None = None
    """Numbers, symbols, and None for an unknown dim. None itself if the rank is unknown."""
    has_default: bool = False


@dataclass
class Weights:
    """The stored tensors of one dtype."""

    tensors: int = 0
    parameters: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Info:
    """What `info` tells about a model."""

    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    domain: str
    model_version: int
    doc_string: str
    metadata: Mapping[str, str]
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    ops: Mapping[str, int]
    """The count of each op, in bodies and functions too, the most frequent first."""
    functions: tuple[str, ...]
    weights: Mapping[str, Weights]
    """Initializers and tensor attributes, by dtype."""
    flops: Flops

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def _repr_html_(self) -> str:
        return table_html(info_sections(self).items())


def info(
    source: Source | Model,
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Info:
    """Summarize a model. FLOPs are counted at these `sizes` of dims and `shapes` of inputs."""
    model = open_model(source)
    return Info(
        f"{model.producer_name} {model.producer_version}".strip(),
        model.ir_version,
        {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        model.domain,
        model.model_version,
        model.doc_string,
        dict(model.metadata),
        tuple(_port(port.name, port.type, port.has_default) for port in input_ports(model)),
        tuple(_port(output.name, output.type) for output in model.graph.outputs),
        dict(sorted(model.op_counts().items(), key=lambda item: (-item[1], item[0]))),
        tuple(f"{function.domain}.{function.name}" for function in model.functions.values()),
        _weights(model),
        estimate_flops(model, sizes or {}, shapes or {}),
    )


def render_info(found: Info, *, everything: bool = False) -> RenderableType:
    """One screen, unless `everything` is asked for."""
    grid = table("", "")
    grid.columns[0].style = "bold"
    for heading, lines in info_sections(found, everything=everything).items():
        grid.add_row(heading, "\n".join(map(printable, lines)))
    return Group(grid)


def info_sections(found: Info, *, everything: bool = False) -> dict[str, list[str]]:
    """The lines to show under each heading."""
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    notes = {"domain": found.domain, "version": found.model_version, "doc": found.doc_string}
    entries = [*((key, text) for key, text in notes.items() if text), *found.metadata.items()]
    ops = [f"{op} {count}" for op, count in found.ops.items()]
    sections = {
        "producer": [found.producer or "not stated"],
        "format": [f"IR version {found.ir_version}; opset {opsets}"],
        "metadata": [f"{k}: {v}" if everything else shortened(f"{k}: {v}") for k, v in entries],
        "inputs": _port_lines(found.inputs, grouped=not everything),
        "outputs": _port_lines(found.outputs, grouped=not everything),
        "nodes": [
            f"{sum(found.ops.values()):,}: "
            + ", ".join(ops if everything else _first(ops, _MOST_OPS))
        ],
        "functions": list(found.functions),
        "weights": [
            f"{dtype}: {w.parameters:,} parameters, {decimal(w.bytes)} in {w.tensors:,} tensors"
            for dtype, w in found.weights.items()
        ],
        "FLOPs": _flops_lines(found.flops),
    }
    return {
        heading: lines if everything else _first(lines, _MOST_ROWS)
        for heading, lines in sections.items()
        if lines
    }


def _port(name: str, kind: Type | None, has_default: bool = False) -> PortInfo:
    if not isinstance(kind, TensorType):
        return PortInfo(name, str(kind or "unknown type"), has_default=has_default)
    shape = tuple(
        dim if isinstance(dim, int) else str(dim) if dims.is_named(dim) else None
        for dim in kind.shape or ()
    )
    return PortInfo(
        name, str(kind), str(kind.dtype), None if kind.shape is None else shape, has_default
    )


def _weights(model: Model) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for tensor in _stored_tensors(model):
        total = found.setdefault(str(tensor.dtype), Weights())
        total.tensors += 1
        total.parameters += tensor.size
        total.bytes += tensor.nbytes
    return dict(sorted(found.items(), key=lambda item: -item[1].bytes))


def _stored_tensors(model: Model) -> Iterator[Tensor]:
    for scope in (scope for root in model.roots for scope in root.scopes()):
        items: list[object] = [value.initializer for value in scope.initializers]
        for node in scope.unordered_nodes:
            constant = node.is_op("Constant") and node.results and node.output.constant
            items += [constant] if constant else node.attributes.values()
        for item in items:
            if isinstance(item, onnx.SparseTensorProto):
                yield Tensor(item.values)
            elif isinstance(item, Tensor):
                yield item


def _port_lines(ports: Sequence[PortInfo], *, grouped: bool) -> list[str]:
    rows = [(port.name, port.type + " (has a default)" * port.has_default) for port in ports]
    if grouped and len(rows) > _MOST_ROWS:
        # A decoder has dozens of cache tensors whose names differ only in a number.
        families: dict[tuple[str, str], list[str]] = {}
        for name, kind in rows:
            families.setdefault((re.sub(r"\d+", "*", name), kind), []).append(name)
        rows = [
            (f"{pattern} ({len(names)})" if len(names) > 1 else names[0], kind)
            for (pattern, kind), names in families.items()
        ]
    width = min(max((len(name) for name, _ in rows), default=0), 32)
    return [f"{name:{width}}  {kind}" for name, kind in rows]


def _flops_lines(flops: Flops) -> list[str]:
    if flops.total is None:
        flags = dict.fromkeys(map(_size_flag, flops.missing))
        return [f"depend on sizes: pass {' '.join(_first(list(flags), _MOST_ROWS))}"]
    largest = itertools.islice(flops.by_op.items(), 3)
    shares = ", ".join(f"{op} {count / flops.total:.0%}" for op, count in largest if count)
    at = [f"{name}{list(shape)}" for name, shape in flops.shapes.items()]
    lines = [f"about {_amount(flops.total)}" + (f" ({shares})" if shares else "")]
    lines += [f"at {', '.join(_first(at, 3))}"] * bool(at)
    left_out = [f"{op} {count}" for op, count in flops.uncounted.items()]
    return lines + [f"not counted: {', '.join(_first(left_out, _MOST_ROWS))}"] * bool(left_out)


def _size_flag(dim: str) -> str:
    if unnamed := re.fullmatch(r"(.*)\[\d+\]", dim):
        return f"--shape {shlex.quote(unnamed[1])}=N,N,..."
    return f"--size {shlex.quote(dim)}=N"


def _amount(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.2f} {' kMGTP'[power]}" if power else str(count)


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most} more"]
