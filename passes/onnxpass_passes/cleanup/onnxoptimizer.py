"""Running the passes of the onnxoptimizer library, which may crash or drop things, safely."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxpass import Context, Model, Pass, PassError, UsageError, did_you_mean

_SECONDS = 600
_CHILD = """
import sys, onnx, onnxoptimizer
source, target, *passes = sys.argv[1:]
known = onnxoptimizer.get_available_passes()
if set(passes) - set(known):
    sys.exit("known passes: " + " ".join(known))
onnx.save(onnxoptimizer.optimize(onnx.load(source), passes or None), target)
"""


@dataclass(frozen=True)
class Onnxoptimizer(Pass):
    """Run passes of the onnxoptimizer library, in a child process.

    Metadata, types and the IR version, which the library drops or changes, are put back. Weights
    in external files, and sparse ones, reach it as inputs, so it cannot fold into those. Some of
    its passes are wrong on some models, so leave verification on.
    """

    passes: tuple[str, ...] = ()
    """The library's names for them. By default, its fusions and eliminations."""

    def run(self, model: Model, context: Context) -> None:
        if importlib.util.find_spec("onnxoptimizer") is None:
            raise UsageError(
                "the onnxoptimizer library is not installed; it has no wheel for Linux on ARM"
            )
        loaded = {
            value.name: tensor
            for scope in model.graph.scopes()
            for value in scope.values()
            if (tensor := value.constant) and tensor.extent is None
        }
        model.transform_proto(lambda proto: self._optimized(proto, loaded))

    def _optimized(self, original: onnx.ModelProto, loaded: dict[str, Any]) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(original)
        hidden = _hide_weights(proto, loaded)
        result = self._in_child(proto)
        _restore(result, original, hidden)
        return result

    def _in_child(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
            source, target = Path(folder, "in.onnx"), Path(folder, "out.onnx")
            source.write_bytes(proto.SerializeToString())
            command = [sys.executable, "-c", _CHILD, str(source), str(target), *self.passes]
            try:  # Python would import from the user's working folder, so it gets this one.
                done = subprocess.run(command, capture_output=True, timeout=_SECONDS, cwd=folder)
            except subprocess.TimeoutExpired:
                raise PassError(f"onnxoptimizer did not end within {_SECONDS} s") from None
            if not done.returncode:
                return onnx.load_model_from_string(target.read_bytes())
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if said.startswith("known passes: "):
            known = said.split()[2:]
            name = next(name for name in self.passes if name not in known)
            raise UsageError(f"onnxoptimizer has no pass {name!r}.{did_you_mean(name, known)}")
        cause = (
            f"was ended by signal {-done.returncode}" if done.returncode < 0 else f"failed: {said}"
        )
        raise PassError(f"onnxoptimizer {cause}")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(body)


def _hide_weights(proto: onnx.ModelProto, loaded: dict[str, Any]) -> list[Any]:
    """Fill in the weights that are in memory, and make inputs of the others, which are returned."""
    hidden: list[Any] = []
    inputs = {info.name for info in proto.graph.input}
    defaults = inputs if proto.ir_version >= 4 else set()

    def stays(tensor: onnx.TensorProto, name: str) -> bool:
        if name not in defaults and tensor.data_location != tensor.EXTERNAL:
            return True
        if name not in defaults and name in loaded and loaded[name].shape == tuple(tensor.dims):
            tensor.CopyFrom(loaded[name].to_proto())
            tensor.name = name
            return True
        hidden.append(onnx.TensorProto())
        hidden[-1].CopyFrom(tensor)
        hidden[-1].name = name
        return False

    for graph in list(_graphs(proto.graph)):
        for index in reversed(range(len(graph.initializer))):
            if not stays(graph.initializer[index], graph.initializer[index].name):
                del graph.initializer[index]
        for index, node in reversed(list(enumerate(graph.node))):
            is_constant = (
                node.op_type == "Constant" and not node.domain and node.attribute[0].HasField("t")
            )
            if is_constant and not stays(node.attribute[0].t, node.output[0]):
                del graph.node[index]
        hidden += graph.sparse_initializer
        graph.ClearField("sparse_initializer")
    for item in hidden:
        tensor = item if isinstance(item, onnx.TensorProto) else item.values
        if tensor.name not in inputs:
            proto.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, item.dims)
            )
    if proto.ir_version < 4:  # From version 4 on, a listed weight would be taken for a default.
        stored = {tensor.name for tensor in proto.graph.initializer}
        _replace_all(proto.graph.input, [i for i in proto.graph.input if i.name not in stored])
        proto.ir_version = 4
    return hidden


def _restore(result: onnx.ModelProto, original: onnx.ModelProto, hidden: list[Any]) -> None:
    graph, before = result.graph, original.graph
    if len(graph.output) != len(before.output):
        raise PassError("onnxoptimizer changed the model's outputs")
    for item in hidden:
        (
            graph.initializer if isinstance(item, onnx.TensorProto) else graph.sparse_initializer
        ).append(item)
    for info, old in zip(graph.output, before.output, strict=True):
        if info.name != old.name:
            graph.node.add(op_type="Identity", input=[info.name], output=[old.name])
        info.CopyFrom(old)
    weights = {t.name for t in before.initializer} if original.ir_version < 4 else set()
    inputs = [info for info in before.input if info.name not in weights]
    if original.ir_version < 4:
        make = onnx.helper.make_tensor_value_info
        inputs += (make(t.name, t.data_type, t.dims) for t in graph.initializer)
    _replace_all(graph.input, inputs)
    _restore_notes(graph, before)
    rest = onnx.ModelProto()
    rest.CopyFrom(original)
    rest.graph.CopyFrom(graph)
    result.CopyFrom(rest)


def _restore_notes(graph: onnx.GraphProto, before: onnx.GraphProto) -> None:
    """Doc strings, metadata and stated types, on whatever still has its name."""
    olds = list(_graphs(before))
    nodes = {(n.op_type, *n.output): n for old in olds for n in old.node}
    graphs = {old.name: old for old in olds}
    infos = {i.name: i for old in olds for i in (*old.value_info, *old.input, *old.output)}
    for scope in _graphs(graph):
        pairs: list[tuple[Any, Any]] = [
            (scope, before if scope is graph else graphs.get(scope.name))
        ]
        pairs += ((node, nodes.get((node.op_type, *node.output))) for node in scope.node)
        for new, old in pairs:
            if old is not None:
                new.doc_string = old.doc_string
                _replace_all(new.metadata_props, list(old.metadata_props))
        made = [name for node in scope.node for name in node.output]
        ends = {info.name for info in scope.output}
        _replace_all(scope.value_info, [infos[n] for n in made if n in infos and n not in ends])
        for info in (*scope.input, *scope.output) if scope is not graph else ():
            info.CopyFrom(infos.get(info.name, info))
    _replace_all(graph.quantization_annotation, list(before.quantization_annotation))


def _replace_all(field: Any, items: list[Any]) -> None:
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)
