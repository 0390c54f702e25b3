"""A graph, or a part of one, as readable ONNX text."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from onnxpass.errors import UsageError, did_you_mean, printable
from onnxpass.inspection.formatting import (
    attribute_text,
    attributes_text,
    data_text,
    name_text,
    op_name,
    quoted,
    stored_type,
    type_text,
)
from onnxpass.inspection.loading import open_model
from onnxpass.ir import order
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.module import Function
from onnxpass.ir.types import Type
from onnxpass.model import Model, Source

_INDENT = "  "


def to_text(
    source: Source | Model,
    *,
    ops: Collection[str] = (),
    names: Collection[str] = (),
    around: str | None = None,
    depth: int = 2,
) -> str:
    """A model as ONNX text, with inferred types in comments and large weights left out.

    Args:
        source: A path, bytes, a ModelProto or a Model.
        ops: Show only nodes of these op types. Each filter narrows the others.
        names: Show only nodes whose name, or whose result's, fits one of these shell patterns.
        around: Show only the nodes near this tensor.
        depth: How many nodes before and after `around` are near.

    Raises:
        UsageError: The model cannot be read, or a filter names nothing in it.
    """
    model = open_model(source)
    if not ops and not names and around is None:
        return model_text(model)
    return excerpt_text(select_nodes(model, ops, names, around, depth))


def model_text(model: Model) -> str:
    """The whole model."""
    header = [f"ir_version: {model.ir_version}", f"opset_import: {_opsets(model.graph)}"]
    functions = map(_function_text, model.functions.values())
    return "\n\n".join([f"<{', '.join(header)}>\n{_graph_text(model.graph)}", *functions])


def excerpt_text(nodes: list[Node]) -> str:
    """Some nodes, after what they read from the rest of the graph."""
    chosen = set(nodes)
    outside = dict.fromkeys(v for n in nodes for v in n.operands if v.producer not in chosen)
    lines = [f"# reads {_declaration(value)}" for value in outside]
    return "\n".join([*lines, *(_node_text(node, bodies=False) for node in nodes)])


def select_nodes(
    model: Model, ops: Collection[str], names: Collection[str], around: str | None, depth: int
) -> list[Node]:
    """The nodes that pass every filter, in order."""
    nodes = list(model.walk())
    ops, names = ([given] if isinstance(given, str) else given for given in (ops, names))
    present = dict.fromkeys(name for node in nodes for name in (node.op_type, op_name(node)))
    for op in ops:
        if op not in present:
            raise UsageError(f"the model has no {op!r} node.{did_you_mean(op, present)}")
    if around is not None:
        near = _neighbourhood(model.value(around), depth)
        nodes = [node for node in nodes if node in near]
    if ops:
        nodes = [node for node in nodes if node.op_type in ops or op_name(node) in ops]
    if names:
        nodes = [node for node in nodes if _is_named(node, names)]
        if not nodes:
            listed = " or ".join(map(repr, names))
            raise UsageError(f"no node matches {listed}. A pattern covers the whole name: '*part*'")
    return nodes


def node_json(node: Node) -> dict[str, Any]:
    """A node as plain data."""

    def tensors(values: Iterable[Value | None]) -> list[dict[str, Any] | None]:
        return [{"name": v.name, "type": v.type and str(v.type)} if v else None for v in values]

    return {
        "name": node.name,
        "op": op_name(node),
        "graph": node.graph.name,
        "inputs": tensors(node.inputs),
        "outputs": tensors(node.outputs),
        "attributes": {name: attribute_text(value) for name, value in node.attributes.items()},
    }


def _is_named(node: Node, patterns: Collection[str]) -> bool:
    own = [node.name, *(value.name for value in node.results)]
    return any(name == p or fnmatch.fnmatchcase(name, p) for name in own for p in patterns)


def _neighbourhood(centre: Value, depth: int) -> set[Node]:
    if depth < 1:
        raise UsageError(f"the depth must be 1 or more, not {depth}")
    before: set[Node] = set()
    after: set[Node] = set()
    upstream, downstream = [centre], [centre]
    for _ in range(depth):
        producers = {v.producer for v in upstream if v.producer and v.constant is None} - before
        users = {user for value in downstream for user in value.users} - after
        if not producers and not users:
            break
        before |= producers
        after |= users
        upstream = [value for node in producers for value in order.dependencies(node)]
        downstream = [value for node in users for value in node.results]
    return before | after


def _opsets(graph: Graph) -> str:
    return f"[{', '.join(f'{quoted(d)} : {version}' for d, version in graph.opsets.items())}]"


def _graph_text(graph: Graph) -> str:
    inputs = _bracketed("()", map(_declaration, graph.inputs))
    outputs = _bracketed("()", (_typed(output.type, output.name) for output in graph.outputs))
    lines = [f"{name_text(graph.name or 'graph')} {inputs} => {outputs}"]
    if stored := [value for value in graph.initializers if not value.is_input]:
        lines.append(_bracketed("<>", map(_declaration, stored)))
    return "\n".join([*lines, _block(graph)])


def _function_text(function: Function) -> str:
    graph = function.graph
    header = [f"domain: {quoted(function.domain)}", f"opset_import: {_opsets(graph)}"]
    if function.overload:
        header.append(f"overload: {quoted(function.overload)}")
    settings = [*map(name_text, function.attributes)]
    if function.defaults:
        settings.append(attributes_text(function.defaults, _graph_text))
    title = name_text(function.name) + (f" <{', '.join(settings)}>" if settings else "")
    inputs, outputs = _names(graph.inputs), ", ".join(name_text(o.name) for o in graph.outputs)
    return f"<{', '.join(header)}>\n{title} ({inputs}) => ({outputs})\n{_block(graph)}"


def _block(graph: Graph) -> str:
    lines = [*map(_node_text, graph.nodes), *_output_copies(graph)]
    return "\n".join(["{", *map(_indented, lines), "}"])


def _output_copies(graph: Graph) -> Iterator[str]:
    """After a rewrite, an output may be a value that has another name."""
    for output in graph.outputs:
        if output.name != output.value.name:
            yield f"{name_text(output.name)} = Identity({name_text(output.value.name)})"


def _node_text(node: Node, *, bodies: bool = True) -> str:
    label = f"[{name_text(node.name)}] " if node.name else ""
    call = printable(op_name(node) + (f":{node.overload}" if node.overload else ""))
    if node.attributes:
        body_text = _graph_text if bodies else attribute_text
        call += f"<{attributes_text(node.attributes.items(), body_text)}>"
    text = f"{label}{_names(node.outputs)} = {call}({_names(node.inputs)})"
    types = [value.type for value in node.results]
    if not any(types) or node.is_op("Constant"):
        return text
    return f"{text}  # {printable(', '.join(str(kind or '?') for kind in types))}"


def _declaration(value: Value) -> str:
    stored = value.constant if value.initializer is None else value.initializer
    if stored is None:
        return _typed(value.type, value.name)
    kind = value.type if value.is_input else stored_type(stored)
    return f"{_typed(kind, value.name)} = {data_text(stored)}"


def _typed(kind: Type | None, name: str) -> str:
    return f"{type_text(kind)} {name_text(name)}".lstrip()


def _names(values: Iterable[Value | None]) -> str:
    return ", ".join(name_text(value.name if value else "") for value in values)


def _bracketed(brackets: str, items: Iterable[str]) -> str:
    listed = list(items)
    inside = "".join(listed) if len(listed) < 2 else "\n" + _indented(",\n".join(listed)) + "\n"
    return brackets[0] + inside + brackets[1]


def _indented(text: str) -> str:
    return _INDENT + text.replace("\n", "\n" + _INDENT)
