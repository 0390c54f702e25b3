"""What the installed onnxruntime cannot run. It is asked, with models that hold no weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx
import onnxruntime as ort

from onnxpass.errors import RunError
from onnxpass.inspection.faults.fault import EXPORT_AGAIN, Fault
from onnxpass.inspection.formatting import attribute_text, op_name
from onnxpass.ir.graph import Node, Output, remove_if_unused
from onnxpass.ir.tensors import SMALL_BYTES
from onnxpass.ir.types import DType, TensorType
from onnxpass.model import Model
from onnxpass.runtime.backend import Runtime, UnknownOpError, UnsupportedError
from onnxpass.runtime.runner import Runner

_RUNTIME = f"onnxruntime {ort.__version__}"
_UPGRADE = "Install a newer onnxruntime"


class Prober:
    """Tries parts of one model in the runtime."""

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        # What the runtime accepts, so that one version that is too new hides nothing else.
        versions = range(min(model.ir_version, onnx.IR_VERSION + 1), 2, -1)
        self._ir_version = next((v for v in versions if self._accepts(v, {})), 3)
        self._opsets = {
            domain: self._newest_opset(domain, version) for domain, version in model.opsets.items()
        }

    def version_faults(self) -> Iterator[Fault]:
        """An IR version or opsets that are too new."""
        model = self._model
        if self._ir_version != model.ir_version:
            problem = f"has IR version {model.ir_version}; {_RUNTIME} reads {self._ir_version}"
            fix = f"{_UPGRADE}, or export the model with that IR version."
            yield Fault("opset", "the model", f"{problem} at most", fix)
        for domain, newest in self._opsets.items():
            if newest != model.opsets[domain]:
                name = f"{domain} opset {model.opsets[domain]}".strip()
                convert = f"`onnxpass convert-opset IN -o OUT --version {newest}`"
                fix = f"{_UPGRADE}." if domain else f"{_UPGRADE}, or run {convert}."
                yield Fault(
                    "opset", "the model", f"has {name}; {_RUNTIME} runs up to {newest}", fix
                )

    def node_faults(self, skipped: Collection[Node]) -> Iterator[Fault]:
        """Each op that the runtime lacks, at all or for these dtypes and attributes."""
        groups: dict[object, list[Node]] = {}
        for node in self._model.walk():
            is_plain = not (node.bodies or node.has_references or self._model.callee(node))
            if is_plain and node not in skipped and not node.is_op("Constant"):
                dtypes = tuple(value and value.dtype for value in node.inputs)
                settings = tuple((k, attribute_text(v)) for k, v in node.attributes.items())
                groups.setdefault((op_name(node), dtypes, settings), []).append(node)
        for node, *others in groups.values():
            if fault := self._node_fault(node, len(others)):
                yield fault

    def load_fault(self) -> Fault | None:
        """Why the whole model does not load. This turns its large weights into inputs."""
        graph = self._model.graph
        for value in [value for scope in graph.scopes() for value in scope.values()]:
            tensor = value.constant
            if value.is_input and value.graph is graph and value.initializer is not None:
                value.initializer = None
            elif tensor is not None and tensor.nbytes >= SMALL_BYTES:
                value.replace_uses(graph.add_input(f"<weight {value.id}>", tensor.type))
                remove_if_unused([value])
        error = self._load_error(self._model)
        return Fault("runtime", "the model", str(error), EXPORT_AGAIN) if error else None

    def _node_fault(self, node: Node, others: int) -> Fault | None:
        probe = self._probe_of(node)
        error = self._load_error(probe)
        if isinstance(error, UnknownOpError):
            problem = f"{_RUNTIME} has no op {op_name(node)}"
            fix = "If it is a custom op, pass its library with --custom-ops."
        elif not error or not all(value.type for value in node.operands):
            return None
        elif isinstance(error, UnsupportedError):
            dtypes = ", ".join(str(value.dtype or value.type) for value in node.operands)
            opset = probe.opsets[node.domain]
            problem = f"{_RUNTIME} has no kernel for {op_name(node)}({dtypes}) at opset {opset}"
            fix = "Cast to a dtype that it has, such as float32, or convert to another opset."
        else:
            problem, fix = str(error), EXPORT_AGAIN
        more = f" ({others} more like it)" if others else ""
        return Fault("runtime", str(node), problem + more, fix)

    def _probe_of(self, node: Node) -> Model:
        """The node alone, on inputs without shapes, so that only its op and dtypes can fail."""
        probe = self._empty(self._ir_version, {**node.graph.opsets, **self._opsets})
        inputs = []
        for slot, value in enumerate(node.inputs):
            kind = (value.type if value else None) or TensorType(DType.FLOAT32)
            kind = TensorType(kind.dtype or DType.FLOAT32) if isinstance(kind, TensorType) else kind
            inputs.append(value and probe.graph.add_input(f"input{slot}", kind))
        names = [f"output{slot}" if value else None for slot, value in enumerate(node.outputs)]
        copy = probe.graph.add_node(
            node.op_type, inputs, node.attributes, names, domain=node.domain
        )
        probe.graph.set_outputs([Output(v.name, v, onnx.TypeProto()) for v in copy.results])
        return probe

    def _newest_opset(self, domain: str, wanted: int) -> int:
        if self._accepts(self._ir_version, {domain: wanted}):
            return wanted
        older = range(min(wanted, onnx.defs.onnx_opset_version()), 0, -1)
        return next((v for v in older if self._accepts(self._ir_version, {domain: v})), wanted)

    def _accepts(self, ir_version: int, opsets: dict[str, int]) -> bool:
        probe = self._empty(ir_version, opsets)
        value = probe.graph.add_input("x", TensorType(DType.FLOAT32))
        probe.graph.set_outputs([Output("x", value)])
        return self._load_error(probe) is None

    def _load_error(self, model: Model) -> RunError | None:
        try:
            Runner(model, self._runtime).load()
        except RunError as error:
            return error
        return None

    @staticmethod
    def _empty(ir_version: int, opsets: dict[str, int]) -> Model:
        probe = Model()
        probe.ir_version, probe.opsets = ir_version, {**probe.opsets, **opsets}
        return probe
