"""Adding nodes to a graph, without a care for opsets, names or order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxpass.dims import Dim
from onnxpass.errors import UsageError, did_you_mean
from onnxpass.ir.attributes import normalize_attribute
from onnxpass.ir.clone import Cloner
from onnxpass.ir.graph import Graph, Node, Output, Value
from onnxpass.ir.schemas import Signature, signature
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType, TensorType

if TYPE_CHECKING:
    from onnxpass.model import Model

# The dtypes that a Python literal prefers, by the kind of array that numpy makes of it.
_PREFERRED = {
    "b": (DType.BOOL,),
    "i": (DType.INT64, DType.INT32, DType.FLOAT32),
    "f": (DType.FLOAT32, DType.FLOAT64, DType.INT64),
    "U": (DType.STRING,),
}


class Builder:
    """Adds nodes to one graph: `b.Relu(x)`, `b.Mul(x, 0.5)`, `b.Squeeze(x, axes=[0])`.

    A setting such as `axes` may be given by keyword or by position, and becomes an attribute or
    an input as the opset requires. Python numbers take the type that the op expects there; numpy
    values keep their own.
    """

    def __init__(self, target: Model | Graph) -> None:
        self.graph = target if isinstance(target, Graph) else target.graph

    @property
    def opset(self) -> int:
        """The version of the standard domain in this graph."""
        return self.graph.opsets.get("", 0)

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def op(self, op_type: str, /, *inputs: Any, **settings: Any) -> Value:
        """Add a node as `node` does, and return its first result."""
        return self.node(op_type, *inputs, **settings).output

    def node(
        self,
        op_type: str,
        /,
        *inputs: Any,
        outputs: int | None = None,
        domain: str = "",
        name: str = "",
        **settings: Any,
    ) -> Node:
        """Add a node, and return it.

        Args:
            op_type: The op's name.
            *inputs: Values, arrays or Python numbers, with None for an omitted one.
            outputs: How many results it has. The default is as few as the op allows.
            domain: The op's domain, which is imported if the model lacks it.
            name: The node's name.
            **settings: Attributes, and inputs by their names in the schema. None leaves one out.

        Raises:
            UsageError: The opset lacks the op, or an input or setting does not suit it.
        """
        known = self._signature(op_type, domain)
        operands = list(inputs)
        settings = {key: value for key, value in settings.items() if value is not None}
        if known is not None:
            operands, settings = _place_settings(known, operands, settings)
            outputs = outputs or max(known.schema.min_output, 1)
            if "num_outputs" in known.attribute_kinds and len(operands) < 2:
                settings.setdefault("num_outputs", outputs)
        attributes = {key: normalize_attribute(known, key, v) for key, v in settings.items()}
        values = self._operands(op_type, known, operands)
        labels = [f"{op_type.lower()}_output"] * (outputs or 1)
        return self.graph.add_node(op_type, values, attributes, labels, name, domain=domain)

    def like(self, node: Node, *inputs: Any, **changes: Any) -> Node:
        """Add a node like `node`, which has no bodies, on other inputs or with other settings."""
        settings = {**node.attributes, **changes}
        made = self.node(
            node.op_type, *inputs, outputs=node.output_count, domain=node.domain, **settings
        )
        made.overload, made.doc_string, made.metadata = (
            node.overload,
            node.doc_string,
            node.metadata,
        )
        return made

    def constant(
        self, data: Any, dtype: int | str | DTypeLike | None = None, name: str = "constant"
    ) -> Value:
        """Add an initializer, and return its value.

        Args:
            data: A Tensor, an array, or Python numbers or text.
            dtype: What to convert to. By default Python floats become float32, and integers int64.
            name: The name to wish for. Lowering makes it unique.
        """
        if dtype is not None:
            array = data.array if isinstance(data, Tensor) else np.asarray(data)
            data = array.astype(DType.of(dtype).numpy, copy=False)
        elif not isinstance(data, Tensor | np.ndarray | np.generic):
            data = _literal(data, None, "a constant")
        tensor = data if isinstance(data, Tensor) else Tensor(data)
        # In the root it is visible everywhere, and legal at every IR version.
        return self.graph.root.add_source(name, initializer=tensor)

    def input(
        self,
        name: str,
        dtype: int | str | DTypeLike,
        shape: Sequence[Dim | str | None] | None = None,
    ) -> Value:
        """Add an input, and return its value.

        Args:
            name: What callers feed it as.
            dtype: Anything that `DType.of` takes, such as "float32".
            shape: Each dim is a number, a name, or None for unknown. None leaves the rank unknown.
        """
        return self.graph.add_input(name, TensorType.of(dtype, shape))

    def output(self, value: Value, name: str | None = None) -> None:
        """Make `value` a further output, under `name` or its own. Its type is inferred."""
        self.graph.set_output(self.graph.output_count, Output(name or value.name, value))

    def body(self, name: str = "body") -> Builder:
        """A builder for a new nested graph. Pass its `graph` as an attribute of one node."""
        return Builder(Graph(self.graph.module, name, self.graph))

    def inline(
        self,
        source: Graph,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any] | None = None,
    ) -> list[Value]:
        """Copy a graph of any model to here, reading `inputs`, and return its outputs.

        Args:
            source: The main graph of a model, a function's graph or a body.
            inputs: What stands for each of its inputs. None takes the input's default.
            attributes: What resolves the references in a function's graph.
        """
        return Cloner(attributes).inline(source, self.graph, inputs)

    def copy(self, nodes: Iterable[Node], values: Mapping[Value, Value]) -> dict[Value, Value]:
        """Copy nodes of any model, given in order, to here. They read `values[v]` for `v`.

        Returns:
            `values`, with the copies of the nodes' results added.
        """
        cloner = Cloner()
        cloner.copies.update(values.items())
        cloner.copy(nodes, self.graph)
        return {old: new for old, new in cloner.copies.items() if old and new}

    def supports(self, op_type: str, dtype: DType | None = None) -> bool:
        """Whether the opset has this standard op, for a first input of this dtype."""
        known = signature(op_type, "", self.opset)
        if known is None or known.schema.deprecated:
            return False
        return dtype is None or dtype in known.dtypes[known.input_type(0)]

    def _signature(self, op_type: str, domain: str) -> Signature | None:
        root = self.graph.root
        if domain not in root.opsets:
            if not domain:
                raise UsageError(f"cannot add {op_type}: the model imports no standard opset")
            root.module.opsets = {**root.module.opsets, domain: root.module.opsets.get(domain, 1)}
            if root.own_opsets is not None:
                root.own_opsets = {**root.own_opsets, domain: root.module.opsets[domain]}
        known = signature(op_type, domain, root.opsets[domain])
        if known is not None or domain:
            return known
        versions = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
        if since := [schema.since_version for schema in versions if schema.name == op_type]:
            raise UsageError(
                f"{op_type} needs opset {min(since)}, but the model has {self.opset}. "
                "Raise it with convert_opset."
            )
        hint = did_you_mean(op_type, (schema.name for schema in versions))
        raise UsageError(f"ONNX has no op {op_type!r}.{hint}")

    def _operands(
        self, op_type: str, known: Signature | None, operands: list[Any]
    ) -> list[Value | None]:
        while operands and operands[-1] is None:
            operands.pop()
        typed = Tensor | np.ndarray | np.generic
        operands = [self.constant(item) if isinstance(item, typed) else item for item in operands]
        values: list[Value | None] = []
        for slot, item in enumerate(operands):
            if item is not None and not isinstance(item, Value):
                allowed = _allowed_dtypes(known, slot, operands) if known else None
                item = self.constant(_literal(item, allowed, f"input {slot} of {op_type}"))
            values.append(item)
        return values


def _place_settings(
    known: Signature, operands: list[Any], settings: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Move each setting to where this version of the op wants it."""
    op_type, slots = known.schema.name, len(known.input_names)
    if len(operands) > slots and not known.variadic:
        newest = signature(op_type, known.schema.domain, onnx.defs.onnx_opset_version()) or known
        if len(operands) > len(newest.input_names):
            raise UsageError(f"{op_type} takes at most {slots} inputs, not {len(operands)}")
        extra = zip(newest.input_names[slots:], operands[slots:], strict=False)
        settings = {**{name: item for name, item in extra if item is not None}, **settings}
        operands = operands[:slots]
    attributes = {}
    for name, item in settings.items():
        name = known.setting_name(name)
        if name in known.input_names and name not in known.attribute_kinds:
            slot = known.input_names.index(name)
            operands += [None] * (slot + 1 - len(operands))
            operands[slot] = [item] if name == "K" and isinstance(item, int) else item
        elif isinstance(item, Value):
            if item.array is None:
                raise UsageError(f"{name!r} of {op_type} must be a constant at this opset")
            attributes[name] = item.array.tolist()
        else:
            attributes[name] = item
    if op_type == "Slice" and set(np.ravel(attributes.get("steps", 0))) == {1}:
        del attributes["steps"]  # Opset 9 has no steps, and means these.
    if sum(item is not None for item in operands) < known.schema.min_input:
        wanted = ", ".join(known.input_names[: known.schema.min_input])
        raise UsageError(f"{op_type} needs the inputs {wanted}")
    return operands, attributes


def _allowed_dtypes(known: Signature, slot: int, operands: list[Any]) -> frozenset[DType]:
    variable = known.input_type(slot)
    for other, item in enumerate(operands):
        if isinstance(item, Value) and known.input_type(other) == variable and item.dtype:
            return frozenset({item.dtype})
    base = operands[0]
    if known.schema.name == "Pow" and isinstance(base, Value) and base.dtype.is_float:
        return frozenset({base.dtype})
    return known.dtypes[variable]


def _literal(data: Any, allowed: frozenset[DType] | None, role: str) -> Tensor:
    try:
        array = np.asarray(data)
        preferred = _PREFERRED[array.dtype.kind if array.size else "i"]
    except (KeyError, ValueError) as error:
        raise UsageError(f"{data!r} cannot be {role}") from error
    choices = [dtype for dtype in preferred if not allowed or dtype in allowed]
    dtype = choices[0] if choices else min(allowed or preferred)
    is_text = array.dtype.kind == "U"
    if is_text and dtype is DType.STRING:
        return Tensor(data)
    if not is_text and dtype is not DType.STRING:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy)
        if dtype.is_float or np.array_equal(converted, array):
            return Tensor(converted)
    raise UsageError(f"{data!r} cannot be {role}, which is {dtype}. Cast the other operand.")
