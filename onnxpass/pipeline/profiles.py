"""Profiles: the limits of a tool that we cannot run, read from a TOML file."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxpass.errors import FileError, UsageError, did_you_mean
from onnxpass.io.files import input_file
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.types import DType

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROFILE_VERSION = 1

_KINDS: dict[str, type] = {
    "version": int,
    "name": str,
    "min_opset": int,
    "max_opset": int,
    "allowed_ops": list,
    "forbidden_ops": list,
    "dtypes": list,
    "max_rank": int,
    "fixed_shapes": bool,
    "control_flow": bool,
}
_KIND_NAMES = {int: "a positive number", str: "text", list: "a list of text", bool: "true or false"}


@dataclass(frozen=True)
class Profile:
    """The limits that a profile states. None means no limit."""

    name: str
    opsets: range
    allowed_ops: frozenset[str] | None
    forbidden_ops: frozenset[str]
    dtypes: frozenset[DType] | None
    max_rank: int | None
    fixed_shapes: bool
    control_flow: bool

    def objection(self, node: Node) -> str | None:
        """The first limit that `node` breaks."""
        if node.is_op("Constant"):
            return None
        op = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        if op in self.forbidden_ops or not (self.allowed_ops is None or op in self.allowed_ops):
            return f"the op {op} is not allowed"
        if node.bodies and not self.control_flow:
            return "control flow is not allowed"
        for value in [*_data_operands(node), *node.results]:
            if self.dtypes is not None and value.dtype and value.dtype not in self.dtypes:
                return f"the dtype {value.dtype} is not allowed"
            if self.max_rank is not None and (value.rank or 0) > self.max_rank:
                return f"a tensor has {value.rank} axes, and {self.max_rank} is the most"
        if self.fixed_shapes and _starts_dynamic_shape(node):
            return "the shape of its result is not fixed"
        return None


def _data_operands(node: Node) -> list[Value]:
    """The operands less constant shapes, axes and indices, which a compiler reads as settings."""
    is_setting = node.results and all(value.dtype is not DType.INT64 for value in node.results)
    return [
        value
        for value in node.operands
        if not (is_setting and value.dtype is DType.INT64 and value.constant is not None)
    ]


def _starts_dynamic_shape(node: Node) -> bool:
    """Whether the node makes a dynamic shape of fixed ones. Its readers only inherit the fault."""
    return all(map(_is_fixed, node.operands)) and not all(map(_is_fixed, node.results))


def _is_fixed(value: Value) -> bool:
    return value.shape is not None and all(isinstance(dim, int) for dim in value.shape)


def read_profile(path: Path) -> Profile:
    """The profile at `path`. Raises `FileError` if it cannot be read or holds a mistake."""
    try:
        return _profile(
            tomllib.loads(input_file(path, "a profile").read_text(encoding="utf-8-sig")), path.stem
        )
    except OSError as error:
        raise FileError(f"cannot read the profile {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"the profile {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise FileError(f"in the profile {path}: {error}") from error


def _profile(table: dict[str, Any], default_name: str) -> Profile:
    if not table:
        raise UsageError("it is empty, so it states no limit")
    version = table.get("version", PROFILE_VERSION)
    if isinstance(version, int) and version != PROFILE_VERSION:
        raise UsageError(f"its version is {version!r}, and this onnxpass reads {PROFILE_VERSION}")
    for key, value in table.items():
        if key not in _KINDS:
            raise UsageError(f"there is no key {key!r}.{did_you_mean(key, _KINDS)}")
        if not _is_of_kind(value, _KINDS[key]):
            raise UsageError(f"{key} must be {_KIND_NAMES[_KINDS[key]]}, not {value!r}")
    opsets = range(table.get("min_opset", 1), table.get("max_opset", sys.maxsize - 1) + 1)
    if not opsets:
        raise UsageError("min_opset is above max_opset")
    return Profile(
        table.get("name", default_name),
        opsets,
        _ops(table["allowed_ops"]) if "allowed_ops" in table else None,
        _ops(table.get("forbidden_ops", [])),
        frozenset(map(DType.of, table["dtypes"])) if "dtypes" in table else None,
        table.get("max_rank"),
        table.get("fixed_shapes", False),
        table.get("control_flow", True),
    )


def _is_of_kind(value: object, kind: type) -> bool:
    if type(value) is not kind:
        return False
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return not isinstance(value, int) or isinstance(value, bool) or value > 0


def _ops(names: list[str]) -> frozenset[str]:
    """A mistyped name would silently forbid nothing, so those of the default domain are checked."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    for name in names:
        if "::" not in name and name not in standard:
            hint = did_you_mean(name, standard) or " Write a custom op as domain::Name."
            raise UsageError(f"there is no op {name!r}.{hint}")
    return frozenset(names)
